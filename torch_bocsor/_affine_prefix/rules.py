"""The operations allowed in an affine prefix: affine in each row, and independent across rows.

Each rule takes its operator's arguments, and returns whether that call is allowed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torch_bocsor._utils.torch_internals import ADAPTIVE_AVERAGE_POOLS, CAST, EVAL_BATCH_NORM, aten

Op: TypeAlias = Callable[..., Any]
"""One of PyTorch's operators, or a function of this module that replaces a family of them."""
Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]
"""An operator's arguments, whose types depend on its schema."""

_MAX_SUM_LAYER_WIDTH = 16


@dataclass(frozen=True)
class SymbolicValue:
    """A placeholder for a tensor that is affine in the model's input, with rows along dim 0."""

    index: int
    """The position among all values of the graph."""
    shape: tuple[int, ...]
    """The shape of one row."""

    @property
    def ndim(self) -> int:
        return len(self.shape) + 1


@dataclass(frozen=True)
class ZeroColumns:
    """A placeholder for real columns concatenated to the input. The prefix treats them as zero."""

    width: int


def is_affine(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Return whether `op` maps each row affinely to its own row. Every `Tensor` is a constant."""
    has_symbolic_operand = isinstance(args[0], SymbolicValue | list) or op in _CONSTANT_FIRST_OPS
    return has_rule(op) and has_symbolic_operand and bool(_RULES[op](*args, **kwargs))


def has_rule(op: Op) -> bool:
    """Return whether any call of `op` can be part of the prefix."""
    return op in _RULES


def is_layer(op: Op, row_shape: tuple[int, ...]) -> bool:
    """Return whether this operation ends the prefix, so that its output is a real tensor."""
    return op in _LAYER_OPS or (
        op is aten.sum.dim_IntList and prod(row_shape) <= _MAX_SUM_LAYER_WIDTH
    )


def get_matmul_operands(op: Op, args: Args, kwargs: Kwargs) -> tuple[SymbolicValue, Tensor] | None:
    """Return the input and the (n_inputs, n_outputs) weights of a matrix product, or None."""
    if op not in (aten.mm.default, aten.mv.default, aten.addmm.default):
        return None
    x, weight = args[-2:]
    if "alpha" in kwargs:
        return x, weight * kwargs["alpha"]
    return x, weight.reshape(len(weight), -1)


def reshape_rows(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape each row to `shape`, for any batch size."""
    return x.reshape(len(x), *shape)


def gather_rows(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Gather the same entries from every row, for any batch size."""
    return x.gather(dim, index.expand(len(x), *index.shape[1:]))


def einsum(x: Tensor, equation: str, weight: Tensor) -> Tensor:
    """Call `torch.einsum`, with the traced operand as the first argument."""
    return torch.einsum(equation, x, weight)


def _excludes_batch_dim(ndim: int, *dims: int) -> bool:
    return bool(dims) and all(dim % ndim for dim in dims)


def _broadcasts_per_row(*operands: SymbolicValue | Tensor | float) -> bool:
    """Return whether rows stay aligned, and every constant is the same for all rows."""
    ndim = max(getattr(operand, "ndim", 0) for operand in operands)
    aligned = all(value.ndim == ndim for value in operands if isinstance(value, SymbolicValue))
    constants = [operand for operand in operands if isinstance(operand, Tensor)]
    return aligned and all(constant.ndim < ndim or len(constant) == 1 for constant in constants)


def _are_constant(*values: object) -> bool:
    return not any(isinstance(value, SymbolicValue) for value in values)


def _is_affine_unary(x: SymbolicValue, *args: object, **kwargs: object) -> bool:
    return _are_constant(*args)


def _has_spatial_dims(x: SymbolicValue, *args: object, **kwargs: object) -> bool:
    return x.ndim >= 3


def _is_affine_sum(
    a: SymbolicValue | Tensor | float, b: SymbolicValue | Tensor | float, alpha: float = 1
) -> bool:
    return _broadcasts_per_row(a, b)


def _is_affine_along_dim(x: SymbolicValue, dim: int = 0, *args: object) -> bool:
    return _excludes_batch_dim(x.ndim, dim) and _are_constant(*args)


def _is_affine_slice(
    x: SymbolicValue, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> bool:
    takes_all = not start and (end is None or end > 2**62) and step == 1
    return takes_all or _is_affine_along_dim(x, dim)


def _is_affine_index(x: SymbolicValue, indices: list[Tensor | None]) -> bool:
    # Index tensors that are not adjacent move their dimensions before the batch dimension.
    positions = [position for position, index in enumerate(indices) if index is not None]
    return (
        positions[0] > 0
        and positions[-1] - positions[0] == len(positions) - 1
        and _are_constant(*indices)
    )


def _is_affine_reduction(
    x: SymbolicValue, dims: list[int] | None, keepdim: bool = False, dtype: object = None
) -> bool:
    return _excludes_batch_dim(x.ndim, *(dims or ())) and dtype is None


def _is_affine_cat(
    parts: list[SymbolicValue | ZeroColumns | Tensor], dim: int = 0, extra_dims: int = 0
) -> bool:
    ndim = max(getattr(part, "ndim", 0) for part in parts)
    return (
        all(isinstance(part, SymbolicValue | ZeroColumns) for part in parts)
        and dim % (ndim + extra_dims) != 0
    )


def _is_affine_cast(x: SymbolicValue, dtype: torch.dtype | None = None, **kwargs: object) -> bool:
    return dtype in (None, torch.float32, torch.float64) and not kwargs.get("device")


def _is_affine_batch_norm(
    x: SymbolicValue, weight: object, bias: object, mean: object, var: object, *options: object
) -> bool:
    training = options[0] is True
    return not training and mean is not None and _are_constant(weight, bias, mean, var)


def _is_affine_matmul(x: object, weight: object) -> bool:
    return isinstance(x, SymbolicValue) and _are_constant(weight)


def _is_dense_convolution(
    x: SymbolicValue,
    weight: Tensor | SymbolicValue,
    bias: object,
    stride: object,
    padding: list[int],
    *rest: object,
) -> bool:
    """Return whether the kernel covers its whole input. A smaller one gives too wide an output."""
    transposed = rest[1]
    covers_input = weight.shape[2:] == x.shape[1:] and not any(padding)
    return _are_constant(weight, bias) and covers_input and not transposed


def _is_affine_einsum(x: SymbolicValue, equation: str, weight: Tensor) -> bool:
    """Return whether the equation contracts every dimension of a row against the weights."""
    inputs, _, output = equation.replace(" ", "").partition("->")
    x_subscripts, weight_subscripts = inputs.split(",")
    row, features = x_subscripts[0], set(x_subscripts[1:])
    keeps_rows = (
        output[:1] == row
        and row not in weight_subscripts + x_subscripts[1:]
        and "." not in equation
    )
    return _are_constant(weight) and keeps_rows and not features & set(output)


_LAYER_OPS = {
    aten.mm.default,
    aten.mv.default,
    aten.addmm.default,
    aten.convolution.default,
    einsum,
}
_CONSTANT_FIRST_OPS = {
    aten.add.Tensor,
    aten.sub.Tensor,
    aten.mul.Tensor,
    aten.addmm.default,
    aten.where.self,
}
_RULES: dict[Op, Callable[..., bool]] = {
    # Copies, views and indexing
    reshape_rows: _is_affine_unary,
    aten.clone.default: _is_affine_unary,
    CAST: _is_affine_cast,
    aten.permute.default: lambda x, dims: dims[0] % x.ndim == 0,
    aten.transpose.int: lambda x, first, second: _excludes_batch_dim(x.ndim, first, second),
    aten.unsqueeze.default: lambda x, dim: _excludes_batch_dim(x.ndim + 1, dim),
    aten.squeeze.dim: _is_affine_along_dim,
    aten.select.int: _is_affine_along_dim,
    aten.index_select.default: _is_affine_along_dim,
    aten.unbind.int: _is_affine_along_dim,
    aten.split.Tensor: lambda x, size, dim=0: _is_affine_along_dim(x, dim),
    aten.split_with_sizes.default: lambda x, sizes, dim=0: _is_affine_along_dim(x, dim),
    aten.slice.Tensor: _is_affine_slice,
    aten.index.Tensor: _is_affine_index,
    gather_rows: lambda x, dim, index: _is_affine_along_dim(x, dim, index) and len(index) == 1,
    aten.flip.default: lambda x, dims: _excludes_batch_dim(x.ndim, *dims),
    aten.constant_pad_nd.default: lambda x, pad, value=0: len(pad) < 2 * x.ndim,
    aten.cat.default: _is_affine_cat,
    aten.stack.default: lambda parts, dim=0: _is_affine_cat(parts, dim, extra_dims=1),
    aten.triu.default: _has_spatial_dims,
    aten.tril.default: _has_spatial_dims,
    # Scaling, shifting and averaging
    aten.neg.default: _is_affine_unary,
    aten.add.Tensor: _is_affine_sum,
    aten.sub.Tensor: _is_affine_sum,
    aten.rsub.Tensor: _is_affine_sum,
    aten.add.Scalar: _is_affine_unary,
    aten.sub.Scalar: _is_affine_unary,
    aten.rsub.Scalar: _is_affine_unary,
    aten.mul.Scalar: _is_affine_unary,
    aten.div.Scalar: _is_affine_unary,
    aten.mul.Tensor: lambda a, b: (
        _broadcasts_per_row(a, b) and (_are_constant(a) or _are_constant(b))
    ),
    aten.div.Tensor: lambda a, b: _broadcasts_per_row(a, b) and _are_constant(b),
    aten.masked_fill.Scalar: lambda x, mask, value: (
        _broadcasts_per_row(x, mask) and _are_constant(mask)
    ),
    aten.where.self: lambda mask, a, b: _broadcasts_per_row(mask, a, b) and _are_constant(mask),
    aten.native_batch_norm.default: _is_affine_batch_norm,
    EVAL_BATCH_NORM: _is_affine_batch_norm,
    aten.sum.dim_IntList: _is_affine_reduction,
    aten.mean.dim: _is_affine_reduction,
    aten.avg_pool2d.default: _has_spatial_dims,
    aten.avg_pool3d.default: _has_spatial_dims,
    **dict.fromkeys(ADAPTIVE_AVERAGE_POOLS, _has_spatial_dims),
    # Layers
    aten.mm.default: _is_affine_matmul,
    aten.mv.default: _is_affine_matmul,
    aten.addmm.default: lambda bias, x, weight, **_: (
        _is_affine_matmul(x, weight) and _are_constant(bias) and _broadcasts_per_row(bias, x)
    ),
    aten.convolution.default: _is_dense_convolution,
    einsum: _is_affine_einsum,
}
