"""Worker processes: one for each rank, started fast, watched, and never left behind."""
