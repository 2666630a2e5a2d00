"""Matched partners, net scores and the statistic, against plain loops."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats

from tests.torch_bocsor import oracle
from tests.torch_bocsor.common import make_mlp, train_model
from torch_bocsor import BoCSoR, ExpectedBoCSoR
from torch_bocsor._bocsor.neighbors.matching import solve_balanced_assignment
from torch_bocsor._utils.statistics import convert_correlation_to_z, convert_t_to_z


def make_unbalanced_problem(sizes, n_features=8, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = rng.normal(size=(len(y), n_features)) + rng.normal(size=(len(sizes), n_features))[y]
    X, y = torch.from_numpy(X), torch.from_numpy(y)
    return train_model(make_mlp(n_features, len(sizes), seed=seed), X, y), X, y


@pytest.mark.parametrize("sizes", [(15, 15), (31, 12), (5, 33), (9, 20, 13)])
def test_default_matches_oracle(sizes):
    model, X, y = make_unbalanced_problem(sizes)
    oracle_result = oracle.explain_all_pairs(
        oracle.make_logit_function(model), X, y, percentile=100, partners="matched"
    )
    result = ExpectedBoCSoR(model, X, y).attribute_global()
    counts = oracle_result.expected_scores.clip(-1, 1).sum(axis=0)
    assert result.boundary_indices.tolist() == oracle_result.boundary_indices
    np.testing.assert_allclose(result.counts, counts, atol=1e-9)
    np.testing.assert_allclose(result.importance, counts.clip(0) / oracle_result.n_counterfactuals)


def test_negative_counts_floor_importance():
    y = torch.arange(40) % 2
    X = 0.1 * torch.randn(40, 2, generator=torch.Generator().manual_seed(0)) + y[:, None]
    result = ExpectedBoCSoR(lambda x: 3 * x[:, 0] - x[:, 1] - 1, X, y).attribute_global()
    assert result.counts[1] < 0 and result.statistic[1] < 0
    assert result.importance[1] == 0 < result.importance[0]


@pytest.mark.parametrize("block", [1500, 16, 7])
def test_matching_balances_partner_usage(block, monkeypatch):
    monkeypatch.setattr("torch_bocsor._bocsor.neighbors.matching._MAX_BLOCK_SIZE", block)
    y = (torch.arange(85) % 4 == 0).long()
    X = torch.randn(85, 5, generator=torch.Generator().manual_seed(0))
    X[:, 0] = 2 * y - 1
    result = ExpectedBoCSoR(lambda x: x[:, 0], X, y).attribute_global()
    assert result.by_pair[0, 1].boundary_indices.tolist() == np.flatnonzero(y == 0).tolist()
    uses = result.by_pair[1, 0].boundary_indices.bincount()[y == 1]
    assert uses.sum() == 63 and uses.min() >= 2 and uses.max() <= 3 + (block < 1500)


def test_one_direction_matches_by_pair():
    model, X, y = make_unbalanced_problem((31, 12))
    explainer = ExpectedBoCSoR(model, X, y)
    both = explainer.attribute_global()
    for pair in (0, 1), (1, 0):
        torch.testing.assert_close(
            explainer.attribute_global(*pair).counts, both.by_pair[pair].counts
        )


@pytest.mark.parametrize("sizes", [(20, 20), (40, 14), (12, 50)])
@pytest.mark.parametrize("batch", [None, 1])
def test_statistic_matches_clustered_t_test(sizes, batch, monkeypatch):
    if batch:  # so that a partner's pairs span batches, and the rows span blocks
        monkeypatch.setattr("torch_bocsor._bocsor.counterfactuals._MAX_SCORE_TABLE_SIZE", 300)
        monkeypatch.setattr("torch_bocsor._bocsor.backends.base._CALLS_PER_BATCH", 24)
    model, X, y = make_unbalanced_problem(sizes)
    oracle_result = oracle.compute_matched_statistic(
        oracle.make_logit_function(model), X.numpy(), y.numpy()
    )
    result = ExpectedBoCSoR(model, X, y).attribute_global(perturbations_per_eval=batch)
    np.testing.assert_allclose(result.statistic, oracle_result, rtol=0.02)


def test_binary_statistic_matches_t_test():
    model, X, y = make_unbalanced_problem((30, 30))
    result = BoCSoR(model, X, y, percentile=100).attribute_global(keep_rows=True)
    scores = result.scores[~result.counterfactuals[:, 0].isnan()].numpy()
    varies = scores.std(axis=0) > 0
    t = stats.ttest_1samp(scores[:, varies], 0).statistic
    n_smaller = int(y[result.boundary_indices].bincount().min())
    expected = stats.norm.isf(stats.t.sf(t, n_smaller - 1))
    np.testing.assert_allclose(result.statistic[varies], expected, rtol=0.02)
    assert result.statistic.isfinite().all()


@pytest.mark.filterwarnings("ignore:The map relies on only")
def test_statistic_bounded_for_two_sample_class():
    X = torch.randn(200, 300, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    weight = X[:2].sum(dim=0)
    result = ExpectedBoCSoR(lambda x: x @ weight - 150, X).attribute_global()
    assert len(result.by_pair[1, 0].boundary_indices.unique()) == 2
    assert result.statistic.abs().max() < 3.5


@pytest.mark.parametrize("degrees_of_freedom", [5, 20, 300])
def test_convert_t_to_z_tails(degrees_of_freedom):
    t = np.array([-9, -2, 0, 0.3, 1, 4, 12])
    expected = np.sign(t) * stats.norm.isf(stats.t.sf(abs(t), degrees_of_freedom))
    np.testing.assert_allclose(
        convert_t_to_z(torch.from_numpy(t), degrees_of_freedom), expected, rtol=0.02
    )


@pytest.mark.parametrize("n_predictors", [2, 7])
def test_convert_correlation_to_z_tails(n_predictors):
    r, degrees_of_freedom = np.array([0.35, 0.45, 0.55]), 99 - n_predictors
    p = stats.f.sf(
        r**2 / n_predictors / ((1 - r**2) / degrees_of_freedom), n_predictors, degrees_of_freedom
    )
    z = convert_correlation_to_z(torch.from_numpy(r), 100, n_predictors)
    np.testing.assert_allclose(z, stats.norm.isf(p), rtol=0.06)


@pytest.mark.parametrize("column_count", [260, 259, 240, 170, 130, 37, 2, 1])
@pytest.mark.parametrize("kind", ["hubs", "ties", "outlier", "constant"])
def test_balanced_assignment_is_optimal(kind, column_count):
    rng = np.random.default_rng(column_count)
    costs = rng.normal(size=(260, column_count)) + 5 * rng.normal(size=column_count)
    if kind == "ties":
        costs = costs.round()
    elif kind == "outlier":
        costs[0] *= 1e6
    elif kind == "constant":
        costs[:] = 3
    columns = solve_balanced_assignment(costs)
    use_count = 260 // column_count
    assert set(np.bincount(columns, minlength=column_count)) <= {use_count, use_count + 1}

    # The oracle has no warm start. A penalty makes it fill the required slots first.
    slots = np.hstack([costs] * use_count + [costs + 2 * np.ptp(costs) + 1])
    expected = optimize.linear_sum_assignment(slots)[1] % column_count
    total, expected_total = (costs[np.arange(260), index].sum() for index in (columns, expected))
    assert total == pytest.approx(expected_total, abs=1e-6)
