"""Extraction of one map's values and their labels from a result object or a table."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from numbers import Real
from typing import Protocol

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from neuro._arrays import to_array
from neuro._atlas.alignment import find_region_indices, is_sequential_index
from neuro._atlas.regions import XYZ, get_group_codes
from neuro._io.label_table import ID_COLUMNS, NAME_COLUMNS, normalize_column_name
from neuro._messages import format_list

_EDGE_COLUMNS = (
    ("source_name", "target_name"),
    ("source", "target"),
    ("source_id", "target_id"),
    ("from", "to"),
)
# Numbers are ids only in these columns, since a column of ranks also runs from 1 to n.
_KEY_COLUMNS = {*ID_COLUMNS, "region", "parcel", "node", "feature"}.union(*_EDGE_COLUMNS) - {
    "value"
}


class HasImportance(Protocol):
    """The result of a global explanation, or of a test of one."""

    @property
    def importance(self) -> object: ...


def unwrap_importance(importance: object) -> object:
    """Extract the map from a result of this library, Captum or SHAP, keeping any names."""
    if not isinstance(importance, pd.Series | pd.DataFrame):
        importance = getattr(importance, "importance", importance)
    if isinstance(importance, tuple) and len(importance) == 1:
        importance = importance[0]
    if isinstance(importance, Mapping):
        if not importance or not all(isinstance(value, Real) for value in importance.values()):
            first = next(iter(importance), "name")
            raise ValueError(
                f"importance contains several maps: {format_list(map(repr, importance), 20)}. "
                f"Select one, as in space.map(result, {first!r})."
            )
        return pd.Series(importance)
    if hasattr(importance, "base_values") and hasattr(importance, "values"):  # a SHAP Explanation
        names = getattr(importance, "feature_names", None)
        values = np.squeeze(importance.values)
        if names is not None and np.shape(names)[:1] == values.shape:
            return pd.Series(values, index=list(names))
        return importance.values
    return importance


@dataclass(frozen=True, eq=False)
class _KeyColumn:
    """A column or index level that may identify regions."""

    name: str
    labels: pd.Index
    regions: pd.DataFrame | None

    @cached_property
    def region_indices(self) -> np.ndarray:
        if self.regions is None:
            return np.array([], int)
        return find_region_indices(self.labels, self.regions)

    @property
    def is_text(self) -> bool:
        return not is_numeric_dtype(self.labels)

    @property
    def match_fraction(self) -> float:
        return float(np.mean(self.region_indices >= 0)) if len(self.region_indices) else 0

    def conflicts_with(self, other: "_KeyColumn") -> bool:
        first, second = self.region_indices, other.region_indices
        both_match = (first >= 0) & (second >= 0)
        return both_match.mean() > 0.5 and bool((first != second)[both_match].any())


def extract_series(
    frame: pd.DataFrame, regions: pd.DataFrame | None, has_edges: bool = False
) -> pd.Series | pd.DataFrame:
    """Return the single map in ``frame``, indexed by its labels; or ``frame``, if it has many."""
    column = _find_value_column(frame)
    if column is None:
        return frame.iloc[0] if len(frame) == 1 else frame
    values, others = frame.iloc[:, column], frame.iloc[:, np.arange(frame.shape[1]) != column]
    if keys := _find_key_columns(others, regions):
        return values.set_axis(_select_edge_key(keys) if has_edges else _select_region_key(keys))
    if is_sequential_index(frame.index):
        _check_no_unrecognized_keys(others)
    return values


def _find_value_column(frame: pd.DataFrame) -> int | None:
    names = [normalize_column_name(name) for name in frame.columns]
    if names.count("importance") == 1:
        return names.index("importance")
    if len(names) == 1:
        return 0
    is_numeric = [is_numeric_dtype(dtype) for dtype in frame.dtypes]
    candidates = [i for i, name in enumerate(names) if is_numeric[i] and name not in _KEY_COLUMNS]
    if len(candidates) == 1:
        return candidates[0]
    if candidates and not all(is_numeric):
        raise ValueError(
            f"importance has several columns of numbers ({format_list(frame.columns[candidates])}"
            "). Rename the one to map to 'importance'."
        )
    return None


def _find_key_columns(frame: pd.DataFrame, regions: pd.DataFrame | None) -> list[_KeyColumn]:
    """List the index levels and columns that may identify the rows."""
    keys = []
    for level, name in enumerate(frame.index.names):
        labels = frame.index.get_level_values(level)
        if frame.index.nlevels > 1 or name is not None or not is_numeric_dtype(labels):
            keys.append(_KeyColumn(normalize_column_name(name or "name"), labels, regions))
    for name, column in frame.items():
        if is_numeric_dtype(column):
            is_key = normalize_column_name(name) in _KEY_COLUMNS
        else:  # the first few rows usually show that a column is not constant, which is faster
            is_key = len(column) == 1 or column.iloc[:9].nunique() > 1 or column.nunique() > 1
        if is_key:
            keys.append(_KeyColumn(normalize_column_name(name), pd.Index(column), regions))
    return keys


def _check_no_unrecognized_keys(frame: pd.DataFrame) -> None:
    """Reject positional alignment if an unrecognised column may define the order of the rows."""
    if set(XYZ) <= {normalize_column_name(name) for name in frame.columns}:
        raise ValueError(
            "importance locates its values by x, y and z, which are not matched to features. Add "
            "a column of region names or label ids, or pass an image of voxels."
        )
    for name, column in frame.select_dtypes("integer").items():
        may_be_ids = column.is_unique and not column.is_monotonic_increasing
        if (may_be_ids or frame.shape[1] == 2) and "rank" not in normalize_column_name(name):
            raise ValueError(
                f"The column {name!r} of importance may identify the features. If it contains "
                "label ids, rename it to 'id' (or 'source' and 'target', for edges); else drop it."
            )


def _select_region_key(keys: list[_KeyColumn]) -> pd.Index:
    """Select the key that matches every row, preferring names: two tables' ids may differ."""
    keys = sorted(keys, key=lambda key: (not key.is_text, key.name not in NAME_COLUMNS))
    selected = max(keys, key=lambda key: key.match_fraction)
    if selected.match_fraction == 1 and not (selected.is_text and selected.name in NAME_COLUMNS):
        for key in keys:
            if (key.is_text or not selected.is_text) and key.conflicts_with(selected):
                raise ValueError(
                    f"The columns {key.name!r} and {selected.name!r} of importance name different "
                    "regions. Keep only the one that identifies the values."
                )
    return selected.labels


def _select_edge_key(keys: list[_KeyColumn]) -> pd.Index:
    """Select the two keys that name each edge's endpoints, or the one that names both."""
    by_name = {key.name: key for key in keys}
    named = [[by_name[a], by_name[b]] for a, b in _EDGE_COLUMNS if {a, b} <= set(by_name)]
    for first, second in named:
        if first.regions is not None and first.match_fraction == second.match_fraction == 1:
            ids = first.regions.index  # avoids a second look-up of the names
            codes = [first.region_indices, second.region_indices]
            return pd.MultiIndex([ids, ids], codes, verify_integrity=False)
    complete = [key for key in keys if key.match_fraction == 1]
    texts = [key for key in keys if key.is_text]
    candidates = [*named, [key for key in complete if key.is_text], complete, texts, keys]
    if pairs := [pair for pair in candidates if len(pair) == 2]:
        first, second = max(pairs, key=lambda pair: min(key.match_fraction for key in pair))
        if first.match_fraction or not any(key.labels.is_unique for key in texts):
            labels = [first.labels, second.labels]
            return pd.MultiIndex.from_arrays(labels, names=[first.name, second.name])
    return max(keys, key=lambda key: (key.is_text, key.labels.is_unique)).labels


def parse_block_table(
    table: pd.Series | pd.DataFrame, regions: pd.DataFrame, ndim: int, directed: bool
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the blocks' values (NaN if unlisted) in ``ndim`` axes, and each region's group code.

    Return None unless the labels are the groups of exactly one grouping of the regions.
    """
    series = _stack_block_table(table)
    if series is None or series.index.nlevels != ndim:
        return None
    levels = [series.index.get_level_values(level) for level in range(ndim)]
    labels = {label for level in levels for label in level.unique()}
    are_strings = all(isinstance(label, str) for label in labels)
    if not (are_strings and 0 < len(labels) < len(regions) and series.index.is_unique):
        return None
    groupings = list(_find_groupings(regions, labels))
    if len({tuple(groups[codes]) for codes, groups in groupings}) != 1:
        return None

    codes, groups = groupings[0]
    means = np.full((len(groups),) * ndim, np.nan)
    means[tuple(map(groups.get_indexer, levels))] = to_array(series, "importance")
    if not directed:  # a ranking lists only one triangle
        mirrored = np.where(np.isnan(means), means.T, means)
        means = (mirrored + mirrored.T) / 2
    return means, codes


def _stack_block_table(table: pd.Series | pd.DataFrame) -> pd.Series | None:
    if isinstance(table, pd.Series):
        return table
    if "importance" in table.columns:
        keys = [key for key in ("source", "target", "group") if key in table.columns]
        if any(map(is_numeric_dtype, table.dtypes[keys])):  # label ids, not groups
            return None
        return (table.set_index(keys) if keys else table)["importance"]
    if len(table) == table.shape[1] and table.columns.nlevels == 1:
        pairs = pd.MultiIndex.from_product([table.index, table.columns])
        return pd.Series(table.to_numpy().ravel(), index=pairs)
    return None


def _find_groupings(
    regions: pd.DataFrame, labels: set[str]
) -> Iterator[tuple[np.ndarray, pd.Index]]:
    """Yield the groupings by one or two columns whose groups include all of ``labels``."""
    example = min(labels)
    columns = [
        column
        for column in regions.columns.drop(["name", *XYZ])
        if any(str(cell) in example for cell in regions[column].unique())
    ]
    for by in (*permutations(columns, 1), *permutations(columns, 2)):
        with suppress(ValueError):  # the columns are not a valid grouping
            codes, groups = get_group_codes(regions, by)
            if len(groups) < len(regions) and labels <= set(groups):
                yield codes, groups
