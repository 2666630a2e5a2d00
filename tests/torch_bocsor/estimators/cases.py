"""Define the estimators that parametrize the tests, and defaults simulated datasets for them."""

import warnings
from functools import cache

import numpy as np
import torch
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, linear_model, multiclass, preprocessing, svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.decomposition import PCA, FastICA, KernelPCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import RFE, SelectKBest
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern, WhiteKernel
from sklearn.impute import SimpleImputer
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor, XGBRFClassifier

from torch_bocsor import ExpectedBoCSoR, from_estimator

Logistic, Scaler = linear_model.LogisticRegression, preprocessing.StandardScaler
SEEDED = {"random_state": 0}


class CubedDecisionLogistic(linear_model.LogisticRegression):
    def decision_function(self, X):
        return super().decision_function(X) ** 3


def make_catboost(cls=CatBoostClassifier, **options):
    runtime = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return cls(**{"iterations": 8, "depth": 3, "learning_rate": 0.5} | runtime | options)


def make_lightgbm(cls=LGBMClassifier, **options):
    defaults = {"n_estimators": 8, "min_child_samples": 3, "num_leaves": 6, "learning_rate": 0.3}
    return cls(**defaults | {"verbose": -1, "n_jobs": 1} | SEEDED | options)


def make_xgboost(cls=XGBClassifier, **options):
    return cls(**{"n_estimators": 8, "max_depth": 3, "n_jobs": 1} | SEEDED | options)


def make_forest(cls=ensemble.RandomForestClassifier, **options):
    return cls(**{"n_estimators": 6} | SEEDED | options)


def make_histogram_boosting(cls=ensemble.HistGradientBoostingClassifier, **options):
    return cls(max_iter=8, min_samples_leaf=3, learning_rate=0.3, **options)


def make_voting(*members, **options):
    return ensemble.VotingClassifier([(str(i), m) for i, m in enumerate(members)], **options)


def make_bagging(member, **options):
    return ensemble.BaggingClassifier(member, **{"n_estimators": 4} | SEEDED | options)


def make_calibrated(member, **options):
    return CalibratedClassifierCV(member, cv=2, **options)


def make_column_step(first, second):
    branches = [("first", first, [5, 0, 3]), ("second", second, slice(1, 3))]
    return ColumnTransformer(branches, remainder="passthrough")


AFFINE = {
    "logistic": Logistic(),
    "ridge": make_pipeline(preprocessing.RobustScaler(), linear_model.RidgeClassifier()),
    "LinearSVC": make_pipeline(Scaler(with_mean=False), SelectKBest(k=5), svm.LinearSVC()),
    "LDA": make_pipeline(
        SimpleImputer(), preprocessing.MaxAbsScaler(), LinearDiscriminantAnalysis()
    ),
    "constant imputer": make_pipeline(SimpleImputer(strategy="constant"), Logistic()),
    "MLP": make_pipeline(
        preprocessing.MinMaxScaler(),
        MLPClassifier(9, "tanh", alpha=3, tol=0.01, learning_rate_init=0.05, **SEEDED),
    ),
    "PCA": make_pipeline(make_pipeline(Scaler(), PCA(4, whiten=True)), "passthrough", Logistic()),
    "PCA and SVC": make_pipeline(PCA(4), svm.SVC()),
    "PCA and neighbors": make_pipeline(
        PCA(4), preprocessing.SplineTransformer(), KNeighborsClassifier()
    ),
    "ICA and forest": make_pipeline(FastICA(3, **SEEDED), make_forest()),
    "columns": make_pipeline(make_column_step(PCA(2), Scaler()), Logistic()),
    "search": GridSearchCV(
        make_pipeline(Scaler(), svm.LinearSVC()), {"linearsvc__C": [0.1, 1]}, cv=2
    ),
    "linear SVC": svm.SVC(kernel="linear"),
    "polynomial SVC": svm.SVC(kernel="poly", coef0=1, break_ties=True),
    "RFE": RFE(svm.SVC(kernel="linear"), n_features_to_select=5, step=0.3),
    "neighbors": KNeighborsClassifier(4),
    "many neighbors": KNeighborsClassifier(15),
    "centroids": NearestCentroid(),
    "centroids with priors": NearestCentroid(priors="empirical", shrink_threshold=0.1),
    "calibrated": make_calibrated(make_pipeline(Scaler(), svm.LinearSVC())),
    "calibrated SVC": make_calibrated(svm.SVC(kernel="linear"), ensemble=False),
    "isotonic": make_calibrated(svm.LinearSVC(), method="isotonic"),
    "one-vs-rest": multiclass.OneVsRestClassifier(svm.SVC(kernel="linear")),
    "one-vs-one": multiclass.OneVsOneClassifier(svm.LinearSVC()),
    "output code": multiclass.OutputCodeClassifier(Logistic(), code_size=3, **SEEDED),
    "bagged votes": make_bagging(svm.LinearSVC(), max_features=0.6),
    "bagged probabilities": make_bagging(Logistic(), bootstrap_features=True),
    "hard voting": make_voting(Logistic(), svm.LinearSVC(), NearestCentroid(), weights=[1, 2, 1]),
    "soft voting": make_voting(Logistic(), "drop", LinearDiscriminantAnalysis(), voting="soft"),
    "stacking": ensemble.StackingClassifier([("a", Logistic()), ("b", svm.LinearSVC())], cv=2),
    "boosted logistic": ensemble.AdaBoostClassifier(Logistic(), n_estimators=3),
    "linear XGBoost": XGBClassifier(booster="gblinear", n_estimators=5, n_jobs=1),
}
"""Classifiers that start with an affine map."""

DIFFERENTIABLE = {
    "SVC": make_pipeline(Scaler(), svm.SVC()),
    "clipping": make_pipeline(preprocessing.MinMaxScaler(clip=True), Logistic()),
    "normalizer": make_pipeline(preprocessing.Normalizer(copy=False), Logistic()),
    "tanh": make_pipeline(preprocessing.FunctionTransformer(np.tanh), Logistic()),
    "Gaussian process": GaussianProcessClassifier(2.0 * RBF(3.0) + WhiteKernel(), optimizer=None),
    "Matern": GaussianProcessClassifier(Matern(3.0), optimizer=None),
    "kernel PCA": make_pipeline(KernelPCA(4, kernel="rbf", **SEEDED), Logistic()),
    "Nystroem": make_pipeline(Nystroem(n_components=20, **SEEDED), svm.LinearSVC()),
    "weighted neighbors": KNeighborsClassifier(4, weights="distance"),
    "power transform": make_pipeline(preprocessing.PowerTransformer(), Logistic()),
    "quantiles": make_pipeline(
        preprocessing.QuantileTransformer(n_quantiles=9, output_distribution="normal"), Logistic()
    ),
    "naive Bayes": GaussianNB(),
    "Manhattan centroids": NearestCentroid("manhattan"),
    "calibrated Bayes": make_calibrated(GaussianNB()),
}
"""Other classifiers that are fully converted, and differentiable."""

BLACK_BOX = {
    "subclass": CubedDecisionLogistic(),
    "splines": make_pipeline(Scaler(copy=False), preprocessing.SplineTransformer(), Logistic()),
    "Manhattan neighbors": KNeighborsClassifier(4, p=1),
    "custom kernel": svm.SVC(kernel=np.inner),
    "mixed voting": make_voting(Logistic(), make_forest(), svm.SVC()),
    "discretizer": make_pipeline(
        preprocessing.KBinsDiscretizer(3, strategy="uniform"), make_xgboost()
    ),
}
"""Classifiers with a component that is called as a black box, or is not differentiable."""

TREES = {
    "tree": DecisionTreeClassifier(**SEEDED),
    "forest": make_forest(),
    "shallow forest": make_pipeline(SelectKBest(k=6), make_forest(max_depth=2)),
    "extra trees": make_pipeline(Scaler(), make_forest(ensemble.ExtraTreesClassifier)),
    "boosting": ensemble.GradientBoostingClassifier(n_estimators=5, max_depth=2, **SEEDED),
    "histogram boosting": make_pipeline(
        preprocessing.MinMaxScaler(clip=True), make_histogram_boosting()
    ),
    "AdaBoost": ensemble.AdaBoostClassifier(n_estimators=8, **SEEDED),
    "bagged trees": make_bagging(None, max_features=0.7),
    "XGBoost": make_xgboost(),
    "XGBoost forest": make_xgboost(XGBRFClassifier),
    "XGBoost dart": make_xgboost(booster="dart", rate_drop=0.3),
    "LightGBM": make_lightgbm(),
    "LightGBM forest": make_lightgbm(boosting_type="rf", subsample=0.7, subsample_freq=1),
    "CatBoost": make_catboost(),
    "CatBoost by depth": make_catboost(grow_policy="Depthwise"),
    "trees after columns": make_pipeline(
        make_column_step(Scaler(), SelectKBest(k=1)), make_xgboost()
    ),
    "trees after quantiles": make_pipeline(
        preprocessing.QuantileTransformer(n_quantiles=9), make_lightgbm()
    ),
    "calibrated trees": make_calibrated(make_pipeline(Scaler(), make_forest())),
    "voting trees": make_voting(make_forest(), make_lightgbm(), make_catboost(), voting="soft"),
    "one-vs-rest trees": multiclass.OneVsRestClassifier(make_xgboost()),
}

CLASSIFIERS = AFFINE | DIFFERENTIABLE | BLACK_BOX | TREES

AFFINE_REGRESSORS = {
    "ridge regression": make_pipeline(Scaler(), linear_model.Ridge()),
    "MLP regression": MLPRegressor(hidden_layer_sizes=5, solver="lbfgs", max_iter=20, **SEEDED),
    "linear SVR": svm.SVR(kernel="linear"),
    "polynomial ridge": KernelRidge(kernel="poly"),
    "scaled target": TransformedTargetRegressor(linear_model.Ridge(), transformer=Scaler()),
    "bagged ridge": ensemble.BaggingRegressor(linear_model.Ridge(), 3, **SEEDED),
}
DIFFERENTIABLE_REGRESSORS = {
    "SVR": svm.SVR(),
    "kernel ridge": KernelRidge(kernel="rbf"),
    "GP regression": GaussianProcessRegressor(RBF(3.0), optimizer=None, normalize_y=True),
}
TREE_REGRESSORS = {
    "regression tree": DecisionTreeRegressor(max_depth=4, **SEEDED),
    "regression forest": make_pipeline(Scaler(), make_forest(ensemble.RandomForestRegressor)),
    "boosted regression": ensemble.GradientBoostingRegressor(n_estimators=8, **SEEDED),
    "histogram regression": make_histogram_boosting(
        ensemble.HistGradientBoostingRegressor, loss="poisson"
    ),
    "AdaBoost regression": ensemble.AdaBoostRegressor(n_estimators=5, **SEEDED),
    "XGBoost regression": make_xgboost(XGBRegressor),
    "LightGBM regression": make_lightgbm(LGBMRegressor),
    "CatBoost regression": make_catboost(CatBoostRegressor),
}
REGRESSORS = AFFINE_REGRESSORS | DIFFERENTIABLE_REGRESSORS | TREE_REGRESSORS


def make_data(n_classes, n_rows=37, n_features=9):
    """Simulate overlapping, slightly imbalanced classes, or a positive target for `None`."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_features))
    if n_classes is None:
        return X, 10 + X[:, 0] - X[:, 1] + X[:, 2] * X[:, 3] / 2
    y = np.arange(n_rows) % n_classes
    return X + 0.6 * rng.normal(size=(n_classes, n_features))[y], y


def fit_clone(estimator, X, y):
    """Fit a clone of `estimator`, ignoring the warnings that such defaults datasets cause."""
    with warnings.catch_warnings(action="ignore"):
        return clone(estimator).fit(X.copy(), y)


@cache
def get_fitted(name, n_classes):
    return fit_clone((CLASSIFIERS | REGRESSORS)[name], *make_data(n_classes))


def interpolate_rows(X, n_rows=1500):
    """Return random points between rows of `X`, many of which lie near a decision boundary."""
    rng = np.random.default_rng(1)
    first, second = X[rng.integers(len(X), size=(2, n_rows))]
    return first + rng.random((n_rows, 1)) * (second - first)


def assert_matches_predict(estimator, X):
    """Assert that the argmax of the wrapped `estimator` equals `predict`, in both precisions."""
    forward = from_estimator(estimator)
    for rows in X, X.astype(np.float32):
        indices = forward(torch.from_numpy(rows)).argmax(dim=1)
        assert forward.classes_[indices].tolist() == estimator.predict(rows).ravel().tolist()


def compute_importance(estimator, X, y, **options):
    result = ExpectedBoCSoR(from_estimator(estimator), X, y).attribute_global(**options)
    return np.asarray(result.importance)
