"""The reader for MATLAB files, including the ROI-to-ROI results of the CONN toolbox."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from neuro._arrays import to_array
from neuro._messages import format_list


@dataclass(frozen=True, eq=False)
class NamedArray:
    """Time series or matrices with CONN's names, which are ``<set of regions>.<region>``."""

    values: np.ndarray  # (time or regions, regions), or a stack with scans first
    names: pd.Index


def read_matlab(path: Path, scan_type: str, variable: str | None) -> np.ndarray | NamedArray:
    """Read one numeric variable, with the names in any variables ``names`` and ``names2``."""
    from scipy import io, sparse

    with path.open("rb") as file:
        try:
            shapes = {name: (shape, dtype) for name, shape, dtype in io.whosmat(file)}
            matrices = [
                name
                for name, (shape, dtype) in shapes.items()
                if min(shape) > 1 and dtype not in ("char", "cell", "struct")
            ]
            if {"Z", "names2"} <= set(shapes):  # CONN also stores standard errors
                matrices = ["Z"]
            name = variable or (matrices[0] if len(matrices) == 1 else "")
            variables = io.loadmat(file, variable_names=[name, "names", "names2"])
        except (
            NotImplementedError,
            OSError,
            ValueError,
            io.matlab.MatReadError,
            zlib.error,
        ) as error:
            message = f"{path} cannot be read ({error}). Save it with save(..., '-v7')."
            raise ValueError(message) from None
    if (data := variables.get(name)) is None:
        contents = format_list(f"{name} {shape}" for name, (shape, _) in shapes.items())
        raise ValueError(f"{path} contains {contents}. Select one with variable='...'.")
    array = to_array(data.toarray() if sparse.issparse(data) else data, f"{name} in {path}")
    names, targets = (_get_strings(variables.get(key)) for key in ("names", "names2"))
    if array.ndim == 3 and (len(targets) or not _has_scans_first(array, scan_type)):
        array = np.moveaxis(array, 2, 0)
    if len(targets):
        return _select_sources(array, names, targets, path)
    return NamedArray(array, names) if len(names) == array.shape[-1] else array


def _has_scans_first(stack: np.ndarray, scan_type: str) -> bool:
    """Return whether a stack is matrices that are square only with scans first, as from NumPy."""
    if not stack.shape[0] != stack.shape[1] == stack.shape[2]:
        return False
    return scan_type == "pconn" or np.allclose(stack[0], stack[0].T, equal_nan=True)


def _get_strings(array: np.ndarray | None) -> pd.Index:
    """Return the strings of a cell array, or the rows of a character array."""
    cells = np.ravel([] if array is None else array)
    return pd.Index(["".join(map(str, np.ravel(cell))).strip() for cell in cells], dtype=object)


def _select_sources(
    values: np.ndarray, names: pd.Index, targets: pd.Index, path: Path
) -> NamedArray:
    """Reduce CONN's (sources, targets) matrices to the regions that are both."""
    if values.shape[-2:] != (len(names), len(targets)) or not targets.is_unique:
        raise ValueError(
            f"{path} has {len(names)} names and {targets.nunique()} distinct names2, for matrices "
            f"of shape {values.shape[-2:]}. They must name each row and each column once."
        )
    rows = np.flatnonzero(names.isin(targets))
    matrices = values[..., rows[:, None], targets.get_indexer(names[rows])]
    is_undefined = np.isnan(matrices) & np.eye(len(rows), dtype=bool)  # CONN's diagonal is NaN
    return NamedArray(np.where(is_undefined, 0, matrices), names[rows])
