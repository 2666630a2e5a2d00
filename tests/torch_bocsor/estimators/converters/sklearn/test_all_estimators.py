"""Test that every estimator in scikit-learn is explained, or rejected with the correct error."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.svm import LinearSVC
from sklearn.utils import all_estimators

from tests.torch_bocsor.estimators import cases
from tests.torch_bocsor.estimators.cases import fit_clone, interpolate_rows, make_data
from torch_bocsor import ExpectedBoCSoR, from_estimator

CLASSIFIERS, REGRESSORS = dict(all_estimators("classifier")), dict(all_estimators("regressor"))
FAST_PARAMS = {"n_estimators": 4, "random_state": 0, "cv": 2, "radius": 4.5, "reg_param": 0.1}
EXPECTED_ERRORS = {
    "CategoricalNB": r"treats the features \[0, 1, .*8\] as categorical",
    "ClassifierChain": "is a multilabel classifier",
    "DummyClassifier": "one class only",
    "MultiOutputClassifier": "is a multilabel classifier",
}
BINARY_ONLY = ("FixedThresholdClassifier", "TunedThresholdClassifierCV")
WRAPPERS = {
    "threshold": lambda member: FixedThresholdClassifier(member, threshold=0.4),
    "calibration": cases.make_calibrated,
    "bagging": cases.make_bagging,
    "voting": lambda member: cases.make_voting(member, LinearSVC()),
}
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*deprecated:FutureWarning", "ignore:The model's probabilities reach exactly"
)


def make_estimator(cls, member):
    if cls.__name__.startswith(("Voting", "Stacking")):
        estimator = cls([("first", member), ("second", member)])
        overrides = {"voting": "soft", "final_estimator": member}
        params = estimator.get_params()
        estimator.set_params(**{k: v for k, v in overrides.items() if k in params})
    elif cls.__name__.startswith(("MultiOutput", "One", "Output", "Self", "Fixed", "Tuned")):
        estimator = cls(member)
    else:
        estimator = cls(member) if cls.__name__.endswith("Chain") else cls()
    params = estimator.get_params(deep=False)
    overrides = {name: value for name, value in FAST_PARAMS.items() if name in params}
    return estimator.set_params(**overrides)


def make_positive_data(n_classes):
    X, y = make_data(n_classes, n_rows=61)
    return X - X.min(axis=0), y


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_from_estimator_handles_every_classifier(name, n_classes):
    X, y = make_positive_data(2 if name in BINARY_ONLY else n_classes)
    estimator = make_estimator(CLASSIFIERS[name], LogisticRegression())
    if name == "BernoulliNB":
        estimator.set_params(binarize=2.5)
    is_multilabel = "multilabel" in EXPECTED_ERRORS.get(name, "")
    estimator = fit_clone(estimator, X, np.column_stack([y > 0, y == 0]) if is_multilabel else y)
    if name in EXPECTED_ERRORS:
        with pytest.raises((TypeError, ValueError), match=EXPECTED_ERRORS[name]):
            ExpectedBoCSoR(from_estimator(estimator), X).attribute_global()
        return
    forward, points = from_estimator(estimator), interpolate_rows(X, 500)
    assert (forward(torch.from_numpy(points)).argmax(dim=1) == estimator.predict(points)).all()
    assert ExpectedBoCSoR(forward, X, y).attribute_global().importance.any()


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "name", sorted(CLASSIFIERS.keys() - EXPECTED_ERRORS.keys() - {"OutputCodeClassifier"})
)
def test_from_estimator_handles_every_wrapped_classifier(name, wrapper):
    X, y = make_positive_data(2)
    member = make_estimator(CLASSIFIERS[name], LogisticRegression())
    estimator, points = fit_clone(WRAPPERS[wrapper](member), X, y), interpolate_rows(X, 300)
    scores = from_estimator(estimator)(torch.from_numpy(points))
    assert (scores.argmax(dim=1) == estimator.predict(points)).all()


@pytest.mark.parametrize("name", REGRESSORS)
def test_from_estimator_handles_every_regressor(name):
    X, y = make_positive_data(None)
    if name.startswith(("Multi", "CCA", "PLS", "RegressorChain")):
        y = np.column_stack([y, X[:, 5]])
    X = X[:, :1] if name == "IsotonicRegression" else X
    estimator, points = (
        fit_clone(make_estimator(REGRESSORS[name], Ridge()), X, y),
        interpolate_rows(X, 200),
    )
    outputs = from_estimator(estimator)(torch.from_numpy(points))
    np.testing.assert_allclose(outputs, estimator.predict(points).reshape(200, -1), 1e-8, 1e-8)
