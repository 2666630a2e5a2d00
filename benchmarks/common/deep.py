"""Deep models, trained on simulated scans. Their weights are kept in ``output/models``."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor, nn

import neuro
from benchmarks.common.architectures import (
    BrainNetCNN,
    BrainNetworkTransformer,
    ThresholdedGraphNetwork,
    create_volume_cnn,
)
from benchmarks.common.mlp import Standardize, create_relu_network
from benchmarks.common.records import load_or_compute
from benchmarks.common.training import train_model

MODEL_DIRECTORY = Path("output/models")
N_HELD_OUT = 200


@dataclass(frozen=True)
class TrainedModel:
    """A model, the scans that it was trained on, and the features that are swapped together."""

    name: str
    model: nn.Module
    X: Tensor
    y: Tensor
    mask: Tensor | None
    accuracy: float
    """On held-out scans."""


def train_brainnetcnn(
    device: str, regions: int = 48, n_scans: int = 400, steps: int = 300
) -> TrainedModel:
    X, y, mask = _simulate_connectomes(regions, n_scans, "matrix")
    make = partial(BrainNetCNN, regions)
    return _load_or_train(
        f"BrainNetCNN, {regions} regions",
        make,
        X,
        y,
        mask,
        device,
        steps,
        1e-3 if regions < 200 else 2e-4,
    )


def train_transformer(
    device: str, regions: int = 64, n_scans: int = 400, steps: int = 400
) -> TrainedModel:
    X, y, mask = _simulate_connectomes(regions, n_scans, "matrix", is_dense=regions > 200)
    make = partial(BrainNetworkTransformer, regions)
    return _load_or_train(
        f"Transformer, {regions} regions",
        make,
        X,
        y,
        mask,
        device,
        steps,
        1e-3 if regions < 200 else 2e-4,
    )


def train_graph_network(device: str, regions: int = 100, n_scans: int = 400) -> TrainedModel:
    X, y, mask = _simulate_connectomes(regions, n_scans, "matrix", is_dense=regions > 200)
    make = partial(ThresholdedGraphNetwork, regions)
    return _load_or_train(f"Graph network, {regions} regions", make, X, y, mask, device, 400, 3e-3)


def train_volume_cnn(
    device: str, side: int = 16, n_scans: int = 400, steps: int = 200
) -> TrainedModel:
    X, y = _simulate_volumes(side, n_scans)
    make = partial(create_volume_cnn, side)
    return _load_or_train(
        f"3-D CNN, {side}³ voxels", make, X, y, None, device, steps, 3e-3 if side < 64 else 3e-4
    )


def train_narrow_volume_cnn(device: str, side: int = 32, n_scans: int = 100) -> TrainedModel:
    """Train with few channels and scans, so that the kinks of max pooling do not average out."""
    X, y = _simulate_volumes(side, n_scans)
    make = partial(create_volume_cnn, side, (4, 8))
    return _load_or_train(f"Narrow 3-D CNN, {side}³ voxels", make, X, y, None, device, 60, 1e-3)


def train_deep_mlp(device: str, regions: int = 246, n_scans: int = 1200) -> TrainedModel:
    X, y, _ = _simulate_connectomes(regions, n_scans, "tril")

    def make() -> nn.Module:
        return nn.Sequential(Standardize(X), *create_relu_network(X.shape[1], 1024, 256, 2))

    return _load_or_train(f"Deep MLP, {X.shape[1]:,} edges", make, X, y, None, device, 80, 1e-4)


def _load_or_train(
    name: str,
    make: Callable[[], nn.Module],
    X: Tensor,
    y: Tensor,
    mask: Tensor | None,
    device: str,
    steps: int,
    rate: float,
) -> TrainedModel:
    X_train, X_test = X.to(device).split([len(X) - N_HELD_OUT, N_HELD_OUT])
    y_train, y_test = y.to(device).split([len(X) - N_HELD_OUT, N_HELD_OUT])
    torch.manual_seed(0)
    model = make().to(device)

    def fit() -> dict[str, Tensor]:
        train_model(model, X_train, y_train, steps=steps, rate=rate, batch=32)
        return {key: value.cpu() for key, value in model.state_dict().items()}

    model.load_state_dict(load_or_compute(MODEL_DIRECTORY / f"{name}, {len(X_train)} scans", fit))
    with torch.no_grad():
        predicted = torch.cat([model.eval()(part).argmax(dim=1) for part in X_test.split(20)])
    accuracy = float((predicted == y_test).float().mean())
    return TrainedModel(name, model, X_train, y_train, mask, accuracy)


def _simulate_connectomes(
    regions: int, n_scans: int, order: str, is_dense: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Simulate scans. With `is_dense`, many edges differ, or large models would stay at chance."""
    signal = {"n_edges": 500, "effect": 0.1} if is_dense else {}
    atlas = neuro.brainnetome()
    atlas = atlas.subset(atlas.regions.index[:regions])
    scans = neuro.simulate_connectomes(atlas, n_scans + N_HELD_OUT, order=order, **signal)
    X, y = torch.as_tensor(scans.X), torch.as_tensor(scans.y)
    return X, y, scans.space.feature_mask(X) if order == "matrix" else None


def _simulate_volumes(side: int, n_scans: int) -> tuple[Tensor, Tensor]:
    """Simulate smooth noise. In class 1 one blob is more active, and another less."""
    noise = torch.randn(n_scans + N_HELD_OUT, 1, side, side, side, generator=torch.manual_seed(0))
    X = torch.as_tensor(gaussian_filter(noise, 1, mode="wrap", axes=(2, 3, 4)))
    y = torch.arange(len(X)) % 2
    peaks = torch.zeros(side, side, side)
    peaks[side // 4, side // 4, side // 2] = 1
    peaks[-side // 4, side // 2, side // 4] = -1
    blobs = torch.as_tensor(gaussian_filter(peaks, side / 10))
    return X / X.std() + 2.5 * blobs / blobs.max() * y.view(-1, 1, 1, 1, 1), y
