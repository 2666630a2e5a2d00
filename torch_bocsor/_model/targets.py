"""Convert labels and Captum's targets to indices of the model's output columns.

The user names a wrapped estimator's classes by their values, and any other model's by index.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from math import prod
from typing import Self, TypeAlias

import numpy as np

from torch_bocsor._data.inputs import FlatInputs
from torch_bocsor._data.labels import (
    TaskName,
    are_continuous,
    check_numeric_labels,
    check_task,
    parse_row_values,
    to_label_array,
)
from torch_bocsor._data.tensors import Array
from torch_bocsor._model.interface import ForwardFunc, get_class_values, is_regressor
from torch_bocsor._utils.messages import format_list

Target: TypeAlias = "Array | tuple[int, ...] | list[tuple[int, ...]]"
"""One class for all rows or one per row. Tuples index outputs that have several axes."""


class NoDecisionBoundaryError(ValueError):
    """The model does not separate the classes, as can happen after training on permuted labels."""


@dataclass(frozen=True)
class Labels:
    """The validated `labels` and `task` arguments."""

    values: np.ndarray | None
    task: TaskName | None

    @classmethod
    def from_arguments(
        cls,
        labels: "Array | None",
        data: FlatInputs,
        forward_func: ForwardFunc,
        task: TaskName | None,
    ) -> Self:
        """Validate `labels` and `task` as far as is possible without running the model."""
        task = _resolve_task(forward_func, check_task(task))
        if labels is None:
            return cls(None, task)
        values = parse_row_values(labels, "labels", len(data), data.row_names)
        if (values == values[0]).all():
            raise ValueError(
                f"`labels` holds one class only ({values[0]}). Pass rows of at least two classes."
            )
        if task == "regression":
            check_numeric_labels(values)
        elif task == "classification" or not are_continuous(values):
            to_class_indices(values, "labels", forward_func)  # fail early on unknown classes
        return cls(values, task)

    def is_regression(self, n_outputs: int) -> bool:
        """Return whether the task is regression, inferring it from the labels if it is not set."""
        if self.task is not None or self.values is None:
            return self.task == "regression"
        return n_outputs == 1 and are_continuous(self.values)

    def to_class_indices(self, forward_func: ForwardFunc, n_outputs: int) -> np.ndarray | None:
        """Return each row's class index. For regression, it is 1 above the median label, else 0."""
        if self.values is None:
            return None
        if self.is_regression(n_outputs):
            values = self.values.astype(float)
            return (values > compute_split_threshold(values)).astype(np.int64)
        indices = to_class_indices(self.values, "labels", forward_func)
        _check_class_range(indices, max(2, n_outputs))
        return indices


def compute_split_threshold(values: np.ndarray) -> float:
    """Return the median or, if values tie with it, the nearest midpoint between distinct values."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) == 1:
        return float(distinct[0])
    n_below = np.cumsum(counts)[:-1]
    index = np.abs(2 * n_below - len(values)).argmin()
    return float(distinct[index] / 2 + distinct[index + 1] / 2)


def get_class_names(forward_func: ForwardFunc, n_classes: int) -> list[Hashable]:
    """Return the user's name for each output column: its class value, or else its index."""
    values = get_class_values(forward_func)
    return list(range(n_classes)) if values is None else values


def to_class_indices(classes: Target, name: str, forward_func: ForwardFunc) -> np.ndarray:
    """Return the output column of each entry of `classes`, as an int64 array of the same shape."""
    array = to_label_array(classes)
    class_values = get_class_values(forward_func)
    if class_values is not None:
        return _encode_classes(array, class_values, name)
    if not (
        array.dtype.kind in "biuf" and np.isfinite(array).all() and (array == array // 1).all()
    ):
        raise ValueError(
            f"`{name}` must hold indices of the model's output columns, but holds "
            f"{format_list(np.unique(array.astype(str)).tolist())}. Encode the classes as "
            "0, 1, ... in the order of the columns."
        )
    return array.astype(np.int64)


def to_target_indices(
    target: Target, n_rows: int, shape: tuple[int, ...], forward_func: ForwardFunc
) -> np.ndarray:
    """Convert Captum's `target` to one flat index per row, for outputs of (n_rows, *shape)."""
    indices = np.atleast_2d(to_class_indices(target, "target", forward_func))
    items = target if isinstance(target, list) else [target]
    if not all(isinstance(item, tuple) for item in items):  # only tuples index several axes
        indices = indices.reshape(-1, 1)
    # From here on, `indices` has shape (1 or n_rows, n_axes).
    if indices.shape[1] == 1:
        shape = (prod(shape),)
    if len(indices) not in (1, n_rows):
        raise ValueError(
            f"`target` has {len(indices)} entries, but `inputs` has {n_rows} rows. Pass one target "
            "for all rows or one per row."
        )
    if indices.shape[1] != len(shape) or not ((-indices <= shape) & (indices < shape)).all():
        raise ValueError(
            f"`target` holds {format_list(np.unique(indices).tolist())}, which does not index the "
            f"model's outputs of shape {shape} per row. Pass the index of an output column."
        )
    flat_indices = np.ravel_multi_index(tuple(indices.T), shape, mode="wrap")
    return np.broadcast_to(flat_indices, n_rows).copy()


def _resolve_task(forward_func: ForwardFunc, task: TaskName | None) -> TaskName | None:
    """Return a wrapped estimator's own task, which `task` must not contradict, or else `task`."""
    fitted_task: TaskName
    if is_regressor(forward_func):
        fitted_task = "regression"
    elif get_class_values(forward_func) is not None:
        fitted_task = "classification"
    else:
        return task
    if task not in (None, fitted_task):
        raise ValueError(
            f'`task` is "{task}", as passed or as inferred from `labels`, but the estimator was '
            f'fitted for {fitted_task}. Pass `task="{fitted_task}"`.'
        )
    return fitted_task


def _encode_classes(array: np.ndarray, class_values: list[Hashable], name: str) -> np.ndarray:
    index_by_class = {value: index for index, value in enumerate(class_values)}
    values = array.ravel().tolist()
    unknown = [value for value in dict.fromkeys(values) if value not in index_by_class]
    if unknown:
        are_indices = all(value in range(len(class_values)) for value in values)
        hint = " Pass the class values, not their column indices." * are_indices
        raise ValueError(
            f"`{name}` holds {format_list(list(map(repr, unknown)))}, which are not among the "
            f"estimator's classes {format_list(list(map(repr, class_values)))}.{hint}"
        )
    return np.array([index_by_class[value] for value in values], np.int64).reshape(array.shape)


def _check_class_range(indices: np.ndarray, n_classes: int) -> None:
    invalid = np.unique(indices[(indices < 0) | (indices >= n_classes)]).tolist()
    if invalid:
        hint = ' If the model is a regressor, pass `task="regression"`.' * (n_classes == 2)
        raise ValueError(
            f"`labels` holds {format_list(invalid)}, but the model's classes are 0 to "
            f"{n_classes - 1}. Pass indices of output columns.{hint}"
        )
