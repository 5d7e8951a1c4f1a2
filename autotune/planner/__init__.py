"""The planner, which predicts the best plans from the cost model."""
