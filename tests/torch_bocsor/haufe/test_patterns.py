"""Haufe patterns equal Σ W (Wᵀ Σ W)⁺, at every precision and scale."""

import numpy as np
import pytest
import torch

from tests.torch_bocsor import oracle
from torch_bocsor import Haufe, haufe_importance

EVERY_SOURCE = pytest.mark.parametrize("source", ["X", "Sigma_x", "Haufe"])


def make_linear_problem(seed=0, n_rows=300, n_features=40, n_outputs=3):
    rng = np.random.default_rng(seed)
    W = rng.normal(size=(n_features, n_outputs))
    X = rng.normal(size=(n_rows, n_features)) @ rng.normal(size=(n_features, n_features))
    return W, X / n_features**0.5


def compute_patterns(source, W, X):
    """Return A and its rank, in the dtype of the arguments, through the API that `source` names."""
    if source == "Haufe":
        weight = torch.from_numpy(W)
        result = Haufe(lambda x: x @ weight, X, outputs="independent").attribute_global()
        return result.patterns.T.numpy(), result.rank
    data = X if source == "X" else np.cov(X.T.astype(float)).astype(X.dtype)
    result = haufe_importance(W, **{source: data})
    return result.A.numpy(), result.rank


def assert_close_by_column(actual, expected, tolerance):
    scale = np.abs(expected).max(axis=0)
    np.testing.assert_allclose(actual / scale, expected / scale, atol=tolerance)


@EVERY_SOURCE
@pytest.mark.parametrize("seed", range(4))
def test_patterns_match_closed_form(source, seed):
    W, X = make_linear_problem(seed, n_outputs=1 + 2 * seed)
    A, rank = compute_patterns(source, W, X + 5)
    np.testing.assert_allclose(A, oracle.compute_haufe_patterns(W, X), atol=1e-10)
    assert rank == W.shape[1]


@EVERY_SOURCE
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_patterns_with_rank_deficient_weights(source, dtype):
    W, X = make_linear_problem()
    W = np.column_stack([W, W[:, 0] / 3 - 7 * W[:, 1]])
    A, rank = compute_patterns(source, W.astype(dtype), X.astype(dtype))
    assert rank == 3
    assert_close_by_column(A, oracle.compute_haufe_patterns(W, X), 1e-4)


@EVERY_SOURCE
def test_patterns_keep_tiny_independent_output(source):
    W, X = make_linear_problem()
    W = np.column_stack([W[:, :2], W[:, 0] + W[:, 1], W[:, 2]])
    output_scales = np.array([1, 1, 1, 1e-9])
    A, rank = compute_patterns(source, (W * output_scales).astype(np.float32), X.astype(np.float32))
    assert rank == 3
    assert_close_by_column(A, oracle.compute_haufe_patterns(W, X) / output_scales, 1e-4)


@EVERY_SOURCE
def test_patterns_with_more_outputs_than_rows(source):
    W, X = make_linear_problem(n_rows=4, n_outputs=6)
    A, rank = compute_patterns(source, W.astype(np.float32), X.astype(np.float32))
    assert rank == 3
    assert_close_by_column(A, oracle.compute_haufe_patterns(W, X), 1e-4)


@EVERY_SOURCE
def test_patterns_in_float32_at_bold_scale(source):
    W, X = make_linear_problem(n_rows=500, n_features=2000)
    W, X = W.astype(np.float32), (10_000 + 50 * X).astype(np.float32)
    assert_close_by_column(
        compute_patterns(source, W, X)[0],
        oracle.compute_haufe_patterns(W, X),
        1e-3 if source == "Haufe" else 1e-5,
    )


def test_suppressor_feature_has_zero_pattern():
    signal, noise = np.array([[1.0, 1, -1, -1], [1, -1, 1, -1]])
    result = haufe_importance([1.0, -1.0], X=np.column_stack([signal + noise, noise]))
    np.testing.assert_allclose(result.A, [[1], [0]], atol=1e-12)


def test_haufe_importance_supports_rmvpa_options():
    W, X = make_linear_problem(n_rows=20_000)
    X += 2
    A = oracle.compute_haufe_patterns(W, X)
    np.testing.assert_allclose(haufe_importance(W, X=X).importance, np.linalg.norm(A, axis=1))
    np.testing.assert_allclose(haufe_importance(W, np.eye(40), X=X, block_size=7).A, A)
    np.testing.assert_allclose(
        haufe_importance(W, X=X, center=False).A, oracle.compute_haufe_patterns(W, X, False)
    )
    max_abs = haufe_importance(W, np.cov(X.T), lambda A: A.abs().amax(1)).importance
    np.testing.assert_allclose(max_abs, np.abs(A).max(axis=1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Pass the data as `X`"),
        ({"X": np.ones((5, 3))}, "transpose `coef_`"),
        ({"X": np.ones((1, 2))}, "at least two rows"),
        ({"X": [[1, 2], [np.nan, 1], [3, 0]]}, r"rows \[1\], at features \[0\]"),
        ({"Sigma_x": np.ones((5, 2))}, "must be square"),
        ({"Sigma_x": -np.eye(2)}, "not a covariance matrix"),
        ({"Sigma_x": np.eye(2), "summary_fun": lambda A: A.sum(0)}, "one value per row"),
        ({"X": np.eye(2), "block_size": 0}, "`block_size` must be"),
    ],
)
def test_haufe_importance_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        haufe_importance(np.ones(2), **arguments)
