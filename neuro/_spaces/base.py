"""The geometry of a space, which is all that maps, files, figures and reports know of it."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, Literal, TypeAlias

import numpy as np
from nibabel.cifti2 import BrainModelAxis

from neuro._arrays import Shape, compute_group_means
from neuro._atlas.atlas import Atlas
from neuro._geometry.label_volume import SparseLabelVolume
from neuro._geometry.mni import is_mni_volume
from neuro._geometry.surface import SurfaceLabels
from neuro._io.serialization import Arrays, Json
from neuro._messages import warn_caller
from neuro._spaces.edge_list import EdgeList

Level: TypeAlias = Literal["edges", "volume", "regions", "blocks"]  # of aggregation


class BaseSpace(ABC):
    """The locations of a map's values in the brain.

    A *cell* is a part of an image that has one value: a region, or in a dense space a single voxel
    or grayordinate. The defaults suit a space whose cells are the regions of an atlas.
    """

    feature_type: ClassVar[str]  # a plural noun; a saved map identifies its space by it
    native_levels: ClassVar[tuple[Level, ...]]  # the levels at which no values are averaged
    is_dense: ClassVar[bool] = False  # whether each feature is a cell

    atlas: Atlas | None
    shape: Shape
    edge_list: EdgeList | None = None
    directed = False

    @abstractmethod
    def describe_features(self) -> str:
        """Describe one scan's features, for messages."""

    def get_atlas(self) -> Atlas:
        if self.atlas is None:
            raise ValueError(
                f"This space has no regions. Build it with {type(self).__name__}(..., atlas=atlas)."
            )
        return self.atlas

    def get_edge_list(self, caller: str) -> EdgeList:
        if self.edge_list is None:
            raise ValueError(
                f"{caller} needs a map of edges; got a map of {self.feature_type}. "
                "Use regions(), to_nifti() or plot_volume."
            )
        return self.edge_list

    def get_settings(self) -> Json:
        """Return the scalar parameters that identify the order of the features."""
        return {"kind": self.feature_type, "shape": list(self.shape)}

    def get_arrays(self) -> Arrays:
        """Return the geometry that neither the atlas nor the settings contain."""
        return {}

    def count_features(self) -> int:
        """Return the number of distinct features, which is that of a map's values."""
        return math.prod(self.shape) if self.edge_list is None else len(self.edge_list)

    def get_layout(self, shape: Shape) -> np.ndarray:
        """Return the index among a map's values, or -1, of each entry of a flattened input row."""
        return np.arange(self.count_features())

    def has_volume(self) -> bool:
        return self.atlas is not None and self.atlas.label_volume is not None

    def is_in_mni(self) -> bool:
        # An atlas with no volume has its centroids in MNI space by definition.
        return not self.has_volume() or is_mni_volume(self.get_cell_volume())

    def get_cell_volume(self) -> SparseLabelVolume:
        """Return the cell index of each voxel; raise ValueError if there is no volume."""
        return self.get_atlas().get_label_volume()

    def get_cell_surface(self) -> SurfaceLabels | None:
        """Return the cell index of each vertex and subcortical voxel, if there is a surface."""
        return None if self.atlas is None else self.atlas.surface

    def get_cell_grayordinates(self) -> tuple[BrainModelAxis, np.ndarray]:
        """Return the grayordinates of a dscalar, and the cell index of each, or -1."""
        atlas = self.get_atlas()
        surface = atlas.get_surface_labels()
        axis = surface.get_grayordinates()
        indices = surface.get_region_indices(axis, "the atlas")
        is_absent = ~np.isin(np.arange(len(atlas)), indices)
        if is_absent.any():
            warn_caller(
                f"The dscalar omits {is_absent.sum()} regions that have no grayordinates: "
                f"{atlas.format_regions(is_absent, 4)}. Load the atlas with its volume too."
            )
        return axis, indices

    def get_cell_regions(self) -> np.ndarray:
        """Return the region index of each cell, or -1."""
        return np.arange(len(self.get_atlas()))

    def get_feature_regions(self) -> np.ndarray:
        """Return the region index of each feature, or -1. Spaces of edges do not use this."""
        return self.get_cell_regions()

    def compute_block_means(
        self, values: np.ndarray, codes: np.ndarray, group_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the feature count of each block, given each region's group code."""
        regions = self.get_feature_regions()
        is_labeled = regions >= 0
        return compute_group_means(values[is_labeled], codes[regions[is_labeled]], group_count)

    def compute_region_means(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the feature count of each region."""
        region_count = len(self.get_atlas())
        return self.compute_block_means(values, np.arange(region_count), region_count)
