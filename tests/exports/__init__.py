"""The check of the exports against the real targets, for tests/export_targets.py and benchmarks/exports.py."""
