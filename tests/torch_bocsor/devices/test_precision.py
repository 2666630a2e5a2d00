"""TF32 is disabled during a job, and PyTorch's precision flags are restored afterwards.

Some of their states cannot be restored, so each case runs in a fork of a fresh subprocess that
executes this file. No GPU is needed: the flags exist in every build.
"""

import os
import subprocess
import sys
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import backends
from torch.backends import cuda, cudnn, mkldnn

from torch_bocsor import Haufe

FLAGS = [cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv]
LEGACY_GETTERS = [lambda: cudnn.allow_tf32, lambda: cuda.matmul.allow_tf32]
SETTINGS = [
    "pass",
    "cudnn.allow_tf32 = True",
    "cudnn.allow_tf32 = False",
    "cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "torch.set_float32_matmul_precision('highest'); cuda.matmul.allow_tf32 = True",
    "cudnn.fp32_precision = 'tf32'",
    "cudnn.conv.fp32_precision = 'ieee'",
    "cuda.matmul.fp32_precision = 'tf32'",
]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_precision_flags_are_restored():
    command = [sys.executable, "-m", "tests.torch_bocsor.devices.test_precision"]
    run = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "all checks ran" in run.stdout


def try_read(getter):
    try:
        return getter()
    except RuntimeError:
        return "raises"


def read_flags_under_each_root():
    states = []
    for root in (backends.fp32_precision, "ieee", "tf32", "none"):
        backends.fp32_precision = root
        states.append([flag.fp32_precision for flag in FLAGS] + list(map(try_read, LEGACY_GETTERS)))
    return states


def run_case(setting, uses_flags, run_explainer):
    exec(setting)
    uses_flags = uses_flags and try_read(LEGACY_GETTERS[0]) != "raises"
    precisions = []

    def model(x):
        precisions.append({flag.fp32_precision for flag in FLAGS})
        if uses_flags:
            with cudnn.flags(enabled=False):
                return x @ torch.ones(3)
        return x @ torch.ones(3)

    if run_explainer:
        with mock.patch("torch.cuda.is_available", return_value=True):
            Haufe(model, torch.randn(9, 3)).attribute_global()
        # The first two calls only find the model's device and dtype.
        assert set().union(*precisions[2:]) <= {"ieee", "none"}, (setting, precisions)
    else:
        model(torch.ones(1, 3))
    return read_flags_under_each_root()


if __name__ == "__main__":
    with get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for setting in SETTINGS:
            # Under a root setting, `cudnn.flags` itself pins what it found inherited.
            for uses_flags in [False] if setting.startswith("backends") else [False, True]:
                expected, actual = (
                    pool.apply(run_case, (setting, uses_flags, run_explainer))
                    for run_explainer in (False, True)
                )
                assert actual == expected, (setting, uses_flags, actual, expected)
    print("all checks ran")
