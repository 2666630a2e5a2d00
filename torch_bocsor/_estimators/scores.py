"""Turn an estimator's raw outputs into class scores whose argmax equals its prediction.

Vote counts are piecewise constant. One feature in thousands rarely changes a vote, so counts would
give an almost empty map. Classifiers that vote therefore get continuous margins, whose argmax
changes exactly where the vote does.
"""

from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._estimators.base import ConvertedModel
from torch_bocsor._estimators.steps import Sequential, concat_outputs

TIE_EPSILON = 1e-30
"""A margin that breaks a tie at zero, and whose half is still representable in float32."""
_RELATIVE_EPSILON = 2.0**-20
"""A relative margin that survives rounding to float32 and a subsequent logarithm."""


def wrap_decision(decision: Sequential) -> ConvertedModel:
    """Wrap a classifier that predicts by the sign or the argmax of its decision function."""
    scores = decision.pipe(expand_binary_scores)
    return ConvertedModel(scores, "margins", {"decision_function": decision})


def wrap_logits(decision: Sequential) -> ConvertedModel:
    """Wrap a classifier whose `predict_proba` is the softmax of its decision function."""
    converted = wrap_decision(decision).add_predict_proba(decision.pipe(apply_softmax))
    return replace(converted, output_type="logits")


def wrap_probabilities(probabilities: Sequential) -> ConvertedModel:
    """Wrap a classifier that predicts its most probable class."""
    return ConvertedModel(probabilities, "probabilities", {"predict_proba": probabilities})


def wrap_predictions(predictions: Sequential) -> ConvertedModel:
    """Wrap a regressor."""
    return ConvertedModel(predictions, "predictions")


def wrap_majority_vote(
    voters: list[ConvertedModel], weights: np.ndarray, n_classes: int
) -> ConvertedModel:
    """Wrap a weighted hard vote, in which a tie goes to the lowest class index."""
    margins = [build_margins(voter) for voter in voters]
    if n_classes > 2:
        return ConvertedModel(concat_outputs(margins).pipe(_compute_vote_margins, weights))
    binary_margins = concat_outputs(margin.pipe(compute_binary_margin) for margin in margins)
    if (weights == weights[0]).all():
        median = binary_margins.pipe(_compute_lower_median)
    else:
        median = binary_margins.pipe(compute_weighted_median, weights)
    return ConvertedModel(median.pipe(expand_binary_scores))


def build_margins(classifier: ConvertedModel) -> Sequential:
    """Return the scores on an additive scale: probabilities become log-probabilities."""
    is_probability = classifier.output_type == "probabilities"
    return classifier.scores.pipe(_compute_clamped_log) if is_probability else classifier.scores


def expand_binary_scores(decision: Tensor) -> Tensor:
    """Expand a single column d to (−d/2, d/2), and return several columns unchanged."""
    if decision.shape[1] > 1:
        return decision
    half = decision / 2
    return torch.cat([-half, half], dim=1)


def compute_binary_margin(margins: Tensor) -> Tensor:
    """Invert `expand_binary_scores`. The result is never zero: class 0 wins a tie."""
    return margins[:, 1:] - margins[:, :1] - TIE_EPSILON


def apply_softmax(logits: Tensor) -> Tensor:
    """Convert logits to probabilities. A single column is the log-odds of class 1."""
    if logits.shape[1] == 1:
        return torch.cat([-logits, logits], dim=1).sigmoid()  # 1 − p would round to 0 much earlier.
    return logits.softmax(dim=1)


def normalize_ovr(probabilities: Tensor) -> Tensor:
    """Scale one-vs-rest probabilities to sum to 1. A single column is that of class 1."""
    if probabilities.shape[1] == 1:
        return torch.cat([1 - probabilities, probabilities], dim=1)
    # The clamp turns a row of zeros into a uniform distribution.
    probabilities = probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny)
    return probabilities / probabilities.sum(dim=1, keepdim=True)


def apply_threshold(probabilities: Tensor, threshold: float, inclusive: bool) -> Tensor:
    """Rescale the odds of (n_rows, 2) probabilities so that class 1 wins above `threshold`.

    With `inclusive`, class 1 also wins at `threshold` itself.
    """
    negative, positive = probabilities.unbind(dim=1)
    is_positive = positive >= threshold if inclusive else positive > threshold
    clipped = float(np.clip(threshold, _RELATIVE_EPSILON, 1 - _RELATIVE_EPSILON))
    shifted = torch.stack([negative * clipped, positive * (1 - clipped)], dim=1)
    shifted = shifted / shifted.sum(dim=1, keepdim=True)
    # A forest's probability often equals the threshold, and rounding must not decide that tie.
    is_close = (shifted[:, 1] - 0.5).abs() < _RELATIVE_EPSILON
    is_ambiguous = is_close | ((shifted[:, 1] > 0.5) != is_positive)
    resolved = torch.where(is_positive, 0.5 + _RELATIVE_EPSILON, 0.5 - _RELATIVE_EPSILON)
    resolved = resolved.to(shifted.dtype)
    return torch.where(is_ambiguous[:, None], torch.stack([1 - resolved, resolved], dim=1), shifted)


def force_argmax(scores: Tensor, class_indices: Tensor) -> Tensor:
    """Raise the score at `class_indices` just above the row maximum, where the argmax differs."""
    rows = (scores.argmax(dim=1) != class_indices).nonzero().flatten()
    if not len(rows):
        return scores
    maximum = scores[rows].amax(dim=1)
    raised = maximum + maximum.abs() * _RELATIVE_EPSILON + TIE_EPSILON
    return scores.index_put((rows, class_indices[rows]), raised)


def compute_weighted_mean(outputs: Tensor, weights: Tensor) -> Tensor:
    """Average (n_rows, n_members * n_outputs) over the members."""
    members = outputs.view(len(outputs), len(weights), -1)
    total = members[:, 0] * weights[0]
    for index in range(1, len(weights)):  # Sum in order, so that ties round as in scikit-learn.
        total = total.addcmul(members[:, index], weights[index])
    return total / weights.sum()


def compute_weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    """Return the lowest value of each row that has half of the total weight at or below it."""
    sorted_values, order = values.sort(dim=1)
    cumulative_weights = weights[order].cumsum(dim=1)
    median_index = (cumulative_weights < cumulative_weights[:, -1:] / 2).sum(dim=1, keepdim=True)
    return sorted_values.gather(1, median_index)


def compute_min_ovo_margins(
    decisions: Tensor, n_classes: int, confidences: Tensor | None = None
) -> Tensor:
    """Score each class by its minimum one-vs-one margin.

    `decisions` and `confidences` have shape (n_rows, n_pairs), and are positive in favor of the
    first class of a pair. A tied vote goes to the class with the largest sum of `confidences`, or
    to the lowest class index if there are none.
    """
    first, second = np.triu_indices(n_classes, 1)
    pair_margins = decisions.T.contiguous() / 2  # Reductions over a short last axis are slow.
    minima = []
    for class_index in range(n_classes):
        margins = [pair_margins[pair] for pair in np.flatnonzero(first == class_index)]
        margins += [-pair_margins[pair] for pair in np.flatnonzero(second == class_index)]
        minima.append(reduce(torch.minimum, margins))
    class_margins = torch.stack(minima)  # (n_classes, n_rows)
    scores = class_margins.T

    # In rows where no class wins all of its pairs, the vote count decides.
    rows = (class_margins.amax(dim=0) <= 0).nonzero().flatten()
    if not len(rows):
        return scores
    tie_breakers = (decisions if confidences is None else confidences)[rows]
    votes, confidence_sums = count_ovo_votes(decisions[rows] > 0, tie_breakers, n_classes)
    if confidences is not None:
        votes = confidence_sums.masked_fill(votes < votes.amax(dim=1, keepdim=True), -torch.inf)
    return scores.index_put((rows,), force_argmax(scores[rows], votes.argmax(dim=1)))


def count_ovo_votes(
    first_wins: Tensor, confidences: Tensor, n_classes: int
) -> tuple[Tensor, Tensor]:
    """Reduce (n_rows, n_pairs) to vote counts and confidence sums, both (n_rows, n_classes)."""
    one_hot = torch.eye(n_classes, dtype=confidences.dtype, device=confidences.device)
    first, second = (one_hot[indices] for indices in np.triu_indices(n_classes, 1))
    wins = first_wins.to(confidences.dtype)
    return wins @ first + (1 - wins) @ second, confidences @ (first - second)


def _compute_clamped_log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=torch.finfo(torch.float32).tiny).log()


def _compute_lower_median(margins: Tensor) -> Tensor:
    return margins.median(dim=1, keepdim=True).values


def _compute_vote_margins(outputs: Tensor, weights: Tensor) -> Tensor:
    """Score each class by its margin in the last voter that it needs to win the vote.

    Voters switch to the class in descending order of that margin, while the remaining ones vote
    for their best other class. Only the score of the predicted class is positive.
    """
    scores = outputs.view(len(outputs), len(weights), -1)  # (n_rows, n_voters, n_classes)
    n_classes = scores.shape[2]
    top_score, top_class = scores.max(dim=2)
    second_score, second_class = scores.scatter(2, top_class[..., None], -torch.inf).max(dim=2)
    class_margins = []
    for class_index in range(n_classes):
        is_top = top_class == class_index  # (n_rows, n_voters)
        margins = scores[..., class_index] - torch.where(is_top, second_score, top_score)
        margins = margins + torch.where(is_top, TIE_EPSILON, -TIE_EPSILON)
        sorted_margins, order = margins.sort(dim=1, descending=True)
        sorted_weights = weights[order]
        best_other_class = torch.where(is_top, second_class, top_class).gather(1, order)
        votes = sorted_weights.cumsum(dim=1)
        is_losing = torch.zeros_like(is_top)
        for other in set(range(n_classes)) - {class_index}:
            switched_votes = (sorted_weights * (best_other_class == other)).cumsum(dim=1)
            other_votes = switched_votes[:, -1:] - switched_votes
            is_losing |= votes <= other_votes if other < class_index else votes < other_votes
        class_margins.append(sorted_margins.gather(1, is_losing.sum(dim=1, keepdim=True)) / 2)
    return torch.cat(class_margins, dim=1)
