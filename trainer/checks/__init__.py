"""What `Trainer` checks of a user's arguments, optimizer and model code."""
