"""Conversion of tensors, arrays and pandas objects to and from NumPy, without importing torch."""

import math
import os
from typing import Protocol, Self, TypeAlias, TypeGuard

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, DTypeLike


class Tensor(Protocol):
    """The methods of a PyTorch tensor that this package calls."""

    def detach(self) -> Self: ...
    def cpu(self) -> Self: ...
    def float(self) -> Self: ...
    def long(self) -> Self: ...
    def is_floating_point(self) -> bool: ...
    def element_size(self) -> int: ...
    def numpy(self, *, force: bool = False) -> np.ndarray: ...
    def new_zeros(self, size: tuple[int, ...]) -> Self: ...
    def new_tensor(self, data: np.ndarray) -> Self: ...


Numbers: TypeAlias = Tensor | ArrayLike | pd.Series | pd.DataFrame
Shape: TypeAlias = tuple[int, ...]


def is_tensor(data: object) -> TypeGuard[Tensor]:
    return hasattr(data, "new_tensor")


def to_array(data: object, argument: str) -> np.ndarray:
    """Convert real numbers to an array, which may share memory with ``data``."""
    if is_tensor(data):
        tensor = data.detach().cpu()
        if tensor.is_floating_point() and tensor.element_size() < 4:
            tensor = tensor.float()  # NumPy has no bfloat16
        data = tensor.numpy(force=True)
    elif isinstance(data, pd.Series | pd.DataFrame) and data.to_numpy().dtype == object:
        is_missing = data.isna() | data.isin(["n/a"])  # BIDS writes missing values as n/a
        data = data.astype(object).mask(is_missing, np.nan)
    elif isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float), np.nan)
    try:
        array = np.asarray(data)
        if array.dtype == object:
            array = array.astype(float)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{argument} must be one tensor, array, Series or DataFrame of numbers; "
            f"got {type(data).__name__}."
        ) from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{argument} must contain real numbers; got dtype {array.dtype}.")
    return array


def convert_like_row(inputs: Numbers, integers: np.ndarray) -> Tensor | np.ndarray | pd.Series:
    """Convert ``integers`` to the array type and the device of one row of ``inputs``."""
    if is_tensor(inputs):
        return inputs.new_zeros(()).long().new_tensor(integers)
    if isinstance(inputs, pd.DataFrame):
        return pd.Series(integers, index=inputs.columns)
    return integers


def squeeze_shape(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def allocate_array(shape: Shape, dtype: DTypeLike, hint: str) -> np.ndarray:
    """Return an empty array, or raise ValueError if it exceeds the physical memory."""
    required_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if hasattr(os, "sysconf"):
        total_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if required_bytes > total_bytes:
            raise ValueError(
                f"A result of shape {shape} needs {required_bytes / 1e9:,.1f} GB, and this "
                f"machine has {total_bytes / 1e9:,.1f} GB. {hint}"
            )
    return np.empty(shape, dtype)


def divide_by_counts(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the means, with NaN where the count is 0."""
    return np.divide(sums, counts, out=np.full(sums.shape, np.nan), where=counts > 0)


def compute_group_means(
    values: np.ndarray, codes: np.ndarray, group_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the count of the values in each group, both (group_count,)."""
    counts = np.bincount(codes, minlength=group_count)
    return divide_by_counts(np.bincount(codes, values, group_count), counts), counts
