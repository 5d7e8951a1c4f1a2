"""`autotune dashboard`."""
