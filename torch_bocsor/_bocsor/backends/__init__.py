"""Interchangeable ways to evaluate a model on segments and swaps, and the selection among them."""
