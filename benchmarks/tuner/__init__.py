"""Benchmarks of whole searches, and of runs that tune."""
