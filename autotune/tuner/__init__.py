"""The tuner, which measures plans and chooses among them."""
