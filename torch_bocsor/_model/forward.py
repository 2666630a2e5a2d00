"""One forward pass of the user's model, from flat rows to a (n_rows, n_outputs) matrix."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from torch_bocsor._data.inputs import ForwardArgs, InputSpec
from torch_bocsor._data.tensors import promote_to_float32, take_rows, to_plain_tensor
from torch_bocsor._model.interface import ForwardFunc
from torch_bocsor._model.precision import UpcastMode, UpcastWeightCache

_FUNCTIONAL_DROPOUTS = {
    F.dropout,
    F.dropout1d,
    F.dropout2d,
    F.dropout3d,
    F.alpha_dropout,
    F.feature_alpha_dropout,
    F.rrelu,
}
_BUILTIN_DROPOUTS: set[object] = {torch.dropout, torch.alpha_dropout, torch.feature_dropout}


@dataclass(frozen=True)
class ExecutionConfig:
    """The device and precision at which the model runs."""

    device: torch.device
    input_dtype: torch.dtype
    needs_upcast: bool = False
    """Whether the model holds tensors of a narrower dtype than its inputs."""
    has_functional_dropout: bool = False
    """Whether the model has dropout that eval mode does not disable."""


class ForwardWrapper:
    """`forward_func` with its input shapes, additional arguments and execution settings.

    The methods take `row_indices`, of shape (n_rows,), which select each row's entries of the
    per-row tensors in `forward_args`.
    """

    def __init__(
        self,
        forward_func: ForwardFunc,
        input_spec: InputSpec,
        forward_args: ForwardArgs,
        config: ExecutionConfig,
    ) -> None:
        self.forward_func = forward_func
        self.input_spec = input_spec
        self.forward_args = forward_args
        self.config = config
        self.device = config.device
        self.input_dtype = config.input_dtype
        self.dtype = promote_to_float32(config.input_dtype)
        """The dtype of all arithmetic outside the model."""
        self._upcast_cache: UpcastWeightCache = {}

    def replace_config(self, config: ExecutionConfig) -> "ForwardWrapper":
        """Return a wrapper of the same model with other execution settings."""
        return ForwardWrapper(self.forward_func, self.input_spec, self.forward_args, config)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Convert `tensor` to the model's device and to `self.dtype`."""
        return tensor.to(self.device, self.dtype)

    def arange(self, *bounds: int) -> Tensor:
        """Return `torch.arange(*bounds)` on the model's device."""
        return torch.arange(*bounds, device=self.device)

    def enable_upcast(self) -> AbstractContextManager[object]:
        """Return the context in which the model, and any backward pass through it, must run."""
        if self.config.needs_upcast:
            return UpcastMode(self.dtype, self._upcast_cache)
        return nullcontext()

    def disable_dropout(self) -> AbstractContextManager[object]:
        """Return a context that disables functional dropout, if the model has any."""
        return _NoDropoutMode() if self.config.has_functional_dropout else nullcontext()

    def __call__(self, flat: Tensor, row_indices: Tensor) -> Tensor:
        """Run the model on `flat`, of shape (n_rows, n_features), which it may overwrite."""
        inputs = self.input_spec.unflatten(flat.to(self.input_dtype))
        return self.forward_inputs(inputs, row_indices)

    def forward_rows(self, flat: Tensor, row_indices: Tensor) -> Tensor:
        """Run the model on a copy of `flat[row_indices]`."""
        return self(self.to_device(take_rows(flat, row_indices)), row_indices)

    def forward_inputs(self, inputs: tuple[Tensor, ...], row_indices: Tensor) -> Tensor:
        """Run the model on inputs that already have the shapes that it takes."""
        args = self.forward_args.select_rows(row_indices, self.device)
        with self.enable_upcast(), self.disable_dropout():
            outputs = self.forward_func(*inputs, *args)
        check_output_rows(outputs, len(row_indices))
        return self.to_device(to_plain_tensor(outputs).reshape(len(row_indices), -1))


class _NoDropoutMode(TorchFunctionMode):
    """A function mode that disables dropout which ignores eval mode, as `F.dropout(x)` does."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in _FUNCTIONAL_DROPOUTS:
            arguments = inspect.signature(func).bind(*args, **kwargs).arguments
            return func(**{**arguments, "training": False})
        if func in _BUILTIN_DROPOUTS:  # their signature is (input, p, train)
            return func(*args[:2], **{**kwargs, "train": False})
        if func is F.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)


def check_output_rows(outputs: object, n_rows: int) -> None:
    """Raise unless `outputs` is a tensor with one row per input row."""
    if not isinstance(outputs, Tensor):
        example = 'model(*x)["logits"]' if isinstance(outputs, dict) else "model(*x)[0]"
        if hasattr(outputs, "shape"):
            example = "torch.as_tensor(model(*x))"
        raise TypeError(
            f"`forward_func` returned a {type(outputs).__name__}, not a tensor. Wrap it so that "
            f"it returns the class scores as one tensor, as in `lambda *x: {example}`."
        )
    if n_rows > 1 and outputs.shape[:1] != (n_rows,):  # a batch of one may be squeezed
        raise ValueError(
            f"`forward_func` returned shape {tuple(outputs.shape)} for a batch of {n_rows} "
            "rows. It must return one row of outputs per input row."
        )
