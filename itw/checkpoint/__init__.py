"""One checkpoint format for every strategy; docs/checkpoint-format.md describes it."""
