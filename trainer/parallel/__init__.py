"""The parallel core. H is the hidden size, T counts the tokens of a group, and N those that one rank owns."""
