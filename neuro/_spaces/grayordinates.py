"""The space of one feature per grayordinate of a CIFTI file."""

import os
from typing import NoReturn, Self

import numpy as np
import pandas as pd
from nibabel.cifti2 import BrainModelAxis
from nibabel.filebasedimages import FileBasedImage

from neuro._arrays import Shape
from neuro._atlas.atlas import Atlas, check_atlas
from neuro._docstrings import fill_doc
from neuro._geometry.surface import SurfaceLabels
from neuro._io.cifti import CiftiLike, open_cifti, read_dscalar
from neuro._io.serialization import Arrays, Json, deserialize_grayordinates, serialize_grayordinates
from neuro._io.surfaces import MeshLike, load_mesh
from neuro._spaces.neighbors import find_vertex_neighbors, find_voxel_neighbors, split_neighbors
from neuro._spaces.space import DenseSpace


@fill_doc
class GrayordinateSpace(DenseSpace):
    """The space of one feature per grayordinate, in the order of a CIFTI file's columns.

    Parameters
    ----------
    template : path-like, image or nibabel.cifti2.BrainModelAxis
        Any dtseries, dscalar or dlabel with the grayordinates of the features, such as one of the
        scans. Only its header is read.
    atlas : Atlas, optional
        For tables of regions. It needs surface labels on the template's mesh.

    Attributes
    ----------
    %(space_attributes)s

    Examples
    --------
    >>> import nibabel as nib
    >>> import neuro
    >>> cortex = nib.cifti2.BrainModelAxis.from_surface([0, 2], 3, "cortex_left")
    >>> neuro.GrayordinateSpace(cortex).map([1, -2]).to_cifti().get_fdata()
    array([[ 1., -2.]])
    """

    feature_type = "grayordinates"

    def __init__(self, template: CiftiLike | BrainModelAxis, atlas: Atlas | None = None) -> None:
        if not isinstance(template, BrainModelAxis):
            dense = open_cifti(template, "template", ("dtseries", "dscalar", "dlabel"))
            template = dense.grayordinates
        self._axis = template
        self.shape = (len(template),)
        cells = np.arange(len(template))
        self._surface = SurfaceLabels.from_grayordinates(cells, template, "template")
        self.atlas = None if atlas is None else check_atlas(atlas)
        self._region_indices = np.full(self.shape, -1)
        if atlas is not None:
            labels = atlas.get_surface_labels()
            self._region_indices = labels.get_region_indices(template, "template")

    @classmethod
    def from_saved(cls, atlas: Atlas | None, settings: Json, arrays: Arrays) -> Self:
        return cls(deserialize_grayordinates(arrays, "template"), atlas)

    def get_arrays(self) -> Arrays:
        return serialize_grayordinates(self._axis, "template")

    def describe_features(self) -> str:
        return f"{len(self._axis):,} grayordinates on the {self._surface}"

    def has_volume(self) -> bool:
        return False

    def get_cell_volume(self) -> NoReturn:
        raise ValueError("A map of grayordinates has no volume. Use to_cifti() or plot_surface.")

    def get_cell_surface(self) -> SurfaceLabels:
        return self._surface

    def get_cell_grayordinates(self) -> tuple[BrainModelAxis, np.ndarray]:
        return self._axis, np.arange(len(self._axis))

    def _align_importance(self, importance: object) -> object:
        if isinstance(importance, FileBasedImage | str | os.PathLike):
            return read_dscalar(importance, "importance", self._axis)
        return super()._align_importance(importance)

    def _get_cluster_links(self, mesh: MeshLike | None) -> np.ndarray:
        surface = self._surface
        cortex = load_mesh(surface.mesh if mesh is None else mesh)
        cortex.check_labels(surface)
        pairs = [
            find_vertex_neighbors(surface.left, cortex.left.faces),
            find_vertex_neighbors(surface.right, cortex.right.faces),
        ]
        if surface.subcortical is not None:
            neighbors = find_voxel_neighbors(surface.subcortical.to_label_array() - 1)
            pairs.append(split_neighbors(neighbors, pd.factorize(self._axis.name)[0]))
        return np.hstack(pairs)

    def _get_shape_hint(self, shape: Shape) -> str:
        return "Use one of the scans that the features came from as the template."
