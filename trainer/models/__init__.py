"""Stock transformers models: where they come from, how they are cut, and their start weights."""
