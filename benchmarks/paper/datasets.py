"""Generate the paper's two synthetic datasets, and simulated replacements for its HCP scans."""

import numpy as np
from sklearn.datasets import make_classification
from sklearn.preprocessing import scale

from benchmarks.common.planted import Scans, plant_blocks
from benchmarks.common.real import Dataset

N_INFORMATIVE, N_REDUNDANT = 5, 10
IMPORTANT_DUPLICATES, UNIMPORTANT_DUPLICATES = slice(0, 4), slice(11, 15)


def make_dataset1(seed: int) -> Dataset:
    """Generate five informative features, then ten combinations with linearly increasing noise."""
    X, y = make_classification(
        1000,
        N_INFORMATIVE + N_REDUNDANT,
        n_informative=N_INFORMATIVE,
        n_redundant=N_REDUNDANT,
        shuffle=False,
        random_state=seed,
    )
    noise = np.r_[np.zeros(N_INFORMATIVE), np.linspace(0.2, 2, N_REDUNDANT)]
    return Dataset(scale(scale(X) + noise * np.random.default_rng(seed).normal(size=X.shape)), y)


def make_dataset2(seed: int) -> Dataset:
    """Copy the first two and the last two features of Dataset 1 over their neighbors."""
    X, y, _ = make_dataset1(seed)
    return Dataset(X[:, [0, 1, 0, 1, *range(4, 11), 13, 14, 13, 14]], y)


def simulate_brainnetome_scans() -> Scans:
    """Simulate 1,200 scans of 30,135 edges, with class differences between five pairs of gyri."""
    scans = Scans.simulate(1200, 246, seed=0)
    plant_blocks(scans, n_blocks=5)
    return scans
