"""Cortical meshes, and labels on their vertices and on subcortical voxels."""

from dataclasses import dataclass, replace

import numpy as np
from nibabel.cifti2 import BrainModelAxis

from neuro._geometry.grid import ALIGNED, Grid
from neuro._geometry.label_volume import SparseLabelVolume

_CORTEX = ("CIFTI_STRUCTURE_CORTEX_LEFT", "CIFTI_STRUCTURE_CORTEX_RIGHT")
_MESH_NAMES = {  # by the vertex count of one hemisphere
    2_562: "fsaverage4",
    10_242: "fsaverage5",
    32_492: "fs_LR_32k",
    40_962: "fsaverage6",
    59_292: "fs_LR_59k",
    163_842: "fsaverage",
}


def get_mesh_name(vertex_count: int) -> str:
    return _MESH_NAMES.get(vertex_count, f"{vertex_count:,}-vertex")


@dataclass(frozen=True, eq=False)
class SurfaceLabels:
    """The region of each cortical vertex and subcortical voxel.

    Attributes
    ----------
    mesh : str
        The name of the mesh, such as ``"fs_LR_32k"``.
    left, right : ndarray of shape (vertex_count,)
        The region index of each vertex of the whole mesh, or -1.
    subcortical : SparseLabelVolume or None
        The voxels of a CIFTI file, or else those of a volume's regions that have no vertex.
    axis : BrainModelAxis or None
        The grayordinates of the CIFTI file that the labels were read from.
    """

    mesh: str
    left: np.ndarray
    right: np.ndarray
    subcortical: SparseLabelVolume | None = None
    axis: BrainModelAxis | None = None

    @classmethod
    def from_grayordinates(
        cls, region_indices: np.ndarray, axis: BrainModelAxis, argument: str
    ) -> "SurfaceLabels":
        """Build from the region index, or -1, of each grayordinate of ``axis``."""
        if set(axis.nvertices) - set(_CORTEX):
            raise ValueError(
                f"The surfaces of {argument} must be the left and right cortex; got "
                f"{list(axis.nvertices)}. Extract the cortex or the volume with "
                "wb_command -cifti-separate."
            )
        # A file of only voxels gets an unlabelled fsaverage5, which figures need no download for.
        vertex_count = max(axis.nvertices.values(), default=10_242)
        left, right = (np.full(axis.nvertices.get(name, vertex_count), -1) for name in _CORTEX)
        for structure, labels in zip(_CORTEX, (left, right), strict=True):
            in_structure = axis.name == structure
            labels[axis.vertex[in_structure]] = region_indices[in_structure]
        subcortical = None
        is_labeled_voxel = (axis.vertex < 0) & (region_indices >= 0)
        if is_labeled_voxel.any():
            grid = _get_volume_grid(axis)
            indices = tuple(axis.voxel[is_labeled_voxel].T)
            voxels = np.ravel_multi_index(indices, grid.shape, order="F")
            subcortical = SparseLabelVolume(grid, voxels, region_indices[is_labeled_voxel])
        # fsaverage and fs_LR 164k have the same vertex count, and CIFTI files use fs_LR.
        mesh = "fs_LR_164k" if vertex_count == 163_842 else get_mesh_name(vertex_count)
        return cls(mesh, left, right, subcortical, axis)

    def __str__(self) -> str:
        return f"{self.mesh} surface" if self.has_mesh else "subcortical grayordinates"

    @property
    def has_mesh(self) -> bool:
        """False for a CIFTI file of only voxels, which fits scans on any mesh."""
        return self.axis is None or bool(self.axis.nvertices)

    @property
    def has_cifti_voxels(self) -> bool:
        return self.axis is not None and self.axis.volume_shape is not None

    def count_vertices(self, region_count: int) -> np.ndarray:
        """Return each region's vertex count in the left and right cortex, as (2, region_count)."""
        sides = (self.left, self.right)
        return np.array([np.bincount(side[side >= 0], minlength=region_count) for side in sides])

    def relabel_regions(self, new_indices: np.ndarray) -> "SurfaceLabels":
        """Give each region its entry of ``new_indices``; -1 drops the region."""
        lookup = np.append(new_indices, -1)  # the last entry maps -1 to itself
        result = replace(self, left=lookup[self.left], right=lookup[self.right])
        if self.subcortical is None:
            return result
        return result._replace_subcortical(self.subcortical.relabel_regions(lookup))

    def add_subcortical_regions(
        self, volume: SparseLabelVolume | None, region_count: int
    ) -> "SurfaceLabels":
        """Take the regions with no vertex from ``volume``, unless the CIFTI file has voxels."""
        if volume is None or self.has_cifti_voxels:
            return self
        is_cortical = self.count_vertices(region_count).sum(axis=0) > 0
        return self._replace_subcortical(volume.select_voxels(~is_cortical[volume.region_indices]))

    def _replace_subcortical(self, volume: SparseLabelVolume) -> "SurfaceLabels":
        return replace(self, subcortical=volume if volume.voxels.size else None)

    def get_grayordinates(self) -> BrainModelAxis:
        """Return the CIFTI file's grayordinates or all vertices, then the subcortical voxels."""
        axis = self.axis
        if axis is None:
            left, right = (
                BrainModelAxis.from_mask(np.ones(len(side)), name)
                for side, name in zip((self.left, self.right), _CORTEX, strict=True)
            )
            axis = left + right
        if self.subcortical is None or self.has_cifti_voxels:
            return axis
        mask, affine = self.subcortical.to_label_array(), self.subcortical.grid.affine
        return axis + BrainModelAxis.from_mask(mask, "other", affine)

    def get_region_indices(self, axis: BrainModelAxis, argument: str) -> np.ndarray:
        """Return the region index, or -1, of each grayordinate, matched by vertex and voxel."""
        indices = np.full(len(axis), -1)
        if self.has_mesh and not set(_CORTEX) & set(axis.nvertices):
            raise ValueError(f"{argument} has no cortex, and the atlas is on the {self}.")
        sides = zip(_CORTEX, (self.left, self.right), strict=True) if self.has_mesh else ()
        for structure, side in sides:
            vertex_count = axis.nvertices.get(structure, len(side))
            if vertex_count != len(side):
                raise ValueError(
                    f"{argument} is on a mesh of {vertex_count:,} vertices per hemisphere "
                    f"({get_mesh_name(vertex_count)}), and the atlas on one of {len(side):,} "
                    f"({self.mesh}). Load the atlas's labels for that mesh, or resample the "
                    "file with wb_command -cifti-resample."
                )
            in_structure = axis.name == structure
            indices[in_structure] = side[axis.vertex[in_structure]]
        is_voxel = axis.vertex < 0
        if self.subcortical is not None and is_voxel.any():
            grid = _get_volume_grid(axis)
            labels = self.subcortical.grid.reorient_volume(self.subcortical.to_label_array(), grid)
            if labels is None:
                raise ValueError(
                    f"The voxels of {argument} ({grid}) are not on the grid of the atlas's "
                    f"subcortical regions ({self.subcortical.grid}). Load the atlas on that grid, "
                    "or keep only its cortex, with atlas.subset."
                )
            indices[is_voxel] = labels[*axis.voxel[is_voxel].T] - 1
        return indices


def _get_volume_grid(axis: BrainModelAxis) -> Grid:
    return Grid(tuple(axis.volume_shape), np.array(axis.affine, float), ALIGNED)


@dataclass(frozen=True, eq=False)
class Hemisphere:
    """The vertices and triangles of one hemisphere."""

    inflated: np.ndarray  # (vertex_count, 3), as drawn
    anatomical: np.ndarray  # (vertex_count, 3), the midthickness surface in mm
    faces: np.ndarray  # (face_count, 3)
    sulc: np.ndarray  # (vertex_count,), positive in sulci


@dataclass(frozen=True, eq=False)
class Mesh:
    """The two hemispheres of a cortex, as :func:`fetch_fs_lr` returns them."""

    name: str
    left: Hemisphere
    right: Hemisphere

    def __repr__(self) -> str:
        return f"<Mesh {self.name}>"

    def check_labels(self, labels: SurfaceLabels) -> None:
        """Raise ValueError unless ``labels`` has this mesh's vertex counts."""
        actual = len(self.left.inflated), len(self.right.inflated)
        expected = len(labels.left), len(labels.right)
        if actual != expected:
            raise ValueError(
                f"mesh is {self.name}, with {actual[0]:,} and {actual[1]:,} vertices, and the map "
                f"is on {labels.mesh}, with {expected[0]:,} and {expected[1]:,}. Pass that mesh, "
                "or load the atlas's labels for this one."
            )
