"""A parameter's training state: its gradient, its master weights, ZeRO and the update.

A quantized matrix is a packed parameter of bytes to everything that holds, sends or stores it. Its module gets a weight
that has memory only while the block runs.
"""
