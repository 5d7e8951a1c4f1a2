"""`autotune profile`. The measuring itself is in profiles/."""
