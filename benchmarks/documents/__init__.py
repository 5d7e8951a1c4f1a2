"""Steps of uneven documents: python -m benchmarks.documents [CASE...]"""
