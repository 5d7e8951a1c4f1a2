"""A run of `autotune train`: its settings, its checks, its supervisor and its ranks' loop."""
