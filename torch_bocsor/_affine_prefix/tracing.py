"""Trace a model's affine prefix by running the model on proxy tensors, which have no values.

Every operation on a proxy must pass `rules.is_affine`, and each first layer returns a real tensor.
A forward pass that completes thus proves that the model depends on its input only through the
outputs of those layers. Every later pass is checked against the recorded graph in the same way.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any, Self

import torch
from torch import Tensor

from torch_bocsor._affine_prefix.graph import (
    GRAPH_MISMATCH_MESSAGE,
    Node,
    NotAffineError,
    TracedGraph,
    check_node_matches,
    flatten_args,
)
from torch_bocsor._affine_prefix.rules import (
    Args,
    Kwargs,
    Op,
    SymbolicValue,
    ZeroColumns,
    einsum,
    gather_rows,
    get_matmul_operands,
    has_rule,
    reshape_rows,
)
from torch_bocsor._model.cost_model import ShapeOnlyTensor
from torch_bocsor._model.forward import ForwardWrapper
from torch_bocsor._utils.memory import is_out_of_memory
from torch_bocsor._utils.torch_internals import (
    CAST,
    UNSAFE_VIEW,
    aten,
    count_op_outputs,
    disable_torch_function,
    make_storageless_tensor,
)

_STORAGE_METHODS = {
    "__array__",
    "__deepcopy__",
    "__dlpack__",
    "__reduce_ex__",
    "__set__",
    "data_ptr",
    "numpy",
    "storage",
    "tolist",
    "untyped_storage",
}
_VIEW_OPS = (aten.view.default, UNSAFE_VIEW, aten.reshape.default)
_ALIAS_OPS = (aten.alias.default, aten.detach.default)
_GPU_BATCH_NORM_OPS = (aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)
_FACTORY_OPS = (
    aten.new_empty.default,
    aten.new_full.default,
    aten.new_ones.default,
    aten.new_zeros.default,
)
_OUT_OF_PLACE_OPS = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.sub_.Tensor: aten.sub.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.div_.Tensor: aten.div.Tensor,
}
_ROWWISE_OPS = {*_OUT_OF_PLACE_OPS.values(), aten.masked_fill.Scalar, aten.where.self, gather_rows}
_NO_LAYER_MESSAGE = "the model's input reaches no linear layer"


def trace_affine_prefix(model: ForwardWrapper, sample: Tensor, row_indices: Tensor) -> TracedGraph:
    """Record the model's affine prefix on `sample`, of shape (at least 2, n_features).

    Raises
    ------
    NotAffineError
        If the model uses its input in any way that is not provably affine.
    """
    inputs = model.input_spec.unflatten(sample)
    graph = TracedGraph(tuple(SymbolicValue(i, tuple(x.shape[1:])) for i, x in enumerate(inputs)))
    _RecordingTracer(graph, model, list(inputs)).run_model(row_indices)
    if not graph.layers:
        raise NotAffineError(_NO_LAYER_MESSAGE)
    return graph


def replay_graph(
    graph: TracedGraph,
    model: ForwardWrapper,
    activations: Sequence[Tensor],
    row_indices: Tensor,
    mismatch_flags: list[Tensor],
) -> Tensor:
    """Return the model's outputs when its first layers return `activations`, one per layer.

    The outputs are valid only if every tensor that this appends to `mismatch_flags` is false.
    """
    return _ReplayTracer(graph, model, activations, mismatch_flags).run_model(row_indices)


class ProxyTensor(ShapeOnlyTensor):
    """A tensor with a shape and no storage, which passes every operation on it to its tracer."""

    tracer: "_Tracer"
    value: SymbolicValue
    concatenated: list[tuple[int, Tensor]]
    """The offsets and values of real columns that were concatenated to the input."""
    is_aliased: bool
    """Whether a real tensor would share its storage, so that an in-place write changes another."""
    is_transposed: bool
    """Whether this is the transpose of `value`, as in `weight @ x.T`."""

    def __new__(
        cls, tracer: "_Tracer", value: SymbolicValue, dtype: torch.dtype, transposed: bool = False
    ) -> Self:
        shape = (tracer.n_rows, *value.shape)
        shape = shape[::-1] if transposed else shape
        # A view and its base must both be inference tensors, or neither.
        with torch.inference_mode(False):
            self = make_storageless_tensor(cls, shape, dtype, tracer.model.device)
        self.tracer = tracer
        self.value = value
        self.concatenated = []
        self.is_transposed = transposed
        self.is_aliased = False
        return self

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"<proxy tensor for a batch of rows of shape {self.value.shape}>"

    @classmethod
    def __torch_function__(
        cls, func: Op, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if (name := getattr(func, "__name__", "")) in _STORAGE_METHODS:
            reason = f"the model accesses the storage of its input (`{name}`)"
            raise _find_proxies(args)[0].tracer.abort_trace(reason)
        # With autograd disabled here, a first layer's output keeps the history that it was given.
        with disable_torch_function(), torch.no_grad():
            # Intercept einsum here: the dispatcher would see only its decomposition.
            if func is torch.einsum and len(args) == 3 and isinstance(args[0], str):
                tracer = _find_proxies(args)[0].tracer
                return tracer.dispatch_op(einsum, _reorder_einsum_args(*args), {})
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Op, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        return _find_proxies([*args, *kwargs.values()])[0].tracer.dispatch_op(op, args, kwargs)


class _Tracer(ABC):
    """One forward pass on proxy tensors."""

    def __init__(self, graph: TracedGraph, model: ForwardWrapper, n_rows: int) -> None:
        self.graph = graph
        self.model = model
        self.n_rows = n_rows
        self._error: NotAffineError | None = None

    def run_model(self, row_indices: Tensor) -> Tensor:
        """Run the model on proxies of its inputs, and return its outputs."""
        inputs = tuple(ProxyTensor(self, value, self.model.dtype) for value in self.graph.inputs)
        try:
            outputs = self.model.forward_inputs(inputs, row_indices)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # If the error is the model's own, the dense backend will raise it again.
            raise self.abort_trace(f"the model needs a real tensor: {error!r}") from error
        if self._error or isinstance(outputs, ProxyTensor):  # the model may have caught the error
            raise self.abort_trace(_NO_LAYER_MESSAGE)
        return outputs

    def abort_trace(self, reason: str) -> NotAffineError:
        """Mark the trace as failed, and return the error to raise. The first reason is kept."""
        self._error = self._error or NotAffineError(reason)
        return self._error

    def dispatch_op(self, op: Op, args: Args, kwargs: Kwargs) -> object:
        """Handle one operation on a proxy, and abort the trace if that fails."""
        try:
            return self._handle_op(op, args, kwargs)
        except NotAffineError as error:
            raise self.abort_trace(str(error)) from None
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = f"the model applies `{op}` to its input with unsupported arguments"
            raise self.abort_trace(reason) from error

    def _handle_op(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        """Handle the operations that need no node, or rewrite them as operations with a rule."""
        x = args[0]
        if op in _FACTORY_OPS:
            return op(torch.empty(0, dtype=x.dtype, device=x.device), *args[1:], **kwargs)
        if op in _OUT_OF_PLACE_OPS and isinstance(x, ProxyTensor) and not x.is_aliased:
            result = self._trace_op(_OUT_OF_PLACE_OPS[op], args, kwargs)
            if (result.shape, result.dtype) == (x.shape, x.dtype):
                x.value = result.value
                return x
        # Aliases stay out of the graph, since older PyTorch adds some of its own in some calls.
        is_alias = op in _ALIAS_OPS
        if (is_alias or _is_transpose(op, args)) and not x.concatenated and x.tracer is self:
            view = ProxyTensor(self, x.value, x.dtype, transposed=x.is_transposed == is_alias)
            x.is_aliased = view.is_aliased = True
            return view
        if op is aten.mm.default and isinstance(args[1], ProxyTensor) and args[1].is_transposed:
            return self._handle_op(op, (args[1].t(), x.t()), {}).t().contiguous()  # (X Wᵀ)ᵀ
        # In inference mode and on MPS, composite operations such as `linear` arrive undecomposed.
        if not (has_rule(op) or op in _VIEW_OPS or op in _GPU_BATCH_NORM_OPS):
            result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return self._trace_op(op, args, kwargs)

    def _trace_op(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        """Pass an operation through the graph. Return proxies, or a first layer's real output."""
        operands = _find_proxies(args)
        if any(proxy.is_transposed or proxy.tracer is not self for proxy in operands):
            raise NotAffineError("the model mixes the rows of its input")
        node = self._visit_op(*_canonicalize_op(op, args, kwargs))
        if concatenated := [entry for proxy in operands for entry in proxy.concatenated]:
            return self._add_concatenated_terms(node, concatenated)
        if node.is_layer:
            return self._get_layer_output(node)
        results = [ProxyTensor(self, value, node.dtype) for value in node.results]
        real_columns = _find_real_columns(op, args)
        results[0].concatenated = [(offset, columns.clone()) for offset, columns in real_columns]
        # Proxies claim to be contiguous, so `contiguous()` would alias where it should copy.
        results[0].is_aliased = not node.is_contiguous
        if op.is_view or op in _VIEW_OPS:
            for proxy in (*operands, *results):
                proxy.is_aliased = True
        if node.returns_list:
            return results
        # Batch norm also returns statistics, which are empty in eval mode.
        n_statistics = count_op_outputs(op) - 1
        statistics = [torch.empty(0, device=self.model.device) for _ in range(n_statistics)]
        return (results[0], *statistics) if statistics else results[0]

    def _add_concatenated_terms(self, node: Node, concatenated: list[tuple[int, Tensor]]) -> Tensor:
        """Return a layer's output plus the terms of the real columns, which the graph zeroes."""
        if (operands := get_matmul_operands(node.op, node.args, node.kwargs)) is None:
            raise NotAffineError(
                "the model concatenates columns to its input, and no linear layer follows directly"
            )
        output = self._get_layer_output(node)
        for offset, columns in concatenated:
            weight = operands[1][offset : offset + columns.shape[1]]
            output.view(self.n_rows, -1).addmm_(columns.to(weight.dtype), weight)
        return output

    @abstractmethod
    def _visit_op(self, op: Op, args: Args, kwargs: Kwargs) -> Node:
        """Return the graph's node for a canonicalized operation."""

    @abstractmethod
    def _get_layer_output(self, node: Node) -> Tensor:
        """Return the real tensor that the model receives from a first layer."""


class _RecordingTracer(_Tracer):
    """A pass that builds the graph, and evaluates each node on the sample rows."""

    def __init__(self, graph: TracedGraph, model: ForwardWrapper, values: list[Tensor]) -> None:
        super().__init__(graph, model, len(values[0]))
        self._values = values

    def _visit_op(self, op: Op, args: Args, kwargs: Kwargs) -> Node:
        return self.graph.add_node(op, args, kwargs, self._values)

    def _get_layer_output(self, node: Node) -> Tensor:
        return self._values[node.results[0].index]


class _ReplayTracer(_Tracer):
    """A pass that checks each operation against the graph, and injects given activations."""

    def __init__(
        self,
        graph: TracedGraph,
        model: ForwardWrapper,
        activations: Sequence[Tensor],
        mismatch_flags: list[Tensor],
    ) -> None:
        super().__init__(graph, model, len(activations[0]))
        self._nodes = iter(graph.nodes)
        self._mismatch_flags = mismatch_flags
        layer_outputs = [
            flat.reshape(len(flat), *layer.results[0].shape).to(layer.dtype).contiguous()
            for flat, layer in zip(activations, graph.layers, strict=True)
        ]
        self._layer_outputs = iter(layer_outputs)

    def _visit_op(self, op: Op, args: Args, kwargs: Kwargs) -> Node:
        if (node := next(self._nodes, None)) is None:
            raise NotAffineError(GRAPH_MISMATCH_MESSAGE)
        self._mismatch_flags += check_node_matches(node, op, args, kwargs)
        return node

    def _get_layer_output(self, node: Node) -> Tensor:
        return next(self._layer_outputs)


def _find_proxies(args: object) -> list[ProxyTensor]:
    return [arg for arg in flatten_args(args) if isinstance(arg, ProxyTensor)]


def _reorder_einsum_args(
    equation: str, first: Tensor, second: Tensor
) -> tuple[Tensor, str, Tensor]:
    """Return the arguments of `rules.einsum`, which takes the proxy first."""
    if isinstance(first, ProxyTensor):
        return first, equation, second
    inputs, arrow, output = equation.partition("->")
    return second, ",".join(inputs.split(",")[::-1]) + arrow + output, first


def _canonicalize_op(op: Op, args: Args, kwargs: Kwargs) -> tuple[Op, Args, Kwargs]:
    """Rewrite a call in terms of symbolic values, so that it is the same for any batch size."""
    x = args[0]
    if op in _VIEW_OPS:
        op, args = reshape_rows, (x, _infer_row_shape(x, args[1]))
    elif op is aten.squeeze.default:
        op, args = reshape_rows, (x, tuple(size for size in x.value.shape if size != 1))
    elif op in _GPU_BATCH_NORM_OPS:  # a GPU selects these or the native kernel by batch size
        op = aten.native_batch_norm.default
    elif op is aten.gather.default:
        op, kwargs = gather_rows, {}
    elif op is CAST and kwargs.get("device") == x.device:
        kwargs = {**kwargs, "device": None}
    elif _find_real_columns(op, args):
        parts = [p if isinstance(p, ProxyTensor) else ZeroColumns(p.shape[1]) for p in x]
        args = (parts, *args[1:])
    return op, tuple(_canonicalize_arg(arg, op) for arg in args), kwargs


def _canonicalize_arg(arg: object, op: Op) -> object:
    if isinstance(arg, list):
        return [_canonicalize_arg(item, op) for item in arg]
    if isinstance(arg, ProxyTensor):
        return arg.value
    if op in _ROWWISE_OPS and isinstance(arg, Tensor) and arg.ndim > 1 and arg.stride(0) == 0:
        return arg[:1]  # a constant that was expanded to the batch size
    return arg


def _find_real_columns(op: Op, args: Args) -> list[tuple[int, Tensor]]:
    """Return the offsets and values of the non-proxy operands of a `cat` of matrices."""
    if op is not aten.cat.default or any(part.ndim != 2 for part in args[0]):
        return []
    offsets = accumulate((part.shape[1] for part in args[0]), initial=0)
    parts = zip(offsets, args[0], strict=False)
    return [(offset, part) for offset, part in parts if not isinstance(part, ProxyTensor)]


def _is_transpose(op: Op, args: Args) -> bool:
    """Return whether the call exchanges the rows and columns of a matrix."""
    if op not in (aten.t.default, aten.permute.default, aten.transpose.int) or args[0].ndim != 2:
        return False
    if op is aten.permute.default:
        return args[1][0] % 2 == 1
    return op is aten.t.default or args[1] % 2 != args[2] % 2


def _infer_row_shape(x: ProxyTensor, size: list[int]) -> tuple[int, ...]:
    """Return the shape of one row of `x.view(size)`, which must keep the batch dimension."""
    inferred_length = x.numel() // max(1, abs(prod(size)))
    shape = [inferred_length if length == -1 else length for length in size]
    if shape[:1] != [x.tracer.n_rows]:
        raise NotAffineError("the model reshapes parts of a row into the batch dimension")
    return tuple(shape[1:])
