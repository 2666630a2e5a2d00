import numpy as np
import pandas as pd
import pytest
from scipy.stats import pearsonr
from sklearn.model_selection import KFold

from torch_bocsor.validation import split_half


def record_halves(spy, labels, **options):
    split_half(spy, np.arange(len(labels)), labels, **options)
    for rows, received_labels in spy.calls:
        assert np.array_equal(received_labels, labels[rows])
    rows = [call[0] for call in spy.calls]
    return list(zip(rows[::2], rows[1::2], strict=True))


def test_split_half_matches_pearson_r(mean_difference):
    X, y, maps = np.random.default_rng(0).normal(size=(40, 4, 5)), np.arange(40) % 2, []

    def explain(X, y):
        maps.append(mean_difference(X, y))
        return maps[-1]

    result = split_half(explain, X, y, n_splits=3)
    expected = [pearsonr(maps[i].ravel(), maps[i + 1].ravel()).statistic for i in (0, 2, 4)]
    np.testing.assert_allclose(result.correlations, expected)
    assert "3 splits" in repr(result)


def test_split_half_is_zero_on_noise(mean_difference):
    X, y = np.random.default_rng(0).normal(size=(100, 2000)), np.arange(100) % 2
    folds = [mean_difference(X[rows], y[rows]) for rows, _ in KFold(5).split(X)]
    assert pearsonr(folds[0], folds[1]).statistic > 0.7
    assert abs(split_half(mean_difference, X, y).correlations.mean()) < 0.03


def test_split_half_groups_prevent_inflated_reliability(mean_difference):
    rng, subjects = np.random.default_rng(0), np.repeat(np.arange(20), 6)
    X, y = rng.normal(size=(20, 2000))[subjects] + 0.3 * rng.normal(size=(120, 2000)), subjects % 2
    assert split_half(mean_difference, X, y).correlations.mean() > 0.5
    assert abs(split_half(mean_difference, X, y, groups=subjects).correlations.mean()) < 0.03


@pytest.mark.parametrize("seed", range(10))
def test_split_half_draws_disjoint_stratified_halves(spy, seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat([0, 1, 2], rng.integers([2, 9, 20], 30)))
    halves = record_halves(spy, labels, seed=seed)
    for first, second in halves:
        assert sorted([*first, *second]) == list(range(len(labels)))
        assert abs(np.bincount(labels[first]) - np.bincount(labels[second])).max() <= 1
    assert len({tuple(first) for first, _ in halves}) == 10


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("within", [False, True])
def test_split_half_keeps_groups_whole(spy, seed, within):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(24), rng.integers(1, 5, 24)))
    labels = rng.integers(3, size=len(groups)) if within else groups % 3
    for first, second in record_halves(spy, labels, groups=[f"sub-{g}" for g in groups], seed=seed):
        assert not set(groups[first]) & set(groups[second])
        assert abs(np.bincount(labels[first]) - np.bincount(labels[second])).max() <= 5


def test_split_half_aligns_series_by_name():
    def explain(X, y):
        return X.mean().sample(frac=1)

    X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 9)) + 10 * np.arange(9))
    assert split_half(explain, X, np.arange(40) % 2).correlations.min() > 0.99


def test_split_half_rejects_single_group_class(spy):
    with pytest.raises(ValueError, match="'rare' in both halves"):
        split_half(spy, np.zeros(6), ["a"] * 4 + ["rare"] * 2, groups=[0, 1, 2, 3, 4, 4])


def test_split_half_rejects_constant_map():
    with pytest.raises(ValueError, match="all equal"):
        split_half(lambda X, y: np.zeros(5), np.zeros(8), np.arange(8) % 2)


def test_split_half_warns_on_identical_maps():
    with pytest.warns(UserWarning, match="trains a new model"):
        split_half(lambda X, y: np.arange(5), np.zeros(8), np.arange(8) % 2)


def test_split_half_balances_strata_and_targets(spy):
    rng = np.random.default_rng(0)
    age, site = rng.uniform(5, 40, 80), np.arange(80) < 20
    split_half(spy, np.arange(80), age, strata=site)
    for rows, labels in spy.calls:
        assert abs(site[rows].sum() - 10) <= 1 and abs((labels > np.median(age)).sum() - 20) <= 2
