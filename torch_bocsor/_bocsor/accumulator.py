"""Sum the scores of the boundary samples, into maps and into the moments behind `statistic`."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._bocsor.backends.base import Backend, BackendInfo
from torch_bocsor._bocsor.neighbors.boundary import BoundarySamples
from torch_bocsor._bocsor.points import Counterfactuals
from torch_bocsor._bocsor.reference import ClassBalance, ReferenceData
from torch_bocsor._bocsor.selectors import Selection
from torch_bocsor._bocsor.settings import Settings
from torch_bocsor._data.groups import FeatureGroups
from torch_bocsor._data.tensors import index_add_deterministic, promote_to_float32, take_rows
from torch_bocsor._utils.memory import check_memory


@dataclass(frozen=True)
class ScoreTotals:
    """The sums over all boundary samples of a selection, or over one rank's shard."""

    selection: Selection
    maps: Tensor
    """Shape (maps, features)."""
    moments: Tensor
    """Shape (2, contrasts, features): the sums of the clusters' mean scores, and of squares."""
    has_counterfactual: np.ndarray
    has_nonzero_score: np.ndarray
    scores: Tensor
    counterfactuals: Tensor
    """Shape (samples, features) with `keep_rows`, in the order of the result; otherwise empty."""
    is_saturated: bool
    backend_info: BackendInfo
    class_names: list[Hashable]
    class_balance: ClassBalance
    median: float | None

    @classmethod
    def merge(cls, shards: list[Self]) -> Self:
        """Combine the totals of all ranks."""
        if len(shards) == 1:
            return shards[0]
        if len({shard.selection.boundary.indices.tobytes() for shard in shards}) > 1:
            raise ValueError(
                "The ranks found different boundary rows. Give every rank the same model and the "
                "whole reference, in the same order."
            )
        scores = torch.cat([shard.scores for shard in shards])
        counterfactuals = torch.cat([shard.counterfactuals for shard in shards])
        if len(scores):
            # Each shard is sorted on its own, so sort their concatenation again.
            boundary = shards[0].selection.boundary
            sizes = [len(shard.scores) for shard in shards]
            chunks = np.split(np.arange(len(boundary)), np.cumsum(sizes)[:-1])
            stored = np.concatenate([chunk[boundary[chunk].argsort_by_map()] for chunk in chunks])
            order = boundary[stored].argsort_by_map()
            scores, counterfactuals = take_rows(scores, order), take_rows(counterfactuals, order)
        return replace(
            shards[0],
            maps=torch.stack([shard.maps for shard in shards]).sum(dim=0),
            moments=torch.stack([shard.moments for shard in shards]).sum(dim=0),
            has_counterfactual=np.concatenate([shard.has_counterfactual for shard in shards]),
            has_nonzero_score=np.concatenate([shard.has_nonzero_score for shard in shards]),
            scores=scores,
            counterfactuals=counterfactuals,
            is_saturated=any(shard.is_saturated for shard in shards),
            backend_info=BackendInfo.merge([shard.backend_info for shard in shards]),
        )

    def to(self, device: torch.device | str) -> Self:
        names = ("maps", "moments", "scores", "counterfactuals")
        return replace(self, **{name: getattr(self, name).to(device) for name in names})


class ScoreAccumulator:
    """Receives counterfactuals block by block, and their scores batch by batch.

    The sums are on the device of the data. No batch synchronises the host with the device.
    """

    def __init__(
        self, backend: Backend, selection: Selection, boundary: BoundarySamples, settings: Settings
    ) -> None:
        self._reference = reference = backend.reference
        self._selection = selection
        self._boundary = boundary
        check_result_memory(reference, selection.map_count, len(selection.boundary), settings)

        # With one mask for all samples, sum by group and broadcast to the features only once.
        is_mask_shared = len(settings.group_ids) == 1
        self._groups = backend.get_groups(settings.group_ids[0]) if is_mask_shared else None
        width = reference.feature_count if self._groups is None else len(self._groups)
        like = torch.empty(0, dtype=reference.model.dtype, device=reference.starts.device)
        self._maps = like.new_zeros(selection.map_count, width)
        self._moments = _MomentAccumulator(len(set(selection.contrast_indices)), width, like)
        self._scores = like.new_zeros(len(boundary) * settings.keep_rows, reference.feature_count)
        self._counterfactuals = torch.full_like(self._scores, torch.nan)
        self._output_indices = boundary.argsort_by_map().argsort()
        self._score_norms = like.new_zeros(len(boundary))
        self._has_counterfactual = np.zeros(len(boundary), dtype=bool)
        self._is_graded = settings.scorer.is_graded
        self._is_saturated = False

    def start_block(self, counterfactuals: Counterfactuals) -> None:
        self._block = block = counterfactuals.boundary_index
        self._has_counterfactual[block] = True
        self._is_saturated |= self._is_graded and bool(counterfactuals.is_saturated.any())
        map_indices = self._boundary.map_index[block]
        indices = np.stack([block, map_indices, self._output_indices[block]])
        self._indices = torch.as_tensor(indices, device=self._maps.device)
        if self._selection.class_pairs:
            contrasts = self._selection.contrast_indices[map_indices]
            self._moments.start_block(self._boundary.cluster_id[block], contrasts)

    def add_scores(self, batch: Counterfactuals, groups: FeatureGroups, scores: Tensor) -> None:
        """Add the (samples, groups) scores of the next batch of the block, overwriting them."""
        device = self._maps.device
        first = int(np.searchsorted(self._block, batch.boundary_index[0]))
        samples = slice(first, first + len(batch))
        boundary_indices, map_indices, output_indices = self._indices[:, samples]
        if len(self._scores):
            self._scores[output_indices] = groups.broadcast_to_features(scores).to(device)
            points = self._reference.interpolate(batch.points)[1]
            self._counterfactuals[output_indices] = points.to(device)
        if self._groups is None:
            scores = groups.broadcast_to_features(scores)
        scores = scores.to(device)
        self._score_norms[boundary_indices] = torch.linalg.vector_norm(scores, dim=1)
        index_add_deterministic(self._maps, 0, map_indices, scores)
        if self._selection.class_pairs:
            self._moments.add_scores(samples, scores)

    def get_totals(self, backend_info: BackendInfo) -> ScoreTotals:
        dtype = promote_to_float32(self._reference.starts.dtype)
        return ScoreTotals(
            selection=self._selection,
            maps=self._broadcast_to_features(self._maps).to(dtype),
            moments=torch.stack([self._broadcast_to_features(m) for m in self._moments.totals]),
            has_counterfactual=self._has_counterfactual,
            has_nonzero_score=self._score_norms.cpu().numpy() > 0,
            scores=self._scores.to(dtype),
            counterfactuals=self._counterfactuals.to(dtype),
            is_saturated=self._is_saturated,
            backend_info=backend_info,
            class_names=self._reference.class_names,
            class_balance=self._reference.compute_class_balance(),
            median=self._reference.transform.median,
        )

    def _broadcast_to_features(self, totals: Tensor) -> Tensor:
        if self._groups is None or self._groups.is_identity:
            return totals
        group_ids = self._groups.group_ids.to(totals.device)
        return replace(self._groups, group_ids=group_ids).broadcast_to_features(totals)


class _MomentAccumulator:
    """Sums the mean scores of clusters, and their squares, for each contrast between classes.

    Samples that share a matched partner are not independent, so they form one cluster.
    """

    def __init__(self, contrast_count: int, width: int, like: Tensor) -> None:
        self.totals = like.new_zeros(2, contrast_count, width)
        self._partial_sum: Tensor | None = None

    def start_block(self, cluster_ids: np.ndarray, contrasts: np.ndarray) -> None:
        """Set each sample's cluster, in ascending order. No cluster spans two blocks."""
        _, first_samples, self._host_clusters, sizes = np.unique(
            cluster_ids, return_index=True, return_inverse=True, return_counts=True
        )
        self._cluster_ends = np.cumsum(sizes)
        self._are_singletons = len(sizes) == len(cluster_ids)
        indices = np.concatenate([self._host_clusters, sizes, contrasts[first_samples]])
        on_device = torch.as_tensor(indices, device=self.totals.device)
        lengths = [len(cluster_ids), len(sizes), len(sizes)]
        self._clusters, self._sizes, self._contrasts = on_device.split(lengths)

    def add_scores(self, samples: slice, scores: Tensor) -> None:
        """Add the scores of the block's next samples, overwriting them."""
        clusters, means = samples, scores
        if not self._are_singletons:
            clusters, means = self._average_clusters(samples, scores)
        index_add_deterministic(self.totals[0], 0, self._contrasts[clusters], means)
        index_add_deterministic(self.totals[1], 0, self._contrasts[clusters], means.square_())

    def _average_clusters(self, samples: slice, scores: Tensor) -> tuple[slice, Tensor]:
        """Return the clusters that these samples complete, and their mean scores."""
        first = int(self._host_clusters[samples.start])
        last = int(self._host_clusters[samples.stop - 1])
        sums = scores.new_zeros(last + 1 - first, scores.shape[1])
        if self._partial_sum is not None:
            sums[0] = self._partial_sum
        index_add_deterministic(sums, 0, self._clusters[samples] - first, scores)
        self._partial_sum = None
        if self._cluster_ends[last] > samples.stop:  # the last cluster continues in the next batch
            self._partial_sum, sums = sums[-1], sums[:-1]
        clusters = slice(first, first + len(sums))
        return clusters, sums.div_(self._sizes[clusters, None].to(sums.dtype))


def check_result_memory(
    reference: ReferenceData, map_count: int, sample_count: int, settings: Settings
) -> None:
    """Raise `MemoryError` if the maps, and any rows to keep, do not fit on the data's device."""
    row_count = map_count + 2 * sample_count * settings.keep_rows
    check_memory(
        row_count * reference.feature_count * reference.model.dtype.itemsize,
        reference.starts.device,
        f"{row_count:,} maps of {reference.feature_count:,} features",
        "Explain fewer rows or class pairs at a time, and leave `keep_rows` off.",
    )
