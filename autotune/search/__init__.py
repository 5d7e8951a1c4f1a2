"""Which strategies are worth trying, by the cost model. Nothing here starts a process."""
