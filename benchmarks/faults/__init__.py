"""Benchmarks of long runs, and of lost and slow ranks."""
