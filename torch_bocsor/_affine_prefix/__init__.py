"""Prove that a model starts with an affine map, and extract that prefix as a matrix."""
