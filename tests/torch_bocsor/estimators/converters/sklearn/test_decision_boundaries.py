"""Test that thresholds, calibration, votes and Gaussian processes keep their decision boundary."""

import numpy as np
import pytest
import torch
from sklearn import linear_model, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF, DotProduct
from sklearn.metrics import f1_score, make_scorer
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from tests.torch_bocsor.estimators import cases
from tests.torch_bocsor.estimators.cases import (
    Logistic,
    Scaler,
    assert_matches_predict,
    fit_clone,
    interpolate_rows,
    make_data,
)
from torch_bocsor import BoCSoR, ExpectedBoCSoR, from_estimator


def test_counterfactuals_cross_fixed_threshold():
    X, y = make_data(2, n_rows=1000)
    estimator = FixedThresholdClassifier(Logistic(), threshold=0.8).fit(X, y)
    is_disagreement = estimator.predict(X) != estimator.estimator_.predict(X)
    X, y = X[np.argsort(is_disagreement)], y[np.argsort(is_disagreement)]
    result = BoCSoR(from_estimator(estimator), X, y).attribute_global(0, 1, keep_rows=True)
    points = np.asarray(result.counterfactuals)
    points = points[~np.isnan(points).any(axis=1)]
    assert len(points) > 20
    assert (estimator.predict(points) == 1).all()
    assert result.path == "fast"


@pytest.mark.parametrize("pos_label", [None, "a", "b"])
@pytest.mark.parametrize(
    ("member", "options"),
    [
        (Logistic(), {"threshold": 0.8}),
        (Logistic(), {"threshold": -0.7, "response_method": "decision_function"}),
        (make_pipeline(Scaler(), svm.SVC()), {"threshold": 0.3}),
        (cases.make_calibrated(svm.LinearSVC()), {"threshold": 0.35}),
        # These produce probabilities that equal the threshold.
        (cases.make_forest(n_estimators=20), {"threshold": 0.45}),
        (cases.make_forest(n_estimators=20), {"threshold": "auto"}),
        (cases.make_forest(), {"threshold": 1.0}),
        (KNeighborsClassifier(5), {"threshold": 0.6}),
    ],
)
def test_fixed_threshold_matches_predict(member, options, pos_label):
    X, y = make_data(2)
    estimator = FixedThresholdClassifier(member, pos_label=pos_label, **options)
    assert_matches_predict(
        fit_clone(make_pipeline(Scaler(), estimator), X, np.array(["a", "b"])[y]),
        interpolate_rows(X),
    )


@pytest.mark.parametrize("scoring", ["balanced_accuracy", make_scorer(f1_score, pos_label=1)])
@pytest.mark.parametrize("member", [Logistic(), svm.LinearSVC(), cases.make_xgboost()])
def test_tuned_threshold_matches_predict(member, scoring):
    X, y = make_data(2, n_rows=80)
    classes = y if "XGB" in str(member) else y + 1  # With y + 1, `pos_label` is the first class.
    estimator = fit_clone(TunedThresholdClassifierCV(member, scoring=scoring, cv=2), X, classes)
    points = interpolate_rows(X)
    assert (estimator.predict(points) != estimator.estimator_.predict(points)).any()
    assert_matches_predict(estimator, points)


def test_fixed_threshold_accepts_prefitted_classifier():
    X, y = make_data(2)
    model = Logistic().fit(X, y)
    assert_matches_predict(FixedThresholdClassifier(model, threshold=0.9), interpolate_rows(X))
    frozen = FixedThresholdClassifier(FrozenEstimator(model), threshold=0.9).fit(X, y)
    assert_matches_predict(frozen, interpolate_rows(X))


def test_fixed_threshold_preserves_extreme_log_odds():
    X, y = make_data(2)
    model = LinearDiscriminantAnalysis().fit(X, y)
    model.coef_, model.intercept_ = 1e4 * model.coef_, 1e4 * model.intercept_
    shifted = from_estimator(FixedThresholdClassifier(model, threshold=0.6))
    maps = [ExpectedBoCSoR(f, X, y).attribute_global() for f in (shifted, from_estimator(model))]
    np.testing.assert_allclose(maps[0].importance, maps[1].importance, 1e-6)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    "member",
    [
        svm.SVC(probability=True, random_state=0),
        linear_model.SGDClassifier("log_loss", alpha=0.1, random_state=0),
        GaussianProcessClassifier(RBF(3.0), optimizer=None),
        cases.CLASSIFIERS["AdaBoost"],
    ],
)
def test_soft_voting_matches_predict_proba(member, n_classes):
    X, y = make_data(n_classes)
    estimator, points = (
        fit_clone(cases.make_voting(member, Logistic(), voting="soft"), X, y),
        interpolate_rows(X),
    )
    outputs = from_estimator(estimator)(torch.from_numpy(points))
    np.testing.assert_allclose(outputs, estimator.predict_proba(points), atol=1e-7)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("member", [svm.LinearSVC(), cases.make_forest()])
@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
def test_calibration_matches_predict_proba(method, member, n_classes):
    if method not in CalibratedClassifierCV.__doc__:
        pytest.skip(f"this scikit-learn has no {method} calibration")
    X, y = make_data(n_classes)
    estimator, points = (
        fit_clone(cases.make_calibrated(member, method=method), X, y),
        interpolate_rows(X),
    )
    outputs = from_estimator(estimator)(torch.from_numpy(points))
    np.testing.assert_allclose(outputs, estimator.predict_proba(points), atol=1e-9)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_hard_vote_map_matches_single_model(n_classes):
    X, y = make_data(n_classes, n_rows=60, n_features=600)
    single, bagged = (
        ExpectedBoCSoR(from_estimator(fit_clone(estimator, X, y)), X, y)
        .attribute_global()
        .importance
        for estimator in (svm.LinearSVC(), cases.make_bagging(svm.LinearSVC(), n_estimators=10))
    )
    assert np.corrcoef(single, bagged)[0, 1] > 0.9


def test_narrow_gaussian_process_matches_predict():
    X, y = make_data(2, n_features=300)
    estimator = GaussianProcessClassifier().fit(X, y)
    assert np.ptp(estimator.predict_proba(X + 0.5)) < 1e-6
    assert_matches_predict(estimator, interpolate_rows(X, 300))


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("kernel", [0.5 * DotProduct() + 0.1, RBF(np.arange(2.0, 11))])
def test_gaussian_process_kernels_match_predict(kernel, n_classes):
    estimator = GaussianProcessClassifier(kernel, optimizer=None, multi_class="one_vs_one")
    X, y = make_data(n_classes)
    assert_matches_predict(estimator.fit(X, y), interpolate_rows(X, 300))
