"""`autotune goodput`: a long run under failures, simulated for each policy."""
