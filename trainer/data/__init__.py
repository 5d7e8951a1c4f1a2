"""Training data: from what `--data` names to each step's batch. See docs/reference/data.md."""
