"""Detect samples that occur several times in a study that declares no `groups`."""

import re
from collections.abc import Iterable
from math import log, prod
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from torch_bocsor._data.tensors import to_tensor

_MAX_COMPARED_FEATURES = 1024
_MAX_COINCIDENCE_PROBABILITY = 1e-6
_SUBJECT_LEVEL_PATTERN = re.compile(r"(participant|subject|subj|sub)[ _-]?(id)?", re.IGNORECASE)
_REMEDY = (
    "Repeated samples would fall on both sides of a split, which inflates scores and findings. "
    "Pass each row's subject or run as `groups`; if the rows are independent, pass "
    "`groups=numpy.arange(len(labels))`."
)


def check_no_repeats(parts: Iterable[Any], row_names: pd.Index | None) -> None:
    """Raise if an id in `row_names` repeats, or two rows of the inputs `parts` are copies."""
    for ids in [] if row_names is None else _list_id_levels(row_names):
        if ids.has_duplicates:
            raise ValueError(
                f"The index holds {ids[ids.duplicated()].tolist()[0]!r} more than once, but "
                f"`groups` is None. {_REMEDY}"
            )
    columns = [sample for part in parts if (sample := _sample_features(part)) is not None]
    if columns and (pair := _find_copied_row(np.nan_to_num(np.hstack(columns)))):
        raise ValueError(
            f"Rows {pair[0]} and {pair[1]} of `inputs` are duplicates, but `groups` is None. "
            f"{_REMEDY}"
        )


def _list_id_levels(index: pd.Index) -> list[pd.Index]:
    """Return the index, and any level of it that names several subjects."""
    if isinstance(index, pd.MultiIndex):
        names = [name for name in index.names if _SUBJECT_LEVEL_PATTERN.fullmatch(str(name))]
        return [index, *(ids for ids in map(index.get_level_values, names) if ids.nunique() > 1)]
    if index.name is None and index.dtype.kind == "i":
        # `pandas.concat` keeps each table's default index, which holds positions and no ids.
        positions = index.to_numpy()
        if ((positions == 0) | (np.diff(positions, prepend=-1) == 1)).all():
            return []
    return [index]


def _sample_features(part: Any) -> np.ndarray | None:
    """Return a fixed sample of features of every row, or None if `part` is no numeric array."""
    try:
        array: Any = part.tocsr() if issparse(part) else to_tensor(part, "inputs")
    except TypeError:  # `explain` may take images, graphs or a column of text
        return None
    shape = tuple(array.shape[1:])
    count = min(prod(shape), _MAX_COMPARED_FEATURES)
    features = np.random.default_rng(0).choice(prod(shape), count, replace=False)
    sample = array[:, *np.unravel_index(features, shape)] if shape else array[:, None]
    return sample.toarray().astype(float) if issparse(sample) else sample.cpu().double().numpy()


def _find_copied_row(rows: np.ndarray) -> tuple[int, int] | None:
    """Return the indices of two equal rows whose values are too rare to coincide by chance."""
    indices_by_row: dict[bytes, list[int]] = {}
    for index, row in enumerate(rows):
        indices_by_row.setdefault(row.tobytes(), []).append(index)
    # A constant row is an empty scan or the floor of a scale, and identifies no sample.
    repeats = [item for item in indices_by_row.values() if item[1:] and np.ptp(rows[item[0]]) > 0]
    if not repeats:
        return None
    distinct = rows[[indices[0] for indices in indices_by_row.values()]]
    candidates = rows[[indices[0] for indices in repeats]]
    # Each value's frequency among the other distinct rows. Its floor is so low that two values
    # which no other row has, as in continuous features, suffice.
    log_probabilities = np.zeros(len(repeats))
    for column, values in zip(np.sort(distinct, axis=0).T, candidates.T, strict=True):
        counts = np.searchsorted(column, values, "right") - np.searchsorted(column, values) - 1
        frequencies = np.maximum(counts / len(column), len(column) ** -3.0)
        # The usual values of sparse features are no evidence, since they often occur together.
        log_probabilities += np.log(frequencies) * (frequencies <= 0.5)
    log_pair_count = log(len(distinct) ** 2 / 2)
    if log_probabilities.min() + log_pair_count > log(_MAX_COINCIDENCE_PROBABILITY):
        return None
    first, second, *_ = repeats[log_probabilities.argmin()]
    return first, second
