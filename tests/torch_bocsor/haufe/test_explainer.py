"""`Haufe` on nonlinear models, batched references and degenerate outputs."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

from tests.torch_bocsor.common import make_problem
from torch_bocsor import Haufe


def test_patterns_ignore_common_logit_offset():
    model, X, _ = make_problem()
    one_logit = Haufe(lambda x: model(x).diff(dim=1), X).attribute_global()
    two_logits = Haufe(lambda x: model(x) + 100 * x[:, :1], X).attribute_global()
    torch.testing.assert_close(
        two_logits.patterns, torch.cat([-one_logit.patterns, one_logit.patterns])
    )
    assert (one_logit.rank, two_logits.rank) == (1, 1)


def test_importance_equals_multiple_correlation():
    model, X, _ = make_problem(n_rows=90, n_classes=4)
    Z = model(X).detach().diff(dim=1).numpy()
    design = np.column_stack([Z, np.ones(len(Z))])
    explained = design @ np.linalg.lstsq(design, X.numpy())[0]
    model.float()
    result = Haufe(lambda x: model(x).softmax(1), X.float()).attribute_global()
    assert result.rank == 3
    np.testing.assert_allclose(
        result.importance, explained.std(axis=0) / X.numpy().std(axis=0), rtol=1e-4
    )


def test_patterns_scale_with_data_units():
    model, X, _ = make_problem()
    std = torch.arange(1.0, 7.0)
    raw = Haufe(lambda x: model((x - 500) / std), X * std + 500).attribute_global()
    torch.testing.assert_close(raw.patterns, Haufe(model, X).attribute_global().patterns * std)


def test_attribute_defaults_to_predicted_class():
    model, X, _ = make_problem(n_classes=3)
    haufe = Haufe(model, X)
    assert torch.equal(haufe.attribute(X), haufe.attribute_global().patterns[model(X).argmax(1)])


@pytest.mark.parametrize("batch_size", [1, 9])
@pytest.mark.parametrize("probabilities", [False, True])
def test_shuffled_loader_gives_same_patterns(batch_size, probabilities):
    model, X, y = make_problem(n_classes=3)
    forward = (lambda x: model(x).softmax(1)) if probabilities else model
    loader = DataLoader(TensorDataset(X, y), batch_size, shuffle=True)
    streamed = Haufe(forward, loader).attribute_global()
    torch.testing.assert_close(streamed.patterns, Haufe(model, X).attribute_global().patterns)


def test_later_batch_rules_out_probabilities():
    X = torch.linspace(0.1, 3, 40, dtype=torch.float64)[:, None]
    result = Haufe(lambda x: x, DataLoader(X, 8)).attribute_global()
    assert result.patterns.item() == pytest.approx(1)


def test_memory_map_is_read_in_batches(tmp_path, monkeypatch):
    model, X, _ = make_problem()
    np.save(tmp_path / "scans.npy", (100 * X).numpy().astype(">i2"))
    mapped = np.load(tmp_path / "scans.npy", mmap_mode="r")
    expected = Haufe(model, np.array(mapped, dtype=float)).attribute_global()
    monkeypatch.setattr("torch_bocsor._data.batch_reader.CPU_BATCH_BYTES", 0)
    sizes = []
    result = Haufe(lambda x: sizes.append(len(x)) or model(x), mapped).attribute_global()
    assert max(sizes) == 8
    torch.testing.assert_close(result.patterns, expected.patterns.float())


def test_forward_args_follow_reference_rows():
    model, X, _ = make_problem()
    extra = X[:, :2].flip(0)
    concatenated = Haufe(lambda x: model(x[:, :6]) + x[:, 6:], torch.cat([X, extra], 1))

    def attribute_first_row(**options):
        haufe = Haufe(lambda x, e: model(x) + e, DataLoader(X, 9, **options))
        return haufe.attribute(X[:3], 1, extra)[0]

    torch.testing.assert_close(
        attribute_first_row(), concatenated.attribute_global().patterns[1, :6]
    )
    with pytest.raises(ValueError, match="shuffle=False"):
        attribute_first_row(shuffle=True)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: (x[:, 0] > 0).double(), "Pass logits"),
        (lambda x: 0 * x + 3, "same for every row"),
    ],
)
def test_degenerate_outputs_warn_without_nan(model, message):
    with pytest.warns(UserWarning, match=message):
        assert Haufe(model, make_problem()[1]).attribute_global().importance.isfinite().all()


@pytest.mark.parametrize("n_classes", [2, 4])
def test_correlations_are_scale_invariant(n_classes):
    model, X, _ = make_problem(n_rows=90, n_classes=n_classes)
    units = 10.0 ** torch.arange(-2, 4)
    standard = Haufe(model, X).attribute_global()
    raw = Haufe(lambda x: model(x / units - 50), (X + 50) * units).attribute_global()
    for field in "importance", "correlations", "statistic":
        torch.testing.assert_close(getattr(raw, field), getattr(standard, field))
    torch.testing.assert_close(raw.patterns, standard.patterns * units)
    scores = model(X).detach()
    expected = np.corrcoef((scores - scores.mean(dim=1, keepdim=True)).T, X.T)
    np.testing.assert_allclose(standard.correlations, expected[:n_classes, n_classes:])


def test_statistic_is_signed_z_score():
    model, X, _ = make_problem()
    margins = model(X).detach().diff(dim=1).numpy().ravel()
    r, p = np.transpose([stats.pearsonr(margins, feature) for feature in X.numpy().T])
    expected = np.sign(r) * stats.norm.isf(p / 2)
    np.testing.assert_allclose(Haufe(model, X).attribute_global().statistic, expected, rtol=0.01)


@pytest.mark.parametrize("constant", [0, 0.1, 1234.567])
def test_constant_feature_has_zero_importance(constant):
    X = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))
    X[:, 1] = constant
    result = Haufe(lambda x: x[:, 0] + x[:, 2], DataLoader(X, 12)).attribute_global()
    assert result.importance[1] == result.statistic[1] == result.correlations[0, 1] == 0


def test_rounding_error_stays_bounded_across_batches():
    # Every batch adds the same amount, so that float32 sums would round the same way each time.
    rows = torch.tensor([[1.1, 0.7], [-1.1, -0.7]]).repeat(4, 1)
    loader = DataLoader([rows] * 3000, batch_size=None)
    patterns = Haufe(lambda x: x[:, 0], loader).attribute_global().patterns
    torch.testing.assert_close(patterns[0], rows[0] / rows[0, 0], rtol=1e-6, atol=0)


def test_single_logit_targets_give_opposite_patterns():
    X = torch.randn(50, 2, generator=torch.Generator().manual_seed(0))
    explainer = Haufe(lambda x: x[:, 0], X)
    assert explainer.attribute(X[:2], [1, 0])[:, 0].tolist() == pytest.approx([1, -1])
    assert torch.equal(explainer.attribute(X)[:, 0].sign(), X[:, 0].sign())
