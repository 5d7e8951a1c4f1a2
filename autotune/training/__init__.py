"""Starts or resumes the run of `autotune train`. The run itself is in trainer/run/."""
