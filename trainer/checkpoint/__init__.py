"""Checkpoints that do not depend on the plan or the number of ranks. See docs/reference/files.md."""
