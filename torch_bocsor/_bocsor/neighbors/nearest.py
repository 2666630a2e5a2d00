"""The paper's partners: each sample's k nearest neighbours in the other class."""

import numpy as np

from torch_bocsor._bocsor.neighbors.boundary import BoundarySamples, ClassPair, list_contrasts
from torch_bocsor._bocsor.neighbors.distances import PairwiseDistances
from torch_bocsor._bocsor.reference import ReferenceData


def find_nearest_partners(
    reference: ReferenceData, pairs: list[ClassPair], percentile: float, k: int
) -> BoundarySamples:
    """Return the boundary samples of each pair of classes, with their nearest neighbours."""
    parts = {}
    for first, second in list_contrasts(pairs):
        # One distance matrix serves both directions.
        forward = create_class_distances(reference, first, second).cache_matrix()
        directions = {(first, second): forward, (second, first): forward.transpose()}
        for pair in directions.keys() & pairs:
            distances = directions[pair]
            selected = select_correct_boundary_samples(reference, distances, pair[0], percentile)
            maps = np.full(len(selected), pairs.index(pair))
            parts[pair] = attach_neighbors(distances, selected, pair, k, maps)
    return BoundarySamples.concatenate([parts[pair] for pair in pairs])


def find_input_partners(reference: ReferenceData, targets: np.ndarray, k: int) -> BoundarySamples:
    """Return every input with its nearest neighbours in its target class, and its own map."""
    classes = _resolve_targets(reference, targets)
    parts = []
    for target in np.unique(classes):
        inputs = np.flatnonzero(classes == target)
        pool = np.flatnonzero(reference.end_labels == target)
        distances = PairwiseDistances(reference, inputs, pool)
        selected = np.arange(len(inputs))
        pair = reference.start_predictions[inputs], target
        parts.append(attach_neighbors(distances, selected, pair, k, inputs))
    return BoundarySamples.concatenate(parts)


def create_class_distances(reference: ReferenceData, first: int, second: int) -> PairwiseDistances:
    queries, pool = (np.flatnonzero(reference.end_labels == label) for label in (first, second))
    return PairwiseDistances(reference, queries, pool)


def select_correct_boundary_samples(
    reference: ReferenceData, distances: PairwiseDistances, label: int, percentile: float
) -> np.ndarray:
    """Return the indices into `distances.queries` that are near the pool and predicted `label`."""
    is_near = distances.is_within_percentile(percentile)
    return np.flatnonzero(is_near & (reference.end_predictions[distances.queries] == label))


def _resolve_targets(reference: ReferenceData, targets: np.ndarray) -> np.ndarray:
    """Replace each target that equals the input's prediction by the nearest other class."""
    predictions, labels = reference.start_predictions, reference.end_labels
    resolved = targets.copy()
    for original in np.unique(predictions[targets == predictions]):
        inputs = np.flatnonzero((predictions == original) & (targets == original))
        pool = np.flatnonzero(labels != original)
        classes = np.unique(labels[pool])
        if len(classes) > 1:
            distances = PairwiseDistances(reference, inputs, pool)
            classes = labels[distances.find_nearest(np.arange(len(inputs)), k=1).indices[:, 0]]
        resolved[inputs] = classes
    return resolved


def attach_neighbors(
    distances: PairwiseDistances,
    selected: np.ndarray,
    classes: tuple[int | np.ndarray, int],
    k: int,
    map_indices: np.ndarray,
) -> BoundarySamples:
    """Return `distances.queries[selected]`, with the given original and counterfactual classes."""
    indices, max_pool_size = distances.queries[selected], len(distances.reference.ends) - 1
    neighbors = distances.find_nearest(selected, min(k, max_pool_size))
    return BoundarySamples(
        indices=indices,
        original_class=np.full(len(indices), classes[0]),
        counterfactual_class=np.full(len(indices), classes[1]),
        partners=neighbors.indices,
        squared_distances=neighbors.squared_distances,
        error_bounds=neighbors.error_bounds,
        map_index=map_indices,
        cluster_id=np.arange(len(indices)),
    )
