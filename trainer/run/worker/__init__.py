"""What each worker of a run does."""
