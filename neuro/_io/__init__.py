"""File input and output: readers, writers, the saved map's directory, and downloads.

Atlases and spaces accept paths, so they import this package. It exchanges only arrays, DataFrames
and geometry with them.
"""
