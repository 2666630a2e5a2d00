"""Memory budgets for batches, allocation counting, and the handling of out-of-memory errors."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import psutil
import torch
from torch import Tensor

from torch_bocsor._utils.torch_internals import DispatchMode, Operator

CPU_BATCH_BYTES = 24 * 2**20
"""Small enough to stay in cache and to be recycled by the allocator without page faults."""
ACCELERATOR_BATCH_BYTES = 2**30
_MIN_CHECKED_BYTES = 2**26


def get_free_bytes(device: torch.device) -> int:
    """Return the memory available on `device`, including what PyTorch has cached on a GPU."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


def get_batch_memory_budget(device: torch.device) -> int:
    """Return the number of bytes that one batch may allocate on `device`."""
    if device.type == "cpu":
        return CPU_BATCH_BYTES
    return min(ACCELERATOR_BATCH_BYTES, get_free_bytes(device) // 8)


def check_memory(n_bytes: int, device: torch.device, description: str, hint: str) -> None:
    """Raise `MemoryError` if `n_bytes`, needed for `description`, exceeds the free memory."""
    if n_bytes > _MIN_CHECKED_BYTES and n_bytes > (free := get_free_bytes(device)):
        raise MemoryError(
            f"{description} would need {n_bytes / 1e9:,.1f} GB on {device}, where "
            f"{free / 1e9:,.1f} GB are free. {hint}"
        )


def is_out_of_memory(error: Exception) -> bool:
    """Return whether a device ran out of memory. Apple's MPS reports that only in the message."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and "MPS backend out of memory" in str(error)


class AllocationCounterMode(DispatchMode):
    """A dispatch mode that sums the bytes of the tensors that operations return."""

    def __init__(self) -> None:
        super().__init__()
        self.allocated_bytes = 0

    def __torch_dispatch__(
        self,
        func: Operator,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            for tensor in result if isinstance(result, tuple | list) else (result,):
                if type(tensor) is Tensor and tensor.layout == torch.strided:
                    self.allocated_bytes += tensor.nbytes
        return result


class HasBatchSize(Protocol):
    """An object that runs a model on `batch_size` rows at a time."""

    batch_size: int


_Owner = TypeVar("_Owner", bound=HasBatchSize)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def retry_on_out_of_memory(
    method: Callable[Concatenate[_Owner, _Arguments], _Result],
) -> Callable[Concatenate[_Owner, _Arguments], _Result]:
    """Decorate a method to halve `self.batch_size` and run again on each out-of-memory error."""

    @wraps(method)
    def run_with_retries(
        owner: _Owner, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        while True:
            try:
                return method(owner, *args, **kwargs)
            except RuntimeError as error:
                if owner.batch_size == 1 or not is_out_of_memory(error):
                    raise
            owner.batch_size //= 2

    return run_with_retries
