"""The files in which a run records its progress."""
