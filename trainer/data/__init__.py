"""Training data: one flat run of token ids, memory-mapped. See docs/reference/training.md."""
