"""Atlases: the table of regions, name alignment, signal extraction and Brainnetome."""
