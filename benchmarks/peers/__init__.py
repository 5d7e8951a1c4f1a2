"""The other trainers that ours is raced against."""
