"""One rank's shard of each kind of block."""
