"""Simulated data to time, as tensors on a device."""

from functools import cache

import torch
from sklearn.datasets import make_classification
from torch import Tensor

import neuro


@cache
def simulate_connectomes(
    device: str, n_scans: int = 1200, order: str = "tril"
) -> tuple[Tensor, Tensor]:
    scans = neuro.simulate_connectomes(neuro.brainnetome(), n_scans, order=order)
    return torch.as_tensor(scans.X, device=device), torch.as_tensor(scans.y, device=device)


def simulate_table(device: str) -> tuple[Tensor, Tensor]:
    X, y = make_classification(2000, 15, n_informative=5, random_state=0)
    return torch.as_tensor(X, device=device).float(), torch.as_tensor(y, device=device)


def simulate_blobs(
    device: str, n_rows: int, n_features: int, n_classes: int = 2
) -> tuple[Tensor, Tensor]:
    """Simulate noise around class means that differ in the first ten features."""
    torch.manual_seed(0)
    X, y = torch.randn(n_rows, n_features), torch.arange(n_rows) % n_classes
    X[:, :10] += 2 * torch.randn(n_classes, 10)[y]
    return X.to(device), y.to(device)
