"""Count how often null statistics reach the observed ones, for columns and for clusters."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torch_bocsor.validation._inference.clusters import Exceedances, find_clusters
from torch_bocsor.validation._p_values import PValues, count_at_least

_TIE_TOLERANCE = 1e-4


class ClusterTest(NamedTuple):
    p_values: PValues
    """With each cluster's signed mass as the statistic, by descending magnitude."""
    members: list[np.ndarray]


class FamilyTest(NamedTuple):
    p_values: PValues
    clusters: dict[str, ClusterTest]


class _NullCounter:
    """Compares the tiles of one null distribution with the observed statistics."""

    def __init__(self, evidence: Tensor, two_sided: bool, threshold: float | None) -> None:
        # Lower the thresholds by the rounding error, so that a tie counts as an exceedance.
        self.thresholds = evidence - _TIE_TOLERANCE * evidence.abs().clamp(min=1)
        self.counts = torch.zeros_like(evidence, dtype=torch.int64)
        self._two_sided = two_sided
        self._cluster_threshold = threshold
        self._maxima: Tensor | None = None
        self._exceedances: list[Exceedances] = []

    def add_tile(self, columns: slice, statistics: Tensor) -> None:
        """Count (columns, draws) `statistics`, overwriting them."""
        if self._cluster_threshold is None:
            evidence = statistics.abs_() if self._two_sided else statistics
        else:
            evidence = statistics.abs() if self._two_sided else statistics
            found = _find_exceedances(statistics, evidence, self._cluster_threshold)
            self._exceedances.append(found._replace(features=found.features + columns.start))
        maxima = evidence.amax(dim=0)
        self._maxima = maxima if self._maxima is None else torch.maximum(maxima, self._maxima)
        self.counts[columns] += evidence.ge_(self.thresholds[columns, None]).sum(dim=1).long()

    def pop_batch(self) -> tuple[np.ndarray, Exceedances | None]:
        """Return and clear each draw's maximum, and the entries of its clusters."""
        assert self._maxima is not None
        maxima, exceedances = self._maxima.cpu().numpy(), self._exceedances
        self._maxima, self._exceedances = None, []
        if not exceedances:
            return maxima, None
        return maxima, Exceedances(*map(np.concatenate, zip(*exceedances, strict=True)))


def _find_exceedances(statistics: Tensor, evidence: Tensor, threshold: float) -> Exceedances:
    if evidence.is_cpu:  # NumPy finds rare entries several times as fast
        indices = torch.from_numpy(np.flatnonzero(evidence.numpy() > threshold))
    else:
        indices = (evidence.flatten() > threshold).nonzero()[:, 0]
    values = statistics.flatten()[indices].cpu().numpy()
    features, draws = np.divmod(indices.cpu().numpy(), statistics.shape[1])
    return Exceedances(features, draws, values - np.copysign(threshold, values))


class _ClusterCounter:
    """Compares the clusters of both null distributions with the observed clusters."""

    def __init__(self, observed: Exceedances, incidence: sparse.csr_array) -> None:
        clusters = find_clusters(observed, incidence)
        order = np.argsort(-abs(clusters.masses), kind="stable")
        by_cluster = observed.features[np.argsort(clusters.cluster_ids, kind="stable")]
        members = np.split(by_cluster, np.cumsum(np.bincount(clusters.cluster_ids))[:-1])
        self._members = [members[index] for index in order]
        self._masses = clusters.masses[order]
        self._thresholds = abs(self._masses) - _TIE_TOLERANCE * abs(self._masses).clip(min=1)
        self._incidence = incidence
        self._counts = np.zeros((2, len(order)), dtype=np.int64)
        self._cluster_counts = np.zeros((2, 1), dtype=np.int64)
        self._maxima: list[list[np.ndarray]] = [[], []]

    def add_batch(self, null_index: int, exceedances: Exceedances, draw_count: int) -> None:
        clusters = find_clusters(exceedances, self._incidence)
        masses, maxima = abs(clusters.masses), np.zeros(draw_count)
        np.maximum.at(maxima, clusters.draws, masses)
        self._maxima[null_index].append(maxima)
        self._counts[null_index] += count_at_least(masses, self._thresholds)
        self._cluster_counts[null_index] += len(masses)

    def compute_test(self) -> ClusterTest:
        # A cluster's uncorrected p-value compares it with all clusters of all draws.
        p_values = ((1 + self._counts) / (1 + self._cluster_counts)).max(axis=0)
        maxima = [np.concatenate(batches) for batches in self._maxima]
        test = PValues.from_nulls(self._masses, self._thresholds, p_values, maxima)
        return ClusterTest(test, self._members)


class ExceedanceCounter:
    """Collects both null distributions of one test, for its columns and its clusters."""

    def __init__(
        self,
        statistics: Tensor,
        two_sided: bool,
        graphs: dict[str, sparse.csr_array],
        cluster_threshold: float,
    ) -> None:
        evidence = statistics.abs() if two_sided else statistics
        threshold = cluster_threshold if graphs else None
        self.nulls = [_NullCounter(evidence, two_sided, threshold) for _ in range(2)]
        self._statistics = statistics
        self._maxima: list[list[np.ndarray]] = [[], []]
        observed = _find_exceedances(statistics[:, None], evidence[:, None], cluster_threshold)
        self._clusters = {name: _ClusterCounter(observed, graph) for name, graph in graphs.items()}

    def finish_batch(self) -> None:
        for null_index, null in enumerate(self.nulls):
            maxima, exceedances = null.pop_batch()
            self._maxima[null_index].append(maxima)
            for counter in self._clusters.values():
                assert exceedances is not None
                counter.add_batch(null_index, exceedances, len(maxima))

    def compute_test(self) -> FamilyTest:
        maxima = [np.concatenate(batches) for batches in self._maxima]
        counts = torch.maximum(*(null.counts for null in self.nulls)).cpu().numpy()
        p_values = PValues.from_nulls(
            self._statistics.cpu().numpy(),
            self.nulls[0].thresholds.cpu().numpy(),
            (1 + counts) / (1 + len(maxima[0])),
            maxima,
        )
        clusters = {name: counter.compute_test() for name, counter in self._clusters.items()}
        return FamilyTest(p_values, clusters)
