"""Models run in eval mode, and the caller's modules and tensors are restored afterwards."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

from tests.torch_bocsor.common import EXPLAINER_CLASSES, make_explainer, make_problem
from tests.torch_bocsor.zoo import MODEL_ZOO
from torch_bocsor import ExpectedBoCSoR, Haufe

EVERY_EXPLAINER = pytest.mark.parametrize("cls", EXPLAINER_CLASSES)
MODEL, X, Y = make_problem()


class CallableWrapper:
    def __init__(self, model):
        self.model = model

    def __call__(self, x):
        return self.model(x)


@EVERY_EXPLAINER
@pytest.mark.parametrize(
    "wrap",
    [CallableWrapper, lambda m: m.forward, lambda m: lambda x: m(x), lambda m: partial(m.forward)],
)
def test_evaluation_mode_finds_wrapped_modules(cls, wrap):
    model, data, _ = MODEL_ZOO["MLP"].build()
    model[3].eval()  # a mix of training and eval modes must be restored
    original, y = copy.deepcopy(model), MODEL_ZOO["MLP"].y
    result = make_explainer(cls, wrap(model), data, y, percentile=100).attribute_global()
    assert [m.training for m in model.modules()] == [m.training for m in original.modules()]
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    expected = make_explainer(cls, original.eval(), data, y, percentile=100).attribute_global()
    assert torch.equal(result.importance, expected.importance)


@EVERY_EXPLAINER
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("n_calls", [1, 4, 7])
def test_evaluation_mode_restores_state_on_error(cls, error, n_calls):
    model, data, _ = MODEL_ZOO["MLP"].build()
    model.register_buffer("calls", torch.zeros(()))

    def count_calls(module, *_):
        module.calls += 1
        if module.calls >= n_calls:
            raise error

    model.register_forward_hook(count_calls)
    with pytest.raises(error):
        make_explainer(cls, model, data).attribute_global()
    assert model.calls == 0
    assert all(module.training for module in model.modules())
    assert torch.is_grad_enabled()
    assert not nn.modules.module._global_forward_pre_hooks
    assert len(model._forward_hooks) == 1


@EVERY_EXPLAINER
def test_in_place_model_preserves_caller_tensors(cls):
    def forward_in_place(x, per_row, shared):
        return MODEL(x.mul_(2).add_(per_row.mul_(0.1))) * shared.clamp_(max=1)

    def forward_on_copies(x, per_row, shared):
        return forward_in_place(x.clone(), per_row.clone(), shared.clone())

    data, forward_args = X.clone(), (X.flip(0), torch.tensor([3.0]))
    actual, expected = (
        make_explainer(cls, f, data, Y) for f in (forward_in_place, forward_on_copies)
    )
    scores = actual.attribute(data, additional_forward_args=forward_args)
    torch.testing.assert_close(
        (data, *forward_args), (X, X.flip(0), torch.tensor([3.0])), rtol=0, atol=0
    )
    assert torch.equal(scores, expected.attribute(data, additional_forward_args=forward_args))


def test_evaluation_mode_is_thread_safe():
    model, data, _ = MODEL_ZOO["MLP"].build()
    expected = [cls(model, data).attribute_global().importance for cls in (ExpectedBoCSoR, Haufe)]
    barrier, first_done = threading.Barrier(3), threading.Event()

    def explain(cls):
        waited = []

        def forward(x):
            if not waited:
                waited.append(barrier.wait(20))
                barrier.wait(20)
                if cls is Haufe:
                    first_done.wait(20)
            return model(x)

        result = cls(forward, data).attribute_global()
        first_done.set()
        return result.importance

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(explain, (ExpectedBoCSoR, Haufe))
        barrier.wait(20)
        training_module = nn.Dropout()
        dropped = training_module(torch.ones(100))
        barrier.wait(20)
        torch.testing.assert_close(list(results), expected)
    assert not dropped.all()
    assert all(module.training for module in model.modules())
