"""How often the 95% intervals of `study.metrics` cover the true score, on simulated data.

The true score is that of the study's own models on 10,000 new subjects. The intervals' variance
factors were chosen on other seeds.
"""

import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logsumexp
from scipy.stats import rankdata
from sklearn.base import BaseEstimator
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import RepeatedKFold

from torch_bocsor import confirm_model, cross_explain

N_STUDIES = 200
POPULATION_SIZE = 10_000


class Case(NamedTuple):
    class_shares: tuple[float, ...] = ()
    """Empty for a regression."""
    n_subjects: int = 100
    n_features: int = 100
    effect_size: float = 1.0
    n_scans: int = 1
    """Per subject, with a correlation of 0.64 between their noise."""
    n_repeats: int = 1
    is_confirmation: bool = False


BALANCED = (0.5, 0.5)
CASES = {
    "two classes": Case(BALANCED),
    "two classes, no signal": Case(BALANCED, effect_size=0),
    "two classes, 3 scans of 40 subjects": Case(BALANCED, 40, n_scans=3),
    "two classes, 600 subjects, 10 features": Case(BALANCED, 600, 10),
    "two classes, 20% and 80%": Case((0.2, 0.8)),
    "two classes, confirm_model": Case(BALANCED, is_confirmation=True),
    "three classes": Case((1 / 3,) * 3, 90),
    "regression": Case(),
    "regression, no signal": Case(effect_size=0),
    "regression, 3 scans of 40 subjects": Case(n_subjects=40, n_scans=3),
    "regression, repeated folds": Case(n_subjects=60, n_repeats=2),
    "regression, confirm_model": Case(is_confirmation=True),
}


def measure_coverage(case: Case) -> pd.Series:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The held-out")
        return pd.DataFrame([_check_coverage(case, seed) for seed in range(N_STUDIES)]).mean()


def _check_coverage(case: Case, seed: int) -> pd.Series:
    rng = np.random.default_rng([seed, 1])
    X, y, groups = _draw_sample(case, rng)
    estimator = (RidgeClassifier if case.class_shares else Ridge)(alpha=case.n_features)
    if case.is_confirmation:
        model = estimator.fit(*_draw_sample(case, rng)[:2])
        study = confirm_model(model, X, y, "haufe", n_permutations=1)
    else:
        cv = 5
        if case.n_repeats > 1:
            cv = RepeatedKFold(n_repeats=case.n_repeats, random_state=seed)
        study = cross_explain(estimator, X, y, "haufe", cv=cv, groups=groups, seed=seed)
    truth = np.mean([_score_population(case, model) for model in study.models], axis=0)
    return (study.metrics.ci_low <= truth) & (truth <= study.metrics.ci_high)


def _draw_sample(case: Case, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return inputs, labels and groups. The noise has a component that all features share."""
    groups = np.repeat(np.arange(case.n_subjects), case.n_scans)
    noise = rng.normal(size=(case.n_subjects, case.n_features))[groups]
    X = 0.8 * noise + 0.6 * rng.normal(size=noise.shape) + 0.3 * rng.normal(size=(len(noise), 1))
    if case.class_shares:
        quantiles = (np.arange(case.n_subjects) + 0.5) / case.n_subjects
        y = np.searchsorted(np.cumsum(case.class_shares), quantiles)[groups]
        X[np.arange(len(y)), y] += 1.4 * case.effect_size
    else:
        y = rng.normal(size=case.n_subjects)[groups]
        X[:, :4] += 0.5 * case.effect_size * y[:, None]
    return X, y, groups


@cache
def _draw_population(case: Case) -> tuple[np.ndarray, np.ndarray]:
    population = case._replace(n_subjects=POPULATION_SIZE, n_scans=1)
    return _draw_sample(population, np.random.default_rng(0))[:2]


def _score_population(case: Case, model: BaseEstimator) -> list[float]:
    X, y = _draw_population(case)
    outputs = X @ model.coef_.T + model.intercept_
    if not case.class_shares:
        errors = outputs - y
        return [np.corrcoef(outputs, y)[0, 1], 1 - (errors**2).mean() / y.var(), abs(errors).mean()]
    scores = np.c_[np.zeros(len(y)), outputs] if len(case.class_shares) == 2 else outputs
    recalls, areas = [], []
    for index in range(scores.shape[1]):
        is_member = y == index
        recalls.append((scores[is_member].argmax(axis=1) == index).mean())
        ranks = rankdata(scores[:, index] - logsumexp(np.delete(scores, index, 1), axis=1))
        areas.append((ranks[is_member].mean() - (is_member.sum() + 1) / 2) / (~is_member).sum())
    return [np.mean(recalls), np.mean(areas)]
