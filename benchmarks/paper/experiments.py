"""Run one Monte Carlo fold of each experiment: train, then explain with BoCSoR and SHAP."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import shap
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from benchmarks.common.boosting import create_catboost, create_small_catboost
from benchmarks.common.real import Dataset
from benchmarks.common.timing import time_call
from torch_bocsor import BoCSoR, BoCSoRResult, ExpectedBoCSoR, from_estimator

CLASSIFIERS = {"CatBoost": create_catboost, "MLP": MLPClassifier, "GPC": GaussianProcessClassifier}
make_connectome_classifier = partial(create_small_catboost, rsm=0.1)
STEP_COUNTS = (2, 3, 5, 10, 20)
KERNEL_SHAP_MAX_FEATURES = 2500  # Its regression has twice as many rows as features.


@dataclass
class Fold:
    accuracy: float
    maps: dict[str, np.ndarray] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    n_boundary: int = 0
    n_crossing: int = 0

    def time_call(self, name: str, function: Callable[[], Any]) -> Any:
        self.seconds[name], result = time_call(function)
        return result


def run_synthetic_fold(make_dataset: Callable[[int], Dataset], classifier: str, seed: int) -> Fold:
    model = CLASSIFIERS[classifier](random_state=seed)
    fold, X, y = _fit_model(model, make_dataset(seed), seed)
    boundary_rows = _run_bocsor(fold, model, X, y)
    fold.maps["SHAP"] = fold.time_call(
        "SHAP", lambda: _compute_kernel_shap(model, X, boundary_rows, 5, 256)
    )
    expected_bocsor = _compute_global_map(ExpectedBoCSoR(from_estimator(model), X, y))
    fold.maps["ExpectedBoCSoR"] = expected_bocsor.importance.numpy()
    return fold


def run_connectome_fold(data: Dataset, seed: int) -> Fold:
    model = make_connectome_classifier(random_state=seed)
    fold, X, y = _fit_model(model, data, seed)
    boundary_rows = _run_bocsor(fold, model, X, y)
    values = fold.time_call(
        "TreeSHAP", lambda: shap.TreeExplainer(model).shap_values(boundary_rows)
    )
    fold.maps["SHAP"] = abs(values).mean(axis=0)
    if X.shape[1] <= KERNEL_SHAP_MAX_FEATURES:
        fold.time_call("SHAP", lambda: _compute_kernel_shap(model, X, boundary_rows, 1, "auto"))
    return fold


def run_step_fold(data: Dataset, seed: int) -> pd.Series:
    """Compute the percentage of boundary rows with a counterfactual, by k and steps (Table 3)."""
    model = make_connectome_classifier(random_state=seed)
    _, X, y = _fit_model(model, data, seed)
    forward = from_estimator(model)
    one_group = np.zeros(X.shape[1], dtype=int)  # Only the search matters here, not the swaps.

    def compute_percentage(k: int, steps: int) -> float:
        result = _compute_global_map(
            BoCSoR(forward, X, y, k=k, steps=steps), feature_mask=one_group
        )
        return 100 * result.n_counterfactuals / len(result.boundary_indices)

    return pd.Series(
        {(k, steps): compute_percentage(k, steps) for k in (1, 10) for steps in STEP_COUNTS}
    )


def _fit_model(model: Any, data: Dataset, seed: int) -> tuple[Fold, np.ndarray, np.ndarray]:
    """Train on a random 80% of the rows, and return the fold with those rows and their labels."""
    X, X_test, y, y_test = train_test_split(
        data.X, data.y, test_size=0.2, stratify=data.y, random_state=seed
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return Fold(model.fit(X, y).score(X_test, y_test)), X, y


def _run_bocsor(fold: Fold, model: Any, X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Add BoCSoR's map to the fold, and return its boundary rows for SHAP to explain."""
    result = fold.time_call(
        "BoCSoR", lambda: _compute_global_map(BoCSoR(from_estimator(model), X, y))
    )
    fold.maps["BoCSoR"] = result.importance.numpy()
    fold.n_boundary, fold.n_crossing = len(result.boundary_indices), result.n_crossing
    return X[result.boundary_indices.numpy()]


def _compute_global_map(explainer: BoCSoR, **options: Any) -> BoCSoRResult:
    with warnings.catch_warnings():  # The tables report the number of empty maps.
        warnings.filterwarnings("ignore", "No single swap crosses|The map relies on only")
        return explainer.attribute_global(**options)


def _compute_kernel_shap(
    model: Any, X: np.ndarray, rows: np.ndarray, n_centroids: int, n_samples: int | str
) -> np.ndarray:
    np.random.seed(0)  # noqa: NPY002 (shap draws from the global generator)
    explainer = shap.KernelExplainer(
        lambda x: model.predict_proba(x)[:, 1], shap.kmeans(X, n_centroids)
    )
    # By default shap would keep only ten features per row.
    values = explainer.shap_values(rows, nsamples=n_samples, l1_reg=False, silent=True)
    return abs(values).mean(axis=0)
