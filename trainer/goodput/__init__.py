"""What a run's supervisor decides from, with no processes: its ledger, slow ranks and links, and other plans."""
