"""What users read: the terminal, and report.html with the figures that it shares with the dashboard."""
