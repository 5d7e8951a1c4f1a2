"""The sharded model, and the runtime that executes a step on it."""
