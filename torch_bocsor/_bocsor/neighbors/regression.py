"""A regressor's decision boundaries: one threshold per sample, across the range of predictions.

Class 0 lies below a sample's threshold and class 1 above. A single threshold would miss every
feature that acts only on high or on low predictions.

All values here are scores of class 1, which are predictions minus their median.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from torch_bocsor._bocsor.neighbors.boundary import BoundarySamples, ClassPair
from torch_bocsor._bocsor.neighbors.distances import PairwiseDistances
from torch_bocsor._bocsor.neighbors.nearest import attach_neighbors
from torch_bocsor._bocsor.reference import ReferenceData

_MAX_STRATUM_COUNT = 5
_MIN_STRATUM_SIZE = 8
_SPAN_CAP_QUANTILE = 0.97
"""No pair outweighs this quantile of the pairs, so that one outlier cannot dominate the map."""
_THRESHOLD_COUNT = 8
"""The number of thresholds in a search for nearest neighbours, each of which has its own pools."""
_GOLDEN_RATIO = (1 + 5**0.5) / 2
"""Its multiples fill [0, 1) evenly modulo 1, and never coincide with a grid point."""


def split_by_prediction(
    reference: ReferenceData, majority: np.ndarray, minority: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Split both halves of the samples into strata by prediction, and pair the strata in order.

    Matching whole halves would give the highest predictions partners that equal them in every
    feature which does not act at the median, so that swapping such a feature changes nothing.
    """
    count = int(np.clip(len(minority) // _MIN_STRATUM_SIZE, 1, _MAX_STRATUM_COUNT))
    values = reference.end_scores[:, 1]
    halves = [half[values[half].argsort(kind="stable")] for half in (majority, minority)]
    return list(zip(*(np.array_split(half, count) for half in halves), strict=True))


def assign_pair_thresholds(reference: ReferenceData, segments: BoundarySamples) -> BoundarySamples:
    """Give the adjacent directions of each matched pair one threshold between their predictions."""
    if not len(segments):
        return segments
    values = reference.end_scores[:, 1]
    indices = segments.indices.reshape(-1, 2)
    lower, upper = np.sort(values[indices], axis=1).T
    ranks = np.lexsort((indices.sum(axis=1), lower, upper)).argsort()
    # The ends of a segment are not grid points, so a threshold near one would not be crossed.
    fractions = 0.1 + 0.8 * ((ranks + 1) * _GOLDEN_RATIO % 1)
    thresholds = (lower + fractions * (upper - lower)).astype(values.dtype)
    # Squared differences make the map divide the variance of the predictions among the features.
    spans = (upper - lower).astype(float)
    weights = np.minimum(spans, np.quantile(spans, _SPAN_CAP_QUANTILE, method="lower")) ** 2
    weights /= weights.mean()
    return replace(segments, threshold=thresholds.repeat(2), weight=weights.repeat(2))


def find_nearest_partners(
    reference: ReferenceData, pairs: list[ClassPair], percentile: float, k: int
) -> BoundarySamples:
    """Give each sample a threshold, and return those that are near the samples across it."""
    values = reference.end_scores[:, 1]
    # Each half of the samples is divided among the thresholds in order, so that as many samples
    # cross a threshold upward as downward.
    strata = 2 * _THRESHOLD_COUNT * values.argsort(kind="stable").argsort() // len(values)
    thresholds = _compute_thresholds(values)[strata % _THRESHOLD_COUNT]
    is_correct = reference.end_predictions == reference.end_labels
    parts = []
    for distances, pair in _list_pools(reference, thresholds):
        if pair in pairs:
            is_near = distances.is_within_percentile(percentile)
            selected = np.flatnonzero(is_near & is_correct[distances.queries])
            maps = np.full(len(selected), pairs.index(pair))
            parts.append(attach_neighbors(distances, selected, pair, k, maps))
    boundary = BoundarySamples.concatenate(parts)
    return replace(boundary, threshold=thresholds[boundary.indices])


def find_input_partners(reference: ReferenceData, k: int) -> BoundarySamples:
    """Return every input, with the threshold that is nearest to halfway toward the median."""
    values = reference.start_scores[:, 1]
    candidates = np.insert(_compute_thresholds(reference.end_scores[:, 1]), 0, 0)
    thresholds = candidates[np.abs(values[:, None] / 2 - candidates).argmin(axis=1)]
    boundary = BoundarySamples.concatenate(
        [
            attach_neighbors(pool, np.arange(len(pool.queries)), pair, k, pool.queries)
            for pool, pair in _list_pools(reference, thresholds)
        ]
    )
    return replace(boundary, threshold=thresholds[boundary.indices])


def _compute_thresholds(values: np.ndarray) -> np.ndarray:
    """Divide the range of `values` evenly, with values on both sides of each threshold.

    An interval counts by its width, times the number of values beyond it as seen from the median.
    """
    distinct, counts = np.unique(values, return_counts=True)
    below_counts = counts.cumsum()[:-1]
    weights = np.diff(distinct) * np.minimum(below_counts, len(values) - below_counts)
    cumulative = np.insert(weights.cumsum(), 0, 0)
    # An irrational offset keeps the thresholds off the values of a model with discrete outputs.
    quantiles = (np.arange(_THRESHOLD_COUNT) + _GOLDEN_RATIO / 3) / _THRESHOLD_COUNT
    thresholds = np.interp(quantiles * cumulative[-1], cumulative, distinct).astype(values.dtype)
    return np.minimum(thresholds, np.nextafter(distinct[-1], distinct[0]))


def _list_pools(
    reference: ReferenceData, thresholds: np.ndarray
) -> Iterator[tuple[PairwiseDistances, ClassPair]]:
    """Yield the distances from the samples of each threshold and class to the other class."""
    starts, ends = reference.start_scores[:, 1], reference.end_scores[:, 1]
    distances = PairwiseDistances(reference, np.arange(len(starts)), np.arange(len(ends)))
    distances = distances.cache_matrix()
    for threshold in np.unique(thresholds):
        for original in (0, 1):
            queries = np.flatnonzero((thresholds == threshold) & ((starts > threshold) == original))
            pool = np.flatnonzero((ends > threshold) != original)
            if len(queries) and len(pool):
                yield distances.restrict(queries, pool), (original, 1 - original)
