"""Areas under the deletion curves of our methods, Integrated Gradients and SHAP, on real data."""

import warnings
from dataclasses import replace
from functools import partial

import pandas as pd
from sklearn.linear_model import Ridge, RidgeClassifier

from benchmarks.common import real
from benchmarks.common.mlp import train_mlp
from torch_bocsor import cross_explain

METHODS = ["expected_bocsor", "bocsor", "haufe", "integrated_gradients", "gradient_shap"]
_train_small_mlp = partial(train_mlp, hidden=(32,))
CASES = {
    "Haxby, MLP": (real.load_haxby, _train_small_mlp),
    "development, MLP": (real.load_development, _train_small_mlp),
    "ABIDE site, MLP": (real.load_abide_sites, _train_small_mlp),
    "age, ridge": (real.load_ages, Ridge()),
    "HCP sex, ridge": (real.load_hcp_sex, RidgeClassifier()),
    "HCP task, ridge": (real.load_hcp_tasks, RidgeClassifier()),
}


def measure_areas(case: str) -> pd.DataFrame:
    """Return the areas, and also those of the curves floored at chance.

    A one-sided map, such as ExpectedBoCSoR's, removes last the features that oppose the prediction,
    and so can push the score below chance. The floor takes that advantage away.
    """
    load_dataset, fit = CASES[case]
    X, y, groups = load_dataset()
    with warnings.catch_warnings():  # an empty or sparse map is scored like any other
        warnings.filterwarnings("ignore", "No single swap|The map relies|The method 'bocsor'")
        study = cross_explain(fit, X, y, METHODS, groups=groups)
    curves = study.compute_deletion_curves()
    floored = replace(curves, scores=curves.scores.clip(lower=study.chance))
    areas = pd.DataFrame({"area": curves.areas, "floored at chance": floored.areas})
    return areas.rename(study.titles).T.assign(intact=study.scores.mean())
