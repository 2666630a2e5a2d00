"""The share of a whole analysis that our methods take, and the calls on a finished study."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import neuro
from benchmarks.common import deep, simulated
from benchmarks.common.mlp import train_mlp
from benchmarks.speed.rows import Row, measure_row
from torch_bocsor import (
    BoCSoRResult,
    ExpectedBoCSoR,
    compare,
    confirm_model,
    cross_explain,
    load_study,
    permutation_test,
    split_half,
)
from torch_bocsor.validation._design import Design
from torch_bocsor.validation._inference.confounds import Confounds
from torch_bocsor.validation._results.metrics import HeldOutOutputs, compute_metrics
from torch_bocsor.validation._splits import create_folds

OURS = ["bocsor", "expected_bocsor", "haufe"]
FEATURE_COUNTS = {"edges": 30_135, "voxels": 200_000, "grayordinates": 91_282}
"""The usual sizes. These calls see a space only as a number of features."""


def time_compare(device: str) -> Iterator[Row]:
    trained = deep.train_brainnetcnn(device, regions=84)
    seconds = compare(trained.model, trained.X, trained.y, feature_mask=trained.mask).seconds
    yield Row(
        f"Our three methods in `compare`, {trained.name}",
        sum(seconds[name] for name in OURS),
        baselines={"the whole call": sum(seconds.values())},
        targets={"the whole call": 5},
    )


def time_cross_explain(device: str) -> Iterator[Row]:
    """Time five folds of the paper-size MLP, each trained for 100 full-batch epochs."""
    X, y = simulated.simulate_connectomes(device)
    seconds = cross_explain(partial(train_mlp, epochs=100, decay=0), X, y).seconds
    yield Row(
        "Explaining in `cross_explain`, paper size",
        seconds["explaining"],
        baselines={"its training": seconds["training"]},
        targets={"its training": 10},
    )


def time_study_calls(device: str) -> Iterator[Row]:
    """Time each kind of study, and its pages, on a small and on a large simulated cohort."""
    for row_count, region_count in (100, 40), (2000, 100):
        atlas = neuro.brainnetome().subset(range(1, region_count + 1)).with_spheres()
        scans = neuro.simulate_connectomes(atlas, 2 * row_count)
        yield from _measure_study_calls(device, scans)


def time_results(device: str) -> Iterator[Row]:
    """Time each call on a study of 60 simulated scans, at the usual and at ten times the size."""
    for name, usual_count in FEATURE_COUNTS.items():
        usual_rows = _measure_results(device, name, usual_count)
        yield from usual_rows
        large_rows = _measure_results(device, name, 10 * usual_count)
        for row, usual in zip(large_rows, usual_rows, strict=True):
            row.note = f"{row.seconds / usual.seconds:.1f}× the time of the usual size"
            yield row


def time_metrics(_: str) -> Iterator[Row]:
    """Time what `metrics` adds to a study. It depends on the rows, and not on the features."""
    rng = np.random.default_rng(0)
    for row_count in 1_000, 10_000:
        labels, scores = np.arange(row_count) % 2, rng.normal(size=row_count)
        design = Design.from_arguments(labels, None, row_count)
        confounds = Confounds.from_argument(rng.normal(size=(row_count, 5)), row_count, None)
        folds = create_folds(design, 5, rng)
        outputs = [HeldOutOutputs(test, scores[test] > 0, scores[test]) for _, test in folds]
        call = partial(compute_metrics, design, confounds, folds, outputs)
        yield measure_row(f"`study.metrics` with confounds, {row_count:,} scans", call)[0]


def _measure_study_calls(device: str, scans: neuro.Simulation) -> Iterator[Row]:
    """Analyse half of `scans`. The other half trains the model that `confirm_model` tests."""
    X, X_train = torch.as_tensor(scans.X, device=device).chunk(2)
    y, y_train = torch.as_tensor(scans.y, device=device).chunk(2)
    space, size = scans.space, f"{len(X):,} × {X.shape[1]:,}"
    fit = partial(train_mlp, hidden=(16,), epochs=20)
    options = {"levels": space.get_levels("region", "network", "cluster"), "n_permutations": 1000}
    confounds = np.random.default_rng(0).normal(size=(len(X), 3))

    def explain(X: torch.Tensor, y: torch.Tensor) -> BoCSoRResult:
        return ExpectedBoCSoR(fit(X, y), X, y).attribute_global()

    confirm = partial(confirm_model, fit(X_train, y_train), X, y, **options)
    row, study = measure_row(f"`confirm_model`, 1,000 permutations, {size}", confirm)
    yield row
    run_study = partial(cross_explain, fit, X, **options)
    four_classes = 2 * y + torch.arange(len(y), device=device) % 2
    with tempfile.TemporaryDirectory() as directory:
        calls = {
            "`cross_explain`, 1,000 permutations": partial(run_study, y),
            "The same, with three confounds": partial(run_study, y, confounds=confounds),
            "The same, with four classes": partial(run_study, four_classes),
            "`neuro.report` of a study": partial(
                neuro.report, study, Path(directory, "report.html"), space=space
            ),
            "`neuro.view`": partial(neuro.view, space.map(study, "haufe")),
        }
        for job, call in calls.items():
            yield measure_row(f"{job}, {size}", call)[0]
    for job, call, refit_rows, refit_count in [
        ("`split_half`", partial(split_half, n_splits=10), slice(len(X) // 2), 20),
        ("`permutation_test`, 19 refits", partial(permutation_test, n_permutations=19), ..., 20),
    ]:
        row, _ = measure_row(f"{job}, {size}", partial(call, explain, X, y))
        refit, _ = measure_row("", partial(explain, X[refit_rows], y[refit_rows]))
        row.baselines["a plain loop"] = refit_count * refit.seconds
        yield row


def _measure_results(device: str, name: str, feature_count: int) -> list[Row]:
    X, y = simulated.simulate_blobs(device, 60, feature_count)
    X[:, : feature_count // 20] += y[:, None]
    study = cross_explain(_fit_centroids, X, y, cv=3)
    comparison = compare(study.models[0], X[:40], y[:40], ["expected_bocsor", "haufe"])
    with tempfile.TemporaryDirectory() as directory:
        calls = {
            "`study.compute_deletion_curves`": study.compute_deletion_curves,
            "`comparison.compute_deletion_curves`": partial(
                comparison.compute_deletion_curves, X[40:], y[40:]
            ),
            "`study.plot`": lambda: study.plot(Figure().subplots()),
            "`study.save`": partial(study.save, directory, overwrite=True),
            "`load_study`": partial(load_study, directory),
        }
        size = f"{feature_count:,} {name}"
        return [measure_row(f"{job}, {size}", call)[0] for job, call in calls.items()]


def _fit_centroids(X: torch.Tensor, y: torch.Tensor) -> torch.nn.Module:
    model = torch.nn.Linear(X.shape[1], 1, device=X.device).requires_grad_(False)
    model.weight[0] = (2.0 * y - 1) @ X / len(X) / X.shape[1] ** 0.5
    model.bias[0] = -(X @ model.weight[0]).mean()
    return model


JOBS = [time_compare, time_cross_explain, time_study_calls, time_results, time_metrics]
