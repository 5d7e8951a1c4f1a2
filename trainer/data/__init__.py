"""Training data: one flat run of token ids, memory-mapped. See docs/data.md."""
