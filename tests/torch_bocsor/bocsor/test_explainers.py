"""BoCSoR and ExpectedBoCSoR match their definitions."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_digits

from tests.torch_bocsor import oracle
from tests.torch_bocsor.common import (
    NEAREST_OPTIONS,
    assert_matches_oracle,
    make_mlp,
    make_problem,
    train_model,
)
from torch_bocsor import BoCSoR, ExpectedBoCSoR

PATHS = pytest.mark.parametrize(("method", "path"), [("exact", "fast"), ("dense", "dense")])
BOTH_CLASSES = pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
CORNERS = torch.tensor([[0.0, 0.0, 0.0], [1.0, 1.0, 1.0]], dtype=torch.float64)


def compute_example_logit(x):
    return x @ x.new_tensor([4.0, 1.0, 0.0]) - 2.2


@PATHS
@pytest.mark.parametrize(("cls", "scores"), [(BoCSoR, [1, 1, 0]), (ExpectedBoCSoR, [1, 0.4, 0])])
def test_documented_example(cls, scores, method, path):
    weight = CORNERS.new_tensor([4.0, 1.0, 0.0])
    explainer = cls(lambda x: x @ weight - 2.2, CORNERS, [0, 1], steps=3, method=method)
    result = explainer.attribute_global(0, 1, keep_rows=True)
    assert result.path == path
    assert result.counterfactuals.tolist() == [[0.5, 0.5, 0.5]]
    assert result.importance.tolist() == pytest.approx(scores)
    assert explainer.attribute(CORNERS[:1])[0].tolist() == pytest.approx(scores)


@PATHS
def test_counts_match_oracle_on_breast_cancer(method, path):
    X, y = map(torch.from_numpy, load_breast_cancer(return_X_y=True))
    X = (X - X.mean(0)) / X.std(0)
    model = train_model(make_mlp(30), X, y)
    result = assert_matches_oracle(model, X, y, method=method, percentile=10, k=10, steps=10)
    assert result.path == path


@PATHS
def test_counts_match_oracle_on_digits(method, path):
    X, y = (torch.from_numpy(a[:300]) for a in load_digits(return_X_y=True))  # distances tie
    result = assert_matches_oracle(
        train_model(make_mlp(64, 10, 24), X, y), X, y, method=method, percentile=5
    )
    assert result.path == path
    assert len(result.by_pair) == 90


@PATHS
@pytest.mark.parametrize("seed", range(4))
def test_feature_mask_swaps_whole_groups(method, path, seed):
    model, X, y = make_problem(n_features=40, n_classes=3, seed=seed)
    mask = torch.randint([2, 5, 25, 400][seed], (1, 40)) * 3 - 7
    assert assert_matches_oracle(model, X, y, mask=mask, method=method).path == path


@pytest.mark.parametrize("seed", range(6))
def test_distance_ties_prefer_lower_index(seed):
    model, X, y = make_problem(n_rows=60, n_features=3, seed=seed)
    X = X.round()  # many duplicates and equal distances
    expected_result = oracle.explain_all_pairs(
        oracle.make_logit_function(model), X, y, percentile=60, k=4, steps=6
    )
    explainer = ExpectedBoCSoR(model, X, y, percentile=60, k=4, steps=6, **NEAREST_OPTIONS)
    result = explainer.attribute_global(keep_rows=True)
    assert result.boundary_indices.tolist() == expected_result.boundary_indices
    points = [[np.nan] * 3 if point is None else point for point in expected_result.counterfactuals]
    np.testing.assert_array_equal(result.counterfactuals, points)


def test_k_larger_than_class():
    model, X, y = make_problem(n_rows=9, n_classes=3)
    assert_matches_oracle(model, X[1:], y[1:], k=10**9, percentile=100)


def test_neighbors_float32_with_large_mean():
    model, X, y = make_problem(n_rows=200, n_features=300)
    raw = (X * 50 + 10_000).float()
    single, double = make_mlp(300).float(), model
    single.load_state_dict(model.state_dict())
    results = [
        ExpectedBoCSoR(lambda x, f=f: f((x - 10_000) / 50), data, y, percentile=30)
        .attribute_global(keep_rows=True)
        for f, data in ((single, raw), (double, raw.double()))
    ]  # fmt: skip
    assert torch.equal(results[0].boundary_indices, results[1].boundary_indices)
    assert (results[0].counterfactuals - results[1].counterfactuals).abs().max() < 0.01


def test_percentile_float32_matches_float64():
    X = torch.randn(800, 2500, generator=torch.Generator().manual_seed(0))
    y = (X[:, 0] > 0).long()
    nearest = torch.cdist(X[y == 0].double(), X[y == 1].double()).amin(dim=1)
    explainer = ExpectedBoCSoR(lambda x: x[:, :1].sum(1), X, y, percentile=30, **NEAREST_OPTIONS)
    result = explainer.attribute_global(0, 1)
    expected = (y == 0).nonzero()[nearest <= nearest.quantile(0.3)]
    assert result.boundary_indices.tolist() == expected.flatten().tolist()


@pytest.mark.filterwarnings("ignore:The map relies on only")
def test_tiled_distances_match_oracle(monkeypatch):
    monkeypatch.setattr("torch_bocsor._bocsor.neighbors.distances._MAX_TILE_SIZE", 1)
    model, X, y = make_problem(n_rows=600, n_features=4)
    assert_matches_oracle(model, X, y, percentile=4)


def test_net_scores_keep_negative_swaps():
    model, X, y = make_problem()
    expected_result = oracle.explain_all_pairs(
        oracle.make_logit_function(model), X, y, percentile=100
    )
    result = ExpectedBoCSoR(model, X, y, partners="nearest").attribute_global(keep_rows=True)
    assert result.scores.min() < 0
    np.testing.assert_allclose(
        result.scores, expected_result.expected_scores.clip(-1, 1), atol=1e-9
    )


def test_binary_score_with_intervening_class():
    def score_three_bands(x):
        return -((x @ x.new_tensor([[1.0], [0.1]]) - x.new_tensor([0.0, 0.5, 1.0])) ** 2)

    X = torch.tensor([[0.0, 0.0], [1.0, 1.0]])
    scores = ExpectedBoCSoR(score_three_bands, X, [0, 2]).attribute_global(0, 2).importance
    assert scores.tolist() == [1, 0]


def test_hard_outputs_give_binary_scores():
    model, X, y = make_problem()

    def predict_labels(x):
        return model(x).argmax(dim=1).to(x.dtype)

    with pytest.warns(UserWarning, match="logits"):
        graded = ExpectedBoCSoR(predict_labels, X, y, **NEAREST_OPTIONS).attribute_global()
    assert torch.equal(graded.counts, BoCSoR(model, X, y, percentile=100).attribute_global().counts)


@BOTH_CLASSES
def test_pooled_result_combines_pairs(cls):
    model, X, y = make_problem(n_rows=60, n_classes=3)
    explainer = cls(model, X, y, percentile=50)
    pooled = explainer.attribute_global()
    assert list(pooled.by_pair) == [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)]
    singles = [explainer.attribute_global(*pair) for pair in pooled.by_pair]
    for single, part in zip(singles, pooled.by_pair.values(), strict=True):
        torch.testing.assert_close(single.importance, part.importance)
        assert (single.n_crossing, single.n_counterfactuals) == (
            part.n_crossing,
            part.n_counterfactuals,
        )
    total = sum(single.n_counterfactuals for single in singles)
    torch.testing.assert_close(pooled.importance, sum(s.counts for s in singles) / total)
    assert list(explainer.attribute_global(counterfactual=1).by_pair) == [(0, 1), (2, 1)]


def test_labels_default_to_predictions():
    model, X, _ = make_problem()
    unlabelled = ExpectedBoCSoR(model, X).attribute_global()
    labelled = ExpectedBoCSoR(model, X, model(X).argmax(1)).attribute_global()
    assert torch.equal(unlabelled.counts, labelled.counts)


@PATHS
def test_attribute_resolves_targets(method, path):
    model, X, y = make_problem(n_rows=60, n_classes=4)
    inputs, target = X[:12] + 0.1, torch.arange(12) // 3
    scores = ExpectedBoCSoR(model, X, y, method=method).attribute(inputs, target)
    for b, other_class, row in zip(inputs, target, scores, strict=True):
        original = model(b).argmax()
        if other_class == original:
            other_class = y[y != original][(X[y != original] - b).norm(dim=1).argmin()]
        pool = X[y == other_class].numpy()
        expected_result = oracle.explain_row(
            oracle.make_logit_function(model), b.numpy(), pool, original, other_class
        )
        np.testing.assert_allclose(row, expected_result[2].clip(-1, 1), atol=1e-9)


def test_attribute_warns_without_counterfactual():
    inputs = torch.tensor([[0.0, 0.0, 0.0], [-90.0, 0.0, 0.0]], dtype=torch.float64)
    with pytest.warns(
        UserWarning, match=r"Rows \[1\] of `inputs` have no counterfactual"
    ) as warnings:
        scores = BoCSoR(compute_example_logit, CORNERS, steps=3).attribute(inputs)
    assert scores.tolist() == [[1, 1, 0], [0, 0, 0]]
    assert warnings[0].filename == __file__


def test_attribute_global_raises_without_counterfactuals():
    with pytest.raises(ValueError, match="None of the 1 boundary rows has a counterfactual"):
        BoCSoR(lambda x: x.sum(1) - 2.99, CORNERS, [0, 1]).attribute_global(0, 1)


def test_attribute_global_warns_without_crossings():
    X = torch.stack([torch.zeros(100), torch.ones(100)])
    with pytest.warns(UserWarning, match="ExpectedBoCSoR"):
        result = BoCSoR(lambda x: x.sum(1) - 50, X).attribute_global()
    assert not result.importance.any()
    assert (result.n_counterfactuals, result.n_crossing) == (2, 0)


def test_result_repr_and_progress_bar(capsys):
    result = BoCSoR(compute_example_logit, CORNERS, steps=3).attribute_global(
        0, 1, show_progress=True
    )
    assert "1 on the boundary; counterfactuals: 1, 1 with a score" in repr(result)
    assert "path: fast (the model starts with an affine map from 3 features to 1; " in repr(result)
    assert "gradients would not speed up 2 swaps)" in repr(result)
    assert "1/1" in capsys.readouterr().err
