"""Represent an estimator's computation as a sequence of steps on (n_rows, n_columns) tensors.

Unlike a plain function, a sequence can be inspected: `trees` and `separable` look for its first
tree or affine step, and restrict the earlier steps to the columns which that step reads.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

Restriction: TypeAlias = tuple[np.ndarray, "Sequential"]
"""The input column of each selected output column, and the steps that map those to the outputs."""


class Step:
    """Computes `function(x, *constants)`, with array constants on the device and dtype of `x`.

    Arrays are stored at their original precision, so float64 inputs get float64 weights.
    """

    def __init__(
        self, function: Callable[..., Tensor], *constants: object, differentiable: bool = True
    ) -> None:
        self.function = function
        self.differentiable = differentiable
        self.constants = [_copy_to_tensor(constant) for constant in constants]
        self._constant_cache: dict[tuple[torch.device, torch.dtype], list[object]] = {}

    def __call__(self, x: Tensor) -> Tensor:
        key = (x.device, x.dtype)
        if key not in self._constant_cache:
            self._constant_cache[key] = [_cast_constant(value, *key) for value in self.constants]
        return self.function(x, *self._constant_cache[key])

    def restrict_outputs(self, columns: np.ndarray) -> Restriction | None:
        """Restrict the step to the output `columns`, or return None if it mixes columns."""
        return None


class Columnwise(Step):
    """Transforms each column independently. Its array constants have shape (n_columns,)."""

    def restrict_outputs(self, columns: np.ndarray) -> Restriction:
        constants = [c.numpy()[columns] if isinstance(c, Tensor) else c for c in self.constants]
        return columns, Sequential(Columnwise(self.function, *constants))


class Affine(Step):
    """Computes x Wᵀ + b, for a weight of shape (n_outputs, n_inputs)."""

    def __init__(self, weight: np.ndarray | Tensor, bias: np.ndarray | Tensor) -> None:
        super().__init__(torch.nn.functional.linear, weight, bias)
        self.weight = cast(Tensor, self.constants[0])


class SumColumns(Affine):
    """Sums all columns, with less rounding error than a matrix product with ones."""

    def __init__(self, n_columns: int) -> None:
        super().__init__(np.ones((1, n_columns)), np.zeros(1))

    def __call__(self, x: Tensor) -> Tensor:
        return x.sum(dim=1, keepdim=True)


class SelectColumns(Step):
    """Selects columns by index."""

    def __init__(self, columns: np.ndarray) -> None:
        self.columns = np.asarray(columns, dtype=np.int64)
        super().__init__(torch.index_select, 1, self.columns)

    def restrict_outputs(self, columns: np.ndarray) -> Restriction:
        return self.columns[columns], Sequential()


class Concatenate(Step):
    """Applies several branches to the same input, and concatenates their output columns.

    `widths` holds the output count of each branch. `restrict_outputs` needs it.
    """

    def __init__(self, branches: Sequence["Sequential"], widths: list[int] | None = None) -> None:
        super().__init__(_run_branches, branches)
        self.branches = branches
        self.differentiable = all(branch.differentiable for branch in branches)
        self._widths = widths

    def restrict_outputs(self, columns: np.ndarray) -> Restriction | None:
        if self._widths is None:
            return None
        offsets = np.cumsum([0, *self._widths])
        branch_indices = np.searchsorted(offsets, columns, side="right") - 1
        input_columns, branches = np.empty_like(columns), []
        for index in np.unique(branch_indices):
            positions = np.flatnonzero(branch_indices == index)
            restriction = self.branches[index].restrict_outputs(columns[positions] - offsets[index])
            if restriction is None:
                return None
            input_columns[positions], steps = restriction
            branches.append(Sequential(SelectColumns(positions)) + steps)
        # The concatenation is sorted by branch; the inverse permutation restores the given order.
        inverse_order = np.argsort(np.argsort(branch_indices, kind="stable"))
        return input_columns, Sequential(Concatenate(branches), SelectColumns(inverse_order))


class Sequential:
    """An immutable sequence of steps. Without steps, it is the identity."""

    def __init__(self, *steps: Step) -> None:
        self.steps = steps

    def __add__(self, other: "Sequential") -> "Sequential":
        return Sequential(*self.steps, *other.steps)

    def __call__(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = step(x)
        return x

    @property
    def differentiable(self) -> bool:
        return all(step.differentiable for step in self.steps)

    def pipe(self, function: Callable[..., Tensor], *constants: object) -> "Sequential":
        """Return a new sequence that ends with `function(x, *constants)`, as pandas' `pipe`."""
        return Sequential(*self.steps, Step(function, *constants))

    def split_around(self, index: int) -> tuple["Sequential", "Sequential"]:
        """Return the steps before `index` and the steps after it."""
        return Sequential(*self.steps[:index]), Sequential(*self.steps[index + 1 :])

    def restrict_outputs(self, columns: np.ndarray) -> Restriction | None:
        """Restrict all steps to the output `columns`, or return None if one mixes columns."""
        restricted = Sequential()
        for step in reversed(self.steps):
            if (restriction := step.restrict_outputs(columns)) is None:
                return None
            columns, steps = restriction
            restricted = steps + restricted
        return columns, restricted


def build_affine(weight: np.ndarray, bias: np.ndarray | float = 0.0) -> Sequential:
    """Build x Wᵀ + b in float64. A 1-D `weight` gives one output."""
    weight = np.atleast_2d(weight).astype(float, copy=False)
    return Sequential(Affine(weight, np.broadcast_to(np.ravel(bias).astype(float), len(weight))))


def build_centering(mean: np.ndarray) -> Sequential:
    return Sequential(Columnwise(torch.sub, mean))


def concat_outputs(branches: Iterable[Sequential]) -> Sequential:
    return Sequential(Concatenate(list(branches)))


def build_blockwise(branches: Sequence[Sequential], widths: Sequence[int]) -> Sequential:
    """Apply each branch to its own block of input columns, whose sizes are `widths`."""
    if not any(branch.steps for branch in branches):
        return Sequential()
    offsets = np.cumsum([0, *widths[:-1]]).tolist()
    return concat_outputs(
        Sequential().pipe(torch.narrow, 1, offset, width) + branch
        for offset, width, branch in zip(offsets, widths, branches, strict=True)
    )


def _run_branches(x: Tensor, branches: Sequence[Sequential]) -> Tensor:
    return torch.cat([branch(x) for branch in branches], dim=1)


def _copy_to_tensor(constant: object) -> object:
    if not isinstance(constant, np.ndarray):
        return constant
    # Constants outlive the call, and autograd cannot save a tensor created in inference mode.
    with torch.inference_mode(False):
        return torch.from_numpy(np.array(constant, order="C"))


def _cast_constant(constant: object, device: torch.device, dtype: torch.dtype) -> object:
    if not isinstance(constant, Tensor):
        return constant
    with torch.inference_mode(False):
        return constant.to(device, dtype if constant.is_floating_point() else constant.dtype)
