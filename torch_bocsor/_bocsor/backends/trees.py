"""The tree backend: a swap affects only the trees that test its feature on the way to a leaf."""

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._bocsor.backends.base import ExactBackend, UnsupportedModelError
from torch_bocsor._bocsor.points import Counterfactuals
from torch_bocsor._bocsor.reference import BackendInputs
from torch_bocsor._data.groups import FeatureGroups
from torch_bocsor._model.interface import EstimatorBase

_TIE_TOLERANCE = 1e-6
"""Class scores whose relative difference is smaller may differ only by rounding."""


class TreeBackend(ExactBackend):
    """The activations are the features that some tree splits on."""

    name = "trees"
    methods = ("auto", "exact")
    is_batched = False

    def __init__(self, inputs: BackendInputs) -> None:
        estimator, feature_count = inputs.model.forward_func, inputs.ends.shape[1]
        if not isinstance(estimator, EstimatorBase) or estimator.trees is None:
            raise UnsupportedModelError
        self._trees = estimator.trees
        self._columns = torch.as_tensor(self._trees.columns, device=inputs.model.device)
        self.is_feature_used = np.zeros(feature_count, dtype=bool)
        self.is_feature_used[self._trees.columns] = True
        used_count = self.is_feature_used.sum()
        self.reason = f"the trees split on {used_count:,} of {feature_count:,} features"
        super().__init__(inputs)

    def _compute_swapped_scores(self, batch: Counterfactuals, groups: FeatureGroups) -> Tensor:
        start, point = self._interpolate_activations(batch.points)
        column_groups = groups.group_ids[self._columns]
        *indices, outputs = self._trees.evaluate_swaps(start, point, column_groups.cpu().numpy())
        rows, group = (torch.as_tensor(index, device=point.device) for index in indices)
        scores = batch.scores[:, None].repeat(1, len(groups), 1)
        if not len(rows):
            return scores
        swapped_scores = self._convert_to_scores(outputs)

        if not self._trees.sums_are_exact:
            # These sums were updated leaf by leaf, so they round differently from the model's own.
            shifted = batch.points[rows].apply_thresholds(swapped_scores[:, None])
            near_ties = _find_near_ties(shifted[:, 0])
            for first in range(0, len(near_ties), self.batch_size):
                ties = near_ties[first : first + self.batch_size]
                is_swapped = column_groups == group[ties, None]
                inputs = torch.where(is_swapped, start[rows[ties]], point[rows[ties]])
                swapped_scores[ties] = self._convert_to_scores(self._trees.compute_outputs(inputs))
        scores[rows, group] = swapped_scores
        return scores

    def _encode_samples(self, samples: Tensor) -> Tensor:
        return self.model.to_device(samples.index_select(1, self._columns.to(samples.device)))

    def _forward_activations(self, activations: Tensor, sample_indices: Tensor) -> Tensor:
        return self._trees.compute_outputs(activations)


def _find_near_ties(scores: Tensor) -> Tensor:
    """Return the indices of the rows whose two highest scores are close."""
    best = scores.amax(dim=1, keepdim=True)
    is_close = best - scores <= _TIE_TOLERANCE * best.abs().clamp(min=1)
    return (is_close.sum(dim=1) > 1).nonzero().flatten()
