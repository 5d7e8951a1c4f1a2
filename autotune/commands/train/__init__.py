"""`autotune train` and `rejoin`. Their work is in autotune/training/."""
