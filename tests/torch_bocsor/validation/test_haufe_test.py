"""Haufe's maps are tested by association, whichever call returns them."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import scale

from tests.torch_bocsor.validation.common import find_significant
from torch_bocsor import Haufe, compare, cross_explain, from_estimator, permutation_test


def explain_selection(X, y):
    model = make_pipeline(SelectKBest(k=10), RidgeClassifier()).fit(X, y)
    return Haufe(from_estimator(model), X).attribute_global()


def simulate_shared_factor(seed):
    """Features 0 to 19 share a factor, and only 0 to 9 shift with the label."""
    rng, y = np.random.default_rng(seed), np.arange(300) % 2
    X = rng.normal(size=(300, 40))
    X[:, :20] += rng.normal(size=(300, 1))
    X[:, :10] += 1.5 * y[:, None]
    return X, y


def test_features_that_share_only_noise_are_not_significant():
    error_count = 0
    for seed in range(20):
        test = permutation_test(explain_selection, *simulate_shared_factor(seed), n_permutations=99)
        assert test.observed[10:20].min() > 0.2 and (test.p_fwe[:10] <= 0.05).all()
        error_count += bool((test.p_fwe[10:] <= 0.05).any())
    assert error_count <= 4  # the 99.7th percentile of Binomial(20, 0.05)


def test_unequal_variance_is_not_significant():
    y, error_count = (np.arange(100) < 20).astype(int), 0
    for seed in range(30):
        X = np.random.default_rng(seed).normal(size=(100, 40)) * (1 + y[:, None])
        test = permutation_test(explain_selection, X, y, n_permutations=99)
        error_count += bool(find_significant(test))
    assert error_count <= 5  # the 99.7th percentile of Binomial(30, 0.05)


def test_strong_global_factor_keeps_power():
    rng, y = np.random.default_rng(0), np.arange(200) % 2
    X = 0.2 * rng.normal(size=(200, 30)) + rng.normal(size=(200, 1)) + y[:, None]
    assert find_significant(permutation_test(explain_selection, X, y)) == list(range(30))


@pytest.mark.parametrize("inference", ["holdout", "refit"])
def test_cross_explain_matches_permutation_test(inference):
    X, y = simulate_shared_factor(0)
    options = {"n_permutations": 19, "cv": 2, "inference": inference}
    actual = cross_explain(RidgeClassifier(), X, y, "haufe", **options).tests["haufe"]
    expected = permutation_test(explain_selection, X, y, n_permutations=19)
    assert actual.kind == "association" and torch.equal(actual.p_values, expected.p_values)


@pytest.mark.parametrize(
    "transform",
    [lambda X, y: (X[::-2], y[::-2]), lambda X, y: (scale(X), y)],
    ids=["some rows, reversed", "standardised"],
)
def test_permutation_test_follows_the_data_of_haufe(transform):
    X, y = simulate_shared_factor(0)
    X, y = X[np.argsort(y)], np.sort(y)
    expected = permutation_test(explain_selection, X, y, n_permutations=99)
    actual = permutation_test(
        lambda X, y: explain_selection(*transform(X, y)), X, y, n_permutations=99
    )
    torch.testing.assert_close(actual.statistic, expected.statistic, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda X, y: (SelectKBest(k=15).fit_transform(X, y), y), "changes when the labels"),
        (lambda X, y: (scale(X[:200]), y[:200]), "200 transformed rows"),
    ],
)
def test_permutation_test_rejects_untestable_haufe_data(transform, message):
    with pytest.raises(ValueError, match=message):
        permutation_test(
            lambda X, y: explain_selection(*transform(X, y)), *simulate_shared_factor(0)
        )


def test_comparison_tests_haufe_by_feature_group():
    def explain(X, y):
        model = from_estimator(RidgeClassifier().fit(X, y))
        return compare(model, X, y, "haufe", feature_mask=np.arange(40) // 10)

    test = permutation_test(explain, *simulate_shared_factor(0), n_permutations=99)["haufe"]
    assert find_significant(test) == list(range(10)) and len(test.statistic.unique()) == 4


def test_pickled_result_holds_no_data():
    X, y = simulate_shared_factor(0)
    assert len(pickle.dumps(explain_selection(X, y))) < X.nbytes / 10
