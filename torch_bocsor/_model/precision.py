"""Numerical precision of the model: kernel flags, upcasting, and the choice of float64.

PyTorch has two sets of flags for TF32 and bfloat16 kernels. The `fp32_precision` flags form a
tree, in which ``"none"`` inherits from the parent. The legacy flags are global, and raise when
read if the newer ones contradict them. Models do read them, for example through `cudnn.flags`.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.backends import cuda, cudnn, mkldnn

from torch_bocsor._model.outputs import are_outputs_close, are_probabilities
from torch_bocsor._utils.contexts import share_context
from torch_bocsor._utils.memory import AllocationCounterMode
from torch_bocsor._utils.torch_internals import Operator, get_version_counter, is_parameter_or_view

T = TypeVar("T")
UpcastWeightCache: TypeAlias = dict[Hashable, tuple[Tensor, Tensor]]
"""Weights and their upcast copies. Holding the original keeps its address from being reused."""

HALF_DTYPES = (torch.float16, torch.bfloat16)
_NARROWER_DTYPES: dict[torch.dtype | None, tuple[torch.dtype, ...]] = {
    torch.float32: HALF_DTYPES,
    torch.float64: (*HALF_DTYPES, torch.float32),
}
_REDUCED_PRECISIONS = ("tf32", "bf16")

_MAX_RELATIVE_ERROR = 1e-4
_MAX_RELATIVE_OFFSET = 32
"""Both are relative to the range of the outputs. One swap of 30,000 features is about 1e-4."""
_MIN_COMPLEMENT = 0.01
"""Below this, 1 − p is dominated by its own rounding, which is harmless near the boundary."""


class _PrecisionFlag(Protocol):
    fp32_precision: str


@contextmanager
def force_full_precision() -> Iterator[None]:
    """Disable autocast, TF32 and bfloat16 kernels, which flip predictions near the boundary."""
    with ExitStack() as stack:
        for device_type in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(share_context("kernels", _force_ieee_kernels))
        yield


@contextmanager
def _force_ieee_kernels() -> Iterator[None]:
    """Select IEEE float32 for all kernels except cuDNN's."""
    flags = [mkldnn.matmul, mkldnn.conv, mkldnn.rnn, cuda.matmul]  # type: ignore[attr-defined]
    with ExitStack() as stack:
        if any(flag.fp32_precision in _REDUCED_PRECISIONS for flag in flags):
            legacy_precision = _read_legacy_flag(torch.get_float32_matmul_precision)
            for flag in flags:
                _set_ieee(flag, stack)
            if legacy_precision not in (None, "highest"):
                stack.callback(torch.set_float32_matmul_precision, legacy_precision)
                torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def force_ieee_cudnn() -> Iterator[None]:
    """Select IEEE float32 for cuDNN's convolutions and recurrent layers, which default to TF32.

    Enter this after the model has run once. Until something sets them, these two flags are in a
    state that cannot be restored, and in which only their parent may change. A model that uses
    `cudnn.flags` has set them by then.
    """
    flags: list[_PrecisionFlag] = [cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined, list-item]
    with ExitStack() as stack:
        legacy_allows_tf32 = _read_legacy_flag(lambda: cudnn.allow_tf32)
        if cudnn.fp32_precision != "ieee":
            _set_ieee(cudnn, stack)
        still_reduced = [flag for flag in flags if flag.fp32_precision in _REDUCED_PRECISIONS]
        if legacy_allows_tf32 and still_reduced:
            stack.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False
        else:
            for flag in still_reduced:
                _set_ieee(flag, stack)
        yield


def _set_ieee(flag: _PrecisionFlag, stack: ExitStack) -> None:
    # A flag reads as the value that it inherits. Writing that back would end the inheritance.
    value = flag.fp32_precision
    flag.fp32_precision = "none"
    is_inherited = flag.fp32_precision == value
    stack.callback(setattr, flag, "fp32_precision", "none" if is_inherited else value)
    flag.fp32_precision = "ieee"


def _read_legacy_flag(getter: Callable[[], T]) -> T | None:
    """Return the value of a legacy flag, or None if the user's own settings contradict it."""
    try:
        return getter()
    except RuntimeError:
        return None


class UpcastMode(AllocationCounterMode):
    """A dispatch mode that runs every operation in at least `dtype`, or unchanged if it is None.

    One swap among thousands of features changes the output by less than half precision resolves,
    so a half-precision forward pass would give a map of rounding noise.
    """

    def __init__(self, dtype: torch.dtype | None, cache: UpcastWeightCache | None = None) -> None:
        super().__init__()
        self.has_upcast = False
        self._dtype = dtype
        self._narrower_dtypes = _NARROWER_DTYPES.get(dtype, ())
        self._cache = {} if cache is None else cache

    def __torch_dispatch__(
        self,
        func: Operator,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func.is_view:  # a view must alias its base, not a copy
            return func(*args, **kwargs)
        if self._narrower_dtypes:
            args = [self._upcast_value(value) for value in args]
            kwargs = {key: self._upcast_value(value) for key, value in kwargs.items()}
        result = super().__torch_dispatch__(func, types, args, kwargs)
        # Upcast the result of a factory such as `torch.zeros` now. Otherwise a later in-place
        # operation would write to a temporary upcast copy.
        return self._upcast_value(result) if isinstance(result, Tensor) else result

    def _upcast_value(self, value: object) -> object:
        if isinstance(value, tuple | list):
            return [self._upcast_value(item) for item in value]
        if isinstance(value, torch.dtype) and value in self._narrower_dtypes:
            self.has_upcast = True
            return self._dtype
        if isinstance(value, Tensor) and value.dtype in self._narrower_dtypes:
            self.has_upcast = True
            return self._upcast_tensor(value)
        return value

    def _upcast_tensor(self, tensor: Tensor) -> Tensor:
        if not is_parameter_or_view(tensor):
            return tensor.to(self._dtype)
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), get_version_counter(tensor)
        if key not in self._cache:
            self._cache[key] = tensor, tensor.to(self._dtype)
        return self._cache[key][1]


def needs_float64(
    outputs: Tensor,
    float64_outputs: Tensor,
    compute_more_outputs: Callable[[], Tensor],
    needs_saturated_outputs: bool,
) -> bool:
    """Return whether float32 would round away the model's signal, as it does at a large offset.

    Parameters
    ----------
    outputs
        Float32 outputs of a few rows, of shape (n_rows, n_outputs).
    float64_outputs
        The outputs of the leading rows of that sample, computed in float64.
    compute_more_outputs
        Returns float32 outputs of further rows. It is called only if the sample suggests float64.
    needs_saturated_outputs
        Whether outputs far from the decision boundary must be accurate. A single float32
        probability rounds to 1 at log-odds of 17, which is harmless near the boundary.
    """
    outputs = outputs.double()
    if not outputs.isfinite().all():
        return False
    if not are_outputs_close(float64_outputs, outputs[: len(float64_outputs)], loose=True):
        return False  # the model computes another function in float64
    if _loses_signal(outputs, float64_outputs):
        # A few rows can all lie on one margin of an SVM, and so understate the range.
        outputs = torch.cat([outputs, compute_more_outputs().double()])
    if needs_saturated_outputs and outputs.shape[1] == 1 and are_probabilities(outputs):
        return True
    return _loses_signal(outputs, float64_outputs)


def _loses_signal(outputs: Tensor, float64_outputs: Tensor) -> bool:
    """Return whether the rounding error or the offset is large relative to the scores' range."""
    scores = torch.cat([float64_outputs, outputs]).cpu()
    if are_probabilities(scores):
        if scores.shape[1] == 1:
            scores = torch.cat([scores, (1 - scores).clamp(min=_MIN_COMPLEMENT)], dim=1)
        scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
    offset = scores.abs().max()
    contrasts = scores - scores.mean(dim=1, keepdim=True) if scores.shape[1] > 1 else scores
    n_rows = len(float64_outputs)
    error = (contrasts[:n_rows] - contrasts[n_rows : 2 * n_rows]).abs().max()
    signal = (contrasts.amax(dim=0) - contrasts.amin(dim=0)).max()
    if signal == 0 and error == 0:  # equal rows are uninformative, unless rounding made them equal
        return False
    return bool(error > _MAX_RELATIVE_ERROR * signal or offset > _MAX_RELATIVE_OFFSET * signal)
