"""`autotune run`. Its work is in autotune/tuner/tune.py."""
