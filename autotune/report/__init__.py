"""report.html, and the figures and notes that it shares with the dashboard."""
