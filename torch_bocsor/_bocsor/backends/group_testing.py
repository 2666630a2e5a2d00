"""Find the features whose effect the gradient misses, by swapping many features at once.

A feature may act through a threshold, a rounding or a `detach`. A sample of single swaps would
rarely meet it among thousands of features, but it affects every set of features that contains it.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._bocsor.backends.differentiable import TorchBackend
from torch_bocsor._bocsor.backends.gradient import (
    GradientBackend,
    assign_parts,
    draw_hash_multipliers,
)
from torch_bocsor._bocsor.neighbors.boundary import BoundarySamples
from torch_bocsor._bocsor.points import Counterfactuals, Points
from torch_bocsor._data.groups import FeatureGroups
from torch_bocsor._utils.memory import get_batch_memory_budget

_MAX_LEAF_SIZE = 8
"""A set of this many features is swapped exactly, rather than bisected further."""


class PartResiduals(NamedTuple):
    """How the exact margin drops of random parts differ from their estimates."""

    by_feature: Tensor
    """Shape (2, features): sums over the parts that held a feature, of the centred residuals and of
    their centred magnitudes. The first detects a weak bias, and the second rare jumps."""
    by_sample: Tensor
    """Shape (samples,): the sum of the residuals over the parts of a partition."""


def compute_part_residuals(
    backend: GradientBackend,
    batch: Counterfactuals,
    groups: FeatureGroups,
    drops: Tensor,
    part_count: int,
    partition_count: int,
    seed: int,
) -> PartResiduals:
    """Swap each part of random partitions of the groups, given their estimated `drops`."""
    model = backend.exact.model
    multipliers = draw_hash_multipliers(backend.reference, batch, partition_count, seed)
    # Groups that are evaluated exactly anyway are in no part, so they cannot mask other groups.
    is_estimated = (~backend.find_exact_groups(groups)).to(drops.dtype)
    by_group, residual_sums = drops.new_zeros(2, len(groups)), []
    mixture_count = part_count * partition_count
    sample_bytes = 4 * mixture_count * backend.reference.feature_count * model.dtype.itemsize
    size = max(1, get_batch_memory_budget(model.device) // sample_bytes)
    for first in range(0, len(batch), size):
        samples = slice(first, first + size)
        points = batch.points[samples]
        parts = assign_parts(model.arange(len(groups)), multipliers[samples].flatten(), part_count)
        masks = drops.new_zeros(len(parts), part_count, len(groups))
        masks.scatter_(1, parts[:, None], is_estimated.expand(len(parts), 1, -1))
        masks = masks.view(len(points), mixture_count, -1)
        estimates = (masks @ drops[samples, :, None])[..., 0]  # (samples, mixtures)

        is_swapped = groups.broadcast_to_features(masks.flatten(0, 1)).view(*masks.shape[:2], -1)
        t = points.t[:, None, None]
        margins = backend.exact.evaluate_mixtures(points, torch.addcmul(t, is_swapped, -t))
        residuals = (batch.margin[samples, None] - margins - estimates).nan_to_num_(0, 0, 0)
        residual_sums.append(residuals.sum(dim=1) / partition_count)
        residuals -= residuals.mean(dim=1, keepdim=True)
        magnitudes = residuals.abs() - residuals.abs().mean(dim=1, keepdim=True)
        by_group += torch.stack([residuals, magnitudes]).flatten(1) @ masks.flatten(0, 1)
    return PartResiduals(groups.broadcast_to_features(by_group), torch.cat(residual_sums))


def find_gradient_free_features(
    backend: TorchBackend, boundary: BoundarySamples, has_zero_gradient: Tensor
) -> list[int]:
    """Return the features that affect the margin but have no gradient.

    They would score exactly 0. `has_zero_gradient` marks the candidates, from a few samples. All
    segments are tested, since a feature may pass its threshold in only a few of them.
    """
    is_candidate = has_zero_gradient.cpu().numpy()
    if backend.is_feature_used is not None:
        is_candidate = is_candidate & backend.is_feature_used
    if not is_candidate.any():
        return []
    points = _select_affected(backend, _get_midpoints(backend, boundary), is_candidate.nonzero()[0])
    # Behind a ReLU or max pooling, a gradient is zero only in some samples.
    for chunk in _split_points(backend, points):
        is_candidate = is_candidate & ~backend.compute_gradients(chunk)[1].any(dim=0).cpu().numpy()
    return bisect_features(backend, points, is_candidate.nonzero()[0])


def bisect_features(backend: TorchBackend, points: Points, features: np.ndarray) -> list[int]:
    """Return a small superset of the `features` that affect the margin on any of the segments."""
    if not len(features) or not len(points := _select_affected(backend, points, features)):
        return []
    if len(features) <= _MAX_LEAF_SIZE:
        return features.tolist()
    halves = np.array_split(features, 2)
    return [feature for half in halves for feature in bisect_features(backend, points, half)]


def _select_affected(backend: TorchBackend, points: Points, features: np.ndarray) -> Points:
    """Return the points whose margin changes as `features` move from one end to the other."""
    if not len(points):
        return points
    fractions = points.t.new_full((2, 1, 1, backend.reference.feature_count), 0.5)
    fractions[0, ..., features], fractions[1, ..., features] = 0, 1
    # Two calls of the same shape round identically, so features without effect give exactly 0.
    changes = [
        backend.evaluate_mixtures(chunk, fractions[1])
        - backend.evaluate_mixtures(chunk, fractions[0])
        for chunk in _split_points(backend, points)
    ]
    return points[torch.cat(changes)[:, 0].abs() > backend.reference.rounding_error]


def _get_midpoints(backend: TorchBackend, boundary: BoundarySamples) -> Points:
    """Return the midpoint of each sample's first segment, once for both of its directions."""
    reference, model = backend.reference, backend.model
    ends = np.column_stack([boundary.indices, boundary.partners[:, 0]])
    keys = np.sort(ends, axis=1) if reference.starts is reference.ends else ends
    distinct = np.unique(keys, axis=0, return_index=True)[1]
    fields = np.stack([*ends.T, boundary.original_class, boundary.counterfactual_class])
    start, end, *classes = torch.as_tensor(fields[:, distinct], device=model.device)
    return Points(start, end, torch.full_like(start, 0.5, dtype=model.dtype), *classes)


def _split_points(backend: TorchBackend, points: Points) -> list[Points]:
    point_bytes = 4 * backend.reference.feature_count * backend.model.dtype.itemsize
    size = max(1, get_batch_memory_budget(backend.model.device) // point_bytes)
    return [points[first : first + size] for first in range(0, len(points), size)]
