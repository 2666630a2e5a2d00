"""Every architecture of the zoo, through all three explainers, on every device."""

import copy

import numpy as np
import pytest
import torch

from tests.torch_bocsor import oracle
from tests.torch_bocsor.common import EXPLAINER_CLASSES, make_explainer
from tests.torch_bocsor.zoo import MODEL_ZOO, N_ROWS
from torch_bocsor import ExpectedBoCSoR, Haufe

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
REQUIRES_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=REQUIRES_CUDA)]
OPTIONS = {"percentile": 50, "k": 2, "steps": 10}


def flatten_to_numpy(maps, start_dim=0):
    parts = maps if isinstance(maps, tuple) else (maps,)
    return torch.cat([part.flatten(start_dim) for part in parts], dim=-1).cpu().numpy()


def build_flat_model(case):
    model, X, forward_args = case.build()
    shapes = [torch.Size(shape) for shape in case.shapes]

    def forward(rows):
        parts = rows.split([shape.numel() for shape in shapes], dim=1)
        inputs = [part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]
        with torch.compiler.set_stance("force_eager"):
            return model.eval()(*inputs, *(forward_args or ()))

    return forward, flatten_to_numpy(X, start_dim=1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cls", EXPLAINER_CLASSES)
@pytest.mark.parametrize("name", MODEL_ZOO)
def test_zoo_matches_oracle_and_preserves_model(name, cls, device):
    case = MODEL_ZOO[name]
    model, X, forward_args = case.build(device)
    state, gradients = (
        copy.deepcopy(model.state_dict()),
        [p.grad.clone() for p in model.parameters()],
    )
    options = {"additional_forward_args": forward_args}
    options |= {} if cls is Haufe else {"feature_mask": case.mask}
    with torch.device("meta"):  # a tensor created without a device has no values on "meta"
        explainer = make_explainer(cls, model, X, case.y, **OPTIONS)
        result, local = explainer.attribute_global(**options), explainer.attribute(X, **options)

    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in model.parameters()], gradients, rtol=0, atol=0)
    assert flatten_to_numpy(local, start_dim=1).shape == flatten_to_numpy(X, start_dim=1).shape
    assert (local[0] if isinstance(local, tuple) else local).device.type == device

    forward, rows = build_flat_model(case)
    logits = oracle.make_logit_function(forward)
    if cls is Haufe:
        margins = np.array([np.diff(logits(row))[0] for row in rows])
        slopes = np.polyfit(margins, rows, 1)[0]
        np.testing.assert_allclose(
            flatten_to_numpy(result.patterns, start_dim=1)[-1], slopes, atol=1e-6
        )
    else:
        groups = None if case.mask is None else case.mask.flatten().numpy()
        expected = oracle.explain_all_pairs(
            logits, rows, case.y, groups=groups, partners=explainer.partners, **OPTIONS
        )
        scores = (
            expected.expected_scores.clip(-1, 1)
            if cls is ExpectedBoCSoR
            else expected.binary_scores
        )
        np.testing.assert_allclose(flatten_to_numpy(result.counts), scores.sum(axis=0), atol=1e-6)
        assert result.path == case.path, result.reason


@pytest.mark.filterwarnings("ignore:The gradient predicts")  # with few features, swaps are large
@pytest.mark.parametrize("name", MODEL_ZOO)
def test_zoo_gradient_method_leaves_no_gradients(name):
    case = MODEL_ZOO[name]
    model, X, forward_args = case.build()
    model.zero_grad()
    options = {"additional_forward_args": forward_args, "feature_mask": case.mask}
    exact = ExpectedBoCSoR(model, X, case.y).attribute_global(**options)
    with torch.device("meta"), torch.no_grad():
        approximate = ExpectedBoCSoR(model, X, case.y, method="gradient").attribute_global(
            **options
        )
    assert (
        np.corrcoef(flatten_to_numpy(exact.importance), flatten_to_numpy(approximate.importance))[
            0, 1
        ]
        > 0.95
    )
    assert all(p.grad is None for p in model.parameters())
    assert len(approximate.boundary_indices) <= N_ROWS
