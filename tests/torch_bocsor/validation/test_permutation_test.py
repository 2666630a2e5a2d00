"""Test `permutation_test` on bare maps."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from joblib import parallel_config

from tests.torch_bocsor.validation.common import find_significant
from torch_bocsor.validation import permutation_test


def adjust_benjamini_hochberg(p):
    scaled = [len(p) * value / (p <= value).sum() for value in p]
    return [min(s for s, other in zip(scaled, p, strict=True) if other >= value) for value in p]


@pytest.mark.parametrize("seed", range(5))
def test_p_values_match_definitions_with_ties(seed):
    rng, maps = np.random.default_rng(seed), []

    def explain(X, y):
        maps.append(rng.integers(-6, 7, size=(3, 4)) * (1 if maps else 2))
        return maps[-1]

    result = permutation_test(explain, np.zeros(20), np.arange(20) % 2, n_permutations=39)
    observed, null = abs(maps[0]), np.abs(maps[1:])
    p = (1 + (null >= observed).sum(0)) / 40
    maxima = null.max((1, 2))
    np.testing.assert_array_equal(result.observed, maps[0])
    np.testing.assert_array_equal(result.p_values, p)
    np.testing.assert_array_equal(result.null_maxima, maxima)
    np.testing.assert_array_equal(
        result.p_fwe, (1 + (maxima[:, None, None] >= observed).sum(0)) / 40
    )
    np.testing.assert_allclose(result.p_fdr.ravel(), adjust_benjamini_hochberg(p.ravel()))
    assert "12 features, 39 permutations" in repr(result)


def test_p_values_treat_rounding_as_ties():
    values = iter([0.1 + 0.2] + [0.3] * 19)
    result = permutation_test(
        lambda X, y: next(values),
        np.zeros(20),
        np.arange(20) % 2,
        n_permutations=19,
        alternative="greater",
    )
    assert result.p_values == result.p_fdr == result.p_fwe == 1


def test_permutation_test_detects_negative_effect(mean_difference):
    X, y = np.random.default_rng(0).normal(size=(40, 10)), np.arange(40) % 2
    X[y == 1, 3] -= 3
    result = permutation_test(mean_difference, X, y, n_permutations=99)
    assert result.observed[3] < 0
    assert torch.nonzero(result.p_fwe <= 0.05).flatten().tolist() == [3]


@pytest.mark.parametrize("within", [False, True], ids=["between subjects", "within subjects"])
def test_permutation_test_groups_control_error_rate(mean_difference, within):
    rng, units = np.random.default_rng(0), np.repeat(np.arange(24), 4)
    y, subjects = units % 2, units // 2 if within else units
    error_counts = {"grouped": 0, "ungrouped": 0}
    for seed in range(40):
        X = rng.normal(size=(24, 20))[units] + rng.normal(size=(96, 20))
        for name, groups in [("grouped", subjects), ("ungrouped", None)]:
            result = permutation_test(
                mean_difference, X, y, groups=groups, n_permutations=19, seed=seed
            )
            error_counts[name] += int(result.p_fwe.min() <= 0.05)
    assert error_counts["grouped"] <= 6  # the 99.6th percentile of Binomial(40, 0.05)
    assert error_counts["ungrouped"] > 20


def test_permutation_test_strata_control_confind_significant(mean_difference):
    site = np.arange(120) % 2
    y = np.where(np.arange(120) < 100, site, 1 - site)
    X = np.random.default_rng(0).normal(size=(120, 10))
    X[:, 0] += 2 * site
    X[:, 1] += 3 * y
    assert find_significant(permutation_test(mean_difference, X, y, n_permutations=99)) == [0, 1]
    assert find_significant(
        permutation_test(mean_difference, X, y, strata=site, n_permutations=99)
    ) == [1]


def test_permutation_test_reindexes_permuted_series():
    index = [f"sub-{i}" for i in range(30)]
    y = pd.Series(["patient", "control"] * 15, index=index, dtype="category")
    X = pd.DataFrame({"edge": np.arange(30) % 2}, index=index)

    def explain(X, y):
        return X.groupby(y).mean().diff().iloc[1]

    assert permutation_test(explain, X, y, n_permutations=19).p_values["edge"] == 0.05


@pytest.mark.parametrize("backend", ["sequential", "threading"])
def test_permutation_test_memory_is_constant(backend):
    def measure_peak_bytes(n_permutations):
        tracemalloc.start()
        with parallel_config(backend=backend, n_jobs=2):
            permutation_test(
                lambda X, y: np.ones(50_000),
                np.zeros(20),
                np.arange(20) % 2,
                n_permutations=n_permutations,
                alternative="greater",
            )
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    map_bytes = 8 * 50_000
    assert measure_peak_bytes(300) < measure_peak_bytes(10) + 30 * map_bytes


@pytest.mark.parametrize("alternative", [None, "two-sided", "greater"])
@pytest.mark.parametrize("scale", [1e-6, 100])
def test_permutation_test_is_scale_invariant(mean_difference, alternative, scale):
    X, y = np.random.default_rng(0).normal(size=(40, 10)), np.arange(40) % 2
    X[:, :2] += np.outer(y, [3, -3])
    options = {"n_permutations": 39, "alternative": alternative}
    unscaled = permutation_test(mean_difference, X, y, **options)
    scaled = permutation_test(lambda X, y: scale * mean_difference(X, y), X, y, **options)
    assert torch.equal(scaled.p_values, unscaled.p_values)
    assert find_significant(scaled) == ([0] if alternative == "greater" else [0, 1])


def test_permutation_test_accepts_confounded_signed_effect(mean_difference):
    site = np.arange(120) % 2
    y = np.where(np.arange(120) < 100, site, 1 - site)
    X = np.random.default_rng(0).normal(size=(120, 10)) + site[:, None]
    X[:, 1] -= 4 * y
    X[:, 2:] += site[:, None]
    options = {"strata": site, "n_permutations": 39}
    result = permutation_test(mean_difference, X, y, **options)
    declared = permutation_test(mean_difference, X, y, alternative="two-sided", **options)
    assert find_significant(result) == [1]
    assert torch.equal(result.null_maxima, declared.null_maxima)
    with pytest.raises(ValueError, match="not a signed effect"):
        permutation_test(lambda X, y: abs(mean_difference(X, y)), X, y, **options)


def test_permutation_test_rejects_unsigned_map_early(spy):
    with pytest.raises(ValueError, match=r'15 of 15 permutations.*alternative="greater"'):
        permutation_test(lambda X, y: abs(spy(X, y)), np.zeros(20), np.arange(20) % 2)
    assert len(spy.calls) == 16


def test_permutation_test_rejects_unknown_alternative(spy):
    with pytest.raises(ValueError, match="`alternative` must be one of"):
        permutation_test(spy, np.zeros(20), np.arange(20) % 2, alternative="less")
