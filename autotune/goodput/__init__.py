"""Simulates a long run's failures under each recovery policy."""
