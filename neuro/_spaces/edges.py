"""The space of one feature per pair of regions."""

import math
from typing import Literal, Self, TypeAlias, get_args

import numpy as np
import pandas as pd

from neuro._arrays import Shape, allocate_array, squeeze_shape, to_array
from neuro._atlas.alignment import get_edge_order, get_matrix_order, get_region_order
from neuro._atlas.atlas import Atlas, check_atlas
from neuro._atlas.regions import Grouping, get_group_codes, get_unique_names
from neuro._docstrings import fill_doc
from neuro._io.serialization import Arrays, Json
from neuro._io.surfaces import MeshLike
from neuro._io.tables import has_row_label_column
from neuro._messages import check_choice, format_list
from neuro._spaces.edge_list import DirectedEdgeList, EdgeList
from neuro._spaces.importance import extract_series
from neuro._spaces.regions import RegionSpace
from neuro._spaces.scans import (
    ScanList,
    Scans,
    compute_correlations,
    find_uncovered_regions,
    is_symmetric,
    run_per_scan,
)
from neuro._spaces.space import Space, raise_for_invalid_scans

Order: TypeAlias = Literal["tril", "triu", "matrix", "directed"]

_MEMORY_HINT = "Pass the scans in batches, or as float32."


@fill_doc
class EdgeSpace(Space):
    """The space of a connectome: one feature per pair of regions.

    Parameters
    ----------
    atlas : Atlas
        The regions, at least two.
    order : {"tril", "triu", "matrix", "directed"}
        How the model's inputs are laid out. There is no default, because the wrong order gives a
        plausible wrong map. ``"tril"`` is ``numpy.tril_indices``, nilearn, and MATLAB's *upper*
        triangle; ``"triu"`` is ``numpy.triu_indices`` and ``squareform``; ``"matrix"`` is the whole
        matrix, square or flattened. ``"directed"`` is a whole matrix too, in which the edge from a
        row's region to a column's differs from the reverse, as in gPPI or Granger causality.
    diagonal : bool, default=False
        Whether each region's entry with itself is a feature.

    Attributes
    ----------
    %(space_attributes)s

    Examples
    --------
    >>> import neuro
    >>> space = neuro.EdgeSpace(neuro.brainnetome().subset([1, 2, 3, 4]), order="tril")
    >>> edges = space.map([0, 0, 1, 0, 0, 0]).edges(top=1)
    >>> edges[["source_name", "target_name"]].to_numpy().tolist()
    [['A8m_R', 'A8dl_L']]
    """

    atlas: Atlas
    edge_list: EdgeList
    feature_type = "edges"
    native_levels = ("edges",)
    _labels_hint = "Label each edge with a pair of region names or label ids, as a MultiIndex."

    def __init__(self, atlas: Atlas, order: Order, diagonal: bool = False) -> None:
        check_choice("order", order, get_args(Order))
        check_choice("diagonal", diagonal, (False, True))
        self.atlas = check_atlas(atlas)
        self.order = order
        self.diagonal = bool(diagonal)
        n = len(atlas)
        if n < 2:
            raise ValueError("atlas has one region, and an edge needs two.")
        self.directed = order == "directed"
        edge_list_type = DirectedEdgeList if self.directed else EdgeList
        self.edge_list = edge_list_type(n, self.diagonal, sort_by_target=order == "tril")
        self._is_square = order in ("matrix", "directed")
        self.shape = (n, n) if self._is_square else (len(self.edge_list),)

    @classmethod
    def from_saved(cls, atlas: Atlas | None, settings: Json, arrays: Arrays) -> Self:
        return cls(check_atlas(atlas), settings["order"], settings["diagonal"])

    def vectorize(self, matrices: Scans, *, variable: str | None = None) -> np.ndarray:
        """Convert matrices to this space's features, with their values unchanged.

        NaN is passed on, for :meth:`check` to report. A region with no signal, for which pipelines
        write 0 at every edge of a dense matrix, gets NaN too.

        Parameters
        ----------
        matrices : Tensor, ndarray, DataFrame, path-like or list of them
            Shape (n_scans, n_regions, n_regions), or one matrix. A file is a text table, a pconn, a
            ``.npy``, a ``.mat`` or a ``.netcc``. Regions with labels are aligned by them.
        variable : str, optional
            The variable to read from a ``.mat`` or ``.netcc`` file with several matrices.

        Returns
        -------
        ndarray
            Shape ``(n_scans, *space.shape)``, or ``space.shape`` for a single matrix.

        Raises
        ------
        ValueError
            If a matrix does not match the atlas, or is asymmetric where edges are undirected.

        Examples
        --------
        >>> import neuro
        >>> space = neuro.EdgeSpace(neuro.brainnetome().subset([1, 2, 3]), order="triu")
        >>> space.vectorize([[1, 0.2, 0.3], [0.2, 1, 0.4], [0.3, 0.4, 1]])
        array([0.2, 0.3, 0.4])
        """
        scans = ScanList(matrices, "matrices", self.atlas, "pconn", variable)
        n = len(self.atlas)
        features = allocate_array((len(scans), *self.shape), scans.dtype, _MEMORY_HINT)
        for index in range(len(scans)):
            scan = scans.load_scan(index)
            if isinstance(scan, pd.DataFrame):
                scan = self._align_matrix(_set_row_labels(scan), "matrices")
            matrix = to_array(scan, "matrices")
            if squeeze_shape(matrix.shape) != (n, n):
                raise ValueError(
                    f"matrices must be {n} x {n}, as the atlas has {n} regions; "
                    f"scan {scans.format_name(index)} has shape {matrix.shape}."
                )
            matrix = matrix.reshape(n, n)
            self._check_symmetry(matrix, scans.format_name(index), "matrices")
            # The rows of empty regions are NaN throughout, and `check` reports those.
            if self._is_square and np.isfinite(matrix[~np.isfinite(matrix.diagonal())]).any():
                raise ValueError(
                    f"The diagonal of matrices is not finite in scan {scans.format_name(index)}, "
                    "as after Fisher's z. Set it to 0."
                )
            if len(uncovered := find_uncovered_regions(matrix)):
                matrix = matrix.astype(scans.dtype)
                matrix[uncovered] = matrix[:, uncovered] = np.nan
            features[index] = self.extract_features(matrix)
        return features[0] if scans.is_single else features

    def connectivity(self, time_series: Scans, *, variable: str | None = None) -> np.ndarray:
        """Compute each scan's functional connectivity, as Pearson correlations with no shrinkage.

        Parameters
        ----------
        time_series : Tensor, ndarray, DataFrame, path-like or list of them
            Shape (n_timepoints, n_regions) per scan; lengths may differ. A file is a text table, a
            ptseries, a ``.npy``, a ``.mat`` or a ``.netts``. Regions with labels are aligned by
            them.
        variable : str, optional
            The variable to read from a ``.mat`` file with several matrices.

        Returns
        -------
        ndarray
            Shape ``(n_scans, *space.shape)``, or ``space.shape`` for a single 2D scan. float32
            stays float32.

        Raises
        ------
        ValueError
            If a region's signal is constant or not finite, or `order` is ``"directed"``.

        Examples
        --------
        >>> import numpy as np
        >>> import neuro
        >>> scans = np.random.default_rng(0).normal(size=(5, 100, 246))
        >>> neuro.EdgeSpace(neuro.brainnetome(), "tril").connectivity(scans).shape
        (5, 30135)
        """
        if self.directed:
            raise ValueError(
                "order='directed' is invalid for correlations, which have no direction. Use "
                "order='matrix', or pass your own directed matrices to vectorize."
            )
        scans = ScanList(time_series, "time_series", self.atlas, "ptseries", variable)
        features = allocate_array((len(scans), *self.shape), scans.dtype, _MEMORY_HINT)

        def correlate_scan(index: int) -> str:
            """Fill the scan's row of features, and return the description of any error."""
            name = scans.format_name(index)
            signals = self._prepare_signals(scans.load_scan(index), name)
            matrix, invalid = compute_correlations(signals, features.dtype)
            features[index] = self.extract_features(matrix)
            return f"scan {name}: {self.atlas.format_regions(invalid)}" if invalid.any() else ""

        errors = list(filter(None, run_per_scan(correlate_scan, len(scans))))
        raise_for_invalid_scans(errors, "time_series has empty, constant, NaN or infinite regions")
        return features[0] if scans.is_single else features

    def extract_features(self, matrix: np.ndarray) -> np.ndarray:
        """Convert one matrix to a row of features, without the checks of ``vectorize``."""
        if self._is_square:
            return matrix
        edges = self.edge_list
        return matrix.take(edges.backward if self.order == "tril" else edges.forward)

    def describe_features(self) -> str:
        size = " x ".join(f"{length:,}" for length in self.shape)
        layout = f"order={self.order!r}, diagonal={self.diagonal}"
        return f"{size} edges of {len(self.atlas)} regions ({layout})"

    def get_settings(self) -> Json:
        return super().get_settings() | {"order": self.order, "diagonal": self.diagonal}

    def get_layout(self, shape: Shape) -> np.ndarray:
        indices = np.arange(len(self.edge_list))
        return self.edge_list.to_matrix(indices + 1).ravel() - 1 if self._is_square else indices

    def compute_region_means(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts = np.full(len(self.atlas), self.edge_list.degree)
        return self.edge_list.compute_region_sums(values) / counts, counts

    def compute_block_means(
        self, values: np.ndarray, codes: np.ndarray, group_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.edge_list.compute_block_means(values, codes, group_count)

    def _prepare_signals(self, scan: object, name: str) -> np.ndarray:
        """Return one scan as (time, regions), with the regions in the atlas's order."""
        n = len(self.atlas)
        if isinstance(scan, pd.DataFrame) and scan.shape[1] == n:
            scan = scan.iloc[:, get_region_order(scan.columns, self.atlas.regions, "time_series")]
        signals = to_array(scan, "time_series")
        if signals.ndim != 2 or signals.shape[1] != n or len(signals) < 3:
            is_transposed = signals.ndim == 2 and signals.shape[0] == n != signals.shape[1]
            raise ValueError(
                f"time_series must be (time, {n} regions) per scan, with 3 or more time points; "
                f"scan {name} has shape {signals.shape}.{' Transpose it.' if is_transposed else ''}"
            )
        return signals

    def _check_symmetry(self, matrix: np.ndarray, scan: str, argument: str) -> None:
        if not self.directed and not is_symmetric(matrix):
            raise ValueError(
                f"Scan {scan} of {argument} is not symmetric, but order={self.order!r} is "
                "undirected. Use EdgeSpace(atlas, 'directed') to keep both directions, or m + m.T "
                "if only one triangle is filled."
            )

    def _check_finite_rows(self, rows: np.ndarray) -> None:
        """Also reject the zeros that stand for missing values in a region with no signal."""
        super()._check_finite_rows(rows)
        errors, to_matrix = [], self.edge_list.to_matrix
        for scan, values in enumerate(map(self._extract_values, rows)):
            if not values.all() and len(uncovered := find_uncovered_regions(to_matrix(values))):
                errors.append(f"scan {scan}: {self.atlas.format_regions(uncovered)}")
        summary = "inputs has regions with no signal, whose edges are all exactly 0,"
        raise_for_invalid_scans(errors, summary)

    def _check_row_values(self, rows: np.ndarray, scans: range) -> None:
        if self._is_square:
            for index, row in zip(scans, rows, strict=True):
                self._check_symmetry(row.reshape(self.shape), str(index), "inputs")

    def _align_matrix(self, frame: pd.DataFrame, argument: str) -> pd.DataFrame:
        return frame.iloc[
            get_matrix_order(frame.index, frame.columns, self.atlas.regions, argument)
        ]

    def _align_importance(self, importance: object) -> object:
        regions = self.atlas.regions
        if isinstance(importance, pd.DataFrame):
            frame = _set_row_labels(importance)
            if frame.shape == (len(regions),) * 2 and "importance" not in frame.columns:
                matrix = to_array(self._align_matrix(frame, "importance"), "importance")
                return self._convert_importance_matrix(matrix)
            importance = extract_series(importance, regions, has_edges=True)
        if isinstance(importance, pd.Series):
            order = self._get_edge_order(importance.index, "importance")
            if order is not None:
                return self._convert_importance_matrix(to_array(importance, "importance")[order])
        return super()._align_importance(importance)

    def _convert_importance_matrix(self, matrix: np.ndarray) -> np.ndarray:
        """Return a row of features, in which an undirected edge is the mean of its entries."""
        values = self.edge_list.extract_values(matrix.astype(float))
        return self.extract_features(self.edge_list.to_matrix(values))

    def _get_edge_order(self, labels: pd.Index, argument: str) -> np.ndarray | None:
        return get_edge_order(labels, self.atlas.regions, self.directed, self.diagonal, argument)

    def _get_feature_order(self, labels: pd.Index, argument: str) -> np.ndarray:
        order = self._get_edge_order(labels, argument)
        if order is None or not self._accepts_shape((len(labels),)):
            return super()._get_feature_order(labels, argument)
        return self.extract_features(order).ravel()

    def _get_feature_names(self) -> pd.MultiIndex:
        names, edges = get_unique_names(self.atlas.regions), self.edge_list
        codes = np.indices(self.shape).reshape(2, -1) if self._is_square else edges.get_endpoints()
        return pd.MultiIndex([names, names], list(codes), names=["source", "target"])

    def _get_region_space(self) -> RegionSpace:
        return RegionSpace(self.atlas)

    def _get_cluster_links(self, mesh: MeshLike | None) -> np.ndarray:
        edges = np.tile(np.arange(len(self.edge_list)), 2)
        return np.stack([edges, self.edge_list.get_endpoints().ravel()])

    def _accepts_shape(self, shape: Shape) -> bool:
        is_flattened = self._is_square and squeeze_shape(shape) == (math.prod(self.shape),)
        return is_flattened or super()._accepts_shape(shape)

    def _extract_values(self, row: np.ndarray) -> np.ndarray:
        return self.edge_list.extract_values(row) if self._is_square else row.ravel()

    def _get_feature_groups(self, shape: Shape, by: Grouping | None) -> np.ndarray:
        if by in ("region", "name"):
            raise ValueError(
                f"by={by!r} cannot group edges, as each edge belongs to two regions. Score the "
                "edges (by=None) and call brain.regions(), or group by gyrus, lobe or network."
            )
        groups = np.arange(len(self.edge_list))
        if by is not None:
            codes, names = get_group_codes(self.atlas.regions, by)
            groups = self.edge_list.get_block_indices(codes, len(names))
        if not self._is_square:
            return groups
        matrix = self.edge_list.to_matrix(groups)
        if not self.diagonal:
            # Diagonal entries are not edges: they get a group each, or one shared group with `by`.
            offsets = np.arange(len(matrix)) if by is None else 0
            np.fill_diagonal(matrix, groups.max() + 1 + offsets)
        return matrix

    def _get_shape_hint(self, shape: Shape) -> str:
        size = math.prod(shape)
        if size == len(self.atlas):
            return "That is one value per region: use RegionSpace."
        options = []
        n = (math.isqrt(8 * size + 1) + 1) // 2  # solves n (n - 1) / 2 = size
        if n * (n - 1) == 2 * size and len(squeeze_shape(shape)) == 1:
            options += [f"{n} regions with diagonal=False", f"{n - 1} regions with diagonal=True"]
        if math.isqrt(size) ** 2 == size:
            options.append(f"{math.isqrt(size)} regions with order='matrix'")
        return f"That would fit {', or '.join(options)}." if options else "That fits no atlas size."

    def _format_features(self, mask: np.ndarray) -> str:
        """Name the regions whose edges are all in ``mask``, and then its remaining edges."""
        edges = self.edge_list
        is_complete = edges.compute_region_sums(mask.astype(float)) >= edges.degree - self.diagonal
        remaining = np.flatnonzero(mask & ~is_complete[edges.source] & ~is_complete[edges.target])
        parts = []
        if is_complete.any():
            parts.append(f"every edge of {self.atlas.format_regions(is_complete, 20)}")
        if len(remaining):
            names = self.atlas.regions["name"].to_numpy()
            pairs = (f"{names[edges.source[i]]} to {names[edges.target[i]]}" for i in remaining[:3])
            parts.append(f"{len(remaining):,} edge(s), starting with {format_list(pairs)}")
        return " and ".join(parts)


def _set_row_labels(frame: pd.DataFrame) -> pd.DataFrame:
    """Make the first column the index, if a matrix was read from a file with its row labels."""
    if frame.shape[1] == len(frame) + 1 and has_row_label_column(frame):
        return frame.set_index(frame.columns[0])
    return frame
