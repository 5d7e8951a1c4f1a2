"""A run's settings and data, and the checks before its first step."""
