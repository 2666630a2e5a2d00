"""Test that additively separable models give the dense backend's map on the fast path."""

import numpy as np
import pytest
from sklearn import preprocessing, svm
from sklearn.ensemble import StackingClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.naive_bayes import BernoulliNB
from sklearn.pipeline import make_pipeline

from tests.torch_bocsor.estimators import cases
from tests.torch_bocsor.estimators.cases import Logistic, Scaler, fit_clone, make_data
from torch_bocsor import BoCSoR, ExpectedBoCSoR, from_estimator

N_FEATURES = 70
WIDE_KERNEL = RBF(9.0)
MODELS = {
    **{name: model for name, model in cases.DIFFERENTIABLE.items() if name != "normalizer"},
    "Gaussian process": GaussianProcessClassifier(WIDE_KERNEL, optimizer=None),
    "Bernoulli": BernoulliNB(),
    "selected": make_pipeline(SelectKBest(k=20), Scaler(), svm.SVC()),
    "bagged": cases.make_bagging(svm.SVC(), bootstrap_features=True),
    "columns": make_pipeline(
        cases.make_column_step(Scaler(), preprocessing.Binarizer()), Logistic()
    ),
    "mixed voting": cases.CLASSIFIERS["mixed voting"],
    "mixed stacking": make_pipeline(
        Scaler(),
        StackingClassifier([("a", cases.make_xgboost()), ("b", svm.SVC())], cv=2),
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore:The model's probabilities", "ignore:The map relies")


def assert_matches_dense(estimator, X, y):
    forward = from_estimator(fit_clone(estimator, X, y))
    labels = None if forward.classes_ is None else y
    mask = np.random.default_rng(0).integers(30, size=N_FEATURES)
    for cls, groups in (ExpectedBoCSoR, None), (ExpectedBoCSoR, mask), (BoCSoR, mask):
        fast, dense = (
            cls(forward, X, labels, percentile=100, method=method).attribute_global(
                feature_mask=groups
            )
            for method in ("exact", "dense")
        )
        assert (fast.path, dense.path) == ("fast", "dense")
        assert dense.counts.any()
        np.testing.assert_allclose(fast.counts, dense.counts, atol=1e-7)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_separable_classifier_matches_dense_backend(name, n_classes):
    assert_matches_dense(MODELS[name], *make_data(n_classes, 24, N_FEATURES))


@pytest.mark.parametrize("name", cases.DIFFERENTIABLE_REGRESSORS)
def test_separable_regressor_matches_dense_backend(name):
    assert_matches_dense(cases.DIFFERENTIABLE_REGRESSORS[name], *make_data(None, 24, N_FEATURES))
