"""The audit estimates the error of the map, and not that of single swaps."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.torch_bocsor.common import train_model
from torch_bocsor import ExpectedBoCSoR
from torch_bocsor._bocsor.backends.sampling import (
    estimate_squared_mean,
    sample_proportional_to_size,
    sample_stratified_indices,
)

pytestmark = pytest.mark.filterwarnings("ignore:The gradient predicts")


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    y = torch.arange(300) % 2
    X = torch.randn(300, 150) + (y[:, None] - 0.5) * torch.randn(150) / 2
    layers = nn.Linear(150, 40), nn.ReLU(), nn.Linear(40, 20), nn.ReLU(), nn.Linear(20, 2)
    return train_model(nn.Sequential(*layers), X, y, epochs=15), X, y


FAULTS = {
    "the model's own kinks": lambda x: x,
    "noise": lambda x: x + x.mul(9).sin() / 10,
    "a slight bias": lambda x: 0.96 * x + 0.04 * x.detach(),
    "a gross bias": lambda x: 0.4 * x + 0.6 * x.detach(),
    "jumps": lambda x: 0.8 * x + 0.2 * x.round(),
}


@pytest.mark.parametrize("net", [True, False])
@pytest.mark.parametrize("fault", FAULTS)
def test_audit_error_within_factor_of_two(trained, fault, net):
    model, X, y = trained

    def forward(x):
        return model(FAULTS[fault](x.clamp(min=-1e9)))

    exact, approximate = (
        ExpectedBoCSoR(forward, X, y, method=method, net=net).attribute_global()
        for method in ("exact", "gradient")
    )
    error = (approximate.counts - exact.counts).norm() / exact.counts.norm()
    assert 0.5 < approximate.audit_error / error < 2


def test_audit_error_independent_of_batch_size(trained):
    explain = ExpectedBoCSoR(*trained, method="gradient").attribute_global
    errors = [explain(perturbations_per_eval=size).audit_error for size in (7, None)]
    assert errors[0] == pytest.approx(errors[1], rel=0.01)


@pytest.mark.parametrize("n_rows", [1, 23, 24, 25, 26, 47, 1001])
def test_stratified_indices_are_distinct_pairs(n_rows):
    rows = sample_stratified_indices(n_rows, 24)
    assert len(set(rows)) == len(rows) == min(n_rows, 24)
    assert rows.max() < n_rows
    assert not (rows[::2] % 2).any()


@pytest.mark.parametrize("seed", range(20))
def test_inverse_probability_weights_recover_total(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.lognormal(0, rng.uniform(0, 3), rng.integers(5, 3000))
    drawn, probabilities = sample_proportional_to_size(sizes, 30, certain=np.array([3]))
    assert 3 in drawn
    assert len(set(drawn)) == len(drawn) == min(31, len(sizes))
    assert (sizes[drawn] / probabilities).sum() == pytest.approx(sizes.sum(), rel=0.05)


def test_squared_mean_keeps_bias_and_averages_noise():
    def estimate(sample, population_size):
        return estimate_squared_mean(
            sample.mean(0), sample.var(0), len(sample), population_size
        ).total

    noise = np.random.default_rng(0).normal(size=(24, 2000))
    assert estimate(noise + 2, 400).mean() == pytest.approx(4, rel=0.05)
    assert estimate(noise, 400).mean() < 0.02
    assert estimate(noise, 1).mean() == pytest.approx(1, rel=0.05)
    np.testing.assert_allclose(estimate(noise, 24), noise.mean(axis=0) ** 2)
