"""Process groups, and how tensors travel between ranks."""
