"""Estimate the duration of a call from the sizes of its tensors, without a clock.

The rates are those of two processor cores. These *nominal seconds* are the same on every machine,
so a decision that is based on them is too.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_bocsor._utils.torch_internals import DispatchMode, Operator

MULTIPLY_ADDS_PER_SECOND = 1e11
_BYTES_PER_SECOND = 2.5e10
_COMPARISONS_PER_SECOND = 2e8
_MIN_SECONDS = 1e-12
_PRODUCTS = {"mm", "addmm", "mv", "addmv", "bmm", "baddbmm"}
_SORTS = {"sort", "topk", "kthvalue", "median", "nanmedian"}
_FUSED_LAYERS = ("rnn", "lstm", "gru", "transformer_encoder", "multi_head_attention", "linear")


class ShapeOnlyTensor(Tensor):
    """A tensor without values, so that operations on it cost nothing."""


class CostEstimatorMode(DispatchMode):
    """A dispatch mode that sums the nominal seconds of all operations."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds = 0.0

    def __torch_dispatch__(
        self,
        func: Operator,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            inputs, outputs = _collect_tensors(args), _collect_tensors(result)
            if outputs and not isinstance(outputs[0], ShapeOnlyTensor):
                self.seconds += _estimate_seconds(func.overloadpacket.__name__, inputs, outputs)
        return result


def estimate_seconds_per_row(run: Callable[[int], object]) -> float:
    """Return the nominal seconds that one more row adds to ``run(row_count)``."""
    seconds = []
    for row_count in (2, 3):
        with CostEstimatorMode() as estimator:
            run(row_count)
        seconds.append(estimator.seconds)
    return max(seconds[1] - seconds[0], _MIN_SECONDS)


def _collect_tensors(value: object) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _collect_tensors(item)]
    return [value] if isinstance(value, Tensor) and not value.is_nested else []


def _estimate_seconds(name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> float:
    written_bytes = sum(output.nbytes for output in outputs if output.layout == torch.strided)
    seconds = written_bytes / _BYTES_PER_SECOND
    if not inputs or any(isinstance(tensor, ShapeOnlyTensor) for tensor in inputs):
        return seconds
    if name in _SORTS:
        return seconds + inputs[0].numel() / _COMPARISONS_PER_SECOND
    return seconds + _count_multiply_adds(name, inputs, outputs[0]) / MULTIPLY_ADDS_PER_SECOND


def _count_multiply_adds(name: str, inputs: Sequence[Tensor], output: Tensor) -> int:
    if name in _PRODUCTS:
        return output.numel() * inputs[-2].shape[-1]
    if "cdist" in name or "euclidean" in name:
        return output.numel() * inputs[0].shape[-1]
    if "convolution" in name:
        return output.numel() * inputs[1].shape[1:].numel()
    if "scaled_dot_product" in name:
        queries, keys = inputs[:2]
        return 2 * queries.numel() * keys.shape[-2]
    if any(layer in name for layer in _FUSED_LAYERS):  # each weight is applied at each position
        position_count = inputs[0].shape[:-1].numel()
        return position_count * sum(weight.numel() for weight in inputs[1:] if weight.ndim == 2)
    return 0
