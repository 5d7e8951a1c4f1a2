"""Adds LoRA adapters to a model, and converts them from and to peft."""
