"""Survey sampling for the audit: estimate a map's error from a few features of a few samples."""

from typing import NamedTuple

import numpy as np

_UNIFORM_FRACTION = 0.25
"""The fraction of the draws that is spread over all features, however small they seem."""
_MIN_BIAS_RATIO = 3
"""A squared mean counts as bias where it exceeds this multiple of its sampling variance."""


class SquaredMean(NamedTuple):
    """The parts of a squared mean. A bias stays in it, while noise shrinks with the population."""

    bias: np.ndarray
    noise: np.ndarray
    undetectable_bias: np.ndarray
    """A further squared bias that the sample is too small to rule out."""

    @property
    def total(self) -> np.ndarray:
        return self.bias + self.noise


def sample_stratified_indices(population_size: int, size: int) -> np.ndarray:
    """Return about `size` spread-out indices, in pairs: the two directions of a segment."""
    if population_size <= size:
        return np.arange(population_size)
    # A random pair from each stratum, since a fixed stride could alias with the data's order.
    edges = np.linspace(0, population_size // 2, size // 2 + 1).astype(np.int64)
    firsts = 2 * np.random.default_rng(0).integers(edges[:-1], edges[1:])
    return np.column_stack([firsts, firsts + 1]).ravel()


def sample_proportional_to_size(
    sizes: np.ndarray, count: int, certain: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the `certain` indices and `count` others, and return their inclusion probabilities."""
    weights = _mix_with_uniform(sizes)
    is_certain = np.zeros(len(sizes), dtype=bool)
    is_certain[certain] = True
    total_count = min(count + int(is_certain.sum()), len(sizes))
    while True:
        others = np.flatnonzero(~is_certain)
        remaining_count = total_count - (len(sizes) - len(others))
        probabilities = weights[others].astype(float)
        probabilities *= remaining_count / (probabilities.sum() or 1)
        if not (probabilities >= 1).any():
            break
        is_certain[others[probabilities >= 1]] = True

    # Even strides through the others, sorted by size, represent each range of sizes. Sorting
    # 16-bit logarithms takes linear time, where floats would dominate the audit on a GPU.
    keys = (16 * np.log2(np.maximum(probabilities, 1e-30))).astype(np.int16)
    order = np.argsort(keys, kind="stable")
    drawn = order[np.searchsorted(probabilities[order].cumsum(), np.arange(remaining_count) + 0.5)]
    indices = np.concatenate([np.flatnonzero(is_certain), others[drawn]])
    return indices, np.concatenate([np.ones(len(indices) - len(drawn)), probabilities[drawn]])


def sample_with_replacement(
    sizes: np.ndarray, shape: tuple[int, int], excluded: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Draw an array of indices, with weights that make each row's weighted sum estimate a total."""
    probabilities = _mix_with_uniform(sizes).astype(float)
    probabilities[excluded] = 0
    if not probabilities.any():
        return np.zeros(shape, dtype=np.int64), np.zeros(shape)
    probabilities /= probabilities.sum()
    indices = np.random.default_rng(0).choice(len(sizes), size=shape, p=probabilities)
    return indices, 1 / (shape[1] * probabilities[indices])


def _mix_with_uniform(sizes: np.ndarray) -> np.ndarray:
    return (1 - _UNIFORM_FRACTION) * sizes / (sizes.sum() or 1) + _UNIFORM_FRACTION / len(sizes)


def estimate_squared_mean(
    mean: np.ndarray, variance: np.ndarray, sample_count: int, population_size: float
) -> SquaredMean:
    """Estimate each column's squared mean over a population, from the moments of a sample.

    `variance` is without Bessel's correction.
    """
    if population_size == 1 or sample_count == 1:  # each sample has a map of its own
        return SquaredMean(np.zeros_like(mean), mean**2 + variance, np.zeros_like(mean))
    unsampled_fraction = max(1 - sample_count / population_size, 0)
    noise = unsampled_fraction * variance * sample_count / (sample_count - 1)
    bias = np.maximum(mean**2 - _MIN_BIAS_RATIO * noise / sample_count, 0)
    # A bias too weak to be detected is assumed to be as large as the noise that remains.
    return SquaredMean(bias, 2 * noise / population_size, noise / sample_count)
