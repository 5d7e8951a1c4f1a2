"""The cost model's predictions against measurements."""
