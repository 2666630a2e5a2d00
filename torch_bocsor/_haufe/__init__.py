"""Haufe activation patterns, computed from any model's outputs or from a linear model's weights."""
