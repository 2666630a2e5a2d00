"""Trained deep models at default settings, beside Integrated Gradients and exact swaps.

The exact crossings take minutes, so they are kept in ``output/models`` with the weights.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import deep
from benchmarks.common.deep import MODEL_DIRECTORY, TrainedModel
from benchmarks.common.records import load_or_compute
from benchmarks.speed import baselines
from benchmarks.speed.rows import IG, Row, measure_row
from torch_bocsor import BoCSoR, BoCSoRResult, ExpectedBoCSoR

TRAINERS = [
    deep.train_brainnetcnn,
    deep.train_transformer,
    deep.train_graph_network,
    deep.train_volume_cnn,
    deep.train_deep_mlp,
]
FULL_SIZE_TRAINERS = [
    partial(deep.train_brainnetcnn, regions=246, steps=80),
    partial(deep.train_transformer, regions=246, steps=600),
    partial(deep.train_graph_network, regions=246),
    partial(deep.train_volume_cnn, side=64, steps=40),
]
_MAX_ERROR = 0.2


def time_small_models(device: str) -> Iterator[Row]:
    for train in TRAINERS:
        trained = train(device)
        row, result = _time_against_ig(trained, trained.name)
        row.note = _describe_result(trained, result)
        [error] = measure_relative_error(trained, result)
        if error > _MAX_ERROR:
            raise AssertionError(f"{trained.name}: the map's relative error is {error:.2f}")
        row.note += f", error {error:.2g}"
        yield row


def time_larger_samples(device: str) -> Iterator[Row]:
    """Time larger samples. The audit grows only with their square root."""
    for train in TRAINERS[:-1]:
        trained = train(device, n_scans=1200)
        row, result = _time_against_ig(trained, f"1,200 scans: {trained.name}")
        row.note = f"{result.path} path; audit {result.audit_error or 0:.2g}"
        yield row


def time_full_size(device: str) -> Iterator[Row]:
    """Time models of 246 regions or 64³ voxels, whose exact maps would take days on a CPU."""
    # The CNN needs integrated gradients, which would take hours there too.
    for train in FULL_SIZE_TRAINERS if device == "cuda" else FULL_SIZE_TRAINERS[:-1]:
        trained = train(device)
        row, result = _time_against_ig(trained, f"Full size: {trained.name}")
        row.note = _describe_result(trained, result)
        if device == "cuda":
            row.note += f", error {measure_relative_error(trained, result)[0]:.2g}"
        yield row


def measure_relative_error(trained: TrainedModel, *results: BoCSoRResult) -> list[float]:
    """Estimate each map's error from exact swaps of 128 features in all scans.

    Those are the 32 largest in the first map, and 96 random others that represent the rest.
    """
    ids = torch.arange(trained.X[0].numel()) if trained.mask is None else trained.mask.cpu()
    ids = ids.flatten()
    maps = [result.counts.flatten().cpu() for result in results]
    features = torch.as_tensor(np.unique(ids, return_index=True)[1])  # one for each group
    ranked = features[maps[0][features].abs().argsort(descending=True)]
    others = ranked[32:][torch.randperm(len(ranked) - 32, generator=torch.manual_seed(0))[:96]]
    sample = torch.cat([ranked[:32], others])
    weights = torch.cat([torch.ones(32), torch.full((96,), (len(ranked) - 32) / 96)])
    mask = torch.where(torch.isin(ids, ids[sample]), ids, -1).view(trained.X.shape[1:])
    explainer = ExpectedBoCSoR(trained.model, trained.X, trained.y, method="exact")
    exact = explainer.attribute_global(feature_mask=mask).counts.flatten().cpu()[sample]
    errors = [weights @ (counts[sample] - exact).square() for counts in maps]
    return [float((error / (weights @ exact.square())).sqrt()) for error in errors]


def time_binary_counts(device: str) -> Iterator[Row]:
    """Time the paper's 0/1 count, on the gradient path whatever the size."""
    for train in TRAINERS:
        trained = train(device)
        explain = partial(_explain_globally, BoCSoR, trained, method="gradient", keep_rows=True)
        row, result = measure_row(f"0/1 count, {trained.name}", explain)
        exact = compute_exact_crossings(trained)
        fraction = float(result.scores.cpu()[exact].mean())
        if fraction < 0.99:
            raise AssertionError(f"{trained.name}: only {fraction:.1%} of the exact crossings")
        row.note = f"finds {fraction:.1%} of {int(exact.sum()):,} exact crossings"
        yield row


def compute_exact_crossings(trained: TrainedModel) -> Tensor:
    def run() -> Tensor:
        return _explain_globally(BoCSoR, trained, method="exact", keep_rows=True).scores.cpu() > 0

    return load_or_compute(MODEL_DIRECTORY / f"{trained.name}, exact crossings", run)


def _describe_result(trained: TrainedModel, result: BoCSoRResult) -> str:
    return (
        f"{len(trained.X):,} scans, {result.path} path; held-out accuracy "
        f"{trained.accuracy:.2f}; audit {result.audit_error or 0:.2g}"
    )


def _time_against_ig(trained: TrainedModel, job: str) -> tuple[Row, BoCSoRResult]:
    row, result = measure_row(job, partial(_explain_globally, ExpectedBoCSoR, trained))
    row.baselines[IG] = baselines.time_integrated_gradients(trained.model, trained.X) * len(
        trained.X
    )
    row.targets[IG] = 20
    return row, result


def _explain_globally(
    cls: type[BoCSoR], trained: TrainedModel, keep_rows: bool = False, **options: str
) -> BoCSoRResult:
    explainer = cls(trained.model, trained.X, trained.y, **options)
    return explainer.attribute_global(feature_mask=trained.mask, keep_rows=keep_rows)


JOBS = [time_small_models, time_larger_samples, time_full_size, time_binary_counts]
