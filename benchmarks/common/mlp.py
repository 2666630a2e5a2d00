"""Trained multilayer perceptrons."""

from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.common.simulated import simulate_connectomes
from benchmarks.common.training import train_model


class Standardize(nn.Module):
    def __init__(self, data: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", data.mean(dim=0))
        self.register_buffer("spread", data.std(dim=0))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.spread


def create_relu_network(*widths: int) -> nn.Sequential:
    layers = []
    for n_inputs, n_outputs in pairwise(widths):
        layers += [nn.Linear(n_inputs, n_outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def train_mlp(
    X: np.ndarray,
    y: np.ndarray,
    hidden: tuple[int, ...] = (100,),
    epochs: int = 100,
    decay: float = 1e-2,
) -> nn.Sequential:
    """Train a ReLU classifier behind a scaler. With no hidden layer it is linear."""
    inputs, labels = torch.as_tensor(X), torch.as_tensor(y)
    scaler = Standardize(inputs)
    network = create_relu_network(inputs.shape[1], *hidden, max(2, int(labels.max()) + 1))
    train_model(network, scaler(inputs), labels, steps=epochs, rate=3e-3, decay=decay)
    return nn.Sequential(scaler, *network).eval()


def train_unscaled_mlp(
    X: Tensor, y: Tensor, hidden: tuple[int, ...] = (100,), steps: int = 60
) -> nn.Sequential:
    """Train an MLP on centred rows, and fold the mean into its first bias."""
    torch.manual_seed(0)
    rows = X.flatten(1)
    n_features = rows.shape[1]
    mean = rows.mean(dim=0)
    model = create_relu_network(n_features, *hidden, int(y.max()) + 1)
    train_model(
        model, rows - mean, y, steps=steps, rate=min(1e-2, 0.05 / n_features**0.5), batch=200
    )
    model[0].bias.data -= model[0].weight.data @ mean
    return model


@cache
def train_paper_mlp(device: str) -> nn.Sequential:
    """Train the model of the paper-size job: 30,135 edges, and 100 hidden units."""
    return train_unscaled_mlp(*simulate_connectomes(device))
