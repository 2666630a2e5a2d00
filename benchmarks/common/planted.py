"""Simulated connectomes with class differences planted in known edges."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import neuro

N_HELD_OUT = 400


@dataclass
class Scans:
    """Simulated scans with no class difference, until one is planted."""

    X: np.ndarray
    y: np.ndarray
    space: neuro.EdgeSpace
    rng: np.random.Generator
    signal: np.ndarray
    """Which edges differ between the classes."""
    useful: np.ndarray
    """Those, and the edges that help to classify by cancelling their noise."""

    @classmethod
    def simulate(cls, n_scans: int, n_regions: int, seed: int, minority: int = 50) -> "Scans":
        """Simulate scans, of which `minority` percent, evenly spaced, are in class 1."""
        atlas = neuro.brainnetome()
        atlas = atlas.subset(atlas.regions.index[:n_regions])
        null = neuro.simulate_connectomes(atlas, n_scans, n_edges=0, seed=seed)
        y = np.diff(np.arange(n_scans + 1) * minority // 100)
        masks = np.zeros((2, null.X.shape[1]), dtype=bool)
        return cls(null.X, y, null.space, np.random.default_rng([seed, 1]), *masks)

    @property
    def sign(self) -> np.ndarray:
        return 2 * self.y[:, None] - 1

    def draw_edges(self, n_edges: int) -> np.ndarray:
        return self.rng.choice(np.flatnonzero(~self.useful), n_edges, replace=False)

    def add_effect(self, edges: np.ndarray, amounts: np.ndarray, *, signal: bool = True) -> None:
        """Add `amounts` standard deviations, and rescale so that no variance reveals the edges."""
        mean, std = self.X[:, edges].mean(axis=0), self.X[:, edges].std(axis=0)
        changed = (self.X[:, edges] - mean) / std + amounts
        self.X[:, edges] = mean + std * changed / changed.std(axis=0)
        self.signal[edges], self.useful[edges] = signal, True

    def shift_means(self, edges: np.ndarray, difference: float) -> None:
        """Set the class means apart, upward in half of the edges and downward in the rest."""
        self.add_effect(edges, self.sign * np.resize([0.5, -0.5], len(edges)) * difference)


def plant_sparse(scans: Scans, strength: float = 1) -> None:
    scans.shift_means(scans.draw_edges(50), 0.5 * strength)


def plant_blocks(scans: Scans, strength: float = 1, n_blocks: int = 3) -> None:
    """Shift every edge between some pairs of gyri in the same direction."""
    gyrus = scans.space.atlas.regions.gyrus.to_numpy()
    ends = gyrus[np.stack(np.tril_indices(len(gyrus), -1))]
    pairs = scans.rng.choice(np.unique(gyrus), (n_blocks, 2), replace=False)
    for pair, direction in zip(pairs, np.resize([1, -1], n_blocks), strict=True):
        inside = np.isin(ends, pair).all(axis=0) & (ends[0] != ends[1])
        scans.add_effect(np.flatnonzero(inside), scans.sign * direction * 0.15 * strength)


def plant_suppressors(scans: Scans, strength: float = 1) -> None:
    """Add the difference and a shared nuisance to 25 edges, and the nuisance alone to 25 others."""
    nuisance = 1.5 * scans.rng.normal(size=(len(scans.y), 1))
    scans.add_effect(scans.draw_edges(25), scans.sign * 0.5 * strength + nuisance)
    scans.add_effect(scans.draw_edges(25), nuisance, signal=False)


def plant_duplicates(scans: Scans, strength: float = 1) -> None:
    """Shift 20 edges, and give 10 of them four exact copies each."""
    edges = scans.draw_edges(20)
    scans.shift_means(edges, 0.5 * strength)
    copies = scans.draw_edges(40)
    scans.X[:, copies] = scans.X[:, np.repeat(edges[:10], 4)]
    scans.signal[copies] = scans.useful[copies] = True


def plant_interaction(scans: Scans, strength: float = 1) -> None:
    """Correlate two sets of 10 edges positively in one class, and negatively in the other."""
    amplitude = 2 * strength * scans.rng.choice([-1, 1], size=(len(scans.y), 1))
    scans.add_effect(scans.draw_edges(10), amplitude)
    scans.add_effect(scans.draw_edges(10), amplitude * scans.sign)


CASES: dict[str, Callable[..., None]] = {
    case.__name__.removeprefix("plant_"): case
    for case in (plant_sparse, plant_blocks, plant_suppressors, plant_duplicates, plant_interaction)
}
