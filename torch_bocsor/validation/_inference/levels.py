"""Parse the `levels` argument: sets of features to test together, and graphs for clusters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from torch_bocsor._data.alignment import get_index, get_indexer, is_default_index
from torch_bocsor._data.inputs import InputSpec
from torch_bocsor._data.labels import to_label_array


@dataclass(frozen=True)
class Level:
    """A 0/1 matrix with one row per feature, or per group of `feature_mask`."""

    matrix: sparse.csr_array
    names: pd.Index | None
    """The name of each column's set of features. None for a graph, whose columns are nodes that
    connect the features that share them."""


def parse_levels(levels: object, spec: InputSpec, group_ids: np.ndarray) -> dict[str, Level]:
    """Validate `levels`, and merge the rows of the features that `group_ids` ties together."""
    if levels is None:
        return {}
    if not isinstance(levels, Mapping):
        raise TypeError(
            f"`levels` is a {type(levels).__name__}. Pass a dict from a name to a level, such as "
            '`space.get_levels("region", "network")`.'
        )
    features = np.arange(len(group_ids))
    ties = sparse.csr_array((np.ones(len(features)), (group_ids, features)))
    parsed = {}
    for name, level in levels.items():
        matrix, names = _parse_level(level, f"levels[{name!r}]", spec)
        matrix = ((ties @ abs(matrix)) > 0).astype(np.float32)
        if names is not None:
            is_used = matrix.sum(axis=0) > 0
            matrix, names = matrix[:, is_used], names[is_used].rename(name)
        parsed[name] = Level(matrix, names)
    return parsed


def _parse_level(level: Any, name: str, spec: InputSpec) -> tuple[Any, pd.Index | None]:
    if sparse.issparse(level):
        matrix, names = _to_incidence(sparse.csr_array(level, dtype=np.float32)), None
    elif isinstance(level, pd.DataFrame):
        matrix, names = _parse_membership(level, name), level.columns.to_flat_index()
    else:
        matrix, names = _parse_labels(level, name, spec)
    feature_count = sum(spec.widths)
    if matrix.shape[0] != feature_count:
        raise ValueError(
            f"`{name}` describes {matrix.shape[0]:,} features, but `inputs` has {feature_count:,} "
            "per row. Pass one label, or one row of a matrix, per feature."
        )
    if names is not None and not matrix.count_nonzero():
        raise ValueError(f"`{name}` assigns no feature to any group.")
    indexer = _get_feature_indexer(get_index(level), name, spec)
    if (
        names is None
        and _get_feature_indexer(getattr(level, "feature_names", None), name, spec) is not None
    ):
        raise ValueError(
            f"The columns of `inputs` are in another order than the features of `{name}`, but "
            "clusters list their members by position. Reorder the columns to match the space."
        )
    return matrix if indexer is None else matrix[indexer], names


def _parse_labels(level: Any, name: str, spec: InputSpec) -> tuple[sparse.csr_array, pd.Index]:
    if not isinstance(level, pd.Series | pd.Categorical | pd.Index):
        level = to_label_array(level)
        if level.ndim > 1 and (level.shape,) != spec.shapes:
            raise ValueError(
                f"`{name}` has shape {level.shape}, but the rows of `inputs` have shape {spec}. "
                "Pass one label per feature, memberships as a DataFrame, or a graph as a SciPy "
                "sparse matrix."
            )
        level = level.ravel()
    codes, names = pd.factorize(level, sort=isinstance(level.dtype, pd.CategoricalDtype))
    members = np.flatnonzero(codes >= 0)
    entries = np.ones(len(members)), (members, codes[members])
    return sparse.csr_array(entries, (len(codes), len(names))), pd.Index(list(names))


def _parse_membership(table: pd.DataFrame, name: str) -> sparse.csr_array:
    is_numeric = all(pd.api.types.is_numeric_dtype(dtype) for dtype in table.dtypes)
    if not (is_numeric and table.columns.is_unique):
        raise ValueError(
            f"`{name}` is a DataFrame, so it needs one distinctly named column of 0 and 1 per "
            "group. For one label per feature, pass a single column as a Series."
        )
    if all(isinstance(dtype, pd.SparseDtype) for dtype in table.dtypes):
        matrix = sparse.csr_array(table.sparse.to_coo(), dtype=np.float32)
    else:
        matrix = sparse.csr_array(table.to_numpy(np.float32, na_value=0))
    if not np.isin(matrix.data, (0, 1)).all():
        raise ValueError(
            f"`{name}` is a DataFrame with values other than 0 and 1, so it is no membership "
            "matrix. For one label per feature, pass a single column as a Series."
        )
    return matrix


def _to_incidence(graph: sparse.csr_array) -> sparse.csr_array:
    """Give each link of a square adjacency matrix a node. Any other matrix has nodes already."""
    if graph.shape[0] != graph.shape[1]:
        return graph
    links = np.concatenate(sparse.triu(abs(graph) + abs(graph.T), k=1).nonzero())
    link_count = len(links) // 2
    entries = np.ones(len(links)), (links, np.tile(np.arange(link_count), 2))
    return sparse.csr_array(entries, (graph.shape[0], link_count))


def _get_feature_indexer(index: pd.Index | None, name: str, spec: InputSpec) -> np.ndarray | None:
    """Return the order that joins a level to the columns of `inputs`, if both have names."""
    columns = [part for part in spec.columns if part is not None]
    if index is None or is_default_index(index) or len(columns) < len(spec.columns):
        return None
    expected = columns[0].append(columns[1:])
    if is_default_index(expected) and not index.isin(expected).all():
        return None
    return get_indexer(index, expected, name, "the columns of `inputs`")
