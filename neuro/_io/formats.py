"""The registries of file formats: readers of time series and matrices, and writers of maps."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias, cast

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.cifti2 import ParcelsAxis

from neuro._arrays import to_array
from neuro._io.afni import read_netcc, read_netts, read_text_scan
from neuro._io.cifti import is_cifti, open_cifti
from neuro._io.matlab import NamedArray, read_matlab
from neuro._io.tables import write_tsv

ScanType: TypeAlias = Literal["ptseries", "pconn"]  # time series or matrices, in any format
# (time or regions, regions) with any labels, or a stack with scans first.
ScanData: TypeAlias = np.ndarray | pd.DataFrame | NamedArray
ScanReader: TypeAlias = Callable[[Path, ScanType, str | None], ScanData]  # last is `variable`
# The representations of a map that BrainMap.save offers to writers: two nibabel images, four
# DataFrames, and the edge matrix over the rows of "nodes".
Representation: TypeAlias = Literal[
    "volume", "dscalar", "regions", "blocks", "edges", "nodes", "matrix"
]


def read_scan_file(path: Path, scan_type: ScanType, variable: str | None) -> ScanData:
    """Read time series or matrices with the reader that is registered for the file's suffix."""
    suffix = path.suffix.lower()
    if suffix not in SCAN_READERS or (suffix == ".nii" and not is_cifti(path)):
        path.stat()  # raises FileNotFoundError for a missing file
        suffixes = ", ".join(SCAN_READERS).replace(".nii", f".{scan_type}.nii")
        raise ValueError(
            f"{path} must be in one of the formats {suffixes}. Pass images to atlas.extract first."
        )
    return SCAN_READERS[suffix](path, scan_type, variable)


def _read_npy(path: Path, *_: object) -> np.ndarray:
    try:
        return to_array(np.load(path, allow_pickle=False), str(path))
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a plain NumPy array of numbers: {error}") from error


def _read_parcellated_cifti(path: Path, scan_type: ScanType, _: object) -> pd.DataFrame:
    cifti = open_cifti(path, str(path), (scan_type,))
    data, names = cifti.read_data(str(path)).astype(float), cast(ParcelsAxis, cifti.columns).name
    if scan_type == "ptseries":
        return pd.DataFrame(data, columns=names)
    return pd.DataFrame(data.T, names, cast(ParcelsAxis, cifti.rows).name)  # as Workbench shows it


def _write_brainnet_nodes(nodes: pd.DataFrame, path: Path) -> None:
    """Write BrainNet Viewer's six columns: x, y, z, colour, size, and a label with no spaces."""
    lines = []
    for x, y, z, value, name in nodes[["x", "y", "z", "importance", "name"]].to_numpy():
        label = ".".join(name.split())
        lines.append(f"{x:.2f}\t{y:.2f}\t{z:.2f}\t{value:.9g}\t{abs(value):.9g}\t{label}\n")
    path.write_text("".join(lines), encoding="utf-8")


def _write_brainnet_edges(matrix: np.ndarray, path: Path) -> None:
    np.savetxt(path, matrix, fmt="%.9g", delimiter="\t")


SCAN_READERS: dict[str, ScanReader] = {  # by lower-case suffix
    **dict.fromkeys((".tsv", ".csv", ".txt", ".1d", ".par"), read_text_scan),
    ".nii": _read_parcellated_cifti,
    ".npy": _read_npy,
    ".mat": read_matlab,
    ".netcc": read_netcc,
    ".netts": read_netts,
}

# By file name. A file is written for every map that has its representation.
MAP_WRITERS: dict[str, tuple[Representation, Callable[[Any, Path], object]]] = {
    "importance.nii.gz": ("volume", nib.Nifti1Image.to_filename),
    "importance.dscalar.nii": ("dscalar", nib.Nifti2Image.to_filename),
    "regions.tsv": ("regions", write_tsv),
    "blocks.tsv": ("blocks", write_tsv),
    "edges.tsv": ("edges", write_tsv),
    "brainnet.node": ("nodes", _write_brainnet_nodes),
    "brainnet.edge": ("matrix", _write_brainnet_edges),
}
