"""All private PyTorch APIs that this package uses. Check here first if a new release fails."""

import sys
from contextlib import AbstractContextManager
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_Subclass = TypeVar("_Subclass", bound=Tensor)

Operator: TypeAlias = torch._ops.OpOverload
"""One of the operations that PyTorch dispatches, such as `aten.mm.default`."""

aten = torch.ops.aten
CAST = aten._to_copy.default
UNSAFE_VIEW = aten._unsafe_view.default
EVAL_BATCH_NORM = aten._native_batch_norm_legit_no_training.default
ADAPTIVE_AVERAGE_POOLS = (aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)


class DispatchMode(TorchDispatchMode):
    """A context in which every operation passes through `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes a second


def make_storageless_tensor(
    subclass: type[_Subclass], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> _Subclass:
    """Create an instance of `subclass` without storage, which raises on access to its data."""
    tensor = Tensor._make_wrapper_subclass(subclass, shape, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def disable_torch_function() -> AbstractContextManager[object]:
    """Return a context in which calls on a tensor subclass go directly to the dispatcher."""
    return torch._C.DisableTorchFunctionSubclass()


def get_version_counter(tensor: Tensor) -> int:
    """Return the number of in-place writes to `tensor`, or 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def is_parameter_or_view(tensor: Tensor) -> bool:
    """Return whether `tensor` is a parameter or a view of one."""
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def count_op_outputs(op: Operator) -> int:
    """Return the number of values that `op` returns."""
    return len(op._schema.returns)


def get_buffer_dict(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own buffer dict. Writing to it bypasses `__setattr__` and hooks."""
    return module._buffers


def is_compiler_loaded() -> bool:
    """Return whether anything has imported the compiler behind `torch.compile`."""
    return "torch._dynamo" in sys.modules
