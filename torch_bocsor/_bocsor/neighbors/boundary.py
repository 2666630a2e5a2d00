"""The samples to explain, their partners, and the order of the grid points between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from torch_bocsor._bocsor.neighbors.distances import compute_exact_squared_distances
from torch_bocsor._bocsor.points import ArrayBatch, Segments
from torch_bocsor._bocsor.reference import ReferenceData
from torch_bocsor._utils.distributed import RankInfo

ClassPair = tuple[int, int]
"""The original class and the counterfactual class, as output columns."""


@dataclass(frozen=True)
class BoundarySamples(ArrayBatch):
    indices: np.ndarray
    """The index of each sample in `ReferenceData.starts`."""
    original_class: np.ndarray
    counterfactual_class: np.ndarray
    partners: np.ndarray
    """Shape (samples, k): indices of reference samples of the counterfactual class."""
    squared_distances: np.ndarray
    error_bounds: np.ndarray
    """The maximum rounding error of each squared distance."""
    map_index: np.ndarray
    """The map that the sample's scores are added to."""
    cluster_id: np.ndarray
    """Ascending from 0. Samples that share a matched partner have the same id."""
    threshold: np.ndarray | None = None
    """In a regression, the sample's own decision boundary: see `GridPoints.threshold`."""
    weight: np.ndarray | None = None
    """For a regression's matched pairs, the factor of the sample's graded scores."""

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        cluster_counts = [part.cluster_id.max(initial=-1) + 1 for part in parts]
        offsets = np.repeat(np.cumsum(cluster_counts) - cluster_counts, list(map(len, parts)))
        names = [name for name, array in vars(parts[0]).items() if array is not None]
        joined = cls(**{name: np.concatenate([vars(p)[name] for p in parts]) for name in names})
        return replace(joined, cluster_id=joined.cluster_id + offsets)

    def split_into_chunks(self, size: int) -> list[np.ndarray]:
        """Return chunks of about `size` consecutive indices, without splitting a cluster."""
        cuts = np.searchsorted(self.cluster_id, self.cluster_id[size::size])
        return np.split(np.arange(len(self)), np.unique(cuts[cuts > 0]))

    def get_shard(self, rank_info: RankInfo) -> Self:
        """Return one rank's consecutive samples."""
        if rank_info.world_size == 1:
            return self
        chunks = self.split_into_chunks(max(1, -(-len(self) // rank_info.world_size)))
        return self[chunks[rank_info.rank] if rank_info.rank < len(chunks) else slice(0)]

    def argsort_by_map(self) -> np.ndarray:
        """Return the order in which a result lists the samples: by map, then by index."""
        return np.lexsort((self.indices, self.map_index))


def list_contrasts(pairs: Sequence[ClassPair]) -> list[ClassPair]:
    """Return the distinct pairs regardless of direction, with the lower class first."""
    return list(dict.fromkeys((min(pair), max(pair)) for pair in pairs))


def create_segments(reference: ReferenceData, boundary: BoundarySamples) -> Segments:
    """Order each sample's grid points by distance, resolving near-ties in float64.

    On a tie the nearer partner comes first, and then the lower index in the reference.
    """
    steps = reference.steps
    partners = boundary.partners.copy()
    order = _compute_grid_distances(boundary.squared_distances, steps).argsort(axis=1)
    is_ambiguous = _has_near_tie(boundary, order, steps)
    if is_ambiguous.any():
        tied = boundary[is_ambiguous]
        samples = np.repeat(tied.indices, tied.partners.shape[1])
        exact = compute_exact_squared_distances(
            reference.starts, samples, reference.ends, tied.partners.ravel()
        ).reshape(tied.partners.shape)
        exact[np.isinf(tied.squared_distances)] = np.inf  # padding of a class smaller than k
        by_distance = np.lexsort((tied.partners, exact))
        partners[is_ambiguous] = np.take_along_axis(tied.partners, by_distance, axis=1)
        distances = _compute_grid_distances(np.sort(exact, axis=1), steps)
        order[is_ambiguous] = distances.argsort(axis=1, kind="stable")
    classes = boundary.original_class, boundary.counterfactual_class
    return Segments(boundary.indices, partners, *classes, order, boundary.threshold)


def _compute_grid_distances(squared_distances: np.ndarray, steps: int) -> np.ndarray:
    """Scale (samples, partners) distances to (samples, candidates), in squared grid steps."""
    grid = np.arange(1, steps + 1) ** 2
    return (squared_distances[:, :, None] * grid).reshape(len(squared_distances), -1)


def _has_near_tie(boundary: BoundarySamples, order: np.ndarray, steps: int) -> np.ndarray:
    """Return which samples have two candidates whose order depends on rounding."""
    distances = np.sort(_compute_grid_distances(boundary.squared_distances, steps), axis=1)
    nearer, farther = distances[:, :-1], distances[:, 1:]
    grid = _compute_grid_distances(np.ones_like(boundary.squared_distances[:1]), steps)[0]
    tolerance = 2 * boundary.error_bounds.max(axis=1, keepdims=True) * grid[order[:, 1:]]
    return ((nearer + tolerance >= farther) & np.isfinite(farther)).any(axis=1)
