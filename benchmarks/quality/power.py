"""Power and error rates of the refit test, beside a max-t test on the same studies."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression, Ridge

from benchmarks.common.mlp import train_mlp
from benchmarks.quality import designs
from torch_bocsor import ExpectedBoCSoR, from_estimator, permutation_test

ALPHA = 0.05
N_PERMUTATIONS = 19  # the fewest that reach 0.05; more would give every method more power
N_STUDIES = 60
FIRST_SEED = 1000


def train_small_mlp(X: np.ndarray, y: np.ndarray) -> Callable:
    return train_mlp(X, y, hidden=(16,))


def train_large_mlp(X: np.ndarray, y: np.ndarray) -> Callable:
    return train_mlp(X, y, hidden=(32,), epochs=150, decay=0.05)


def train_regularised_logistic(X: np.ndarray, y: np.ndarray) -> Callable:
    """Fit a model that predicts the majority class for nearly all rows of permuted labels."""
    return from_estimator(LogisticRegression(C=0.02).fit(X, y))


def train_ridge(X: np.ndarray, y: np.ndarray) -> Callable:
    return from_estimator(Ridge(alpha=50).fit(X, y))


class Condition(NamedTuple):
    design: Callable[..., designs.SimulatedStudy]
    planted_fraction: float
    """The fraction of the edges that differ."""
    train: Callable[[np.ndarray, np.ndarray], Callable] = train_small_mlp
    n_studies: int = N_STUDIES


simulate_imbalanced = partial(designs.simulate_two_classes, minority_count=24)
CONDITIONS = {
    "No effect": Condition(designs.simulate_two_classes, 0, train_small_mlp, 300),
    "2% planted": Condition(designs.simulate_two_classes, 0.02),
    "10% planted": Condition(designs.simulate_two_classes, 0.1),
    "50% planted": Condition(designs.simulate_two_classes, 0.5),
    "90% planted": Condition(designs.simulate_two_classes, 0.9),
    "Classes of 80 to 20, no effect": Condition(simulate_imbalanced, 0),
    "Classes of 80 to 20": Condition(simulate_imbalanced, 0.1),
    "Classes of 80 to 20, cautious model": Condition(
        simulate_imbalanced, 0.1, train_regularised_logistic
    ),
    "Continuous label, ridge": Condition(designs.simulate_continuous_label, 0.1, train_ridge),
    "Interaction": Condition(designs.simulate_interaction, 0.1, train_large_mlp, 40),
    "Repeated scans, no effect": Condition(designs.simulate_repeated_scans, 0),
    "Repeated scans": Condition(designs.simulate_repeated_scans, 0.1),
    "Within subjects": Condition(designs.simulate_within_subjects, 0.1),
    "Site confound, no effect": Condition(designs.simulate_site_confound, 0),
    "Site confound": Condition(designs.simulate_site_confound, 0.1),
    "Repeated scans, `groups` left out": Condition(
        partial(designs.simulate_repeated_scans, grouped=False), 0, train_small_mlp, 20
    ),
    "Site confound, `strata` left out": Condition(
        partial(designs.simulate_site_confound, stratified=False), 0, train_small_mlp, 20
    ),
}


def compute_correlations(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return each feature's r with the label, which is monotonic in its t statistic."""
    X, y = X - X.mean(axis=0), y - y.mean()
    return y @ X / np.linalg.norm(X, axis=0) / np.linalg.norm(y)


def run_study(condition: Condition, seed: int) -> pd.DataFrame:
    study = condition.design(np.random.default_rng(seed), condition.planted_fraction)

    def explain(X: np.ndarray, y: np.ndarray) -> object:
        return ExpectedBoCSoR(condition.train(X, y), X, y, recenter=True).attribute_global()

    test = partial(
        permutation_test,
        inputs=study.X,
        labels=study.y,
        groups=study.groups,
        strata=study.strata,
        n_permutations=N_PERMUTATIONS,
        seed=seed,
    )
    tests = {"ExpectedBoCSoR": test(explain), "max-t": test(compute_correlations)}
    rows = []
    for method, result in tests.items():
        is_significant = result.p_fwe.numpy() <= ALPHA
        rows.append(
            {
                "method": method,
                "power": is_significant[study.planted].mean() if study.planted.any() else np.nan,
                "family-wise": is_significant[~study.planted].any(),
                "per feature": (result.p_values.numpy()[~study.planted] <= ALPHA).mean(),
            }
        )
    return pd.DataFrame(rows)


def list_runs() -> dict[tuple, Callable[[], pd.DataFrame]]:
    """List every study of every condition. Each condition has its own seeds."""
    return {
        ("test", name, seed): partial(run_study, condition, FIRST_SEED * number + seed)
        for number, (name, condition) in enumerate(CONDITIONS.items(), start=1)
        for seed in range(condition.n_studies)
    }


def compute_pooled_error_rates(results: pd.DataFrame) -> pd.Series:
    """Pool the conditions that use the test correctly, with 95% confidence intervals."""

    def format_rate(errors: pd.Series) -> str:
        low, high = binomtest(int(errors.sum()), len(errors)).proportion_ci()
        return f"{errors.mean():.1%} ({low:.1%} to {high:.1%}) of {len(errors):,}"

    valid_results = results[~results.case.str.contains("left out")]
    with_signal = valid_results.power.notna().rename("with signal")
    return valid_results.groupby([with_signal, "method"])["family-wise"].agg(format_rate)
