"""Behavior specific to CUDA, NCCL and MPS, emulated on the CPU. test_cuda.py needs a real GPU."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.torch_bocsor.common import EXPLAINER_CLASSES, make_explainer, make_problem
from tests.torch_bocsor.zoo import MODEL_ZOO
from torch_bocsor import ExpectedBoCSoR
from torch_bocsor._utils import distributed

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
MODEL, X, Y = make_problem(n_features=30)


def assert_fast_path_matches(forward, expected_forward, **options):
    result = ExpectedBoCSoR(forward, X, Y).attribute_global(**options)
    assert result.path == "fast", result.reason
    torch.testing.assert_close(
        result.counts, ExpectedBoCSoR(expected_forward, X, Y).attribute_global().counts
    )


@pytest.mark.filterwarnings("ignore:The gradient", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("form", ["module", "scripted", "traced", "frozen"])
def test_rnn_gradients_disable_cudnn(form):
    case = MODEL_ZOO["LSTM"]
    model, series, _ = case.build()
    converted = {
        "module": lambda: model,
        "scripted": lambda: torch.jit.script(model),
        "traced": lambda: torch.jit.trace(model, series),
        "frozen": lambda: torch.jit.freeze(torch.jit.script(model.eval())),
    }[form]()
    cudnn_states = []

    def forward(x):
        if torch.is_grad_enabled():
            cudnn_states.append(torch.backends.cudnn.enabled)
        return converted(x)

    ExpectedBoCSoR(forward, series, case.y, method="gradient").attribute_global()
    assert cudnn_states and not any(cudnn_states)
    assert torch.backends.cudnn.enabled


def test_data_parallel_does_not_scatter():
    wrapped = nn.DataParallel(nn.Identity())
    wrapped.module = MODEL
    wrapped.device_ids = [0]  # as on a machine with one GPU
    assert_fast_path_matches(wrapped, MODEL)
    assert wrapped.device_ids == [0]


def test_fast_path_survives_batch_norm_kernel_switch():
    mean, variance = X.mean(dim=0), X.var(dim=0)
    settings = torch.ones_like(mean), torch.zeros_like(mean), mean, variance, False, 0.1, 1e-5

    def forward_like_cuda(x):
        # A CPU has no such kernel, so it can only be called on a proxy tensor.
        if type(x) is not torch.Tensor and len(x) <= 50:
            return MODEL(torch.cudnn_batch_norm(x, *settings)[0])
        return forward_native(x)

    def forward_native(x):
        return MODEL(torch.native_batch_norm(x, *settings)[0])

    assert_fast_path_matches(forward_like_cuda, forward_native)


def test_fast_path_handles_undecomposed_linear():
    def forward_like_mps(x):
        with torch._C._AutoDispatchBelowAutograd():  # where `linear` is otherwise decomposed
            hidden = F.linear(x, MODEL[0].weight, MODEL[0].bias)
        return MODEL[1:](hidden)

    assert_fast_path_matches(forward_like_mps, MODEL)


@pytest.mark.parametrize("cls", EXPLAINER_CLASSES)
def test_mps_out_of_memory_halves_batch(cls):
    def forward_small_batches(x):
        if len(x) > 5:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 9.06 GB)")
        return MODEL(x)

    actual, expected = (
        make_explainer(cls, f, X, Y).attribute_global() for f in (forward_small_batches, MODEL)
    )
    torch.testing.assert_close(actual.importance, expected.importance)
    assert getattr(actual, "path", None) == getattr(expected, "path", None)


@pytest.mark.parametrize(("current", "expected_devices"), [(0, [2]), (1, [])])
def test_select_cuda_device_prefers_allocated_gpu(current, expected_devices):
    cuda_mocks = {
        "current_device": lambda: current,
        "device_count": lambda: 3,
        "memory_allocated": [0, 0, 512].__getitem__,
        "device": (selected_devices := []).append,
    }
    with (
        mock.patch.multiple("torch.cuda", **cuda_mocks),
        mock.patch("torch.distributed.get_backend", return_value="cpu:gloo,cuda:nccl"),
    ):
        distributed._select_cuda_device(None)
    assert selected_devices == expected_devices
