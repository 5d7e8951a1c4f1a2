"""Attention's kernels, masks and rotary tables, and context parallelism."""
