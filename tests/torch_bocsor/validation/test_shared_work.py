"""The methods of a fold share one probe, one set of predictions and the study's distances."""

import pytest
import torch

from tests.torch_bocsor.common import make_mlp, make_problem, train_model
from torch_bocsor import ExpectedBoCSoR, Haufe, cross_explain
from torch_bocsor._bocsor.neighbors import distances
from torch_bocsor._model import runner


def fit_mlp(X, y):
    return train_model(make_mlp(X.shape[1], int(y.max()) + 1), X, y, epochs=20)


def record_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_cross_explain_probes_once_per_fold(monkeypatch):
    _, X, y = make_problem(60, 10)
    probes = record_calls(monkeypatch, runner, "probe_model")
    tiles = record_calls(monkeypatch, distances, "_compute_tile")
    cross_explain(fit_mlp, X, y, ["expected_bocsor", "haufe", "integrated_gradients"], cv=3)
    assert (len(probes), len(tiles)) == (3, 1)


@pytest.mark.parametrize("n_permutations", [0, 19])
@pytest.mark.parametrize("class_count", [2, 3])
def test_shared_work_matches_separate_explainers(class_count, n_permutations):
    _, X, y = make_problem(60, 10, class_count)
    separate = {
        "expected_bocsor": ExpectedBoCSoR,
        "haufe": lambda model, inputs, labels: Haufe(model, inputs, outputs="classes"),
    }
    study, expected = (
        cross_explain(
            fit_mlp, X, y, methods, cv=2, n_permutations=n_permutations, inference="refit"
        )
        for methods in (None, separate)
    )
    torch.testing.assert_close(study.folds, expected.folds)
    for name, test in study.tests.items():
        torch.testing.assert_close(test.null_maxima, expected.tests[name].null_maxima)
