"""Test the conversion of pipeline steps across their parameters."""

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_imblearn_pipeline
from nilearn.connectome import ConnectivityMeasure
from scipy import sparse
from sklearn import decomposition, preprocessing, svm
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.covariance import OAS, EmpiricalCovariance
from sklearn.feature_selection import SelectFromModel
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import CategoricalNB
from sklearn.pipeline import make_pipeline
from sklearn.random_projection import GaussianRandomProjection

from tests.torch_bocsor.estimators import cases
from tests.torch_bocsor.estimators.cases import (
    Logistic,
    Scaler,
    compute_importance,
    fit_clone,
    interpolate_rows,
    make_data,
)
from torch_bocsor import ExpectedBoCSoR, from_estimator

COLUMN_NAMES = list("abcdefghi")


def assert_same_decision(estimator, X, *, differentiable=True):
    rows = torch.tensor(np.asarray(X), requires_grad=True)
    margins = from_estimator(estimator)(rows).diff()[:, 0]
    assert margins.requires_grad == differentiable
    np.testing.assert_allclose(margins.detach(), estimator.decision_function(X), atol=1e-7)


@pytest.mark.parametrize(
    "step",
    [
        Scaler(with_std=False),
        preprocessing.RobustScaler(with_centering=False),
        preprocessing.MinMaxScaler((-1, 2), clip=True),
        preprocessing.PowerTransformer("box-cox", standardize=False),
        preprocessing.QuantileTransformer(n_quantiles=30),
        preprocessing.Normalizer("l1"),
        preprocessing.Normalizer("max"),
        preprocessing.FunctionTransformer(np.log1p),
        SelectFromModel(svm.LinearSVC()),
        decomposition.TruncatedSVD(3),
        decomposition.IncrementalPCA(3, whiten=True),
        decomposition.KernelPCA(3, kernel="poly"),
        GaussianRandomProjection(3),
    ],
)
def test_transformer_matches_within_and_beyond_training_range(step):
    X, y = make_data(2)
    X = np.round(X + 9)  # Rounding creates ties.
    estimator = fit_clone(make_pipeline(step, Logistic()), X, y)
    assert_same_decision(estimator, np.vstack([X, interpolate_rows(X, 200), 1.5 * X, X / 2]))


@pytest.mark.filterwarnings("ignore:Skipping features")
@pytest.mark.parametrize("options", [{}, {"keep_empty_features": True}, {"add_indicator": True}])
def test_imputer_handles_empty_training_column(options):
    X, y = make_data(2)
    with_missing = X.copy()
    with_missing[:, 3] = with_missing[:5, 6] = np.nan
    assert_same_decision(
        fit_clone(make_pipeline(SimpleImputer(**options), Logistic()), with_missing, y), X
    )


@pytest.mark.parametrize(
    "columns",
    [["f", "b"], [-1, 2], slice("b", "d"), np.arange(9) % 2 == 0, make_column_selector("[cdi]")],
)
def test_column_transformer_accepts_every_selector(columns):
    X, y = make_data(2)
    frame = pd.DataFrame(X, columns=COLUMN_NAMES)
    branches = [
        ("scaled", Scaler(), columns),
        ("dropped", "drop", ["a"]),
        ("duplicated", "passthrough", [2]),
    ]
    step = ColumnTransformer(branches, remainder=Scaler(), transformer_weights={"scaled": 3})
    assert_same_decision(fit_clone(make_pipeline(step, Logistic()), frame, y), frame)
    trees = fit_clone(make_pipeline(step, cases.make_histogram_boosting()), frame, y)
    assert from_estimator(trees).trees is not None
    assert_same_decision(trees, frame, differentiable=False)


@pytest.mark.parametrize("name", ["ridge", "splines", "histogram boosting"])
def test_pipeline_accepts_pandas_transform_output(name):
    X, y = make_data(2)
    frame = pd.DataFrame(X, columns=COLUMN_NAMES)
    with sklearn.config_context(transform_output="pandas"):
        estimator = fit_clone(cases.CLASSIFIERS[name], frame, y)
        assert_same_decision(estimator, frame, differentiable=name == "ridge")


def test_from_estimator_accepts_sparse_training_data():
    X, y = make_data(2)
    for estimator in svm.SVC(), svm.SVC(kernel="linear"), Logistic():
        assert_same_decision(estimator.fit(sparse.csr_matrix(X), y), X)


@pytest.mark.parametrize(
    ("options", "differentiable"),
    [
        ({"kind": "covariance", "discard_diagonal": True}, True),
        ({"kind": "precision"}, True),
        ({"kind": "correlation", "cov_estimator": EmpiricalCovariance()}, True),
        ({"kind": "tangent", "cov_estimator": OAS()}, False),
    ],
)
def test_connectivity_measure_converts_every_kind(options, differentiable):
    series = np.random.default_rng(0).normal(size=(10, 30, 4)).cumsum(axis=2)
    measure = ConnectivityMeasure(vectorize=True, **options)
    estimator = fit_clone(make_pipeline(measure, Logistic()), series, np.arange(10) % 2)
    assert_same_decision(estimator, series, differentiable=differentiable)
    assert from_estimator(estimator)(torch.from_numpy(series[:1])).shape == (1, 2)


def test_pipeline_accepts_categories_from_discretizer():
    X, y = make_data(2)
    bins = preprocessing.KBinsDiscretizer(3, encode="ordinal", strategy="uniform")
    for steps in [CategoricalNB()], [preprocessing.OneHotEncoder(), Logistic()]:
        assert compute_importance(fit_clone(make_pipeline(bins, *steps), X, y), X, y).any()


def flatten_rows(X):
    return X.reshape(len(X), -1)


def test_pipeline_falls_back_with_custom_flatten_step():
    X, y = make_data(2)
    estimator = make_pipeline(preprocessing.FunctionTransformer(flatten_rows), Logistic())
    square = X.reshape(-1, 3, 3)
    flat = compute_importance(Logistic().fit(X, y), X, y)
    np.testing.assert_allclose(
        compute_importance(estimator.fit(square, y), square, y).ravel(), flat
    )


def test_pipeline_skips_imblearn_sampler():
    X, y = make_data(2)
    estimator = make_imblearn_pipeline(Scaler(), SMOTE(random_state=0), Logistic()).fit(X, y)
    forward = from_estimator(estimator)
    np.testing.assert_allclose(
        forward(torch.tensor(X)).diff()[:, 0], estimator.decision_function(X)
    )
    assert ExpectedBoCSoR(forward, X, y).attribute_global().path == "fast"
