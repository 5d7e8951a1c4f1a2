"""Writes plans and checkpoints in other programs' formats."""
