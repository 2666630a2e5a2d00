"""`method="auto"`: its choice of backend, and the models on which plain gradients fail."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations

import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC
from torch import Tensor, nn

from benchmarks.common import deep, simulated
from benchmarks.common.architectures import BinarizeInputs
from benchmarks.common.mlp import create_relu_network
from benchmarks.common.timing import measure_median_seconds
from benchmarks.common.training import train_model
from benchmarks.speed import baselines
from benchmarks.speed.deep import measure_relative_error
from benchmarks.speed.rows import FLOOR, Row, measure_row
from torch_bocsor import BoCSoRResult, ExpectedBoCSoR, from_estimator

MORE_SAMPLES = "the fastest job with more samples"
FASTEST = "the fastest backend that passes"


def explain_globally(model: Callable, X: Tensor, y: Tensor | None, **options: str) -> BoCSoRResult:
    return ExpectedBoCSoR(model, X, y, **options).attribute_global()


def time_sample_counts(device: str) -> Iterator[Row]:
    """Report the sample count that compares worst with any larger one."""
    for name, feature_count, first_layer, widths in [
        ("`LayerNorm`", 4950, nn.LayerNorm(4950), (256,)),
        ("`Tanh`", 2016, nn.Tanh(), (64, 64)),
    ]:
        X, y = simulated.simulate_blobs(device, 1200, feature_count)
        model = nn.Sequential(first_layer, *create_relu_network(feature_count, *widths, 2))
        train_model(model, X, y, steps=40, rate=1e-3, batch=200)
        rows = {
            count: measure_row(
                f"{name} + MLP, {feature_count:,} features",
                partial(explain_globally, model, X[:count], y[:count]),
            )[0]
            for count in (6, 20, 60, 200, 600, 1200)
        }
        fewer, more = max(
            combinations(rows, 2), key=lambda pair: rows[pair[0]].seconds / rows[pair[1]].seconds
        )
        row = rows[fewer]
        row.baselines[MORE_SAMPLES], row.targets[MORE_SAMPLES] = rows[more].seconds, 0.67
        times = ", ".join(f"{rows[count].seconds * 1000:.0f} ms" for count in (6, 200, 1200))
        row.note = f"worst at {fewer} samples; {times} for 6, 200 and 1,200"
        yield row


def time_backend_choice(device: str) -> Iterator[Row]:
    """Compare the default with both explicit methods, for estimators of different costs."""
    for name, estimator, sample_count, feature_count in [
        ("RBF `SVC`", SVC(), 600, 6670),
        ("polynomial `SVC`", SVC(kernel="poly"), 300, 4950),
        ("RBF `KernelRidge`", KernelRidge(kernel="rbf", gamma=1e-4), 200, 12_720),
        ("`MLPClassifier`", MLPClassifier((64, 64), max_iter=20, random_state=0), 500, 9045),
        ("`LogisticRegression`", LogisticRegression(), 2000, 35_778),
    ]:
        X, y = simulated.simulate_blobs("cpu", sample_count, feature_count)
        model = from_estimator(estimator.fit(X.numpy(), y.numpy()))
        explain = partial(explain_globally, model, X, None)
        row, result = measure_row(f"{name}, {sample_count:,} × {feature_count:,}", explain)
        methods = ["exact", "gradient"][: 1 + (explain(method="gradient").audit_error <= 0.2)]
        row.baselines[FASTEST] = min(
            measure_median_seconds(partial(explain, method=method)) for method in methods
        )
        row.targets[FASTEST], row.note = 0.33, f"{result.path} path"
        yield row


def time_binarized_inputs(device: str) -> Iterator[Row]:
    X, y = simulated.simulate_blobs(device, 400, 6670)
    model = nn.Sequential(BinarizeInputs(20), *create_relu_network(6670, 384, 2))
    train_model(model, X, y, steps=30, rate=1e-3)
    row, result = measure_row(
        "MLP that binarises 20 of 6,670 inputs", partial(explain_globally, model, X, y)
    )
    feature_mask = torch.arange(6670).clamp(max=20)
    explainer = ExpectedBoCSoR(model, X, y, method="exact")
    exact = explainer.attribute_global(feature_mask=feature_mask).counts[:20]
    error = (result.counts[:20] - exact).norm() / exact.norm()
    if error > 1e-3:
        raise AssertionError(f"the binarised inputs have a relative error of {error:.2g}")
    row.baselines[FLOOR] = baselines.time_bare_model(model, X) * 6670 * result.n_counterfactuals
    row.note = f"{result.path} path; relative error {error:.1g} for those inputs"
    yield row


def time_max_pooling(device: str) -> Iterator[Row]:
    """Time a network whose plain gradients fail the audit."""
    trained = deep.train_narrow_volume_cnn(device)
    explain = partial(explain_globally, trained.model, trained.X, trained.y)
    with warnings.catch_warnings(action="ignore"):  # the warning about the failed audit
        plain = explain(method="gradient")
    row, result = measure_row(trained.name, explain)
    errors = measure_relative_error(trained, result, plain)
    swap_seconds = baselines.time_bare_model(trained.model, trained.X, (8, 32, 128))
    row.baselines[FLOOR] = swap_seconds * trained.X[0].numel() * result.n_counterfactuals
    row.note = (
        f"{len(trained.X)} scans, {result.path} path; error {errors[0]:.2f}, audit "
        f"{result.audit_error:.2f}; plain gradients: error {errors[1]:.2f}, audit "
        f"{plain.audit_error:.2f}"
    )
    yield row


JOBS = [time_sample_counts, time_backend_choice, time_binarized_inputs, time_max_pooling]
