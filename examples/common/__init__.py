"""What the examples share: the run directory, its log, and plots."""
