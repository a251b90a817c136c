"""The readers of logs and checkpoints."""
