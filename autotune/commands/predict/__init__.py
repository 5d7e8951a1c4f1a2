"""`autotune predict`: the step time and memory of any plan."""
