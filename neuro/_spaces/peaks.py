"""The cluster peaks of a voxel map, and the regions that contain them."""

import warnings

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.affines import apply_affine, from_matvec

from neuro._atlas.regions import XYZ
from neuro._spaces.aggregation import find_top_indices
from neuro._spaces.base import BaseSpace
from neuro._spaces.locations import add_region_names

_DEFAULT_QUANTILE = 0.99  # of the absolute values, as the cluster-forming threshold


def find_peaks(
    space: BaseSpace, values: np.ndarray, threshold: float | None, min_voxels: int, top: int | None
) -> pd.DataFrame:
    """List the peaks of the ``top`` clusters, with their regions if ``space`` has an atlas."""
    from scipy import ndimage

    if not (space.is_dense and space.has_volume()):
        raise ValueError(
            f"peaks needs a map of voxels; got a map of {space.feature_type}. Use regions()."
        )
    cells, magnitudes = space.get_cell_volume(), np.abs(values)
    if threshold is None:
        threshold = np.quantile(magnitudes, _DEFAULT_QUANTILE, method="higher")
    elif not threshold >= 0:
        raise ValueError(
            f"threshold applies to absolute values, so it must be 0 or more; got {threshold}."
        )
    volume = cells.fill_volume(np.where(magnitudes >= threshold, values, 0))
    positive, positive_count = ndimage.label(volume > 0)
    negative, negative_count = ndimage.label(volume < 0)
    labels = np.where(negative > 0, negative + positive_count, positive)  # cluster index plus 1

    feature_labels = labels.ravel(order="F")[cells.voxels]
    sizes = np.bincount(feature_labels, minlength=positive_count + negative_count + 1)[1:]
    maxima = np.zeros(len(sizes) + 1)
    np.maximum.at(maxima, feature_labels, magnitudes)
    candidates = np.flatnonzero(sizes >= min_voxels)
    clusters = candidates[find_top_indices(maxima[1:][candidates], top)]

    # nilearn scans its whole image for each cluster, so it receives only the bounding boxes.
    boxes, features = ndimage.find_objects(labels), cells.to_label_array() - 1
    voxel_mm3 = abs(np.linalg.det(cells.grid.affine[:3, :3]))
    rows = []
    for rank, cluster in enumerate(clusters, 1):
        box, size = boxes[cluster], round(sizes[cluster] * voxel_mm3, 3)
        isolated = np.where(labels[box] == cluster + 1, np.abs(volume[box]), 0)
        local_peaks = _find_local_peaks(isolated, cells.grid.affine)
        for suffix, index in zip(["", *"abc"], local_peaks, strict=False):
            feature = features[box][*index]
            point = cells.grid.get_coordinates(cells.voxels[[feature]])[0]
            rows.append((f"{rank}{suffix}", rank, *point, values[feature], size, feature))
    columns = ["peak", "cluster", *XYZ, "importance", "size_mm3", "feature"]
    peaks = pd.DataFrame(rows, columns=columns).set_index("peak")
    features = peaks.pop("feature").to_numpy(int)
    return add_region_names(space, peaks, features)


def _find_local_peaks(cluster: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Return the voxel indices of a cluster's peak, and of up to three more at least 8 mm apart."""
    if np.count_nonzero(cluster) == 1:
        return np.argwhere(cluster)
    from nilearn.reporting import get_clusters_table

    linear = from_matvec(affine[:3, :3])
    # nilearn's absolute tolerances assume values of about 1.
    image = nib.Nifti1Image(np.pad(cluster / cluster.max(), 1), linear)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Attention")  # it moved a flat peak into its cluster
        table = get_clusters_table(image, stat_threshold=0.0)
    indices = apply_affine(np.linalg.inv(linear), table[["X", "Y", "Z"]].to_numpy(float))
    return np.rint(indices).astype(int) - 1
