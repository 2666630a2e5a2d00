"""Simulated connectomes with known differences between two classes."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from neuro._arrays import allocate_array
from neuro._atlas.atlas import Atlas
from neuro._atlas.regions import get_group_codes
from neuro._docstrings import fill_doc
from neuro._geometry.hemispheres import get_homotopic_pair_ids
from neuro._messages import check_choice, check_count
from neuro._spaces.edges import EdgeSpace
from neuro._spaces.scans import compute_correlations, run_per_scan

# Fractions of a region's variance. The remainder is independent noise.
_GLOBAL, _NETWORK, _HOMOTOPIC = 0.08, 0.22, 0.2
_SUBJECT_STD = 0.04  # of the loadings on the global and network signals


@fill_doc
@dataclass(frozen=True, repr=False, eq=False)
class Simulation:
    """The result of `simulate_connectomes`: simulated scans, with their ground truth.

    Attributes
    ----------
    X : ndarray of shape (n_scans, n_features) or (n_scans, n_regions, n_regions)
        Pearson correlations as float32, in the layout of `space`.
    y : ndarray of shape (n_scans,)
        The class of each scan, 0 or 1, balanced and shuffled.
    planted : ndarray of int
        Ascending indices of the planted edges in a flattened row; two each in ``"matrix"`` order.
    truth : ndarray
        The planted difference, class 1 minus class 0, in the shape of one row.
    space : EdgeSpace
        The space of the features.

    Examples
    --------
    %(edge_example)s
    >>> scans.truth.nonzero()[0].tolist() == scans.planted.tolist()
    True
    """

    X: np.ndarray
    y: np.ndarray
    planted: np.ndarray
    truth: np.ndarray
    space: EdgeSpace

    def __repr__(self) -> str:
        return f"<Simulation: {len(self.X):,} simulated scans of {self.space.describe_features()}>"


def simulate_connectomes(
    atlas: Atlas,
    n_scans: int = 600,
    *,
    n_edges: int | None = None,
    effect: float = 0.2,
    order: Literal["tril", "triu", "matrix"] = "tril",
    n_timepoints: int = 200,
    seed: int = 0,
) -> Simulation:
    """Simulate the connectomes of two classes that differ only in a few planted edges.

    Each scan is the correlation matrix of a finite time series. Regions share a global signal,
    a signal with their network and one with their homotopic region, with strengths that vary
    from subject to subject. The signal is sparse, so a classifier needs weight decay or plain SGD
    to find it.

    Parameters
    ----------
    atlas : Atlas
        Its ``network`` column gives the networks; without one, seven are drawn at random.
    n_scans : int, default=600
        The number of scans, of both classes together.
    n_edges : int, optional
        The number of edges that differ: by default 50, or one per four regions if that is fewer.
    effect : float, default=0.2
        The approximate class difference in each planted correlation. Half of them are stronger in
        class 1, and half weaker.
    order : {"tril", "triu", "matrix"}, default="tril"
        The layout of the features, as in `EdgeSpace`.
    n_timepoints : int, default=200
        Independent time points per scan; fewer give noisier correlations.
    seed : int, default=0
        The seed of the random generator.

    Returns
    -------
    Simulation
        The scans `X`, their classes `y`, and the `planted` edges.

    Examples
    --------
    >>> import neuro
    >>> data = neuro.simulate_connectomes(neuro.brainnetome(), n_scans=20)
    >>> data.X.shape, data.planted.shape
    ((20, 30135), (50,))
    """
    check_choice("order", order, ("tril", "triu", "matrix"))
    space = EdgeSpace(atlas, order)
    n_edges = min(50, max(len(atlas) // 4, 1)) if n_edges is None else n_edges
    check_count("n_scans", n_scans, minimum=2)
    check_count("n_edges", n_edges, minimum=0)
    check_count("n_timepoints", n_timepoints, minimum=3)
    X = allocate_array((n_scans, *space.shape), np.float32, "Lower n_scans.")
    rng = np.random.default_rng(seed)
    endpoints = _sample_edges(len(atlas), n_edges, rng)
    signs = np.resize([1.0, -1.0], n_edges)
    model = _SignalModel(atlas, endpoints, signs, effect, rng)
    y = rng.permutation(np.arange(n_scans, dtype=np.int64) % 2)
    subject_rngs = rng.spawn(n_scans)

    def simulate_scan(scan: int) -> None:
        signals = model.sample_signals(y[scan], n_timepoints, subject_rngs[scan])
        matrix, _ = compute_correlations(signals, np.float32)
        X[scan] = space.extract_features(matrix)

    run_per_scan(simulate_scan, n_scans)
    sign_matrix = np.zeros((len(atlas), len(atlas)), np.float32)
    sign_matrix[endpoints[0], endpoints[1]] = sign_matrix[endpoints[1], endpoints[0]] = signs
    sign_row = space.extract_features(sign_matrix)
    return Simulation(X, y, np.flatnonzero(sign_row), sign_row * np.float32(effect), space)


def _sample_edges(region_count: int, n_edges: int, rng: np.random.Generator) -> np.ndarray:
    pairs = np.array(np.triu_indices(region_count, 1))
    if n_edges > pairs.shape[1]:
        raise ValueError(f"n_edges is {n_edges}, but the atlas has only {pairs.shape[1]} edges.")
    if 2 * n_edges <= region_count:  # with no region in two edges, a large effect always fits
        return rng.permutation(region_count)[: 2 * n_edges].reshape(2, -1)
    return pairs[:, rng.choice(pairs.shape[1], n_edges, replace=False)]


class _SignalModel:
    """Region signals as mixtures of independent sources, one per network, homotopic pair and edge.

    A planted edge's source enters its two regions with equal signs in one class and opposite
    signs in the other, so no variance and no other edge depends on the class.
    """

    def __init__(
        self,
        atlas: Atlas,
        endpoints: np.ndarray,
        signs: np.ndarray,
        effect: float,
        rng: np.random.Generator,
    ) -> None:
        n = len(atlas)
        degrees = np.bincount(endpoints.ravel(), minlength=n)
        max_effect = 1 / max(degrees.max(), 1)
        if not 0 <= effect <= max_effect:
            raise ValueError(
                f"effect must be from 0 to {max_effect:.3g} with these edges; got {effect!r}."
            )
        self.pair_ids = get_homotopic_pair_ids(atlas.regions)
        if "network" in atlas.regions:
            networks = get_group_codes(atlas.regions, "network")[0]
        else:
            networks = rng.integers(7, size=n)[self.pair_ids]
        membership = networks == np.arange(networks.max() + 1)[:, None]
        mean_loadings = np.vstack([np.full(n, _GLOBAL**0.5), membership * _NETWORK**0.5])
        self.loadings = mean_loadings * rng.uniform(0.6, 1.4, mean_loadings.shape)
        self.noise_scale = np.sqrt(1 - degrees * effect / 2).astype(np.float32)
        self.planted = np.zeros((2, len(signs), n), np.float32)  # class, source, region
        sources = np.arange(len(signs))
        self.planted[:, sources, endpoints[0]] = np.sqrt(effect / 2)
        self.planted[:, sources, endpoints[1]] = np.sqrt(effect / 2) * np.outer([-1, 1], signs)

    def sample_signals(self, label: int, n_timepoints: int, rng: np.random.Generator) -> np.ndarray:
        """Draw one subject, and return one scan as (time, regions)."""

        def sample_sources(source_count: int) -> np.ndarray:
            # Uniform sources are several times faster to sample, and correlate as Gaussians do.
            return (rng.random((n_timepoints, source_count), np.float32) - 0.5) * 12**0.5

        gains = rng.lognormal(0, 0.1, (len(self.loadings), 1))
        loadings = rng.normal(self.loadings * gains, _SUBJECT_STD).astype(np.float32)
        signals = sample_sources(len(self.pair_ids)) * (1 - _GLOBAL - _NETWORK - _HOMOTOPIC) ** 0.5
        signals += (sample_sources(self.pair_ids.max() + 1) * _HOMOTOPIC**0.5)[:, self.pair_ids]
        signals += sample_sources(len(loadings)) @ loadings
        signals *= self.noise_scale
        signals += sample_sources(self.planted.shape[1]) @ self.planted[label]
        return signals
