"""The explainers accept the arguments of Captum's methods, and work inside Captum's tools."""

import pytest
import torch
from captum.attr import Attribution, FeatureAblation, NoiseTunnel, PerturbationAttribution
from captum.metrics import infidelity, sensitivity_max

from tests.torch_bocsor.common import (
    EXPLAINER_CLASSES,
    NEAREST_OPTIONS,
    make_explainer,
    make_problem,
)
from torch_bocsor import BoCSoR, ExpectedBoCSoR, Haufe

EVERY_EXPLAINER = pytest.mark.parametrize("cls", EXPLAINER_CLASSES)
MODEL, X, Y = make_problem(n_rows=45, n_classes=3)
BINARY_MODEL, X2, Y2 = make_problem()
ROWS = X[(MODEL(X).argmax(1) == 0)][:4]
TARGETS = [
    1,
    -1,
    (2,),
    torch.tensor(1),
    torch.tensor([2]),
    [1, 2, 2, 1],
    torch.tensor([1, 2, 2, 1]),
    [(1,), (2,), (2,), (1,)],
]
MASKS = [
    (torch.tensor([[0, 0, 1, 2]]), torch.tensor([[3, 3]])),
    (torch.tensor([[0, 1, 1, 2]]), torch.tensor([[0, 2]])),  # groups that span both inputs
    (torch.tensor([[0]]), torch.tensor([1, 2])),  # broadcast
    (
        torch.tensor([[0, 0, 1, 1], [0, 1, 1, 0], [0, 1, 2, 2], [0, 0, 1, 1]]),
        torch.tensor([[2, 0]]),
    ),
]


def forward_two_inputs(left, right):
    return MODEL(torch.cat([left, right], dim=1))


def split_features(x):
    return x[:, :4], x[:, 4:]


def test_explainer_names_and_base_classes():
    assert [cls.get_name() for cls in EXPLAINER_CLASSES] == ["BoCSoR", "ExpectedBoCSoR", "Haufe"]
    assert issubclass(ExpectedBoCSoR, PerturbationAttribution)
    assert issubclass(Haufe, Attribution)


@pytest.mark.parametrize("cls", [ExpectedBoCSoR, Haufe])
@pytest.mark.parametrize(
    ("target", "trailing_axis"),
    [(t, False) for t in TARGETS] + [((1, 0), True), ([(2, 0)] * 4, True)],
)
def test_target_matches_feature_ablation(cls, target, trailing_axis):
    def reshape_outputs(outputs):
        return outputs[..., None] if trailing_axis else outputs

    ablation = FeatureAblation(lambda x: reshape_outputs(x * torch.arange(3)))
    columns = ablation.attribute(torch.ones(4, 1), target=target).flatten().int().tolist()
    explainer = make_explainer(cls, lambda x: reshape_outputs(MODEL(x)), X, Y)
    expected = torch.cat(
        [explainer.attribute(r[None], c) for r, c in zip(ROWS, columns, strict=True)]
    )
    torch.testing.assert_close(explainer.attribute(ROWS, target), expected)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("method", ["exact", "dense"])
def test_feature_mask_matches_feature_ablation(mask, method):
    result = BoCSoR(MODEL, X, Y, percentile=100).attribute_global(0, 1, keep_rows=True)
    rows, points = X[result.boundary_indices[:4]], result.counterfactuals[:4]

    def is_not_class_0(*parts):
        return (forward_two_inputs(*parts).argmax(1) != 0).double()

    expected = FeatureAblation(is_not_class_0).attribute(
        split_features(points), split_features(rows), feature_mask=mask
    )
    actual = BoCSoR(forward_two_inputs, split_features(X), Y, method=method).attribute(
        split_features(rows), 1, None, mask
    )
    assert expected[0].any()
    torch.testing.assert_close(actual, expected)


def test_feature_mask_per_reference_row():
    masks = torch.randint(4, X.shape, generator=torch.Generator().manual_seed(0))
    explainer = ExpectedBoCSoR(MODEL, X, Y, partners="nearest")
    result = explainer.attribute_global(0, 1, feature_mask=masks)
    rows = result.boundary_indices
    torch.testing.assert_close(
        result.counts, explainer.attribute(X[rows], 1, None, masks[rows]).sum(0)
    )


@pytest.mark.parametrize("method", ["exact", "dense", "gradient"])
def test_forward_args_per_row_and_shared(method):
    offsets, edge_index = 0.2 * X[:, :3].flip(0), torch.zeros(2, 31)

    def model(x, offset, edges, name):
        assert edges is edge_index
        assert name == "shared"
        return MODEL(x) + offset

    explainer = ExpectedBoCSoR(model, X, Y, method=method, partners="nearest")
    arguments = offsets, edge_index, "shared"
    result = explainer.attribute_global(0, 1, additional_forward_args=arguments, keep_rows=True)
    rows = result.boundary_indices[:5]
    local = explainer.attribute(X[rows], 1, (offsets[rows], *arguments[1:]))
    for row, scores, pooled in zip(rows, local, result.scores, strict=False):
        fixed = ExpectedBoCSoR(lambda x, row=row: MODEL(x) + offsets[row], X, Y, method=method)
        torch.testing.assert_close(scores, fixed.attribute(X[row][None], 1)[0])
        torch.testing.assert_close(scores, pooled)


@pytest.mark.parametrize("method", ["exact", "dense"])
def test_perturbations_per_eval_bounds_batch_size(method):
    sizes = []

    def record_batch_size(x):
        sizes.append(len(x))
        return MODEL(x)

    explainer = ExpectedBoCSoR(record_batch_size, X, Y, method=method)
    explainer.attribute_global(perturbations_per_eval=7)
    assert max(sizes) == 7
    explainer.attribute(ROWS, perturbations_per_eval=3)
    assert max(sizes) == 3 * len(ROWS)


def test_expected_scores_add_no_model_calls():
    def count_evaluated_rows(cls, **options):
        sizes = []
        explainer = cls(lambda x: sizes.append(len(x)) or MODEL(x), X, Y, percentile=50, **options)
        explainer.attribute_global()
        return sum(sizes)

    assert count_evaluated_rows(ExpectedBoCSoR, **NEAREST_OPTIONS) == count_evaluated_rows(BoCSoR)


@EVERY_EXPLAINER
def test_noise_tunnel_without_noise_matches_attribute(cls):
    explainer = make_explainer(cls, forward_two_inputs, split_features(X), Y)
    options = {"target": [1, 2, 2, 1]} | ({} if cls is Haufe else {"feature_mask": MASKS[3]})
    smoothed = NoiseTunnel(explainer).attribute(
        split_features(ROWS), nt_samples=3, stdevs=0.0, **options
    )
    torch.testing.assert_close(smoothed, explainer.attribute(split_features(ROWS), **options))


@EVERY_EXPLAINER
def test_captum_metrics_accept_explainers(cls):
    torch.manual_seed(0)
    explainer = make_explainer(cls, MODEL, X, Y)
    sensitivity = sensitivity_max(explainer.attribute, ROWS, target=1, perturb_radius=1e-9)
    assert sensitivity.shape == (4,)
    assert sensitivity.max() < 1e-5
    scores, noise = explainer.attribute(ROWS, 1), 0.01 * ROWS.flip(1)
    error = infidelity(
        MODEL, lambda x: (noise, x - noise), ROWS, scores, target=1, n_perturb_samples=1
    )
    change = MODEL(ROWS)[:, 1] - MODEL(ROWS - noise)[:, 1]
    torch.testing.assert_close(error, ((scores * noise).sum(1) - change).square())


def compute_margin(x):
    return BINARY_MODEL(x).diff(dim=1)


@EVERY_EXPLAINER
@pytest.mark.parametrize(
    "form",
    [
        lambda x: BINARY_MODEL(x).log_softmax(1),
        lambda x: BINARY_MODEL(x).softmax(1),
        lambda x: BINARY_MODEL(x).softmax(1)[..., None],
        compute_margin,
        lambda x: compute_margin(x).squeeze(),
        lambda x: compute_margin(x).sigmoid(),
        lambda x: compute_margin(x).sigmoid()[:, 0],
    ],
)
def test_output_forms_give_same_map(cls, form):
    actual, expected = (
        make_explainer(cls, f, X2, Y2, percentile=100) for f in (form, BINARY_MODEL)
    )
    torch.testing.assert_close(
        actual.attribute_global().importance, expected.attribute_global().importance
    )
    torch.testing.assert_close(actual.attribute(X2[:5]), expected.attribute(X2[:5]))
    torch.testing.assert_close(actual.attribute(X2[:1], 0), expected.attribute(X2[:1], 0))
