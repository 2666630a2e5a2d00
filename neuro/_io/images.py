"""Readers for volumes, masks, label volumes and scans."""

import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayLike, ArrayProxy
from nibabel.dataobj_images import DataobjImage
from nibabel.filebasedimages import FileBasedImage, ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError, SpatialImage
from nibabel.volumeutils import array_from_file

from neuro._geometry.grid import ALIGNED, Grid
from neuro._geometry.label_volume import SparseLabelVolume

ImageLike: TypeAlias = str | os.PathLike[str] | SpatialImage

_CHUNK_BYTES = 2**23


@contextmanager
def translate_read_errors(name: object, *error_types: type[Exception]) -> Iterator[None]:
    """Convert the errors of a corrupt file to a ValueError that names the argument or path."""
    error_types += (EOFError, zlib.error)
    try:
        yield
    except error_types as error:
        raise ValueError(f"{name} is corrupt or truncated; copy it again: {error}") from error


def open_image(image: ImageLike, argument: str) -> tuple[SpatialImage, Grid]:
    """Return an image, whose data may still be on disk, and its grid."""
    loaded: object = image
    if isinstance(image, str | os.PathLike):
        try:
            loaded = nib.load(image)
        except (ImageFileError, HeaderDataError, EOFError, zlib.error) as error:
            raise ValueError(f"{argument} is not a readable image: {error}") from error
    if isinstance(loaded, nib.Cifti2Image):
        raise TypeError(
            f"{argument} must be a volume; got a CIFTI file. Pass CIFTI files to "
            "Atlas.from_files, atlas.extract or GrayordinateSpace."
        )
    if not isinstance(loaded, SpatialImage):
        raise TypeError(
            f"{argument} must be a volume, as a path or a nibabel image; "
            f"got {type(loaded).__name__}."
        )
    code = _get_xform_code(loaded, argument)
    shape = (*loaded.shape, 1, 1)[:3]  # a single slice may be stored with two axes
    return loaded, Grid(shape, np.array(loaded.affine, float), code)


def _get_xform_code(image: SpatialImage, argument: str) -> int:
    """Return an image's xform code; raise ValueError if its left and right are unknown."""
    header = image.header
    if isinstance(header, nib.Nifti1Header):
        sform, sform_code = header.get_sform(coded=True)
        qform, qform_code = header.get_qform(coded=True)
        code = int(sform_code or qform_code)
        if sform_code and qform_code and np.linalg.det(sform) * np.linalg.det(qform) < 0:
            raise ValueError(
                f"The sform and the qform of {argument} mirror each other, so programs disagree "
                "on its left and right. Copy the correct one over the other "
                "(image.set_qform(image.get_sform()), or the reverse)."
            )
    else:
        code = 0 if isinstance(header, nib.AnalyzeHeader) else ALIGNED
    if not code or image.affine is None:
        raise ValueError(
            f"{argument} does not record its orientation, so its left and right are unknown. "
            "Rebuild it with the correct affine: nibabel.Nifti1Image(data, affine)."
        )
    return code


@dataclass(frozen=True, eq=False)
class Chunk:
    """A range of a scan's last axis. Its values are ``unscaled * slope + intercept``."""

    unscaled: np.ndarray
    slope: float = 1
    intercept: float = 0


def read_chunks(data: ArrayLike, item_shape: tuple[int, ...], argument: str) -> Iterator[Chunk]:
    """Yield chunks of shape (*item_shape, n), keeping only one in memory if ``data`` is on disk."""
    with translate_read_errors(argument, OSError):
        # Other proxies, such as AFNI's, have a separate scale factor for each volume.
        if type(data) is not ArrayProxy or data.order != "F":
            yield Chunk(np.asarray(data).reshape((*item_shape, -1), order="F"))
            return
        item_count = math.prod(data.shape) // math.prod(item_shape)
        item_bytes = math.prod(item_shape) * data.dtype.itemsize
        step = max(_CHUNK_BYTES // item_bytes, 1)
        # The file stays open, or a compressed one would be decompressed from its start each time.
        with ImageOpener(data.file_like) as file:
            for start in range(0, item_count, step):
                shape = (*item_shape, min(step, item_count - start))
                offset = data.offset + start * item_bytes
                # Where possible, this memory-maps only the chunk, without a copy.
                unscaled = array_from_file(shape, data.dtype, file.fobj, offset, mmap="r")
                yield Chunk(np.asarray(unscaled), data.slope, data.inter)


def read_volume(image: ImageLike, argument: str) -> tuple[np.ndarray, Grid]:
    """Return a single 3D volume and its grid."""
    loaded, grid = open_image(image, argument)
    if np.prod(loaded.shape[3:]) != 1:
        raise ValueError(
            f"{argument} must be one 3D volume; got shape {loaded.shape}. Select a volume with "
            "nilearn.image.index_img. A probabilistic atlas must be converted to labels first."
        )
    with translate_read_errors(argument, OSError):
        return np.asarray(loaded.dataobj).reshape(grid.shape, order="F"), grid


def read_mask(image: ImageLike, argument: str) -> tuple[np.ndarray, Grid]:
    data, grid = read_volume(image, argument)
    mask = (data != 0) & ~np.isnan(data)
    values = data[mask]
    if not values.size:
        raise ValueError(f"{argument} is empty: all its voxels are 0. Pass a mask of the brain.")
    if values.min() != values.max():
        raise ValueError(
            f"{argument} must be binary, but its non-zero values range from {values.min():g} to "
            f"{values.max():g}. Threshold it first, with nilearn.image.binarize_img."
        )
    return mask, grid


def read_label_volume(volume: ImageLike) -> tuple[SparseLabelVolume, np.ndarray]:
    """Return a label volume, and the ascending label ids that its region indices refer to."""
    image, _ = open_image(volume, "volume")
    data, grid = read_volume(image, "volume")
    flat = data.ravel(order="F")
    voxels = np.flatnonzero((flat != 0) & ~np.isnan(flat))
    labels = flat[voxels]
    distinct = np.unique(labels)
    ids = _round_labels(distinct, slope=float(getattr(image.dataobj, "slope", 1)))
    if len(ids) and ids[0] == 0:  # the scale factor shifted the background away from 0
        is_foreground = labels > 0.5
        voxels, labels = voxels[is_foreground], labels[is_foreground]
        distinct, ids = distinct[1:], ids[1:]
    ids, indices = np.unique(ids, return_inverse=True)
    return SparseLabelVolume(grid, voxels, indices[np.searchsorted(distinct, labels)]), ids


def _round_labels(distinct: np.ndarray, slope: float) -> np.ndarray:
    """Round a volume's distinct values to label ids.

    Labels that were saved again from ``get_fdata()`` are quantised in steps of ``slope``, so they
    are up to one step off. Unlike smoothed labels, no two of them round to the same id.
    """
    ids = np.rint(distinct.astype(float))
    is_quantized = 0 < slope < 1 and len(np.unique(ids)) == len(ids)
    is_integer = np.isclose(distinct, ids, rtol=1e-6, atol=slope if is_quantized else 0)
    invalid = ~is_integer | (ids < 0) | np.isinf(ids)
    if invalid.any():
        raise ValueError(
            f"volume must contain non-negative integer labels; got values such as "
            f"{distinct[invalid][0]:g}. Fractional labels come from smoothing or interpolation: "
            "start from the original atlas, and use Atlas.resample_to."
        )
    return ids.astype(np.int64)


def get_file_name(image: object) -> str:
    """Return the name of a path, or of the file that an image or its data was loaded from."""
    path = image
    if isinstance(image, DataobjImage):
        path = image.get_filename() or getattr(image.dataobj, "file_like", None)
    elif isinstance(image, FileBasedImage):
        path = image.get_filename()
    return Path(path).name if isinstance(path, str | os.PathLike) else "image in memory"
