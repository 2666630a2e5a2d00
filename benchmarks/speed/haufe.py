"""Haufe patterns from weights, beside plain NumPy."""

from collections.abc import Iterator

import torch

from benchmarks.common import simulated
from benchmarks.common.timing import measure_median_seconds
from benchmarks.speed import baselines
from benchmarks.speed.rows import Row, check_agreement, measure_row
from torch_bocsor import haufe_importance


def time_haufe(device: str) -> Iterator[Row]:
    X, _ = simulated.simulate_blobs(device, 2000, 200_000)
    for n_outputs in 1, 3, 10:
        W = torch.randn(X.shape[1], n_outputs, device=device)
        row, result = measure_row(
            f"`haufe_importance`, 2,000 × 200,000, {n_outputs} column(s)",
            lambda W=W: haufe_importance(W, X=X),
        )
        arrays = W.cpu().numpy(), X.cpu().numpy()
        check_agreement(
            result.A.cpu(), torch.from_numpy(baselines.compute_haufe_with_numpy(*arrays))
        )
        row.baselines["NumPy"] = measure_median_seconds(
            lambda arrays=arrays: baselines.compute_haufe_with_numpy(*arrays)
        )
        row.targets = {"NumPy": 2} if n_outputs <= 3 else {}
        row.note = "X is 1,600 MB"
        yield row


JOBS = [time_haufe]
