"""The dense backend, which runs the whole model on every swap, and its separable variant."""

from functools import cached_property
from time import perf_counter

import torch
from torch import Tensor

from torch_bocsor._bocsor.backends.base import UnsupportedModelError
from torch_bocsor._bocsor.backends.differentiable import NominalCosts, TorchBackend
from torch_bocsor._bocsor.points import Counterfactuals, Points
from torch_bocsor._bocsor.reference import BackendInputs
from torch_bocsor._bocsor.settings import METHODS
from torch_bocsor._data.groups import FeatureGroups
from torch_bocsor._model.cost_model import estimate_seconds_per_row
from torch_bocsor._model.interface import EstimatorBase
from torch_bocsor._utils.memory import retry_on_out_of_memory

_MAX_SCATTERED_GROUP_SIZE = 16
_MIN_SEPARABLE_FEATURE_COUNT = 65
"""With fewer features, running the whole model is as fast."""
_MAX_SUM_COUNT = 2**19
"""The number of sums that are computed at once, which must stay in cache."""


class DenseBackend(TorchBackend):
    """Applies to every model. The activations are the samples themselves."""

    name = "dense"
    methods = METHODS

    def evaluate_selected_swaps(
        self, points: Points, groups: FeatureGroups, point_indices: Tensor, group_indices: Tensor
    ) -> Tensor:
        start, point = self.reference.interpolate(points)
        return self._run_swaps(start, point, points.start, groups, point_indices, group_indices)

    def _compute_swapped_scores(self, batch: Counterfactuals, groups: FeatureGroups) -> Tensor:
        start, point = self.reference.interpolate(batch.points)
        scores = batch.scores[:, None].repeat(1, len(groups), 1)
        changes_input = groups.sum_by_group((start != point).to(point.dtype)) > 0
        swaps = changes_input.nonzero(as_tuple=True)
        scores[swaps] = self._run_swaps(start, point, batch.points.start, groups, *swaps)
        self.raise_deferred_errors()
        return scores

    def _encode_samples(self, samples: Tensor) -> Tensor:
        return samples

    def _forward_activations(self, activations: Tensor, sample_indices: Tensor) -> Tensor:
        return self.model(activations, sample_indices)

    @retry_on_out_of_memory
    def _run_swaps(
        self,
        start: Tensor,
        point: Tensor,
        sample_indices: Tensor,
        groups: FeatureGroups,
        point_indices: Tensor,
        group_indices: Tensor,
    ) -> Tensor:
        """Return the scores of each indexed `point`, with its indexed group set to `start`."""
        scores = point.new_empty(len(point_indices), self.reference.class_count)
        for first in range(0, len(point_indices), self.batch_size):
            batch = slice(first, first + self.batch_size)
            rows, group = point_indices[batch], group_indices[batch]
            # The model may have written anywhere in the buffer. Refilling it costs as much as
            # detecting such writes would, and needs no synchronisation with the device.
            inputs = torch.index_select(point, 0, rows, out=self._get_batch_buffer(len(rows)))
            if groups.max_size <= _MAX_SCATTERED_GROUP_SIZE:
                features = groups.padded_indices[group]  # (swaps, max_size)
                inputs.scatter_(1, features, start[rows[:, None], features])
            else:
                is_swapped = groups.group_ids == group[:, None]  # (swaps, features)
                torch.where(is_swapped, start.index_select(0, rows), inputs, out=inputs)
            scores[batch] = self._convert_to_scores(self.model(inputs, sample_indices[rows]))
        return scores


class SeparableBackend(DenseBackend):
    """Applies to an estimator that starts with sums of one term per feature, affine or not.

    It searches as the dense backend does, and runs only the estimator's head on the swaps.
    """

    name = "fast"
    methods = TorchBackend.methods
    is_batched = False

    def __init__(self, inputs: BackendInputs) -> None:
        estimator, feature_count = inputs.model.forward_func, inputs.ends.shape[1]
        separable = estimator.separable if isinstance(estimator, EstimatorBase) else None
        if separable is None or feature_count < _MIN_SEPARABLE_FEATURE_COUNT:
            raise UnsupportedModelError
        self._separable = separable
        self._width = separable.width
        self._chunk_size = max(1, _MAX_SUM_COUNT // self._width)
        self.is_feature_used = separable.get_used_features(feature_count)
        self.reason = (
            f"the model reads its input only through {self._width:,} sums over "
            f"{feature_count:,} features"
        )
        super().__init__(inputs)

    @cached_property
    def costs(self) -> NominalCosts:
        return super().costs._replace(swap=estimate_seconds_per_row(self._run_head))

    def measure_swap_seconds(self) -> float:
        start_time = perf_counter()
        self._run_head(self._chunk_size).cpu()
        return (perf_counter() - start_time) / self._chunk_size

    def _compute_swapped_scores(self, batch: Counterfactuals, groups: FeatureGroups) -> Tensor:
        start, point = self.reference.interpolate(batch.points)
        chunks = [
            slice(first, min(first + self._chunk_size, len(groups)))
            for first in range(0, len(groups), self._chunk_size)
        ]
        group_ids = groups.group_ids.cpu().numpy()
        sums = self._separable.compute_swapped_sums(start, point, group_ids, chunks)
        scores = point.new_empty(len(batch), len(groups), self.reference.class_count)
        for sample_scores in scores:
            for chunk in chunks:
                sample_scores[chunk] = self._convert_to_scores(self._separable.head(next(sums)))
        return scores

    def _run_head(self, swap_count: int) -> Tensor:
        """Run the head on dummy sums, which are written as often as real ones."""
        dtype, device = self.model.dtype, self.model.device
        sums = torch.zeros(swap_count, self._width, dtype=dtype, device=device)
        return self._separable.head(sums.add(0).clone())
