"""Matched partners: an assignment between two classes with the least total squared distance.

In high dimensions a few hub samples are the nearest neighbours of nearly all others, and their
noise would never average out. An assignment uses every sample equally often.
"""

import numpy as np

from torch_bocsor._bocsor.neighbors.boundary import BoundarySamples, ClassPair, list_contrasts
from torch_bocsor._bocsor.neighbors.distances import PairwiseDistances
from torch_bocsor._bocsor.neighbors.nearest import (
    create_class_distances,
    select_correct_boundary_samples,
)
from torch_bocsor._bocsor.neighbors.regression import assign_pair_thresholds, split_by_prediction
from torch_bocsor._bocsor.reference import ReferenceData

_MAX_BLOCK_SIZE = 1500
"""The most samples of a class that are matched together. Blocks keep time and memory linear."""
_MIN_WARM_START_SIZE = 200
"""With fewer rows, the solver needs less time than a warm start."""
_SINKHORN_SCHEDULE = ((0.1, 10), (0.03, 20))
"""Pairs of a temperature, in standard deviations of the costs, and an iteration count."""


def find_matched_partners(
    reference: ReferenceData, pairs: list[ClassPair], percentile: float
) -> BoundarySamples:
    """Return the matched boundary samples. The two directions of a segment are adjacent."""
    parts = []
    for first, second in list_contrasts(pairs):
        forward = create_class_distances(reference, first, second)
        if percentile < 100:
            forward = forward.cache_matrix()
        selected = [
            distances.queries[
                select_correct_boundary_samples(reference, distances, label, percentile)
            ]
            for distances, label in ((forward, first), (forward.transpose(), second))
        ]
        minority, majority = sorted(selected, key=len)
        strata = [(majority, minority)]
        if reference.is_regression:
            strata = split_by_prediction(reference, majority, minority)
        segments = BoundarySamples.concatenate(
            [_list_directions(reference, *_match_samples(reference, *s), pairs) for s in strata]
        )
        if reference.is_regression:
            segments = assign_pair_thresholds(reference, segments)
        parts.append(segments[segments.map_index >= 0])
    return BoundarySamples.concatenate(parts)


def _match_samples(
    reference: ReferenceData, majority: np.ndarray, minority: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return every sample of `majority` and its partner in `minority`, sorted by partner."""
    if not len(minority):
        return minority, minority
    partners = np.empty_like(majority)
    block_count = -(-len(majority) // _MAX_BLOCK_SIZE)
    for block in range(block_count):
        # Blocks are strided, so that each has its share of every site in sorted data.
        pool = minority[block % len(minority) :: block_count]
        distances = PairwiseDistances(reference, majority[block::block_count], pool)
        partners[block::block_count] = pool[solve_balanced_assignment(distances.compute_matrix())]
    order = np.argsort(partners, kind="stable")
    return majority[order], partners[order]


def solve_balanced_assignment(costs: np.ndarray) -> np.ndarray:
    """Return each row's column, at the least total cost, using the columns as evenly as possible.

    Each column has `use_count` required slots, and one optional slot if rows remain. Dummy rows
    fill the optional slots that are not needed, which makes the problem square. Subtracting a
    potential from every slot then leaves the optimum unchanged, and good potentials make the
    solver's augmenting paths short.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    row_count, column_count = costs.shape
    use_count, remainder = divmod(row_count, column_count)
    potentials = np.zeros(column_count)
    if row_count >= _MIN_WARM_START_SIZE and use_count:
        potentials = _estimate_potentials(costs)
    size = (use_count + (remainder > 0)) * column_count
    square = np.empty((size, size))
    slots = square.reshape(size, -1, column_count)  # a view: (rows, uses, columns)
    np.subtract(costs[:, None], potentials, out=slots[:row_count, :use_count])
    if remainder:
        # Only the most popular columns, which have the lowest potentials, take one more row.
        capped = np.minimum(potentials, np.partition(potentials, remainder - 1)[remainder - 1])
        np.subtract(costs, capped, out=slots[:row_count, -1])
        slots[row_count:, :-1] = np.inf
        slots[row_count:, -1] = -capped
    return linear_sum_assignment(square)[1][:row_count] % column_count


def _estimate_potentials(costs: np.ndarray) -> np.ndarray:
    """Approximate the columns' dual variables, by Sinkhorn iterations at falling temperatures."""
    use_count, remainder = divmod(costs.shape[0], costs.shape[1])
    potentials = costs.mean(axis=0)
    reduced = (costs - potentials).astype(np.float32)
    reduced -= reduced.min(axis=1, keepdims=True)
    scale = float(reduced[::8].std())
    if not 0 < scale < np.inf:
        return potentials
    for relative_temperature, iteration_count in _SINKHORN_SCHEDULE:
        temperature = relative_temperature * scale
        # The floor avoids denormal numbers, which are slow, and columns that sum to 0.
        kernel = np.exp(np.maximum(reduced * (-1 / temperature), -40))
        shifts = np.zeros(len(potentials), dtype=np.float32)
        for _ in range(iteration_count):
            loads = (1 / (kernel @ np.exp(shifts))) @ kernel
            shifts = np.log(use_count / loads)
            if remainder:
                raised = potentials / temperature + np.log((use_count + 1) / loads)
                cutoff = np.partition(raised, remainder - 1)[remainder - 1]
                capped = np.minimum(raised, cutoff) - potentials / temperature
                shifts = np.maximum(shifts, capped.astype(np.float32))
            shifts = shifts.clip(-20, 20)
        potentials = potentials + temperature * shifts
        reduced -= temperature * shifts
        reduced -= reduced.min(axis=1, keepdims=True)
    return potentials


def _list_directions(
    reference: ReferenceData, samples: np.ndarray, partners: np.ndarray, pairs: list[ClassPair]
) -> BoundarySamples:
    """Return each segment from both ends. A direction that is not in `pairs` has map index −1."""
    starts = np.column_stack([samples, partners]).ravel()
    ends = np.column_stack([partners, samples]).ravel()
    original, counterfactual = reference.end_predictions[starts], reference.end_predictions[ends]
    map_indices = np.full((reference.class_count, reference.class_count), -1)
    map_indices[tuple(np.transpose(pairs))] = np.arange(len(pairs))
    return BoundarySamples(
        indices=starts,
        original_class=original,
        counterfactual_class=counterfactual,
        partners=ends[:, None],
        # Distances only rank a sample's partners, and here it has one.
        squared_distances=np.ones((len(starts), 1)),
        error_bounds=np.zeros((len(starts), 1)),
        map_index=map_indices[original, counterfactual],
        cluster_id=np.repeat(np.unique(partners, return_inverse=True)[1], 2),
    )
