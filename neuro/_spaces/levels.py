"""Levels: the groups of features that a study tests, and the members of a level's result."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
import pandas as pd

from neuro._atlas.regions import Grouping, get_group_codes
from neuro._messages import format_list
from neuro._spaces.base import BaseSpace

if TYPE_CHECKING:  # scipy.sparse is slow to import
    from scipy.sparse import csr_array

COLUMN_QUANTITIES = {  # by the column of a level's table, other than importance
    "effect": "Mean partial correlation",
    "statistic": "Test statistic",
    "p_value": "Uncorrected p",
    "p_fdr": "FDR-corrected p",
    "p_fwe": "Family-wise p",
    "n_features": "Feature count",
}


class UnknownLevelError(ValueError):
    """A table's groups are not those of any level of a space."""


@dataclass(frozen=True, eq=False)
class Groups:
    """Named groups of a map's values, as a list of memberships.

    Attributes
    ----------
    names : Index of shape (group_count,)
        Its own name is that of the level.
    features, codes : ndarray of shape (membership_count,)
        The index of a value, and of a group that contains it.
    by : str, list of str or None
        The grouping of the atlas's regions, or None for clusters.
    """

    names: pd.Index
    features: np.ndarray
    codes: np.ndarray
    by: Grouping | None = None

    def count_features(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.names))

    def select_groups(self, indices: np.ndarray) -> "Groups":
        """Keep the groups at ``indices``, in that order."""
        lookup = np.full(len(self.names), -1)
        lookup[indices] = np.arange(len(indices))
        codes = lookup[self.codes]
        return Groups(self.names[indices], self.features[codes >= 0], codes[codes >= 0], self.by)

    def expand_values(self, values: np.ndarray, feature_count: int) -> np.ndarray:
        """Give each feature the sum of its groups' values, or 0 if it is in none."""
        return np.bincount(self.features, values[self.codes], feature_count).astype(float)


def compute_groups(space: BaseSpace, by: Grouping) -> Groups:
    """Return the non-empty regions, groups of regions, or for edges blocks between two groups."""
    codes, names = get_group_codes(space.get_atlas().regions, by)
    edges = space.edge_list
    if edges is None:
        regions = space.get_feature_regions()
        features = np.flatnonzero(regions >= 0)
        codes = codes[regions[features]]
    elif by == "region":
        is_distinct = edges.source != edges.target
        features = np.append(np.arange(len(edges)), np.flatnonzero(is_distinct))
        codes = np.append(edges.source, edges.target[is_distinct])
    else:
        features, codes = np.arange(len(edges)), edges.get_block_indices(codes, len(names))
        names = _name_blocks(names, space.directed)
    groups = Groups(names, features, codes, by)
    return groups.select_groups(np.flatnonzero(groups.count_features()))


def _name_blocks(names: pd.Index, directed: bool) -> pd.Index:
    """Name each entry of a flattened matrix of groups, quoting them if they would be ambiguous."""
    separator = " -> " if directed else " - "
    needs_quotes = any(separator in f" {name} " for name in names)
    texts = [repr(name) if needs_quotes else name for name in names]
    return pd.Index([f"{a}{separator}{b}" for a in texts for b in texts], name=names.name)


def create_group_level(
    groups: Groups, layout: np.ndarray, index: pd.Index | None
) -> pd.Series | pd.DataFrame:
    """Return a label for each entry of ``layout``, or a membership table if the groups overlap."""
    from scipy import sparse

    shape = layout.max() + 2, len(groups.names)  # the last row is for the index -1
    if np.bincount(groups.features).max(initial=0) > 1:
        ones = np.ones(len(groups.codes), np.int8)
        members = sparse.csr_array((ones, (groups.features, groups.codes)), shape)
        return pd.DataFrame.sparse.from_spmatrix(members[layout], index, groups.names)
    codes = np.full(shape[0], -1)
    codes[groups.features] = groups.codes
    labels = pd.Categorical.from_codes(codes[layout], groups.names)
    return pd.Series(labels, index, name=groups.names.name)


def create_cluster_level(links: np.ndarray, is_incidence: bool, layout: np.ndarray) -> "csr_array":
    """Convert (2, link_count) ``links`` to a graph with a row for each entry of ``layout``."""
    from scipy import sparse

    first, second = links
    ones, feature_count = np.ones(len(first), bool), layout.max() + 1
    if is_incidence:
        column_count = second.max() + 1
        column_count += column_count == len(layout)  # a square matrix would denote adjacency
        return sparse.csr_array((ones, (first, second)), (feature_count + 1, column_count))[layout]
    entries = np.empty(feature_count + 1, np.intp)
    entries[layout] = np.arange(len(layout))
    graph = sparse.csr_array((ones, (entries[first], entries[second])), (len(layout),) * 2)
    return graph + graph.T


def is_level_table(data: object) -> TypeGuard[pd.DataFrame]:
    """Return whether ``data`` is a table of ``test.levels``, or a selection of its rows."""
    if not isinstance(data, pd.DataFrame) or not isinstance(data.index.name, str):
        return False
    return _has_members(data) or {"n_features", "p_fwe"} <= set(data.columns)


def _has_members(table: pd.DataFrame) -> bool:
    return "features" in table.columns and (table.empty or np.ndim(table["features"].iloc[0]) == 1)


def find_groups(space: BaseSpace, data: object) -> Groups | None:
    """Return the group of each row of a level's table or column, or None for any other data."""
    if not isinstance(data, pd.Series | pd.DataFrame) or not isinstance(data.index.name, str):
        return None
    level, is_table = data.index.name, is_level_table(data)
    if isinstance(data, pd.DataFrame) and _has_members(data):
        return _read_clusters(space, data)
    if not is_table and (level == "name" or (data.ndim == 2 and data.shape[1] != 1)):
        return None
    with suppress(ValueError):  # the name is not that of a grouping
        is_column = level in space.get_atlas().regions or " and " not in level
        groups = compute_groups(space, level if is_column else level.split(" and "))
        indices = groups.names.get_indexer(data.index)
        is_result = is_table or (data.ndim == 1 and data.name in COLUMN_QUANTITIES)
        is_complete = is_result or len(indices) == len(groups.names)
        if is_complete and data.index.is_unique and (indices >= 0).all():
            return groups.select_groups(indices)
    if level == "cluster":
        raise UnknownLevelError(
            "Clusters are located by the column 'features' of test.levels['cluster'], which this "
            "data lacks. Pass the whole table, or table[['features', column]] for one column."
        )
    if is_table:
        raise UnknownLevelError(
            f"The groups of the level {level!r} ({format_list(data.index, 3)}) are not groups of "
            f"{space.describe_features()}. Use the space whose get_levels({level!r}) defined them."
        )
    return None


def _read_clusters(space: BaseSpace, table: pd.DataFrame) -> Groups:
    """Convert the flat indices of each cluster to values, in which an edge appears once."""
    members = [np.asarray(indices, np.intp) for indices in table["features"]]
    entries = np.concatenate([np.empty(0, np.intp), *members])
    codes = np.repeat(np.arange(len(members)), [len(indices) for indices in members])
    shape = tuple(table.attrs.get("shape", space.shape))  # of one row of the study's inputs
    layout = space.get_layout(shape)
    if np.prod(shape) != len(layout) or ((entries < 0) | (entries >= len(layout))).any():
        raise ValueError(
            f"The clusters have feature indices up to {entries.max(initial=0):,} in rows of shape "
            f"{shape}, but the space has {space.describe_features()}. Use the study's space."
        )
    features = layout[entries]
    is_kept = (features >= 0) & ~pd.Index(features * len(members) + codes).duplicated()
    return Groups(table.index, features[is_kept], codes[is_kept])


def select_column(data: pd.Series | pd.DataFrame, default: str) -> pd.Series:
    """Return the column ``default`` of a level's table, or else its only column of values."""
    if isinstance(data, pd.Series):
        return data
    columns = [default] if default in data.columns else [key for key in data if key != "features"]
    if len(columns) != 1:
        raise ValueError(
            f"The table of the level {data.index.name!r} must have the column {default!r}, or a "
            f"single column of values; got {format_list(map(repr, columns)) or 'none'}."
        )
    return data[columns[0]]
