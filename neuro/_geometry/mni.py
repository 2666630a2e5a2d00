"""The MNI template, and the test of whether an image is in its space."""

from functools import cache

import numpy as np
from nibabel.affines import obliquity, voxel_sizes

from neuro._geometry.grid import MNI, SCANNER, TALAIRACH, CanonicalVolume, Grid
from neuro._geometry.label_volume import SparseLabelVolume

_TEMPLATE_BOXES_MM = np.array(  # the first and the last voxel centres
    [
        [[-90, -126, -72], [90, 90, 108]],  # FSL's MNI152, and SPM's canonical images
        [[-90, -125, -71], [90, 91, 109]],  # Colin27 in MRIcron
        [[-96, -132, -78], [96, 96, 114]],  # ICBM 2009c: fMRIPrep and AFNI
        [[-98, -134, -72], [98, 98, 116]],  # ICBM 2009a: nilearn
        [[-78, -112, -70], [78, 76, 85]],  # SPM12's normalisation
        [[-78, -112, -50], [78, 76, 85]],  # SPM8's normalisation
    ]
)
_ICBM_2009C_INDEX = 2
_MIN_INSIDE_FRACTION = 0.9
_BRAIN_MARGIN_MM = 4


@cache
def load_mni_template() -> CanonicalVolume:
    from nilearn.datasets import load_mni152_template

    image = load_mni152_template(resolution=1)
    data = np.asarray(image.dataobj)
    grid = Grid(image.shape, np.array(image.affine, float), MNI)
    return CanonicalVolume.from_volume((data / data.max()).astype(np.float32), grid)


def is_mni_volume(volume: SparseLabelVolume) -> bool:
    """Return whether a volume can be drawn on MNI anatomy.

    Many MNI images have the code "aligned" or even "scanner", so those are tested by their grid.
    Overlap with the MNI brain is not sufficient: a head centred in the scanner overlaps it too.
    """
    if volume.grid.code == MNI:
        return True
    if not is_template_grid(volume.grid):
        return False
    offsets = _BRAIN_MARGIN_MM * np.vstack([np.eye(3), -np.eye(3)])
    points = volume.subsample_coordinates()[:, None] + offsets  # (n, 6, 3)
    is_inside = load_mni_template().sample_nearest(points).any(axis=1)
    return bool(is_inside.mean() >= _MIN_INSIDE_FRACTION)


def is_template_grid(grid: Grid) -> bool:
    """Return whether a grid spans an MNI template's box, or is a crop of a template's grid."""
    if grid.code == TALAIRACH or 1 in grid.shape or obliquity(grid.affine).max() > 1e-4:
        return False
    if _match_template_boxes(grid).any():
        return True
    sizes = voxel_sizes(grid.to_canonical().affine)
    offsets = (grid.get_corners()[0] - _TEMPLATE_BOXES_MM) / sizes  # (templates, 2, 3), in voxels
    is_aligned = np.isclose(offsets, np.rint(offsets), rtol=0, atol=1e-3).any(axis=1)
    return grid.code != SCANNER and bool(is_aligned.all(axis=1).any())


def infer_template(grid: Grid) -> str | None:
    """Return the template that a grid identifies, or None: other boxes serve several templates."""
    is_icbm_2009c = is_template_grid(grid) and _match_template_boxes(grid)[_ICBM_2009C_INDEX]
    return "MNI152NLin2009c" if is_icbm_2009c else None


def _match_template_boxes(grid: Grid) -> np.ndarray:
    """Return whether a grid spans each box. Resampling moves the corners by up to one voxel."""
    tolerance = voxel_sizes(grid.to_canonical().affine) + 1e-3
    return (np.abs(grid.get_corners() - _TEMPLATE_BOXES_MM) <= tolerance).all(axis=(1, 2))
