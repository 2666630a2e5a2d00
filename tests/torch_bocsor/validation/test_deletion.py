import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.tree import DecisionTreeClassifier

from tests.torch_bocsor.common import make_mlp, train_model
from torch_bocsor import Haufe, compare, confirm_model, cross_explain, from_estimator
from torch_bocsor._utils import memory

RNG = np.random.default_rng(0)
Y = np.array(["control", "patient"])[np.arange(120) % 2]
X = RNG.normal(size=(120, 20)) + np.arange(20)
X[:, 10:14] += np.outer(Y == "patient", [2, -1.5, 1, -1])
AGE = 40 + X[:, 3] - 2 * X[:, 7] + RNG.normal(size=120)


def compute_oracle_curve(model, importance, train_inputs, test_inputs, labels, fractions):
    """Return the scores of a fitted estimator, by one plain prediction per fraction."""
    scores = []
    for fraction in fractions:
        removed = np.argsort(-np.asarray(importance))[: round(fraction * len(importance))]
        inputs = test_inputs.copy()
        inputs[:, removed] = train_inputs.mean(axis=0)[removed]
        predictions = model.predict(inputs)
        if labels.dtype.kind == "f":
            scores.append(np.corrcoef(labels, predictions)[0, 1] if fraction < 1 else 0)
        else:
            scores.append(balanced_accuracy_score(labels, predictions))
    return scores


@pytest.mark.parametrize("explain_on", ["train", "held_out"])
@pytest.mark.parametrize(("estimator", "labels"), [(RidgeClassifier(), Y), (Ridge(), AGE)])
def test_study_curves_match_oracle_on_training_maps(estimator, labels, explain_on):
    motion = X[:, [5]] + X[:, [12]] + np.random.default_rng(1).normal(size=(120, 1))
    options = {"cv": 3, "confounds": motion}
    study = cross_explain(estimator, X, labels, explain_on=explain_on, **options)
    assert study.deletion_curves is None
    curves, expected = study.compute_deletion_curves(), []
    maps = cross_explain(estimator, X, labels, "haufe", **options).folds["haufe"]
    for model, (train, test), importance in zip(study.models, study.splits, maps, strict=True):
        inputs = X - LinearRegression().fit(motion[train], X[train]).predict(motion)
        inputs += X[train].mean(axis=0)
        data = inputs[train], inputs[test], labels[test]
        expected.append(compute_oracle_curve(model, importance, *data, curves.scores.index))
    np.testing.assert_allclose(curves.scores["haufe"], np.mean(expected, axis=0), atol=1e-9)
    np.testing.assert_allclose(curves.scores.iloc[0], study.scores.mean())
    np.testing.assert_allclose(curves.scores.iloc[-1], study.chance)
    assert curves.areas.idxmax() == "random" and curves.metric == study.metric
    assert study.deletion_curves is curves


@pytest.mark.filterwarnings("ignore:The held-out")
def test_confirmed_curves_do_not_rank_by_scored_labels():
    # Ranking noise by the scored labels would push the score far from chance.
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    weights, inputs = torch.as_tensor(rng.normal(size=1000)), rng.normal(size=(400, 1000))
    study = confirm_model(
        lambda x: x @ weights, inputs, labels, "expected_bocsor", n_permutations=19
    )
    scores = study.compute_deletion_curves().scores
    assert abs(scores - 0.5).max(axis=None) < 0.08


def test_confirmed_curves_join_columns_by_name():
    frame = pd.DataFrame(X).add_prefix("edge ")
    model = RidgeClassifier().fit(frame[:60], Y[:60])
    first, second = (
        confirm_model(model, inputs, Y[60:], "haufe", n_permutations=19).compute_deletion_curves()
        for inputs in (frame[60:], frame[60:].iloc[:, ::-1])
    )
    pd.testing.assert_frame_equal(first.scores, second.scores)
    assert first.areas["haufe"] < first.areas["random"] - 0.1


def test_confirmed_curves_refuse_bound_explainer():
    model = from_estimator(RidgeClassifier().fit(X, Y))
    study = confirm_model(model, X, Y, {"own": Haufe(model, X)}, n_permutations=19)
    with pytest.raises(ValueError, match="reference of its own"):
        study.compute_deletion_curves()


def test_comparison_curves_match_oracle_in_any_batch_size(monkeypatch):
    labels = np.where(X[:, 0] > 0.5, "other", Y)
    model = LogisticRegression(max_iter=2000).fit(X[:80], labels[:80])
    comparison = compare(from_estimator(model), X[:80], labels[:80], ["haufe", "gradient_shap"])
    curves = comparison.compute_deletion_curves(X[80:], labels[80:], [0.1, 0.5])
    assert curves.scores.index.tolist() == [0, 0.1, 0.5, 1]
    for name, importance in comparison.importance.items():
        data = X[:80], X[80:], labels[80:]
        expected = compute_oracle_curve(model, importance, *data, curves.scores.index)
        np.testing.assert_allclose(curves.scores[name], expected)
        assert curves.areas[name] == pytest.approx(np.dot(expected, [0.05, 0.25, 0.45, 0.25]))
    monkeypatch.setattr(memory, "CPU_BATCH_BYTES", 2000)
    batched = comparison.compute_deletion_curves(X[80:], labels[80:], [0.1, 0.5])
    pd.testing.assert_frame_equal(batched.scores, curves.scores)


def test_tied_features_are_removed_together():
    inputs, batches = torch.as_tensor(X - X.mean(axis=0)).view(120, 10, 2), []
    offsets = torch.as_tensor(np.where(Y == "patient", 1e3, -1e3))

    def forward(x, offset):
        batches.append(x.clone())
        return x[:, 5, 0] + offset

    options = {"feature_mask": torch.arange(10)[None, :, None], "additional_forward_args": 0}
    comparison = compare(forward, inputs[:80], Y[:80] == "patient", "haufe", **options)
    batches.clear()
    curves = comparison.compute_deletion_curves(
        inputs[80:], Y[80:] == "patient", additional_forward_args=offsets[80:]
    )
    is_removed = torch.cat(batches) == inputs[:80].mean(dim=0)
    assert is_removed.any() and torch.equal(is_removed[..., 0], is_removed[..., 1])
    assert curves.scores.index.tolist() == [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 0.9, 1]
    assert (curves.scores == 1).all(axis=None)  # each row kept its own offset


@pytest.mark.filterwarnings("ignore:The map relies|The model.s probabilities")
def test_ties_are_broken_at_random():
    tree = from_estimator(DecisionTreeClassifier(max_depth=3, random_state=0).fit(X[:80], Y[:80]))
    comparison = compare(tree, X[:80], Y[:80], "expected_bocsor")
    comparison.findings["expected_bocsor"].signed.zero_()
    areas = pd.DataFrame(
        comparison.compute_deletion_curves(X[80:], Y[80:], seed=seed).areas for seed in range(30)
    )
    assert areas.expected_bocsor.std() > 0.03
    assert areas.expected_bocsor.mean() == pytest.approx(areas.random.mean(), abs=0.04)


def test_network_curves_with_string_labels_and_plot():
    def train_network(inputs, labels):
        return train_model(make_mlp(20), inputs, labels, epochs=30)

    inputs = torch.as_tensor(X - X.mean(axis=0))
    study = cross_explain(train_network, inputs, Y, {"_a$": "haufe", "b": "haufe"}, cv=2)
    curves = study.compute_deletion_curves()
    np.testing.assert_allclose(curves.scores.iloc[0], study.scores.mean())
    figure, ax = plt.subplots()
    assert curves.plot(ax) is figure and not ax.get_title()
    figure.canvas.draw()
    assert [text.get_text().partition(" (area")[0] for text in ax.get_legend().texts] == [
        "Haufe (_a$)", "Haufe (b)", "Random order",
    ]  # fmt: skip
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], curves.scores.T)
    plt.close("all")


def test_curves_refuse_invalid_arguments():
    inputs = X.copy()
    study = cross_explain(Ridge(), inputs, AGE, "haufe", cv=2)
    for fractions in [10, 50], 0.5, [np.nan], ["all"]:
        with pytest.raises(ValueError, match="`fractions` is"):
            study.compute_deletion_curves(fractions)
    inputs[:, 7] *= 2
    with pytest.raises(ValueError, match="modified after the study"):
        study.compute_deletion_curves()
    comparison = compare(from_estimator(study.models[0]), X, AGE, {"random": "haufe"})
    with pytest.raises(ValueError, match="rows that `compare` explained"):
        comparison.compute_deletion_curves(X, AGE)
    with pytest.raises(ValueError, match="name 'random'"):
        comparison.compute_deletion_curves(inputs, AGE)
    with pytest.raises(ValueError, match="unpickled"):
        pickle.loads(pickle.dumps(comparison)).compute_deletion_curves(inputs, AGE)
