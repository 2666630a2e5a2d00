"""What a `forward_func` declares about itself: its arguments, feature names, classes, structure."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Protocol, Self, TypeAlias

import numpy as np
from torch import Tensor, nn

from torch_bocsor._data.inputs import FlatInputs, InputData, InputSpec, flatten_inputs

ForwardFunc: TypeAlias = Callable[..., Tensor]
"""A function from a batch of inputs, and any additional arguments, to one row of outputs each."""


class TreeEnsemble(Protocol):
    """A model made of decision trees. Its methods take rows that hold only its `columns`."""

    columns: np.ndarray
    """The indices of the features that it splits on. An index may occur several times."""

    @property
    def sums_are_exact(self) -> bool:
        """Whether `evaluate_swaps` rounds exactly as `compute_outputs` does."""

    def compute_outputs(self, values: Tensor) -> Tensor:
        """Map (n_rows, len(columns)) feature values to (n_rows, n_outputs) outputs."""

    def evaluate_swaps(
        self, start: Tensor, point: Tensor, groups: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Tensor]:
        """Return the row indices, group ids and outputs of the swaps that can change an output.

        A swap resets the columns of one of `groups`, in one row of `point`, to those of `start`.
        """


class SeparableFunction(Protocol):
    """A model that depends on a row only through a few sums, each with one term per feature."""

    @property
    def width(self) -> int:
        """The number of sums."""

    @property
    def head(self) -> Callable[[Tensor], Tensor]:
        """The function from (n_rows, width) sums to (n_rows, n_outputs) outputs."""

    def get_used_features(self, n_features: int) -> np.ndarray:
        """Return a mask of the features that enter any sum."""

    def compute_swapped_sums(
        self, start: Tensor, point: Tensor, groups: np.ndarray, blocks: list[slice]
    ) -> Iterator[Tensor]:
        """Yield, per row and block, the (n_groups, width) sums with each group reset to `start`."""


class EstimatorBase(ABC):
    """A `forward_func` with metadata that probing could not recover."""

    classes_: np.ndarray | None = None
    """The class of each output column, or None for a regressor."""
    feature_names_in_: list[Hashable] | None = None
    """The columns of the DataFrame that it was fitted on."""
    trees: TreeEnsemble | None = None
    """The same function as a tree ensemble, if it consists of trees only."""
    separable: SeparableFunction | None = None
    """The same function as sums over features and a head, if it has that form."""
    probabilities: bool | None = None
    """Whether the outputs are probabilities. None leaves that to the probe."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...

    def adapt_to_data(self, data: object) -> Self:
        """Return the function that the estimator computes on the container type of `data`."""
        return self

    def normalize_feature_name(self, column: Hashable) -> Hashable:
        """Return a column name as `feature_names_in_` stores it. Some libraries rewrite names."""
        return column


def get_class_values(forward_func: ForwardFunc) -> list[Hashable] | None:
    """Return the class of each output column of a wrapped classifier, or None for other models."""
    if isinstance(forward_func, EstimatorBase) and forward_func.classes_ is not None:
        return forward_func.classes_.tolist()
    return None


def is_regressor(forward_func: ForwardFunc) -> bool:
    """Return whether `forward_func` is a wrapped regressor."""
    return isinstance(forward_func, EstimatorBase) and forward_func.classes_ is None


def check_forward_func(forward_func: object) -> None:
    """Raise unless `forward_func` is callable."""
    if not callable(forward_func):
        raise TypeError(
            f"`forward_func` must be callable, but is a {type(forward_func).__name__}. Wrap a "
            "scikit-learn style estimator as `from_estimator(estimator)`."
        )


def adapt_forward_func(forward_func: ForwardFunc, data: object) -> ForwardFunc:
    """Validate `forward_func`, and adapt a wrapped estimator to the container type of `data`."""
    check_forward_func(forward_func)
    if isinstance(forward_func, EstimatorBase):
        return forward_func.adapt_to_data(data)
    return forward_func


def get_required_arguments(forward_func: ForwardFunc) -> list[str]:
    """Return the names of the positional parameters without a default, if there is a signature."""
    function = forward_func.forward if isinstance(forward_func, nn.Module) else forward_func
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # built-in and TorchScript functions
        return []
    return [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
    ]


def align_to_estimator(data: FlatInputs, forward_func: ForwardFunc, name: str) -> FlatInputs:
    """Reorder named columns to the order that a wrapped estimator was fitted on."""
    columns = data.spec.columns[0]
    if columns is None or not isinstance(forward_func, EstimatorBase):
        return data
    if forward_func.feature_names_in_ is None:
        return data
    original_names = {forward_func.normalize_feature_name(column): column for column in columns}
    expected = [original_names.get(column, column) for column in forward_func.feature_names_in_]
    return data.align_columns((expected,), name, "the estimator")


def prepare_inputs(
    inputs: InputData, reference: InputSpec, forward_func: ForwardFunc
) -> FlatInputs:
    """Flatten the rows to explain, and match their column order and shapes to the reference."""
    data = flatten_inputs(inputs, "inputs")
    if any(columns is not None for columns in reference.columns):
        data = data.align_columns(reference.columns, "inputs", "the reference")
    else:
        data = align_to_estimator(data, forward_func, "inputs")
    data.check_shapes(reference, "inputs")
    return data
