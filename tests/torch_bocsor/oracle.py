"""Reference implementations as plain loops, with one model call per point and per swap."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from scipy import optimize, stats


@dataclass
class OracleResult:
    boundary_indices: list
    counterfactuals: list  # None where a row has none
    binary_scores: np.ndarray
    expected_scores: np.ndarray  # before clamping

    @property
    def n_counterfactuals(self):
        return sum(point is not None for point in self.counterfactuals)


def make_logit_function(model, shape=None, dtype=torch.float64):
    """Return a function from one flat NumPy row to at least two logits."""

    def compute_logits(row):
        x = torch.tensor(row, dtype=dtype, device="cpu").reshape(1, *(shape or (-1,)))
        with torch.no_grad():
            z = model(x).reshape(-1).double().numpy()
        return z if len(z) > 1 else np.array([0.0, z[0]])

    return compute_logits


def find_counterfactual(logits, b, pool, counterfactual, k, steps):
    """Return the nearest grid point predicted as `counterfactual`, and the point before it."""
    squared = ((pool - b) ** 2).sum(axis=1)
    best = None
    for index in np.argsort(squared, kind="stable")[:k]:
        for j in range(1, steps + 1):
            point = b + j / (steps + 1) * (pool[index] - b)
            distance = j * j * squared[index]
            if logits(point).argmax() == counterfactual and (best is None or distance < best[0]):
                best = distance, point, b + (j - 1) / (steps + 1) * (pool[index] - b)
    return best and best[1:]


def explain_row(logits, b, pool, original, counterfactual, k=10, steps=10, groups=None):
    groups = np.arange(len(b)) if groups is None else groups
    binary_scores, expected_scores = np.zeros(len(b)), np.zeros(len(b))
    grid_points = find_counterfactual(logits, b, pool, counterfactual, k, steps)
    if grid_points is None:
        return None, binary_scores, expected_scores
    point, previous = grid_points
    point_logits, previous_logits = logits(point), logits(previous)
    margin = point_logits[counterfactual] - point_logits[original]
    step = margin - (previous_logits[counterfactual] - previous_logits[original])
    for group in np.unique(groups):
        z = logits(np.where(groups == group, b, point))
        binary_scores[groups == group] = z.argmax() == original
        expected_scores[groups == group] = (margin - (z[counterfactual] - z[original])) / step
    return (
        point,
        binary_scores,
        expected_scores if previous_logits.argmax() == original else binary_scores,
    )


def find_boundary_indices(logits, X, y, original, counterfactual, percentile):
    pool = X[y == counterfactual]
    rows = np.flatnonzero(y == original)
    distance = np.array([np.sqrt(((pool - X[row]) ** 2).sum(axis=1).min()) for row in rows])
    near = rows[distance <= np.percentile(distance, percentile)]
    return [row for row in near if logits(X[row]).argmax() == original]


def match_rows(X, first, second):
    """Minimize the total squared distance of pairs by a linear program with integral vertices."""
    if not (first and second):
        return []
    n, m = len(first), len(second)
    costs = ((X[first][:, None] - X[second]) ** 2).sum(axis=2)
    constraints = [
        optimize.LinearConstraint(np.kron(np.eye(n), np.ones(m)), max(1, m // n), -(-m // n)),
        optimize.LinearConstraint(np.kron(np.ones(n), np.eye(m)), max(1, n // m), -(-n // m)),
    ]
    chosen = optimize.milp(costs.ravel(), constraints=constraints).x.reshape(n, m) > 0.5
    return [(first[i], second[j]) for i, j in np.argwhere(chosen)]


def compute_matched_statistic(logits, X, y, **options):
    """Return the z-score of a t-test on the mean scores per row of the smaller of two classes."""
    rows = [find_boundary_indices(logits, X, y, label, 1 - label, 100) for label in (0, 1)]
    by_partner = {}
    for pair in match_rows(X, *sorted(rows, key=len)):
        for row, other in pair, pair[::-1]:
            point, _, expected_scores = explain_row(
                logits, X[row], X[[other]], y[row], y[other], **options
            )
            if point is not None:
                by_partner.setdefault(pair[0], []).append(expected_scores.clip(-1, 1))
    test = stats.ttest_1samp([np.mean(scores, axis=0) for scores in by_partner.values()], 0)
    return np.sign(test.statistic) * stats.norm.isf(test.pvalue / 2)


def explain_pair(
    logits, X, y, original, counterfactual, *, percentile, partners="nearest", **options
):
    boundary = find_boundary_indices(logits, X, y, original, counterfactual, percentile)
    pools = [X[y == counterfactual]] * len(boundary)
    if partners == "matched":
        others = find_boundary_indices(logits, X, y, counterfactual, original, percentile)
        segments = sorted(match_rows(X, boundary, others))
        boundary, pools = [row for row, _ in segments], [X[[other]] for _, other in segments]
    row_results = [
        explain_row(logits, X[row], pool, original, counterfactual, **options)
        for row, pool in zip(boundary, pools, strict=True)
    ]
    points, binary_scores, expected_scores = (
        zip(*row_results, strict=True) if row_results else ((), (), ())
    )
    shape = (len(boundary), X.shape[1])
    return OracleResult(
        boundary, list(points), np.reshape(binary_scores, shape), np.reshape(expected_scores, shape)
    )


def explain_all_pairs(logits, X, y, pairs=None, **options):
    """Explain every ordered pair of classes, and pool the results."""
    X, y = np.asarray(X, dtype=float).reshape(len(X), -1), np.asarray(y)
    pairs = pairs or [(o, c) for o in np.unique(y) for c in np.unique(y) if o != c]
    parts = [explain_pair(logits, X, y, o, c, **options) for o, c in pairs]
    return OracleResult(
        [row for part in parts for row in part.boundary_indices],
        [point for part in parts for point in part.counterfactuals],
        np.vstack([part.binary_scores for part in parts]),
        np.vstack([part.expected_scores for part in parts]),
    )


def compute_haufe_patterns(W, X, center=True, rcond=1e-12):
    """Compute Σ W (Wᵀ Σ W)⁺ in float64."""
    W, X = np.asarray(W, dtype=float), np.asarray(X, dtype=float)
    covariance = np.cov(X.T) if center else X.T @ X
    return covariance @ W @ np.linalg.pinv(W.T @ covariance @ W, rcond=rcond)


GOLDEN_RATIO = (1 + 5**0.5) / 2


def compute_regression_thresholds(predictions, count=8):
    """Return quantiles of the range, weighted by the number of predictions on the smaller side."""
    ordered = np.sort(predictions)
    gaps = [
        (low, high, (high - low) * min(index + 1, len(ordered) - index - 1))
        for index, (low, high) in enumerate(pairwise(ordered))
    ]
    thresholds = []
    for index in range(count):
        remaining = (index + GOLDEN_RATIO / 3) / count * sum(weight for *_, weight in gaps)
        for low, high, weight in gaps:
            if remaining < weight:
                thresholds.append(low + (high - low) * remaining / weight)
                break
            remaining -= weight
    return np.array(thresholds)


def list_regression_segments(predictions, X, median, partners):
    """Return (row, pool, threshold) for all rows, of a regressor without labels."""
    order = np.argsort(predictions, kind="stable")
    if partners == "nearest":
        candidates = compute_regression_thresholds(predictions)
        thresholds = [candidates[16 * rank // len(X) % 8] for rank in range(len(X))]
        return [
            (row, np.flatnonzero((predictions > cut) != (predictions[row] > cut)), cut)
            for row, cut in zip(order, thresholds, strict=True)
        ]
    halves = order[predictions[order] <= median], order[predictions[order] > median]
    count = np.clip(min(map(len, halves)) // 8, 1, 5)
    strata = zip(*(np.array_split(half, count) for half in halves), strict=True)
    pairs = [pair for low, high in strata for pair in match_rows(X, list(low), list(high))]
    pairs.sort(key=lambda pair: (predictions[pair[1]], predictions[pair[0]], sum(pair)))
    segments = []
    for rank, (low, high) in enumerate(pairs, start=1):
        fraction = 0.1 + 0.8 * (rank * GOLDEN_RATIO % 1)
        cut = predictions[low] + fraction * (predictions[high] - predictions[low])
        segments += [(low, [high], cut), (high, [low], cut)]
    return segments


def explain_across_threshold(predict, b, pool, threshold, **options):
    def compute_logits(row):
        return np.array([0, float(predict(row[None])[0]) - threshold])

    original = int(compute_logits(b).argmax())
    return explain_row(compute_logits, b, pool, original, 1 - original, **options)


def explain_regressor(predict, X, median, partners, **options):
    """Return the sums of the binary scores and of the weighted net scores, over all rows."""
    predictions = predict(X).astype(float)
    scores, spans = [], []
    for row, pool, threshold in list_regression_segments(predictions, X, median, partners):
        scores.append(explain_across_threshold(predict, X[row], X[pool], threshold, **options)[1:])
        spans.append(abs(predictions[pool[0]] - predictions[row]) if partners == "matched" else 1)
    weights = np.minimum(spans, sorted(spans[::2])[int(0.97 * (len(spans[::2]) - 1))]) ** 2
    binary_scores, expected_scores = np.transpose(scores, (1, 0, 2))
    return binary_scores.sum(axis=0), weights / weights.mean() @ expected_scores.clip(-1, 1)
