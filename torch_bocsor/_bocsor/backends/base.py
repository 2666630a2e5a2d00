"""The interface between the BoCSoR steps and a model, and what all exact backends share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import inf
from typing import ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._bocsor.points import Counterfactuals, Points, Segments, SwapEffects
from torch_bocsor._bocsor.reference import BackendInputs, ReferenceData, interpolate_rows
from torch_bocsor._bocsor.settings import Method
from torch_bocsor._data.groups import FeatureGroups
from torch_bocsor._data.tensors import take_rows
from torch_bocsor._model.outputs import check_no_nan
from torch_bocsor._utils.memory import check_memory, get_batch_memory_budget, retry_on_out_of_memory

_CALLS_PER_BATCH = 32
_MAX_SEARCH_ROUNDS = 10
_MIN_ROUND_FRACTION = 1 / 6
"""A round of the search fills at least this fraction of a model call."""


class UnsupportedModelError(Exception):
    """An exact backend does not apply to this model, so the next one is tried."""


@dataclass(frozen=True)
class BackendInfo:
    """Which backend ran, why, and with what estimated error."""

    name: str
    reason: str
    audit_error: float | None = None

    @classmethod
    def merge(cls, shards: list[Self]) -> Self:
        """Combine the records of all ranks, of which only some may have fallen back."""
        return max(shards, key=lambda info: (info.audit_error is not None, info.name == "dense"))


class Backend(Protocol):
    """Evaluates a model on the grid points of segments, and on swaps."""

    @property
    def reference(self) -> ReferenceData: ...

    @property
    def max_block_size(self) -> float:
        """The maximum number of samples to search before their swaps are evaluated."""

    @property
    def max_swap_count(self) -> float:
        """The number of swaps beyond which a batch saves no time, or needs too much memory."""

    def search_segments(self, segments: Segments) -> np.ndarray:
        """Return the scores of the candidates, with shape (samples, candidates, classes).

        They include each sample's nearest counterfactual and the grid point before it. Candidates
        that were not evaluated hold NaN.
        """

    def evaluate_swaps(
        self, batch: Counterfactuals, groups: FeatureGroups, needs_class_label: np.ndarray
    ) -> SwapEffects:
        """Return the effect of setting each group back to its value in the start sample."""

    def get_groups(self, ids: np.ndarray) -> FeatureGroups:
        """Return the groups of a feature mask, without those that the model provably ignores."""

    def raise_deferred_errors(self) -> None:
        """Raise what earlier batches have flagged. They do not synchronise with the device."""


class ExactBackend(ABC):
    """A `Backend` that evaluates every swap exactly.

    It represents a sample by its *activations*, which are affine in the sample: the sample itself,
    some of its features, or the outputs of the model's first layers. The activations of a grid
    point therefore interpolate those of the segment's ends.

    The constructor raises `UnsupportedModelError` if the backend does not apply. So may any later
    call, and the job then restarts on the next backend.
    """

    name: ClassVar[str]
    """The value of `BoCSoRResult.path`."""
    methods: ClassVar[tuple[Method, ...]] = ("auto", "exact", "gradient")
    """The values of `method` that permit this backend."""
    reason: str = ""
    """Why it applies to the model."""
    is_feature_used: np.ndarray | None = None
    """Which features can affect the output, if that is known."""
    is_batched: ClassVar[bool] = True
    """Whether swaps are evaluated `batch_size` at a time."""
    max_block_size = inf

    def __init__(self, inputs: BackendInputs) -> None:
        self.model = model = inputs.model
        self._buffer: Tensor | None = None
        self._groups: tuple[np.ndarray, FeatureGroups] | None = None
        self._has_nan = torch.zeros((), dtype=torch.bool, device=model.device)
        has_own_starts = inputs.starts is not inputs.ends
        self._start_activations = self._end_activations = self._encode_samples(inputs.ends)
        if has_own_starts:
            self._start_activations = self._encode_samples(inputs.starts)
        self.batch_size = inputs.batch_size or model.estimate_batch_size(
            self._forward_reference, self._end_activations.shape[1]
        )

        start_outputs = end_outputs = self._forward_all(self._end_activations)
        if has_own_starts:
            start_outputs = self._forward_all(self._start_activations)
        self.raise_deferred_errors()
        self.reference = ReferenceData.from_outputs(inputs, start_outputs, end_outputs)

    @abstractmethod
    def _encode_samples(self, samples: Tensor) -> Tensor:
        """Return the activations of (samples, features)."""

    @abstractmethod
    def _forward_activations(self, activations: Tensor, sample_indices: Tensor) -> Tensor:
        """Return the model's outputs for a batch of activations, which it may overwrite."""

    @abstractmethod
    def _compute_swapped_scores(self, batch: Counterfactuals, groups: FeatureGroups) -> Tensor:
        """Return the scores after each swap, with shape (samples, groups, classes)."""

    @property
    def max_swap_count(self) -> float:
        swap_bytes = 4 * self.reference.class_count * self.model.dtype.itemsize
        max_count = get_batch_memory_budget(self.model.device) // swap_bytes
        return min(max_count, _CALLS_PER_BATCH * self.batch_size) if self.is_batched else max_count

    def search_segments(self, segments: Segments) -> np.ndarray:
        """Evaluate the candidates nearest first, until each sample has a counterfactual."""
        table = segments.create_score_table(self.reference.end_scores)
        candidate_count = table.shape[1]
        min_width = -(-candidate_count // _MAX_SEARCH_ROUNDS)
        pending, first = np.arange(len(segments)), 0
        while len(pending) and first < candidate_count:
            width = max(min_width, int(self.batch_size * _MIN_ROUND_FRACTION) // len(pending))
            candidates = segments.candidate_order[pending, first : first + width]
            grid_points = segments.get_grid_points(pending[:, None], candidates)
            scores = self.evaluate_points(self.reference.upload_points(grid_points)).cpu().numpy()
            table[pending[:, None], candidates] = scores.reshape(*candidates.shape, -1)
            is_counterfactual = (
                grid_points.predict_classes(scores) == grid_points.counterfactual_class
            )
            pending = pending[~is_counterfactual.reshape(candidates.shape).any(axis=1)]
            first += width
        return table

    def evaluate_swaps(
        self, batch: Counterfactuals, groups: FeatureGroups, needs_class_label: np.ndarray
    ) -> SwapEffects:
        scores = self._compute_swapped_scores(batch, groups)
        with_classes = bool(needs_class_label.any())
        return SwapEffects.from_scores(scores, batch.points, batch.margin, with_classes)

    @retry_on_out_of_memory
    def evaluate_points(self, points: Points) -> Tensor:
        """Return the scores at the points, with shape (points, classes)."""
        scores = points.t.new_empty(len(points), self.reference.class_count)
        for first in range(0, len(points), self.batch_size):
            batch = slice(first, first + self.batch_size)
            activations = self._interpolate_activations(points[batch])[1]
            outputs = self._forward_activations(activations, points.start[batch])
            scores[batch] = self._convert_to_scores(outputs)
        return scores

    def get_groups(self, ids: np.ndarray) -> FeatureGroups:
        # Consecutive samples usually share their mask, so cache the last one.
        if self._groups is None or not np.array_equal(ids, self._groups[0]):
            self._groups = ids, FeatureGroups.from_ids(ids, self.is_feature_used, self.model.device)
        return self._groups[1]

    def raise_deferred_errors(self) -> None:
        if self._has_nan:
            raise ValueError(
                "`forward_func` returned NaN for a point between two rows, or after a swap. It "
                "must accept mixtures of its rows: guard any log, root or division."
            )

    def _interpolate_activations(self, points: Points) -> tuple[Tensor, Tensor]:
        """Return the activations of the start samples, and those of the points."""
        return interpolate_rows(self.model, self._start_activations, self._end_activations, points)

    def _convert_to_scores(self, outputs: Tensor) -> Tensor:
        self._has_nan |= outputs.amax().isnan()
        return self.reference.transform.to_scores(outputs)

    def _forward_reference(self, indices: Tensor) -> Tensor:
        return self._forward_rows(self._end_activations, indices)

    def _forward_rows(self, activations: Tensor, indices: Tensor) -> Tensor:
        rows = self.model.to_device(take_rows(activations, indices))
        return self._forward_activations(rows, indices)

    @retry_on_out_of_memory
    def _forward_all(self, activations: Tensor) -> Tensor:
        indices = self.model.arange(len(activations))
        # The model may reuse the memory of its output, so clone each batch.
        batches = indices.split(self.batch_size)
        outputs = torch.cat([self._forward_rows(activations, batch).clone() for batch in batches])
        check_no_nan(outputs, indices)
        return outputs

    def _get_batch_buffer(self, row_count: int) -> Tensor:
        """Return a (row_count, activations) buffer. It is reused, to avoid page faults."""
        # A buffer that is larger than a batch was allocated before the device ran out of memory.
        if self._buffer is None or not row_count <= len(self._buffer) <= self.batch_size:
            self._buffer = None
            width, dtype = self._end_activations.shape[1], self.model.dtype
            check_memory(
                row_count * width * dtype.itemsize,
                self.model.device,
                f"A batch of {row_count:,} swaps",
                "Lower `perturbations_per_eval`, or leave it at None.",
            )
            self._buffer = torch.empty(row_count, width, dtype=dtype, device=self.model.device)
        return self._buffer[:row_count]
