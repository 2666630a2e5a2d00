"""The pairs of regions that a map's edges connect."""

import numpy as np

from neuro._arrays import divide_by_counts


class EdgeList:
    """The distinct undirected edges of a matrix, in the order of a map's values.

    Attributes
    ----------
    source, target : ndarray of shape (edge_count,)
        The region indices of each edge. For undirected edges, the source is the lower one.
    forward, backward : ndarray of shape (edge_count,)
        The indices of (source, target) and of (target, source) in a flattened matrix.
    """

    directed = False

    def __init__(self, region_count: int, diagonal: bool, sort_by_target: bool = False) -> None:
        self.region_count = region_count
        self.diagonal = diagonal
        self._sort_by_target = sort_by_target
        self.source, self.target = self._list_endpoints()
        self.forward = self.source * region_count + self.target
        self.backward = self.target * region_count + self.source
        # The number of edges of each region, in which a self-loop counts once.
        self.degree = (region_count - 1) * (2 if self.directed else 1) + diagonal

    def __len__(self) -> int:
        return len(self.source)

    def _list_endpoints(self) -> tuple[np.ndarray, ...]:
        if self._sort_by_target:
            return np.tril_indices(self.region_count, 0 if self.diagonal else -1)[::-1]
        return np.triu_indices(self.region_count, 0 if self.diagonal else 1)

    def get_endpoints(self) -> np.ndarray:
        """Return the source and the target of each edge, as (2, edge_count)."""
        return np.stack([self.source, self.target])

    def to_matrix(self, values: np.ndarray) -> np.ndarray:
        flat = np.zeros(self.region_count**2, values.dtype)
        flat[self.forward] = values
        if not self.directed:
            flat[self.backward] = values
        return flat.reshape(self.region_count, self.region_count)

    def extract_values(self, matrix: np.ndarray) -> np.ndarray:
        """Return the value of each edge, which is the mean of its two entries."""
        with np.errstate(invalid="ignore"):  # the caller reports values that are not finite
            return matrix.take(self.forward) / 2 + matrix.take(self.backward) / 2

    def compute_region_sums(self, values: np.ndarray) -> np.ndarray:
        """Sum over each region's edges, counting a self-loop once."""
        ordered, unordered = self.source, self.target
        if self._sort_by_target:
            ordered, unordered = unordered, ordered
        without_loops = np.where(ordered == unordered, 0, values) if self.diagonal else values
        sums = np.bincount(unordered, without_loops, self.region_count)
        # For the sorted endpoint each region's edges are contiguous, and reduceat is faster.
        regions = np.arange(ordered[0], ordered[-1] + 1)
        sums[regions] += np.add.reduceat(values, np.searchsorted(ordered, regions))
        return sums

    def get_block_indices(self, codes: np.ndarray, group_count: int) -> np.ndarray:
        """Return the index of each edge's block in a flattened matrix of groups."""
        first, second = codes[self.source], codes[self.target]
        if self.directed:
            return first * group_count + second
        return np.minimum(first, second) * group_count + np.maximum(first, second)

    def compute_block_means(
        self, values: np.ndarray, codes: np.ndarray, group_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the edge count of each block, both (group_count, group_count)."""
        blocks = self.get_block_indices(codes, group_count)
        sums = np.bincount(blocks, values, group_count**2).reshape(group_count, group_count)
        counts = np.bincount(blocks, None, group_count**2).reshape(group_count, group_count)
        if not self.directed:
            sums = sums + np.triu(sums, 1).T
            counts = counts + np.triu(counts, 1).T
        return divide_by_counts(sums, counts), counts


class DirectedEdgeList(EdgeList):
    """Every entry of a matrix as a separate edge, from its row to its column."""

    directed = True

    def _list_endpoints(self) -> tuple[np.ndarray, ...]:
        return np.nonzero(~np.eye(self.region_count, dtype=bool) | self.diagonal)

    def extract_values(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.take(self.forward)
