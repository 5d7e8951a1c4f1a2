"""Predicts and plans for clusters that are not at hand. See docs/scale.md."""
