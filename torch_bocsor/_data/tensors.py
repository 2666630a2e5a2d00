"""Convert array-likes to tensors, and hide the differences between devices."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from os import PathLike
from types import SimpleNamespace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from torch_bocsor._utils.memory import check_memory

if TYPE_CHECKING:
    import pandas as pd

Array: TypeAlias = "Tensor | ArrayLike | pd.DataFrame | pd.Series"
"""Numbers in any container that NumPy or PyTorch reads."""

_MIN_ONEDNN_MULTIPLY_ADDS = 2**26


def to_tensor(data: Array, name: str) -> Tensor:
    """Convert the argument `name` to a real tensor, sharing its memory wherever PyTorch can."""
    if isinstance(data, Tensor):
        if data.is_complex():
            raise TypeError(f"`{name}` must hold real numbers, but has dtype {data.dtype}.")
        data = to_plain_tensor(data)
        if data.layout != torch.strided:
            _check_dense_memory(data.shape, data.element_size(), data.device, name)
            return data.detach().to_dense()
        return data.detach()
    check_array_like(data, name)
    if hasattr(data, "toarray") and hasattr(data, "nnz"):  # SciPy's sparse matrices
        _check_dense_memory(np.shape(data), 8, torch.device("cpu"), name)
        data = data.toarray()
    array = _to_array(data, name)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"`{name}` must hold real numbers, but has dtype {array.dtype}.")
    if array.itemsize > 8:  # PyTorch has no long double
        array = array.astype(float)
    has_unsupported_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if has_unsupported_strides or not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array if array.flags.writeable else _view_as_writable(array))


def to_plain_tensor(tensor: Tensor) -> Tensor:
    """Drop a subclass that only adds metadata, such as MONAI's `MetaTensor`, but keep the graph.

    Such a subclass would spread to every result, and may refuse to index or concatenate its rows.
    One that overrides `__torch_dispatch__` defines the tensor's values, so it is kept.
    """
    cls = type(tensor)
    if cls is Tensor or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return tensor
    return tensor.as_subclass(Tensor)


def _view_as_writable(array: np.ndarray) -> np.ndarray:
    """Return a view of read-only memory (memory maps, DataFrames) that claims to be writable.

    PyTorch warns about read-only arrays, but this package never writes to its input.
    """
    interface = array.__array_interface__
    address, _ = interface["data"]
    # The view keeps `exporter` alive, and with it the owner of the memory.
    exporter = SimpleNamespace(
        owner=array, __array_interface__=interface | {"data": (address, False)}
    )
    return np.asarray(exporter)


def check_array_like(data: object, name: str) -> None:
    """Reject datasets, graphs, images, paths, iterators and dicts, and say what to pass instead."""
    first = data[0] if isinstance(data, list) and data else data
    if isinstance(first, Tensor):
        return
    if isinstance(data, DataLoader | Dataset):
        hint = (
            "Stack its rows into one tensor; only `Haufe` streams its reference, from a DataLoader."
        )
    elif hasattr(first, "edge_index"):
        hint = (
            "Pass the scans' matrices or node features as one (scans, nodes, features) tensor, and "
            "build the graphs inside `forward_func`, as the manual's recipe for graphs does."
        )
    elif hasattr(first, "affine") or isinstance(first, str | PathLike):
        hint = (
            "Pass the numbers that the model takes, one row per scan. For images, that is "
            "`nilearn.masking.apply_mask(images, mask)` or `atlas.extract(image)`."
        )
    elif isinstance(data, Iterator):
        hint = (
            "It can be read only once: pass `torch.stack(list(rows))`, or `torch.cat` for batches."
        )
    elif isinstance(first, Mapping):
        hint = "Pass its tensors as a tuple, in the order of the model's arguments."
    else:
        return
    raise TypeError(f"`{name}` is a {type(data).__name__}. {hint}")


def _check_dense_memory(
    shape: Sequence[int], itemsize: int, device: torch.device, name: str
) -> None:
    description = f"The sparse `{name}`, converted to a dense array,"
    check_memory(
        prod(shape) * itemsize, device, description, "Drop the features that are always 0."
    )


def _to_array(data: Array, name: str) -> np.ndarray:
    try:
        if isinstance(data, np.ma.MaskedArray):
            return np.ma.filled(data.astype(float), np.nan)
        array = np.asarray(data)
        if array.dtype == object and isinstance(data, np.ndarray):
            return array.astype(float)
        if array.dtype == object:  # DataFrames with mixed or nullable columns
            return data.to_numpy(dtype=float, na_value=np.nan)  # type: ignore[union-attr]
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        hint = "Drop any column of text or ids."
        if isinstance(data, list):
            hint = "Its rows must be numbers, and all of one shape: crop or pad the scans."
        raise TypeError(
            f"`{name}` must be a tensor, array or DataFrame of numbers, but this "
            f"{type(data).__name__} is not. {hint}"
        ) from error
    return array


def to_float(tensor: Tensor) -> Tensor:
    """Convert integers to float32 if that is exact for their dtype, and otherwise to float64."""
    if tensor.is_floating_point():
        return tensor
    return tensor.float() if tensor.element_size() <= 2 else tensor.double()


def supports_float64(device: torch.device) -> bool:
    """Return whether `device` has float64. Apple's MPS does not."""
    return device.type != "mps"


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move `tensor` to `device`, narrowing float64 to float32 if the device lacks it."""
    if tensor.dtype == torch.float64 and not supports_float64(device):
        tensor = tensor.float()
    return tensor.to(device)


def to_float64(tensor: Tensor) -> Tensor:
    """Convert `tensor` to float64, moving it to the CPU if its device lacks that dtype."""
    if not supports_float64(tensor.device):
        tensor = tensor.cpu()
    return tensor.double()


def promote_to_float32(dtype: torch.dtype) -> torch.dtype:
    """Return the wider of `dtype` and float32."""
    return torch.promote_types(dtype, torch.float32)


def take_rows(matrix: Tensor, indices: Tensor | np.ndarray) -> Tensor:
    """Return a copy of `matrix[indices]`. The two may be on different devices."""
    return matrix.index_select(0, torch.as_tensor(indices, device=matrix.device))


def index_add_deterministic(totals: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    """Run `totals.index_add_(dim, index, values)` with bitwise reproducible results."""
    if not totals.is_cuda:
        return totals.index_add_(dim, index, values)
    # CUDA's index_add_ uses atomic additions in arbitrary order. index_put_ sorts the indices.
    totals.movedim(dim, 0).index_put_((index,), values.movedim(dim, 0), accumulate=True)
    return totals


def multiply_transposed(a: Tensor, b: Tensor) -> Tensor:
    """Return ``a @ b.T``. On AMD processors oneDNN is two to three times as fast as BLAS."""
    has_onednn = a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if not has_onednn or len(a) * b.numel() < _MIN_ONEDNN_MULTIPLY_ADDS:
        return torch.nn.functional.linear(a, b)
    return torch.nn.functional.linear(a.to_mkldnn(), b).to_dense()
