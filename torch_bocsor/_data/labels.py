"""Parse arguments with one value per row: class labels, continuous targets, groups or strata."""

from typing import TYPE_CHECKING, Literal

import numpy as np
from torch import Tensor

from torch_bocsor._data.alignment import align_to_index
from torch_bocsor._utils.checks import check_choice

if TYPE_CHECKING:
    import pandas as pd

TaskName = Literal["classification", "regression"]

_MAX_CLASSES = 20


def check_task(task: TaskName | None) -> TaskName | None:
    """Return `task` if it is valid."""
    return check_choice(task, (None, "classification", "regression"), "task")


def to_label_array(values: object) -> np.ndarray:
    """Convert numbers or strings in any container to an array."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    array = np.asarray(values)
    if array.dtype.kind in "US" and not isinstance(values, np.ndarray):
        array = np.asarray(values, dtype=object)  # otherwise NaN among strings becomes "nan"
    if array.dtype == object and not any(isinstance(value, str) for value in array.flat):
        return np.array(array.tolist())
    return array


def parse_row_values(
    values: object, name: str, n_rows: int, row_names: "pd.Index | None" = None
) -> np.ndarray:
    """Return the argument `name` as a (n_rows,) array without missing values, in row order."""
    array = to_label_array(align_to_index(values, row_names, name))
    if array.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"`{name}` has shape {array.shape}, but the data has {n_rows} rows. Pass one value "
            "per row (for one-hot labels, `labels.argmax(1)`)."
        )
    array = array.ravel()
    missing = _find_missing(array)
    if missing.any():
        raise ValueError(
            f"`{name}` is missing for {missing.sum()} rows, first row {missing.argmax()}. "
            "Fill in those values or drop the rows."
        )
    return array


def are_continuous(labels: np.ndarray, n_classes: int = 0) -> bool:
    """Return whether labels are fractional, or too many to be a model's `n_classes` classes."""
    if labels.dtype.kind not in "iuf":
        return False
    is_fractional = bool((labels != labels.round()).any())
    return is_fractional or len(np.unique(labels)) > max(_MAX_CLASSES, n_classes)


def check_numeric_labels(labels: np.ndarray) -> None:
    """Raise unless `labels` can be regression targets."""
    if labels.dtype.kind not in "biuf":
        raise ValueError(f"Regression needs numbers as `labels`, but the first is {labels[0]!r}.")


def _find_missing(array: np.ndarray) -> np.ndarray:
    if array.dtype == object:
        import pandas as pd

        return pd.isna(array)
    return ~np.isfinite(array) if array.dtype.kind == "f" else np.zeros(len(array), dtype=bool)
