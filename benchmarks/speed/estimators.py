"""Models of scikit-learn and its kin, through `from_estimator`.

The models are fitted once, which takes some minutes, and are kept in output/models.
"""

import re
import warnings
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import joblib
import nibabel as nib
import numpy as np
import shap
import sklearn
import torch
from lightgbm import LGBMClassifier
from nilearn.decoding import Decoder
from sklearn import ensemble
from sklearn.base import BaseEstimator, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from xgboost import XGBClassifier

from benchmarks.common import simulated
from benchmarks.common.boosting import create_catboost
from benchmarks.common.timing import time_call
from benchmarks.speed import baselines
from benchmarks.speed.rows import Row, measure_against_floor, measure_row
from torch_bocsor import BoCSoR, ExpectedBoCSoR, from_estimator

MODEL_DIRECTORY = Path("output/models")
N_TREES = 200
THREE_BARE = "three bare ones per model inside"
PREDICT_STRIDE = 20
"""Kernels that go row by row take up to a minute to predict, so every so many rows are timed."""


@cache
def simulate_scans(n_classes: int = 2) -> tuple[np.ndarray, np.ndarray]:
    """Simulate connectomes. Any third class is half of the second, with 300 edges raised."""
    X, y = (tensor.numpy() for tensor in simulated.simulate_connectomes("cpu"))
    if n_classes == 2:
        return X, y
    X, y = X.copy(), y.copy()
    third = np.flatnonzero(y == 1)[::2]
    X[third, :300] += X[:, :300].std(axis=0)
    y[third] = 2
    return X, y


def load_or_fit(name: str, estimator: BaseEstimator, X: object, y: np.ndarray) -> BaseEstimator:
    """Fit the estimator, or load it if these settings and labels were fitted before."""
    settings = sorted(re.sub("0x\\w+", "", str(item)) for item in estimator.get_params().items())
    key = joblib.hash((settings, y, sklearn.__version__))[:8]
    file = MODEL_DIRECTORY / f"{''.join(filter(str.isalnum, name))}-{key}.joblib"
    if not file.exists():
        MODEL_DIRECTORY.mkdir(parents=True, exist_ok=True)
        joblib.dump(clone(estimator).fit(X, y), file.with_suffix(".part"))
        file.with_suffix(".part").replace(file)
    return joblib.load(file)


def time_default_call(
    name: str, estimator: BaseEstimator, X: np.ndarray, y: np.ndarray | None
) -> Row:
    """Time the map of all rows, including `from_estimator`."""
    row, result = measure_row(
        f"`from_estimator`, {name}",
        lambda: ExpectedBoCSoR(from_estimator(estimator), X, y).attribute_global(),
    )
    row.note = f"{result.n_counterfactuals:,} rows, {result.path} path"
    return row


def add_baseline(row: Row, baseline: str, seconds: float, target: float) -> Row:
    row.baselines[baseline], row.targets[baseline] = seconds, target
    return row


def time_linear_models(device: str) -> Iterator[Row]:
    """Time the paper's count, against the estimator on every swap."""
    X, y = simulate_scans()
    for name, model, target in [
        ("`LogisticRegression`", LogisticRegression(), 500),
        ("`LinearSVC`", LinearSVC(), 500),
        ("`MLPClassifier`", MLPClassifier(max_iter=5, random_state=0), 300),
    ]:
        estimator = load_or_fit(name, make_pipeline(StandardScaler(), model), X, y)
        own = getattr(estimator, "decision_function", None) or estimator.predict_proba
        forward = from_estimator(estimator)
        if (forward(torch.from_numpy(X)).argmax(dim=1).numpy() != estimator.predict(X)).any():
            raise AssertionError(f"{name} predicts otherwise through from_estimator")
        yield measure_against_floor(
            f"`from_estimator`, {name}",
            lambda estimator=estimator: BoCSoR(from_estimator(estimator), X, y).attribute_global(),
            baselines.time_bare_estimator(own, X) * X.shape[1],
            target,
        )[0]


def create_tree_models() -> dict[str, BaseEstimator]:
    """Create ensembles whose splits use few edges and bins, which speeds up only the fitting."""
    seeded = {"n_estimators": N_TREES, "random_state": 0}
    slow_learning = {"learning_rate": 0.03}  # or the later trees would be stumps
    return {
        "XGBoost": XGBClassifier(colsample_bytree=0.02, max_bin=32, **seeded, **slow_learning),
        "LightGBM": LGBMClassifier(
            colsample_bytree=0.02, max_bin=31, verbose=-1, **seeded, **slow_learning
        ),
        "CatBoost": create_catboost(iterations=N_TREES, rsm=0.02, border_count=32),
        "random forest": ensemble.RandomForestClassifier(**seeded),
        "histogram boosting": ensemble.HistGradientBoostingClassifier(
            max_iter=N_TREES, max_features=0.02, max_bins=15, random_state=0, **slow_learning
        ),
    }


def time_tree_models(device: str) -> Iterator[Row]:
    X, y = simulate_scans()
    for name, model in create_tree_models().items():
        estimator = load_or_fit(name, model, X, y)
        row = time_default_call(f"{name}, {N_TREES} trees", estimator, X, y)
        seconds, _ = time_call(partial(compute_tree_shap, estimator, X))
        yield add_baseline(row, "TreeSHAP", seconds, 2)


def compute_tree_shap(estimator: BaseEstimator, X: np.ndarray) -> np.ndarray:
    """Compute the global map, without the check that would run the model again."""
    with warnings.catch_warnings(action="ignore"):  # about the shape of LightGBM's values
        values = shap.TreeExplainer(estimator).shap_values(X, check_additivity=False)
    return np.abs(values).mean(axis=0)


def time_kernel_models(device: str) -> Iterator[Row]:
    X, y = simulate_scans()
    width = float(np.sqrt(X.var(axis=0).sum()))
    for name, model in [
        ("RBF `SVC`", SVC()),
        ("polynomial `SVC`", SVC(kernel="poly")),
        ("`GaussianProcessClassifier`", GaussianProcessClassifier(RBF(width), optimizer=None)),
        ("RBF `KernelRidge`", KernelRidge(kernel="rbf", gamma=0.5 / width**2)),
    ]:
        estimator = load_or_fit(name, model, X, y)
        is_ridge = isinstance(model, KernelRidge)
        row = time_default_call(name, estimator, X, None if is_ridge else y)
        every = 1 if is_ridge else PREDICT_STRIDE
        seconds, _ = time_call(partial(estimator.predict, X[::every]))
        yield add_baseline(row, "its own `predict`", every * seconds, 1)


def time_meta_estimators(device: str) -> Iterator[Row]:
    """Time each against a bare `LinearSVC` of two classes, once for each model inside."""
    X, y = simulate_scans()
    quick = LinearSVC(C=1e-3, random_state=0)
    bare = time_default_call("bare `LinearSVC`", load_or_fit("bare", quick, X, y), X, y)
    yield bare

    voters = [("svc", quick), ("logistic", LogisticRegression()), ("ridge", RidgeClassifier())]
    for name, model, n_classes, n_inner in [
        ("linear `SVC`, 3 classes", SVC(kernel="linear"), 3, 3),
        ("one against the rest, 3 classes", OneVsRestClassifier(quick), 3, 3),
        ("calibrated, 5 folds", CalibratedClassifierCV(quick), 2, 5),
        ("bagged, 10 models", ensemble.BaggingClassifier(quick, random_state=0), 2, 10),
        ("voting, 3 models", ensemble.VotingClassifier(voters), 2, 3),
    ]:
        row = time_default_call(
            name, load_or_fit(name, model, *simulate_scans(n_classes)), *simulate_scans(n_classes)
        )
        yield add_baseline(row, THREE_BARE, 3 * n_inner * bare.seconds, 1)

    images = nib.Nifti1Image(X.T.reshape(123, 49, 5, -1), np.eye(4))  # an edge stands for a voxel
    mask = nib.Nifti1Image(np.ones(images.shape[:3], np.uint8), np.eye(4))
    model = Decoder("ridge_classifier", mask=mask, cv=2, screening_percentile=100)
    decoder = load_or_fit("decoder", model, images, y)
    row = time_default_call("nilearn's `Decoder`", decoder, decoder.masker_.transform(images), y)
    yield add_baseline(row, THREE_BARE, 3 * bare.seconds, 1)


JOBS = [time_linear_models, time_tree_models, time_kernel_models, time_meta_estimators]
