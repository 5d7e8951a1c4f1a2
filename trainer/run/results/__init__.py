"""The model files that a run writes."""
