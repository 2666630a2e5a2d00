"""Run a model on a few rows, to find its execution settings and check that it can be explained."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from math import prod

import torch
from torch import Tensor

from torch_bocsor._data.inputs import FlatInputs, ForwardArgs
from torch_bocsor._data.tensors import promote_to_float32, supports_float64, take_rows
from torch_bocsor._model.eval_mode import ModuleStateGuard
from torch_bocsor._model.forward import ExecutionConfig, ForwardWrapper, check_output_rows
from torch_bocsor._model.interface import EstimatorBase, ForwardFunc
from torch_bocsor._model.outputs import are_outputs_close, are_probabilities, check_no_nan
from torch_bocsor._model.precision import HALF_DTYPES, UpcastMode, needs_float64
from torch_bocsor._utils.messages import warn

_EXTENDED_SAMPLE_SIZE = 16
"""The number of rows that estimate the range of the outputs before float64 is selected."""


@dataclass(frozen=True)
class ProbeResult:
    """The properties of a model that runs, is deterministic and treats rows independently."""

    config: ExecutionConfig
    output_shape: tuple[int, ...]
    """The shape of one row's outputs."""
    output_dtype: torch.dtype
    max_bytes_per_row: int
    """An upper bound on the memory that a row needs: it includes any copy of the weights."""
    sample_indices: Tensor
    """The indices of two rows of the data."""
    sample_outputs: Tensor
    """Their outputs, of shape (2, n_outputs)."""
    may_be_probabilities: bool
    """False if the outputs are known not to be probabilities, whatever their range."""

    @property
    def n_outputs(self) -> int:
        return prod(self.output_shape)

    @property
    def is_single_probability(self) -> bool:
        return self.may_be_probabilities and self.n_outputs == 1

    @property
    def eps(self) -> float:
        """The machine epsilon of the outputs."""
        dtypes = (self.config.input_dtype, self.output_dtype)
        return max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)


def probe_model(
    forward_func: ForwardFunc,
    data: FlatInputs,
    forward_args: ForwardArgs,
    state_guard: ModuleStateGuard,
    needs_saturated_outputs: bool,
) -> ProbeResult:
    """Find the model's device, dtype and output type, in about ten calls on a few rows.

    Raises
    ------
    ValueError
        If the model returns NaN, is not deterministic or mixes the rows of a batch.
    """
    config, raw_outputs, n_bytes = _find_config(forward_func, data, forward_args, state_guard)
    check_output_rows(raw_outputs, 2)
    state_guard.disable_cudnn_tf32()
    if config.input_dtype in HALF_DTYPES:
        warn(
            f"`forward_func` runs only in {config.input_dtype}, whose rounding error can exceed "
            "the effect of a single feature. Pass `copy.deepcopy(model).float()`."
        )
    model = ForwardWrapper(forward_func, data.spec, forward_args, config)

    # Batches of equal size round alike, so any difference between them comes from the model.
    n = len(data)
    batches = torch.tensor([[0, n - 1], [0, 2 * n // 3], [n // 3, n - 1]], device=model.device)
    indices = batches[0]
    model, outputs = _make_deterministic(model, data.flat, indices)
    first, later = model.forward_rows(data.flat, batches[1]).clone()
    earlier, last = model.forward_rows(data.flat, batches[2])
    check_batch_outputs_match(outputs, torch.stack([first, last]))
    all_outputs = torch.stack([*outputs, earlier, later])  # (4, n_outputs)

    config = _select_precision(model, data.flat, indices, all_outputs, needs_saturated_outputs)
    output_dtype = raw_outputs.dtype
    if config is not model.config:
        model = model.replace_config(config)
        outputs = model.forward_rows(data.flat, indices).clone()
        output_dtype = torch.float64 if output_dtype.is_floating_point else output_dtype
    return ProbeResult(
        config,
        output_shape=tuple(raw_outputs.shape[1:]),
        output_dtype=output_dtype,
        max_bytes_per_row=n_bytes // 2,
        sample_indices=indices,
        sample_outputs=outputs,
        may_be_probabilities=_may_be_probabilities(model, data.flat, batches.ravel(), all_outputs),
    )


def check_batch_outputs_match(outputs: Tensor, expected: Tensor, *, loose: bool = False) -> None:
    """Raise if the outputs of the same rows, computed in different batches, differ."""
    if not are_outputs_close(outputs, expected, loose=loose):
        raise ValueError(
            "The output of `forward_func` for a row depends on the other rows of its batch: it "
            f"changes by up to {_compute_max_difference(outputs, expected):.2g}. Look for "
            "BatchNorm with `track_running_stats=False`, a mean or softmax over dimension 0, or a "
            "sequence layer without `batch_first=True`."
        )


def _compute_max_difference(first: Tensor, second: Tensor) -> float:
    return float(torch.where(first == second, 0, first - second).abs().max())  # inf − inf is NaN


def _find_config(
    forward_func: ForwardFunc, data: FlatInputs, forward_args: ForwardArgs, guard: ModuleStateGuard
) -> tuple[ExecutionConfig, Tensor, int]:
    """Find a device and dtype that the model accepts, preferring the data's dtype.

    Also return the unchecked outputs for two rows, and the bytes that this call allocated.
    """

    def run_two_rows(
        device: torch.device, dtype: torch.dtype
    ) -> tuple[ExecutionConfig, Tensor, int]:
        indices = torch.arange(2, device=device) % len(data)
        inputs = data.spec.unflatten(take_rows(data.flat, indices).to(device, dtype))
        with (mode := UpcastMode(None if dtype in HALF_DTYPES else torch.float32)):
            outputs = forward_func(*inputs, *forward_args.select_rows(indices, device))
        return ExecutionConfig(device, dtype, mode.has_upcast), outputs, mode.allocated_bytes

    data_dtype = promote_to_float32(data.flat.dtype)
    if guard.find_float_tensor() is None:
        with suppress(Exception):  # this call only lets the guard's hook discover the modules
            run_two_rows(data.flat.device, data_dtype)
    weight = guard.find_float_tensor()
    if weight is None:
        weight = data.flat
    devices = dict.fromkeys([weight.device, data.flat.device])
    dtypes = dict.fromkeys([data_dtype, torch.float32, torch.float64, weight.dtype])
    errors = {}
    for device, dtype in product(devices, dtypes):
        try:
            return run_two_rows(device, dtype)
        except Exception as error:
            errors[device, dtype] = error
    # The error at the model's own device and dtype is the one that shows the real cause.
    failure = errors[weight.device, weight.dtype]
    failure.add_note(
        f"`forward_func` raised this on a batch of rows of shape {data.spec}. Tensors in "
        "`additional_forward_args` are split by row exactly when they have one row per input; "
        "bind a shared tensor of that length with `functools.partial`."
    )
    raise failure


def _make_deterministic(
    model: ForwardWrapper, flat: Tensor, indices: Tensor
) -> tuple[ForwardWrapper, Tensor]:
    """Disable functional dropout if three calls disagree, and return the model and its outputs."""
    for has_dropout in (False, True):
        model = model.replace_config(replace(model.config, has_functional_dropout=has_dropout))
        outputs = model.forward_rows(flat, indices).clone()
        check_no_nan(outputs, indices)
        for _ in range(2):
            repeated = model.forward_rows(flat, indices)
            if not are_outputs_close(outputs, repeated):
                break
        else:
            return model, outputs
    raise ValueError(
        "`forward_func` is not deterministic: two calls on the same batch differ by up to "
        f"{_compute_max_difference(outputs, repeated):.2g}, in eval mode and with dropout "
        "disabled. Remove any sampling, noise or state from the forward pass."
    )


def _select_precision(
    model: ForwardWrapper,
    flat: Tensor,
    indices: Tensor,
    outputs: Tensor,
    needs_saturated_outputs: bool,
) -> ExecutionConfig:
    """Return `model.config` itself, or a float64 version. `outputs` starts with `indices`' rows."""
    config = model.config
    if config.input_dtype != torch.float32 or not supports_float64(config.device):
        return config
    float64_model = model.replace_config(
        replace(config, input_dtype=torch.float64, needs_upcast=False)
    )
    try:
        # Select the rows outside the mode, which would upcast all of `flat`.
        sample = float64_model.to_device(take_rows(flat, indices))
        with (mode := UpcastMode(torch.float64)):
            float64_outputs = float64_model(sample, indices)
    except Exception:  # some operations and devices support only float32
        return config

    def compute_more_outputs() -> Tensor:
        spaced = torch.linspace(0, len(flat) - 1, _EXTENDED_SAMPLE_SIZE, device="cpu").long()
        return model.forward_rows(flat, spaced.to(model.device))

    if needs_float64(outputs, float64_outputs, compute_more_outputs, needs_saturated_outputs):
        return replace(float64_model.config, needs_upcast=mode.has_upcast)
    return config


def _may_be_probabilities(
    model: ForwardWrapper, flat: Tensor, indices: Tensor, outputs: Tensor
) -> bool:
    """Return False if the model's outputs are certainly not probabilities."""
    forward_func = model.forward_func
    if isinstance(forward_func, EstimatorBase) and forward_func.probabilities is not None:
        return forward_func.probabilities
    if not are_probabilities(outputs):
        return False
    if outputs.shape[1] > 1:  # logits do not sum to 1 by chance
        return True
    # A single logit can stay within [0, 1] on the data, but leaves that range far from the data.
    sample = model.to_device(take_rows(flat, indices))
    directions = sample - sample.mean(dim=0)
    outliers = torch.cat([sample + scale * directions for scale in (-1e5, -1e2, 1e2, 1e5)])
    try:
        outlier_outputs = model(outliers, indices.repeat(4))
    except Exception:  # the model rejects such inputs, so they are uninformative
        return True
    return not bool(((outlier_outputs < 0) | (outlier_outputs > 1)).any())
