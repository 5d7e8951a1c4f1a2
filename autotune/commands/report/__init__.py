"""`autotune report`."""
