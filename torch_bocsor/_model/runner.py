"""A probed model in eval mode, run in batches that fit in memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._data.inputs import FlatInputs, ForwardArgs, InputSpec
from torch_bocsor._model.eval_mode import ModuleStateGuard, evaluation_mode
from torch_bocsor._model.forward import ForwardWrapper
from torch_bocsor._model.interface import ForwardFunc
from torch_bocsor._model.outputs import (
    OutputTransform,
    are_probabilities,
    check_no_nan,
    infer_class_threshold,
)
from torch_bocsor._model.probe import ProbeResult, check_batch_outputs_match, probe_model
from torch_bocsor._model.targets import compute_split_threshold
from torch_bocsor._utils.memory import (
    AllocationCounterMode,
    get_batch_memory_budget,
    retry_on_out_of_memory,
)

_MAX_USEFUL_BATCH_SIZE = 8192
"""Beyond this batch size, the overhead of a call is negligible."""


@dataclass(frozen=True)
class ReferenceCache:
    """What is already known about a model and its reference, so that no explainer recomputes it."""

    probe: ProbeResult
    outputs: Tensor
    """The validated outputs for all rows, with shape (n_rows, n_outputs)."""
    squared_distances: np.ndarray | None = None
    """Shape (n_rows, n_rows). Only entries between rows of different classes need to be set."""


class ModelRunner(ForwardWrapper):
    """A `ForwardWrapper` that selects batch sizes and validates outputs. See `prepare_model`."""

    def __init__(
        self,
        forward_func: ForwardFunc,
        input_spec: InputSpec,
        forward_args: ForwardArgs,
        probe: ProbeResult,
        state_guard: ModuleStateGuard,
    ) -> None:
        super().__init__(forward_func, input_spec, forward_args, probe.config)
        self.probe = probe
        self.state_guard = state_guard
        self.batch_size = 0
        """The batch size of `forward_in_batches`, or 0 until its first call."""

    @retry_on_out_of_memory
    def forward_in_batches(self, flat: Tensor, first_row: int = 0) -> Tensor:
        """Return the (n_rows, n_outputs) outputs for all rows of `flat`, which is not modified.

        `first_row` is the index of `flat[0]` in the per-row tensors of `forward_args`.
        """
        self.batch_size = self.batch_size or self.estimate_input_batch_size(flat)
        outputs = []
        for start in range(0, len(flat), self.batch_size):
            batch = flat[start : start + self.batch_size].to(self.device, self.dtype, copy=True)
            indices = self.arange(len(batch)) + first_row + start
            outputs.append(self(batch, indices).clone())  # the model may reuse its output buffer
        return torch.cat(outputs)

    def estimate_input_batch_size(self, flat: Tensor) -> int:
        """Estimate how many rows of `flat` one forward pass can take."""
        return self.estimate_batch_size(lambda rows: self.forward_rows(flat, rows), flat.shape[1])

    def estimate_batch_size(self, run_rows: Callable[[Tensor], object], width: int) -> int:
        """Estimate how many rows of `width` values `run_rows(row_indices)` can take at once."""
        budget = get_batch_memory_budget(self.device)
        lower_bound = budget // (self.probe.max_bytes_per_row + width * self.dtype.itemsize)
        if lower_bound >= _MAX_USEFUL_BATCH_SIZE:
            return lower_bound
        # That bound includes copies of the weights, so measure the marginal cost of one row.
        allocated_bytes = []
        for n_rows in (2, 3):
            with (counter := AllocationCounterMode()):
                run_rows(self.probe.sample_indices[:1].repeat(n_rows))
            allocated_bytes.append(counter.allocated_bytes)
        bytes_per_row = max(allocated_bytes[1] - allocated_bytes[0], 64)
        return max(2, budget // bytes_per_row)

    def compute_predictions(
        self, flat: Tensor, regression: bool, labels: np.ndarray | None = None
    ) -> tuple[Tensor, OutputTransform]:
        """Return the validated outputs for all rows of the data, and their transform to scores."""
        self.check_output_shape()
        outputs = self.forward_in_batches(flat)
        check_no_nan(outputs, self.arange(len(flat)))
        return outputs, self.infer_output_transform(outputs, regression, labels)

    def infer_output_transform(
        self, outputs: Tensor, regression: bool, labels: np.ndarray | None
    ) -> OutputTransform:
        """Validate the outputs for all rows of the data, and return their transform to scores.

        `labels` holds each row's class index, if the user gave labels.
        """
        self.check_batch_invariance(outputs)
        if not regression:
            self.check_class_scores(outputs)
            is_probability = self.probe.may_be_probabilities and are_probabilities(outputs)
            if is_probability or outputs.shape[1] > 1 or labels is None:
                return OutputTransform(is_probability)
            return OutputTransform(False, class_threshold=infer_class_threshold(outputs, labels))
        if outputs.shape[1] > 1:
            raise ValueError(
                f"`forward_func` predicts {outputs.shape[1]} regression targets, but a decision "
                "boundary needs one. Explain each in turn, as in `lambda x: model(x)[:, 0]`, or "
                "use `Haufe`."
            )
        median = compute_split_threshold(outputs.cpu().numpy().ravel())
        return OutputTransform(is_probability=False, median=median)

    def check_output_shape(self) -> None:
        """Raise if the outputs of one row have more than one non-singleton axis."""
        shape = self.probe.output_shape
        if sum(size > 1 for size in shape) > 1:
            raise ValueError(
                f"`forward_func` returns shape {shape} per row, but a classifier has "
                "one column per class. Wrap it so that it returns the columns of one decision."
            )

    def check_class_scores(self, outputs: Tensor) -> None:
        """Raise if `outputs` is one column of predicted class indices."""
        dtype = self.probe.output_dtype
        if not dtype.is_floating_point and outputs.shape[1] == 1 and outputs.max() > 1:
            raise ValueError(
                f"`forward_func` returns class indices ({dtype}, up to {outputs.max():.0f}), which "
                "would be misread as one logit. Return one column of scores per class instead."
            )

    def check_batch_invariance(self, outputs: Tensor) -> None:
        """Compare the outputs for all rows with those that the probe got in a batch of two."""
        expected = outputs.index_copy(0, self.probe.sample_indices, self.probe.sample_outputs)
        check_batch_outputs_match(outputs, expected, loose=True)


@contextmanager
def prepare_model(
    forward_func: ForwardFunc,
    data: FlatInputs,
    forward_args: ForwardArgs,
    cache: ReferenceCache | None = None,
    needs_saturated_outputs: bool = True,
) -> Iterator[ModelRunner]:
    """Put the model in eval mode, probe it on `data`, and restore its state on exit.

    A `cache` for the same model and data replaces the probing. Pass `needs_saturated_outputs=False`
    if only outputs near the decision boundary are used. A model that returns a single probability
    can then stay in float32.
    """
    if cache and cache.probe.is_single_probability and not needs_saturated_outputs:
        cache = None
    with evaluation_mode(forward_func, forward_args.shared_tensors) as guard:
        if cache is None:
            probe = probe_model(forward_func, data, forward_args, guard, needs_saturated_outputs)
            yield ModelRunner(forward_func, data.spec, forward_args, probe, guard)
        else:
            model = ModelRunner(forward_func, data.spec, forward_args, cache.probe, guard)
            # As in the probe, a first call lets the guard discover the model's modules.
            model.forward_rows(data.flat, cache.probe.sample_indices % len(data))
            guard.disable_cudnn_tf32()
            yield model
