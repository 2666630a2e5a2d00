"""What `fit` receives: its rows' groups, string labels, and one thread."""

import os
from functools import partial

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.torch_bocsor.common import make_mlp, train_model
from torch_bocsor import cross_explain, split_half
from torch_bocsor.validation._fit import fit_model

CODES = np.array([2, 0, 1])[np.arange(90) % 3]
NAMES = np.array(["face", "house", "rest"])[CODES]
GROUPS = np.array([f"run-{index // 9}" for index in range(90)])
X = np.random.default_rng(0).normal(size=(90, 8)) + 2.5 * np.eye(8)[CODES]


def test_functions_receive_groups_of_their_rows():
    frame, calls = pd.DataFrame(X, np.arange(90) + 100), []
    groups = pd.Series(GROUPS, frame.index)

    def fit(inputs, labels, groups=None):
        calls.append((inputs.index, groups))
        return LogisticRegression().fit(inputs, labels)

    def explain(inputs, labels, groups):
        return fit(inputs, labels, groups).coef_

    cross_explain(fit, frame, CODES, "haufe", cv=2, groups=groups[::-1], n_permutations=1)
    split_half(explain, frame, CODES, groups=groups[::-1], n_splits=1)
    assert len(calls) == 6
    assert all(received.equals(groups[index]) for index, received in calls)
    split_half(explain, frame, CODES, n_splits=1)
    assert calls[-1][1] is None


def test_bound_groups_parameter_keeps_its_value():
    def fit(inputs, labels, groups):
        return LogisticRegression(C=groups).fit(inputs, labels)

    assert fit_model(partial(fit, groups=4), X, CODES, GROUPS).C == 4


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_nested_splitter_receives_groups(in_pipeline):
    search = GridSearchCV(LogisticRegression(), {"C": [0.001, 0.1, 10]}, cv=GroupKFold(2))
    estimator = make_pipeline(StandardScaler(), search) if in_pipeline else search
    study = cross_explain(estimator, X, CODES, "haufe", cv=GroupKFold(2), groups=GROUPS)
    with sklearn.config_context(enable_metadata_routing=True):
        params = {"groups": np.arange(90) // 9}
        expected = cross_val_predict(estimator, X, CODES, cv=GroupKFold(2), params=params)
    assert (study.predictions == expected).all()


def test_estimator_without_routing_ignores_groups():
    assert fit_model(AdaBoostClassifier(n_estimators=3), X, CODES, GROUPS).score(X, CODES) > 0.7


def train_on_indices(inputs, labels):
    # A second attempt must see neither this write nor these random draws twice.
    inputs *= 0.5
    noise = 0.01 * torch.randn(inputs.shape)
    inputs, labels = torch.as_tensor(inputs) * 2, torch.as_tensor(np.asarray(labels).tolist())
    return train_model(make_mlp(8, 3), inputs + noise, labels, epochs=20)


def train_on_strings(inputs, labels):
    return train_on_indices(inputs, np.unique(labels, return_inverse=True)[1])


@pytest.mark.parametrize("fit", [train_on_indices, train_on_strings])
@pytest.mark.parametrize(
    ("inputs", "labels"),
    [(X, NAMES), (torch.as_tensor(X), NAMES.tolist()), (X, pd.Series(NAMES, dtype="category"))],
    ids=["array", "list", "categorical"],
)
def test_string_labels_match_sorted_class_indices(fit, inputs, labels):
    study = cross_explain(fit, inputs, labels, cv=2)
    expected = cross_explain(train_on_indices, inputs, CODES, cv=2)
    assert study.predictions.tolist() == np.unique(NAMES)[expected.predictions].tolist()
    assert study.scores.mean() > 0.8
    for name, importance in expected.importance.items():
        assert torch.equal(study.importance[name], importance)


def test_estimator_n_jobs_keeps_result_reproducible():
    estimator = CalibratedClassifierCV(RandomForestClassifier(5), cv=2, n_jobs=2)
    first, second = (cross_explain(estimator, X, CODES, "haufe", cv=2) for _ in range(2))
    assert torch.equal(first.importance["haufe"], second.importance["haufe"])


def test_boosting_uses_one_thread():
    lightgbm, catboost = pytest.importorskip("lightgbm"), pytest.importorskip("catboost")
    create_lightgbm = partial(lightgbm.LGBMClassifier, n_estimators=2, verbose=-1)
    environment, thread_counts = dict(os.environ), []

    def explain(inputs, labels):
        model = create_lightgbm().fit(inputs, labels)
        thread_counts.append(model.booster_.params["num_threads"])
        return inputs.mean(0)

    split_half(explain, X, CODES, n_splits=1)
    assert thread_counts == [1, 1] and os.environ == environment
    pipeline = fit_model(make_pipeline(create_lightgbm(n_jobs=2)), X, CODES)
    assert pipeline[-1].booster_.params["num_threads"] == 1
    template = catboost.CatBoostClassifier(iterations=2, verbose=0, allow_writing_files=False)
    assert fit_model(template, X, CODES).get_params()["thread_count"] == 1


def test_workers_inherit_sklearn_config():
    def explain(inputs, labels):
        return StandardScaler().fit_transform(inputs).iloc[0]

    with sklearn.config_context(transform_output="pandas"):
        first, second = (split_half(explain, X, CODES, n_splits=1, n_jobs=n) for n in (1, 2))
    assert torch.equal(first.correlations, second.correlations)
