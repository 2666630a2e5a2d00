"""Accumulate the moments of the data X and of its scores Z, in one pass over batches."""

from dataclasses import dataclass
from math import gcd
from typing import Self

import torch
from torch import Tensor

from torch_bocsor._data.tensors import to_float64

_BATCHES_PER_FLUSH = 32


@dataclass(frozen=True)
class Moments:
    """The sufficient statistics of some rows for Haufe patterns, in float64.

    Xc and Zc are X and Z with their column means subtracted.
    """

    scores: Tensor
    """Z, not centered: (n_rows, n_columns)."""
    mean: Tensor
    """The column means of X: (n_features,)."""
    cross_products: Tensor
    """Zcᵀ Xc: (n_columns, n_features)."""
    sums_of_squares: Tensor
    """Of each column of Xc: (n_features,). Valid only if `add_squares` got every batch."""

    @classmethod
    def merge(cls, parts: list[Self]) -> Self:
        """Combine the moments of disjoint rows, over the leading columns that all parts have."""
        n_columns = min(part.scores.shape[1] for part in parts)
        scores = torch.cat([part.scores[:, :n_columns] for part in parts])
        n_rows = len(scores)
        mean = torch.stack([part.mean * len(part.scores) for part in parts]).sum(dim=0) / n_rows
        cross = torch.zeros_like(parts[0].cross_products[:n_columns])
        squares = torch.zeros_like(parts[0].sums_of_squares)
        for part in parts:
            # Each part was centered on its own means, so add the between-part terms.
            score_shift = (part.scores[:, :n_columns] - scores.mean(dim=0)).sum(dim=0)
            cross += part.cross_products[:n_columns] + torch.outer(score_shift, part.mean - mean)
            squares += part.sums_of_squares + len(part.scores) * (part.mean - mean).square()
        squares = _zero_rounding_residue(squares, n_rows * mean**2, torch.float64)
        return cls(scores, mean, cross, squares)

    def to_cpu(self) -> Self:
        """Return the same moments on the CPU."""
        return type(self)(*(moment.cpu() for moment in vars(self).values()))


class MomentAccumulator:
    """A running sum of Zᵀ X over batches, with the products computed in `dtype`.

    X and Z are shifted by the means of their first batch, which avoids catastrophic cancellation
    when a mean is large.
    """

    def __init__(self, dtype: torch.dtype, *, center: bool = True) -> None:
        self._dtype = dtype
        self._center = center
        self._scores: list[Tensor] = []
        self._buffer: Tensor | None = None

    def shift_batch(self, x: Tensor) -> Tensor:
        """Return the next batch of X minus the shift, for `add_batch`. The buffer is reused."""
        if self._buffer is None:
            shift_dtype = torch.promote_types(x.dtype, self._dtype)
            self._x_shift = x.mean(dim=0, dtype=shift_dtype) * self._center
        if self._buffer is None or len(self._buffer) < len(x):
            self._buffer = x.new_empty(x.shape, dtype=self._dtype)
        return torch.sub(x, self._x_shift, out=self._buffer[: len(x)])

    def add_batch(self, shifted: Tensor, z: Tensor, block_size: int | None = None) -> None:
        """Add `shifted`, (n_rows, n_features), and its scores `z`, (n_rows, n_columns).

        If `z` has fewer columns than before, the trailing columns are dropped permanently.
        `block_size` limits the number of features per matrix product.
        """
        z = to_float64(z)
        n_columns, n_features = z.shape[1], shifted.shape[1]
        if not self._scores:
            self._z_shift = z.mean(dim=0) * self._center
            self._sums = z.new_zeros(1 + n_columns, n_features)
            self._squares = z.new_zeros(n_features)
            self._partial_sums = shifted.new_zeros(_count_threads(shifted), *self._sums.shape)
        self._scores.append(z)
        self._z_shift = self._z_shift[:n_columns]
        self._sums = self._sums[: 1 + n_columns]
        self._partial_sums = self._partial_sums[:, : 1 + n_columns]
        # A leading column of ones gives the column sums of X in the same product.
        left = torch.nn.functional.pad(z - self._z_shift, (1, 0), value=1).to(shifted)
        left = split_per_thread(left).mT  # (n_threads, 1 + n_columns, rows per thread)
        right = split_per_thread(shifted)  # (n_threads, rows per thread, n_features)
        size = block_size or n_features
        partial_sums = self._partial_sums[: len(left)]
        for block, sums in zip(right.split(size, 2), partial_sums.split(size, 2), strict=True):
            sums.baddbmm_(left, block)
        if len(self._scores) % _BATCHES_PER_FLUSH == 0:
            self._flush_to_float64()

    def add_squares(self, shifted: Tensor) -> None:
        """Add the squares of the batch that `add_batch` just got. This overwrites `shifted`."""
        self._squares += to_float64(shifted.square_().sum(dim=0))

    def _flush_to_float64(self) -> None:
        """Move the partial sums to float64, before their rounding error accumulates."""
        self._sums += to_float64(self._partial_sums.sum(dim=0))
        self._partial_sums.zero_()

    def compute_moments(self) -> Moments:
        """Return the moments of all batches so far."""
        self._flush_to_float64()
        scores = torch.cat([z[:, : len(self._z_shift)] for z in self._scores])
        x_sums, cross = self._sums[0], self._sums[1:]
        if self._center:  # correct for the difference between the shifts and the true means
            cross = cross - torch.outer(scores.mean(dim=0) - self._z_shift, x_sums)
        mean = to_float64(self._x_shift) + x_sums / len(scores)
        squares = self._squares - x_sums.square() / len(scores)
        squares = _zero_rounding_residue(squares, self._squares, self._dtype)
        return Moments(scores, mean, cross, squares)


def _zero_rounding_residue(squares: Tensor, uncentered: Tensor, dtype: torch.dtype) -> Tensor:
    """Set the centered sum of squares of a constant feature to exactly 0."""
    return squares * (squares > 100 * torch.finfo(dtype).eps * uncentered)


def split_per_thread(batch: Tensor) -> Tensor:
    """View (n_rows, n_columns) as (n_threads, rows per thread, n_columns), for a batched product.

    Each thread then works on rows in its own cache. BLAS does not parallelize a product this thin
    by itself: without the split, `haufe_importance` takes up to twice as long.
    """
    return batch.unflatten(0, (gcd(len(batch), _count_threads(batch)), -1))


def _count_threads(batch: Tensor) -> int:
    n_threads = torch.get_num_threads()
    # Each thread has its own partial sums, so more than four would cost too much memory.
    return n_threads if batch.is_cpu and n_threads <= 4 else 1
