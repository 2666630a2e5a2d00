"""Figures of single edges and blocks: the connectome and the circle."""
