"""A byte-level language model that trains through bad batches."""
