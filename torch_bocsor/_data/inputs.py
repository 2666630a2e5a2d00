"""The model's arguments: inputs of any shapes as one flat matrix, and the additional arguments."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._data.alignment import (
    Names,
    align_to_index,
    get_columns,
    get_first_index,
    get_indexer,
    to_pandas,
)
from torch_bocsor._data.tensors import Array, take_rows, to_device, to_float, to_tensor
from torch_bocsor._utils.messages import format_list

if TYPE_CHECKING:
    import pandas as pd

InputData: TypeAlias = "Array | tuple[Array, ...]"
"""A tensor, NumPy array or DataFrame with one row per scan, or a tuple of them."""
TensorOrTuple: TypeAlias = Tensor | tuple[Tensor, ...]
AttributionMap: TypeAlias = (
    "Tensor | pd.Series | pd.DataFrame | tuple[Tensor | pd.Series | pd.DataFrame, ...]"
)
"""Values in the shape of the data's rows, labeled with its column names if it has any."""


@dataclass(frozen=True)
class InputSpec:
    """The structure of the model's inputs, which maps a flat row back to them."""

    shapes: tuple[torch.Size, ...]
    """The shape of one row of each input."""
    is_tuple: bool
    columns: "tuple[pd.Index | None, ...]"
    """The feature names of each input that was passed as a DataFrame."""

    @property
    def widths(self) -> list[int]:
        """The number of features of each input."""
        return [shape.numel() for shape in self.shapes]

    def unflatten(self, flat: Tensor) -> tuple[Tensor, ...]:
        """Split (..., n_features) into one contiguous (..., *shape) tensor per input."""
        return tuple(
            part.reshape((*flat.shape[:-1], *shape)).contiguous()
            for part, shape in zip(flat.split(self.widths, dim=-1), self.shapes, strict=True)
        )

    def restore_shapes(self, flat: Tensor) -> TensorOrTuple:
        """Unflatten `flat`, and return a tuple only if the user passed one."""
        parts = self.unflatten(flat)
        return parts if self.is_tuple else parts[0]

    def to_attribution_map(self, flat: Tensor, index: "Names | None" = None) -> AttributionMap:
        """Restore the shapes, with pandas objects for named inputs. `index` labels their rows."""
        parts = tuple(
            part if columns is None else to_pandas(part, columns, index)
            for part, columns in zip(self.unflatten(flat), self.columns, strict=True)
        )
        return parts if self.is_tuple else parts[0]

    def __str__(self) -> str:
        return " and ".join(str(tuple(shape)) for shape in self.shapes)


@dataclass(frozen=True)
class FlatInputs:
    """The user's data as one floating-point matrix."""

    flat: Tensor
    """(n_rows, n_features). It may share the caller's memory, so never write to it."""
    spec: InputSpec
    row_names: "pd.Index | None" = None
    original_indices: np.ndarray | None = None
    """The index of each feature in the user's data, if `align_columns` changed the order."""

    def __len__(self) -> int:
        return len(self.flat)

    @property
    def n_features(self) -> int:
        return self.flat.shape[1]

    def align_columns(self, expected: "tuple[Names | None, ...]", name: str, source: str) -> Self:
        """Reorder each DataFrame's columns to its entry of `expected`, as `get_indexer` does."""
        if len(expected) != len(self.spec.columns):
            return self
        columns = list(self.spec.columns)
        indices = None
        for i, (names, expected_names) in enumerate(zip(self.spec.columns, expected, strict=True)):
            if names is None or expected_names is None:
                continue
            if (indexer := get_indexer(names, expected_names, name, source)) is not None:
                indices = np.arange(self.n_features) if indices is None else indices
                offset = sum(self.spec.widths[:i])
                indices[offset : offset + len(indexer)] = offset + indexer
                columns[i] = names[indexer]
        if indices is None:
            return self
        flat = self.flat.index_select(1, torch.as_tensor(indices, device=self.flat.device))
        spec = replace(self.spec, columns=tuple(columns))
        return replace(self, flat=flat, spec=spec, original_indices=indices)

    def check_shapes(self, expected: InputSpec, name: str) -> None:
        """Raise unless the rows have the shapes of the reference, `expected`."""
        if self.spec.shapes != expected.shapes:
            raise ValueError(
                f"`{name}` has rows of shape {self.spec}, but the reference has rows of shape "
                f"{expected}. The first axis indexes rows, so pass a single row as `x[None]`."
            )


class ForwardArgs:
    """Captum's `additional_forward_args`: what the model takes besides the features.

    A tensor of length `n_rows` is indexed along with the rows. Anything else is passed unchanged.
    """

    def __init__(self, args: object, n_rows: int | None) -> None:
        self.values: tuple[object, ...] = ()
        if args is not None:
            self.values = args if isinstance(args, tuple) else (args,)
        tensors = {i: value for i, value in enumerate(self.values) if isinstance(value, Tensor)}
        self._per_row = {i: t.detach() for i, t in tensors.items() if t.shape[:1] == (n_rows,)}
        self.has_per_row_tensors = bool(self._per_row)
        self.shared_tensors = [tensor for i, tensor in tensors.items() if i not in self._per_row]

    def select_rows(self, row_indices: Tensor, device: torch.device) -> tuple[object, ...]:
        """Return the arguments for the batch of rows `row_indices`."""
        values = list(self.values)
        for i, tensor in self._per_row.items():
            # The indices wrap around, because the probe runs on the reference, which may be longer.
            values[i] = to_device(take_rows(tensor, row_indices % len(tensor)), device)
        return tuple(values)


def flatten_inputs(data: InputData, name: str, *, first_row: int = 0) -> FlatInputs:
    """Validate and flatten the argument `name`. Errors number its rows from `first_row`."""
    parts = align_parts(data, name)
    tensors = [to_tensor(part, name) for part in parts]
    _check_input_tensors(tensors, name)
    matrices = [to_float(tensor).reshape(len(tensor), -1) for tensor in tensors]
    flat = matrices[0] if len(matrices) == 1 else torch.cat(matrices, dim=1)
    check_finite(flat, name, first_row=first_row)
    shapes = tuple(tensor.shape[1:] for tensor in tensors)
    spec = InputSpec(shapes, isinstance(data, tuple), columns=tuple(map(get_columns, parts)))
    return FlatInputs(flat, spec, row_names=get_first_index(*parts))


def align_parts(data: InputData, name: str) -> "tuple[Array, ...]":
    """Return the inputs as a tuple, with the rows of each DataFrame joined to the first one's."""
    parts = to_tuple(data)
    row_names = get_first_index(*parts)
    return tuple(align_to_index(part, row_names, f"{name}[{i}]") for i, part in enumerate(parts))


def to_tuple(data: InputData) -> "tuple[Array, ...]":
    """Wrap a single input in a tuple."""
    return data if isinstance(data, tuple) else (data,)


def flatten_maps(maps: AttributionMap, start_dim: int = 0) -> Tensor:
    """Invert `InputSpec.to_attribution_map` for one row, or with `start_dim=1` for a batch."""
    parts = [to_tensor(part, "maps") for part in to_tuple(maps)]
    return torch.cat([part.reshape(*part.shape[:start_dim], -1) for part in parts], dim=-1)


def _check_input_tensors(tensors: list[Tensor], name: str) -> None:
    if not tensors or any(tensor.ndim == 0 or tensor.numel() == 0 for tensor in tensors):
        shapes = format_list([tuple(tensor.shape) for tensor in tensors])
        raise ValueError(f"`{name}` is empty, with shapes {shapes}. Pass one row per scan.")
    lengths = [len(tensor) for tensor in tensors]
    if len(set(lengths)) > 1:
        raise ValueError(
            f"The elements of `{name}` have {lengths} rows. Each needs one row per "
            "scan; pass shared tensors in `additional_forward_args`."
        )
    if len(tensors) > 1 and not all(tensor.is_floating_point() for tensor in tensors):
        raise TypeError(
            f"The elements of `{name}` have dtypes {[tensor.dtype for tensor in tensors]}, but "
            "integers and booleans cannot be interpolated. Pass ids and indices in "
            "`additional_forward_args`, and measurements as floats."
        )


def check_finite(flat: Tensor, name: str, *, first_row: int = 0) -> None:
    """Raise if the matrix holds NaN or infinite values, and name their rows and features."""
    if flat.sum().isfinite():  # one pass, with no mask allocated
        return
    invalid = ~flat.isfinite()
    if invalid.any():  # the sum of finite values can overflow too
        rows = (invalid.any(dim=1).nonzero().flatten() + first_row).tolist()
        features = invalid.any(dim=0).nonzero().flatten().tolist()
        raise ValueError(
            f"`{name}` holds NaN or infinite values in rows {format_list(rows)}, at features "
            f"{format_list(features)} of the flattened row. Drop or impute those rows or features."
        )
