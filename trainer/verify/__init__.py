"""Checks that a plan trains the same model as one process. See docs/tuning.md."""
