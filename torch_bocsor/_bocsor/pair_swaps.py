"""How each sample's margin changes when one feature takes the value that its partner has.

These swaps start at the sample itself rather than at a counterfactual, so they use no label.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._bocsor.backends.base import Backend, ExactBackend
from torch_bocsor._bocsor.backends.differentiable import GradientUnavailableError, TorchBackend
from torch_bocsor._bocsor.backends.gradient import GradientBackend, has_no_gradient
from torch_bocsor._bocsor.backends.group_testing import bisect_features
from torch_bocsor._bocsor.backends.secant import GridPointCache
from torch_bocsor._bocsor.backends.selection import JobSize, run_with_fallback
from torch_bocsor._bocsor.counterfactuals import split_into_batches
from torch_bocsor._bocsor.points import Counterfactuals, GridPoints
from torch_bocsor._bocsor.reference import BackendInputs
from torch_bocsor._bocsor.settings import Method
from torch_bocsor._model.runner import ModelRunner
from torch_bocsor._model.targets import Labels

_MIDPOINT, _SAMPLE = 1, 2
"""Grid indices on the segment from a partner to its sample, which has a single step."""


def compute_pair_swaps(
    model: ModelRunner,
    samples: Tensor,
    labels: Labels,
    partners: np.ndarray,
    classes: np.ndarray,
    group_ids: np.ndarray,
    method: Method,
) -> Tensor:
    """Return the drop of each class's margin over ``classes[0]``: (classes - 1, samples, features).

    `labels` only tell the backend how to read the model's outputs.
    """

    def swap_all_classes(exact: ExactBackend) -> Tensor:
        swaps = [_PairSwaps(exact, partners, classes[0], other) for other in classes[1:]]
        return torch.stack([item.compute_drops(group_ids, method) for item in swaps])

    inputs = BackendInputs(model, samples, samples, labels, 1, False, None, None)
    return run_with_fallback(swap_all_classes, method, inputs)


class _PairSwaps:
    """The swaps for the margin of one class over another."""

    def __init__(self, exact: ExactBackend, partners: np.ndarray, base: int, other: int) -> None:
        self._exact = exact
        fill = partial(np.full, len(partners))
        self._grid_points = {
            index: GridPoints(partners, np.arange(len(partners)), *map(fill, (index, base, other)))
            for index in (_MIDPOINT, _SAMPLE)
        }

    def compute_drops(self, group_ids: np.ndarray, method: Method) -> Tensor:
        exact, drops = self._exact, None
        if isinstance(exact, TorchBackend):
            job = JobSize(exact, len(exact.reference.ends), len(exact.get_groups(group_ids)))
            if method == "gradient" or (method == "auto" and job.prefers_gradients()):
                drops = self._estimate_drops(exact, group_ids)
        drops = self._evaluate_drops(exact, _SAMPLE, group_ids) if drops is None else drops
        # A feature that never moves the margin by more than rounding has no effect.
        return drops.mul_(drops.abs().amax(dim=0) > exact.reference.rounding_error)

    def _estimate_drops(self, exact: TorchBackend, group_ids: np.ndarray) -> Tensor | None:
        """Return gradient × difference, or None if the model has no useful gradient.

        The gradient at the midpoint does not change when sample and partner exchange a feature. So
        its error has mean 0 for an irrelevant feature, and costs power rather than validity.
        """
        exact.model.state_guard.enable_rnn_gradients()
        backend = GradientBackend(exact, GridPointCache(exact))
        try:
            drops = self._evaluate_drops(backend, _MIDPOINT, group_ids).mul_(2)
        except GradientUnavailableError:
            return None
        if 2 * int(has_no_gradient(drops).sum()) > len(drops):
            return None
        is_candidate = (drops.abs().amax(dim=0) == 0).cpu().numpy()
        if exact.is_feature_used is not None:
            is_candidate &= exact.is_feature_used
        midpoints = exact.reference.upload_points(self._grid_points[_MIDPOINT])
        if hidden := bisect_features(exact, midpoints, np.flatnonzero(is_candidate)):
            is_hidden = np.isin(group_ids, group_ids[hidden])
            ids = np.unique(np.where(is_hidden, group_ids, -1), return_inverse=True)[1]
            exact_drops = self._evaluate_drops(exact, _SAMPLE, ids)
            drops = torch.where(torch.as_tensor(is_hidden).to(drops.device), exact_drops, drops)
        return drops

    def _evaluate_drops(self, backend: Backend, grid_index: int, group_ids: np.ndarray) -> Tensor:
        """Set each group back to the partner's value, from the points at `grid_index`."""
        reference, grid_points = backend.reference, self._grid_points[grid_index]
        points = reference.upload_points(grid_points)
        scores = self._exact.evaluate_points(points)
        margin = points.compute_margins(scores[:, None])[:, 0]
        unused = np.zeros(len(points), dtype=bool)
        batches = Counterfactuals(
            grid_points.end, grid_points, points, scores, margin, margin, unused, unused
        )
        drops = reference.ends.new_zeros(reference.ends.shape, dtype=reference.model.dtype)
        for batch, groups in split_into_batches(backend, batches, group_ids[None]):
            if isinstance(backend, GradientBackend):
                by_group = backend.estimate_margin_drops(batch, groups)
            else:
                by_group = backend.evaluate_swaps(batch, groups, unused[: len(batch)]).margin_drops
            rows = slice(batch.boundary_index[0], batch.boundary_index[-1] + 1)
            drops[rows] = groups.broadcast_to_features(by_group).to(drops.device)
        backend.raise_deferred_errors()
        return drops.nan_to_num_(0, 0, 0)
