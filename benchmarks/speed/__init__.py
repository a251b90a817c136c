"""Times our clippers beside Optax's: `python -m benchmarks.speed --help`."""
