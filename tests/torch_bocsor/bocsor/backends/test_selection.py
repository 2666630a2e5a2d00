"""`method="auto"` selects the cheapest backend that is accurate."""

import re
from itertools import count

import pytest
import torch
from torch import nn

from tests.torch_bocsor.common import make_mlp, make_problem, train_model
from tests.torch_bocsor.zoo import BrainNetCNN, symmetrize
from torch_bocsor import BoCSoR, ExpectedBoCSoR, compare
from torch_bocsor._bocsor.backends import selection

MODEL, X, Y = make_problem(80, 200)


@pytest.fixture
def all_jobs_are_large(monkeypatch):
    monkeypatch.setattr(selection, "GRADIENT_SETUP_SECONDS", 0)
    monkeypatch.setattr(selection, "_SCORING_SECONDS", 0)
    monkeypatch.setattr(selection, "MAX_ERROR_PER_SECOND", 1e9)


def compute_relative_error(result, exact):
    return (result.counts - exact.counts).norm() / exact.counts.norm()


def explain_with_auto_and_exact(model, data, labels):
    explainers = (ExpectedBoCSoR(model, data, labels, method=name) for name in ("auto", "exact"))
    return (explainer.attribute_global() for explainer in explainers)


@pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
@pytest.mark.parametrize(
    ("model", "path"), [(MODEL, "fast"), (lambda x: MODEL(x.asinh()), "dense")]
)
def test_auto_exact_for_small_job(cls, model, path):
    result, exact = (
        cls(model, X, percentile=100, **options).attribute_global()
        for options in ({}, {"method": "exact"})
    )
    assert (result.path, result.audit_error) == (path, None)
    assert "gradients would not speed up 16,000 swaps" in result.reason
    assert torch.equal(result.counts, exact.counts)


@pytest.fixture(scope="module")
def large_job():
    torch.manual_seed(0)
    y = torch.arange(100) % 2
    X = symmetrize(torch.randn(100, 100, 100) / 4 + y[:, None, None] * torch.randn(100, 100))
    model = BrainNetCNN(100, (16, 32, 16)).eval()
    model.head[-1].bias.data[0] += model(X).diff(dim=1).median().detach()  # half in each class
    return model, X


def test_selection_independent_of_clock(large_job, monkeypatch):
    result = ExpectedBoCSoR(*large_job).attribute_global()
    assert result.path == "gradient"
    assert "exact swaps, and passed the audit" in result.reason
    clock = "torch_bocsor._bocsor.backends.differentiable.perf_counter"
    monkeypatch.setattr(clock, lambda: 0.0)
    assert torch.equal(ExpectedBoCSoR(*large_job).attribute_global().counts, result.counts)

    monkeypatch.setattr(clock, count().__next__)  # now every call takes a second
    with pytest.warns(UserWarning, match="will take about"):
        result = ExpectedBoCSoR(MODEL, X, Y).attribute_global(perturbations_per_eval=50)
    assert result.path == "fast"


def test_compare_selects_gradient_backend(large_job):
    model, data = large_job
    result = compare(model, data, None, ["expected_bocsor"])
    alone = ExpectedBoCSoR(model, data, method="gradient").attribute_global()
    torch.testing.assert_close(result.importance["expected_bocsor"], alone.importance)


def test_auto_exact_for_few_groups(all_jobs_are_large):
    result = ExpectedBoCSoR(MODEL, X, Y).attribute_global(feature_mask=torch.arange(200) // 10)
    assert result.path == "fast"


@pytest.mark.parametrize("transform", [torch.round, lambda x: torch.from_numpy(x.numpy()).asinh()])
def test_auto_exact_without_gradient(all_jobs_are_large, transform):
    def model(x):
        return MODEL(transform(x))

    result = ExpectedBoCSoR(model, X).attribute_global()
    assert result.path == "dense"
    assert "gradients are unavailable" in result.reason
    exact = ExpectedBoCSoR(model, X, method="exact").attribute_global()
    assert torch.equal(result.counts, exact.counts)


@pytest.mark.parametrize(
    ("hidden_count", "fraction"), [(1, 0.03), (1, 0.3), (20, 0.15), (20, 0.6), (750, 0.5)]
)
@pytest.mark.parametrize("hide", [torch.detach, torch.sign])
def test_auto_swaps_partly_hidden_features_exactly(
    all_jobs_are_large, hidden_count, fraction, hide
):
    torch.manual_seed(hidden_count)
    y = torch.arange(64) % 2
    data = torch.randn(64, 1500) + y[:, None] - 0.5
    hidden = torch.randperm(1500)[:hidden_count]

    def model(x):
        return (1 - fraction) * x.asinh().mean(dim=1) + fraction * hide(x[:, hidden]).mean(dim=1)

    result, exact = explain_with_auto_and_exact(model, data, y)
    assert result.path == ("dense" if hidden_count == 750 else "gradient"), result.reason
    assert ("failed the audit" in result.reason) == (hidden_count == 750)
    assert (result.counts - exact.counts)[hidden].norm() < 0.05 * exact.counts[hidden].norm()
    assert result.importance[hidden].mean() > 1.5 * result.importance.quantile(0.25)
    assert compute_relative_error(result, exact) < 0.1


class Thresholded(nn.Module):
    """Its output jumps when a feature passes a threshold, as a graph network's does."""

    def __init__(self):
        super().__init__()
        self.smooth, self.jumps = nn.Linear(200, 2), nn.Linear(200, 2)

    def forward(self, x):
        return self.smooth(x) + self.jumps(x * (x > 1.5)) / 3


@pytest.mark.filterwarnings("ignore:.*will take about")
def test_binary_scores_find_crossings_from_jumps(all_jobs_are_large):
    torch.manual_seed(0)
    model = train_model(Thresholded().double(), X, Y)
    result, exact = (
        BoCSoR(model, X, Y, percentile=100, method=method).attribute_global(keep_rows=True)
        for method in ("auto", "exact")
    )
    assert exact.scores.sum() > 200
    assert (result.scores != exact.scores).sum() <= 0.01 * exact.scores.sum()


def test_attribute_audits_each_sample(all_jobs_are_large, monkeypatch):
    def add_ripple(x):  # its errors average out over the rows, but not within one
        return MODEL(x + x.mul(9).sin() / 20)

    explainer = ExpectedBoCSoR(add_ripple, X, Y)
    assert explainer.attribute_global().path == "gradient"
    expected = ExpectedBoCSoR(add_ripple, X, Y, method="exact").attribute(X[:10])
    monkeypatch.setattr(selection, "MIN_WARNING_SECONDS", 0)
    with pytest.warns(UserWarning, match="will take about .*failed the audit"):
        rows = explainer.attribute(X[:10])
    assert torch.equal(rows, expected)


@pytest.mark.parametrize("threshold", [0.0, 2.5])
@pytest.mark.parametrize("unused_count", [0, 300])
def test_auto_swaps_binarized_features_exactly(all_jobs_are_large, threshold, unused_count):
    """At 2.5, a feature passes its threshold in too few samples for the audit to meet them."""
    torch.manual_seed(0)
    y = torch.arange(200) % 2
    data = torch.randn(200, 700) + (y[:, None] - 0.5) / 4
    used_count = 700 - unused_count

    def encode(x):
        return torch.cat([(x[:, :20] > threshold).float(), x[:, 20:used_count]], dim=1)

    head = train_model(make_mlp(used_count).float(), encode(data), y, epochs=10)
    result, exact = explain_with_auto_and_exact(lambda x: head(encode(x)), data, y)
    assert result.path == "gradient"
    assert exact.counts[:20].count_nonzero() >= 15
    torch.testing.assert_close(result.counts[:20], exact.counts[:20], atol=1e-4, rtol=1e-3)
    assert not result.counts[used_count:].any()
    assert not result.statistic[used_count:].any()
    assert int(re.search(r"(\d+) features that the gradient may miss", result.reason)[1]) <= 28


def test_auto_integrates_gradients_for_max_pooling(all_jobs_are_large, monkeypatch):
    torch.manual_seed(0)
    y = torch.arange(40) % 2
    data = torch.randn(40, 1, 48, 48) + (y.view(-1, 1, 1, 1) - 0.5) * torch.randn(48, 48) / 8
    layers = nn.Conv2d(1, 2, 3, padding=1), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(288, 2)
    model = train_model(nn.Sequential(*layers), data, y, epochs=20)
    result, exact = explain_with_auto_and_exact(model, data, y)
    with pytest.warns(UserWarning, match="The gradient predicts"):
        plain = ExpectedBoCSoR(model, data, y, method="gradient").attribute_global()
    assert compute_relative_error(plain, exact) > 0.3
    assert "integrated in" in result.reason
    assert compute_relative_error(result, exact) < 0.22
    assert 0.5 < result.audit_error / compute_relative_error(result, exact) < 2

    monkeypatch.setattr(selection, "MIN_WARNING_SECONDS", 0)
    with pytest.warns(UserWarning, match="will take about") as records:
        ExpectedBoCSoR(model, data, y).attribute_global()
    assert "model passes" in str(records[-1].message)


@pytest.mark.parametrize("sample_count", [6, 20, 200])
def test_auto_selects_gradients_at_any_sample_count(sample_count):
    torch.manual_seed(0)
    data = torch.randn(sample_count, 4950)
    model = nn.Sequential(nn.LayerNorm(4950), *make_mlp(4950, hidden=64).float())
    model[-1].bias.data[0] += model(data).diff(dim=1).quantile(0.5).detach()
    assert ExpectedBoCSoR(model, data).attribute_global().path == "gradient"


def test_short_job_requires_small_error(monkeypatch):
    def add_ripple(x):
        return MODEL(x + x.mul(9).sin() / 20)

    monkeypatch.setattr(selection, "GRADIENT_SETUP_SECONDS", 0)
    assert ExpectedBoCSoR(add_ripple, X, Y, method="gradient").attribute_global().audit_error > 0.02
    assert "failed the audit" in ExpectedBoCSoR(add_ripple, X, Y).attribute_global().reason


def test_keep_rows_refused_before_distances(monkeypatch):
    monkeypatch.setattr("torch_bocsor._utils.memory.get_free_bytes", lambda device: 5 * 10**7)
    monkeypatch.delattr("torch_bocsor._bocsor.neighbors.distances.PairwiseDistances._compute_tile")
    data = torch.randn(400, 50_000, generator=torch.Generator().manual_seed(0))
    with pytest.raises(MemoryError, match=r"would need 0\.2 GB"):
        ExpectedBoCSoR(lambda x: x.sum(1), data).attribute_global(keep_rows=True)
