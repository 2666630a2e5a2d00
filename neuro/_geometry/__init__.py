"""Voxel grids, label volumes, surface labels and hemispheres, independent of files and atlases."""
