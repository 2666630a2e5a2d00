"""Compute the paper's statistics from the fold results."""

import numpy as np
import pandas as pd
from scipy.stats import pearsonr, spearmanr, zscore

from benchmarks.paper.datasets import IMPORTANT_DUPLICATES, N_INFORMATIVE, UNIMPORTANT_DUPLICATES
from benchmarks.paper.folds import Experiment


def compute_shap_correlations(experiment: Experiment) -> pd.DataFrame:
    """Compute r and p against SHAP in each fold with a nonzero map (Figs. 3, 6 and 8)."""
    bocsor, shap = experiment.rescale_maps("BoCSoR"), experiment.rescale_maps("SHAP")
    is_nonzero = bocsor.any(axis=1)
    result = pearsonr(bocsor[is_nonzero], shap[is_nonzero], axis=1)
    return pd.DataFrame({"r": result.statistic, "p": result.pvalue})


def compute_nonzero_correlation(experiment: Experiment) -> float:
    """Compute the mean r without the features that no tree uses, which every method scores 0."""
    pairs = zip(experiment.rescale_maps("BoCSoR"), experiment.rescale_maps("SHAP"), strict=True)
    return np.mean([pearsonr(a[a + b > 0], b[a + b > 0]).statistic for a, b in pairs if a.any()])


def compute_max_correlations(experiment: Experiment) -> dict[str, np.ndarray]:
    """Compute each feature's largest |r| with another feature, as (n_folds, 5) (Figs. 4 and 9).

    The features are the five on which the methods agree most, and the five on which they agree
    least. Features that both score 0 are excluded, because thousands of edges would tie.
    """
    most_similar, least_similar = [], []
    maps = experiment.rescale_maps("BoCSoR"), experiment.rescale_maps("SHAP")
    for bocsor, shap, X in zip(*maps, experiment.inputs, strict=True):
        nonzero = np.flatnonzero(bocsor + shap)
        order = nonzero[np.argsort(abs(bocsor - shap)[nonzero], kind="stable")]
        most_similar.append(_compute_max_correlation(X, order[:5]))
        least_similar.append(_compute_max_correlation(X, order[-5:]))
    return {"most alike": np.array(most_similar), "least alike": np.array(least_similar)}


def compute_duplicate_differences(experiment: Experiment) -> dict[str, np.ndarray]:
    """Compute BoCSoR minus SHAP on the duplicated features, as (n_folds, 4) (Fig. 7)."""
    difference = experiment.rescale_maps("BoCSoR") - experiment.rescale_maps("SHAP")
    return {
        "important": difference[:, IMPORTANT_DUPLICATES],
        "unimportant": difference[:, UNIMPORTANT_DUPLICATES],
    }


def compute_control_difference(experiment: Experiment) -> float:
    """Compute the control for Fig. 7: the median on the two important features in Dataset 1."""
    return np.median((experiment.rescale_maps("BoCSoR") - experiment.rescale_maps("SHAP"))[:, :2])


def compute_trend(experiment: Experiment, method: str) -> dict[str, float]:
    """Compute the mean curve's Spearman ρ with the planted order, and its largest drop (Fig. 2)."""
    curve = experiment.rescale_maps(method).mean(axis=0)
    planted_order = -np.arange(len(curve)).clip(N_INFORMATIVE - 1)
    return {"rho": spearmanr(curve, planted_order).statistic, "largest drop": -np.diff(curve).min()}


def compute_duplicate_gap(experiment: Experiment, method: str) -> float:
    """Compute the mean absolute difference of an important feature from its duplicate (Fig. 5)."""
    duplicates = experiment.rescale_maps(method)[:, IMPORTANT_DUPLICATES]
    return abs(duplicates[:, :2] - duplicates[:, 2:]).mean()


def _compute_max_correlation(X: np.ndarray, features: np.ndarray) -> np.ndarray:
    z = zscore(X)
    r = abs(z[:, features].T @ z) / len(z)
    r[np.arange(len(features)), features] = 0
    return r.max(axis=1)
