"""The parts of a job's own data that profiles and trials run on."""
