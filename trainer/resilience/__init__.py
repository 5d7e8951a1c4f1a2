"""What a run decides from, with no processes: slow ranks, slow links, and the plans to fall back on."""
