"""`autotune plan`, for a cluster that is not at hand."""
