"""`autotune trials`."""
