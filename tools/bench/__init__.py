"""Benchmarks against the other importers and eager PyTorch. Not installed; run with `python -m tools.bench`."""
