"""Measures devices, blocks and collectives. Nothing here is public: use `autotune profile` and its file."""
