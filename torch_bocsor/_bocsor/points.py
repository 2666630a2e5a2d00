"""Batches of points on the segments between samples.

A segment runs from a start sample b to an end sample c. Its grid points are b + t (c − b), with
t = grid_index / (steps + 1) for a `grid_index` from 1 to `steps`. The search is steered on the
host, so most records exist in a NumPy form, and are copied to the device once per round.

In a regression each segment has its own decision boundary. Scores stay relative to the median
prediction, and a point's `threshold` is subtracted wherever a margin or a class is derived.
"""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._model.outputs import compute_margins, predict_classes


@dataclass(frozen=True)
class ArrayBatch:
    """A record whose fields have the same length and are indexed together."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, index: slice | np.ndarray | Tensor) -> Self:
        items = vars(self).items()
        return replace(self, **{name: array[index] for name, array in items if array is not None})


@dataclass(frozen=True)
class Points(ArrayBatch):
    """Points on the model's device, each with the two classes that define its margin."""

    start: Tensor
    end: Tensor
    t: Tensor
    original_class: Tensor
    counterfactual_class: Tensor
    threshold: Tensor | None = None

    def apply_thresholds(self, scores: Tensor) -> Tensor:
        """Return (points, swaps, classes) scores whose argmax is the class at each threshold."""
        if self.threshold is None:
            return scores
        return torch.stack([scores[..., 0], scores[..., 1] - self.threshold[:, None]], dim=-1)

    def compute_margins(self, scores: Tensor) -> Tensor:
        """Return the log-odds of the counterfactual class over the original class.

        `scores` has shape (points, swaps, classes), and the result (points, swaps).
        """
        scores = self.apply_thresholds(scores)
        return compute_margins(scores, self.original_class, self.counterfactual_class)


@dataclass(frozen=True)
class GridPoints(ArrayBatch):
    """Grid points on the host."""

    start: np.ndarray
    end: np.ndarray
    grid_index: np.ndarray
    original_class: np.ndarray
    counterfactual_class: np.ndarray
    threshold: np.ndarray | None = None
    """The score of class 1 above which it is predicted, in the dtype of the scores. None is 0."""

    def to_array(self) -> np.ndarray:
        """Return the integer fields as one array of shape (5, points)."""
        classes = self.original_class, self.counterfactual_class
        return np.stack([self.start, self.end, self.grid_index, *classes])

    def to_device(self, steps: int, device: torch.device, dtype: torch.dtype) -> Points:
        start, end, grid_index, original, other = torch.as_tensor(self.to_array(), device=device)
        threshold = self.threshold
        on_device = None if threshold is None else torch.as_tensor(threshold, device=device)
        return Points(start, end, grid_index.to(dtype) / (steps + 1), original, other, on_device)

    def predict_classes(self, scores: np.ndarray) -> np.ndarray:
        """Return the class of each point, from `scores` of shape (points, classes)."""
        return self._apply_thresholds(scores).argmax(axis=1)

    def compute_margins(self, scores: np.ndarray) -> np.ndarray:
        """Return the margin of each point, from `scores` of shape (points, classes)."""
        index, scores = np.arange(len(scores)), self._apply_thresholds(scores)
        with np.errstate(invalid="ignore"):  # scores may be infinite
            return scores[index, self.counterfactual_class] - scores[index, self.original_class]

    def _apply_thresholds(self, scores: np.ndarray) -> np.ndarray:
        if self.threshold is None:
            return scores
        return np.column_stack([scores[:, 0], scores[:, 1] - self.threshold])


@dataclass(frozen=True)
class Segments(ArrayBatch):
    """Each sample's segments to its partners, on the host.

    Candidate ``partner * steps + j`` is the grid point ``j + 1`` toward ``ends[:, partner]``.
    """

    start: np.ndarray
    ends: np.ndarray
    """Shape (samples, partners)."""
    original_class: np.ndarray
    counterfactual_class: np.ndarray
    candidate_order: np.ndarray
    """Shape (samples, candidates): the candidates by ascending distance from the start."""
    threshold: np.ndarray | None = None

    def get_grid_points(self, samples: np.ndarray, candidates: np.ndarray) -> GridPoints:
        """Return the candidates of the given samples, broadcast together and flattened."""
        samples, candidates = (array.ravel() for array in np.broadcast_arrays(samples, candidates))
        steps = self.candidate_order.shape[1] // self.ends.shape[1]
        partner, offset = np.divmod(candidates, steps)
        return GridPoints(
            self.start[samples],
            self.ends[samples, partner],
            offset + 1,
            self.original_class[samples],
            self.counterfactual_class[samples],
            None if self.threshold is None else self.threshold[samples],
        )

    def create_score_table(self, like: np.ndarray) -> np.ndarray:
        """Return a (samples, candidates, classes) table of NaN, for scores such as `like`."""
        return np.full((*self.candidate_order.shape, like.shape[1]), np.nan, dtype=like.dtype)


@dataclass(frozen=True)
class Counterfactuals(ArrayBatch):
    """The nearest grid points that are predicted as the counterfactual class."""

    boundary_index: np.ndarray
    """The index of each one's sample among the boundary samples."""
    grid_points: GridPoints
    points: Points
    scores: Tensor
    """Shape (samples, classes)."""
    margin: Tensor
    margin_step: Tensor
    """The increase of the margin since the previous grid point. NaN unless `has_valid_step`."""
    has_valid_step: np.ndarray
    """Whether that increase is finite and positive, and starts in the original class."""
    is_saturated: np.ndarray
    """Whether a probability that enters `margin_step` was rounded to 0."""
    weight: Tensor | None = None
    """The factor of each sample's graded scores. None is 1."""


class SwapEffects(NamedTuple):
    """What swaps do to counterfactuals. Both fields have shape (samples, groups)."""

    margin_drops: Tensor
    restores_class: Tensor | None
    """Whether the original class is predicted again. None if no sample needs its class label."""

    @classmethod
    def from_scores(
        cls, scores: Tensor, points: Points, margin: Tensor, needs_class_label: bool
    ) -> Self:
        """Compute the effects from the scores after the swaps: (samples, groups, classes)."""
        margin_drops = margin[:, None] - points.compute_margins(scores)
        if not needs_class_label:
            return cls(margin_drops, None)
        classes = predict_classes(points.apply_thresholds(scores))
        return cls(margin_drops, classes == points.original_class[:, None])
