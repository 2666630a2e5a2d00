"""Measurements of speed and of quality. See README.md in this folder."""
