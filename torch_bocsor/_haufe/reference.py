"""Run the model over the reference once, and collect the statistics that the patterns need."""

from dataclasses import dataclass, replace
from itertools import chain
from math import prod
from typing import Literal, Self, TypeAlias

import torch
from torch import Tensor

from torch_bocsor._data.batch_reader import BatchReader
from torch_bocsor._data.inputs import ForwardArgs, InputSpec
from torch_bocsor._data.tensors import promote_to_float32, to_device
from torch_bocsor._haufe.moments import MomentAccumulator, Moments
from torch_bocsor._model.interface import ForwardFunc, align_to_estimator, get_required_arguments
from torch_bocsor._model.outputs import are_probabilities, check_no_nan
from torch_bocsor._model.runner import ModelRunner, ReferenceCache, prepare_model
from torch_bocsor._utils.memory import check_memory
from torch_bocsor._utils.messages import create_progress_bar

OutputKind: TypeAlias = Literal["classes", "independent"]

_BYTES_PER_PATTERN_ENTRY = 64


@dataclass(frozen=True)
class ReferenceStatistics:
    """The result of one pass over the reference, or over one rank's shard of it."""

    moments: Moments
    """The score columns are the outputs, then their log-odds if every row has finite ones."""
    input_spec: InputSpec
    output_shape: tuple[int, ...]
    may_be_probabilities: bool
    eps: float
    """The machine epsilon of the outputs."""
    dtype: torch.dtype
    device: torch.device
    """Like `dtype`, that of the maps to return."""

    @classmethod
    def merge(cls, shards: list[Self | None]) -> Self:
        """Combine the statistics of all ranks. None stands for a rank without rows."""
        parts = [shard for shard in shards if shard]
        n_rows = sum(len(part.moments.scores) for part in parts)
        if n_rows < 2:
            raise ValueError(
                f"`reference` needs at least two rows to estimate covariances, but has {n_rows}."
            )
        shapes = {f"{part.input_spec} -> {part.output_shape}" for part in parts}
        if len(shapes) > 1:
            raise ValueError(
                "The ranks of `process_group` differ in the shapes of their rows or outputs: "
                f"{', '.join(sorted(shapes))}. Pass the same model and features on every rank."
            )
        if len(parts) == 1:
            return parts[0]
        return replace(parts[0], moments=Moments.merge([part.moments for part in parts]))

    @property
    def n_outputs(self) -> int:
        return prod(self.output_shape)

    @property
    def outputs(self) -> Tensor:
        """The model's outputs for all rows: (n_rows, n_outputs)."""
        return self.moments.scores[:, : self.n_outputs]

    @property
    def has_log_odds(self) -> bool:
        return self.moments.scores.shape[1] > self.n_outputs

    @property
    def has_probabilities(self) -> bool:
        return self.may_be_probabilities and are_probabilities(self.outputs)

    def to_cpu(self) -> Self:
        """Return a copy whose moments are on the CPU, for sending to other ranks."""
        return replace(self, moments=self.moments.to_cpu())


def get_input_names(forward_func: ForwardFunc, forward_args: ForwardArgs) -> list[str]:
    """Return the parameters of the model that each batch of the reference must supply."""
    names = get_required_arguments(forward_func)
    return names[: max(0, len(names) - len(forward_args.values))]


def accumulate_statistics(
    forward_func: ForwardFunc,
    reference: BatchReader,
    forward_args: ForwardArgs,
    kind: OutputKind,
    show_progress: bool,
    cache: ReferenceCache | None,
) -> ReferenceStatistics | None:
    """Read `reference` batch by batch and return its statistics, or None if it has no rows."""
    batches = (
        align_to_estimator(batch, forward_func, "reference")
        for batch in reference.read_batches(get_input_names(forward_func, forward_args))
    )
    first_batch = next(batches, None)
    if first_batch is None:
        return None
    with (
        prepare_model(forward_func, first_batch, forward_args, cache) as model,
        create_progress_bar("Haufe", reference.n_rows, show_progress) as progress,
    ):
        _check_output_size(model, first_batch.n_features, kind)
        accumulator = MomentAccumulator(model.dtype)
        has_log_odds = kind == "classes" and model.probe.may_be_probabilities
        first_row = 0
        for batch in chain([first_batch], batches):
            if cache is None:
                outputs = _compute_outputs(model, batch.flat, first_row, kind)
            else:
                outputs = cache.outputs[first_row : first_row + len(batch)]
            indices = model.arange(first_row, first_row + len(batch))
            check_no_nan(outputs, indices, require_finite=True)
            # Any later batch may show that the outputs are not probabilities, or are saturated.
            # So accumulate the outputs as well as their log-odds.
            if has_log_odds := has_log_odds and are_probabilities(outputs):
                log_odds = outputs.logit() if outputs.shape[1] == 1 else outputs.log()
                if has_log_odds := bool(log_odds.isfinite().all()):
                    outputs = torch.cat([outputs, log_odds], dim=1)
            shifted = accumulator.shift_batch(to_device(batch.flat, model.device))
            accumulator.add_batch(shifted, outputs)
            accumulator.add_squares(shifted)
            first_row += len(batch)
            progress.update(len(batch))
    return ReferenceStatistics(
        moments=accumulator.compute_moments(),
        input_spec=first_batch.spec,
        output_shape=model.probe.output_shape,
        may_be_probabilities=model.probe.may_be_probabilities,
        eps=model.probe.eps,
        dtype=promote_to_float32(first_batch.flat.dtype),
        device=first_batch.flat.device,
    )


def _check_output_size(model: ModelRunner, n_features: int, kind: OutputKind) -> None:
    if kind == "classes":
        model.check_output_shape()
    check_memory(
        _BYTES_PER_PATTERN_ENTRY * (1 + model.probe.n_outputs) * n_features,
        model.device,
        f"Patterns for outputs of shape {model.probe.output_shape}",
        "Wrap `forward_func` so that it returns fewer outputs.",
    )


def _compute_outputs(model: ModelRunner, flat: Tensor, first_row: int, kind: OutputKind) -> Tensor:
    """Run the model on the batch that starts at row `first_row`, and validate its outputs."""
    outputs = model.forward_in_batches(flat, first_row)
    if first_row == 0 and outputs.isfinite().all():  # the probe's sample is in the first batch
        model.check_batch_invariance(outputs)
    if kind == "classes":
        model.check_class_scores(outputs)
    return outputs
