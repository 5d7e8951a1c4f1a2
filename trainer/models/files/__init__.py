"""Reads the files of a model's folder: its weights, its tokenizer and the rest."""
