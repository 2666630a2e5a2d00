"""Time series and matrices of scans: listing, loading in region order, and correlation."""

import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TypeAlias, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike
from threadpoolctl import ThreadpoolController

from neuro._arrays import Numbers, to_array
from neuro._atlas.alignment import (
    find_region_indices,
    get_matrix_order,
    get_region_order,
    is_sequential_index,
)
from neuro._atlas.atlas import Atlas
from neuro._io.derivatives import check_distinct_acquisitions, find_retained_volumes
from neuro._io.formats import ScanType, read_scan_file
from neuro._io.matlab import NamedArray
from neuro._io.tables import create_region_labels
from neuro._messages import format_list

ScanLike: TypeAlias = Numbers | str | os.PathLike[str]
Scans: TypeAlias = ScanLike | Iterable[ScanLike]
_Scan: TypeAlias = np.ndarray | pd.DataFrame | Path
_T = TypeVar("_T")

_MIN_PARALLEL_SCANS = 8
_MAX_THREADS = 8
_SYMMETRY_TOLERANCE = 1e-4  # relative to the largest edge; above any rounding error
_MAX_ZERO_FRACTION = 0.2  # of a dense matrix, in which only rounding gives exact zeros


class ScanList:
    """A user's time series ("ptseries") or matrices ("pconn"). Files are read on access.

    Attributes
    ----------
    is_single : bool
        Whether ``data`` was one 2D scan rather than a collection.
    dtype : type
        float32 if all scans are float32 arrays, and else float64.
    """

    def __init__(
        self, data: Scans, argument: str, atlas: Atlas, scan_type: ScanType, variable: str | None
    ) -> None:
        self._atlas, self._scan_type, self._variable = atlas, scan_type, variable
        self._known_regions = (
            atlas.regions if atlas.parent_regions is None else atlas.parent_regions
        )
        if isinstance(data, str | os.PathLike):  # a single file may contain a stack
            data = self._read_file(Path(data).expanduser())
        self._scans, self.is_single = _split_scans(data, argument)
        if not self._scans:
            raise ValueError(f"{argument} contains no scans.")
        check_distinct_acquisitions((s for s in self._scans if isinstance(s, Path)), argument)
        is_float32 = all(
            not isinstance(scan, Path) and np.asarray(scan).dtype == np.float32
            for scan in self._scans
        )
        self.dtype = np.float32 if is_float32 else np.float64

    def __len__(self) -> int:
        return len(self._scans)

    def load_scan(self, index: int) -> np.ndarray | pd.DataFrame:
        scan = self._scans[index]
        return self._read_file(scan) if isinstance(scan, Path) else scan

    def format_name(self, index: int) -> str:
        """Identify a scan for a message, by its index and any path."""
        scan = self._scans[index]
        return f"{index} ({scan})" if isinstance(scan, Path) else str(index)

    def _read_file(self, path: Path) -> np.ndarray:
        """Return a file's values with their regions in the atlas's order."""
        data = read_scan_file(path, self._scan_type, self._variable)
        is_matrix = self._scan_type == "pconn"
        if isinstance(data, NamedArray):
            _check_scan_type(data.values, is_matrix, path)
            indices, columns = _select_region_set(data.names, self._known_regions, path)
            values = data.values[..., indices[:, None] if is_matrix else slice(None), indices]
            return self._align_regions(values.astype(float), columns, columns, path)
        if isinstance(data, pd.DataFrame) and isinstance(data.columns, pd.RangeIndex):
            data = self._recover_header(data, path)
        _check_scan_type(np.asarray(data), is_matrix, path)
        values = np.asarray(data, float)
        columns = rows = pd.RangeIndex(values.shape[-1])
        if isinstance(data, pd.DataFrame):
            if list(map(str, data.columns)) != list(map(str, columns)):  # else a default header
                columns = rows = data.columns
            if is_matrix and _has_row_labels(data):
                rows = data.index
            if not is_matrix and (retained := find_retained_volumes(path, len(data))) is not None:
                values = values[retained]
        return self._align_regions(values, rows, columns, path)

    def _recover_header(self, frame: pd.DataFrame, path: Path) -> pd.DataFrame:
        """Look for labels that only the atlas can tell from a row of integers or a comment."""
        regions = self._known_regions
        words = re.findall(r"[^\s,;'\"\[\]()]+", " ".join(frame.attrs.get("comments", [])))
        names = set(regions["name"]).intersection(word for word in words if not word.isdecimal())
        if len(names) > 1:
            raise ValueError(
                f"A comment in {path} names regions ({format_list(sorted(names), 3)}), but is not "
                f"a header of its {frame.shape[1]} columns. Give it one cell for each column."
            )
        if frame.empty or (self._scan_type == "pconn" and len(frame) == frame.shape[1]):
            return frame
        ids = frame.iloc[0]
        if ids.is_unique and set(self._atlas.regions.index) <= set(ids) <= set(regions.index):
            return pd.DataFrame(frame.to_numpy()[1:], columns=pd.Index(ids, int, name="id"))
        return frame

    def _align_regions(
        self, values: np.ndarray, rows: pd.Index, columns: pd.Index, path: Path
    ) -> np.ndarray:
        is_matrix = self._scan_type == "pconn"
        if columns.name == "id" and len(unknown := columns.difference(self._known_regions.index)):
            raise ValueError(
                f"{path} has label ids that the atlas lacks: {format_list(unknown, 5)}. Load the "
                "atlas that it was made with."
            )
        regions = self._get_file_regions(columns)
        if len(columns) != len(regions) and is_sequential_index(columns):
            is_transposed = not is_matrix and values.shape[-2] == len(regions)
            raise ValueError(
                f"{path} has {len(columns)} columns that name no regions, and the atlas has "
                f"{len(self._atlas)} regions. "
                + ("Transpose it." if is_transposed else "Load the atlas that it was made with.")
            )
        selection = regions.index.get_indexer(self._atlas.regions.index)
        if not is_matrix:
            return values[..., get_region_order(columns, regions, str(path))[selection]]
        row_order, column_order = get_matrix_order(rows, columns, regions, str(path))
        return values[..., row_order[selection, None], column_order[selection]]

    def _get_file_regions(self, labels: pd.Index) -> pd.DataFrame:
        """Return the atlas's regions, plus those of the file that ``Atlas.subset`` dropped."""
        regions, parent = self._atlas.regions, self._atlas.parent_regions
        if parent is None or len(labels) <= len(regions):
            return regions
        if len(labels) == len(parent):
            return parent
        is_named = np.isin(np.arange(len(parent)), find_region_indices(labels, parent))
        is_named &= labels.name == "id" or not is_sequential_index(labels)
        return parent[is_named | parent.index.isin(regions.index)]


def _split_scans(data: Scans, argument: str) -> tuple[list[_Scan], bool]:
    """Return the scans, and whether ``data`` was a single 2D one."""
    if isinstance(data, pd.DataFrame):
        return [data], True
    if isinstance(data, set | frozenset):
        raise TypeError(f"{argument} is a set, which has no order. Sort it to match your labels.")
    if hasattr(data, "ndim") and getattr(getattr(data, "dtype", None), "kind", "f") not in "OU":
        array = to_array(data, argument)
        return ([array], True) if array.ndim <= 2 else (list(array), False)
    if isinstance(data, dict) or not isinstance(data, Iterable):
        raise TypeError(
            f"{argument} must be an array, a path or a list of scans; got {type(data).__name__}."
        )
    scans = [_convert_scan(scan, argument) for scan in data]
    if scans and isinstance(scans[0], np.ndarray) and scans[0].ndim == 1:  # a nested list
        return [to_array(scans, argument)], True
    return scans, False


def _convert_scan(scan: object, argument: str) -> _Scan:
    if isinstance(scan, str | os.PathLike):
        return Path(scan).expanduser()
    return scan if isinstance(scan, pd.DataFrame) else to_array(scan, argument)


def _select_region_set(
    names: pd.Index, regions: pd.DataFrame, path: Path
) -> tuple[np.ndarray, pd.Index]:
    """Return the indices and labels of the atlas's regions among CONN's, which may span atlases.

    CONN's names are ``<set>.<name>``, or ``<set>.cluster<id>`` for an atlas with no names.
    """
    parts = [name.partition(".") for name in names]
    set_names = pd.Index([set_name for set_name, _, _ in parts])
    is_matched = find_region_indices(names, regions) >= 0
    if is_matched.any() or not any(dot for _, dot, _ in parts):
        indices = np.flatnonzero(set_names.isin(set_names[is_matched]) | (not is_matched.any()))
        return indices, names[indices]
    labels = pd.Index([re.sub(r"^cluster(?=\d+$)", "", label) for _, _, label in parts])
    candidates = {}
    for set_name in set_names.unique():
        indices = np.flatnonzero(set_names == set_name)
        candidates[set_name] = indices, create_region_labels(labels[indices])
    scores = {
        set_name: ((find_region_indices(labels, regions) >= 0).sum(), -len(labels))
        for set_name, (_, labels) in candidates.items()
    }
    best = [set_name for set_name, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise ValueError(
            f"The sets of regions {format_list(best)} in {path} match the atlas equally well. Add "
            f"a column to atlas.regions that has each region's full name, such as {names[0]!r}."
        )
    return candidates[best[0]]


def _has_row_labels(matrix: pd.DataFrame) -> bool:
    """Treat sequential row labels as absent, unless the columns have the same labels."""
    is_sequential = is_sequential_index(matrix.index)
    return not is_sequential or set(map(str, matrix.index)) == set(matrix.columns)


def _check_scan_type(values: np.ndarray, is_matrix: bool, path: Path) -> None:
    if values.ndim not in (2, 3):
        raise ValueError(f"{path} must contain a 2D table or a 3D stack; got shape {values.shape}.")
    is_square = values.shape[-1] == values.shape[-2]
    if is_matrix and not is_square:
        raise ValueError(
            f"{path} must contain square matrices; got shape {values.shape}. Pass time series to "
            "connectivity."
        )
    if not is_matrix and is_square and is_symmetric(values[0] if values.ndim == 3 else values):
        raise ValueError(f"{path} contains a symmetric matrix, not time series. Use vectorize.")


def is_symmetric(matrix: np.ndarray) -> bool:
    if (matrix.dtype.kind == "f" and _has_equal_products(matrix)) or np.array_equal(
        matrix, matrix.T
    ):
        return True
    edges = np.where(np.eye(len(matrix), dtype=bool), 0.0, matrix)
    scale = np.abs(edges[np.isfinite(edges)]).max(initial=0)
    return np.allclose(edges, edges.T, rtol=0, atol=_SYMMETRY_TOLERANCE * scale, equal_nan=True)


def _has_equal_products(matrix: np.ndarray) -> bool:
    """Compare M v with v M for a random v, which is faster than a strided read of the transpose."""
    vector = _get_random_vector(len(matrix), matrix.dtype)
    with np.errstate(all="ignore"):  # a matrix that is not finite gives False
        product = matrix @ vector
        # With a large diagonal, the rounding error could mask an asymmetric edge.
        rounding_error = np.finfo(matrix.dtype).eps * np.abs(product).max()
        difference = np.abs(product - vector @ matrix).max() + rounding_error
        return bool(difference < _SYMMETRY_TOLERANCE * np.abs(matrix.diagonal(1)).max(initial=0))


@cache
def _get_random_vector(length: int, dtype: np.dtype) -> np.ndarray:
    rng = np.random.default_rng(0)
    return (rng.uniform(1, 2, length) * rng.choice([-1, 1], length)).astype(dtype)


def run_per_scan(function: Callable[[int], _T], scan_count: int) -> list[_T]:
    """Call ``function`` with each scan index, on as many threads as BLAS may use.

    One scan's matrix product is too small for multithreaded BLAS, which stalls on busy cores.
    """
    if scan_count < _MIN_PARALLEL_SCANS:
        return [function(index) for index in range(scan_count)]
    blas = ThreadpoolController().select(user_api="blas")
    thread_count = min((library["num_threads"] for library in blas.info()), default=1)
    with blas.limit(limits=1), ThreadPoolExecutor(min(thread_count, _MAX_THREADS)) as pool:
        return list(pool.map(function, range(scan_count)))


def compute_correlations(signals: np.ndarray, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the Pearson matrix of (time, regions), and a mask of constant or non-finite ones."""
    with np.errstate(invalid="ignore", divide="ignore"):
        # This makes a constant column exactly 0, which subtracting its mean may not.
        normalized = np.subtract(signals, signals[0], dtype=float)
        normalized -= normalized.mean(0)
        norms = np.sqrt(np.einsum("ij,ij->j", normalized, normalized))
        normalized *= 1 / norms
        normalized = normalized.astype(dtype, copy=False)
        correlations = np.clip(normalized.T @ normalized, -1, 1)
    return correlations, ~(np.isfinite(norms) & (norms > 0))


def find_uncovered_regions(matrix: np.ndarray) -> np.ndarray:
    """Return the indices of regions whose edges are all exactly 0, in an otherwise dense matrix.

    nilearn, AFNI and CONN give r = 0 for a region with no signal. In a thresholded or structural
    matrix, which has many other zeros, a region may have no edges for good reason.
    """
    none = np.array([], np.intp)
    if matrix[0, 1:].all():  # every region has an edge in the first row or is that row's own
        return none
    has_edge = (matrix != 0) & ~np.eye(len(matrix), dtype=bool)
    is_covered = has_edge.any(axis=0) | has_edge.any(axis=1)
    count = is_covered.sum()
    is_dense = has_edge.sum() >= (1 - _MAX_ZERO_FRACTION) * count * (count - 1)
    return np.flatnonzero(~is_covered) if is_dense and count > max(len(matrix) / 2, 2) else none
