"""Step 3: each boundary sample's counterfactual, and the blocks and batches that hold them."""

from collections.abc import Iterator
from itertools import pairwise
from math import ceil

import numpy as np
import torch

from torch_bocsor._bocsor.backends.base import Backend
from torch_bocsor._bocsor.neighbors.boundary import BoundarySamples, create_segments
from torch_bocsor._bocsor.points import Counterfactuals
from torch_bocsor._data.groups import FeatureGroups
from torch_bocsor._utils.memory import get_batch_memory_budget

_MAX_SCORE_TABLE_SIZE = 2**21


def find_counterfactuals(
    backend: Backend, boundary: BoundarySamples, indices: np.ndarray
) -> Counterfactuals:
    """Find the counterfactuals of ``boundary[indices]``, omitting samples that have none."""
    reference = backend.reference
    segments = create_segments(reference, boundary[indices])
    table = backend.search_segments(segments)  # (samples, candidates, classes)
    backend.raise_deferred_errors()

    is_counterfactual = ~np.isnan(table[..., 0])  # only evaluated candidates qualify
    evaluated = segments.get_grid_points(*is_counterfactual.nonzero())
    predictions = evaluated.predict_classes(table[is_counterfactual])
    is_counterfactual[is_counterfactual.nonzero()] = predictions == evaluated.counterfactual_class
    by_distance = np.take_along_axis(is_counterfactual, segments.candidate_order, 1)
    samples = np.flatnonzero(by_distance.any(axis=1))
    candidates = segments.candidate_order[samples, by_distance[samples].argmax(axis=1)]
    grid_points = segments.get_grid_points(samples, candidates)

    # The point before the first grid point of a segment is the boundary sample itself.
    scores = table[samples, candidates]
    previous_scores = np.where(
        grid_points.grid_index[:, None] == 1,
        reference.start_scores[grid_points.start],
        table[samples, candidates - 1],
    )
    margin = grid_points.compute_margins(scores)
    with np.errstate(invalid="ignore"):
        step = margin - grid_points.compute_margins(previous_scores)
    # A step that starts in a third class does not cross this boundary.
    starts_in_class = grid_points.predict_classes(previous_scores) == grid_points.original_class
    has_valid_step = starts_in_class & np.isfinite(step) & (step > 0)

    classes = np.column_stack([grid_points.original_class, grid_points.counterfactual_class])
    step_scores = np.hstack([np.take_along_axis(s, classes, 1) for s in (scores, previous_scores)])
    is_saturated = reference.transform.find_saturated(torch.from_numpy(step_scores)).any(dim=1)

    columns = np.column_stack([margin, np.where(has_valid_step, step, np.nan), scores])
    on_device = reference.model.to_device(torch.from_numpy(columns))
    weight = None
    if boundary.weight is not None:
        weight = reference.model.to_device(torch.from_numpy(boundary.weight[indices[samples]]))
    return Counterfactuals(
        boundary_index=indices[samples],
        grid_points=grid_points,
        points=reference.upload_points(grid_points),
        scores=on_device[:, 2:],
        margin=on_device[:, 0],
        margin_step=on_device[:, 1],
        has_valid_step=has_valid_step,
        is_saturated=is_saturated.numpy(),
        weight=weight,
    )


def split_into_blocks(backend: Backend, boundary: BoundarySamples) -> list[np.ndarray]:
    """Split the indices of `boundary` into blocks that can be searched at once."""
    if not len(boundary):
        return []
    reference = backend.reference
    scores_per_sample = boundary.partners.shape[1] * reference.steps * reference.class_count
    size = max(1, _MAX_SCORE_TABLE_SIZE // scores_per_sample)
    return boundary.split_into_chunks(int(min(size, backend.max_block_size)))


def split_into_batches(
    backend: Backend, counterfactuals: Counterfactuals, group_ids: np.ndarray
) -> Iterator[tuple[Counterfactuals, FeatureGroups]]:
    """Yield batches of consecutive counterfactuals, with the feature groups that they share."""
    model = backend.reference.model
    sample_bytes = 4 * backend.reference.feature_count * model.dtype.itemsize
    max_size = get_batch_memory_budget(model.device) // sample_bytes
    for chunk, ids in _split_by_mask(counterfactuals, group_ids):
        groups = backend.get_groups(ids)
        if not len(groups):  # the model ignores every feature
            continue
        size = max(1, ceil(min(max_size, backend.max_swap_count / len(groups))))
        for first in range(0, len(chunk), size):
            yield chunk[first : first + size], groups


def _split_by_mask(
    counterfactuals: Counterfactuals, group_ids: np.ndarray
) -> Iterator[tuple[Counterfactuals, np.ndarray]]:
    if len(group_ids) == 1 or not len(counterfactuals):
        yield counterfactuals, group_ids[0]
        return
    samples = counterfactuals.grid_points.start
    changes = [
        index
        for index, (previous, current) in enumerate(pairwise(samples), start=1)
        if not np.array_equal(group_ids[previous], group_ids[current])
    ]
    for first, last in pairwise([0, *changes, len(samples)]):
        yield counterfactuals[first:last], group_ids[samples[first]]
