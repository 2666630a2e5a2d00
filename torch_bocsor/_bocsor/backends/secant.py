"""Find where a segment crosses the boundary in two or three evaluations, if it crosses once."""

from itertools import count

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._bocsor.backends.differentiable import TorchBackend
from torch_bocsor._bocsor.points import GridPoints, Segments

_MAX_SECANT_ROUNDS = 4
"""After this many rounds, bisection converges faster on a curved margin."""

_Key = tuple[int, ...]


class GridPointCache:
    """The model's scores and margin gradients at grid points, each computed once.

    A search ends on the two grid points beside the boundary, which are the counterfactuals of a
    segment's two directions. So the directions share their entries, and if the search computes
    gradients, the swaps need no further pass.
    """

    def __init__(self, backend: TorchBackend) -> None:
        self._backend = backend
        self._scores: dict[_Key, np.ndarray] = {}
        self._gradients: dict[_Key, tuple[Tensor, int]] = {}
        """A batch of gradients, and the index of the point in it."""
        self._pinned: set[_Key] = set()

    def get_scores(self, grid_points: GridPoints, *, with_gradients: bool) -> np.ndarray:
        """Return the (points, classes) scores."""
        keys, _ = self._create_keys(grid_points)
        self._compute_missing(keys, with_gradients)
        return np.array([self._scores[key] for key in keys])

    def get_gradients(self, grid_points: GridPoints) -> Tensor:
        """Return a copy of the (points, features) margin gradients."""
        keys, signs = self._create_keys(grid_points)
        self._compute_missing(keys, with_gradients=True)
        # One gather per batch is much faster on a GPU than stacking a view for each point.
        entries = [self._gradients[key] for key in keys]
        batches = {id(batch): batch for batch, _ in entries}
        batch_ids, rows = np.array([(id(batch), row) for batch, row in entries]).T
        order = np.argsort(batch_ids, kind="stable")
        unique_ids, sizes = np.unique(batch_ids, return_counts=True)
        device = self._backend.model.device
        indices = torch.as_tensor(np.stack([order, rows[order], signs]), device=device)
        gradients = entries[0][0].new_empty(len(keys), entries[0][0].shape[1])
        parts = indices[:2].split(sizes.tolist(), dim=1)
        for batch_id, (targets, sources) in zip(unique_ids.tolist(), parts, strict=True):
            gradients.index_copy_(0, targets, batches[batch_id].index_select(0, sources))
        return gradients.mul_(indices[2, :, None].to(gradients.dtype))

    def pin_entries(self) -> None:
        """Keep the current gradients when the others are evicted."""
        self._pinned = set(self._gradients)

    def evict_unpinned(self) -> None:
        self._scores = {key: self._scores[key] for key in self._pinned}
        self._gradients = {key: self._gradients[key] for key in self._pinned}

    def _create_keys(self, grid_points: GridPoints) -> tuple[list[_Key], np.ndarray]:
        """Return the points as seen from the lower-numbered end, and the signs of their margins."""
        reference = self._backend.reference
        fields = grid_points.to_array()
        start, end, grid_index, original, counterfactual = fields
        is_mirrored = (start > end) & (reference.starts is reference.ends)
        mirrored = [end, start, reference.steps + 1 - grid_index, counterfactual, original]
        keys = np.where(is_mirrored, mirrored, fields).T.tolist()
        return list(map(tuple, keys)), np.where(is_mirrored, -1, 1)

    def _compute_missing(self, keys: list[_Key], with_gradients: bool) -> None:
        cached = self._gradients if with_gradients else self._scores
        missing = [key for key in dict.fromkeys(keys) if key not in cached]
        if not missing:
            return
        points = self._backend.reference.upload_points(GridPoints(*np.array(missing).T))
        if with_gradients:
            scores, gradients = self._backend.compute_gradients(points)
            self._gradients.update((key, (gradients, row)) for row, key in enumerate(missing))
        else:
            scores = self._backend.evaluate_points(points)
        self._scores.update(zip(missing, scores.cpu().numpy(), strict=True))


def search_by_secant(
    backend: TorchBackend, cache: GridPointCache, segments: Segments
) -> np.ndarray:
    """Implement `Backend.search_segments`, assuming that each segment crosses the boundary once.

    A segment is searched only as far as its grid points are nearer than the best counterfactual.
    """
    reference, steps = backend.reference, backend.reference.steps
    sample_count, partner_count = segments.ends.shape
    table = segments.create_score_table(reference.end_scores)
    ranks = segments.candidate_order.argsort(axis=1).reshape(sample_count, partner_count, steps)
    best_rank = np.full(sample_count, partner_count * steps)
    classes = segments.get_grid_points(np.arange(sample_count), np.array(0))

    for partner, ends in enumerate(segments.ends.T):
        # The boundary lies between the grid indices `lower` and `upper`.
        lower, upper = np.zeros_like(ends), np.full_like(ends, steps + 1)
        lower_margin = classes.compute_margins(reference.start_scores[segments.start])
        upper_margin = classes.compute_margins(reference.end_scores[ends])
        max_useful_index = (ranks[:, partner] < best_rank[:, None]).sum(axis=1)
        for round_index in count():
            max_index = np.minimum(upper - 1, max_useful_index)
            pending = np.flatnonzero(lower < max_index)
            if not len(pending):
                break
            with np.errstate(all="ignore"):  # a fraction that is not finite means bisection
                fraction = lower_margin / (lower_margin - upper_margin)
            is_usable = (fraction >= 0) & (fraction <= 1) & (round_index < _MAX_SECANT_ROUNDS)
            guess = lower + (upper - lower) * np.where(is_usable, fraction, 0.5)
            index = guess.round().astype(np.int64).clip(lower + 1, max_index)[pending]

            candidates = partner * steps + index - 1
            grid_points = segments.get_grid_points(pending, candidates)
            # With one partner most evaluated points are counterfactuals. With more, few are.
            scores = cache.get_scores(grid_points, with_gradients=partner_count == 1)
            table[pending, candidates] = scores

            margins = grid_points.compute_margins(scores)
            crossed = grid_points.predict_classes(scores) == grid_points.counterfactual_class
            above, below = pending[crossed], pending[~crossed]
            upper[above], upper_margin[above] = index[crossed], margins[crossed]
            lower[below], lower_margin[below] = index[~crossed], margins[~crossed]
            best_rank[above] = ranks[above, partner, index[crossed] - 1]
    return table
