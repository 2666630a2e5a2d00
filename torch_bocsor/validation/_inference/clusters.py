"""Connected sets of features above a threshold, and their masses, for many maps at once."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components


class Exceedances(NamedTuple):
    """The entries of a (features, draws) table of statistics that exceed the threshold."""

    features: np.ndarray
    draws: np.ndarray
    excesses: np.ndarray
    """Each statistic's distance beyond the threshold, with the sign of the statistic."""


class Clusters(NamedTuple):
    cluster_ids: np.ndarray
    """The cluster of each exceedance."""
    draws: np.ndarray
    masses: np.ndarray
    """The sum of each cluster's excesses, which all have one sign."""


def find_clusters(exceedances: Exceedances, incidence: sparse.csr_array) -> Clusters:
    """Connect the exceedances of one draw and sign that share a column of `incidence`."""
    features, draws, excesses = exceedances
    links = incidence[features].tocoo()
    # Each draw and sign has its own copy of the nodes, so one search serves all draws.
    copies = 2 * draws.astype(np.int64) + (excesses > 0)
    nodes, node_ids = np.unique(
        copies[links.row] * incidence.shape[1] + links.col, return_inverse=True
    )
    size = len(features) + len(nodes)
    graph = sparse.coo_array((links.data, (links.row, len(features) + node_ids)), (size, size))
    cluster_count, labels = connected_components(graph, directed=False)
    cluster_ids = labels[: len(features)]
    cluster_draws = np.empty(cluster_count, dtype=np.int64)
    cluster_draws[cluster_ids] = draws
    return Clusters(cluster_ids, cluster_draws, np.bincount(cluster_ids, excesses, cluster_count))
