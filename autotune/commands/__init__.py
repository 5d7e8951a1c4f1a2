"""A package for each command. Its cli.py has the options, and imports the work late, so that --help needs no torch."""
