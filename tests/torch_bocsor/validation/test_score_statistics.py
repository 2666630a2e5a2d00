"""Compare the matrix products of the score tests with plain loops over their definitions."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage, sparse
from scipy.linalg import fractional_matrix_power
from sklearn.linear_model import LogisticRegression

from torch_bocsor.validation._design import Design
from torch_bocsor.validation._inference import engine
from torch_bocsor.validation._inference.clusters import Exceedances, find_clusters
from torch_bocsor.validation._inference.confounds import Confounds
from torch_bocsor.validation._inference.engine import Family, run_score_tests
from torch_bocsor.validation._inference.residuals import ScoreDesign
from torch_bocsor.validation._inference.statistics import (
    FeatureResidualizer,
    PermutationStatistic,
    SignFlipStatistic,
    TwoClassSignFlipStatistic,
    draw_signs,
)

CPU = torch.device("cpu")


def create_design(labels, groups=None, confounds=None, blocks=None):
    design = Design.from_arguments(labels, groups, len(labels))
    confounds = Confounds.from_argument(confounds, len(labels), None)
    return ScoreDesign.from_blocks(design, confounds, blocks or [np.arange(len(labels))])


def residualize(values, regressors, weights):
    root = np.sqrt(weights)[:, None]
    return values - regressors @ np.linalg.lstsq(regressors * root, values * root, rcond=None)[0]


def adjust_residuals(residuals, regressors, weights, groups):
    root = np.sqrt(weights)
    hat = (regressors * root[:, None]) @ np.linalg.pinv(regressors * root[:, None])
    adjusted = np.empty_like(residuals)
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        factor = fractional_matrix_power(np.eye(len(rows)) - hat[np.ix_(rows, rows)], -0.5).real
        adjusted[rows] = root[rows] * (factor @ (residuals[rows] / root[rows]))
    return adjusted


def compute_statistic(residuals, adjusted, values, groups, is_continuous=True):
    fitted = np.outer(residuals, residuals @ values) / (residuals @ residuals) * is_continuous
    scores = pd.DataFrame(adjusted[:, None] * (values - fitted)).groupby(groups).sum()
    return residuals @ values / np.sqrt((scores**2).sum().to_numpy())


def compute_statistics(statistic_class, design, draws, blocks):
    [target] = design.targets
    values = FeatureResidualizer(design, target, CPU).residualize(list(map(torch.tensor, blocks)))
    return statistic_class(design, target, draws, CPU).compute_statistics(values).numpy().T


@pytest.mark.parametrize("group_sizes", [[1] * 40, [1, 2, 3] * 8, [2, 12, 1, 10, 3, 9, 4]])
def test_permutation_statistic_matches_definition(group_sizes):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    labels, confounds = rng.normal(size=len(groups)), rng.normal(size=(len(groups), 3))
    values = rng.lognormal(size=(len(groups), 5)) + confounds[:, :1]
    design = create_design(labels, groups, confounds)
    sources = design.permuter.draw_source_units(rng, 4)
    regressors, weights = np.column_stack([np.ones(len(groups)), confounds]), np.ones(len(groups))
    residuals = residualize(labels[:, None], regressors, weights)
    actual = compute_statistics(PermutationStatistic, design, sources, [values])
    for row, source in zip(actual, sources, strict=True):
        permuted = residualize(residuals[source], regressors, weights)[:, 0]
        adjusted = adjust_residuals(permuted, regressors, weights, groups)
        expected = compute_statistic(
            permuted, adjusted, residualize(values, regressors, weights), groups
        )
        np.testing.assert_allclose(row, expected, atol=1e-4)


def test_observed_statistic_uses_logistic_residuals():
    rng = np.random.default_rng(1)
    confounds = rng.normal(size=(80, 2))
    labels = (confounds[:, 0] + rng.normal(size=80) > 0.5).astype(int)
    values = rng.normal(size=(80, 4)) + confounds[:, :1] ** 2
    model = LogisticRegression(C=np.inf, tol=1e-10).fit(confounds, labels)
    probabilities = model.predict_proba(confounds)[:, 1]
    weights, residuals = probabilities * (1 - probabilities), labels - probabilities
    regressors, groups = np.column_stack([np.ones(80), confounds]), np.arange(80)
    adjusted = adjust_residuals(residuals, regressors, weights, groups)
    expected = compute_statistic(
        residuals, adjusted, residualize(values, regressors, weights), groups, is_continuous=False
    )
    design = create_design(labels, confounds=confounds)
    [actual] = compute_statistics(PermutationStatistic, design, groups[None], [values])
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("group_size", [1, 3])
def test_sign_flip_statistic_centres_each_block(group_size):
    rng = np.random.default_rng(2)
    groups, blocks = np.arange(48) // group_size, np.split(np.arange(48), [18])
    labels, values = rng.lognormal(size=48), rng.normal(size=(48, 5))
    design = create_design(labels, groups, blocks=blocks)
    signs = draw_signs(design.n_groups, 4, rng)
    actual = compute_statistics(SignFlipStatistic, design, signs, [values[i] for i in blocks])
    regressors, weights = np.eye(2)[(np.arange(48) >= 18).astype(int)], np.ones(48)
    residuals = residualize(labels[:, None], regressors, weights)[:, 0]
    adjusted = adjust_residuals(residuals, regressors, weights, groups)
    scaled = np.vstack([(values[i] - values[i].mean(0)) / values[i].std(0) for i in blocks])
    for row, sign in zip(actual, signs, strict=True):
        flipped = residualize(scaled * sign[groups, None], regressors, weights)
        expected = compute_statistic(residuals, adjusted, flipped, groups)
        np.testing.assert_allclose(row, expected, atol=1e-4)


@pytest.mark.parametrize("labels", [np.arange(40) % 4 == 0, np.arange(40) % 5 // 2])
def test_two_class_sign_flips_match_general_ones(labels):
    rng = np.random.default_rng(7)
    design, values = create_design(labels), rng.lognormal(size=(40, 5))
    assert TwoClassSignFlipStatistic.applies_to(design)
    for target in design.targets:
        arguments = replace(design, targets=[target]), draw_signs(40, 6, rng), [values]
        expected = compute_statistics(SignFlipStatistic, *arguments)
        actual = compute_statistics(TwoClassSignFlipStatistic, *arguments)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_permutation_statistic_of_paired_classes_is_a_flipped_difference():
    rng = np.random.default_rng(8)
    design, values = create_design(np.arange(40) % 2, np.arange(40) // 2), rng.normal(size=(40, 5))
    sources, differences = design.permuter.draw_source_units(rng, 6), values[1::2] - values[::2]
    expected = (2 * (sources[:, 1::2] % 2) - 1) @ differences / np.linalg.norm(differences, axis=0)
    actual = compute_statistics(PermutationStatistic, design, sources, [values])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_draw_signs_enumerates_few_patterns():
    signs = draw_signs(6, 640, np.random.default_rng(0))
    patterns, counts = np.unique(signs, axis=0, return_counts=True)
    assert len(patterns) == 64 and set(counts) == {10} and set(signs.ravel()) == {-1, 1}


def create_chain(length):
    return sparse.csr_array(sparse.eye(length, length + 1) + sparse.eye(length, length + 1, k=1))


@pytest.mark.parametrize("seed", range(3))
def test_find_clusters_matches_ndimage(seed):
    table = ndimage.gaussian_filter1d(np.random.default_rng(seed).normal(size=(60, 7)), 0.7, axis=0)
    features, draws = np.nonzero(abs(table) > 0.3)
    excesses = (table - np.copysign(0.3, table))[features, draws]
    clusters = find_clusters(Exceedances(features, draws, excesses), create_chain(60))
    for draw, column in enumerate(table.T):
        expected = []
        for sign in 1, -1:
            labels, count = ndimage.label(sign * column > 0.3)
            expected += list(ndimage.sum(column - 0.3 * sign, labels, range(1, count + 1)))
        np.testing.assert_allclose(
            np.sort(clusters.masses[clusters.draws == draw]), np.sort(expected)
        )


def test_p_values_take_the_larger_null():
    rng = np.random.default_rng(3)
    labels, values = (np.arange(50) < 10).astype(int), rng.lognormal(size=(50, 30))
    design = create_design(labels)
    family = Family([torch.tensor(values)[None]], two_sided=True)
    [[test]] = run_score_tests(design, [family], 99, 3.1, np.random.default_rng(4))

    rng = np.random.default_rng(4)
    sources, signs = design.permuter.draw_source_units(rng, 99), draw_signs(50, 99, rng)
    observed = abs(compute_statistics(PermutationStatistic, design, np.arange(50)[None], [values]))
    permuted = abs(compute_statistics(PermutationStatistic, design, sources, [values]))
    flipped = abs(compute_statistics(SignFlipStatistic, design, signs, [values]))
    p_values = [(1 + (null >= observed).sum(0)) / 100 for null in (permuted, flipped)]
    p_fwe = [(1 + (null.max(1)[:, None] >= observed).sum(0)) / 100 for null in (permuted, flipped)]
    assert (p_values[0] > p_values[1]).any() and (p_values[0] < p_values[1]).any()
    np.testing.assert_allclose(test.p_values.p_value, np.maximum(*p_values))
    np.testing.assert_allclose(test.p_values.p_fwe, np.maximum(*p_fwe))


@pytest.mark.parametrize("class_count", [2, 3])
def test_results_do_not_depend_on_tiles(monkeypatch, class_count):
    rng = np.random.default_rng(5)
    labels = np.arange(60) % class_count
    values = ndimage.gaussian_filter1d(rng.normal(size=(60, 150)), 2)
    values[:, 60:70] += 0.5 * (labels == 1)[:, None]
    family = Family([torch.tensor(values)[None]], True, {"chain": create_chain(150)})

    def run_tests():
        rng = np.random.default_rng(0)
        return run_score_tests(create_design(labels), [family], 99, 2.0, rng)[0]

    expected = run_tests()
    monkeypatch.setattr(engine, "get_batch_memory_budget", lambda _: 1)
    monkeypatch.setattr(engine, "_MIN_TILE_WIDTH", 32)
    for actual, whole in zip(run_tests(), expected, strict=True):
        np.testing.assert_allclose(actual.p_values[:4], whole.p_values[:4], atol=1e-4)
        clusters = actual.clusters["chain"].p_values, whole.clusters["chain"].p_values
        np.testing.assert_allclose(clusters[0][:4], clusters[1][:4], atol=1e-4)
    assert set(expected[0].clusters["chain"].members[0]) >= set(range(61, 69))


@pytest.mark.parametrize(("scale", "offset"), [(1e-20, 0), (1e20, 0), (1, 1e4)])
def test_statistic_ignores_scale_and_offset(scale, offset):
    rng = np.random.default_rng(6)
    confound, values = rng.normal(size=40), rng.normal(size=(40, 4)).astype(np.float32)
    values[:, 0] = 0.1
    design, identity = create_design(np.arange(40) % 2, None, confound), np.arange(40)[None]
    expected, actual = (
        compute_statistics(PermutationStatistic, design, identity, [item])
        for item in (values, np.float32(scale) * values + np.float32(offset))
    )
    np.testing.assert_allclose(actual, expected, atol=5e-3)
    assert actual[0, 0] == 0
    copies = np.outer(confound, [1, 7.3])
    assert not compute_statistics(PermutationStatistic, design, identity, [copies]).any()
