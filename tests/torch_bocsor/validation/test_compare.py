import copy

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from captum import attr
from scipy.stats import pearsonr, spearmanr
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import neuro
from torch_bocsor import BoCSoR, ExpectedBoCSoR, Haufe, from_estimator
from torch_bocsor.validation import Comparison, compare

WEIGHTS = torch.tensor([3.0, -2.0, 1.0, 0.0, 0.5, 0.0])
X = torch.randn(60, 6, generator=torch.Generator().manual_seed(0)) + 5
Y = ((X - 5) @ WEIGHTS > 0).long()
CAPTUM_METHODS = [
    "integrated_gradients",
    "gradient_shap",
    "feature_ablation",
    "feature_permutation",
]


def compute_logit(x):
    return (x - 5) @ WEIGHTS


def compute_two_logits(x):
    """Return the same decision as two logits that share a large offset."""
    return torch.stack([0 * compute_logit(x), compute_logit(x)], dim=1) + 10 * x[:, 3:4]


def compute_contributions(x=X, y=Y):
    """Return each feature's exact contribution to each row's own log-odds, from the mean."""
    return (x - x.mean(0)) * WEIGHTS * (2 * y[:, None] - 1)


def make_mlp(n_classes=2):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, n_classes))
    model[1].running_mean += model[0](X).mean(0).detach()
    model[3].bias.data.zero_()
    return model


def make_comparison(**maps):
    tensors = {name: torch.tensor(values, dtype=torch.float32) for name, values in maps.items()}
    return Comparison(tensors, {}, {}, dict.fromkeys(maps, 1.0), {}, {}, {}, {}, None)


def test_compare_defaults_match_standalone_explainers():
    result = compare(compute_logit, X, Y)
    explainers = {
        "bocsor": BoCSoR(compute_logit, X, Y),
        "expected_bocsor": ExpectedBoCSoR(compute_logit, X, Y),
    }
    for name, explainer in (explainers | {"haufe": Haufe(compute_logit, X)}).items():
        assert torch.equal(result.importance[name], explainer.attribute_global().importance)
    names = ["bocsor", "expected_bocsor", "haufe", "integrated_gradients", "gradient_shap"]
    assert list(result.importance) == list(result.seconds) == list(result.settings) == names
    assert "baseline: the data's mean" in result.settings["integrated_gradients"]
    assert "boundary rows contribute" in result.settings["bocsor"]
    assert all(name in repr(result) for name in names)


@pytest.mark.parametrize(
    "model",
    [
        compute_logit,
        compute_two_logits,
        lambda x: compute_logit(x / 2 + 2.5).sigmoid(),
        lambda x: compute_two_logits(x).softmax(1),
    ],
    ids=["one logit", "two logits", "one probability", "two probabilities"],
)
@pytest.mark.parametrize("name", CAPTUM_METHODS)
def test_compare_captum_recovers_linear_contributions(model, name):
    result = compare(model, X, Y, name)
    scale = 0.5 if model(X).ndim == 1 and model is not compute_logit else 1
    is_exact = name in ("integrated_gradients", "feature_ablation")
    tolerance = 1e-3 if is_exact else 0.1 if name == "gradient_shap" else 0.6
    expected = scale * compute_contributions().mean(0).abs()
    torch.testing.assert_close(result.importance[name], expected, atol=tolerance, rtol=0)
    assert result.importance[name][3] < 1e-3
    if is_exact:
        expected = scale * compute_contributions().abs().mean(0)
        torch.testing.assert_close(result.mean_absolute[name], expected, atol=1e-3, rtol=0)


def test_compare_kernel_shap_with_many_features():
    x = torch.randn(2, 60, generator=torch.Generator().manual_seed(0)).double()
    weight = torch.linspace(-1, 1, 60).double()
    result = compare(lambda x: x @ weight, x, [0, 1], ["kernel_shap"])
    expected = ((x[1] - x[0]) * weight / 2).abs()
    torch.testing.assert_close(result.importance["kernel_shap"], expected, atol=0.01, rtol=0)


def test_compare_integrated_gradients_matches_captum_multiclass():
    model, y = make_mlp(3).eval(), torch.arange(60) % 3

    def compute_log_odds(x, c):
        return model(x).softmax(1)[:, c].logit()

    ig, mean = attr.IntegratedGradients(compute_log_odds), X.mean(0, keepdim=True)
    parts = [ig.attribute(X[y == c], mean, additional_forward_args=c) for c in range(3)]
    result = compare(model, X, y, ["integrated_gradients"])
    expected = torch.cat(parts).mean(0).abs().float()
    torch.testing.assert_close(result.importance["integrated_gradients"], expected)


@pytest.mark.filterwarnings("ignore:Setting forward, backward hooks")
@pytest.mark.parametrize("one_column", [False, True])
def test_compare_captum_objects_recover_linear_contributions(one_column):
    model = nn.Linear(6, 1 if one_column else 2)
    model.weight.data = WEIGHTS[None] if one_column else torch.stack([WEIGHTS * 0 + 9, WEIGHTS + 9])
    model.bias.data = torch.tensor([0, -5 * WEIGHTS.sum()])[-len(model.weight) :]
    methods = {
        "ig": attr.IntegratedGradients(model),
        "deeplift": attr.DeepLift(model),
        "occlusion": (attr.Occlusion(model), {"sliding_window_shapes": (1,)}),
        "smooth": (attr.NoiseTunnel(attr.IntegratedGradients(model)), {"stdevs": 0.0}),
        "gradient shap": attr.GradientShap(model),
        "deep shap": attr.DeepLiftShap(model),
        "named": "feature_ablation",
    }
    for name, actual in compare(model, X, Y, methods).importance.items():
        tolerance = 0.15 if "shap" in name else 1e-3
        torch.testing.assert_close(
            actual, compute_contributions().mean(0).abs(), atol=tolerance, rtol=0
        )


def test_compare_saliency_averages_absolute_values():
    result = compare(
        compute_logit, X, Y, {"saliency": (attr.Saliency(compute_logit), {"abs": False})}
    )
    torch.testing.assert_close(result.importance["saliency"], WEIGHTS.abs())
    assert "mean absolute" in result.settings["saliency"]


def test_compare_keeps_explainer_settings():
    net = ExpectedBoCSoR(compute_logit, X, Y, net=True, k=3)
    result = compare(compute_logit, X, Y, {"net": net, "one way": (net, {"original": 0})})
    assert torch.equal(result.importance["net"], net.attribute_global().importance)
    assert torch.equal(result.importance["one way"], net.attribute_global(0).importance)


def test_compare_feature_mask_ties_group_scores():
    mask = torch.tensor([7, 7, 7, 2, 4, 9])
    methods = ["expected_bocsor", "haufe", "integrated_gradients", "feature_ablation"]
    result = compare(compute_logit, X, Y, methods, feature_mask=mask)
    expected = torch.stack(
        [compute_contributions()[:, mask == group].sum(1).mean().abs() for group in mask]
    )
    for name in methods[2:]:
        torch.testing.assert_close(result.importance[name], expected, atol=1e-4, rtol=0)
    assert all(len(actual[:3].unique()) == 1 for actual in result.importance.values())
    per_group = np.corrcoef([actual[2:] for actual in result.importance.values()])
    np.testing.assert_allclose(result.agreement(), per_group, atol=1e-6)


def test_compare_accepts_tuples_and_dataframes():
    def forward_split_inputs(matrix, rest, offset, weight):
        return (torch.cat([matrix.flatten(1), rest], dim=1) - offset) @ weight

    methods = ["expected_bocsor", "haufe", *CAPTUM_METHODS]
    expected = compare(compute_logit, X, Y, methods).importance
    parts, forward_args = (
        (X[:, :4].reshape(60, 2, 2), X[:, 4:]),
        (torch.full((60, 1), 5.0), WEIGHTS),
    )
    split = compare(
        forward_split_inputs, parts, Y, methods, additional_forward_args=forward_args
    ).importance
    frame = compare(
        compute_logit, pd.DataFrame(X.numpy()), pd.Series(Y.numpy()), methods
    ).importance
    for name in methods:
        matrix, rest = split[name]
        assert matrix.shape == (2, 2)
        torch.testing.assert_close(
            torch.cat([matrix.flatten(), rest]), expected[name], atol=0.1, rtol=0
        )
        torch.testing.assert_close(torch.tensor(frame[name].to_numpy()), expected[name])


def test_compare_indexes_per_row_forward_args():
    sign = 2.0 * Y - 1
    methods = {"named": "integrated_gradients"}
    methods["object"] = attr.IntegratedGradients(model := lambda x, sign: compute_logit(x) * sign)
    for actual in compare(model, X, Y, methods, additional_forward_args=sign).importance.values():
        torch.testing.assert_close(actual, torch.zeros(6), atol=1e-4, rtol=0)


def test_compare_has_no_side_effects():
    model, x = nn.Sequential(nn.ReLU(inplace=True), make_mlp(), nn.Dropout()), X - 0.0
    x[:, 0] -= 5
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    original, methods = x.clone(), ["haufe", *CAPTUM_METHODS]
    first, second = (compare(lambda x: model(x), x, Y, methods) for _ in range(2))
    torch.testing.assert_close(first.importance, second.importance, atol=0, rtol=0)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.training and all(p.grad is None for p in model.parameters())
    assert torch.equal(x, original) and torch.equal(torch.get_rng_state(), state)


def test_compare_casts_float64_under_inference_mode():
    model = make_mlp()
    expected = compare(model, X, Y, CAPTUM_METHODS[:1]).importance[CAPTUM_METHODS[0]]
    with torch.inference_mode():
        actual = compare(model, X.double().numpy(), Y, CAPTUM_METHODS[:1]).importance[
            CAPTUM_METHODS[0]
        ]
    torch.testing.assert_close(actual.float(), expected)


def test_compare_skips_gradient_methods_without_gradient():
    def forward_through_numpy(x):
        return torch.from_numpy((x.detach().numpy() - 5) @ WEIGHTS.numpy())

    with pytest.warns(UserWarning, match="integrated_gradients and gradient_shap are left out"):
        assert list(compare(forward_through_numpy, X, Y).importance) == [
            "bocsor",
            "expected_bocsor",
            "haufe",
        ]
    with pytest.raises(ValueError, match="needs a gradient"):
        compare(forward_through_numpy, X, Y, ["gradient_shap"])


def test_compare_warns_on_saturated_probabilities():
    with pytest.warns(UserWarning, match="get no gradient"):
        compare(lambda x: (50 * compute_logit(x)).sigmoid(), X, Y, ["integrated_gradients"])


def test_compare_rejects_kernel_shap_exceeding_memory():
    with pytest.raises(MemoryError, match="feature_mask"):
        compare(lambda x: x.sum(1), torch.eye(2, 10**6) * 2, [0, 1], ["kernel_shap"])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"methods": ["shap"]}, ValueError, "must be one of.*kernel_shap"),
        ({"methods": []}, ValueError, "empty"),
        ({"methods": [attr.Saliency(compute_logit)]}, TypeError, "name: object"),
        ({"methods": {"ig": attr.IntegratedGradients}}, TypeError, "Captum object"),
        (
            {"methods": {"layer": attr.LayerActivation(compute_logit, nn.ReLU())}},
            TypeError,
            "inputs",
        ),
        ({"labels": Y + 1}, ValueError, "classes are 0 to 1"),
        ({"labels": Y[:5]}, ValueError, "60 rows"),
        ({"inputs": X / (X - X[3, 2])}, ValueError, r"rows \[3\]"),
        ({"feature_mask": (X > 5).long()}, ValueError, "differs between rows"),
        (
            {
                "forward_func": lambda x, weight: x @ weight,
                "additional_forward_args": WEIGHTS,
                "methods": {"saliency": attr.Saliency(compute_logit)},
            },
            ValueError,
            "would tile",
        ),
    ],
)
def test_compare_rejects_invalid_arguments(change, error, message):
    with pytest.raises(error, match=message):
        compare(**{"forward_func": compute_logit, "inputs": X, "labels": Y} | change)


@pytest.mark.parametrize("seed", range(5))
def test_agreement_matches_scipy_and_set_overlap(seed):
    a, b = np.random.default_rng(seed).normal(size=(2, 100)).astype(np.float32)
    result = make_comparison(a=a, b=a + b)
    top = [set(np.argsort(-abs(values))[:20]) for values in (a, a + b)]
    assert result.agreement().a.b == pytest.approx(pearsonr(a, a + b).statistic, abs=1e-6)
    assert result.agreement("spearman").a.b == pytest.approx(spearmanr(a, a + b).statistic)
    assert result.agreement("top_k", k=20).a.b == len(top[0] & top[1]) / 20


def test_agreement_top_k_splits_ties():
    result = make_comparison(a=np.eye(100)[98], b=np.eye(100)[99], flat=np.zeros(100))
    assert result.agreement("top_k", k=10).a.b == pytest.approx(0.1, abs=0.005)  # as by chance
    for measure in ("pearson", "spearman", "top_k"):
        assert result.agreement(measure).flat.isna().all()
    with pytest.raises(ValueError, match="only 100 features"):
        result.agreement("top_k", k=101)


def test_plot_draws_table_with_literal_names():
    figure = make_comparison(**{"$a^$": [1, 2, 3], "b": [3, 2, 1], "flat": [0, 0, 0]}).plot()
    figure.canvas.draw()
    assert [text.get_text() for text in figure.axes[0].texts[:3]] == ["1.00", "-1.00", "n/a"]
    assert figure.axes[0].get_yticklabels()[0].get_text() == "$a^$"
    plt.close(figure)


def test_compare_accepts_pipeline_with_named_classes():
    frame = pd.DataFrame(X.numpy(), columns=list("abcdef"))
    names = np.array(["control", "patient"])[Y]
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(frame, names)
    result = compare(from_estimator(pipeline), frame, names)
    weight = torch.tensor(pipeline[1].coef_[0] / pipeline[0].scale_).float()
    expected = ((X - X.mean(0)) * weight * (2 * Y[:, None] - 1)).mean(0).abs()
    actual = result.importance["integrated_gradients"][list("abcdef")]
    torch.testing.assert_close(torch.tensor(actual.to_numpy()), expected)
    assert result.agreement().min(axis=None) > 0.8


def test_compare_is_invariant_to_batch_size(monkeypatch):
    methods = ["integrated_gradients", "feature_ablation"]
    expected = compare(make_mlp(), X, Y, methods).importance
    monkeypatch.setattr("torch_bocsor._utils.memory.CPU_BATCH_BYTES", 1)
    torch.testing.assert_close(compare(make_mlp(), X, Y, methods).importance, expected)


def test_compare_maps_render_in_report(tmp_path):
    atlas = neuro.brainnetome().subset(range(1, 5))
    space = neuro.EdgeSpace(atlas, "tril")
    result = compare(compute_logit, X, Y, ["haufe", "gradient_shap"])
    maps = {name: space.map(values) for name, values in result.importance.items()}
    neuro.report(maps, tmp_path / "report.html")
    assert "gradient_shap" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_comparison_names_its_methods_and_quantities():
    inputs = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    result = compare(lambda x: x[:, 1], inputs, inputs[:, 1] > 0, ["haufe", "integrated_gradients"])
    assert list(result.titles.values()) == ["Haufe", "Integrated Gradients"]
    assert result.quantities["haufe"] == "Correlation with the model's output"
