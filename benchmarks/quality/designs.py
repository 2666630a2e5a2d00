"""Simulated study designs for the permutation test, with planted effects."""

from dataclasses import dataclass

import numpy as np

import neuro

N_REGIONS = 20
"""The atlas size, which gives 190 edges with the correlations of a connectome."""


@dataclass
class SimulatedStudy:
    X: np.ndarray
    y: np.ndarray
    rng: np.random.Generator
    planted: np.ndarray
    groups: np.ndarray | None = None
    strata: np.ndarray | None = None

    @classmethod
    def from_labels(cls, y: np.ndarray, rng: np.random.Generator) -> "SimulatedStudy":
        X = simulate_noise(len(y), rng)
        return cls(X, y, rng, planted=np.zeros(X.shape[1], dtype=bool))

    def choose_edges(self, fraction: float) -> np.ndarray:
        unplanted = np.flatnonzero(~self.planted)
        return self.rng.choice(unplanted, round(fraction * len(self.planted)), replace=False)

    def add_effect(self, edges: np.ndarray, effects: np.ndarray) -> None:
        """Add each scan's effect to `edges`, with a random sign per edge."""
        self.X[:, edges] += np.outer(effects, self.rng.choice([-1, 1], len(edges)))

    def plant_effect(self, fraction: float, effects: np.ndarray) -> "SimulatedStudy":
        edges = self.choose_edges(fraction)
        self.add_effect(edges, effects)
        self.planted[edges] = True
        return self


def simulate_noise(n_scans: int, rng: np.random.Generator) -> np.ndarray:
    atlas = neuro.brainnetome().subset(range(1, N_REGIONS + 1))
    X = neuro.simulate_connectomes(atlas, n_scans, n_edges=0, seed=rng.integers(2**31)).X
    return (X - X.mean(axis=0)) / X.std(axis=0)


def simulate_two_classes(
    rng: np.random.Generator, fraction: float, minority_count: int = 60
) -> SimulatedStudy:
    """Simulate 120 subjects, with an effect of t ≈ 6 for any class sizes."""
    y = (rng.permutation(120) < minority_count).astype(np.int64)
    difference = 6 * np.sqrt(1 / minority_count + 1 / (120 - minority_count))
    return SimulatedStudy.from_labels(y, rng).plant_effect(fraction, difference * y)


def simulate_continuous_label(rng: np.random.Generator, fraction: float) -> SimulatedStudy:
    y = rng.normal(size=120)
    return SimulatedStudy.from_labels(y, rng).plant_effect(fraction, 6 / 120**0.5 * y)


def simulate_interaction(rng: np.random.Generator, fraction: float) -> SimulatedStudy:
    """Simulate two sets of edges that covary positively in one class, negatively in the other."""
    y = rng.permutation(120) % 2
    amplitudes = 3 * rng.choice([-1, 1], 120)
    study = (
        SimulatedStudy.from_labels(y, rng)
        .plant_effect(fraction / 2, amplitudes)
        .plant_effect(fraction / 2, amplitudes * (2 * y - 1))
    )
    study.X /= study.X.std(axis=0)  # the variance must not identify the planted edges
    return study


def simulate_repeated_scans(
    rng: np.random.Generator, fraction: float, grouped: bool = True
) -> SimulatedStudy:
    """Simulate 50 subjects with one label and 1 to 4 scans each, which share half their noise."""
    subjects = np.repeat(np.arange(50), rng.integers(1, 5, 50))
    study = SimulatedStudy.from_labels(subjects % 2, rng)
    study.X = (study.X + simulate_noise(50, rng)[subjects]) / np.float32(2**0.5)
    study.groups = subjects if grouped else None
    return study.plant_effect(fraction, 1.5 * study.y)


def simulate_within_subjects(rng: np.random.Generator, fraction: float) -> SimulatedStudy:
    """Simulate 24 subjects with 2 or 3 scans in each of two sessions, which share noise."""
    sessions = np.repeat(np.arange(48), rng.integers(2, 4, 48))
    study = SimulatedStudy.from_labels(sessions % 2, rng)
    study.groups = sessions // 2
    shared_noise = simulate_noise(48, rng)[sessions] + simulate_noise(24, rng)[study.groups]
    study.X = (study.X + shared_noise) / np.float32(3**0.5)
    return study.plant_effect(fraction, 1.3 * study.y)


def simulate_site_confound(
    rng: np.random.Generator, fraction: float, stratified: bool = True
) -> SimulatedStudy:
    """Simulate sites with 75% and 25% patients, where a fifth of the edges differ by site."""
    site = np.arange(120) % 2
    study = SimulatedStudy.from_labels(np.where(np.arange(120) < 90, site, 1 - site), rng)
    study.strata = site if stratified else None
    study.plant_effect(fraction, 1.3 * study.y)
    study.add_effect(study.choose_edges(0.2), 1.5 * site)
    return study
