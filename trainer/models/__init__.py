"""Finds stock transformers models, describes how they can be sharded, and supplies their start weights."""
