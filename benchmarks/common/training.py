"""The training loop."""

import torch
from torch import Tensor, nn


def train_model(
    model: nn.Module,
    X: Tensor,
    y: Tensor,
    *,
    steps: int,
    rate: float,
    batch: int | None = None,
    decay: float = 0.0,
) -> nn.Module:
    """Fit with Adam, on random batches or on all rows, and return the model in eval mode."""
    model.to(X.device).train()
    optimizer = torch.optim.Adam(model.parameters(), rate, weight_decay=decay, fused=True)
    for _ in range(steps):
        rows = slice(None) if batch is None else torch.randperm(len(X), device=X.device)[:batch]
        nn.functional.cross_entropy(model(X[rows]), y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()
