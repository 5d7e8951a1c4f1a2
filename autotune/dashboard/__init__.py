"""Serves the live page of a search or a run."""
