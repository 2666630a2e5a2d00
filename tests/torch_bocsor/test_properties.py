"""Seeded properties that hold for any model and data."""

import pytest
import torch

from tests.torch_bocsor.common import EXPLAINER_CLASSES, make_explainer, make_problem
from torch_bocsor import BoCSoR, ExpectedBoCSoR, Haufe

pytestmark = pytest.mark.parametrize("seed", range(5))


def make_random_problem(seed):
    return make_problem(30 + 7 * seed, 5 + 9 * seed, 2 + seed % 3, seed)


@pytest.mark.parametrize("cls", EXPLAINER_CLASSES)
def test_feature_permutation_permutes_map(cls, seed):
    model, X, y = make_random_problem(seed)
    order = torch.randperm(X.shape[1])
    original = make_explainer(cls, model, X, y, percentile=70)
    permuted = make_explainer(
        cls, lambda x: model(x[:, order.argsort()]), X[:, order], y, percentile=70
    )
    torch.testing.assert_close(
        permuted.attribute_global().importance, original.attribute_global().importance[order]
    )


@pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
@pytest.mark.parametrize("method", ["exact", "dense"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("batch_size", [None, 7])
def test_unused_feature_scores_zero(cls, method, dtype, batch_size, seed):
    model, X, y = make_random_problem(seed)
    model[0].weight.data[:, 2] = 0
    explainer = cls(model.to(dtype), X.to(dtype), y, percentile=100, method=method)
    importance = explainer.attribute_global(perturbations_per_eval=batch_size).importance
    assert importance[2] == 0
    assert importance.any()


@pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
@pytest.mark.filterwarnings("ignore:The map relies on only")
def test_counts_independent_of_execution_settings(cls, seed):
    model, X, y = make_random_problem(seed)
    mask = torch.randint(X.shape[1], X.shape[1:]) if seed % 2 else None
    first, *others = (
        cls(forward, X, y, percentile=20, method=method)
        .attribute_global(perturbations_per_eval=batch_size, feature_mask=mask)
        .counts
        for forward in (model, lambda x: model(x).softmax(1))
        for method in ("exact", "dense")
        for batch_size in (None, 1 + 5 * seed)
    )
    torch.testing.assert_close(others, [first] * len(others))


def test_haufe_patterns_are_shift_invariant(seed):
    model, X, _ = make_random_problem(seed)
    model, X = model.float(), (64 * X).round().float()
    original = Haufe(lambda x: model(x / 64), X).attribute_global()
    shifted = Haufe(lambda x: model((x - 10_000) / 64), X + 10_000).attribute_global()
    torch.testing.assert_close(shifted.patterns, original.patterns, rtol=1e-4, atol=1e-4)
