"""The epoch plan, the loaders that follow it, and moving batches."""
