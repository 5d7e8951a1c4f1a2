"""Places a step's documents on micro-batches and ranks, by their lengths alone. See docs/architecture.md."""
