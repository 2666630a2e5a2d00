"""Spaces, which relate a model's features to the brain, and the maps that they produce."""
