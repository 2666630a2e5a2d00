import numpy as np
import pytest


@pytest.fixture
def mean_difference():
    """Return the simplest ``explain``, for tensors and arrays."""
    return lambda X, y: X[y == 1].mean(0) - X[y == 0].mean(0)


@pytest.fixture
def spy():
    """Return an ``explain`` that records its arguments and returns noise."""

    def explain(inputs, labels):
        explain.calls.append((inputs, labels))
        return np.random.default_rng(len(explain.calls)).normal(size=3)

    explain.calls = []
    return explain
