"""Error rates and power of the association test and the model-use test, at every level.

Every study has simulated labels and effects. Its noise is real: the 190 edges between 20 regions,
in ABIDE subjects that are drawn at random.
"""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from nilearn.mass_univariate import permuted_ols
from scipy import sparse
from scipy.special import expit
from scipy.stats import binomtest, zscore
from sklearn.linear_model import Ridge, RidgeClassifier

from benchmarks.common import real
from benchmarks.common.mlp import train_mlp
from torch_bocsor import cross_explain

ALPHA = 0.05
N_PERMUTATIONS = 199
N_STUDIES = 200
FIRST_SEED = 10_000
EFFECT_SIZE = 4.5
"""The t value of a planted edge, if its noise were normal and independent between samples."""

_ENDS = np.stack(np.tril_indices(20, k=-1))  # (2, edges)
_NETWORKS = _ENDS // 4
_INCIDENCE = (_ENDS[..., None] == np.arange(20)).any(axis=0)  # (edges, regions)
LEVELS = {
    "region": pd.DataFrame(_INCIDENCE),
    "network": 5 * _NETWORKS[0] + _NETWORKS[1],
    "cluster": sparse.csr_array(_INCIDENCE),
}
PLANTABLE = (_NETWORKS[0] == _NETWORKS[1]) & (_NETWORKS[0] < 2)
"""The 12 edges within the first two of five networks."""


class Sample(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    groups: np.ndarray | None = None
    confounds: pd.DataFrame | None = None


def draw_noise(rng: np.random.Generator, count: int) -> np.ndarray:
    edges = zscore(real.load_abide_confounds()[0][:, : len(PLANTABLE)])
    return edges[rng.choice(len(edges), count, replace=False)]


def draw_classes(
    rng: np.random.Generator,
    sizes: tuple[int, ...] = (75, 75),
    transform: Callable[[np.ndarray], np.ndarray] = np.asarray,
    minority_spread: float = 1,
) -> Sample:
    y = np.repeat(np.arange(len(sizes)), sizes)
    # Standardising over all subjects gives each class a true mean of 0 at any spread.
    population = zscore(transform(draw_noise(rng, len(real.load_abide_confounds()[0]))))
    return Sample(population[: len(y)] * np.where(y == 1, minority_spread, 1)[:, None], y)


def draw_continuous_label(rng: np.random.Generator) -> Sample:
    return Sample(draw_noise(rng, 150), rng.lognormal(sigma=0.8, size=150))


def draw_repeated_scans(rng: np.random.Generator, is_within_subject: bool = False) -> Sample:
    """Draw 80 subjects whose scans share half of their noise: 1 to 4 scans, or one per class."""
    subjects = np.repeat(np.arange(80), 2 if is_within_subject else rng.integers(1, 5, 80))
    noise = draw_noise(rng, 80 + len(subjects))
    y = (np.arange(len(subjects)) if is_within_subject else subjects) % 2
    return Sample((noise[subjects] + noise[80:]) / 2**0.5, y, groups=subjects)


def draw_confounded_label(rng: np.random.Generator) -> Sample:
    """Draw 400 subjects, with a label that depends on their real site, age and head motion."""
    edges, participants = real.load_abide_confounds()
    rows = rng.choice(len(edges), 400, replace=False)
    confounds = participants.loc[rows, ["site", "age", "mean_fd"]]
    site_effects = rng.normal(scale=0.8, size=20)[pd.factorize(confounds.site)[0]]
    log_odds = site_effects + 0.7 * (zscore(confounds.age) + zscore(confounds.mean_fd))
    y = (rng.random(400) < expit(np.asarray(log_odds))).astype(np.int64)
    return Sample(zscore(edges[rows, : len(PLANTABLE)]), y, confounds=confounds)


draw_unequal = partial(draw_classes, sizes=(120, 30))
draw_skewed = partial(draw_unequal, transform=np.exp)
DESIGNS = {
    "Equal classes": draw_classes,
    "50 samples": partial(draw_classes, sizes=(25, 25)),
    "Three classes": partial(draw_classes, sizes=(70, 50, 30)),
    "Skewed continuous label": draw_continuous_label,
    "Repeated scans": draw_repeated_scans,
    "Two conditions per subject": partial(draw_repeated_scans, is_within_subject=True),
    "Site, age and motion": draw_confounded_label,
    "80 to 20, unequal variance": partial(draw_unequal, minority_spread=2),
    "80 to 20, skewed": draw_skewed,
    "80 to 20, sparse": partial(draw_unequal, transform=lambda X: np.maximum(X - 1.5, 0)),
    "80 to 20, skewed and unequal variance": partial(draw_skewed, minority_spread=2),
    "Equal classes, skewed and unequal variance": partial(
        draw_classes, transform=np.exp, minority_spread=2
    ),
}
# A condition's seeds follow from its position, so add new ones at the end.
CASES = [
    ("ridge", list(DESIGNS)[:-1]),
    # A nonlinear model can use an unequal variance, so that would be no null hypothesis for it.
    ("MLP", ["Equal classes", "Three classes", "Site, age and motion", "80 to 20, skewed"]),
    ("boosted trees", ["Equal classes", "80 to 20, sparse"]),
    ("ridge", ["Equal classes, skewed and unequal variance"]),
]


def create_fit(model: str, y: np.ndarray) -> object:
    if model == "MLP":
        return partial(train_mlp, hidden=(16,), epochs=30)
    if model == "ridge":
        return Ridge(100) if y.dtype.kind == "f" else RidgeClassifier(100)
    return LGBMClassifier(n_estimators=20, min_child_samples=5, max_bin=31, verbose=-1)


def run_study(model: str, case: str, has_signal: bool, seed: int) -> list[dict]:
    rng = np.random.default_rng(seed)
    X, y, groups, confounds = DESIGNS[case](rng)
    is_planted = PLANTABLE & has_signal
    target = zscore(y if y.dtype.kind == "f" else y == 1)
    effects = EFFECT_SIZE / len(y) ** 0.5 * rng.choice([-1, 1], len(is_planted)) * is_planted
    X = (X + np.outer(target, effects)).astype(np.float32)
    methods = {"association": "haufe", "model use": "expected_bocsor"}
    methods |= {"model use, IG": "integrated_gradients"} if model == "MLP" else {}
    subjects = np.arange(len(y)) if groups is None else groups  # sparse rows may be equal
    with warnings.catch_warnings(action="ignore"):  # most of these models are at chance
        # The folds only give the maps. The test has five blocks for any lower `cv` too.
        study = cross_explain(
            create_fit(model, y), X, y, methods, cv=2, groups=subjects, confounds=confounds,
            levels=LEVELS, n_permutations=N_PERMUTATIONS, seed=seed,
        )  # fmt: skip
    rows = []
    for method, test in study.tests.items():
        rows.append(_count_findings(method, "edge", test.p_fwe.numpy(), is_planted))
        for level, table in test.levels.items():
            rows.append(_count_findings(method, level, table.p_fwe, _find_truth(table, is_planted)))
    if not has_signal:
        rows.append(_count_findings("model use", "score", [study.score_p], np.array([False])))
    if model == "ridge" and groups is None and len(study.classes) <= 2:
        p_fwe = run_permuted_ols(X, y, confounds, N_PERMUTATIONS, seed)[1]
        rows.append(_count_findings("permuted_ols", "edge", p_fwe, is_planted))
    return rows


def run_permuted_ols(
    X: np.ndarray, y: np.ndarray, confounds: pd.DataFrame | None, n_permutations: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return nilearn's t values and family-wise p-values."""
    covariates = None if confounds is None else pd.get_dummies(confounds, drop_first=True)
    result = permuted_ols(
        y[:, None].astype(float),
        X,
        None if covariates is None else covariates.to_numpy(float),
        n_perm=n_permutations,
        random_state=seed,
        output_type="dict",
    )
    return result["t"][0], 10 ** -result["logp_max_t"][0]


def _find_truth(table: pd.DataFrame, is_planted: np.ndarray) -> np.ndarray:
    """Return which groups or clusters hold a planted edge."""
    if table.index.name == "cluster":
        return np.array([is_planted[members].any() for members in table.features], dtype=bool)
    if table.index.name == "region":
        return _INCIDENCE[is_planted].any(axis=0)
    return table.index.isin(LEVELS["network"][is_planted])


def _count_findings(method: str, level: str, p_fwe: object, is_true: np.ndarray) -> dict:
    is_found = np.asarray(p_fwe) <= ALPHA + 1e-9
    has_power = is_true.any() and level != "cluster"
    power = is_found[is_true].mean() if has_power else np.nan
    return {"method": method, "level": level, "error": is_found[~is_true].any(), "power": power}


def run_condition(model: str, case: str, has_signal: bool, seeds: range) -> pd.DataFrame:
    rows = [row for seed in seeds for row in run_study(model, case, has_signal, seed)]
    return pd.DataFrame(rows).assign(has_signal=has_signal)


def list_runs() -> dict[tuple, Callable[[], pd.DataFrame]]:
    """List every condition, with and without signal. Each has its own seeds."""
    conditions = [(model, case) for model, cases in CASES for case in cases]
    runs = {}
    for index, ((model, case), has_signal) in enumerate(product(conditions, (False, True))):
        seeds = range(FIRST_SEED + index * N_STUDIES, FIRST_SEED + (index + 1) * N_STUDIES)
        runs[model, case, has_signal] = partial(run_condition, model, case, has_signal, seeds)
    return runs


def pool_error_rates(results: pd.DataFrame) -> pd.DataFrame:
    """Pool all conditions but the known failures, with 95% confidence intervals."""

    def format_rate(errors: pd.Series) -> str:
        low, high = binomtest(int(errors.sum()), len(errors)).proportion_ci()
        return f"{errors.mean():.1%} ({low:.1%} to {high:.1%}) of {len(errors):,}"

    pooled = results[~results.case.str.contains("skewed and unequal")]
    return pooled.groupby(["method", "level", "has_signal"]).error.agg(format_rate).unstack()
