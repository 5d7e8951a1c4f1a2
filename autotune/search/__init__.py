"""The search: its space, the cost model that steers it, its trials and their confirmation."""
