"""Audit the gradient backend against exact swaps, and refine it until its map is accurate."""

from dataclasses import dataclass, replace
from math import sqrt
from typing import NamedTuple

import numpy as np

from torch_bocsor._bocsor.backends.differentiable import GradientUnavailableError, TorchBackend
from torch_bocsor._bocsor.backends.error_estimation import (
    AuditResult,
    AuditSize,
    estimate_error,
    sample_counterfactuals,
)
from torch_bocsor._bocsor.backends.gradient import NODE_COUNT, GradientBackend, has_no_gradient
from torch_bocsor._bocsor.backends.group_testing import find_gradient_free_features
from torch_bocsor._bocsor.backends.secant import GridPointCache
from torch_bocsor._bocsor.counterfactuals import find_counterfactuals
from torch_bocsor._bocsor.selectors import Selection
from torch_bocsor._bocsor.settings import Settings

_MAX_UNEXPLAINED_FRACTION = 0.05
_MAX_ROUNDS = 4
_CHECKED_SEARCH_COUNT = 6
_PART_COUNTS = (8, 32, 128)
"""The successive refinements of `GradientBackend.part_count`."""
_REFINEMENT_TARGET = 0.9
"""A refinement aims at this fraction of the limit, since its estimate may be too low."""
_MIN_REFINEMENT_GAIN = 1.15
"""Integration is abandoned when a refinement divides the error by less than this."""


class AuditLimits(NamedTuple):
    max_error: float
    max_evaluation_count: float
    """The most model evaluations that one further estimate may take."""
    max_gradient_count: float
    """The most gradients per sample that the audited backend may take."""


def get_initial_size(boundary_size: int) -> AuditSize:
    """Return the size of the first estimate, which grows with the root of the job's size."""
    sample_count = min(boundary_size, max(16, min(64, round(1.2 * sqrt(boundary_size)))))
    # Fewer samples need a second partition each, to single out one feature among thousands.
    partition_count = 1 if sample_count >= 22 else 2
    return AuditSize(sample_count, 7 if sample_count > 8 else 4, 4, 4, partition_count)


def audit_gradients(
    exact: TorchBackend, selection: Selection, settings: Settings, limits: AuditLimits
) -> AuditResult:
    """Configure a gradient backend whose estimated error is within `limits`, if that is possible.

    Raises `GradientUnavailableError` if the model has no gradient in most samples.
    """
    exact.model.state_guard.enable_rnn_gradients()
    audit = _Audit(selection, settings, limits)
    size = get_initial_size(len(selection.boundary))
    backend = audit.configure_search(exact, size.sample_count)
    backend = audit.add_gradient_free_features(backend, size.sample_count)
    result = audit.estimate_error(backend, size)

    # An estimate can be off by a factor of 2, so a borderline one is repeated with more swaps.
    sample_count = min(len(selection.boundary), 8 * size.sample_count // 3)
    extended, largest = (AuditSize(sample_count, count, 4) for count in (10, 48))
    is_borderline = result.pessimistic_error > limits.max_error / 2
    for larger_size in filter(audit.is_affordable, (extended, largest)):
        if is_borderline and not _suspects_hidden_features(result):
            result = audit.estimate_error(backend, larger_size)
        size, is_borderline = larger_size, result.error > limits.max_error

    # The remedies, cheapest first. They are checked with the largest affordable size.
    if _suspects_hidden_features(result):
        result = audit.add_hidden_features(result)
    if settings.method == "gradient":  # the user has chosen speed over accuracy
        return result
    result = audit.add_inaccurate_features(result, size)
    return audit.integrate_gradients(result, size)


def _suspects_hidden_features(result: AuditResult) -> bool:
    return bool(result.hidden_features) or result.unexplained_fraction > _MAX_UNEXPLAINED_FRACTION


@dataclass(frozen=True)
class _Audit:
    """The steps of an audit, each of which returns a new backend or result."""

    selection: Selection
    settings: Settings
    limits: AuditLimits

    def is_affordable(self, size: AuditSize) -> bool:
        return size.evaluation_count <= self.limits.max_evaluation_count

    def estimate_error(
        self, backend: GradientBackend, size: AuditSize, seed: int = 0
    ) -> AuditResult:
        return estimate_error(backend, self.selection, self.settings, size, seed)

    def configure_search(self, exact: TorchBackend, sample_count: int) -> GradientBackend:
        """Return a backend that uses the secant search if that is faster and finds the same."""
        backend = GradientBackend(exact, GridPointCache(exact))
        is_grid_cheap = exact.reference.steps * exact.costs.point <= exact.costs.gradient
        # One wrong counterfactual in twenty would cost the 0/1 count too many crossings.
        if is_grid_cheap or not self.settings.scorer.is_graded:
            return backend
        secant = replace(backend, uses_secant=True)
        by_secant = sample_counterfactuals(secant, self.selection, sample_count)
        if not len(by_secant):
            return backend
        by_secant = by_secant[:: max(1, len(by_secant) // _CHECKED_SEARCH_COUNT)]
        by_grid = find_counterfactuals(exact, self.selection.boundary, by_secant.boundary_index)
        agrees = np.array_equal(by_secant.grid_points.to_array(), by_grid.grid_points.to_array())
        return secant if agrees else backend

    def add_gradient_free_features(
        self, backend: GradientBackend, sample_count: int
    ) -> GradientBackend:
        """Swap exactly the features that affect the output and would otherwise score 0."""
        counterfactuals = sample_counterfactuals(backend, self.selection, sample_count)
        if not len(counterfactuals):
            return backend
        gradients = backend.get_gradients(counterfactuals)
        if 2 * int(has_no_gradient(gradients).sum()) > len(gradients):
            raise GradientUnavailableError("its gradient at the boundary is zero or not finite")
        has_zero_gradient = gradients.nan_to_num(0).abs_().amax(dim=0) == 0
        boundary = self.selection.boundary
        features = find_gradient_free_features(backend.exact, boundary, has_zero_gradient)
        return backend.add_exact_features(features)

    def add_hidden_features(self, result: AuditResult) -> AuditResult:
        """Swap hidden features exactly, until a larger group test finds no more of them."""
        for seed in range(1, _MAX_ROUNDS + 1):
            backend = result.backend.add_exact_features(result.hidden_features)
            sample_count = min(64, len(self.selection.boundary))
            size = AuditSize(sample_count, 12, max(16, 4 * len(result.hidden_features)), 32)
            if not self.is_affordable(size):
                return replace(result, backend=backend)
            result = self.estimate_error(backend, size, seed)
            if not result.hidden_features:
                return result
        return replace(result, backend=result.backend.add_exact_features(result.hidden_features))

    def add_inaccurate_features(self, result: AuditResult, size: AuditSize) -> AuditResult:
        """Swap exactly the few features that cause most of a failing error, if there are such."""
        for _ in range(_MAX_ROUNDS):
            if result.error <= self.limits.max_error or not result.inaccurate_features:
                break
            backend = result.backend.add_exact_features(result.inaccurate_features)
            result = self.estimate_error(backend, size)
        return result

    def integrate_gradients(self, result: AuditResult, size: AuditSize) -> AuditResult:
        """Reduce an error that is spread over many features, with ever finer integration."""
        max_error = target = self.limits.max_error
        for part_count in _PART_COUNTS:
            if result.error <= target or part_count * NODE_COUNT > self.limits.max_gradient_count:
                break
            refined = self.estimate_error(replace(result.backend, part_count=part_count), size)
            # With the diffuse error gone, single inaccurate features may stand out.
            refined = self.add_inaccurate_features(refined, size)
            if refined.error > max(max_error, result.error / _MIN_REFINEMENT_GAIN):
                break
            result, target = refined, _REFINEMENT_TARGET * max_error
        return result
