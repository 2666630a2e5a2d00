"""Invalid models, data and arguments raise errors that name the cause."""

import numpy as np
import pandas as pd
import pytest
import torch

from tests.torch_bocsor.common import EXPLAINER_CLASSES, make_explainer, make_problem
from torch_bocsor import BoCSoR, ExpectedBoCSoR, compare

EVERY_EXPLAINER = pytest.mark.parametrize("cls", EXPLAINER_CLASSES)
MODEL, X, Y = make_problem()


def copy_with_value(value):
    data = X.clone()
    data[[3, 17], 4] = value
    return data


@EVERY_EXPLAINER
@pytest.mark.parametrize(
    ("model", "data", "error", "message"),
    [
        (MODEL, copy_with_value(np.nan), ValueError, r"rows \[3, 17\], at features \[4\]"),
        (MODEL, copy_with_value(np.inf), ValueError, "NaN or infinite"),
        (MODEL, np.ma.masked_equal(copy_with_value(99).numpy(), 99), ValueError, r"rows \[3, 17\]"),
        (MODEL, torch.utils.data.TensorDataset(X, Y), TypeError, "Stack its rows"),
        (MODEL, X[:0], ValueError, "empty|two rows"),
        (MODEL, (X, X[:5]), ValueError, r"\[40, 5\] rows"),
        (MODEL, (X, Y), TypeError, "additional_forward_args"),
        (MODEL, pd.DataFrame(X.numpy()).assign(subject="s1"), TypeError, "column of text"),
        ("model.pt", X, TypeError, "must be callable"),
        (lambda x: MODEL(x) * torch.nan, X, ValueError, "returned NaN"),
        (lambda x: MODEL(x) + (x[:, :1] - X[:, 0].min() - 1e-6).log(), X, ValueError, "NaN"),
        (lambda x: (MODEL(x), x), X, TypeError, r"returned a tuple.*lambda \*x: model\(\*x\)\[0\]"),
        (lambda x: MODEL(x).sum(), X, ValueError, "one row of outputs per input row"),
        (lambda x: x.view(-1, 2, 3), X, ValueError, "one column per class"),
        (lambda x: (2 * x[:, 0].abs()).long(), X, ValueError, "returns class indices"),
        (
            lambda x: MODEL(x + torch.randn_like(x)),
            X,
            ValueError,
            "not deterministic: two calls on the same batch differ by up to",
        ),
        (lambda x: MODEL(x - x.mean(0)), X, ValueError, "other rows of its batch"),
        (lambda x: MODEL(x).softmax(0), X, ValueError, "other rows of its batch"),
        (lambda x: MODEL(x.cumsum(0)), X, ValueError, "other rows of its batch"),
        (lambda x: MODEL(x) / len(x), X, ValueError, "other rows of its batch"),
        (MODEL, X[:, :4], RuntimeError, r"batch of rows of shape \(4,\)"),
    ],
)
def test_explainers_reject_invalid_model_or_data(cls, model, data, error, message):
    with pytest.raises(error, match=message):
        make_explainer(cls, model, data, Y).attribute_global()


@pytest.mark.parametrize(
    ("settings", "call_options", "message"),
    [
        ({"labels": Y * 0}, {}, "one class only"),
        ({"labels": Y + 1}, {}, r"`labels` holds \[2\], but the model's classes are 0 to 1"),
        ({"labels": 2 * Y - 1}, {}, r"`labels` holds \[-1\]"),
        ({"labels": Y[:-1]}, {}, r"shape \(39,\), but the data has 40 rows"),
        ({"labels": Y / 2}, {}, "indices of the model's output columns"),
        ({"labels": ["face", "house"] * 20}, {}, r"\[face, house\]"),
        ({"labels": 1 - MODEL(X).argmax(1)}, {}, "predicts none of the boundary rows as labelled"),
        ({"k": 0}, {}, "`k` must be"),
        ({"steps": 2.5}, {}, "`steps` must be"),
        ({"percentile": 101}, {}, "`percentile` must"),
        ({"method": "quick"}, {}, "`method` must be one of"),
        ({}, {"original": 1, "counterfactual": 1}, "both 1"),
        ({}, {"original": 5}, r"`original` names classes \[5\]"),
        ({}, {"feature_mask": torch.arange(5)}, r"`feature_mask` has shape \(5,\)"),
        ({}, {"feature_mask": torch.full((6,), 0.5)}, "integer group ids"),
        ({}, {"feature_mask": (torch.arange(6),) * 2}, "one mask per input"),
        ({}, {"perturbations_per_eval": 0}, "`perturbations_per_eval` must be"),
        ({}, {"additional_forward_args": Y}, "needs `labels`.*functools.partial"),
    ],
)
def test_bocsor_rejects_invalid_arguments(settings, call_options, message):
    with pytest.raises(ValueError, match=message):
        BoCSoR(MODEL, X, **settings).attribute_global(**call_options)


@EVERY_EXPLAINER
@pytest.mark.parametrize(
    ("inputs", "target", "message"),
    [
        (X[0], None, r"single row as `x\[None\]`"),
        (copy_with_value(np.nan), None, r"`inputs` holds NaN"),
        (X, 2, r"`target` holds \[2\]"),
        (X, [0, 1], "`target` has 2 entries, but `inputs` has 40 rows"),
        (pd.DataFrame(X.numpy(), columns=list("abcdeg")), None, r"missing: \[f\]; unknown: \[g\]"),
    ],
)
def test_attribute_rejects_invalid_inputs_or_target(cls, inputs, target, message):
    reference = pd.DataFrame(X.numpy(), columns=list("abcdef"))
    with pytest.raises(ValueError, match=message):
        make_explainer(cls, MODEL, reference, Y).attribute(inputs, target)


@pytest.mark.filterwarnings("ignore:The map relies on only")
def test_bocsor_warns_on_inverted_labels():
    labels = 1 - MODEL(X).argmax(1)
    labels[:4] = 1 - labels[:4]
    with pytest.warns(UserWarning, match="only 10% of `labels`, far below chance"):
        ExpectedBoCSoR(MODEL, X, labels, k=20).attribute_global()


def test_compare_rejects_class_index_outputs():
    with pytest.raises(ValueError, match="returns class indices"):
        compare(lambda x: (2 * x[:, 0].abs()).long(), X, Y, ["feature_ablation"])


def test_bocsor_rejects_single_class_predictions():
    with pytest.raises(ValueError, match="predicts one class only"):
        BoCSoR(lambda x: x.sum(1) + 100, X).attribute_global()


@pytest.mark.parametrize("method", ["exact", "dense", "gradient"])
def test_bocsor_rejects_nan_after_swap(method):
    def model(x):
        return x.sum(1) - 1 + 0 * (0.1 - (x @ x.new_ones(2).cumsum(0).sub(1.5)).abs()).sqrt()

    corners = torch.tensor([[0.0, 0.0], [1.0, 1.0]])
    with pytest.raises(ValueError, match="NaN for a point between two rows, or after a swap"):
        ExpectedBoCSoR(model, corners, method=method).attribute_global()


def test_slow_dense_run_warns(monkeypatch):
    monkeypatch.setattr("torch_bocsor._bocsor.backends.selection.MIN_WARNING_SECONDS", 0)
    with pytest.warns(UserWarning, match='240 swaps .* will take about .*method="auto"'):
        ExpectedBoCSoR(MODEL, X, method="dense").attribute_global()
