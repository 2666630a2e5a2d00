"""Haufe's formula, A = Xᵀ Z (ZᵀZ)⁺, for the centered data X and a model's centered scores Z."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_bocsor._haufe.reference import OutputKind, ReferenceStatistics
from torch_bocsor._model.outputs import are_probabilities
from torch_bocsor._model.targets import NoDecisionBoundaryError
from torch_bocsor._utils.messages import warn
from torch_bocsor._utils.statistics import convert_correlation_to_z

_FLOAT64_EPS = torch.finfo(torch.float64).eps


class PatternMaps(NamedTuple):
    """The flat float64 maps of a `HaufeResult`."""

    patterns: Tensor
    """(n_outputs, n_features)"""
    correlations: Tensor
    """(n_outputs, n_features)"""
    importance: Tensor
    """(n_features,)"""
    statistic: Tensor
    """(n_features,)"""
    rank: int


def compute_patterns(statistics: ReferenceStatistics, kind: OutputKind) -> PatternMaps:
    """Compute the activation patterns, and the correlations that derive from them."""
    moments, n_outputs = statistics.moments, statistics.n_outputs
    if kind == "classes" and statistics.has_probabilities and not statistics.has_log_odds:
        warn(
            "The model's probabilities reach exactly 0 or 1, so the patterns are those of the "
            "probabilities, not of their log-odds. Pass logits from `forward_func` if possible."
        )
    # The last columns are the log-odds if there are any, and otherwise the outputs.
    scores, cross = moments.scores[:, -n_outputs:], moments.cross_products[-n_outputs:]
    raw_norms = scores.norm(dim=0)  # the rounding error is relative to these
    if kind == "classes" and n_outputs > 1:  # a classifier ignores an offset common to all classes
        scores = scores - scores.mean(dim=1, keepdim=True)
        cross = cross - cross.mean(dim=0)
    scores = scores - scores.mean(dim=0)

    patterns, rank = solve_normal_equations(cross, scores, raw_norms, statistics.eps)
    if rank == 0:
        warn("The model's scores are the same for every row, so every pattern is zero.")

    feature_norms = moments.sums_of_squares.sqrt()
    score_norms = scores.norm(dim=0)
    score_norms *= score_norms > _get_rank_tolerance(statistics.eps) * raw_norms
    correlations = _divide_or_zero(cross, score_norms[:, None] * feature_norms).clamp(-1, 1)

    # The multiple correlation of each feature with the scores: |Z A| / |X|, column by column.
    explained_squares = (patterns * (scores.T @ scores @ patterns)).sum(dim=0)
    importance = _divide_or_zero(explained_squares.clamp(min=0).sqrt(), feature_norms).clamp(max=1)
    has_one_score = n_outputs == 1 or (kind == "classes" and n_outputs == 2)
    signed = importance * correlations[-1].sign() if has_one_score else importance
    statistic = convert_correlation_to_z(signed, len(scores), rank)
    return PatternMaps(patterns, correlations, importance, statistic, rank)


def check_class_outputs(statistics: ReferenceStatistics) -> None:
    """Raise if the outputs look like regression targets, such as age and IQ, and not classes."""
    outputs = statistics.outputs
    if statistics.n_outputs == 1 or are_probabilities(outputs) or are_probabilities(outputs.exp()):
        return
    predicted = outputs.argmax(dim=1)
    if (predicted == predicted[0]).all() and (outputs != outputs[0]).any():
        raise NoDecisionBoundaryError(
            f"Output {int(predicted[0])} of `forward_func` is the largest for every row, so the "
            'outputs do not look like class scores. For a regressor, pass `outputs="independent"`. '
            'For a classifier that predicts one class only, pass `outputs="classes"`.'
        )


def describe_outputs(statistics: ReferenceStatistics, kind: OutputKind) -> str:
    """Return the text of `HaufeResult.read_as`."""
    if kind == "independent":
        return "independent quantities"
    if statistics.has_log_odds:
        return "class probabilities, on the log-odds scale"
    return "class probabilities" if statistics.has_probabilities else "class scores"


def solve_normal_equations(
    cross: Tensor, factor: Tensor, scale: Tensor, eps: float
) -> tuple[Tensor, int]:
    """Return (factorᵀ factor)⁺ cross, and the numerical rank of `factor`.

    Parameters
    ----------
    cross
        The right-hand side, of shape (n_columns, n_features).
    factor
        A square root of the Gram matrix, of shape (any, n_columns).
    scale
        The norm that each column of `factor` had when it was rounded. Singular values are
        truncated on this scale, so a column that is small but accurate is kept.
    eps
        The machine epsilon of that rounding.
    """
    factor, scale = factor.cpu(), scale.cpu()
    scale = torch.where(scale > 0, scale, scale.max() if scale.any() else 1)
    # With fewer rows than columns, zero rows make the SVD return the whole null space.
    n_missing_rows = max(0, factor.shape[1] - len(factor))
    padded = torch.nn.functional.pad(factor / scale, (0, 0, 0, n_missing_rows))
    _, singular_values, vectors = torch.linalg.svd(padded, full_matrices=False)
    tolerance = _get_rank_tolerance(eps)
    kept = singular_values > max(tolerance, 100 * _FLOAT64_EPS * float(singular_values[0]))
    whitening = vectors[kept] / singular_values[kept, None] / scale
    inverse = whitening.T @ whitening

    # That is one generalized inverse. Projecting out the null space gives the Moore-Penrose one.
    null_space = vectors[~kept]
    # Drop columns that hold only rounding error, which a small scale would magnify.
    null_space = null_space * (null_space.norm(dim=0) > tolerance / 10) / scale
    basis = torch.linalg.qr(null_space.T).Q
    inverse -= basis @ (basis.T @ inverse)
    return inverse.to(cross.device) @ cross, int(kept.sum())


def _get_rank_tolerance(eps: float) -> float:
    """Return the fraction of a column's norm below which its variation is rounding error."""
    return min(100 * eps, 0.02)


def _divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator > 0, numerator / denominator, 0)
