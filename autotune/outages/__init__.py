"""`autotune goodput`: a long run under failures, simulated for each policy. See docs/outages.md."""
