"""Voxel grids, and volumes that are resampled or sliced in world coordinates (mm)."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import nibabel as nib
import numpy as np
from nibabel import orientations
from nibabel.affines import apply_affine, from_matvec, voxel_sizes

SCANNER, ALIGNED, TALAIRACH, MNI = 1, 2, 3, 4  # NIfTI xform codes
_TOLERANCE_MM = 1e-3


@dataclass(frozen=True, eq=False)
class Grid:
    """The shape, affine and xform code of an image.

    Flat voxel indices are in Fortran order, as in a NIfTI file.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    code: int

    def __str__(self) -> str:
        sizes = " x ".join(f"{size:.3g}" for size in voxel_sizes(self.affine))
        origin = ", ".join(f"{value:.5g}" for value in self.affine[:3, 3])
        return f"{self.shape} voxels of {sizes} mm from ({origin})"

    def is_equal(self, other: "Grid") -> bool:
        is_aligned = np.allclose(self.affine, other.affine, rtol=0, atol=_TOLERANCE_MM)
        return is_aligned and self.shape == other.shape

    def get_coordinates(self, voxels: np.ndarray) -> np.ndarray:
        """Return the world coordinates (n, 3) of flat voxel indices (n,)."""
        indices = np.column_stack(np.unravel_index(voxels, self.shape, order="F"))
        return apply_affine(self.affine, indices)

    def fill_volume(self, voxels: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return a volume with ``values`` at the flat indices ``voxels``, and 0 elsewhere."""
        flat = np.zeros(np.prod(self.shape), values.dtype)
        flat[voxels] = values
        return flat.reshape(self.shape, order="F")

    def create_image(self, data: np.ndarray) -> nib.Nifti1Image:
        """Wrap a volume with a new header, since a copied one would impose its dtype and scale."""
        image = nib.Nifti1Image(data, None, self._header, dtype=data.dtype)
        image.set_sform(self.affine, self.code)
        return image

    @cached_property
    def _header(self) -> nib.Nifti1Header:
        header = nib.Nifti1Header()
        header.set_data_shape(self.shape)
        header.set_xyzt_units("mm")
        header.set_qform(self.affine, self.code)
        if not np.allclose(header.get_qform(), self.affine, atol=_TOLERANCE_MM):
            header["qform_code"] = 0  # a qform cannot represent shears, so only the sform is set
        return header

    def get_corners(self) -> np.ndarray:
        """Return the minimum and maximum coordinates of the voxel centres, as (2, 3)."""
        index_ranges = [(0, length - 1) for length in self.shape]
        points = apply_affine(self.affine, list(itertools.product(*index_ranges)))
        return np.array([points.min(0), points.max(0)])

    def to_canonical(self) -> "Grid":
        """Return the axis-aligned RAS grid that spans this one."""
        axes = np.argsort(orientations.io_orientation(self.affine)[:, 0])
        sizes = voxel_sizes(self.affine)[axes]
        low, high = self.get_corners()
        shape = tuple(int(n) + 1 for n in np.rint((high - low) / sizes))
        return Grid(shape, from_matvec(np.diag(sizes), low), self.code)

    def reorient_volume(self, data: np.ndarray, target: "Grid") -> np.ndarray | None:
        """Flip and transpose a volume onto ``target``; return None if their voxels differ."""
        transform = orientations.ornt_transform(
            orientations.io_orientation(self.affine), orientations.io_orientation(target.affine)
        )
        affine = self.affine @ orientations.inv_ornt_aff(transform, self.shape)
        reoriented = orientations.apply_orientation(data, transform)
        return reoriented if Grid(reoriented.shape, affine, self.code).is_equal(target) else None


def resample_volume(data: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """Sample a volume at the voxel centres of ``target``, by nearest neighbour."""
    from scipy import ndimage

    if (reoriented := source.reorient_volume(data, target)) is not None:
        return reoriented
    # The offset breaks ties between two nearest voxels in world space, so LAS and RAS copies agree.
    offset_affine = target.affine.copy()
    offset_affine[:3, 3] += _TOLERANCE_MM
    to_source = np.linalg.solve(source.affine, offset_affine)
    return ndimage.affine_transform(
        data, to_source, output_shape=target.shape, order=0, mode="grid-constant"
    )


@dataclass(frozen=True, eq=False)
class CanonicalVolume:
    """A volume on an axis-aligned RAS grid. Only ``sample_nearest`` is valid on other grids."""

    data: np.ndarray
    grid: Grid

    @classmethod
    def from_volume(cls, data: np.ndarray, grid: Grid) -> "CanonicalVolume":
        """Resample a volume to RAS orientation, and crop it to its non-zero voxels."""
        canonical = grid.to_canonical()
        data = resample_volume(data, grid, canonical)
        nonzero = data != 0
        spans = [np.flatnonzero(nonzero.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
        if not spans[0].size:
            return cls(data, canonical)
        data = data[tuple(slice(span[0], span[-1] + 1) for span in spans)]
        shift = from_matvec(np.eye(3), [span[0] for span in spans])
        return cls(data, Grid(data.shape, canonical.affine @ shift, grid.code))

    def get_axis_coordinates(self, axis: int) -> np.ndarray:
        affine = self.grid.affine
        return affine[axis, 3] + affine[axis, axis] * np.arange(self.grid.shape[axis])

    def get_bounds(self) -> np.ndarray:
        """Return the (low, high) outer voxel faces along each axis, as (3, 2)."""
        half_voxel = voxel_sizes(self.grid.affine) / 2
        low, high = self.grid.get_corners()
        return np.column_stack([low - half_voxel, high + half_voxel])

    def get_slice(self, axis: int, position: float) -> np.ndarray:
        """Return the slice at ``position`` (mm), or zeros if that is out of bounds."""
        low, high = self.get_bounds()[axis]
        index = np.abs(self.get_axis_coordinates(axis) - position).argmin()
        plane = np.moveaxis(self.data, axis, 0)[index]
        return plane if low <= position <= high else np.zeros_like(plane)

    def sample_nearest(self, points: np.ndarray) -> np.ndarray:
        """Return the nearest voxel's value at each point (..., 3), and 0 outside the volume."""
        indices = np.floor(apply_affine(np.linalg.inv(self.grid.affine), points) + 0.5).astype(int)
        inside = ((indices >= 0) & (indices < self.grid.shape)).all(-1)
        i, j, k = np.moveaxis(np.clip(indices, 0, np.subtract(self.grid.shape, 1)), -1, 0)
        return np.where(inside, self.data[i, j, k], 0)
