"""Neither the precision of a model nor its functional dropout changes its map."""

import copy

import nibabel as nib
import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn
from torch.nn import functional as F

from tests.torch_bocsor.common import EXPLAINER_CLASSES, make_explainer, make_problem
from tests.torch_bocsor.zoo import MODEL_ZOO
from torch_bocsor import ExpectedBoCSoR, Haufe, compare, from_estimator

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
MODEL, X, Y = make_problem(n_rows=60, n_features=40, n_classes=3)
EVERY_EXPLAINER = pytest.mark.parametrize("cls", EXPLAINER_CLASSES)


def assert_same_map(cls, model, data, expected_model, expected_data, **options):
    actual, expected = (
        make_explainer(cls, f, x, Y, percentile=100, **options).attribute_global()
        for f, x in ((model, data), (expected_model, expected_data))
    )
    torch.testing.assert_close(
        actual.importance.double(), expected.importance, rtol=1e-3, atol=1e-6
    )
    return actual


@EVERY_EXPLAINER
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("in_closure", [False, True])
def test_half_precision_weights_match_float32(cls, dtype, in_closure):
    model, X, y = make_problem(n_features=60)
    half, X = model.to(dtype), X.to(dtype)
    forward = (lambda x: half(x.to(dtype)).float()) if in_closure else half
    actual = make_explainer(cls, forward, X, y, percentile=100).attribute_global()
    expected = make_explainer(cls, copy.deepcopy(half).float(), X.float(), y, percentile=100)
    torch.testing.assert_close(actual.importance, expected.attribute_global().importance)
    assert half[0].weight.dtype == dtype


def test_half_precision_only_model_warns():
    model, X, _ = MODEL_ZOO["LSTM"].build()
    with pytest.warns(UserWarning, match="runs only in torch.bfloat16"):
        Haufe(model.bfloat16(), X).attribute_global()


@EVERY_EXPLAINER
def test_autocast_and_bfloat16_kernels_are_disabled(cls, request):
    model, X, y = make_problem(n_features=40)
    explainer = make_explainer(cls, model.float(), X.float(), y, percentile=100)
    expected = explainer.attribute_global().importance
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    request.addfinalizer(lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "none"))
    precisions = set()
    model.register_forward_hook(
        lambda *_: precisions.add(torch.backends.mkldnn.matmul.fp32_precision)
    )
    with torch.autocast("cpu"), torch.inference_mode():
        assert torch.equal(explainer.attribute_global().importance, expected)
        assert torch.is_autocast_enabled("cpu")
    assert (precisions, torch.backends.mkldnn.matmul.fp32_precision) == ({"ieee"}, "bf16")


@EVERY_EXPLAINER
@pytest.mark.parametrize("weights", [torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", ["float32", "float64", ">i2", "int64"])
def test_input_dtype_may_differ_from_weights(cls, weights, dtype):
    model, X, y = make_problem()
    X = (10 * X).round()
    expected = make_explainer(cls, model, X, y, percentile=100).attribute_global().importance
    layers = nn.ModuleList(model.to(weights))
    data = X.numpy().astype(dtype)[:, ::-1].copy()[:, ::-1]  # with a negative stride
    actual = make_explainer(
        cls, lambda x: nn.Sequential(*layers)(x), data, y.numpy(), percentile=100
    )
    np.testing.assert_allclose(actual.attribute_global().importance, expected, atol=1e-4)


@EVERY_EXPLAINER
@pytest.mark.parametrize("method", ["exact", "dense"])
@pytest.mark.parametrize("offset", [1e3, 1.6e6])
@pytest.mark.parametrize(
    "activation", [lambda z: z, lambda z: z.softmax(1)], ids=["logits", "softmax"]
)
def test_large_score_offset_preserves_map(cls, method, offset, activation):
    model = copy.deepcopy(MODEL).float()
    shift = torch.tensor(offset)
    float64_model = copy.deepcopy(model).double()
    assert_same_map(
        cls,
        lambda x: activation(model(x) + shift),
        X.float(),
        float64_model,
        X.float().double(),
        method=method,
    )


def test_float64_upcast_covers_factory_tensors():
    model = copy.deepcopy(MODEL).float()

    def forward(x):
        scores = torch.full((len(x), 3), 1e6)
        scores += model(x)
        return scores

    assert_same_map(Haufe, forward, X.float(), copy.deepcopy(model).double(), X.float().double())


def test_float64_upcast_recovers_saturated_sigmoid():
    data = X.float()
    weight = 30 / data[:, 0].max()
    assert (weight * data[:, 0]).sigmoid().max() == 1
    actual, expected = (
        Haufe(lambda x, activation=activation: activation(weight * x[:, 0]), data)
        .attribute_global()
        .patterns
        for activation in (torch.sigmoid, torch.clone)
    )
    torch.testing.assert_close(actual, expected)


def test_float32_model_stays_in_float32():
    model, dtypes = copy.deepcopy(MODEL).float(), []
    ExpectedBoCSoR(lambda x: dtypes.append(x.dtype) or model(x), X.float(), Y).attribute_global()
    assert dtypes.count(torch.float64) == 1  # the probe's one call


def test_float32_haxby_voxels_match_float64(real_data):
    bold, mask = (nib.load(real_data / f"haxby/{n}.nii.gz").get_fdata() for n in ("bold", "mask"))
    labels = np.loadtxt(real_data / "haxby/attributes_literal.txt", str, usecols=0)
    voxels, labels = bold[mask > 0].T[labels != "rest"][::3], labels[labels != "rest"][::3]
    forward = from_estimator(LinearDiscriminantAnalysis("lsqr", "auto").fit(voxels, labels))
    assert Haufe(forward, voxels.astype(np.float32)).attribute_global().rank == 7
    float32_counts, float64_counts = (
        ExpectedBoCSoR(forward, voxels.astype(dtype), labels)
        .attribute_global("face", "house")
        .counts
        for dtype in (np.float32, np.float64)
    )
    assert float32_counts.all()
    np.testing.assert_allclose(float32_counts, float64_counts, rtol=1e-4, atol=1e-7)


@EVERY_EXPLAINER
@pytest.mark.parametrize(
    "dropout",
    [
        F.dropout,
        lambda x: F.dropout(x, p=0.3, training=True),
        lambda x: torch.dropout(x, 0.5, True),
    ],
)
def test_functional_dropout_is_disabled(cls, dropout):
    result = assert_same_map(cls, lambda x: MODEL[1:](dropout(MODEL[0](x))), X, MODEL, X)
    assert getattr(result, "path", "fast") == "fast"


def test_compare_disables_functional_dropout():
    actual, expected = (
        compare(f, X, Y, "integrated_gradients").importance
        for f in (lambda x: MODEL(F.dropout(x)), MODEL)
    )
    torch.testing.assert_close(actual, expected)
