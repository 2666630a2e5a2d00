"""Reading and writing of CIFTI files, whose columns are grayordinates or parcels."""

import io
import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias, TypeGuard, cast
from xml.parsers.expat import ExpatError

import nibabel as nib
import numpy as np
from nibabel import cifti2
from nibabel.arrayproxy import ArrayLike, ArrayProxy
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError

from neuro._io.images import translate_read_errors

CiftiLike: TypeAlias = str | os.PathLike[str] | nib.Cifti2Image

_FILE_TYPES: dict[tuple[type, ...], str] = {
    (cifti2.SeriesAxis, cifti2.BrainModelAxis): "dtseries",
    (cifti2.ScalarAxis, cifti2.BrainModelAxis): "dscalar",
    (cifti2.LabelAxis, cifti2.BrainModelAxis): "dlabel",
    (cifti2.BrainModelAxis, cifti2.BrainModelAxis): "dconn",
    (cifti2.SeriesAxis, cifti2.ParcelsAxis): "ptseries",
    (cifti2.ScalarAxis, cifti2.ParcelsAxis): "pscalar",
    (cifti2.ParcelsAxis, cifti2.ParcelsAxis): "pconn",
}
_USAGE_HINTS = {
    "dtseries": " Pass a dtseries to atlas.extract.",
    "dscalar": " Pass a dscalar to atlas.extract or GrayordinateSpace.map.",
    "dlabel": " Pass a dlabel to Atlas.from_files.",
    "ptseries": " Pass a ptseries to EdgeSpace.connectivity.",
    "pconn": " Pass a pconn to EdgeSpace.vectorize.",
}
_NIFTI2_HEADER_BYTES = 540
_XML_ROOT_BYTES = 2048  # the root element follows the header and the XML declaration
_XML_EXTENSION_CODE = 32
_CIFTI_INTENT_CODES = range(3000, 3100)


@dataclass(frozen=True, eq=False)
class CiftiMatrix:
    """A matrix, which may still be on disk, with the axes that describe its rows and columns."""

    data: ArrayLike
    rows: cifti2.Axis
    columns: cifti2.Axis

    @property
    def grayordinates(self) -> cifti2.BrainModelAxis:
        """The columns of a dense file."""
        return cast(cifti2.BrainModelAxis, self.columns)

    def read_data(self, argument: str) -> np.ndarray:
        with translate_read_errors(argument, OSError):
            return np.asarray(self.data)


def is_cifti(source: object) -> TypeGuard[CiftiLike]:
    """Distinguish CIFTI from NIfTI by the header, since both use the extension .nii."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, nib.Cifti2Image)
    path = Path(source).expanduser()
    if path.suffix != ".nii" or not path.is_file():
        return False
    with path.open("rb") as file:
        header_bytes = file.read(_NIFTI2_HEADER_BYTES)
    if not nib.Nifti2Header.may_contain_header(header_bytes):
        return False
    return int(nib.Nifti2Header(header_bytes, check=False)["intent_code"]) in _CIFTI_INTENT_CODES


def open_cifti(source: object, argument: str, file_types: tuple[str, ...]) -> CiftiMatrix:
    """Open a CIFTI file of one of ``file_types``, such as ``"dtseries"``."""
    requirement = f"{argument} must be a CIFTI {' or '.join(file_types)}"
    if isinstance(source, str | os.PathLike):
        Path(source).expanduser().stat()  # raises FileNotFoundError for a missing file
    if not is_cifti(source):
        actual = source if isinstance(source, str | os.PathLike) else type(source).__name__
        raise ValueError(f"{requirement}, as a path or a nibabel image; got {actual}.")
    if isinstance(source, nib.Cifti2Image):
        data, axes = source.dataobj, _get_axes(source.header)
    else:
        data, axes = _open_file(Path(source).expanduser(), argument)
    file_type = _FILE_TYPES.get(tuple(map(type, axes)), "file of another type")
    if file_type not in file_types:
        raise ValueError(f"{requirement}; got a {file_type}.{_USAGE_HINTS.get(file_type, '')}")
    return CiftiMatrix(data, *axes)


def _open_file(path: Path, argument: str) -> tuple[ArrayProxy, tuple[cifti2.Axis, ...]]:
    """Parse the header directly, as ``nibabel.load`` rejects FieldTrip's voxel sizes of 0."""
    errors = (ValueError, ExpatError, HeaderDataError, WrapStructError)
    with translate_read_errors(argument, *errors), path.open("rb") as file:
        header = nib.Nifti2Header(file.read(_NIFTI2_HEADER_BYTES), check=False)
        file.seek(0)
        header_bytes = file.read(header.get_data_offset())
    if b'<CIFTI Version="1' in header_bytes[:_XML_ROOT_BYTES]:
        raise ValueError(
            f"{argument} is a CIFTI-1 file, and only CIFTI-2 is supported. Convert it with "
            f"wb_command -file-convert -cifti-version-convert {path} 2 <output>."
        )
    with translate_read_errors(argument, *errors):
        axes, data = _parse_axes(header_bytes), ArrayProxy(path, header)
        return data.reshape(data.shape[4:]), axes


# Parsing takes longer than averaging a scan, and the scans of a study share one header.
@lru_cache(maxsize=4)
def _parse_axes(header_bytes: bytes) -> tuple[cifti2.Axis, ...]:
    header = nib.Nifti2Header.from_fileobj(io.BytesIO(header_bytes), check=False)
    (xml,) = (part for part in header.extensions if isinstance(part, cifti2.Cifti2Extension))
    return _get_axes(xml.get_content())


def _get_axes(header: cifti2.Cifti2Header) -> tuple[cifti2.Axis, ...]:
    return tuple(header.get_axis(axis) for axis in sorted(header.mapped_indices))


def read_dscalar(source: object, argument: str, axis: cifti2.BrainModelAxis) -> np.ndarray:
    """Return the single map of a dscalar, which must be on the grayordinates of ``axis``."""
    dscalar = open_cifti(source, argument, ("dscalar",))
    if len(dscalar.rows) != 1:
        raise ValueError(f"{argument} must contain one map; got {len(dscalar.rows)}.")
    if dscalar.columns != axis:
        raise ValueError(
            f"The {len(dscalar.columns):,} grayordinates of {argument} are not the {len(axis):,} "
            "of the scans. Convert it with wb_command -cifti-create-dense-from-template."
        )
    return dscalar.read_data(argument)[0]


def create_dscalar(values: np.ndarray, name: str, axis: cifti2.BrainModelAxis) -> nib.Nifti2Image:
    """Return a dscalar as its underlying NIfTI-2 image.

    A ``Cifti2Image`` would copy its header once and parse it twice, which triples the time.
    """
    xml = cifti2.Cifti2Header.from_axes((cifti2.ScalarAxis([name]), axis)).to_xml()
    image = nib.Nifti2Image(values.reshape(1, 1, 1, 1, 1, -1), None)
    image.header.set_intent("ConnDenseScalar", name="ConnDenseScalar")
    image.header.extensions.append(nib.nifti1.Nifti1Extension(_XML_EXTENSION_CODE, xml))
    return image
