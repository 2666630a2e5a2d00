"""The space of one feature per voxel of a mask."""

import math
import os
from typing import NoReturn, Self

import numpy as np
from nibabel.spatialimages import SpatialImage

from neuro._arrays import Shape, squeeze_shape
from neuro._atlas.atlas import Atlas, check_atlas
from neuro._atlas.regions import Grouping
from neuro._atlas.templates import check_template, parse_template_name
from neuro._docstrings import fill_doc
from neuro._geometry.label_volume import SparseLabelVolume
from neuro._io.images import ImageLike, read_mask, read_volume
from neuro._io.serialization import Arrays, Json, deserialize_label_volume, serialize_label_volume
from neuro._io.surfaces import MeshLike
from neuro._spaces.neighbors import find_voxel_neighbors, split_neighbors
from neuro._spaces.space import DenseSpace

_MIDLINE_TOLERANCE_MM = 1e-3


@fill_doc
class VoxelSpace(DenseSpace):
    """The space of one feature per voxel of a mask, in nilearn's order, or of whole volumes.

    Parameters
    ----------
    mask : path-like or image
        The binary mask that the features were extracted with. Of a whole volume, only the voxels
        inside it are kept.
    atlas : Atlas, optional
        For tables of regions. It must be on the mask's grid, up to flipped axes.

    Attributes
    ----------
    %(space_attributes)s

    Examples
    --------
    >>> import nibabel as nib
    >>> import numpy as np
    >>> import neuro
    >>> mask = nib.Nifti1Image(np.array([[[1, 0], [1, 1]]], np.uint8), np.eye(4))
    >>> neuro.VoxelSpace(mask).map([1, 2, -3]).to_nifti().get_fdata()
    array([[[ 1.,  0.],
            [ 2., -3.]]])
    """

    feature_type = "voxels"

    def __init__(self, mask: ImageLike, atlas: Atlas | None = None) -> None:
        self._mask, self._grid = read_mask(mask, "mask")
        # nilearn lists a mask's voxels in C order; their flat indices are in Fortran order.
        self._voxels = np.ravel_multi_index(np.nonzero(self._mask), self._mask.shape, order="F")
        self.shape = self._voxels.shape
        self.atlas = None if atlas is None else check_atlas(atlas)
        self._region_indices = np.full(self.shape, -1)
        if atlas is not None:
            check_template(parse_template_name(mask), atlas.template, "mask")
            self._region_indices = atlas.reorient_labels(self._grid, "mask")[self._mask] - 1

    @classmethod
    def from_saved(cls, atlas: Atlas | None, settings: Json, arrays: Arrays) -> Self:
        mask = deserialize_label_volume(arrays, "mask")
        return cls(mask.grid.create_image(mask.to_label_array()), atlas)

    def get_arrays(self) -> Arrays:
        mask = SparseLabelVolume.from_label_array(self._mask, self._grid)
        return serialize_label_volume(mask, "mask")

    def describe_features(self) -> str:
        return f"{len(self._voxels):,} voxels, or a volume of {self._mask.shape}"

    def get_layout(self, shape: Shape) -> np.ndarray:
        if not self._is_volume_shape(shape):
            return super().get_layout(shape)
        return self.get_cell_volume().to_label_array().ravel().astype(np.intp) - 1

    def has_volume(self) -> bool:
        return True

    def get_cell_volume(self) -> SparseLabelVolume:
        return SparseLabelVolume(self._grid, self._voxels, np.arange(len(self._voxels)))

    def get_cell_surface(self) -> None:
        return None

    def get_cell_grayordinates(self) -> NoReturn:
        raise ValueError(
            "A map of voxels has no grayordinates. Use to_nifti(), or put its regions on the "
            "surface with RegionSpace(atlas).map(brain.regions())."
        )

    def _align_importance(self, importance: object) -> object:
        if not isinstance(importance, SpatialImage | str | os.PathLike):
            return super()._align_importance(importance)
        data, grid = read_volume(importance, "importance")
        if (reoriented := grid.reorient_volume(data, self._grid)) is None:
            raise ValueError(f"importance ({grid}) must be on the mask's grid ({self._grid}).")
        return reoriented

    def _get_cluster_links(self, mesh: MeshLike | None) -> np.ndarray:
        pairs = find_voxel_neighbors(self.get_cell_volume().to_label_array() - 1)
        if not self.is_in_mni():  # the midline is unknown
            return pairs
        is_left = self._grid.get_coordinates(self._voxels)[:, 0] < -_MIDLINE_TOLERANCE_MM
        return split_neighbors(pairs, is_left)

    def _is_volume_shape(self, shape: Shape) -> bool:
        return squeeze_shape(shape) == squeeze_shape(self._mask.shape)

    def _accepts_shape(self, shape: Shape) -> bool:
        return self._is_volume_shape(shape) or super()._accepts_shape(shape)

    def _extract_values(self, row: np.ndarray) -> np.ndarray:
        if self._is_volume_shape(row.shape):
            return row.reshape(self._mask.shape)[self._mask]
        return row.ravel()

    def _get_feature_groups(self, shape: Shape, by: Grouping | None) -> np.ndarray:
        groups = super()._get_feature_groups(shape, by)
        if not self._is_volume_shape(shape):
            return groups
        volume = np.full(self._mask.shape, groups.max() + 1)  # one group for the background
        volume[self._mask] = groups
        return volume

    def _get_shape_hint(self, shape: Shape) -> str:
        if math.prod(shape) == self._mask.size:
            return "That is a whole volume, flattened or transposed: restore the mask's shape."
        return "Use the mask that the features were extracted with."
