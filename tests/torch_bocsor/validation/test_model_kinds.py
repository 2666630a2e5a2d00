"""A study scores and explains what the fitted model itself predicts."""

import numpy as np
import pytest
import torch
import xgboost
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from tests.torch_bocsor.estimators.cases import make_data, make_xgboost
from tests.torch_bocsor.estimators.test_agreement import simulate_sparse
from torch_bocsor import cross_explain


def test_cross_explain_cuts_least_squares_model_at_half():
    def fit(inputs, labels, shift=0.0):
        weights = np.linalg.lstsq(np.column_stack([inputs, np.ones(len(inputs))]), labels)[0]
        return lambda x: x @ torch.tensor(weights[:-1], dtype=x.dtype) + weights[-1] - shift

    X, y = make_data(2, n_rows=200)
    actual = cross_explain(fit, X, y)
    expected = cross_explain(lambda inputs, labels: fit(inputs, labels, 0.5), X, y)
    assert np.array_equal(actual.predictions, expected.predictions)


def test_cross_explain_predicts_sparse_rows_as_xgboost_does():
    X, y = simulate_sparse()
    folds = list(StratifiedKFold(3).split(X, y))
    study = cross_explain(make_xgboost(), X, y, cv=folds)
    assert np.array_equal(study.predictions, cross_val_predict(make_xgboost(), X, y, cv=folds))


@pytest.mark.filterwarnings("ignore:The map relies on only")
def test_cross_explain_accepts_booster():
    def fit(inputs, labels):
        parameters = {"objective": "binary:logistic", "max_depth": 3, "nthread": 1}
        return xgboost.train(parameters, xgboost.DMatrix(inputs, labels), 8)

    X, y = make_data(2, n_rows=120)
    actual, expected = (cross_explain(model, X, y) for model in (fit, make_xgboost()))
    assert np.array_equal(actual.predictions, expected.predictions)
