"""`autotune verify`. The comparison itself is in trainer/verify/."""
