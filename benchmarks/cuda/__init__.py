"""Benchmarks for one GPU, and for the null GPU."""
