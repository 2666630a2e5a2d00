"""What the benchmarks share: one timer, and one set of data and models."""
