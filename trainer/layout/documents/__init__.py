"""Places a step's documents on micro-batches and ranks, by their lengths alone.

It orders the documents' pieces so that each rank's are one run, and says which rows of a split document each rank must
fetch. Every rank works that out alike from the lengths. The exchange uses sends within a fixed pool of ranks, so no
communicator is made in a step, and ranks with whole documents do not wait. Queries never travel, because with grouped
heads the keys and values are far smaller.
"""
