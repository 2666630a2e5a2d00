"""`method="gradient"` is close to the exact answer, and says when it is not."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.torch_bocsor.common import make_problem, train_model
from tests.torch_bocsor.zoo import BrainNetCNN, symmetrize
from torch_bocsor import BoCSoR, ExpectedBoCSoR
from torch_bocsor._bocsor.backends.audit import get_initial_size


def explain_with_both_methods(cls, model, X, y, settings=(), **options):
    explainers = (
        cls(model, X, y, percentile=100, method=method, **dict(settings))
        for method in ("exact", "gradient")
    )
    return (explainer.attribute_global(keep_rows=True, **options) for explainer in explainers)


@pytest.fixture(scope="module")
def connectomes():
    torch.manual_seed(0)
    y = torch.arange(80) % 2
    X = symmetrize(torch.randn(80, 20, 20) + y[:, None, None] * torch.randn(20, 20) / 3).double()
    edges = torch.arange(400).view(20, 20)
    return train_model(BrainNetCNN(20).double(), X, y, epochs=20), X, y, edges.minimum(edges.T)


def test_expected_scores_correlate_with_exact(connectomes):
    *job, mask = connectomes
    exact, approximate = explain_with_both_methods(ExpectedBoCSoR, *job, feature_mask=mask)
    assert np.corrcoef(exact.importance.flatten(), approximate.importance.flatten())[0, 1] > 0.99
    assert (approximate.path, exact.audit_error) == ("gradient", None)
    assert 0 < approximate.audit_error < 0.25
    assert "audit" in repr(approximate)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(20, 2, 16, 0.0, batch_first=True)
        self.head = nn.Linear(400, 2)

    def forward(self, matrices):
        return self.head(self.encoder(matrices).flatten(1))


@pytest.mark.parametrize("transformer", [False, True])
def test_binary_scores_find_exact_crossings(connectomes, transformer):
    model, X, y, mask = connectomes
    torch.manual_seed(0)
    model = train_model(Attention().double(), X, y, epochs=10) if transformer else model
    exact, approximate = explain_with_both_methods(BoCSoR, model, X, y, feature_mask=mask)
    assert exact.scores.sum() > 300
    assert (exact.scores * approximate.scores).sum() >= 0.99 * exact.scores.sum()
    assert approximate.scores.sum() <= 1.01 * exact.scores.sum()


@pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_gradient_exact_for_linear_model(cls, n_classes):
    _, X, y = make_problem(60, 30, n_classes)
    exact, approximate = explain_with_both_methods(
        cls, train_model(nn.Linear(30, n_classes).double(), X, y), X, y
    )
    torch.testing.assert_close(approximate.scores, exact.scores)
    assert approximate.audit_error < 1e-9


def test_gradient_warns_on_large_error():
    model, X, y = make_problem(n_features=12)
    with pytest.warns(UserWarning, match="audit puts the map's relative error at"):
        ExpectedBoCSoR(
            lambda x: model(x + x.mul(40).sin() / 10), X, y, method="gradient"
        ).attribute(X)


@pytest.mark.parametrize(
    "transform", [torch.sign, lambda x: x.sinh().detach(), lambda x: torch.tensor(x.numpy())]
)
def test_gradient_rejects_non_differentiable_model(transform):
    model, X, y = make_problem()
    with pytest.raises(ValueError, match='method="exact"'):
        ExpectedBoCSoR(lambda x: model(transform(x)), X, y, method="gradient").attribute_global()


def record_batch_sizes(model, batch_sizes):
    def forward(x):
        batch_sizes.append(len(x))
        return model(x)

    return forward


def test_gradient_forward_passes_per_sample():
    def count_passes(n_rows):
        model, X, y = make_problem(n_rows, 100)
        batch_sizes = []
        forward = record_batch_sizes(lambda x: model(x + x.tanh() / 10), batch_sizes)
        ExpectedBoCSoR(forward, X, y, method="gradient").attribute_global()
        return sum(batch_sizes) - get_initial_size(n_rows).evaluation_count

    few, many = count_passes(100), count_passes(500)
    assert (many - few) / 400 < 2.5  # the row itself, and half of its segment's probes
    assert few - 250 + get_initial_size(100).evaluation_count < 700


PREFIX_VARIANTS = {
    "in place": lambda first, last: nn.Sequential(first, nn.ReLU(inplace=True), last),
    "batch norm": lambda first, last: nn.Sequential(
        nn.BatchNorm1d(100).double(), first, nn.ReLU(), last
    ),
    "two branches": lambda first, last: lambda x: last(
        (F.linear(x[:, :30], first.weight[:, :30]) + x[:, 30:] @ first.weight[:, 30:].T).relu()
    ),
    "einsum": lambda first, last: lambda x: last(torch.einsum("bf,hf->bh", x, first.weight).relu()),
    "transposed": lambda first, last: lambda x: last((first.weight @ x.T).T.relu()),
    "scripted": lambda first, last: torch.jit.script(nn.Sequential(first, nn.ReLU(), last)),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
@pytest.mark.parametrize("name", PREFIX_VARIANTS)
def test_prefix_gradient_matches_full_model(name, cls):
    (first, _, last), X, y = make_problem(60, 100)
    model = PREFIX_VARIANTS[name](first, last).__call__
    mask = torch.arange(100) // 2

    def explain(forward):
        method = cls(forward, X, y, percentile=100, method="gradient")
        return method.attribute_global(feature_mask=mask)

    assert cls(model, X, y, percentile=100).attribute_global().path == "fast"
    on_activations, on_rows = explain(model), explain(lambda x: model(x.clamp(min=-1e9)))
    torch.testing.assert_close(on_activations.counts, on_rows.counts)


def test_prefix_layers_not_differentiated():
    model, X, y = make_problem(60, 100)
    real_inputs = []
    model[0].register_forward_pre_hook(lambda _, args: real_inputs.append(args[0].requires_grad))
    ExpectedBoCSoR(model, X, y, method="gradient").attribute_global()
    assert not any(real_inputs)


@pytest.mark.parametrize("steps", [1, 2, 10, 200])
@pytest.mark.parametrize("partners", ["matched", "nearest"])
@pytest.mark.filterwarnings("ignore:The gradient predicts")
def test_secant_search_on_curved_margin(partners, steps):
    _, X, y = make_problem(90, 40)
    linear = train_model(nn.Linear(40, 2).double(), X, y)

    def compute_curved_margin(x):
        return linear(x).diff(dim=1).div(3).expm1()

    exact, approximate = explain_with_both_methods(
        ExpectedBoCSoR, compute_curved_margin, X, y, {"partners": partners, "steps": steps}
    )
    torch.testing.assert_close(approximate.counterfactuals, exact.counterfactuals, equal_nan=True)


@pytest.mark.filterwarnings("ignore:The gradient predicts")
def test_grid_search_on_multiple_crossings():
    torch.manual_seed(0)
    y = torch.arange(60) % 2
    X = torch.randn(60, 50).double() / 10 + (2.0 * y[:, None] - 1)

    def compute_cubic_margin(x):
        return x.mean(dim=1) * (x.mean(dim=1) ** 2 - 0.3)

    exact, approximate = explain_with_both_methods(ExpectedBoCSoR, compute_cubic_margin, X, y)
    assert exact.counterfactuals.mean(dim=1).abs().min() > 0.2  # never the crossing in the middle
    torch.testing.assert_close(approximate.counterfactuals, exact.counterfactuals)


def test_exact_swaps_for_samples_without_gradient():
    _, X, y = make_problem(60, 40)
    linear = train_model(nn.Linear(40, 2).double(), X, y)
    is_detached = (torch.arange(60) % 7 == 0)[:, None]

    def model(x, is_detached):
        return torch.where(is_detached, linear(x).detach(), linear(x))

    settings = {"partners": "nearest"}
    exact, approximate = explain_with_both_methods(
        ExpectedBoCSoR, model, X, y, settings, additional_forward_args=is_detached
    )
    torch.testing.assert_close(approximate.scores, exact.scores)


@pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
def test_per_sample_masks_with_unused_features(cls):
    _, X, y = make_problem(40, 60)
    linear = train_model(nn.Linear(60, 2).double(), X, y)
    linear.weight.data[:, :20] = 0
    masks = torch.randint(40, (40, 60), generator=torch.manual_seed(0))
    exact, approximate = (
        cls(linear, X, method=method).attribute(X, feature_mask=masks)
        for method in ("exact", "gradient")
    )
    torch.testing.assert_close(approximate, exact)
