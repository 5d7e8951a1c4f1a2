"""Turns what `--data` names into each step's batch. See docs/reference/data.md."""
