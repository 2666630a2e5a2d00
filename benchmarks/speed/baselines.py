"""What the same results cost by other means, each at its best settings."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from captum.attr import FeatureAblation, IntegratedGradients
from torch import Tensor

from benchmarks.common.timing import measure_median_seconds, time_call


@torch.no_grad()
def time_bare_model(model: Callable, X: Tensor, sizes: tuple[int, ...] = (256, 512, 1024)) -> float:
    """Return the seconds per swap for the model alone, on ready-made batches."""
    sizes += (4096, 16384) if X.is_cuda and max(sizes) > 100 else ()
    batches = [X[torch.arange(size) % len(X)] for size in sizes]
    return min(
        measure_median_seconds(lambda batch=batch: model(batch)) / len(batch) for batch in batches
    )


def time_bare_estimator(method: Callable, X: np.ndarray) -> float:
    """Return the same for an estimator's own method, in the better memory order."""
    batches = [np.array(X[:size], order=order) for size in (256, 1024) for order in "CF"]
    return min(
        measure_median_seconds(lambda batch=batch: method(batch)) / len(batch) for batch in batches
    )


def time_feature_ablation(
    model: Callable, row: Tensor, counterfactual: Tensor, counter: int
) -> tuple[float, Tensor]:
    """Return the seconds for one row's swaps through `FeatureAblation`, and which of them cross."""
    ablation = FeatureAblation(lambda x: (model(x).argmax(dim=1) == counter).float())
    results = []

    def run(size: int) -> None:
        results.append(
            ablation.attribute(counterfactual[None], row[None], perturbations_per_eval=size)
        )

    sizes = (256, 1024, 4096) if row.is_cuda else (32, 128, 256)
    return min(time_call(lambda size=size: run(size))[0] for size in sizes), results[-1][0]


def time_integrated_gradients(model: Callable, X: Tensor) -> float:
    """Return the seconds per row for Captum's 50 steps, at the best of several batch sizes."""
    method = IntegratedGradients(model)

    def seconds(n_rows: int, batch: int) -> float:
        call = partial(method.attribute, X[:n_rows], target=1, internal_batch_size=batch)
        return measure_median_seconds(call, budget=0.1) / n_rows

    sizes = [(8, 400), (64, 3200)] if X.is_cuda else [(2, 10), (2, 26), (2, 100), (8, 400)]
    return min(seconds(*size) for size in sizes)


@torch.no_grad()
def run_reference_loop(
    model: Callable, X: Tensor, y: Tensor, k: int = 10, steps: int = 10
) -> Tensor:
    """Compute the counts of Algorithms 1 to 3, with one model call per point and per swap."""
    counts = torch.zeros_like(X[0])
    for original in 0, 1:
        rows, pool = X[y == original], X[y != original]
        distances = torch.cdist(rows, pool, compute_mode="donot_use_mm_for_euclid_dist")
        nearest = distances.amin(dim=1)
        near = nearest <= nearest.quantile(0.1)
        for b, to_pool in zip(rows[near], distances[near], strict=True):
            if model(b).argmax() != original:
                continue
            points = [
                b + j / (steps + 1) * (c - b)
                for c in pool[to_pool.topk(k, largest=False).indices]
                for j in range(1, steps + 1)
            ]
            if crossed := [point for point in points if model(point).argmax() != original]:
                closest = torch.stack(crossed)[(torch.stack(crossed) - b).norm(dim=1).argmin()]
                for feature in range(len(b)):
                    swap = closest.clone()
                    swap[feature] = b[feature]
                    counts[feature] += model(swap).argmax() == original
    return counts


@torch.no_grad()
def time_kernel_shap(model: Callable, X: Tensor, rows: Tensor) -> float:
    """Return the seconds per row for `shap.KernelExplainer` with 100 background rows."""
    import shap

    def compute_margin(array: np.ndarray) -> np.ndarray:
        return model(torch.as_tensor(array).to(X)).diff(dim=1)[:, 0].cpu().numpy()

    explainer = shap.KernelExplainer(compute_margin, X[:100].cpu().numpy())
    return measure_median_seconds(
        lambda: explainer.shap_values(rows.cpu().numpy(), silent=True)
    ) / len(rows)


def compute_haufe_with_numpy(W: np.ndarray, X: np.ndarray) -> np.ndarray:
    centred = X - X.mean(axis=0)
    Z = centred @ W
    return centred.T @ Z @ np.linalg.pinv(Z.T @ Z)
