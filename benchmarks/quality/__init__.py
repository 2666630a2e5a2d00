"""Benchmarks of each method's recovery of planted effects, and its reliability on real data."""
