"""Sparse label volumes, the nodes that represent their regions, and volumes of spheres."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from neuro._arrays import divide_by_counts
from neuro._geometry.grid import MNI, SCANNER, CanonicalVolume, Grid

_SPHERE_VOXEL_MM = 2
_MNI_BOX_MM = np.array([[-90, -126, -72], [90, 90, 108]])
_MIN_BILATERAL_FRACTION = 0.2  # of a region's voxels in each hemisphere
_MIDLINE_MM = 10  # a region with a smaller mean |x| is a midline structure


@dataclass(frozen=True, eq=False)
class SparseLabelVolume:
    """The labelled voxels of a grid.

    Attributes
    ----------
    grid : Grid
    voxels : ndarray of shape (voxel_count,)
        Flat voxel indices.
    region_indices : ndarray of shape (voxel_count,)
        The row of each voxel's region in the table of regions.
    """

    grid: Grid
    voxels: np.ndarray
    region_indices: np.ndarray

    @classmethod
    def from_label_array(cls, labels: np.ndarray, grid: Grid) -> "SparseLabelVolume":
        """Build from a volume of region indices plus 1, in which 0 is the background."""
        flat = labels.ravel(order="F")
        voxels = np.flatnonzero(flat != 0)
        return cls(grid, voxels, flat[voxels].astype(np.intp) - 1)

    def to_label_array(self) -> np.ndarray:
        """Return a volume of region indices plus 1, in which 0 is the background."""
        return self.grid.fill_volume(self.voxels, (self.region_indices + 1).astype(np.int32))

    def fill_volume(self, values: np.ndarray) -> np.ndarray:
        """Return a volume in which each region has its entry of ``values``."""
        return self.grid.fill_volume(self.voxels, values.take(self.region_indices))

    def count_voxels(self, region_count: int) -> np.ndarray:
        return np.bincount(self.region_indices, minlength=region_count)

    def subsample_coordinates(self) -> np.ndarray:
        """Return the coordinates of up to 5,000 evenly spaced voxels."""
        return self.grid.get_coordinates(self.voxels[:: len(self.voxels) // 5000 + 1])

    def select_voxels(self, mask: np.ndarray) -> "SparseLabelVolume":
        return SparseLabelVolume(self.grid, self.voxels[mask], self.region_indices[mask])

    def relabel_regions(self, new_indices: np.ndarray) -> "SparseLabelVolume":
        """Give each region its entry of ``new_indices``; -1 drops the region."""
        indices = new_indices[self.region_indices]
        return SparseLabelVolume(self.grid, self.voxels, indices).select_voxels(indices >= 0)

    def compute_centroids(self, region_count: int) -> np.ndarray:
        indices = np.unravel_index(self.voxels, self.grid.shape, order="F")
        sums = [np.bincount(self.region_indices, axis, region_count) for axis in indices]
        means = divide_by_counts(np.column_stack(sums), self.count_voxels(region_count)[:, None])
        return apply_affine(self.grid.affine, means)

    def compute_nodes(self, region_indices: np.ndarray, centroids: np.ndarray) -> np.ndarray:
        """Return the centroids (n, 3), moving unrepresentative ones into the largest component.

        The centroid of a curved region may lie outside it, and that of a bilateral label lies on
        the midline, far from most of its voxels.
        """
        labels = CanonicalVolume(self.to_label_array(), self.grid).sample_nearest(centroids)
        is_outside = labels - 1 != region_indices
        is_near_midline = np.abs(centroids[:, 0]) < 2 * _MIDLINE_MM
        nodes = centroids.copy()
        for node in np.flatnonzero(is_outside | is_near_midline):
            voxels = self.voxels[self.region_indices == region_indices[node]]
            if not len(voxels):
                continue
            points = _select_larger_hemisphere(self.grid.get_coordinates(voxels))
            if is_outside[node] or len(points) < len(voxels):
                nodes[node] = _find_largest_component_center(points, self.grid)
        return nodes


def _select_larger_hemisphere(points: np.ndarray) -> np.ndarray:
    """Return the larger half of a bilateral region, and all points of any other region."""
    x = points[:, 0]
    left, right = x < 0, x > 0
    if min(left.mean(), right.mean()) < _MIN_BILATERAL_FRACTION or np.abs(x).mean() < _MIDLINE_MM:
        return points
    return points[left if left.sum() >= right.sum() else right]


def _find_largest_component_center(points: np.ndarray, grid: Grid) -> np.ndarray:
    from scipy import ndimage

    points = points[np.lexsort(points.T[::-1])]  # LAS and RAS copies must break ties identically
    indices = np.rint(apply_affine(np.linalg.inv(grid.affine), points)).astype(int)
    indices -= indices.min(0)
    mask = np.zeros(indices.max(0) + 1, bool)
    mask[*indices.T] = True
    components = ndimage.label(mask, np.ones((3, 3, 3)))[0][*indices.T]

    sizes = np.bincount(components)[components]
    largest = points[components == components[sizes.argmax()]]
    return largest[np.linalg.norm(largest - largest.mean(0), axis=1).argmin()]


def create_spheres(centers: np.ndarray, radius: float, in_mni: bool) -> SparseLabelVolume:
    """Label a sphere around each of ``centers`` (n, 3); overlaps go to the nearest one."""
    from scipy.spatial import KDTree

    step = _SPHERE_VOXEL_MM
    low = np.floor((centers.min(0) - radius) / step) * step
    high = np.ceil((centers.max(0) + radius) / step) * step
    if in_mni:
        low, high = np.minimum(low, _MNI_BOX_MM[0]), np.maximum(high, _MNI_BOX_MM[1])
    shape = tuple(int(n) + 1 for n in (high - low) / step)
    grid = Grid(shape, from_matvec(step * np.eye(3), low), MNI if in_mni else SCANNER)

    # Distances are needed only within the bounding box of some sphere.
    candidates = np.zeros(grid.shape, bool, order="F")
    starts = ((centers - radius - low) // step).astype(int)
    stops = ((centers + radius + step - low) // step).astype(int)
    for start, stop in zip(starts, stops, strict=True):
        candidates[tuple(map(slice, start, stop))] = True
    voxels = np.flatnonzero(candidates.ravel(order="F"))
    distances, nearest = KDTree(centers).query(grid.get_coordinates(voxels))
    return SparseLabelVolume(grid, voxels, nearest).select_voxels(distances <= radius)
