"""Finds the data's files, and reads their rows."""
