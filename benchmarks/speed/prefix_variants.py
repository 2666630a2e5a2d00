"""One MLP written in six other ways, each of which must be about as fast."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.common import simulated
from benchmarks.common.mlp import train_paper_mlp
from benchmarks.speed.rows import Row, check_agreement, measure_row
from torch_bocsor import BoCSoRResult, ExpectedBoCSoR


def time_prefix_variants(device: str) -> Iterator[Row]:
    X, y = simulated.simulate_connectomes(device)
    model = train_paper_mlp(device)

    def explain(forward: Callable, data: object, extra: object = None) -> BoCSoRResult:
        explainer = ExpectedBoCSoR(forward, data, y, percentile=20, method="exact")
        return explainer.attribute_global(additional_forward_args=extra)

    plain, expected = measure_row("plain", lambda: explain(model, X))
    for name, variant in _create_variants(model, X).items():
        row, result = measure_row(f"Written with {name}", lambda variant=variant: explain(*variant))
        check_agreement(result.importance, expected.importance)
        row.baselines, row.targets = {"`Sequential`": plain.seconds}, {"`Sequential`": 0.5}
        yield row


def _create_variants(model: nn.Sequential, X: Tensor) -> dict[str, tuple[Callable, object, object]]:
    """Write the same function in other ways: name -> (model, data, extra arguments)."""
    first, _, last = model
    weight, bias = first.weight.detach(), first.bias.detach()
    mean, std = X.mean(dim=0), X.std(dim=0)
    scaled, shifted = weight * std, bias + weight @ mean
    norm = nn.BatchNorm1d(len(mean), eps=1e-12).to(X.device)
    norm.running_mean, norm.running_var = mean, std.square()
    after_norm = nn.Linear(*weight.shape[::-1]).to(X.device)
    after_norm.weight.data, after_norm.bias.data = scaled, shifted
    cut = len(mean) // 2
    left, right = weight[:, :cut].contiguous(), weight[:, cut:].contiguous()
    with_age = F.pad(weight, (0, 1))

    def run_head(hidden: Tensor) -> Tensor:
        return last(hidden.relu())

    return {
        "standardised, F.linear": (
            lambda x: run_head(F.linear((x - mean) / std, scaled, shifted)), X, None),
        "BatchNorm and Dropout": (
            nn.Sequential(norm, nn.Dropout(), after_norm, *model[1:]), X, None),
        "softmax in a lambda": (lambda x: model(x).softmax(dim=1), X, None),
        "two branches": (
            lambda x: run_head(torch.cat([x @ weight[:50].T, x @ weight[50:].T], 1) + bias),
            X, None),
        "tuple inputs": (
            lambda a, b: run_head(F.linear(a, left, bias) + F.linear(b, right)),
            (X[:, :cut].contiguous(), X[:, cut:].contiguous()), None),
        "a covariate joined in": (
            lambda x, age: run_head(F.linear(torch.cat([x, age], 1), with_age, bias)),
            X, X[:, :1]),
    }  # fmt: skip


JOBS = [time_prefix_variants]
