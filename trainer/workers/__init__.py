"""Worker processes: one for each rank, started fast, watched, and never left behind.

The supervisor's work grows linearly with the ranks, but workers start one after another, and each works out the whole
layout.
"""
