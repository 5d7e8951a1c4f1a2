"""What the supervisor of a run decides and orders."""
