"""Corrected p-values without refits: the association test and the model-use test."""
