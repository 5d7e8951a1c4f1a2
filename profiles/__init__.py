"""Measures devices, blocks and collectives. Nothing here is public: use `autotune profile` and its file.

A profile runs one layer of each kind through the trainer's own code, on all ranks at once, with its collectives left
out. It uses the job's rows, and for experts the start weights, so that routing is real. It then times each collective
by group and size, and how much of one compute hides.
"""
