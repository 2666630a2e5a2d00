"""Volume-to-surface sampling, and the classification of voxels as cortical or subcortical.

Here "subcortical" includes the cerebellum and the brain stem.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from neuro._geometry.grid import CanonicalVolume
from neuro._geometry.label_volume import SparseLabelVolume
from neuro._geometry.surface import Hemisphere, Mesh
from neuro._io.surfaces import load_mesh
from neuro._plotting.map_data import to_canonical_volume
from neuro._plotting.surface.mesh import (
    NEXT_CORNER,
    TriangleMesh,
    count_label_votes,
    find_row_argmax,
)

# Offsets along the normal from the mid-thickness surface, and the weight of each sample's vote.
# The distant samples fill holes where the mesh misses a thin label.
_SAMPLE_OFFSETS_MM = np.array([0, -1, 1, -2, 2, -3.5, 3.5])
_SAMPLE_WEIGHTS = np.array([4.2, 4.1, 4, 3.1, 3, 1.1, 1])
_MIN_CORTICAL_THICKNESS_MM = 1
# The axis of the right amygdala and hippocampus in MNI space. Cortical meshes intersect both.
_MEDIAL_TEMPORAL_AXIS_MM = np.array([[24, -1, -20], [26, -14, -18], [28, -25, -11], [24, -36, -2]])
_MEDIAL_TEMPORAL_RADIUS_MM = 9
# Bounding boxes in MNI space. They also contain some adjacent cortex.
_NUCLEI_BOX_MM = np.array([[-36, -38, -14], [36, 26, 26]])  # basal ganglia and thalamus
_BRAIN_STEM_BOX_MM = np.array([[-14, -45, -90], [14, -10, -14]])
_CEREBELLUM_BOX_MM = np.array([[-65, -100, -90], [65, -30, 2]])
_MAX_CORTEX_DISTANCE_MM = 2.5  # from the mid-thickness surface
_MIN_SUBCORTICAL_FRACTION = 0.57  # of the voxels of a subcortical region
_THIN_REGION_MM = 10  # a region with a lower ratio of volume to surface area is cortical
_SAMPLES_PER_REGION = 150  # on average, to estimate the subcortical fraction
_MAX_HOLE_AREA_MM2 = 400
_MAX_ISLAND_FRACTION = 0.2  # of the area of the region's largest component in that hemisphere
_MIN_COMPONENT_AREA_MM2 = 60
_MIN_HEMISPHERE_FRACTION = 0.15  # of a region's voxels, for it to be drawn on that hemisphere


def sample_regions(regions: SparseLabelVolume, region_count: int, mesh: Mesh) -> list[np.ndarray]:
    """Return each hemisphere's vertex labels (region index + 1, or 0), without holes or islands."""
    volume, label_count = to_canonical_volume(regions), region_count + 1
    voxel_counts = np.append(0, regions.count_voxels(region_count))
    is_right = regions.grid.get_coordinates(regions.voxels)[:, 0] > 0
    right_counts = np.bincount(regions.region_indices + 1, is_right, label_count)
    right_fractions = right_counts / np.maximum(voxel_counts, 1)
    surfaces = [_get_anatomical_mesh(mesh.left), _get_anatomical_mesh(mesh.right)]
    hemisphere_samples = []
    areas = np.zeros(label_count)
    for surface, fractions in zip(surfaces, (1 - right_fractions, right_fractions), strict=True):
        samples = _sample_along_normals(volume, surface)
        samples = samples * (fractions >= _MIN_HEMISPHERE_FRACTION)[samples]
        hemisphere_samples.append(samples)
        labels = find_row_argmax(_count_sample_votes(samples, label_count))
        areas += np.bincount(labels, surface.vertex_areas, label_count)

    # Cortex adjacent to subcortical structures is recognized by its low volume-to-area ratio.
    is_thin = voxel_counts * abs(np.linalg.det(regions.grid.affine)) < _THIN_REGION_MM * areas
    subcortical_fractions = _estimate_subcortical_fractions(regions, region_count)
    is_cortical = is_thin | np.append(False, subcortical_fractions < _MIN_SUBCORTICAL_FRACTION)

    hemisphere_labels = []
    for surface, samples in zip(surfaces, hemisphere_samples, strict=True):
        votes = _count_sample_votes(samples * is_cortical[samples], label_count)
        has_votes = np.diff(votes.indptr) > 0
        labels = np.where(has_votes, find_row_argmax(surface.smoothing_matrix @ votes), 0)
        hemisphere_labels.append(_fill_small_components(surface, labels))
    return hemisphere_labels


def sample_voxels(volume: CanonicalVolume, hemisphere: Hemisphere) -> np.ndarray:
    """Return the label of the voxel with the most votes along the normal of each vertex."""
    samples = _sample_along_normals(volume, _get_anatomical_mesh(hemisphere))
    return find_row_argmax(_count_sample_votes(samples, samples.max() + 1))


def is_subcortical(points: np.ndarray) -> np.ndarray:
    """Return a mask of the subcortical ``points``, which are MNI coordinates of shape (n, 3)."""
    in_nuclei, in_brain_stem, in_cerebellum = (
        ((low <= points) & (points <= high)).all(1)
        for low, high in (_NUCLEI_BOX_MM, _BRAIN_STEM_BOX_MM, _CEREBELLUM_BOX_MM)
    )
    # Exclude the cortex within these two boxes, by the distance to the nearest cortical vertex.
    mask = in_nuclei | in_cerebellum
    template = _load_template_surface()
    distances, nearest = template.tree.query(points[mask])
    offsets = points[mask] - template.tree.data[nearest]
    is_outside = np.sum(offsets * template.normals[nearest], axis=1) > _MAX_CORTEX_DISTANCE_MM
    is_distant = np.where(in_nuclei[mask], distances > _MAX_CORTEX_DISTANCE_MM + 1, is_outside)
    mask[mask] = is_distant | ~template.is_cortex[nearest]
    return mask | in_brain_stem | _is_medial_temporal(points)


@cache
def subdivide_mesh(mesh: Mesh) -> Mesh:
    """Split each face into four, so that a coarse mesh misses no voxels."""
    hemispheres = []
    for hemisphere in (mesh.left, mesh.right):
        faces, vertex_count = hemisphere.faces, len(hemisphere.inflated)
        low, high = np.sort([faces, faces[:, NEXT_CORNER]], axis=0)
        edge_keys, midpoints = np.unique(low * vertex_count + high, return_inverse=True)
        start, stop = np.divmod(edge_keys, vertex_count)
        midpoints = midpoints.reshape(-1, 3) + vertex_count  # also the central faces
        corner_faces = np.stack([faces, midpoints, midpoints[:, [2, 0, 1]]], axis=-1).reshape(-1, 3)
        inflated, anatomical, sulc = (
            np.concatenate([values, (values[start] + values[stop]) / 2])
            for values in (hemisphere.inflated, hemisphere.anatomical, hemisphere.sulc)
        )
        faces = np.vstack([corner_faces, midpoints])
        hemispheres.append(Hemisphere(inflated, anatomical, faces, sulc))
    return Mesh(mesh.name, *hemispheres)


def _estimate_subcortical_fractions(regions: SparseLabelVolume, region_count: int) -> np.ndarray:
    """Estimate the subcortical fraction of each region from a systematic sample of its voxels."""
    step = len(regions.voxels) // (_SAMPLES_PER_REGION * region_count) + 1
    sample = np.argsort(regions.region_indices, kind="stable")[::step]
    indices = regions.region_indices[sample]
    mask = is_subcortical(regions.grid.get_coordinates(regions.voxels[sample]))
    counts = np.bincount(indices, minlength=region_count)
    return np.bincount(indices, mask, region_count) / np.maximum(counts, 1)


def _is_medial_temporal(points: np.ndarray) -> np.ndarray:
    axis = np.linspace(_MEDIAL_TEMPORAL_AXIS_MM[:-1], _MEDIAL_TEMPORAL_AXIS_MM[1:], 8).reshape(
        -1, 3
    )
    tree = KDTree(np.vstack([axis, axis * [-1, 1, 1]]))
    return np.isfinite(tree.query(points, distance_upper_bound=_MEDIAL_TEMPORAL_RADIUS_MM)[0])


def _get_anatomical_mesh(hemisphere: Hemisphere) -> TriangleMesh:
    return TriangleMesh(hemisphere.anatomical, hemisphere.faces)


def _sample_along_normals(volume: CanonicalVolume, surface: TriangleMesh) -> np.ndarray:
    """Return labels of shape (vertices, offsets), which are 0 on the medial wall."""
    points = surface.vertices[:, None] + _SAMPLE_OFFSETS_MM[:, None] * surface.normals[:, None]
    template = _load_template_surface()
    is_cortex = template.is_cortex[template.tree.query(surface.vertices)[1]]
    return volume.sample_nearest(points) * is_cortex[:, None]


def _count_sample_votes(samples: np.ndarray, label_count: int) -> sparse.csr_array:
    weights = _SAMPLE_WEIGHTS * (samples > 0)  # the background has no vote
    return count_label_votes(samples, weights, label_count)


class _TemplateSurface(NamedTuple):
    """The vertices of both fsaverage5 hemispheres. ``is_cortex`` is False on the medial wall."""

    tree: KDTree
    normals: np.ndarray
    is_cortex: np.ndarray


@cache
def _load_template_surface() -> _TemplateSurface:
    from nilearn.datasets import fetch_surf_fsaverage
    from nilearn.surface import load_surf_data

    files, mesh = fetch_surf_fsaverage("fsaverage5"), load_mesh("fsaverage5")
    surfaces = {"left": _get_anatomical_mesh(mesh.left), "right": _get_anatomical_mesh(mesh.right)}
    masks = []
    for hemisphere, surface in surfaces.items():
        is_thick = load_surf_data(files[f"thick_{hemisphere}"]) >= _MIN_CORTICAL_THICKNESS_MM
        is_cortex = is_thick & ~_is_medial_temporal(surface.vertices)
        masks.append(_fill_small_components(surface, is_cortex.astype(int)) > 0)
    tree = KDTree(np.vstack([surface.vertices for surface in surfaces.values()]))
    normals = np.vstack([surface.normals for surface in surfaces.values()])
    return _TemplateSurface(tree, normals, np.concatenate(masks))


def _fill_small_components(surface: TriangleMesh, labels: np.ndarray) -> np.ndarray:
    """Relabel small holes, and small islands of a region, from the surrounding vertices."""
    start, stop = surface.edges
    is_internal = labels[start] == labels[stop]
    entries = (np.ones(is_internal.sum(), bool), (start[is_internal], stop[is_internal]))
    adjacency = sparse.csr_array(entries, (len(labels),) * 2)
    _, components = connected_components(adjacency, directed=False)
    areas = np.bincount(components, surface.vertex_areas)[components]  # of each vertex's component
    max_areas = np.zeros(labels.max() + 1)
    np.maximum.at(max_areas, labels, areas)
    # The upper bound keeps the largest component of every region.
    min_areas = (
        (_MAX_ISLAND_FRACTION * max_areas).clip(_MIN_COMPONENT_AREA_MM2).clip(None, max_areas)
    )
    is_pending = areas < np.where(labels > 0, min_areas[labels], _MAX_HOLE_AREA_MM2)

    labels = labels.copy()
    while is_pending.any():  # each iteration fills one ring of vertices
        pending = np.flatnonzero(is_pending)
        one_hot = count_label_votes(labels[:, None], ~is_pending[:, None], len(max_areas))
        votes = surface.smoothing_matrix[pending] @ one_hot
        has_votes = np.diff(votes.indptr) > 0
        if not has_votes.any():
            break
        labels[pending[has_votes]] = find_row_argmax(votes)[has_votes]
        is_pending[pending[has_votes]] = False
    return labels
