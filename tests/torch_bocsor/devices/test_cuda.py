"""Tests that need a real GPU. `TORCH_BOCSOR_TEST_DEVICE=cpu` runs them without one."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from scipy import sparse
from torch import nn

from tests.torch_bocsor.common import EXPLAINER_CLASSES, make_explainer, make_problem, train_model
from tests.torch_bocsor.zoo import MODEL_ZOO
from torch_bocsor import ExpectedBoCSoR, compare, cross_explain
from torch_bocsor.validation import split_half

DEVICE = os.environ.get("TORCH_BOCSOR_TEST_DEVICE", "cuda" if torch.cuda.is_available() else "")
pytestmark = [
    pytest.mark.skipif(not DEVICE, reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore:The gradient"),
    pytest.mark.filterwarnings("ignore:The map relies on only"),
    # PyTorch's own warnings, which depend on the GPU and its libraries.
    pytest.mark.filterwarnings("ignore:.*(cuBLAS|contiguous chunk|control TF32)"),
]


def make_gpu_problem(**options):
    model, X, y = make_problem(**options)
    return model.float().to(DEVICE), X.float().to(DEVICE), y.to(DEVICE)


@pytest.mark.parametrize("name", MODEL_ZOO)
def test_gradient_backend_matches_cpu(name):
    case = MODEL_ZOO[name]
    model, X, extras = case.build()

    def explain(model, X, extras):
        method = ExpectedBoCSoR(model, X, case.y, method="gradient")
        return method.attribute_global(additional_forward_args=extras, feature_mask=case.mask)

    if isinstance(model, nn.DataParallel):  # it has moved itself to the GPU
        model = model.module.cpu()
    expected = explain(model, X, extras)
    extras = extras and tuple(tensor.to(DEVICE) for tensor in extras)
    result = explain(model.to(DEVICE), X, extras)
    torch.testing.assert_close(result.importance, expected.importance, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("wrap", [lambda model: model, torch.jit.script])
def test_compare_keeps_gradient_methods_for_lstm(wrap):
    model, X, _ = MODEL_ZOO["LSTM"].build(DEVICE)
    result = compare(wrap(model.float()), X.float(), MODEL_ZOO["LSTM"].y)
    assert len(result.importance) == len(compare(*make_gpu_problem()).importance)


@pytest.mark.parametrize("cls", EXPLAINER_CLASSES)
def test_results_ignore_tf32_and_cudnn_flags(cls, request):
    _, X, y = make_gpu_problem(n_rows=100, n_features=512)
    layers = nn.Unflatten(1, (64, 8)), nn.Conv1d(64, 64, 3), nn.Tanh(), nn.Flatten()
    model = train_model(nn.Sequential(*layers, nn.Linear(384, 2)).to(DEVICE), X, y, epochs=5)
    exact = copy.deepcopy(model).double()
    expected = make_explainer(cls, exact, X.double(), y, percentile=20).attribute_global()

    def forward_with_flags(x):
        with torch.backends.cudnn.flags(enabled=False):
            x = x.clone()
        return model(x)

    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    result = make_explainer(cls, forward_with_flags, X, y, percentile=20).attribute_global()
    error = (result.importance - expected.importance).norm() / expected.importance.norm()
    assert error < 2e-4
    assert torch.get_float32_matmul_precision() == "high"


def test_data_parallel_selects_fast_path():
    model, X, y = make_gpu_problem()
    assert ExpectedBoCSoR(nn.DataParallel(model), X, y).attribute_global().path == "fast"


def test_batch_norm_fast_path_beyond_65535_rows():
    model, X, y = make_gpu_problem(n_features=4000)
    normed = nn.Sequential(nn.Unflatten(1, (4, -1)), nn.BatchNorm1d(4), nn.Flatten(), model)
    method = ExpectedBoCSoR(normed.to(DEVICE), X, y)
    large, small = (method.attribute_global(perturbations_per_eval=n) for n in (120_000, 4000))
    assert (large.path, small.path) == ("fast", "fast"), large.reason
    torch.testing.assert_close(large.importance, small.importance, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("method", ["exact", "dense", "gradient"])
def test_maps_are_bitwise_reproducible(method):
    model, X, y = make_gpu_problem(n_rows=300, n_features=200)
    mask = torch.arange(200) // 4
    explain = ExpectedBoCSoR(model, X, y, method=method).attribute_global
    first, *others = (explain(feature_mask=mask).counts for _ in range(4))
    assert all(torch.equal(first, other) for other in others)


def test_refits_on_gpu_match_across_processes():
    _, X, y = make_gpu_problem()

    def explain(X, y):
        return (X[y == 1].mean(0) - X[y == 0].mean(0)) + torch.rand(6, device=X.device)

    local, parallel = (split_half(explain, X, y, n_splits=2, n_jobs=n) for n in (None, 2))
    torch.testing.assert_close(local.correlations, parallel.correlations)


@pytest.mark.parametrize("data_device", ["cpu", DEVICE])
def test_audit_remedies_match_exact_map(data_device):
    """The first features have no gradient, and max pooling needs integrated gradients."""
    torch.manual_seed(0)
    y = torch.arange(40) % 2
    X = torch.randn(40, 4096) + (y[:, None] - 0.5) * torch.randn(4096) / 8
    layers = nn.Unflatten(1, (1, 64, 64)), nn.Conv2d(1, 2, 3, padding=1), nn.MaxPool2d(2)
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 2)).to(DEVICE)
    train_model(network, X.to(DEVICE), y.to(DEVICE), epochs=10)

    def model(x):
        return network(torch.cat([x[:, :4].sign(), x[:, 4:]], dim=1))

    result, exact = (
        ExpectedBoCSoR(model, X.to(data_device), y, method=method).attribute_global()
        for method in ("auto", "exact")
    )
    assert "integrated in" in result.reason
    assert result.counts.device.type == data_device
    assert (result.counts - exact.counts).norm() < 0.25 * exact.counts.norm()
    torch.testing.assert_close(result.counts[:4], exact.counts[:4], atol=1e-3, rtol=1e-2)


@pytest.mark.filterwarnings("ignore:The held-out")  # the classes of this problem overlap
def test_cross_explain_keeps_data_on_device():
    _, X, y = make_gpu_problem(n_rows=90)

    def fit(X, y):
        assert X.device.type == DEVICE
        return train_model(nn.Linear(6, 2).to(DEVICE), X, y)

    local, parallel = (cross_explain(fit, X, y, cv=3, n_jobs=n) for n in (None, 2))
    torch.testing.assert_close(local.importance, parallel.importance)
    assert local.importance["haufe"].device.type == DEVICE


@pytest.mark.filterwarnings("ignore:The held-out")
def test_score_tests_on_gpu_match_cpu():
    _, X, y = make_gpu_problem(n_rows=90)

    def fit(X, y):
        torch.manual_seed(0)
        return train_model(nn.Linear(6, 2).to(X.device), X, y)

    options = {
        "confounds": torch.arange(90.0) % 7,
        "levels": {"set": [0, 0, 1, 1, 2, 2], "cluster": sparse.eye(6, k=1)},
        "n_permutations": 99,
    }
    actual, expected = (cross_explain(fit, X.to(d), y.to(d), **options) for d in (DEVICE, "cpu"))
    for name, test in actual.tests.items():
        assert test.p_fwe.device.type == DEVICE
        other = expected.tests[name]
        torch.testing.assert_close(test.statistic.cpu(), other.statistic, atol=0.02, rtol=0)
        assert (test.levels["set"].p_fwe - other.levels["set"].p_fwe).abs().max() <= 0.02


def test_process_group_without_set_device():
    n_ranks = min(2, torch.cuda.device_count()) if DEVICE == "cuda" else 2
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={n_ranks}"]
    command += [
        "--standalone",
        "--local-addr=127.0.0.1",
        "-m",
        "tests.torch_bocsor.devices.test_cuda",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    run = subprocess.run(
        command, cwd=Path(__file__).parents[3], env=environment,
        capture_output=True, text=True, timeout=120,
    )  # fmt: skip
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("all checks ran") == n_ranks


if __name__ == "__main__":
    device = torch.device(DEVICE, int(os.environ["LOCAL_RANK"]))
    model, X, y = (part.to(device) for part in make_problem())
    torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    method = ExpectedBoCSoR(model, X, y)
    distributed = method.attribute_global(process_group=torch.distributed.group.WORLD)
    torch.testing.assert_close(distributed.counts, method.attribute_global().counts)
    torch.distributed.destroy_process_group()
    print("all checks ran", flush=True)
