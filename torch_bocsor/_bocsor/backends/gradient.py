"""The gradient backend: gradient × delta approximates the swaps of an exact backend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._bocsor.backends.differentiable import TorchBackend
from torch_bocsor._bocsor.backends.secant import GridPointCache, search_by_secant
from torch_bocsor._bocsor.points import Counterfactuals, Segments, SwapEffects
from torch_bocsor._bocsor.reference import ReferenceData
from torch_bocsor._data.groups import FeatureGroups
from torch_bocsor._data.tensors import index_add_deterministic
from torch_bocsor._utils.memory import get_batch_memory_budget

NODE_COUNT = 4
"""The number of quadrature nodes along a swap, when gradients are integrated."""
_MAX_EXACT_GROUP_COUNT = 8
"""So few swaps are too large to approximate, and cheap to evaluate."""
_HASH_BITS = 31


@dataclass(frozen=True)
class ErrorBound:
    """How far the true margin drop of a swap may lie from its estimate. The audit calibrates it."""

    typical_drops: Tensor
    """Shape (features,)."""
    factor: float

    def compute_bounds(self, drops: Tensor, features: Tensor) -> Tensor:
        return self.factor * (drops.abs() + self.typical_drops[features])

    def find_uncertain_swaps(
        self, batch: Counterfactuals, drops: Tensor, features: Tensor
    ) -> Tensor:
        """Return which of the (samples, features) swaps may be assigned to the wrong class."""
        remaining_margins = batch.margin[:, None] - drops
        # With more than two classes, a third class may win after any swap that crosses.
        if batch.scores.shape[1] == 2:
            remaining_margins.abs_()
        return remaining_margins <= self.compute_bounds(drops, features)


@dataclass(frozen=True)
class GradientBackend:
    """A `Backend` that estimates most swaps, and evaluates the rest on `exact`.

    The audit chooses the fields that have defaults.
    """

    exact: TorchBackend
    cache: GridPointCache
    uses_secant: bool = False
    """Whether the search assumes that a segment crosses the boundary only once."""
    part_count: int = 0
    """If not 0, gradients are integrated along the swaps, in this many random parts."""
    exact_features: Tensor | None = None
    """A mask of the features whose effect the gradient misses, which are swapped exactly."""
    error_bound: ErrorBound | None = None

    max_swap_count = inf  # an estimated swap needs no model call

    @property
    def reference(self) -> ReferenceData:
        return self.exact.reference

    @property
    def max_block_size(self) -> float:
        if not self.uses_secant:
            return inf
        # The cache holds a block's gradients until its swaps are done.
        model = self.exact.model
        sample_bytes = self.reference.feature_count * model.dtype.itemsize
        return max(16, 2 * get_batch_memory_budget(model.device) // sample_bytes)

    def add_exact_features(self, features: Sequence[int]) -> Self:
        """Return a copy that also evaluates the swaps of `features` exactly."""
        if not features:
            return self
        is_listed = np.isin(np.arange(self.reference.feature_count), features)
        mask = torch.as_tensor(is_listed, device=self.exact.model.device)
        if self.exact_features is not None:
            mask |= self.exact_features
        # Such features usually make the margin jump, so that a segment may cross several times.
        return replace(self, exact_features=mask, uses_secant=False)

    def get_groups(self, ids: np.ndarray) -> FeatureGroups:
        return self.exact.get_groups(ids)

    def raise_deferred_errors(self) -> None:
        self.exact.raise_deferred_errors()

    def search_segments(self, segments: Segments) -> np.ndarray:
        if not self.uses_secant:
            return self.exact.search_segments(segments)
        self.cache.evict_unpinned()
        return search_by_secant(self.exact, self.cache, segments)

    def evaluate_swaps(
        self, batch: Counterfactuals, groups: FeatureGroups, needs_class_label: np.ndarray
    ) -> SwapEffects:
        drops = self.estimate_margin_drops(batch, groups)
        restores_class = drops > batch.margin[:, None] if needs_class_label.any() else None
        is_exact = self.select_exact_swaps(batch, groups, drops, needs_class_label)
        if is_exact is not None:
            swaps = is_exact.nonzero(as_tuple=True)
            effects = self.evaluate_exact_swaps(batch, groups, *swaps)
            drops[swaps] = effects.margin_drops[:, 0]
            if restores_class is not None:
                assert effects.restores_class is not None
                restores_class[swaps] = effects.restores_class[:, 0]
        return SwapEffects(drops, restores_class)

    def evaluate_exact_swaps(
        self, batch: Counterfactuals, groups: FeatureGroups, samples: Tensor, group_indices: Tensor
    ) -> SwapEffects:
        """Return the effects of pairs of a sample and a group, with shape (pairs, 1)."""
        scores = self.exact.evaluate_selected_swaps(batch.points, groups, samples, group_indices)
        points, margin = batch.points[samples], batch.margin[samples]
        return SwapEffects.from_scores(scores[:, None], points, margin, needs_class_label=True)

    def select_exact_swaps(
        self,
        batch: Counterfactuals,
        groups: FeatureGroups,
        drops: Tensor,
        needs_class_label: np.ndarray,
    ) -> Tensor | None:
        """Return a (samples, groups) mask of the swaps to evaluate exactly, or None for none."""
        is_whole_sample = has_no_gradient(drops) | (len(groups) <= _MAX_EXACT_GROUP_COUNT)
        if self.exact_features is None and not (needs_class_label.any() or is_whole_sample.any()):
            return None
        is_exact = is_whole_sample[:, None] | self.find_exact_groups(groups)
        if needs_class_label.any():
            assert self.error_bound is not None
            features = groups.feature_indices[groups.offsets]  # one feature represents each group
            is_uncertain = self.error_bound.find_uncertain_swaps(batch, drops, features)
            is_exact |= is_uncertain & torch.as_tensor(needs_class_label[:, None]).to(drops.device)
        return is_exact

    def find_exact_groups(self, groups: FeatureGroups) -> Tensor:
        """Return a mask of the groups that contain one of `exact_features`."""
        if self.exact_features is None:
            return torch.zeros_like(groups.offsets, dtype=torch.bool)
        return groups.sum_by_group(self.exact_features[None].to(self.exact.model.dtype))[0] > 0

    def estimate_margin_drops(self, batch: Counterfactuals, groups: FeatureGroups) -> Tensor:
        """Return the estimated drop of the margin for each swap, with shape (samples, groups)."""
        if self.part_count:
            gradients = self._integrate_gradients(batch, groups)
        else:
            gradients = self.get_gradients(batch)
        start, end = self.reference.gather_endpoints(batch.points)
        return groups.sum_by_group(end.sub_(start).mul_(gradients)).mul_(batch.points.t[:, None])

    def get_gradients(self, batch: Counterfactuals) -> Tensor:
        """Return the (samples, features) margin gradients at the counterfactuals."""
        if self.uses_secant:
            return self.cache.get_gradients(batch.grid_points)
        return self.exact.compute_gradients(batch.points)[1]

    def _integrate_gradients(self, batch: Counterfactuals, groups: FeatureGroups) -> Tensor:
        """Return each feature's mean gradient along its own swap, with shape (samples, features).

        The gradient at the counterfactual misses the kinks that a swap passes, as in max pooling.
        Moving one feature per pass would cost as much as exact swaps. So each pass moves one part
        of a random partition, whose features rarely interact, and reads the gradients of them all.
        """
        model, points = self.exact.model, batch.points
        multipliers = draw_hash_multipliers(self.reference, batch, NODE_COUNT, seed=0).flatten()
        totals = points.t.new_zeros(len(batch), self.reference.feature_count)
        chunk_size = max(2, get_batch_memory_budget(model.device) // (8 * totals[0].nbytes))
        # One pass for each combination of a sample, a node and a part.
        for passes in model.arange(len(multipliers) * self.part_count).split(chunk_size):
            partition, part = passes // self.part_count, passes % self.part_count
            sample, node = partition // NODE_COUNT, partition % NODE_COUNT
            parts = assign_parts(groups.group_ids, multipliers[partition], self.part_count)
            is_moved = (parts == part[:, None]).to(totals.dtype)  # (passes, features)
            progress = (node[:, None] + 0.5).to(totals.dtype) / NODE_COUNT
            fractions = points.t[sample, None] * (1 - progress * is_moved)
            gradients = self.exact.compute_mixture_gradients(points[sample], fractions)
            index_add_deterministic(totals, 0, sample, gradients.mul_(is_moved))
        return totals.div_(NODE_COUNT)


def has_no_gradient(drops: Tensor) -> Tensor:
    """Return which rows of estimated drops are all zero, or not all finite."""
    norms = torch.linalg.vector_norm(drops, dim=1)
    return (norms == 0) | ~norms.isfinite()


def draw_hash_multipliers(
    reference: ReferenceData, batch: Counterfactuals, count: int, seed: int
) -> Tensor:
    """Return (samples, count) odd multipliers, which depend on neither the batch nor the device."""
    size = (len(reference.starts), count)
    table = np.random.default_rng(seed).integers(2**_HASH_BITS, size=size) | 1
    return torch.as_tensor(table[batch.grid_points.start], device=reference.model.device)


def assign_parts(group_ids: Tensor, multipliers: Tensor, part_count: int) -> Tensor:
    """Return a random partition of the groups for each multiplier: (multipliers, features).

    This is multiply-shift hashing (Dietzfelbinger et al. 1997), so `part_count` is a power of 2.
    """
    shift = _HASH_BITS - (part_count.bit_length() - 1)
    hashes = multipliers[:, None] * (group_ids + 1)
    return hashes.bitwise_right_shift_(shift).bitwise_and_(part_count - 1)
