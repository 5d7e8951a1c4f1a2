"""Writes the model files that a run leaves behind."""
