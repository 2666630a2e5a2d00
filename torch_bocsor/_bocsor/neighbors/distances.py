"""Nearest neighbours from one matrix product, with near-ties resolved in float64."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._bocsor.reference import ReferenceData
from torch_bocsor._data.tensors import (
    multiply_transposed,
    promote_to_float32,
    take_rows,
    to_float64,
)
from torch_bocsor._utils.memory import get_batch_memory_budget

_ERROR_FACTOR = 8
"""An upper bound on the product's rounding error, in units of eps times the squared norms."""
_MAX_TILE_SIZE = 2**23
"""The number of entries of the distance matrix that may always be held at once."""


class Neighbors(NamedTuple):
    """Each query's nearest pool samples. All fields have shape (queries, k)."""

    indices: np.ndarray
    squared_distances: np.ndarray
    error_bounds: np.ndarray


class _Tile(NamedTuple):
    squared_distances: Tensor
    query_norms: Tensor
    pool_norms: Tensor


@dataclass(frozen=True)
class PairwiseDistances:
    """Squared distances from `starts[queries]` to `ends[pool]`, in memory linear in the data."""

    reference: ReferenceData
    queries: np.ndarray
    pool: np.ndarray
    _cached: _Tile | None = None

    def cache_matrix(self) -> Self:
        """Return a copy that stores the whole matrix, if that is small relative to the data."""
        max_size = max(_MAX_TILE_SIZE, self.reference.ends.numel() // 4)
        if len(self.queries) * len(self.pool) > max_size:
            return self
        return replace(self, _cached=self._compute_tile(self.queries))

    def transpose(self) -> Self:
        """Exchange the queries and the pool, which must index the same samples."""
        tile = self._cached
        cached = tile and _Tile(tile.squared_distances.T, tile.pool_norms, tile.query_norms)
        return replace(self, queries=self.pool, pool=self.queries, _cached=cached)

    def restrict(self, queries: np.ndarray, pool: np.ndarray) -> Self:
        """Return the distances from `self.queries[queries]` to `self.pool[pool]`."""
        cached = self._cached and self._get_tile(queries)
        if cached:
            columns = take_rows(cached.squared_distances.T, pool).T
            cached = _Tile(columns, cached.query_norms, take_rows(cached.pool_norms, pool))
        return replace(self, queries=self.queries[queries], pool=self.pool[pool], _cached=cached)

    def compute_matrix(self) -> np.ndarray:
        if (known := self.reference.squared_distances) is not None:
            return known[np.ix_(self.queries, self.pool)].astype(np.float64)
        return _to_numpy(self._get_tile(np.arange(len(self.queries))).squared_distances)

    def is_within_percentile(self, percentile: float) -> np.ndarray:
        """Return which queries are no farther from the pool than this percentile of them."""
        if percentile == 100:
            return np.ones(len(self.queries), dtype=bool)
        parts = []
        for chunk in self._split_into_chunks(np.arange(len(self.queries))):
            tile = self._get_tile(chunk)
            minima = tile.squared_distances.amin(dim=1)
            parts.append(_to_numpy(torch.stack([minima, tile.query_norms])))
        squared, norms = np.hstack(parts)
        error = self._compute_error_bounds(squared, norms)
        cutoff = np.argsort(squared)[int(percentile / 100 * (len(squared) - 1))]
        ambiguous = np.flatnonzero(np.abs(squared - squared[cutoff]) <= error + error[cutoff])
        if len(ambiguous) > 1:
            nearest = self.find_nearest(ambiguous, 1).indices[:, 0]
            squared[ambiguous] = self._compute_exact(ambiguous, nearest)
        distances = np.sqrt(squared.clip(min=0))
        return distances <= np.percentile(distances, percentile)

    def find_nearest(self, selected: np.ndarray, k: int) -> Neighbors:
        """Find the k nearest pool samples of `queries[selected]`; on a tie, the lower indices.

        A pool of fewer than k samples is padded with repeats at infinite distance.
        """
        chunks = self._split_into_chunks(selected)
        parts = [self._find_nearest_in_tile(chunk, min(k, len(self.pool))) for chunk in chunks]
        indices, squared, error = (np.vstack(arrays) for arrays in zip(*parts, strict=True))
        if missing_count := k - indices.shape[1]:
            padding = ((0, 0), (0, missing_count))
            indices = np.pad(indices, padding, mode="edge")
            error = np.pad(error, padding)
            squared = np.pad(squared, padding, constant_values=np.inf)
        return Neighbors(self.pool[indices], squared, error)

    def _find_nearest_in_tile(self, chunk: np.ndarray, k: int) -> Neighbors:
        tile = self._get_tile(chunk)
        top = tile.squared_distances.topk(min(k + 1, len(self.pool)), dim=1, largest=False)
        indices, squared = top.indices.cpu().numpy(), _to_numpy(top.values)
        error = self._compute_error_bounds(squared, _to_numpy(tile.query_norms)[:, None])
        # Where neighbour k + 1 is within rounding of neighbour k, recompute every candidate.
        gap = squared[:, k:] - squared[:, k - 1 : k]
        ambiguous = np.flatnonzero(gap <= 2 * error[:, k:])
        if len(ambiguous):
            limit = (squared + 2 * error)[ambiguous, k - 1 : k]
            row, column = np.nonzero(
                _to_numpy(take_rows(tile.squared_distances, ambiguous)) <= limit
            )
            exact = self._compute_exact(chunk[ambiguous[row]], self.pool[column])
            order = np.lexsort((column, exact, row))
            row_offsets = np.searchsorted(row, np.arange(len(ambiguous)))
            best = order[row_offsets[:, None] + np.arange(k)]
            indices[ambiguous, :k] = column[best]
            squared[ambiguous, :k] = exact[best]
            error[ambiguous] = 0
        return Neighbors(indices[:, :k], squared[:, :k], error[:, :k])

    def _compute_exact(self, selected: np.ndarray, end_indices: np.ndarray) -> np.ndarray:
        starts, ends = self.reference.starts, self.reference.ends
        return compute_exact_squared_distances(starts, self.queries[selected], ends, end_indices)

    def _compute_error_bounds(self, squared: np.ndarray, query_norms: np.ndarray) -> np.ndarray:
        # The pool sample's squared norm is at most 2 * (query_norms + squared).
        eps = torch.finfo(self.reference.model.dtype).eps
        return _ERROR_FACTOR * eps * (3 * query_norms + 2 * np.abs(squared))

    def _split_into_chunks(self, selected: np.ndarray) -> list[np.ndarray]:
        size = max(256, _MAX_TILE_SIZE // len(self.pool))
        return [selected[first : first + size] for first in range(0, max(len(selected), 1), size)]

    def _get_tile(self, chunk: np.ndarray) -> _Tile:
        if self._cached is None:
            return self._compute_tile(self.queries[chunk])
        if len(chunk) == len(self.queries):
            return self._cached
        squared, query_norms, pool_norms = self._cached
        return _Tile(take_rows(squared, chunk), take_rows(query_norms, chunk), pool_norms)

    def _compute_tile(self, queries: np.ndarray) -> _Tile:
        starts, ends, model = self.reference.starts, self.reference.ends, self.reference.model
        return _compute_tile(starts, queries, ends, self.pool, model.device, model.dtype)


def compute_distance_matrix(data: Tensor, classes: np.ndarray | None) -> np.ndarray:
    """Compute the squared distances between the rows of `data`, as a symmetric matrix.

    Given each row's class, entries within a class are left at NaN.
    """
    indices = np.arange(len(data))
    dtype = promote_to_float32(data.dtype)
    if classes is None:
        tile = _compute_tile(data, indices, data, indices, data.device, dtype)
        return tile.squared_distances.cpu().numpy()
    matrix = torch.full((len(data), len(data)), torch.nan, dtype=dtype, device="cpu").numpy()
    for label in np.unique(classes)[:-1]:
        queries, pool = indices[classes == label], indices[classes > label]
        block = _compute_tile(data, queries, data, pool, data.device, dtype).squared_distances.cpu()
        matrix[np.ix_(queries, pool)], matrix[np.ix_(pool, queries)] = block, block.T
    return matrix


def _compute_tile(
    starts: Tensor,
    queries: np.ndarray,
    ends: Tensor,
    pool: np.ndarray,
    device: torch.device,
    dtype: torch.dtype,
) -> _Tile:
    """Compute |a|² + |b|² − 2ab for `starts[queries]` and `ends[pool]`, over feature slices."""
    squared = torch.zeros(len(queries), len(pool), device=device, dtype=dtype)
    query_norms, pool_norms = squared.new_zeros(len(queries)), squared.new_zeros(len(pool))
    query_index = torch.as_tensor(queries, device=starts.device)
    pool_index = torch.as_tensor(pool, device=ends.device)
    wide_dtype = torch.promote_types(dtype, ends.dtype)
    width = max(1024, get_batch_memory_budget(device) // (16 * (len(queries) + len(pool))))
    height = max(256, _MAX_TILE_SIZE // (2 * len(pool)))
    for first in range(0, ends.shape[1], width):
        features = slice(first, first + width)
        a = take_rows(starts[:, features], query_index).to(ends.device, wide_dtype)
        b = take_rows(ends[:, features], pool_index).to(wide_dtype)
        # Centring keeps a large mean, such as that of raw BOLD, from cancelling the digits.
        center = b[:64].mean(dim=0)
        a, b = a.sub_(center).to(squared), b.sub_(center).to(squared)
        query_norms += torch.linalg.vector_norm(a, dim=1).square()
        pool_norms += torch.linalg.vector_norm(b, dim=1).square()
        # The product is not accumulated in place, so limit the size of its output.
        for rows, block in zip(a.split(height), squared.split(height), strict=True):
            block.sub_(multiply_transposed(rows, b), alpha=2)
    return _Tile(squared.add_(query_norms[:, None]).add_(pool_norms), query_norms, pool_norms)


def compute_exact_squared_distances(
    starts: Tensor, start_indices: np.ndarray, ends: Tensor, end_indices: np.ndarray
) -> np.ndarray:
    """Compute the squared distance of each pair of rows, from float64 differences."""
    size = max(1, get_batch_memory_budget(ends.device) // (64 * ends.shape[1]))
    parts = []
    for first in range(0, len(start_indices), size):
        a = take_rows(starts, start_indices[first : first + size]).to(ends.device)
        b = take_rows(ends, end_indices[first : first + size])
        parts.append(to_float64(a).sub_(to_float64(b)).square_().sum(dim=1))
    return _to_numpy(torch.cat(parts))


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy().astype(np.float64)
