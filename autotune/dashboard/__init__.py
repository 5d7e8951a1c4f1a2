"""The dashboard's routes."""
