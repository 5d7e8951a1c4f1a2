"""How the processes of a job prove to each other that they belong to it."""
