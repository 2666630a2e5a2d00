"""Convert a model's outputs (logits or probabilities, one column or many) to class scores."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._utils.messages import format_list

_SUM_TOLERANCE = 1e-2  # wide enough for probabilities that were rounded to bfloat16
_ROUNDING_ERROR_FACTOR = 16
"""The rounding error of a margin is below this many eps times the magnitude of the scores."""


def are_probabilities(outputs: Tensor) -> bool:
    """Return whether each row is a probability distribution, or a single value in [0, 1]."""
    valid = (outputs >= 0) & (outputs <= 1)
    if outputs.shape[1] > 1:
        valid &= (outputs.sum(dim=1, keepdim=True) - 1).abs() <= _SUM_TOLERANCE
    return bool(valid.all())


def infer_class_threshold(outputs: Tensor, labels: np.ndarray) -> float:
    """Return 0.5 if one column of outputs estimates the 0/1 `labels` by least squares, else 0.

    It must both fit the labels and classify them better than it does when it is read as a logit.
    """
    values, targets = outputs[:, 0].cpu(), torch.as_tensor(labels, device="cpu")
    error, logit_error = ((p - targets).square().mean() for p in (values, values.sigmoid()))
    correct_count, logit_correct_count = (((values > cut) == targets).sum() for cut in (0.5, 0))
    return 0.5 if error < logit_error and correct_count > logit_correct_count else 0.0


@dataclass(frozen=True)
class OutputTransform:
    """The map from outputs to *scores*: one column per class, on the log-odds scale."""

    is_probability: bool
    median: float | None = None
    """A regressor's median prediction. Its score of class 1 is the prediction minus this."""
    class_offsets: Tensor | None = None
    """Subtracted from the scores to move the decision boundary into the data: (n_classes,)."""
    class_threshold: float = 0.0
    """The value of a single output, other than a probability, above which class 1 is predicted."""

    def to_scores(self, outputs: Tensor) -> Tensor:
        """Convert (..., n_outputs) outputs to (..., n_classes) scores."""
        scores = self._to_log_odds(outputs)
        return scores if self.class_offsets is None else scores - self.class_offsets

    def _to_log_odds(self, outputs: Tensor) -> Tensor:
        if threshold := self.median or self.class_threshold:
            outputs = outputs - threshold
        if outputs.shape[-1] == 1:  # a single column is class 1 of two
            class_0 = 1 - outputs if self.is_probability else torch.zeros_like(outputs)
            outputs = torch.cat([class_0, outputs], dim=-1)
        if self.is_probability:
            return outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log()
        return outputs

    def find_saturated(self, scores: Tensor) -> Tensor:
        """Return a mask of the scores whose probability was rounded to 0."""
        min_score = self._to_log_odds(scores.new_zeros(2))[0]
        return (scores <= min_score) & self.is_probability

    def estimate_rounding_error(self, scores: Tensor) -> Tensor:
        """Estimate how far rounding alone can move a margin between scores of this magnitude."""
        magnitude = scores.abs().nan_to_num(posinf=0).amax(dim=1).mean()
        magnitude = magnitude + abs(self.median or self.class_threshold)
        if self.is_probability:
            # Log-probabilities are small near the boundary, however confident these rows are.
            magnitude = magnitude.clamp(1, 4)
        return _ROUNDING_ERROR_FACTOR * torch.finfo(scores.dtype).eps * magnitude


def predict_classes(scores: Tensor) -> Tensor:
    """Return the index of the highest score along the last axis, the lowest index on a tie."""
    if scores.shape[-1] == 2:  # many times faster than argmax
        return (scores[..., 1] > scores[..., 0]).long()
    return scores.argmax(dim=-1)


def gather_class_scores(scores: Tensor, classes: Tensor) -> Tensor:
    """Select each row's score for its entry of `classes`: (n_rows, ..., C) -> (n_rows, ...)."""
    row_indices = torch.arange(len(scores), device=scores.device)
    return scores[row_indices, ..., classes]


def compute_margins(scores: Tensor, original: Tensor, counterfactual: Tensor) -> Tensor:
    """Return the score of each row's `counterfactual` class minus that of its `original` class.

    `scores` has shape (n_rows, n_points, n_classes), and the result (n_rows, n_points).
    """
    if scores.shape[-1] == 2:
        return (scores[..., 1] - scores[..., 0]) * (counterfactual - original)[:, None]
    return gather_class_scores(scores, counterfactual) - gather_class_scores(scores, original)


def check_no_nan(outputs: Tensor, row_indices: Tensor, *, require_finite: bool = False) -> None:
    """Raise if `outputs` holds NaN, or with `require_finite` an infinity, and name the rows."""
    invalid = ~outputs.isfinite() if require_finite else outputs.isnan()
    if invalid.any():
        invalid_rows = row_indices[invalid.any(dim=1)].unique().tolist()
        raise ValueError(
            f"`forward_func` returned NaN{' or infinity' * require_finite} for rows "
            f"{format_list(invalid_rows)}. Check its weights, and any division by the standard "
            "deviation of a constant feature."
        )


def are_outputs_close(first: Tensor, second: Tensor, *, loose: bool = False) -> bool:
    """Return whether two sets of outputs differ only by rounding.

    Pass `loose=True` if they may come from different kernels, as with different batch sizes.
    """
    if torch.equal(first, second):
        return True
    tolerance = 1e-2 if loose else 1e-4
    difference = (first - second).abs()
    if ((first > 0) & (first <= 1)).all() and not loose:
        # Confident probabilities differ only in their small entries, so compare entry by entry.
        return bool((difference <= 10 * tolerance * first).all())
    magnitude = first.nan_to_num(posinf=0, neginf=0).abs().amax()
    return bool(((first == second) | (difference <= tolerance * magnitude)).all())
