from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from captum.attr import Saliency
from joblib import parallel_config
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    RepeatedStratifiedKFold,
    ShuffleSplit,
    StratifiedKFold,
    cross_val_predict,
    cross_val_score,
)

from tests.torch_bocsor.common import make_mlp, train_model
from torch_bocsor import ExpectedBoCSoR, Haufe, compare, cross_explain, from_estimator

RNG = np.random.default_rng(0)
Y = np.array(["control", "patient", "control"])[np.arange(90) % 3]
X = RNG.normal(size=(90, 20))
X[:, :2] += np.outer(Y == "patient", [2.5, -2.5])
AGE = 20 + 4 * X[:, 5] + RNG.normal(size=90)
SPLITTER = StratifiedKFold(3, shuffle=True, random_state=0)


def train_network(X, y):
    return train_model(make_mlp(X.shape[1], seed=int(torch.randint(1000, ()))), X, y, epochs=20)


def test_cross_explain_scores_match_sklearn():
    study = cross_explain(LogisticRegression(), X, Y, cv=SPLITTER)
    expected = cross_val_score(LogisticRegression(), X, Y, cv=SPLITTER, scoring="balanced_accuracy")
    np.testing.assert_allclose(study.scores, expected)
    assert (study.predictions == cross_val_predict(LogisticRegression(), X, Y, cv=SPLITTER)).all()

    study = cross_explain(Ridge(), X, AGE, cv=list(KFold(3).split(X)))
    expected = cross_val_predict(Ridge(), X, AGE, cv=KFold(3))
    np.testing.assert_allclose(study.predictions, expected)
    assert study.scores[0] == pytest.approx(np.corrcoef(expected[:30], AGE[:30])[0, 1])
    assert (study.metric, study.chance) == ("Pearson r", 0)


@pytest.mark.parametrize("explain_on", ["train", "held_out"])
def test_cross_explain_averages_signed_maps(explain_on):
    names = ["expected_bocsor", "haufe", "integrated_gradients"]
    study = cross_explain(LogisticRegression(), X, Y, names, cv=SPLITTER, explain_on=explain_on)
    net, correlations, folds = [], [], []
    for train, held_out in SPLITTER.split(X, Y):
        forward = from_estimator(LogisticRegression().fit(X[train], Y[train]))
        rows = train if explain_on == "train" else held_out
        result = ExpectedBoCSoR(forward, X[rows], Y[rows]).attribute_global()
        net.append(result.counts / result.n_counterfactuals)
        correlations.append(Haufe(forward, X[rows]).attribute_global().correlations[1])
        folds.append(compare(forward, X[rows], Y[rows], names).importance)
    torch.testing.assert_close(
        study.importance["expected_bocsor"], torch.stack(net).mean(0).clamp(0)
    )
    torch.testing.assert_close(study.importance["haufe"], torch.stack(correlations).mean(0).abs())
    for name in names:
        torch.testing.assert_close(study.folds[name], torch.stack([maps[name] for maps in folds]))
    assert study.statistic["haufe"][0] > 0 > study.statistic["haufe"][1]
    assert study.agreement().shape == (3, 3)


def test_cross_explain_tests_and_describes_network():
    inputs, labels = torch.as_tensor(X), torch.as_tensor(Y == "patient").long()
    study = cross_explain(
        train_network,
        inputs,
        labels,
        cv=3,
        strata=np.arange(90) < 45,
        n_permutations=19,
        inference="refit",
    )
    assert study.score_p == 0.05
    for name, test in study.tests.items():
        assert np.flatnonzero(test.p_fwe <= 0.05).tolist() == [0, 1]
        torch.testing.assert_close(test.observed, study.importance[name])
    assert "2 with family-wise p <= 0.05" in repr(study)
    for phrase in (
        "20 features of 90 observations", f"was {study.scores.mean():.2f}", "p = 0.05",
        "matched partners", "Alfeo", "Haufe et al.", "permutations of the labels within 2 strata",
    ):  # fmt: skip
        assert phrase in study.describe()


@pytest.mark.parametrize("inference", ["holdout", "refit"])
def test_cross_explain_is_invariant_to_n_jobs(inference):
    inputs, labels = torch.as_tensor(X), torch.as_tensor(Y == "patient").long()
    run = partial(
        cross_explain, train_network, inputs, labels, cv=2, n_permutations=2, inference=inference
    )
    with parallel_config(backend="loky"):
        first, second = run(), run(n_jobs=2)
    assert (first.scores == second.scores).all()
    for name in first.tests:
        assert torch.equal(first.importance[name], second.importance[name])
        assert torch.equal(first.tests[name].null_maxima, second.tests[name].null_maxima)


@pytest.mark.parametrize("cv", [3, GroupKFold(3)])
def test_cross_explain_keeps_groups_within_folds(cv):
    groups, train_indices = np.arange(90) // 6, []
    frame = pd.DataFrame(X).set_axis(np.arange(90) + 100)

    def fit_model(inputs, labels):
        train_indices.append(inputs.index - 100)
        return LogisticRegression().fit(inputs, labels)

    study = cross_explain(fit_model, frame, Y, cv=cv, groups=groups)
    assert len(train_indices) == 3
    assert all(set(np.bincount(groups[rows])) <= {0, 6} for rows in train_indices)
    assert study.predictions.index.equals(frame.index) and study.folds["haufe"].shape == (3, 20)


def test_cross_explain_votes_over_repeated_folds():
    cv = RepeatedStratifiedKFold(n_splits=2, n_repeats=3, random_state=0)
    study = cross_explain(LogisticRegression(), X, Y, "haufe", cv=cv)
    assert len(study.scores) == 6 and balanced_accuracy_score(Y, study.predictions) > 0.85


def test_cross_explain_accepts_factories_and_mask():
    methods = {
        "gross": partial(ExpectedBoCSoR, net=False),
        "saliency": lambda model, *_: Saliency(model),
    }
    study = cross_explain(
        LogisticRegression(), X, Y, methods, cv=2, feature_mask=np.arange(20) // 2
    )
    for importance in study.importance.values():
        assert importance[0] == importance[1] == importance.max()
    assert "saliency: 10 groups of features" in repr(study)
    assert "net=False" in study.settings["gross"] and "in 10 groups" in study.describe()


@pytest.mark.parametrize("n_permutations", [0, 19])
def test_cross_explain_warns_at_chance_level(n_permutations):
    with pytest.warns(UserWarning, match="no better than chance.*describe noise"):
        cross_explain(LogisticRegression(), X[:, 8:], Y, cv=2, n_permutations=n_permutations)


@pytest.mark.filterwarnings("ignore:The model's scores are the same|The held-out")
def test_cross_explain_warns_without_decision_boundary():
    with pytest.warns(UserWarning, match=r"no map for folds \[0, 1\]"):
        study = cross_explain(DummyClassifier(), X, Y, cv=2)
    assert not study.importance["expected_bocsor"].any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": ["a"] * 87 + ["rare"] * 3}, ValueError, r"fold \d lack the class 'rare'"),
        ({"labels": np.sort(Y), "cv": KFold(3)}, ValueError, "fold 0 lack the class 'patient'"),
        ({"labels": np.where(np.arange(90) == 7, np.nan, AGE)}, ValueError, "first row 7"),
        ({"strata": Y, "n_permutations": 99}, ValueError, "each hold one label"),
        ({"groups": np.arange(90) % 10, "cv": KFold(3)}, ValueError, "groups that it holds out"),
        ({"cv": ShuffleSplit(2, test_size=0.3, random_state=0)}, ValueError, "never holds out"),
        ({"cv": 1}, ValueError, "`cv` must be"),
        ({"inputs": np.where(X > 3, np.nan, X)}, ValueError, "`inputs` holds NaN"),
        ({"methods": ["shap"]}, ValueError, "`methods` must be one of"),
        ({"methods": {"h": Haufe(abs, X)}}, TypeError, "bound to one model"),
        ({"feature_mask": np.arange(3)}, ValueError, "`feature_mask` has shape"),
        ({"explain_on": "test"}, ValueError, "`explain_on`"),
        ({"fit": torch.nn.Linear(20, 2)}, TypeError, "trains and returns a new model"),
        ({"fit": Ridge}, TypeError, r"such as `Ridge\(\)`"),
    ],
)
def test_cross_explain_validates_before_training(spy, change, error, message):
    with pytest.raises(error, match=message):
        cross_explain(**{"fit": spy, "inputs": X, "labels": Y} | change)
    assert not spy.calls


def test_cross_explain_rejects_fit_returning_none():
    calls = []
    with pytest.raises(TypeError, match=r"returned None(.|\n)*in fold 0"):
        cross_explain(lambda X, y: calls.append(1), X, Y, n_permutations=999)
    assert len(calls) == 1


def test_cross_explain_error_names_failing_refit():
    calls = []

    def fit_model(X, y):
        calls.append(1 / (len(calls) - 5))
        return LogisticRegression().fit(X, y)

    with pytest.raises(ZeroDivisionError, match=r"in fold 1\.\n.*in permutation 1\."):
        cross_explain(fit_model, X, Y, cv=2, n_permutations=19, inference="refit")


@pytest.mark.parametrize("method", ["expected_bocsor", partial(ExpectedBoCSoR, net=False)])
@pytest.mark.filterwarnings("ignore:The held-out")
def test_cross_explain_recenters_true_and_permuted(method):
    labels = (np.arange(90) % 5 == 0).astype(int)
    inputs = np.random.default_rng(0).normal(size=(90, 20))
    inputs[:, :2] += 3 * labels[:, None]
    estimator = LogisticRegression(C=1e-3)
    assert not estimator.fit(inputs, labels).predict(inputs).any()
    study = cross_explain(
        estimator, inputs, labels, {"map": method}, cv=2, n_permutations=19, inference="refit"
    )
    assert study.tests["map"].n_degenerate == 0
    assert np.flatnonzero(study.tests["map"].p_fwe <= 0.05).tolist() == [0, 1]
    assert "recenter=True" in study.settings["map"] and "midway" in study.describe()
