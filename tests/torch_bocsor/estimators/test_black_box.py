"""Test the black-box fallback, which calls the original estimator."""

import numpy as np
import pytest
import torch
from sklearn.pipeline import make_pipeline

from tests.torch_bocsor.estimators.cases import (
    Logistic,
    Scaler,
    assert_matches_predict,
    fit_clone,
    interpolate_rows,
    make_data,
)
from torch_bocsor import ExpectedBoCSoR, from_estimator


class CustomThresholdLogistic(Logistic):
    def predict(self, X):
        return (self.predict_proba(X)[:, 1] > 0.8).astype(int)


def test_black_box_rejects_late_argmax_mismatch():
    X, y = make_data(2, n_rows=1000)
    estimator = CustomThresholdLogistic().fit(X, y)
    is_disagreement = estimator.predict(X) != (estimator.decision_function(X) > 0)
    forward = from_estimator(estimator)
    forward(torch.from_numpy(X[~is_disagreement]))
    with pytest.raises(ValueError, match="does not always return the class with the highest"):
        forward(torch.from_numpy(X[np.argsort(is_disagreement)]))


class PredictOnlyClassifier:
    classes_ = np.array(["low", "high"])

    def predict(self, X):
        return np.where(X[:, 2] > 0, "high", "low")


@pytest.mark.filterwarnings("ignore:The model's probabilities reach exactly")
def test_black_box_accepts_predict_only_classifier():
    X, _ = make_data(2)
    result = ExpectedBoCSoR(from_estimator(PredictOnlyClassifier()), X).attribute_global()
    assert result.importance.tolist() == np.eye(9)[2].tolist()


def test_from_estimator_falls_back_on_conversion_mismatch(monkeypatch):
    X, y = make_data(2)
    estimator = fit_clone(make_pipeline(Scaler(), Logistic()), X, y)
    monkeypatch.setattr(Scaler, "transform", lambda self, X: X + 1)  # Simulate a new release.
    monkeypatch.setattr(Logistic, "decision_function", lambda self, X: X[:, 0] - X[:, 1] ** 2)
    assert_matches_predict(estimator, interpolate_rows(X))
