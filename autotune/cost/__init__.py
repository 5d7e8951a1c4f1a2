"""The cost model: a layout's step time and memory, from a profile or a known GPU. See docs/architecture.md.

With a profile it takes expert routing to be even when it sizes an all-to-all, and a replica's partner to be a rank like
its owner. It prices rows that cannot be packed at the data's longest, which is right for memory and too slow for most
steps, and rows in general as if they were not placed.

Each rank's bytes, and those in host memory, are scaled by their own limit, so that the planner has a single one to
keep.
"""
