"""The controller of a training run: a policy with no I/O (policy.py), and the driver that serves it (recovery.py).

The all-reduce of the norm is a step's commit point. One rank's report of it proves that every rank has its whole
gradient, so the others can finish the step. With no report, all repeat it. A halt first makes every worker distrust its
collectives, and only then aborts them, because an aborted NCCL kernel can pass garbage to a peer. Workers keep their
old state until all have the new.
"""
