"""A study and what it offers: scores, deletion curves, plots, a description and a saved format."""
