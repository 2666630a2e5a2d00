"""Two gloo processes under torchrun, which executes this file."""

import gc
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.torch_bocsor.common import make_problem
from torch_bocsor import BoCSoR, ExpectedBoCSoR, Haufe


def test_process_group_matches_single_process():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command += ["--local-addr=127.0.0.1", "-m", "tests.torch_bocsor.devices.test_distributed"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    run = subprocess.run(
        command, cwd=Path(__file__).parents[3], env=os.environ | loopback,
        capture_output=True, text=True, timeout=120,
    )  # fmt: skip
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("all checks ran") == 2


def run_rank_checks(rank, world, model, X, y):
    for explainer in (
        BoCSoR(model, X, y, percentile=40),
        ExpectedBoCSoR(model, X, y, method="gradient"),
    ):
        expected = explainer.attribute_global(keep_rows=True)
        actual = explainer.attribute_global(keep_rows=True, process_group=world)
        for field in "importance", "scores", "boundary_indices", "n_crossing", "audit_error":
            torch.testing.assert_close(getattr(actual, field), getattr(expected, field))
        torch.testing.assert_close(actual.by_pair[2, 1].counts, expected.by_pair[2, 1].counts)
        torch.testing.assert_close(actual.statistic, expected.statistic)

    single_row = ExpectedBoCSoR(model, X, y, percentile=0)  # one rank gets nothing to do
    actual = single_row.attribute_global(0, 1, process_group=world)
    assert len(actual.boundary_indices) == 1
    torch.testing.assert_close(actual.counts, single_row.attribute_global(0, 1).counts)

    expected_haufe = Haufe(model, X).attribute_global()
    for split_index in 0, 1, 35:
        shard = X[:split_index] if rank else X[split_index:]
        actual = Haufe(lambda x: model(x).softmax(1), shard).attribute_global(process_group=world)
        torch.testing.assert_close(actual.patterns, expected_haufe.patterns)
        torch.testing.assert_close(actual.importance, expected_haufe.importance)

    for cls in ExpectedBoCSoR, Haufe:
        with pytest.raises(ZeroDivisionError if rank else RuntimeError, match="division by zero"):
            cls(lambda x: model(x) * (1 / (1 - rank)), X).attribute_global(process_group=world)
    with pytest.raises(ValueError, match="whole reference"):
        ExpectedBoCSoR(model, X[rank::2][:23]).attribute_global(process_group=world)

    short_timeout_group = dist.new_group(timeout=timedelta(seconds=60))
    short_timeout_group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=1))
    delays = iter([2 * rank])  # one shard takes longer than the timeout of a collective call

    def forward_with_delay(x):
        time.sleep(next(delays, 0))
        return model(x)

    actual = ExpectedBoCSoR(forward_with_delay, X, y).attribute_global(
        process_group=short_timeout_group
    )
    torch.testing.assert_close(actual.counts, ExpectedBoCSoR(model, X, y).attribute_global().counts)

    if rank == 0:  # without a group nothing is collective
        ExpectedBoCSoR(model, X).attribute_global()
        Haufe(model, X).attribute_global()
    dist.barrier()
    print("all checks ran", flush=True)


if __name__ == "__main__":
    # A group that outlives the interpreter can abort it. Modules that training imports would keep
    # a reference to it, and so do the tracebacks of the expected errors.
    job = make_problem(n_rows=47, n_classes=3)
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    run_rank_checks(dist.get_rank(), dist.group.WORLD, *job)
    gc.collect()
    dist.destroy_process_group()
