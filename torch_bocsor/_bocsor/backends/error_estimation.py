"""Estimate the error of a gradient backend's map, from a few hundred exact swaps.

Some features are swapped in every audited sample, which separates bias from noise that averages
out. Others are drawn anew for each sample, which covers the noise of many more features. An
estimate depends on the job alone, so it is the same for all ranks, batch sizes and runs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf, sqrt
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._bocsor.backends.gradient import ErrorBound, GradientBackend, has_no_gradient
from torch_bocsor._bocsor.backends.group_testing import compute_part_residuals
from torch_bocsor._bocsor.backends.sampling import (
    SquaredMean,
    estimate_squared_mean,
    sample_proportional_to_size,
    sample_stratified_indices,
    sample_with_replacement,
)
from torch_bocsor._bocsor.counterfactuals import find_counterfactuals, split_into_batches
from torch_bocsor._bocsor.points import Counterfactuals, SwapEffects
from torch_bocsor._bocsor.selectors import Selection
from torch_bocsor._bocsor.settings import Settings
from torch_bocsor._data.groups import FeatureGroups
from torch_bocsor._utils.memory import check_memory

MAX_RELATIVE_ERROR = 0.2
"""A map with this error still correlates 0.98 with the exact one."""
_MAX_FEATURE_ERROR = 0.03
"""The relative error of the map that one feature may cause without being reported."""
_MIN_DOMINANT_FRACTION = 0.03
_MISCLASSIFIED_FRACTION = 0.002
_MIN_ERROR_FACTOR = 0.01


class AuditSize(NamedTuple):
    sample_count: int
    feature_count: int
    """The number of features drawn for all samples together, and again for each on its own."""
    suspect_count: int
    """The number of features that are chosen by a group test."""
    part_count: int = 4
    partition_count: int = 1
    """That test swaps every part of this many random partitions of each sample's features."""

    @property
    def evaluation_count(self) -> int:
        swap_count = 2 * self.feature_count + self.suspect_count
        return self.sample_count * (swap_count + self.part_count * self.partition_count)


@dataclass(frozen=True)
class AuditResult:
    backend: GradientBackend
    """The audited backend, with its error bound calibrated."""
    error: float
    """The estimated |map − exact map| / |exact map|."""
    pessimistic_error: float = 0.0
    """The same, if the largest features have as much bias as this sample could fail to detect."""
    exact_fraction: float = 0.0
    """The fraction of all swaps that `backend` evaluates exactly."""
    unexplained_fraction: float = 0.0
    """A lower confidence bound on the fraction of the margin drop that the estimates miss."""
    inaccurate_features: tuple[int, ...] = ()
    """The audited features that each cause a large part of the error."""
    hidden_features: tuple[int, ...] = ()
    """Those of them whose estimates miss most of their effect, as behind a threshold."""


class _FeatureSample(NamedTuple):
    """The audited features. Their weights make a weighted sum estimate the sum over all."""

    indices: Tensor
    """Shape (samples, columns). The first columns hold the same features in every sample."""
    shared_weights: np.ndarray
    is_certain: np.ndarray
    """Which of those first columns represent only themselves."""
    own_weights: np.ndarray
    """Shape (samples, remaining columns)."""


class _AuditBatch(NamedTuple):
    counterfactuals: Counterfactuals
    groups: FeatureGroups
    drops: Tensor
    """The estimates, with shape (samples, groups)."""


def sample_counterfactuals(
    backend: GradientBackend, selection: Selection, sample_count: int
) -> Counterfactuals:
    """Find the counterfactuals of about `sample_count` boundary samples."""
    reference, model = backend.reference, backend.exact.model
    check_memory(
        4 * sample_count * reference.feature_count * model.dtype.itemsize,
        model.device,
        f"The audit of {sample_count} rows of {reference.feature_count:,} features",
        "Group the features with `feature_mask`, or reduce their number.",
    )
    indices = sample_stratified_indices(len(selection.boundary), sample_count)
    counterfactuals = find_counterfactuals(backend, selection.boundary, indices)
    backend.cache.pin_entries()  # the job itself needs these gradients again
    return counterfactuals


def estimate_error(
    backend: GradientBackend,
    selection: Selection,
    settings: Settings,
    size: AuditSize,
    seed: int = 0,
) -> AuditResult:
    """Compare estimated and exact swaps, and calibrate the backend's error bound on them."""
    sampled = sample_counterfactuals(backend, selection, size.sample_count)
    batches = [
        _estimate_batch(backend, *batch)
        for batch in split_into_batches(backend, sampled, settings.group_ids)
    ]
    if not (batches := [batch for batch in batches if len(batch.drops)]):
        return AuditResult(backend, error=0.0)
    counterfactuals = sampled
    indices = np.concatenate([batch.counterfactuals.boundary_index for batch in batches])
    if len(indices) < len(sampled):
        counterfactuals = sampled[np.searchsorted(sampled.boundary_index, indices)]
    estimator = _MapEstimator.create(selection, indices, size.sample_count, backend)

    def score_swaps(margin_drops: Tensor, restores_class: Tensor | None = None) -> Tensor:
        if not settings.scorer.needs_class_label(counterfactuals).any():
            restores_class = None
        elif restores_class is None:
            restores_class = margin_drops > counterfactuals.margin[:, None]
        effects = SwapEffects(margin_drops.clone(), restores_class)
        return settings.scorer.score_swaps(
            counterfactuals, effects, backend.reference.rounding_error
        )

    # The estimates of all features, with shape (samples, features).
    drops = torch.cat([groups.broadcast_to_features(drops) for _, groups, drops in batches])
    scores = score_swaps(drops)
    suspicion, unexplained_fraction = _run_group_test(backend, batches, size, seed)
    features = _draw_features(backend, batches[0].groups, scores, suspicion, size)

    # The exact swaps, with shape (samples, columns).
    exact_drops, restores_class = _evaluate_features(backend, batches, features.indices)
    error_bound = _calibrate_error_bound(backend, drops, features.indices, exact_drops)
    backend = replace(backend, error_bound=error_bound)
    is_exact, exact_fraction = _select_exact_swaps(backend, batches, features.indices, settings)
    exact_scores = score_swaps(exact_drops, restores_class)
    error, pessimistic_error = estimator.estimate_relative_errors(
        features, scores, exact_scores, is_exact
    )
    if unexplained_fraction > MAX_RELATIVE_ERROR:  # too much to be harmless, wherever it belongs
        error = max(error, unexplained_fraction)

    shared = features.indices[0, : len(features.shared_weights)]
    is_inaccurate, is_hidden = estimator.flag_features(drops, shared, exact_drops[:, : len(shared)])
    return AuditResult(
        backend,
        error,
        pessimistic_error=max(error, pessimistic_error),
        exact_fraction=exact_fraction + 1 - len(counterfactuals) / len(sampled),
        unexplained_fraction=unexplained_fraction,
        inaccurate_features=tuple(shared.cpu().numpy()[is_inaccurate].tolist()),
        hidden_features=tuple(shared.cpu().numpy()[is_hidden].tolist()),
    )


@dataclass(frozen=True)
class _MapEstimator:
    """Extrapolates from the audited samples to the map of all boundary samples."""

    pair_averager: Tensor | None
    """Shape (pairs, samples). None if each sample has a map of its own."""
    population_size: float
    """The number of pairs in the map."""

    @classmethod
    def create(
        cls, selection: Selection, indices: np.ndarray, drawn_count: int, backend: GradientBackend
    ) -> Self:
        if not selection.class_pairs:
            return cls(None, 1)
        # The errors of a segment's two directions often cancel, so the pair is the sampling unit.
        pairs = np.unique(indices // 2)
        is_member = torch.from_numpy(pairs[:, None] == indices // 2)
        averager = backend.exact.model.to_device(is_member) / 2
        return cls(averager, len(pairs) * max(len(selection.boundary) / drawn_count, 1))

    def estimate_squares(self, values: Tensor) -> SquaredMean:
        """Estimate the square of each column's entry in the map."""
        if self.pair_averager is not None:
            values = self.pair_averager @ values
        return estimate_squared_mean(*_compute_moments(values), len(values), self.population_size)

    def estimate_relative_errors(
        self, features: _FeatureSample, scores: Tensor, exact_scores: Tensor, is_exact: Tensor
    ) -> tuple[float, float]:
        """Return `AuditResult.error` and `AuditResult.pessimistic_error`."""
        estimated_scores = scores.gather(1, features.indices)
        residuals = torch.where(is_exact, 0, exact_scores - estimated_scores)
        weights, count = features.shared_weights, len(features.shared_weights)
        errors, exact, estimated = (
            self.estimate_squares(values[:, :count])
            for values in (residuals, exact_scores, estimated_scores)
        )
        squared_norm = self.estimate_squares(scores).total.sum()
        correction = (exact.total - estimated.total) @ weights
        squared_norm = max(squared_norm + correction, squared_norm / 4, np.finfo(np.float32).tiny)

        # The noise of the features that are not certain comes from each sample's own draws. Their
        # signs mean nothing across samples, so the mean is taken to be 0.
        own_squares = residuals[:, count:].square().cpu().numpy() * features.own_weights
        unit_count, variance = len(residuals), own_squares.sum(axis=1).mean()
        if self.pair_averager is not None:
            unit_count, variance = len(self.pair_averager), variance / 2
        own = estimate_squared_mean(0 * variance, variance, unit_count, self.population_size)
        certain_weights = weights * features.is_certain
        squared_error = errors.bias @ weights + errors.noise @ certain_weights + own.noise
        # A few certain features can dominate the map, with a bias that their noise conceals.
        concealed = errors.undetectable_bias @ certain_weights
        return sqrt(squared_error / squared_norm), sqrt((squared_error + concealed) / squared_norm)

    def flag_features(
        self, drops: Tensor, features: Tensor, exact_drops: Tensor
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return which features are inaccurate, and which hidden. See `AuditResult`."""
        # Single features are judged by their drops, since 0/1 scores are too sparse for that.
        columns = torch.cat([exact_drops - drops[:, features], exact_drops], dim=1)
        map_error, map_effect = self.estimate_squares(columns).total.reshape(2, -1)
        sample_error, sample_effect = columns.square().mean(dim=0).cpu().numpy().reshape(2, -1)
        is_inaccurate = map_error > _MAX_FEATURE_ERROR**2 * self.estimate_squares(drops).total.sum()
        is_missed = (map_error > map_effect / 2) & (sample_error > sample_effect / 2)
        return is_inaccurate, is_inaccurate & is_missed


def _estimate_batch(
    backend: GradientBackend, batch: Counterfactuals, groups: FeatureGroups
) -> _AuditBatch:
    drops = backend.estimate_margin_drops(batch, groups)
    # A sample without a gradient is evaluated exactly, so it adds no error and is not audited.
    if (lacks_gradient := has_no_gradient(drops).cpu().numpy()).any():
        batch, drops = batch[np.flatnonzero(~lacks_gradient)], drops[~lacks_gradient]
    if backend.exact_features is not None:
        swaps = backend.find_exact_groups(groups).expand_as(drops).nonzero(as_tuple=True)
        drops[swaps] = backend.evaluate_exact_swaps(batch, groups, *swaps).margin_drops[:, 0]
    return _AuditBatch(batch, groups, drops.nan_to_num_(0, 0, 0))


def _compute_moments(values: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of each column, on the host."""
    mean = values.mean(dim=0)
    variance = (values - mean).square_().mean(dim=0)  # many times faster than `var` on a CPU
    return tuple(torch.stack([mean, variance]).cpu().numpy())


def _run_group_test(
    backend: GradientBackend, batches: list[_AuditBatch], size: AuditSize, seed: int
) -> tuple[Tensor, float]:
    """Return two suspicion statistics for each feature, and the unexplained fraction."""
    parts = [
        compute_part_residuals(backend, *batch, size.part_count, size.partition_count, seed)
        for batch in batches
    ]
    suspicion = torch.stack([part.by_feature for part in parts]).sum(dim=0)
    suspicion[0].abs_()
    residuals = torch.cat([part.by_sample for part in parts]).cpu().numpy()
    estimates = torch.cat([batch.drops.sum(dim=1) for batch in batches]).cpu().numpy()
    exact_mean = (estimates + residuals).mean()
    lower_bound = residuals.mean() - 2 * residuals.std() / sqrt(len(residuals))
    return suspicion, float(lower_bound / exact_mean) if exact_mean > 0 else 0.0


def _draw_features(
    backend: GradientBackend,
    groups: FeatureGroups,
    scores: Tensor,
    suspicion: Tensor,
    size: AuditSize,
) -> _FeatureSample:
    """Draw the top suspects, any features that dominate the map, and others by their size."""
    representatives = groups.feature_indices[groups.offsets]  # one feature for each group
    suspects = suspicion[:, representatives].topk(min(size.suspect_count // 2, len(groups))).indices
    group_sizes = np.diff(groups.host_offsets)
    mean, variance = _compute_moments(scores if groups.is_identity else scores[:, representatives])
    multiplicity = group_sizes * ~backend.find_exact_groups(groups).cpu().numpy()
    squares = mean**2 * multiplicity
    dominant = np.flatnonzero(squares > _MIN_DOMINANT_FRACTION * squares.sum())
    certain = np.concatenate([suspects.flatten().cpu().numpy(), dominant])
    sizes = squares + variance * multiplicity
    shared, probabilities = sample_proportional_to_size(sizes, size.feature_count, certain)
    is_certain = probabilities == 1
    shape = (len(scores), size.feature_count)
    own, own_weights = sample_with_replacement(sizes, shape, excluded=shared[is_certain])
    drawn = np.hstack([np.broadcast_to(shared, (len(scores), len(shared))), own])
    return _FeatureSample(
        representatives[torch.as_tensor(drawn, device=scores.device)],
        shared_weights=group_sizes[shared] / probabilities,
        is_certain=is_certain,
        own_weights=group_sizes[own] * own_weights,
    )


def _split_by_batch(
    batches: list[_AuditBatch], features: Tensor
) -> Iterator[tuple[_AuditBatch, Tensor]]:
    return zip(batches, features.split([len(batch.drops) for batch in batches]), strict=True)


def _evaluate_features(
    backend: GradientBackend, batches: list[_AuditBatch], features: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the exact `SwapEffects` of the groups of (samples, columns) `features`."""
    drops, restores_class = [], []
    for (batch, groups, _), indices in _split_by_batch(batches, features):
        samples = backend.exact.model.arange(len(batch)).repeat_interleave(indices.shape[1])
        # Under another sample's mask, a feature may be in a group that the model ignores.
        group_indices = groups.group_ids[indices]
        is_used = group_indices < len(groups)
        effects = backend.evaluate_exact_swaps(
            batch, groups, samples, (group_indices * is_used).flatten()
        )
        assert effects.restores_class is not None
        drops.append(effects.margin_drops.view_as(indices).nan_to_num(0, 0, 0) * is_used)
        restores_class.append(effects.restores_class.view_as(indices) & is_used)
    backend.raise_deferred_errors()
    return torch.cat(drops), torch.cat(restores_class)


def _select_exact_swaps(
    backend: GradientBackend, batches: list[_AuditBatch], features: Tensor, settings: Settings
) -> tuple[Tensor, float]:
    """Return which audited swaps the backend evaluates exactly, and their fraction of all swaps."""
    masks, exact_count, swap_count = [], 0, 0
    for (batch, groups, drops), indices in _split_by_batch(batches, features):
        needs_class_label = settings.scorer.needs_class_label(batch)
        is_exact = backend.select_exact_swaps(batch, groups, drops, needs_class_label)
        swap_count += drops.numel()
        if is_exact is None:
            masks.append(torch.zeros_like(indices, dtype=torch.bool))
        else:
            masks.append(groups.broadcast_to_features(is_exact).gather(1, indices))
            exact_count += int(is_exact.count_nonzero())
    return torch.cat(masks), exact_count / swap_count


def _calibrate_error_bound(
    backend: GradientBackend, drops: Tensor, features: Tensor, exact_drops: Tensor
) -> ErrorBound:
    """Return twice the bound that covers nearly all crossings which the estimates get wrong.

    A margin lies anywhere within its step. So a swap crosses with a probability proportional to its
    drop, and is misclassified with one proportional to its error beyond the bound.
    """
    typical_drops = drops.square().mean(dim=0).sqrt()
    unit_bound = ErrorBound(typical_drops + typical_drops.mean() / 4, factor=1)
    estimates = drops.gather(1, features)
    scale = unit_bound.compute_bounds(estimates, features)
    if backend.exact_features is not None:  # their errors never reach the map
        scale[backend.exact_features[features]] = inf
    errors = ((exact_drops - estimates).abs() / scale).flatten().sort(descending=True)[0]
    allowance = _MISCLASSIFIED_FRACTION * (exact_drops.clamp(min=0) / scale).sum()
    # The least factor that the errors exceed by no more than the allowance in total.
    factors = (errors.cumsum(dim=0) - allowance) / torch.ones_like(errors).cumsum(dim=0)
    return replace(unit_bound, factor=max(2 * float(factors.max()), _MIN_ERROR_FACTOR))
