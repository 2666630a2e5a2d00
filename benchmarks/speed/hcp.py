"""The main job on real HCP connectomes: explain an MLP, alone and within a study."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.common import real
from benchmarks.common.mlp import train_mlp
from benchmarks.speed import baselines
from benchmarks.speed.rows import IG, Row, check_agreement, compute_correlation, measure_row
from torch_bocsor import BoCSoRResult, ExpectedBoCSoR, cross_explain

TRAINING = "its training"


def time_mlp(device: str) -> Iterator[Row]:
    """Time the default call, on the usual MLP and on a wider and deeper one."""
    if not real.is_available():
        return
    X, y = (torch.as_tensor(array, device=device) for array in real.load_hcp_tasks()[:2])
    for hidden in (100,), (256, 64):
        torch.manual_seed(0)
        model = train_mlp(X, y, hidden, epochs=30, decay=1e-3)

        def explain(model: torch.nn.Module = model, **options: str) -> BoCSoRResult:
            return ExpectedBoCSoR(model, X, y, **options).attribute_global()

        widths = " and ".join(map(str, hidden))
        row, result = measure_row(f"HCP tasks, MLP with {widths} hidden units", explain)
        exact = explain(method="exact")
        check_agreement(result.counts, exact.counts, 0.98)
        row.baselines[IG], row.targets[IG] = (
            baselines.time_integrated_gradients(model, X) * len(X),
            10,
        )
        r = compute_correlation(result.counts, exact.counts)
        row.note = f"{result.path} path; r = {r:.5f} with exact"
        yield row


def time_study(device: str) -> Iterator[Row]:
    """Time `cross_explain` of small MLPs. The ratio is the fraction that is spent on training."""
    if not real.is_available():
        return
    for name, dataset, width in [
        ("sex", real.load_hcp_sex(), 16),
        ("tasks", real.load_hcp_tasks(), 32),
    ]:
        X, y = (torch.as_tensor(array, device=device) for array in dataset[:2])
        fit = partial(train_mlp, hidden=(width,), epochs=40, decay=0)
        run = partial(cross_explain, fit, X, y, groups=dataset.groups)
        row, study = measure_row(
            f"`cross_explain`, HCP {name}, {width} hidden units, 40 steps", run
        )
        row.baselines[TRAINING], row.targets[TRAINING] = study.seconds["training"], 0.7
        row.note = f"balanced accuracy {study.scores.mean():.2f}"
        yield row


JOBS = [time_mlp, time_study]
