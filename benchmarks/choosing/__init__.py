"""Which clipper should a user pick? Short training runs, clean and with faults."""
