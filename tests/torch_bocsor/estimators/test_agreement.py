"""A wrapped estimator predicts what the original does, whether it is converted or falls back."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from scipy import sparse
from sklearn import multiclass
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

from tests.torch_bocsor.estimators import cases
from tests.torch_bocsor.estimators.cases import (
    Logistic,
    Scaler,
    assert_matches_predict,
    fit_clone,
    interpolate_rows,
    make_data,
)
from torch_bocsor import ExpectedBoCSoR, Haufe, from_estimator
from torch_bocsor._estimators.converters.sklearn import meta_estimators, parametric

MEMBERS = [
    Logistic(),
    NearestCentroid(),
    GaussianNB(),
    KNeighborsClassifier(3),
    DecisionTreeClassifier(max_depth=3, random_state=0),
    cases.make_forest(n_estimators=2),
    cases.make_xgboost(),
    cases.make_xgboost(missing=-1),
    cases.make_lightgbm(),
    xgboost.XGBClassifier(booster="gblinear", n_estimators=5, n_jobs=1, missing=-1),
]
WRAPPERS = [
    lambda member: member,
    lambda member: make_pipeline(Scaler(), member),
    lambda member: cases.make_voting(member, cases.make_forest()),
    multiclass.OneVsRestClassifier,
    multiclass.OneVsOneClassifier,
    cases.make_bagging,
    cases.make_calibrated,
]


def simulate_integers(rng, row_count, class_count):
    """Return rows of small integers on unequal scales, which cause ties, and their classes."""
    y = np.arange(row_count) % class_count
    X = rng.normal(size=(row_count, 5)) + 0.5 * rng.normal(size=(class_count, 5))[y]
    return (X * [1, 1, 2, 4, 8]).round(), y


@pytest.mark.parametrize("seed", range(len(MEMBERS) * len(WRAPPERS)))
def test_from_estimator_equals_predict_with_ties_and_missing_values(seed):
    rng = np.random.default_rng(seed)
    X, y = simulate_integers(rng, 300, class_count=2 + seed % 2)
    estimator = WRAPPERS[seed % len(WRAPPERS)](MEMBERS[seed // len(WRAPPERS)])
    estimator = fit_clone(estimator, X[:60], y[:60])
    indices = from_estimator(estimator)(torch.from_numpy(X)).argmax(dim=1)
    assert indices.tolist() == estimator.predict(X).tolist()
    if hasattr(estimator, "predict_proba"):  # Float32 cannot hold a lead of one float64 rounding.
        with np.errstate(invalid="ignore"):  # scikit-learn 1.6 gives NaN if every member says 0
            lead = np.diff(np.sort(estimator.predict_proba(X)))[:, -1]
        X = X[(lead == 0) | (lead > 1e-15)]
    assert_matches_predict(estimator, X)


def test_binary_one_vs_one_equals_predict():
    X, y = simulate_integers(np.random.default_rng(0), 300, class_count=2)
    estimator = multiclass.OneVsOneClassifier(NearestCentroid()).fit(X, y)
    assert (estimator.predict(X) != estimator.estimators_[0].predict(X)).any()
    assert_matches_predict(estimator, X)


def test_one_vs_rest_follows_tie_rule_of_release(monkeypatch):
    def predict_last_best_class(self, X):
        responses = np.column_stack([m.predict_proba(X)[:, 1] for m in self.estimators_])
        return self.classes_[::-1][responses[:, ::-1].argmax(axis=1)]

    monkeypatch.setattr(multiclass.OneVsRestClassifier, "predict", predict_last_best_class)
    uncached = meta_estimators._does_last_class_win_ties.__wrapped__
    monkeypatch.setattr(meta_estimators, "_does_last_class_win_ties", uncached)
    X, y = make_data(3)
    estimator = multiclass.OneVsRestClassifier(DecisionTreeClassifier(random_state=0)).fit(X, y)
    assert_matches_predict(estimator, interpolate_rows(X))


def test_linear_xgboost_ignores_missing_value():
    X, y = make_data(2, n_rows=200)
    X[np.random.default_rng(0).random(X.shape) < 0.1] = -999
    estimator = xgboost.XGBClassifier(booster="gblinear", missing=-999, n_jobs=1).fit(X, y)
    assert_matches_predict(estimator, X)


def test_from_estimator_falls_back_if_converter_raises(monkeypatch):
    monkeypatch.setitem(vars(parametric), "_build_linear_predictor", lambda model: model.renamed_)
    X, y = make_data(2)
    assert_matches_predict(Logistic().fit(X, y), interpolate_rows(X))


def test_from_estimator_falls_back_if_estimator_rejects_check(monkeypatch):
    def compute_decision(self, X):
        if X.max() < 1:
            raise ValueError("The inputs are out of range.")
        return X[:, 0] - X[:, 1] ** 2

    X, y = make_data(2)
    estimator = Logistic().fit(X, y)
    monkeypatch.setattr(Logistic, "decision_function", compute_decision)
    assert_matches_predict(estimator, interpolate_rows(X))


def simulate_sparse(row_count=120):
    X, y = make_data(2, row_count)
    return sparse.csr_matrix(X * (np.random.default_rng(0).random(X.shape) < 0.5)), y


@pytest.mark.parametrize(
    ("estimator", "path"),
    [
        (cases.make_xgboost(), "trees"),
        (make_pipeline(Scaler(with_mean=False), cases.make_xgboost()), "trees"),
        (cases.make_calibrated(cases.make_xgboost()), "trees"),
        (cases.make_voting(cases.make_xgboost(), Logistic(), voting="soft"), "dense"),
        (cases.make_lightgbm(), "trees"),
        (Logistic(), "fast"),
    ],
)
def test_sparse_reference_is_predicted_as_sparse_or_falls_back(estimator, path):
    X, y = simulate_sparse()
    estimator = fit_clone(estimator, X, y)
    forward = from_estimator(estimator)
    explainer = ExpectedBoCSoR(forward, X, y)
    points = interpolate_rows(X.toarray())
    for adapted in explainer.forward_func, Haufe(forward, X).forward_func:
        predictions = adapted(torch.from_numpy(points)).argmax(dim=1)
        assert predictions.tolist() == estimator.predict(sparse.csr_matrix(points)).tolist()
    assert explainer.attribute_global().path == path
    assert forward(torch.from_numpy(points)).argmax(1).tolist() == list(estimator.predict(points))


def test_sparse_reference_works_for_dense_only_estimator():
    X, y = simulate_sparse()
    forward = from_estimator(GaussianNB().fit(X.toarray(), y))
    actual, expected = (Haufe(forward, data).attribute_global() for data in (X, X.toarray()))
    np.testing.assert_allclose(actual.patterns, expected.patterns)


def test_sparse_reference_rejects_stored_zeros_that_matter():
    X, y = simulate_sparse()
    X.data[np.abs(X.data) < 1] = 0
    with pytest.raises(ValueError, match="eliminate_zeros"):
        Haufe(from_estimator(cases.make_xgboost().fit(X, y)), X)


@pytest.mark.parametrize(
    ("library", "parameters", "class_count"),
    [
        (xgboost, {"objective": "binary:logistic"}, 2),
        (xgboost, {"objective": "multi:softprob", "num_class": 3}, 3),
        (xgboost, {"objective": "reg:squarederror"}, None),
        (lightgbm, {"objective": "binary"}, 2),
        (lightgbm, {"objective": "multiclass", "num_class": 3}, 3),
        (lightgbm, {"objective": "poisson"}, None),
    ],
)
def test_from_estimator_accepts_booster(library, parameters, class_count):
    X, y = make_data(class_count, n_rows=120)
    frame = pd.DataFrame(X, columns=list("abcdefghi"))
    create_dataset = xgboost.DMatrix if library is xgboost else lightgbm.Dataset
    train, test = create_dataset(frame[:80], y[:80]), create_dataset(frame[80:], y[80:])
    parameters = parameters | {"nthread": 1, "eta": 0.8}
    if library is xgboost:
        options = {"evals": [(test, "test")], "early_stopping_rounds": 3, "verbose_eval": False}
        booster = xgboost.train(parameters, train, 30, **options)
        expected = booster.predict(xgboost.DMatrix(frame))
    else:
        options = {"valid_sets": [test], "callbacks": [lightgbm.early_stopping(3, verbose=False)]}
        booster = lightgbm.train(parameters | {"verbose": -1}, train, 30, **options)
        expected = booster.predict(frame)
    forward = from_estimator(booster)
    outputs = forward(torch.from_numpy(X))
    np.testing.assert_allclose(outputs if expected.ndim > 1 else outputs[:, -1], expected, 1e-5)
    result = ExpectedBoCSoR(forward, frame.iloc[:, ::-1], y).attribute_global()
    assert (result.path, result.median is None) == ("trees", class_count is not None)
    assert result.importance.index.tolist() == list("abcdefghi")
