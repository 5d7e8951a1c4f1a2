"""A search as it is stored."""
