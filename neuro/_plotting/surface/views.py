"""The rendered views of a space's cells: cortical hemispheres and subcortical slices."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np

from neuro._geometry.grid import CanonicalVolume
from neuro._geometry.label_volume import SparseLabelVolume
from neuro._geometry.surface import Mesh
from neuro._io.surfaces import MeshLike, load_mesh
from neuro._plotting.map_data import CellData, to_canonical_volume
from neuro._plotting.surface import sampling
from neuro._plotting.surface.mesh import TriangleMesh, VertexLabels
from neuro._plotting.surface.rendering import RenderedView
from neuro._plotting.volume import select_slices
from neuro._spaces.base import BaseSpace

View: TypeAlias = Literal["lateral", "medial", "dorsal", "ventral"]

# For the left hemisphere: whether anterior is on the left (-1) or right (1) of the image, and the
# camera's elevation in degrees, from lateral (0) through dorsal (90). At elevations of exactly 0
# and 180, ventral regions would be seen edge-on.
CAMERAS: dict[View, tuple[int, float]] = {
    "lateral": (-1, 10),
    "medial": (1, 200),
    "dorsal": (-1, 90),
    "ventral": (-1, 270),
}
_MIRROR_SIGNS = np.outer([-1, 1, 1], [-1, 1, 1])  # converts a camera to the right hemisphere
_HEMISPHERE_PIXELS = 640  # along the anterior-posterior axis
_LIGHT_DIRECTION = np.array([0, 0.35, 0.94])  # in camera coordinates: slightly above the viewer
_COARSE_VERTEX_COUNT = 20_000  # a hemisphere with fewer vertices is coarse

_MIN_REGION_SLICES, _MAX_REGION_SLICES = 4, 14
_VOXEL_SLICE_COUNT = 5
_MIN_COVERAGE = 0.4  # of a region's largest cross-section, for a slice to count as showing it
_SLICE_MARGIN_MM = 4
_SLICE_PIXELS = 280  # along the longer side


@dataclass(frozen=True, eq=False)
class Cortex:
    """The left and right meshes with their cell labels, and the voxels that are on neither."""

    meshes: list[TriangleMesh]
    vertex_labels: list[VertexLabels]
    sulcal_depths: list[np.ndarray]
    subcortical: SparseLabelVolume | None


def load_cortex(space: BaseSpace, source: MeshLike | None) -> Cortex:
    """Label a mesh with the cells of ``space``. The default is its own mesh, or fsaverage5."""
    surface = space.get_cell_surface()
    mesh = load_mesh(source or ("fsaverage5" if surface is None else surface.mesh))
    if surface is not None:
        mesh.check_labels(surface)
    return _build_cortex(space, mesh)


@lru_cache(maxsize=4)
def _build_cortex(space: BaseSpace, mesh: Mesh) -> Cortex:
    surface = space.get_cell_surface()
    if surface is not None:
        labels, subcortical = [surface.left + 1, surface.right + 1], surface.subcortical
    else:
        mesh, cells = _add_anatomical_coordinates(mesh), space.get_cell_volume()
        if space.is_dense:
            if len(mesh.left.inflated) < _COARSE_VERTEX_COUNT:
                mesh = sampling.subdivide_mesh(mesh)
            volume = to_canonical_volume(cells)
            labels = [sampling.sample_voxels(volume, half) for half in (mesh.left, mesh.right)]
            mask = sampling.is_subcortical(cells.grid.get_coordinates(cells.voxels))
        else:
            labels = sampling.sample_regions(cells, len(space.get_cell_regions()), mesh)
            mask = ~np.isin(cells.region_indices + 1, np.concatenate(labels))
        subcortical = cells.select_voxels(mask) if mask.any() else None

    meshes = [TriangleMesh(half.inflated, half.faces) for half in (mesh.left, mesh.right)]
    step_count = 0 if space.is_dense else 2 if len(mesh.left.inflated) < _COARSE_VERTEX_COUNT else 4
    vertex_labels = [VertexLabels.from_smoothing(meshes[i], labels[i], step_count) for i in (0, 1)]
    return Cortex(meshes, vertex_labels, [mesh.left.sulc, mesh.right.sulc], subcortical)


def _add_anatomical_coordinates(mesh: Mesh) -> Mesh:
    """Give user-supplied surfaces, which may be inflated, the standard mesh's MNI coordinates."""
    if mesh.left.anatomical is not mesh.left.inflated:
        return mesh
    if mesh.name not in ("fsaverage5", "fs_LR_32k"):
        raise ValueError(
            f"mesh must be fsaverage5 or fs_LR_32k to sample a volume; got {mesh.name}. "
            "Omit mesh, or load the atlas's surface labels for this mesh."
        )
    standard = load_mesh(mesh.name)
    left = replace(mesh.left, anatomical=standard.left.anatomical)
    right = replace(mesh.right, anatomical=standard.right.anatomical)
    return Mesh(mesh.name, left, right)


@lru_cache(maxsize=16)
def render_hemisphere(cortex: Cortex, hemisphere: int, view: View) -> RenderedView:
    """Render the left (0) or right (1) hemisphere, shaded by lighting and sulcal depth."""
    mesh, depths = cortex.meshes[hemisphere], cortex.sulcal_depths[hemisphere]
    camera = _create_camera(view) * (_MIRROR_SIGNS if hemisphere else 1)
    diffuse_shading = 1 - np.clip(mesh.normals @ (_LIGHT_DIRECTION @ camera), 0, 1)
    sulcal_shading = np.clip(0.3 + 0.4 * depths / (depths.std() or 1), 0, 1) * depths.any()
    shading = np.minimum(0.9 * diffuse_shading + 0.45 * sulcal_shading, 1)
    pixel_size = np.ptp(mesh.vertices[:, 1]) / _HEMISPHERE_PIXELS
    return RenderedView(mesh, cortex.vertex_labels[hemisphere], camera, shading, pixel_size)


def _create_camera(view: View) -> np.ndarray:
    anterior_sign, elevation = CAMERAS[view]
    right = np.array([0, anterior_sign, 0])
    to_viewer = np.array([-np.cos(np.radians(elevation)), 0, np.sin(np.radians(elevation))])
    return np.array([right, np.cross(to_viewer, right), to_viewer])


def render_subcortex(
    subcortical: SparseLabelVolume | None, cells: CellData, mask: SparseLabelVolume | None = None
) -> dict[float, RenderedView]:
    """Render axial slices through the subcortex and cerebellum, keyed by z in millimetres.

    For an atlas, the slices show every subcortical region, whatever its value. For a dense space,
    they pass through the strongest subcortical voxels, and show all voxels of ``mask``, if given.
    """
    if subcortical is None:
        return {}
    if not cells.is_dense:
        return _render_covering_slices(subcortical)
    volume = to_canonical_volume(subcortical)
    indices = select_slices(volume, cells, 2, _VOXEL_SLICE_COUNT)
    if mask is not None:
        coordinates = volume.get_axis_coordinates(2)[indices]
        volume = to_canonical_volume(mask)
        indices = np.abs(volume.get_axis_coordinates(2) - coordinates[:, None]).argmin(1).tolist()
    return _render_slices(volume, indices, smoothing_steps=0)


@lru_cache(maxsize=4)
def _render_covering_slices(regions: SparseLabelVolume) -> dict[float, RenderedView]:
    """Render slices that show every region, selected by greedy set cover."""
    volume = to_canonical_volume(regions)
    planes = np.moveaxis(volume.data, 2, 0)
    areas = np.array([np.bincount(plane.ravel(), minlength=planes.max() + 1) for plane in planes])
    areas = areas[:, 1:][:, areas[:, 1:].any(0)]  # (slices, nonempty regions)
    fractions = areas / areas.max(0)
    coverage = np.zeros(fractions.shape[1])  # each region's largest fraction in a selected slice
    indices: list[int] = []
    while len(indices) < _MAX_REGION_SLICES:
        is_uncovered = coverage < _MIN_COVERAGE
        newly_covered = (fractions >= _MIN_COVERAGE) & is_uncovered
        gains = newly_covered.sum(1) + np.maximum(fractions - coverage, 0).mean(1)
        if not gains.any() or (len(indices) >= _MIN_REGION_SLICES and not is_uncovered.any()):
            break
        indices.append(int(gains.argmax()))
        coverage = np.maximum(coverage, fractions[indices[-1]])
    return _render_slices(volume, sorted(indices), smoothing_steps=1)


def _render_slices(
    volume: CanonicalVolume, indices: list[int], smoothing_steps: int
) -> dict[float, RenderedView]:
    spacing = volume.grid.affine.diagonal()[:2]
    margin = int(np.ceil(_SLICE_MARGIN_MM / spacing.min()))
    planes = np.pad(volume.data[:, :, indices], [(margin, margin), (margin, margin), (0, 0)])
    origin = volume.grid.affine[:2, 3] - margin * spacing
    mesh = _triangulate_grid(planes.shape[:2], origin, spacing)
    pixel_size = min(np.ptp(mesh.vertices, axis=0).max() / _SLICE_PIXELS, spacing.min() / 2)
    shading = np.zeros(len(mesh.vertices))
    views = {}
    for index, z in enumerate(volume.get_axis_coordinates(2)[indices]):
        labels = VertexLabels.from_smoothing(mesh, planes[:, :, index].ravel(), smoothing_steps)
        views[float(z)] = RenderedView(mesh, labels, np.eye(3), shading, pixel_size)
    return views


def _triangulate_grid(
    shape: tuple[int, ...], origin: np.ndarray, spacing: np.ndarray
) -> TriangleMesh:
    """Triangulate the voxel centres of a slice, so that it can be rendered like the cortex."""
    points = origin + np.indices(shape).reshape(2, -1).T * spacing
    first_corners = np.arange(len(points)).reshape(shape)[:-1, :-1].reshape(-1, 1)
    stride = shape[1]
    corner_offsets = np.array([[0, stride, stride + 1], [0, stride + 1, 1]])  # two faces per square
    faces = (first_corners[:, None] + corner_offsets).reshape(-1, 3)
    return TriangleMesh(np.column_stack([points, np.zeros(len(points))]), faces)
