"""The affine-prefix backend applies however a prefix is written, and only where it is exact."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.torch_bocsor.common import assert_matches_oracle
from torch_bocsor import ExpectedBoCSoR

P, H = 16, 5
_rng = np.random.default_rng(0)


def draw_normal(*shape):
    return torch.from_numpy(_rng.normal(size=shape))


X, W, V, BIAS, HEAD = (
    draw_normal(30, P),
    draw_normal(H, P),
    draw_normal(H, P),
    draw_normal(H),
    draw_normal(H),
)
MEAN, SPREAD, PCA, BIG = (
    draw_normal(P),
    draw_normal(P).abs() + 0.5,
    draw_normal(P, P),
    draw_normal(H, P + 2),
)
ROW, COLUMN = torch.triu_indices(4, 4, 1)
KEEP = torch.arange(P) % 3 > 0


def to_square(x):
    return x.view(len(x), 4, 4)


def apply_layer(x):
    return F.linear(x, W[:, : x.shape[1]], BIAS)


def make_normalized_layer():
    layer = nn.Linear(P, H).double()
    return nn.utils.parametrizations.weight_norm(layer)


AFFINE = {
    "F.linear": apply_layer,
    "matmul": lambda x: x @ W.T + BIAS,
    "transposed": lambda x: (W @ x.T).T,
    "einsum": lambda x: torch.einsum("nij,hij->nh", to_square(x), to_square(W)),
    "tensordot": lambda x: torch.tensordot(to_square(x), to_square(W), dims=([1, 2], [1, 2])),
    "addmm": lambda x: torch.addmm(BIAS, x, W.T, alpha=2, beta=0.5),
    "sum": lambda x: (x[:, None] * W).sum(-1),
    "full convolution": lambda x: F.conv2d(to_square(x)[:, None], to_square(W)[:, None]).flatten(1),
    "standardised": lambda x: apply_layer((x - MEAN) / SPREAD),
    "negated": lambda x: apply_layer(1 - 2 * -x),
    "batch norm": lambda x: apply_layer(F.batch_norm(x, MEAN, SPREAD)),
    "dropout": lambda x: apply_layer(F.dropout(x, training=False)),
    "centred rows": lambda x: apply_layer(x - x.mean(1, keepdim=True)),
    "triangle": lambda x: apply_layer(to_square(x)[:, ROW, COLUMN]),
    "fresh indices": lambda x: apply_layer(to_square(x)[(slice(None), *torch.tril_indices(4, 4))]),
    "triu": lambda x: apply_layer(to_square(x).triu(1).flatten(1)),
    "symmetrised": lambda x: apply_layer(((to_square(x) + to_square(x).mT) / 2).flatten(1)),
    "boolean mask": lambda x: apply_layer(x[:, KEEP]),
    "masked": lambda x: apply_layer(x.masked_fill(KEEP, 0) + torch.where(KEEP, x, 0) * 2),
    "masked weights": lambda x: F.linear(x, W * KEEP),
    "weight norm": make_normalized_layer(),
    "PCA": lambda x: apply_layer((x - MEAN) @ PCA[:, :7]),
    "pooled": lambda x: apply_layer(F.avg_pool1d(x[:, None], 2).squeeze(1)),
    "channel axis": lambda x: F.linear(x[:, None], W, BIAS)[:, 0],
    "cast": lambda x: apply_layer(x.to(W.device, copy=True).detach().contiguous()),
    "two branches": lambda x: apply_layer(x).tanh() + F.linear(x, V).relu_(),
    "einsum, weights first": lambda x: torch.einsum("hp,np->nh", W, x),
    "standardised in place": lambda x: apply_layer(x.sub_(MEAN).div_(SPREAD)),
    "expanded constants": lambda x: apply_layer(x * SPREAD.expand_as(x)) + x.new_zeros(len(x), H),
    "gathered": lambda x: apply_layer(x.gather(1, ROW.expand(len(x), -1))),
    "flipped and padded": lambda x: apply_layer(F.pad(x.flip(1), (1, -1), value=2.0)),
    "adaptively pooled": lambda x: apply_layer(F.adaptive_avg_pool1d(x[:, None], 5).flatten(1)),
    "inference mode": torch.inference_mode()(
        lambda x: apply_layer(to_square(x / SPREAD.exp()).flatten(1))
    ),
    "split": lambda x: sum(apply_layer(part).sin() for part in x.chunk(2, dim=1)),
    "stacked": lambda x: apply_layer(torch.stack(to_square(x).unbind(1)[:3], dim=2).flatten(1)),
    "joined columns": lambda x: F.linear(torch.cat([apply_layer(x)[:, :2].tanh(), x], 1), BIG),
    "linear skip": lambda x: apply_layer(x).relu() + F.linear(x, V),
}


def write_through_view(x):
    x[:, 3].clamp_(max=0.3)
    return x


def write_through_numpy(x):
    array = x.numpy()
    array[:, 2] = np.abs(array[:, 2])
    return x


def replace_data(x):
    x.data = x.data * SPREAD
    return x


def swallow_errors(x):
    try:
        return x.abs()
    except Exception:
        return x


def write_after_aliasing(x):
    view = x.view(-1, P)
    x *= 3
    return view


def write_to_a_copy(x):
    strided = to_square(x).mT * 2
    strided.contiguous().mul_(3)
    return strided.flatten(1)


class ClampingLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x.clamp(min=-1))


def make_hooked_layer():
    layer = nn.Linear(P, P).double()
    layer.register_forward_pre_hook(lambda _, args: args[0].tanh())
    return layer


NOT_AFFINE = {
    "rare clamp": lambda x: x.clamp(max=2.2),
    "one odd feature": lambda x: torch.cat([x[:, :1] ** 2, x[:, 1:]], dim=1),
    "row normalisation": F.normalize,
    "layer norm": lambda x: F.layer_norm(x, [P]),
    "gate": lambda x: x * (x @ PCA).sigmoid(),
    "scalar gate": lambda x: x * apply_layer(x)[:, :1].sigmoid(),
    "skip connection": lambda x: x + (x @ PCA).tanh(),
    "product": lambda x: x * x.flip(1),
    "reciprocal": lambda x: SPREAD / (x + 9),
    "rounding": lambda x: torch.div(x, 0.3, rounding_mode="floor"),
    "integer cast": lambda x: (3 * x).long().double(),
    "write through a view": write_through_view,
    "write through NumPy": write_through_numpy,
    "write to an alias": write_after_aliasing,
    "write to a transpose": lambda x: (x.T.mul_(2), x)[1],
    "write to data": lambda x: (x.data.mul_(2), x)[1],
    "write to a copy": write_to_a_copy,
    "replaced data": replace_data,
    "round trip through NumPy": lambda x: torch.from_numpy(np.tanh(np.asarray(x))),
    "round trip through a list": lambda x: x.new_tensor(x.tolist()).abs(),
    "swallowed error": swallow_errors,
    "row by row": lambda x: torch.stack([row.abs() for row in x]),
    "subclassed layer": ClampingLinear(P, P).double(),
    "hook": make_hooked_layer(),
}


def compare_with_oracle(hidden_layer):
    def compute_score(x):
        return torch.asinh(hidden_layer(x)) @ HEAD

    with torch.no_grad():
        median = compute_score(X.clone()).quantile(0.5)
        y = (compute_score(X.clone()) > median).long()
    data = X.clone()
    result = assert_matches_oracle(
        lambda x: compute_score(x) - median, data, y, percentile=60, steps=6
    )
    assert torch.equal(data, X)
    return result


@pytest.mark.parametrize("name", AFFINE)
def test_affine_prefix_selects_fast_path(name):
    result = compare_with_oracle(AFFINE[name])
    assert result.path == "fast", result.reason


@pytest.mark.parametrize("name", NOT_AFFINE)
def test_non_affine_prefix_selects_dense_path(name, monkeypatch):
    monkeypatch.setattr(
        "torch_bocsor._bocsor.backends.affine_prefix.are_outputs_close", lambda *_, **__: True
    )  # test the trace alone
    assert compare_with_oracle(lambda x: apply_layer(NOT_AFFINE[name](x))).path == "dense"


SAME_SHAPE = [
    *NOT_AFFINE.values(),
    *[
        lambda x: (x - MEAN) / SPREAD,
        lambda x: to_square(x).mT.flatten(1),
        lambda x: x[:, torch.arange(P).roll(3)],
        lambda x: torch.cat([x[:, 9:], x[:, :9]], dim=1),
        lambda x: x @ PCA / 4,
        lambda x: x.mul_(SPREAD),
        lambda x: x + x.mean(1, keepdim=True),
    ]
    * 6,
]


@pytest.mark.parametrize("seed", range(40))
def test_composed_models_match_oracle(seed):
    rng = np.random.default_rng(seed)
    prefix = [SAME_SHAPE[i] for i in rng.integers(len(SAME_SHAPE), size=rng.integers(1, 4))]
    layer = list(AFFINE.values())[rng.integers(len(AFFINE))]

    def model(x):
        for operation in prefix:
            x = operation(x).contiguous()
        return layer(x)

    compare_with_oracle(model)


def test_fallback_on_swap_dependent_branch():
    corners = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
    difference = corners.new_tensor([1.0, -1.0])

    def model(x):
        score, differs = x.sum(1) - 1.1, (x @ difference).abs() > 0.1
        return torch.where(differs, x[:, 0].square() - 0.1, score) if differs.any() else score

    result = assert_matches_oracle(model, corners, torch.tensor([0, 1]))
    assert result.path == "dense"


def test_fallback_on_swap_dependent_weights(monkeypatch):
    monkeypatch.setattr(
        "torch_bocsor._bocsor.backends.affine_prefix.are_outputs_close", lambda *_, **__: True
    )  # disable the second guard
    corners = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
    difference = corners.new_tensor([1.0, -1.0])

    def model(x):
        differs = (x @ difference).abs() > 0.1
        weight = torch.tensor([1.0 + 3 * bool(differs.any()), 1.0]).double()
        return torch.where(differs, x @ weight, x.sum(1)) - 1.1

    result = assert_matches_oracle(model, corners, torch.tensor([0, 1]))
    assert "change from call to call" in result.reason


def test_concatenated_covariates_keep_fast_path():
    def model(x, covariates):
        return F.linear(torch.cat([x, covariates], dim=1), BIG).tanh() @ HEAD

    covariates = X[:, :2].flip(0)
    y = model(X, covariates) > 0
    fast, dense = (
        ExpectedBoCSoR(model, X, y, method=method).attribute_global(
            additional_forward_args=covariates
        )
        for method in ("exact", "dense")
    )
    assert fast.path == "fast"
    torch.testing.assert_close(fast.counts, dense.counts)


def test_tuple_inputs_keep_fast_path():
    def model(left, right):
        return (apply_layer(left.flatten(1)).tanh() + F.linear(right, V[:, :4])) @ HEAD

    parts = to_square(X)[:, :3], X[:, 12:]
    result = ExpectedBoCSoR(model, parts).attribute_global()
    whole = ExpectedBoCSoR(lambda x: model(x[:, :12], x[:, 12:]), X, method="dense")
    assert result.path == "fast"
    joined = torch.cat([part.flatten() for part in result.importance])
    torch.testing.assert_close(joined, whole.attribute_global().importance)
