"""Matplotlib figures of brain maps, and the layout code that they share."""
