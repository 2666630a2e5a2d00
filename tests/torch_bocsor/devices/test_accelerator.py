"""On an emulated accelerator, devices are never mixed and host synchronizations are rare.

The checks run in a subprocess that executes this file.
"""

import copy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import sparse

from tests.torch_bocsor.common import make_problem
from tests.torch_bocsor.devices import accelerator
from torch_bocsor import BoCSoR, ExpectedBoCSoR, Haufe, confirm_model, haufe_importance
from torch_bocsor._bocsor.backends import selection
from torch_bocsor._bocsor.backends.differentiable import TorchBackend


@pytest.mark.skipif(torch.__version__ < "2.10", reason="devices written in Python came with 2.10")
def test_explainers_on_emulated_accelerator():
    command = [sys.executable, "-m", "tests.torch_bocsor.devices.test_accelerator"]
    run = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "all checks ran" in run.stdout


def copy_to_device(model, device):
    model = copy.deepcopy(model)
    for layer in model[::2]:
        for name, values in list(layer.named_parameters()):
            setattr(layer, name, torch.nn.Parameter(values.detach().to(device), False))
    return model


def check_results_match_cpu(device):
    model, X, y = make_problem(n_classes=3, n_features=40)
    device_model = copy_to_device(model, device)
    jobs = [(Haufe, (), {}, {})] + [
        (cls, (y,), {"method": method, "percentile": 60}, {"feature_mask": mask})
        for cls in (BoCSoR, ExpectedBoCSoR)
        for method in ("exact", "dense")  # autograd needs a real device
        for mask in (None, torch.arange(40) // 2, torch.arange(40) // 20)
    ]
    for cls, labels, settings, options in jobs:
        cpu_explainer = cls(model, X, *labels, **settings)
        expected = cpu_explainer.attribute_global(**options)
        for data in X, X.to(device):  # the reference may stay on the CPU
            explainer = cls(device_model, data, *labels, **settings)
            result, local = (
                explainer.attribute_global(**options),
                explainer.attribute(data[:3], **options),
            )
            assert result.importance.device == local.device == data.device
            assert getattr(result, "reason", "") == getattr(expected, "reason", ""), result.reason
            torch.testing.assert_close(result.importance.cpu(), expected.importance)
            torch.testing.assert_close(local.cpu(), cpu_explainer.attribute(X[:3], **options))
    weights = model[0].weight.T
    for name, data in ("X", X), ("Sigma_x", X.T.cov()):
        actual, reference = (
            haufe_importance(weights, **{name: d}).A for d in (data.to(device), data)
        )
        torch.testing.assert_close(actual.cpu(), reference)


def check_regression_matches_cpu(device):
    def predict(x):
        return x[:, 0] + x[:, 1] * x[:, 2]

    X = make_problem()[1]
    for cls in BoCSoR, ExpectedBoCSoR:
        expected, actual = (
            cls(predict, data, task="regression", percentile=60).attribute_global().counts
            for data in (X, X.to(device))
        )
        torch.testing.assert_close(actual.cpu(), expected)


def check_audit_matches_cpu(device):
    """Run every step of the audit. The gradient is written out, as autograd needs a real device."""
    torch.manual_seed(0)
    y = torch.arange(24) % 2
    X = torch.randn(24, 1500, dtype=torch.float64) + y[:, None] - 0.5

    def model(x):
        jumps = x[:, :3].sign().sum(dim=1) + 20 * x[:, 3].sign()
        return (x[:, 3:] + (3 * x[:, 3:]).sin()).sum(dim=1) + jumps

    def differentiate(backend, inputs, points):
        signs = (points.counterfactual_class - points.original_class)[:, None]
        gradients = torch.nn.functional.pad(1 + 3 * (3 * inputs[:, 3:]).cos(), (3, 0)) * signs
        return backend.reference.transform.to_scores(model(inputs)[:, None]), gradients

    with (
        mock.patch.object(TorchBackend, "_differentiate_inputs", differentiate),
        mock.patch.multiple(selection, GRADIENT_SETUP_SECONDS=0, _SCORING_SECONDS=0),
        mock.patch.object(selection, "MAX_ERROR_PER_SECOND", 1e9),
    ):
        for cls, method, mask in [
            (ExpectedBoCSoR, "auto", None),
            (BoCSoR, "gradient", torch.arange(1500) // 2),
        ]:
            expected, result = (
                cls(model, data, y, percentile=100, method=method).attribute_global(
                    feature_mask=mask, keep_rows=True
                )
                for data in (X, X.to(device))
            )
            assert result.reason == expected.reason
            assert "swapped exactly" in result.reason, result.reason
            assert ("integrated" in result.reason) == (method == "auto"), result.reason
            torch.testing.assert_close(result.scores.cpu(), expected.scores)


def check_score_tests_match_cpu(device):
    for class_count, options in [(2, {}), (3, {"groups": np.arange(60) // 2})]:
        model, X, y = make_problem(60, 20, class_count)
        options |= {
            "confounds": X[:, 0].numpy() if options else None,
            "levels": {"set": np.arange(20) // 5, "cluster": sparse.eye(20, k=1)},
            "n_permutations": 19,
        }
        expected = confirm_model(model, X, y, **options)
        actual = confirm_model(copy_to_device(model, device), X.to(device), y, **options)
        curves = (study.compute_deletion_curves([0.2]).scores for study in (actual, expected))
        np.testing.assert_allclose(*curves)
        for name, test in actual.tests.items():
            assert test.p_fwe.device == device
            torch.testing.assert_close(test.p_fwe.cpu(), expected.tests[name].p_fwe)
            for level, table in test.levels.items():
                np.testing.assert_allclose(table.p_fwe, expected.tests[name].levels[level].p_fwe)


def check_device_without_float64(device, mode):
    """Emulate a device without float64, such as Apple's MPS."""
    model, X, y = make_problem(n_features=40)
    device_model, ages = copy_to_device(model.float(), device), X[:, :1].clone()

    def compute_maps(model, data):
        def forward(x, age):
            return model(x) + age.float()

        options = {"additional_forward_args": ages}
        return [
            Haufe(forward, X).attribute_global(**options).patterns,
            Haufe(forward, X).attribute(X, **options),
            ExpectedBoCSoR(forward, X, y).attribute_global(**options).importance,
            haufe_importance(X[:2].T.numpy(), X=data).A.cpu().double(),
        ]

    expected = compute_maps(model, X.float())
    mode.has_float64 = False
    with mock.patch(
        "torch_bocsor._data.tensors.supports_float64", lambda device: device.type == "cpu"
    ):
        torch.testing.assert_close(
            compute_maps(device_model, X.float().to(device)), expected, atol=1e-4, rtol=1e-3
        )
    mode.has_float64 = True


def check_host_sync_count(device, mode):
    def count_syncs(n_features, method):
        model, X, y = make_problem(n_features=n_features)
        explainer = ExpectedBoCSoR(
            copy_to_device(model, device), X.to(device), y, method=method, k=1, steps=1
        )
        before, calls = mode.n_syncs, []
        explainer.forward_func.register_forward_hook(lambda *_: calls.append(1))
        explainer.attribute_global(perturbations_per_eval=20)
        return mode.n_syncs - before, len(calls)

    # Between runs of 32 batches, the dense backend reads which swaps differ and any NaN.
    for method, per_32_batches in ("exact", 0), ("dense", 2):
        (few_syncs, few_calls), (many_syncs, many_calls) = (
            count_syncs(20, method),
            count_syncs(400, method),
        )
        print(
            f"{method}: {few_syncs} syncs in {few_calls} model calls, {many_syncs} in {many_calls}"
        )
        assert many_calls > 10 * few_calls
        assert few_syncs <= 45
        assert many_syncs - few_syncs <= per_32_batches * many_calls / 32


if __name__ == "__main__":
    device = accelerator.register_device()
    with accelerator.AcceleratorMode() as mode, accelerator.ConstructorMode():
        check_results_match_cpu(device)
        check_regression_matches_cpu(device)
        check_audit_matches_cpu(device)
        check_score_tests_match_cpu(device)
        check_device_without_float64(device, mode)
        check_host_sync_count(device, mode)
    print("all checks ran")
