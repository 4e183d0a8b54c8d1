"""Baselines and timings. Nothing in the package imports this."""
