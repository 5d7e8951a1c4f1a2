"""Post-training: DPO, Muon, and with_plan against the stock trainers."""
