"""A parameter's training state: its gradient, its master weights, ZeRO and the update."""
