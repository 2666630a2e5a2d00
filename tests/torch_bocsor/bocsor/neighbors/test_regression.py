"""A regressor is explained across the range of its predictions."""

from functools import cache

import numpy as np
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

from tests.torch_bocsor import oracle
from tests.torch_bocsor.common import make_mlp
from torch_bocsor import BoCSoR, ExpectedBoCSoR, from_estimator

MODEL = make_mlp(12, n_classes=1).requires_grad_(False)
X = np.random.default_rng(0).normal(size=(45, 12))
OPTIONS = {"k": 3, "steps": 5}


def predict(rows):
    return MODEL(torch.from_numpy(rows)).numpy()[:, 0]


def compute_interaction(x):
    """Return x₀ plus a term that acts on the top 15% only. Without x₁, R² would fall by 0.43."""
    return x[:, 0] + 6 * (x[:, 0] - 0.5).clip(min=0) * x[:, 1].clip(min=0)


@cache
def fit_interaction(seed):
    data = np.random.default_rng(seed).normal(size=(800, 5))
    target = compute_interaction(data)
    trees = HistGradientBoostingRegressor(max_iter=40, learning_rate=0.2, min_samples_leaf=5)
    return from_estimator(trees.fit(data, target)), data, target


@pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
def test_attribute_global_finds_feature_of_high_predictions(cls):
    results = [cls(*fit_interaction(seed)).attribute_global() for seed in range(3)]
    ratios = sum(result.importance / result.importance[0] for result in results) / len(results)
    assert 0.25 < ratios[1] < 0.7 and ratios[2:].max() < 0.1
    assert all(result.statistic[1] > 3 for result in results)


@pytest.mark.parametrize("sign", [1, -1])
def test_attribute_finds_feature_of_extreme_predictions(sign):
    data = torch.from_numpy(fit_interaction(0)[1])
    order = compute_interaction(data).argsort()
    explainer = ExpectedBoCSoR(lambda x: sign * compute_interaction(x), data, task="regression")
    extreme, others = (explainer.attribute(data[rows]) for rows in (order[-60:], order[:300]))
    assert extreme[:, 1].mean() > 0.3 and others[:, 1].abs().mean() < 0.01


@pytest.mark.parametrize("method", ["exact", "dense"])
@pytest.mark.parametrize("partners", ["matched", "nearest"])
def test_attribute_global_matches_oracle(method, partners):
    options = {"task": "regression", "method": method, "percentile": 100, **OPTIONS}
    result = ExpectedBoCSoR(MODEL, X, partners=partners, **options).attribute_global(keep_rows=True)
    counts, expected = oracle.explain_regressor(predict, X, result.median, partners, **OPTIONS)
    np.testing.assert_allclose(result.counts, expected, atol=1e-9)
    torch.testing.assert_close(result.scores.sum(dim=0), result.counts)
    if partners == "nearest":
        assert BoCSoR(MODEL, X, **options).attribute_global().counts.tolist() == counts.tolist()


def test_attribute_matches_oracle():
    explainer = ExpectedBoCSoR(MODEL, X, task="regression", **OPTIONS)
    median, inputs = explainer.attribute_global().median, 1.5 * X[:12]
    candidates = np.append(oracle.compute_regression_thresholds(predict(X)), median)
    for row, value, actual in zip(
        inputs, predict(inputs), explainer.attribute(inputs), strict=True
    ):
        threshold = candidates[np.abs(candidates - (value + median) / 2).argmin()]
        pool = X[(predict(X) > threshold) != (value > threshold)]
        expected = oracle.explain_across_threshold(predict, row, pool, threshold, **OPTIONS)[2]
        np.testing.assert_allclose(actual, expected.clip(-1, 1), atol=1e-9)


@pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
@pytest.mark.parametrize("steps", [2, 40])
def test_gradient_backend_equals_exact_for_linear_regressor(cls, steps):
    weights = torch.linspace(-1, 1, 12, dtype=torch.float64)
    options = {"task": "regression", "percentile": 100, "steps": steps}
    actual, expected = (
        cls(lambda x: x @ weights + 5, X, method=method, **options).attribute_global()
        for method in ("gradient", "exact")
    )
    assert actual.path == "gradient"
    torch.testing.assert_close(actual.counts, expected.counts)


@pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
def test_map_is_invariant_to_row_order_and_units(cls):
    order = np.random.default_rng(1).permutation(len(X))
    options = {"task": "regression", "percentile": 100}
    expected = cls(MODEL, X, **options).attribute_global()
    actual = cls(lambda x: 1000 * MODEL(x) + 70, X[order], **options).attribute_global()
    torch.testing.assert_close(actual.counts, expected.counts)
    torch.testing.assert_close(actual.statistic, expected.statistic)
    upward = cls(MODEL, X, **options).attribute_global(0, 1)
    torch.testing.assert_close(upward.importance, expected.by_pair[0, 1].importance)


def test_statistic_is_standard_normal_for_noise_features():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(200, 1000))
    weights = torch.from_numpy(np.append(1, 1e-3 * rng.normal(size=999)))
    result = ExpectedBoCSoR(lambda x: x @ weights, data, task="regression").attribute_global()
    noise = result.statistic[1:]
    assert result.statistic[0] > 8 and abs(noise.mean()) < 0.15 and 0.9 < noise.std() < 1.1


@pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
@pytest.mark.filterwarnings("ignore:The map relies on only")
def test_regressor_with_two_distinct_predictions(cls):
    result = cls(lambda x: 3.0 * (x[:, 2] > 0.5), X, task="regression").attribute_global()
    assert result.importance.nonzero().flatten().tolist() == [2]


def test_outlier_does_not_dominate_map():
    data = np.random.default_rng(0).normal(size=(60, 4))
    data[0, 1] = 1e4
    explainer = ExpectedBoCSoR(lambda x: x[:, 0] + 0.01 * x[:, 1], data, task="regression")
    importance = explainer.attribute_global().importance
    assert importance[1] < 0.15 * importance[0]


@pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
def test_constant_regressor_has_no_boundary(cls):
    with pytest.raises(ValueError, match=r"predicts one value only \(3\)"):
        cls(lambda x: 0 * x[:, 0] + 3, X, X[:, 0]).attribute_global()


def test_ridge_map_of_real_ages_follows_explained_variance(real_data):
    with np.load(real_data / "development" / "ages.npz") as arrays:
        data, age = arrays["X"].astype(float), arrays["age"]
    ridge = Ridge(100).fit(data, age)
    variance_shares = ridge.coef_ * (ridge.predict(data) @ (data - data.mean(axis=0)))
    result = ExpectedBoCSoR(from_estimator(ridge), data, age).attribute_global()
    assert np.corrcoef(result.importance, variance_shares)[0, 1] > 0.95
