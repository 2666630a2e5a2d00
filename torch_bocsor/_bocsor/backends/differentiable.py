"""What the backends that run a PyTorch model provide to the gradient backend and its selection."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from torch_bocsor._bocsor.backends.base import ExactBackend
from torch_bocsor._bocsor.points import Points
from torch_bocsor._bocsor.reference import BackendInputs
from torch_bocsor._data.groups import FeatureGroups
from torch_bocsor._model.cost_model import estimate_seconds_per_row
from torch_bocsor._utils.memory import (
    AllocationCounterMode,
    get_batch_memory_budget,
    is_out_of_memory,
    retry_on_out_of_memory,
)

_GRADIENT_MEMORY_FACTOR = 2
"""The memory that a forward and backward pass may allocate, in batch memory budgets."""
_MIN_GRADIENT_BATCH_SIZE = 2
FORWARD_PASSES_PER_GRADIENT = 3


class GradientUnavailableError(ValueError):
    """The model's gradient cannot approximate its swaps."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f'`method="gradient"` cannot explain this model: {reason}. Use `method="exact"`.'
        )
        self.reason = reason

    def __reduce__(self) -> tuple[type["GradientUnavailableError"], tuple[str]]:
        return type(self), (self.reason,)


class NominalCosts(NamedTuple):
    """The seconds that one more evaluation takes, estimated from tensor sizes alone."""

    swap: float
    """One swap, when all swaps of a sample are evaluated together."""
    point: float
    """One grid point, or one swap on its own."""
    gradient: float


class TorchBackend(ExactBackend):
    def __init__(self, inputs: BackendInputs) -> None:
        start_time = perf_counter()
        super().__init__(inputs)
        self.setup_seconds_per_sample = (perf_counter() - start_time) / len(inputs.ends)

    @abstractmethod
    def evaluate_selected_swaps(
        self, points: Points, groups: FeatureGroups, point_indices: Tensor, group_indices: Tensor
    ) -> Tensor:
        """Return the (swaps, classes) scores, for pairs of a point and a group."""

    @retry_on_out_of_memory
    def compute_gradients(self, points: Points) -> tuple[Tensor, Tensor]:
        """Return the (points, classes) scores, and the (points, features) margin gradients."""
        return self._differentiate_in_batches(
            len(points), lambda batch: self._differentiate_points(points[batch])
        )

    @retry_on_out_of_memory
    def evaluate_mixtures(self, points: Points, fractions: Tensor) -> Tensor:
        """Return the margins of inputs that lie at a separate t for each feature.

        `fractions` holds those t, and broadcasts to (points, mixtures, features). The result has
        shape (points, mixtures).
        """
        start, end = self.reference.gather_endpoints(points)
        inputs = torch.lerp(start[:, None], end[:, None], fractions).flatten(0, 1)
        indices = points.start.repeat_interleave(fractions.shape[1])
        batches = zip(inputs.split(self.batch_size), indices.split(self.batch_size), strict=True)
        scores = [self._convert_to_scores(self.model(*batch)).clone() for batch in batches]
        return points.compute_margins(torch.cat(scores).unflatten(0, (len(points), -1)))

    @retry_on_out_of_memory
    def compute_mixture_gradients(self, points: Points, fractions: Tensor) -> Tensor:
        """Return the margin gradients at one mixture per point: both are (points, features)."""

        def differentiate(batch: slice) -> tuple[Tensor, Tensor]:
            start, end = self.reference.gather_endpoints(points[batch])
            return self._differentiate_inputs(start.lerp_(end, fractions[batch]), points[batch])

        return self._differentiate_in_batches(len(points), differentiate)[1]

    @cached_property
    def costs(self) -> NominalCosts:
        sample = self.model.probe.sample_indices[:1]
        seconds = estimate_seconds_per_row(
            lambda size: self._forward_reference(sample.repeat(size))
        )
        return NominalCosts(seconds, seconds, FORWARD_PASSES_PER_GRADIENT * seconds)

    @retry_on_out_of_memory
    def measure_swap_seconds(self) -> float:
        """Time one swap. The result is for informing the user, and never selects a backend."""
        indices = self.model.arange(self.batch_size) % len(self.reference.ends)
        start_time = perf_counter()
        self._forward_reference(indices).cpu()
        return (perf_counter() - start_time) / len(indices)

    @cached_property
    def _gradient_batch_size(self) -> int:
        """The batch size of passes that keep their graph, which allocate more and are not fused."""
        zeros = self.model.arange(2) * 0
        points = Points(zeros, zeros, zeros.to(self.model.dtype), zeros, zeros + 1)
        with AllocationCounterMode() as counter:
            self._differentiate_points(points)
        budget = _GRADIENT_MEMORY_FACTOR * get_batch_memory_budget(self.model.device)
        return max(_MIN_GRADIENT_BATCH_SIZE, 2 * budget // max(counter.allocated_bytes, 1))

    def _differentiate_in_batches(
        self, count: int, differentiate: Callable[[slice], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        size = min(self.batch_size, self._gradient_batch_size)
        if count <= size:
            return differentiate(slice(None))
        like = torch.empty(0, dtype=self.model.dtype, device=self.model.device)
        scores = like.new_empty(count, self.reference.class_count)
        gradients = like.new_empty(count, self.reference.feature_count)
        for first in range(0, count, size):
            batch = slice(first, first + size)
            scores[batch], gradients[batch] = differentiate(batch)
        return scores, gradients

    def _differentiate_points(self, points: Points) -> tuple[Tensor, Tensor]:
        return self._differentiate_inputs(self.reference.interpolate(points)[1], points)

    def _differentiate_inputs(self, inputs: Tensor, points: Points) -> tuple[Tensor, Tensor]:
        inputs.requires_grad_()
        try:
            with torch.enable_grad():
                # Autograd refuses writes to a leaf, and the model may write to its input.
                outputs = self.model(inputs.clone(), points.start)
                scores, [gradients] = self._backpropagate_margins(outputs, [inputs], points)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0].rstrip(".")
            raise GradientUnavailableError(f"PyTorch cannot differentiate it ({cause})") from error
        # The gradient of a sum is an expanded view, which the caller could not overwrite.
        return scores, gradients.contiguous()

    def _backpropagate_margins(
        self, outputs: Tensor, inputs: list[Tensor], points: Points
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        scores = self._convert_to_scores(outputs)
        margins = points.compute_margins(scores[:, None])
        # Rows are independent, so the gradient of the sum holds each row's own gradient.
        with self.model.enable_upcast():
            return scores.detach().clone(), torch.autograd.grad(margins.sum(), inputs)
