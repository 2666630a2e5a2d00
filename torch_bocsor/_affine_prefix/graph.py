"""The affine prefix of a model, as a graph of operations that runs on any batch of rows."""

from dataclasses import dataclass, field
from math import prod
from typing import TypeAlias

import torch
from torch import Tensor

from torch_bocsor._affine_prefix.rules import (
    Args,
    Kwargs,
    Op,
    SymbolicValue,
    ZeroColumns,
    get_matmul_operands,
    is_affine,
    is_layer,
)
from torch_bocsor._utils.torch_internals import get_version_counter

GRAPH_MISMATCH_MESSAGE = "the operations on the model's input change from call to call"
_MAX_JACOBIAN_BLOCK_ENTRIES = 2**20
_Values: TypeAlias = list[Tensor] | dict[int, Tensor]
"""The concrete tensor of each `SymbolicValue`, by its `index`."""


class NotAffineError(Exception):
    """The tracer cannot prove that the model has an affine prefix. The message gives the reason."""


@dataclass(frozen=True)
class Node:
    """One traced operation. Its `args` hold symbolic values and constants."""

    op: Op
    args: Args
    kwargs: Kwargs
    results: tuple[SymbolicValue, ...]
    dtype: torch.dtype
    returns_list: bool
    is_layer: bool
    is_contiguous: bool
    versions: tuple[int, ...]
    """The version counter of each constant at the time of tracing."""


@dataclass
class TracedGraph:
    """Nodes in execution order. Values are indexed: first the inputs, then each node's results."""

    inputs: tuple[SymbolicValue, ...]
    nodes: list[Node] = field(default_factory=list)

    @property
    def layers(self) -> list[Node]:
        """The model's first layers: the nodes whose outputs leave the prefix."""
        return [node for node in self.nodes if node.is_layer]

    @property
    def widths(self) -> list[int]:
        """The number of outputs per row of each first layer."""
        return [prod(node.results[0].shape) for node in self.layers]

    def add_node(self, op: Op, args: Args, kwargs: Kwargs, values: list[Tensor]) -> Node:
        """Append an operation to the graph, and its results on the sample rows to `values`."""
        if not is_affine(op, args, kwargs):
            name = getattr(getattr(op, "overloadpacket", op), "__name__", op)
            raise NotAffineError(f"the model applies `{name}` to its input outside a linear layer")
        results, returns_list = _execute_op(op, args, kwargs, values)
        symbols = tuple(
            SymbolicValue(index, tuple(result.shape[1:]))
            for index, result in enumerate(results, len(values))
        )
        values += results
        node = Node(
            op,
            args,
            kwargs,
            results=symbols,
            dtype=results[0].dtype,
            returns_list=returns_list,
            is_layer=is_layer(op, symbols[0].shape),
            is_contiguous=results[0].is_contiguous(),
            versions=tuple(map(get_version_counter, get_constants(args))),
        )
        self.nodes.append(node)
        return node

    def compute_activations(self, inputs: tuple[Tensor, ...]) -> Tensor:
        """Return the concatenated outputs of all first layers: (n_rows, sum(widths))."""
        values = _execute_nodes(self.nodes, inputs)
        outputs = [values[layer.results[0].index] for layer in self.layers]
        return torch.cat([output.reshape(len(output), -1) for output in outputs], dim=1)

    def compute_jacobian(self, layer: Node, like: Tensor) -> Tensor:
        """Return the (n_features, width) Jacobian of a first layer, with the dtype of `like`."""
        width = prod(layer.results[0].shape)
        jacobian = like.new_empty(sum(prod(value.shape) for value in self.inputs), width)
        # Backpropagate one row per output. A matrix product needs no backward pass of its own:
        # its weights are the cotangents of its input.
        value, cotangents = get_matmul_operands(layer.op, layer.args, layer.kwargs) or (
            layer.results[0],
            torch.eye(width, dtype=layer.dtype, device=like.device),
        )
        size = max(16, _MAX_JACOBIAN_BLOCK_ENTRIES // len(jacobian))
        blocks = zip(jacobian.split(size, 1), cotangents.detach().split(size, 1), strict=True)
        for block, block_cotangents in blocks:
            block[:] = self._compute_vjp(value, block_cotangents.T, like).T
        return jacobian

    def _compute_vjp(self, value: SymbolicValue, cotangents: Tensor, like: Tensor) -> Tensor:
        """Backpropagate (n, size of `value`) cotangents to the inputs: (n, n_features)."""
        if len(self.inputs) == 1 and value.index == 0:
            return cotangents
        required = {value.index}
        ancestors: list[Node] = []
        for node in reversed(self.nodes):
            if any(result.index in required for result in node.results):
                operands = flatten_args(node.args)
                required |= {arg.index for arg in operands if isinstance(arg, SymbolicValue)}
                ancestors.insert(0, node)
        n_rows = len(cotangents)
        with torch.enable_grad():
            # The map is affine, so its Jacobian at zero is its Jacobian everywhere.
            inputs = tuple(like.new_zeros(n_rows, *x.shape).requires_grad_() for x in self.inputs)
            output = _execute_nodes(ancestors, inputs)[value.index]
            gradients = torch.autograd.grad(
                output, inputs, cotangents.reshape(output.shape), materialize_grads=True
            )
        return torch.cat([gradient.reshape(n_rows, -1) for gradient in gradients], dim=1)


def flatten_args(args: object) -> list[object]:
    """Return the leaves of nested lists and tuples."""
    if isinstance(args, list | tuple):
        return [leaf for item in args for leaf in flatten_args(item)]
    return [args]


def get_constants(args: object) -> list[Tensor]:
    """Return the tensors among a node's arguments, such as weights and biases."""
    return [leaf for leaf in flatten_args(args) if isinstance(leaf, Tensor)]


def check_node_matches(node: Node, op: Op, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Raise unless this call repeats `node`.

    Return a boolean tensor for each constant that the model created anew, true if its values
    changed. Reading them is left to the caller, because that synchronizes the device.
    """
    old, new = flatten_args(node.args), flatten_args(args)
    if op is not node.op or kwargs != node.kwargs or _get_signature(old) != _get_signature(new):
        raise NotAffineError(GRAPH_MISMATCH_MESSAGE)
    mismatch_flags = []
    constants = zip(get_constants(old), get_constants(new), node.versions, strict=True)
    for traced, current, version in constants:
        if get_version_counter(traced) != version:
            raise NotAffineError("the model writes to the weights of its first layers")
        if traced.data_ptr() != current.data_ptr() or traced.stride() != current.stride():
            mismatch_flags.append((traced != current).any())
    return mismatch_flags


def _get_signature(args: list[object]) -> list[object]:
    return [(arg.shape, arg.dtype) if isinstance(arg, Tensor) else arg for arg in args]


def _execute_nodes(nodes: list[Node], inputs: tuple[Tensor, ...]) -> dict[int, Tensor]:
    values = dict(enumerate(inputs))
    for node in nodes:
        results, _ = _execute_op(node.op, node.args, node.kwargs, values)
        values.update(zip((value.index for value in node.results), results, strict=True))
    return values


def _execute_op(op: Op, args: Args, kwargs: Kwargs, values: _Values) -> tuple[list[Tensor], bool]:
    """Run `op` on concrete tensors. Return its results, and whether it returned a list."""
    result = op(*(_resolve_arg(arg, values) for arg in args), **kwargs)
    if isinstance(result, list):
        return result, True
    # Batch norm returns a tuple: its output, followed by statistics.
    return [result[0] if isinstance(result, tuple) else result], False


def _resolve_arg(arg: object, values: _Values) -> object:
    if isinstance(arg, ZeroColumns):
        return values[0].new_zeros(len(values[0]), arg.width)
    if isinstance(arg, list):
        return [_resolve_arg(item, values) for item in arg]
    if isinstance(arg, Tensor) and arg.is_inference() and torch.is_grad_enabled():
        return arg.clone()  # autograd cannot save a tensor that was created in inference mode
    return values[arg.index] if isinstance(arg, SymbolicValue) else arg
