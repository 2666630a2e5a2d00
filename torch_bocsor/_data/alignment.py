"""Align pandas objects by name, and attach names to maps. All name alignment goes through here."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np
from torch import Tensor

from torch_bocsor._data.tensors import take_rows
from torch_bocsor._utils.messages import format_list

if TYPE_CHECKING:  # pandas is slow to import, and users of tensors never need it
    import pandas as pd

T = TypeVar("T")
Names: TypeAlias = "pd.Index | Sequence[Hashable]"


class NameMismatchError(ValueError):
    """Two sets of names are not permutations of each other."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details
        """The missing, unknown and repeated names, for a caller that writes its own message."""


def get_columns(data: object) -> "pd.Index | None":
    """Return the column names of a DataFrame, or None for data without any."""
    columns = getattr(data, "columns", None)
    return None if columns is None else _to_index(columns)


def get_index(data: object) -> "pd.Index | None":
    """Return the row index of a Series or DataFrame, or None for other data."""
    return getattr(data, "index", None) if hasattr(data, "iloc") else None


def get_first_index(*arguments: object) -> "pd.Index | None":
    """Return the row index of the first Series or DataFrame, to which the others are joined."""
    return next((index for index in map(get_index, arguments) if index is not None), None)


def is_default_index(index: "pd.Index") -> bool:
    """Return whether `index` is 0, 1, 2, ..., which carries no names."""
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def get_indexer(names: Names, expected: Names, name: str, source: str) -> np.ndarray | None:
    """Return the indices that reorder `names` to `expected`, or None if the two are equal.

    Raises
    ------
    NameMismatchError
        If a name is missing, unknown or repeated. The message calls the argument that has `names`
        `name`, and describes the origin of `expected` as `source`.
    """
    names, expected = _to_index(names), _to_index(expected)
    if names.equals(expected):
        return None
    if names.is_unique and expected.is_unique and len(names) == len(expected):
        indexer = names.get_indexer(expected)
        if (indexer >= 0).all():
            return indexer
    mismatches = {
        "missing": expected[~expected.isin(names)],
        "unknown": names[~names.isin(expected)],
        "repeated": names[names.duplicated()],
    }
    details = "; ".join(
        f"{kind}: {format_list(list(items), 5)}" for kind, items in mismatches.items() if len(items)
    )
    raise NameMismatchError(
        f"The feature names of `{name}` do not match those of {source} ({details}). Pass the same "
        "features, each once.",
        details,
    )


def align_axes(
    table: "pd.Series | pd.DataFrame", template: "pd.Series | pd.DataFrame", name: str, source: str
) -> "pd.Series | pd.DataFrame":
    """Reorder every axis of `table` by name to match `template`, or raise `NameMismatchError`."""
    for axis, (names, expected) in enumerate(zip(table.axes, template.axes, strict=True)):
        indexer = get_indexer(names, expected, name, source)
        if indexer is not None:
            table = table.take(indexer, axis=axis)
    return table


def align_rows(
    values: Tensor, table: object, feature_names: "pd.Index | None", name: str, source: str
) -> "tuple[pd.Index | None, Tensor]":
    """Reorder the `values` of `table`, which has one row per feature, to follow `feature_names`.

    Return the feature names, from either side, and the values. If only one side has names, the
    order is kept. `source` is the argument whose columns are `feature_names`.
    """
    index = get_index(table)
    if index is None or is_default_index(index):
        return feature_names, values
    if feature_names is None:
        return index, values
    indexer = get_indexer(index, feature_names, name, f"the columns of `{source}`")
    return feature_names, values if indexer is None else take_rows(values, indexer)


def align_to_index(values: T, row_names: "pd.Index | None", name: str = "values") -> T:
    """Return the rows of the Series or DataFrame `values` that `row_names` names, in that order.

    Data without an index is matched by position. `name` is the argument's name, for errors.

    Raises
    ------
    NameMismatchError
        If the indices differ, and a name is missing or ambiguous or either index is the default.
    """
    index = get_index(values)
    if index is None or row_names is None or index.equals(row_names):
        return values
    # 0, 1, 2, ... may be the rows' original ids, or new positions after a shuffle or a filter.
    is_positional = [side.name is None and is_default_index(side) for side in (index, row_names)]
    if all(is_positional):
        return values  # the lengths differ, which the caller reports
    if any(is_positional):
        details = "a default index of 0, 1, 2, ... names no rows"
    elif not index.is_unique:
        details = f"repeated: {format_list(index[index.duplicated()].unique().tolist(), 5)}"
    elif (is_missing := (indexer := index.get_indexer(row_names)) < 0).any():
        details = f"missing: {format_list(row_names[is_missing].tolist(), 5)}"
    else:
        return values.take(indexer).set_axis(row_names)  # type: ignore[attr-defined]
    raise NameMismatchError(
        f"The index of `{name}`, {format_list(index.tolist(), 3)}, cannot be joined to that of the "
        f"rows, {format_list(row_names.tolist(), 3)} ({details}). Index both by the same ids or, "
        f"if they are in the same order, pass `{name}` as an array, with `.to_numpy()`.",
        details,
    )


def to_pandas(
    values: Tensor, columns: "pd.Index", index: "Names | None" = None
) -> "pd.Series | pd.DataFrame":
    """Convert one map to a Series, or a (n_maps, n_features) matrix to a DataFrame."""
    import pandas as pd

    array = values.numpy(force=True)
    if array.ndim == 1:
        return pd.Series(array, index=columns)
    return pd.DataFrame(array, index=index, columns=columns)


def _to_index(names: Names) -> "pd.Index":
    import pandas as pd

    return names if isinstance(names, pd.Index) else pd.Index(list(names))
