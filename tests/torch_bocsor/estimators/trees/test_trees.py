"""Test the tree backend against the oracle, and the tree parsers against each library."""

import numpy as np
import pytest
import torch
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from sklearn import ensemble, preprocessing
from sklearn.pipeline import make_pipeline
from xgboost import XGBRegressor

from tests.torch_bocsor import oracle
from tests.torch_bocsor.common import NEAREST_OPTIONS
from tests.torch_bocsor.estimators import cases
from tests.torch_bocsor.estimators.cases import fit_clone, get_fitted, interpolate_rows, make_data
from torch_bocsor import BoCSoR, ExpectedBoCSoR, from_estimator

MASK = np.array([0, 1, 1, 2, 0, 3, 4, 4, 4])
OPTIONS = {"percentile": 100, "k": 1, "steps": 6}
LIBRARIES = ["forest", "boosting", "histogram boosting", "XGBoost", "LightGBM", "CatBoost"]
pytestmark = pytest.mark.filterwarnings("ignore:The model's probabilities reach exactly")


def compute_library_outputs(estimator, X):
    """Return the library's outputs, in the column layout of `from_estimator`."""
    if not len(getattr(estimator, "classes_", ())):
        return estimator.predict(X).reshape(len(X), -1)
    if not hasattr(estimator, "decision_function"):
        return estimator.predict_proba(X)
    decision = estimator.decision_function(X)
    return decision if decision.ndim > 1 else np.outer(decision, [-0.5, 0.5])


def assert_same_outputs(estimator, X):
    forward = from_estimator(estimator)
    assert forward.trees is not None
    for rows in X, X.astype(np.float32):
        outputs = forward(torch.from_numpy(rows))
        np.testing.assert_allclose(outputs, compute_library_outputs(estimator, rows), 2e-6, 1e-6)


@pytest.mark.parametrize(("n_classes", "mask"), [(2, None), (3, None), (3, MASK)])
@pytest.mark.parametrize("name", cases.TREES)
@pytest.mark.filterwarnings("ignore:The map relies on only")
def test_tree_backend_matches_classifier_oracle(name, n_classes, mask):
    X, y = make_data(n_classes)
    estimator = get_fitted(name, n_classes)
    forward = from_estimator(estimator)

    def compute_logits(row):
        outputs = compute_library_outputs(estimator, row[None])[0].astype(float)
        return np.log(outputs.clip(np.finfo(float).tiny)) if forward.probabilities else outputs

    with np.errstate(invalid="ignore", divide="ignore"):  # The step from a third class can be 0.
        expected = oracle.explain_all_pairs(compute_logits, X, y, [(1, 0)], groups=mask, **OPTIONS)
    assert expected.binary_scores.any()
    binary_result = BoCSoR(forward, X, y, **OPTIONS).attribute_global(1, 0, feature_mask=mask)
    assert binary_result.path == "trees"
    assert binary_result.counts.tolist() == expected.binary_scores.sum(axis=0).tolist()
    explainer = ExpectedBoCSoR(forward, X, y, **NEAREST_OPTIONS, **OPTIONS)
    counts = explainer.attribute_global(1, 0, feature_mask=mask).counts
    tolerance = 1e-4 if "XGB" in str(estimator) else 1e-9  # XGBoost sums in float32.
    np.testing.assert_allclose(
        counts, expected.expected_scores.clip(0, 1).sum(axis=0), atol=tolerance
    )


@pytest.mark.parametrize("mask", [None, MASK])
@pytest.mark.parametrize("name", cases.TREE_REGRESSORS)
def test_tree_backend_matches_regressor_oracle(name, mask):
    X, _ = make_data(None)
    estimator = get_fitted(name, None)
    forward = from_estimator(estimator)
    binary_result = BoCSoR(forward, X, **OPTIONS).attribute_global(feature_mask=mask)
    expected_result = ExpectedBoCSoR(forward, X, steps=6).attribute_global(feature_mask=mask)
    assert (binary_result.path, expected_result.path) == ("trees", "trees")

    median, options = binary_result.median, {"k": 1, "steps": 6, "groups": mask}
    assert abs((estimator.predict(X) > median).mean() - 0.5) < 0.15
    counts = oracle.explain_regressor(estimator.predict, X, median, "nearest", **options)[0]
    assert counts.any() and binary_result.counts.tolist() == counts.tolist()
    expected = oracle.explain_regressor(estimator.predict, X, median, "matched", **options)[1]
    tolerance = 1e-4 if "XGB" in name else 1e-9
    np.testing.assert_allclose(expected_result.counts, expected, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", LIBRARIES)
def test_tree_backend_matches_dense_backend(name, dtype):
    X, y = make_data(3, n_rows=150, n_features=30)
    X = X.astype(dtype)
    forward = from_estimator(fit_clone(cases.TREES[name], X, y))
    masks = np.random.default_rng(0).integers(12, size=(10, 30))
    for cls in BoCSoR, ExpectedBoCSoR:
        trees, dense = cls(forward, X, y), cls(forward, X, y, method="dense")
        np.testing.assert_allclose(
            trees.attribute_global().counts, dense.attribute_global().counts, 1e-5, 1e-5
        )
        np.testing.assert_allclose(
            trees.attribute(X[:10], feature_mask=masks),
            dense.attribute(X[:10], feature_mask=masks),
            atol=1e-5,
        )


@pytest.mark.parametrize("seed", range(6))
def test_fractional_leaves_break_ties_like_sklearn(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(60, 5)), np.arange(60) % 2
    estimator = cases.make_forest(n_estimators=4, min_samples_leaf=3, bootstrap=False).fit(X, y)
    options = {"percentile": 100, "k": 1, "steps": 4}
    expected = oracle.explain_all_pairs(
        lambda row: estimator.predict_proba(row[None])[0], X, y, **options
    )
    result = BoCSoR(from_estimator(estimator), X, y, **options).attribute_global()
    assert result.counts.tolist() == expected.binary_scores.sum(axis=0).tolist()


@pytest.mark.parametrize("name", LIBRARIES)
def test_splits_match_library_near_thresholds(name):
    X, y = make_data(2)
    estimator = fit_clone(cases.TREES[name][-1] if "histogram" in name else cases.TREES[name], X, y)
    trees = from_estimator(estimator).trees
    splits = np.flatnonzero(trees.forest.is_split)
    columns, exact = trees.columns[trees.forest.feature[splits]], trees.forest.threshold[splits]
    rounded = exact.astype(np.float32)
    adjacent = [
        np.nextafter(value, direction) for value in (exact, rounded) for direction in (-99, 99)
    ]
    for values in exact, rounded, *adjacent:
        rows = np.repeat(X, len(splits), axis=0)
        rows[np.arange(len(rows)), np.tile(columns, len(X))] = np.tile(values, len(X))
        assert_same_outputs(estimator, rows)


@pytest.mark.parametrize(
    "scaler_name", ["Standard", "Robust", "MinMax", "MaxAbs", "Power", "Quantile"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_splits_match_library_after_scaler(scaler_name, dtype):
    X, y = make_data(2, n_rows=300)
    scaler = getattr(preprocessing, f"{scaler_name}Scaler", None)
    scaler = scaler or getattr(preprocessing, f"{scaler_name}Transformer")
    estimator = make_pipeline(scaler(), cases.make_xgboost(n_estimators=40))
    assert_same_outputs(fit_clone(estimator, X.astype(dtype), y), X)


def test_lightgbm_treats_tiny_values_as_zero():
    X, y = make_data(2, n_rows=300)
    estimator = cases.make_lightgbm().fit(np.sign(X), y)
    assert_same_outputs(estimator, np.sign(X) * float(np.float32(1e-35)))


@pytest.mark.parametrize("fit_with_missing", [False, True])
@pytest.mark.parametrize(
    ("estimator", "missing_value"),
    [
        (cases.make_forest(), np.nan),
        (cases.make_histogram_boosting(), np.nan),
        (cases.make_xgboost(), np.nan),
        (cases.make_xgboost(missing=0), 0),
        (cases.make_lightgbm(), np.nan),
        (cases.make_lightgbm(zero_as_missing=True), 0),
        (cases.make_catboost(), np.nan),
        (cases.make_catboost(nan_mode="Max"), np.nan),
    ],
)
def test_splits_match_library_on_missing_values(estimator, missing_value, fit_with_missing):
    X, y = make_data(2, n_rows=200)
    with_missing = np.where(np.random.default_rng(0).random(X.shape) < 0.2, missing_value, X)
    assert_same_outputs(
        fit_clone(estimator, with_missing if fit_with_missing else X, y), with_missing
    )


@pytest.mark.parametrize(
    ("estimator", "n_classes"),
    [
        (ensemble.GradientBoostingClassifier(loss="exponential", n_estimators=4, init="zero"), 2),
        (cases.make_xgboost(objective="multi:softmax"), 3),
        (cases.make_xgboost(XGBRegressor, objective="count:poisson"), None),
        (cases.make_xgboost(tree_method="exact", gamma=1.0, scale_pos_weight=3), 2),
        (cases.make_xgboost(gamma=1e9), 2),
        (cases.make_lightgbm(sigmoid=2.0), 2),
        (cases.make_lightgbm(min_child_samples=999), 2),
        (cases.make_lightgbm(LGBMRegressor, objective="gamma"), None),
        (cases.make_lightgbm(LGBMRegressor, reg_sqrt=True), None),
        (cases.make_catboost(grow_policy="Lossguide"), 3),
        (cases.make_catboost(loss_function="MultiClass"), 2),
        (cases.make_catboost(class_names=[2, 0, 1]), 3),
        (cases.make_catboost(CatBoostRegressor, loss_function="Poisson", learning_rate=0.05), None),
    ],
)
def test_trees_match_library_with_nondefault_parameters(estimator, n_classes):
    X, y = make_data(n_classes)
    assert_same_outputs(estimator.fit(X, y), interpolate_rows(X, 300))


@pytest.mark.filterwarnings("ignore:.*eval_set")
@pytest.mark.parametrize(
    "make_booster", [cases.make_xgboost, cases.make_lightgbm, cases.make_catboost]
)
def test_trees_stop_at_best_iteration(make_booster):
    X, y = make_data(3, n_rows=120)
    iteration_limit = {"iterations" if make_booster is cases.make_catboost else "n_estimators": 200}
    estimator = make_booster(early_stopping_rounds=5, **iteration_limit)
    estimator.fit(X[:60], y[:60], eval_set=[(X[60:], y[60:])])
    assert len(from_estimator(estimator).trees.forest.roots) < 100
    assert_same_outputs(estimator, interpolate_rows(X, 300))
