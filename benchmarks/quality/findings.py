"""What the two tests find in real data beside nilearn's `permuted_ols`, and in an interaction."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.common import real
from benchmarks.common.mlp import train_mlp
from benchmarks.quality.error_rates import ALPHA, LEVELS, draw_noise, run_permuted_ols
from torch_bocsor import cross_explain

N_PERMUTATIONS = 1000
N_INTERACTION_STUDIES = 40


def count_hcp_findings() -> pd.DataFrame:
    """Count the findings in working-memory connectomes, with five blocks and with ten."""
    X, is_male, _ = real.load_hcp_sex()
    participants = real.load_hcp_participants()
    known = participants.cognition.notna().to_numpy()
    levels = real.load_hcp_space().get_levels("region", "network", "cluster")
    mlp = partial(train_mlp, hidden=(16,), epochs=40, decay=0)
    classifier, regressor = (
        make_pipeline(StandardScaler(), ridge(1e4)) for ridge in (RidgeClassifier, Ridge)
    )
    cognition = X[known], participants.cognition[known].to_numpy(), participants[["sex"]][known]
    volume = participants[["intracranial_volume"]]
    studies = {
        ("Sex", "ridge"): (classifier, X, is_male, None, 5),
        ("Sex", "ridge, 10 blocks"): (classifier, X, is_male, None, 10),
        ("Sex", "MLP"): (mlp, X, is_male, None, 5),
        ("Sex", "MLP, 10 blocks"): (mlp, X, is_male, None, 10),
        ("Sex, given head size", "ridge"): (classifier, X, is_male, volume, 5),
        ("Cognition, given sex", "ridge"): (regressor, *cognition, 5),
    }
    rows = {}
    for (target, model), (fit, inputs, labels, confounds, cv) in studies.items():
        study = cross_explain(
            fit, inputs, labels, cv=cv, confounds=confounds, levels=levels,
            n_permutations=N_PERMUTATIONS,
        )  # fmt: skip
        for name, test in zip((model, "association"), study.tests.values(), strict=True):
            p_values = {"edge": test.p_fwe} | {key: t.p_fwe for key, t in test.levels.items()}
            rows[target, name] = {key: int((p <= ALPHA).sum()) for key, p in p_values.items()}
    return pd.DataFrame(rows).T


def compare_with_permuted_ols() -> pd.DataFrame:
    """Compare the association test with nilearn's, edge by edge."""
    X, is_male, _ = real.load_hcp_sex()
    edges, participants = real.load_abide_confounds()
    volume = real.load_hcp_participants()[["intracranial_volume"]]
    autism, age = participants.autism.to_numpy(), participants.age.to_numpy()
    studies = {
        "HCP sex": (X, is_male, None),
        "HCP sex, given head size": (X, is_male, volume),
        "ABIDE autism, given site, age, motion": (
            edges, autism, participants[["site", "age", "mean_fd"]],
        ),
        "ABIDE age, given site, motion": (edges, age, participants[["site", "mean_fd"]]),
    }  # fmt: skip
    rows = {}
    for name, (inputs, labels, confounds) in studies.items():
        fit = Ridge(1e3) if labels.dtype.kind == "f" else RidgeClassifier(1e3)
        test = cross_explain(
            fit, inputs, labels, "haufe", confounds=confounds, n_permutations=N_PERMUTATIONS
        ).tests["haufe"]
        t, p_fwe = run_permuted_ols(inputs, labels, confounds, N_PERMUTATIONS, seed=0)
        ours, theirs = test.p_fwe.numpy() <= ALPHA, p_fwe <= ALPHA
        rows[name] = {
            "association": ours.sum(),
            "permuted_ols": theirs.sum(),
            "both": (ours & theirs).sum(),
            "r of the statistics": np.corrcoef(test.statistic, t)[0, 1],
        }
    return pd.DataFrame(rows).T


def measure_interaction_power() -> pd.DataFrame:
    """Plant two sets of six edges that covary positively in one class, negatively in the other."""
    first, second = (LEVELS["network"] == block for block in (0, 6))
    is_planted, rows = first | second, []
    fit = partial(train_mlp, hidden=(32,), epochs=100, decay=0.05)
    for seed in range(N_INTERACTION_STUDIES):
        rng = np.random.default_rng(seed)
        y, amplitudes = np.arange(300) % 2, 2 * rng.choice([-1, 1], 300)
        X = draw_noise(rng, 300) + np.outer(amplitudes, first)
        X = (X + np.outer(amplitudes * (2 * y - 1), second)).astype(np.float32)
        with warnings.catch_warnings(action="ignore"):
            study = cross_explain(fit, X, y, levels=LEVELS, n_permutations=199, seed=seed)
        for test in study.tests.values():
            edges = test.p_fwe.numpy() <= ALPHA
            blocks = test.levels["network"].p_fwe[[0, 6]] <= ALPHA
            rows.append(
                (test.kind, edges[is_planted].mean(), blocks.mean(), edges[~is_planted].any())
            )
    table = pd.DataFrame(rows, columns=["test", "edge power", "block power", "edge error"])
    return table.groupby("test").mean()


TABLES = {
    "Findings in HCP": count_hcp_findings,
    "Agreement with permuted_ols": compare_with_permuted_ols,
    "An interaction": measure_interaction_power,
}
