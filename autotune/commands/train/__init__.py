"""`autotune train` and `rejoin`. The run itself is in trainer/run/."""
