"""The spatial neighbours of voxels and of cortical vertices, as pairs of feature indices."""

import numpy as np


def find_voxel_neighbors(features: np.ndarray) -> np.ndarray:
    """Return the (2, pair_count) features that share a face, given a volume of indices or -1."""
    pairs = []
    for axis in range(3):
        planes = np.moveaxis(features, axis, 0)
        is_pair = (planes[:-1] >= 0) & (planes[1:] >= 0)
        pairs.append([planes[:-1][is_pair], planes[1:][is_pair]])
    return np.hstack(pairs)


def find_vertex_neighbors(features: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return (2, pair_count) features that share a triangle, given an index or -1 per vertex."""
    pairs = features[np.stack([faces.ravel(), np.roll(faces, 1, axis=1).ravel()])]
    return pairs[:, (pairs >= 0).all(axis=0)]


def split_neighbors(pairs: np.ndarray, structures: np.ndarray) -> np.ndarray:
    """Drop the pairs whose features differ in ``structures``, which has one code per feature."""
    return pairs[:, structures[pairs[0]] == structures[pairs[1]]]
