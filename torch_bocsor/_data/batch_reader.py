"""Read a reference in batches, so that it need not fit in memory."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler

from torch_bocsor._data.inputs import FlatInputs, InputData, InputSpec, align_parts, flatten_inputs
from torch_bocsor._data.tensors import check_array_like, to_tensor
from torch_bocsor._utils.memory import CPU_BATCH_BYTES

_MIN_BATCH_SIZE = 8
"""The model is probed on the first batch, which needs several distinct rows."""


class BatchReader:
    """Batches of a tensor, an array (memory-mapped or not), a DataFrame or a `DataLoader`."""

    n_rows: int | None
    """The number of rows, if it is known."""
    is_sequential: bool
    """Whether rows are read in their stored order, which per-row arguments rely on."""

    def __init__(self, data: "InputData | DataLoader", name: str) -> None:
        self._name = name
        self._loader = data if isinstance(data, DataLoader) else None
        if isinstance(data, DataLoader):
            sampler = getattr(data.batch_sampler, "sampler", None)
            self.is_sequential = isinstance(sampler, SequentialSampler)
            rows = sampler if self.is_sequential else data.dataset
            self.n_rows = len(rows) if isinstance(rows, Sized) else None
        else:
            self._is_tuple = isinstance(data, tuple)
            self._arrays = [_to_sliceable(part, name) for part in align_parts(data, name)]
            lengths = {array.shape[:1] for array in self._arrays}
            if len(lengths) != 1 or () in lengths:
                flatten_inputs(data, name)  # raises the error that describes the shapes
            self.is_sequential = True
            self.n_rows = self._arrays[0].shape[0]

    def read_batches(self, input_names: Sequence[str]) -> Iterator[FlatInputs]:
        """Yield validated batches, all but the last with at least `_MIN_BATCH_SIZE` rows.

        `input_names` are the model's parameters, which select from each batch of a `DataLoader`.
        """
        if self._loader is None:
            raw_batches = self._slice_arrays()
        else:
            raw_batches = (_select_inputs(batch, input_names) for batch in self._loader)
        first_row = 0
        spec: InputSpec | None = None
        pending: list[Tensor] = []
        for raw_batch in raw_batches:
            batch = flatten_inputs(raw_batch, self._name, first_row=first_row)
            spec = spec or batch.spec
            batch.check_shapes(spec, self._name)
            first_row += len(batch)
            pending.append(batch.flat)
            if sum(map(len, pending)) >= _MIN_BATCH_SIZE:
                yield FlatInputs(batch.flat if len(pending) == 1 else torch.cat(pending), spec)
                pending = []
        if pending and spec:
            yield FlatInputs(torch.cat(pending), spec)

    def read_all(self, input_names: Sequence[str]) -> FlatInputs:
        """Return all batches as one."""
        batches = list(self.read_batches(input_names))
        return FlatInputs(torch.cat([batch.flat for batch in batches]), batches[0].spec)

    def _slice_arrays(self) -> Iterator[InputData]:
        n_features = sum(prod(array.shape[1:]) for array in self._arrays)
        batch_size = max(_MIN_BATCH_SIZE, CPU_BATCH_BYTES // (8 * max(n_features, 1)))
        for start in range(0, self._arrays[0].shape[0], batch_size):
            parts = tuple(array[start : start + batch_size] for array in self._arrays)
            yield parts if self._is_tuple else parts[0]


def _to_sliceable(data: Any, name: str) -> Any:
    """Return a dense array as it is, since it may be on disk. Convert other data to a tensor."""
    check_array_like(data, name)
    is_sparse = hasattr(data, "nnz") or getattr(data, "layout", torch.strided) != torch.strided
    return data if hasattr(data, "shape") and not is_sparse else to_tensor(data, name)


def _select_inputs(batch: Any, names: Sequence[str]) -> InputData:
    """Return the inputs in a batch, which may also be a list that starts with them, or a dict."""
    if isinstance(batch, list | tuple):
        if isinstance(batch[0], Tensor) and 1 < len(names) <= len(batch):
            return tuple(batch[: len(names)])
        batch = batch[0]
    if isinstance(batch, list | tuple):  # the default collate function turns tuples into lists
        return tuple(batch)
    if not isinstance(batch, Mapping):
        return batch
    if not names or any(name not in batch for name in names):
        key = next(iter(batch))
        raise TypeError(
            f"The DataLoader yields dicts with the keys {list(batch)}, but `forward_func` takes "
            f"{list(names)}. Name its parameters after the keys that it needs, as in "
            f"`lambda {key}: model({key})`."
        )
    return tuple(batch[name] for name in names) if len(names) > 1 else batch[names[0]]
