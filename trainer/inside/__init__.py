"""Trains under a plan inside transformers' Trainer, and inside the trainers that TRL builds on it."""
