"""Pure arithmetic, with no torch and no processes: who holds what, who sends what, and in which order."""
