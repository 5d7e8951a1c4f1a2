"""The controller of a training run: a policy with no I/O (policy.py), and the driver that serves it (recovery.py)."""
