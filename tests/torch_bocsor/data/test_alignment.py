"""Features, rows and classes are matched by name or value, whatever their order."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import neuro
from torch_bocsor import (
    BoCSoR,
    ExpectedBoCSoR,
    Haufe,
    compare,
    cross_explain,
    from_estimator,
    haufe_importance,
    permutation_test,
    split_half,
)

ATLAS = neuro.brainnetome().subset(range(1, 13))
NAMES = ATLAS.regions["name"].tolist()
PEAK_REGION = NAMES[9]


def make_data(seed=0, n_classes=2):
    """Return data in which class c is raised in region 9 − c, and class 0 by the most."""
    rng = np.random.default_rng(seed)
    y = np.arange(90) % n_classes
    X = pd.DataFrame(rng.normal(size=(90, 12)), columns=NAMES, index=[f"s{i}" for i in range(90)])
    for label in range(n_classes):
        X.loc[y == label, NAMES[9 - label]] += 4 if label == 0 else 2
    return X, y


def fit_forward_func(X, y):
    return from_estimator(LogisticRegression().fit(X, y))


MAP_FUNCTIONS = {
    "BoCSoR": lambda f, X, y: BoCSoR(f, X, y, percentile=100).attribute_global(),
    "counts": lambda f, X, y: ExpectedBoCSoR(f, X, y).attribute_global().counts,
    "statistic": lambda f, X, y: ExpectedBoCSoR(f, X, y).attribute_global().statistic,
    "kept rows": lambda f, X, y: (
        ExpectedBoCSoR(f, X, y).attribute_global(keep_rows=True).scores.mean()
    ),
    "local": lambda f, X, y: ExpectedBoCSoR(f, X, y).attribute(X.iloc[:20, ::-1]).mean(),
    "Haufe": lambda f, X, y: Haufe(f, X).attribute_global(),
    "patterns": lambda f, X, y: Haufe(f, X).attribute_global().patterns.loc[0],
    "local Haufe": lambda f, X, y: Haufe(f, X).attribute(X.iloc[:1, ::-1], 0),
    "IG": lambda f, X, y: compare(f, X, y, "integrated_gradients").importance[
        "integrated_gradients"
    ],
    "own object": lambda f, X, y: compare(f, X, y, {"h": Haufe(f, X.iloc[:, ::-1])}).importance[
        "h"
    ],
    "weights": lambda f, X, y: haufe_importance(
        pd.Series(f.estimator.coef_[0], f.feature_names_in_), X=X
    ),
    "test": lambda f, X, y: permutation_test(
        lambda X, y: Haufe(fit_forward_func(X, y), X).attribute_global(), X, y, n_permutations=2
    ),
    "study": lambda f, X, y: cross_explain(LogisticRegression(), X, y, "haufe", cv=2).importance[
        "haufe"
    ],
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", MAP_FUNCTIONS)
def test_column_order_does_not_change_maps(name, seed):
    X, y = make_data(seed)
    space, shuffled = neuro.RegionSpace(ATLAS), X.sample(frac=1, axis=1, random_state=seed)
    expected = space.map(MAP_FUNCTIONS[name](fit_forward_func(X, y), X, y))
    assert NAMES[expected.values.argmax()] == PEAK_REGION
    for training_data in X, shuffled, X[sorted(NAMES)]:
        brain_map = space.map(MAP_FUNCTIONS[name](fit_forward_func(training_data, y), shuffled, y))
        np.testing.assert_allclose(brain_map.values, expected.values, rtol=1e-4, atol=1e-6)


def test_torch_model_keeps_given_column_order():
    X, y = make_data()
    X = X[sorted(NAMES)]
    weight = torch.tensor(X.columns == PEAK_REGION, dtype=torch.float64)
    result = ExpectedBoCSoR(lambda x: 2 - x @ weight, X, y).attribute_global()
    assert result.importance.index.equals(X.columns)
    assert result.importance[result.importance > 0].index.tolist() == [PEAK_REGION]


@pytest.mark.parametrize("has_names", [False, True])
def test_feature_mask_aligns_by_name_or_position(has_names):
    X, y = make_data()
    forward, given = fit_forward_func(X, y), X.iloc[:, ::-1]
    mask = pd.Series(np.arange(12) // 5, NAMES)
    expected = ExpectedBoCSoR(forward, X, y).attribute_global(feature_mask=mask.to_numpy()).counts
    mask = mask.sample(frac=1, random_state=0) if has_names else mask[given.columns].to_numpy()
    counts = ExpectedBoCSoR(forward, given, y).attribute_global(feature_mask=mask).counts
    pd.testing.assert_series_equal(counts[NAMES], expected)


def test_labels_and_groups_align_by_index():
    X, y = make_data()
    y, groups = pd.Series(y, X.index), pd.Series(np.arange(90) // 6, X.index)
    forward, order = fit_forward_func(X, y), np.random.default_rng(0).permutation(90)
    first, second = (
        ExpectedBoCSoR(forward, X, given).attribute_global() for given in (y, y.iloc[order])
    )
    pd.testing.assert_series_equal(first.counts, second.counts)
    first, second = (
        cross_explain(LogisticRegression(), X, y.iloc[rows], groups=groups.iloc[rows], cv=3)
        for rows in (slice(None), order)
    )
    pd.testing.assert_series_equal(first.importance["haufe"], second.importance["haufe"])
    assert (first.predictions == y).mean() > 0.9


def explain_mean_difference(X, y):
    X, y = pd.concat(X, axis=1).to_numpy(), np.asarray(y)
    return X[y == 1].mean(0) - X[y == 0].mean(0)


def forward_pair(left, right):
    return torch.stack([(left[:, 0] + right[:, 3]) * sign for sign in (1, -1)], dim=1) - 3


ROW_FUNCTIONS = {
    "labels": lambda X, a: (
        ExpectedBoCSoR(forward_pair, X, a["labels"]).attribute_global().counts[1]
    ),
    "target": lambda X, a: ExpectedBoCSoR(forward_pair, X).attribute(X, a["labels"])[1],
    "mask": lambda X, a: ExpectedBoCSoR(forward_pair, X).attribute(
        X, feature_mask=(np.arange(6), a["mask"])
    )[1],
    "Haufe": lambda X, a: Haufe(forward_pair, X).attribute(X, a["labels"])[1],
    "compare": lambda X, a: compare(
        forward_pair, X, a["labels"], "integrated_gradients"
    ).importance["integrated_gradients"][1],
    "split_half": lambda X, a: (
        split_half(
            explain_mean_difference, X, a["labels"], groups=a["groups"], strata=a["strata"]
        ).correlations
    ),
}


def make_row_arguments():
    X, y = make_data()
    rng = np.random.default_rng(0)
    return {
        "left": X.iloc[:, :6],
        "right": X.iloc[:, 6:],
        "labels": pd.Series(y, X.index),
        "groups": pd.Series(np.arange(90) // 3, X.index),
        "strata": pd.DataFrame({"site": np.arange(90) // 30}, X.index),
        "mask": pd.DataFrame(rng.integers(6, 9, size=(90, 6)), X.index, X.columns[6:]),
    }


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_row_order_of_named_arguments_changes_nothing(name, seed):
    rng, arguments = np.random.default_rng(seed), make_row_arguments()
    shuffled = {key: value.iloc[rng.permutation(90)] for key, value in arguments.items()}
    expected = ROW_FUNCTIONS[name]((arguments["left"], arguments["right"]), arguments)
    actual = ROW_FUNCTIONS[name]((arguments["left"], shuffled["right"]), shuffled)
    assert np.asarray(expected).any()
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", ["left", "right", "labels", "groups", "strata"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values: values[::-1].reset_index(drop=True), "default index"),
        (lambda values: values[::-1].rename(index={"s7": "S7"}), r"missing: \[[sS]7\]"),
        (lambda values: values.iloc[[*range(89), 0]], r"repeated: \[s0\]"),
    ],
)
def test_unjoinable_index_is_refused(name, change, message):
    arguments = make_row_arguments()
    arguments[name] = change(arguments[name])
    if name == "left" and "repeated" in message:  # a subject's second scan takes its values
        assert len(ROW_FUNCTIONS["split_half"]((arguments["left"], arguments["right"]), arguments))
        return
    with pytest.raises(ValueError, match=f"cannot be joined.*{message}.*to_numpy"):
        ROW_FUNCTIONS["split_half"]((arguments["left"], arguments["right"]), arguments)


def test_series_join_each_other_if_inputs_have_no_index():
    X, y = make_data()
    labels, strata = pd.Series(y, X.index), pd.Series(np.arange(90) // 30, X.index)
    first, second = (
        cross_explain(LogisticRegression(), X.to_numpy(), labels, "haufe", cv=2, strata=given)
        for given in (strata, strata.sample(frac=1, random_state=0))
    )
    assert torch.equal(first.importance["haufe"], second.importance["haufe"])


def test_labels_may_hold_further_rows():
    X, y = make_data()
    forward, labels = fit_forward_func(X, y), pd.Series(y, X.index)
    first, second = (
        ExpectedBoCSoR(forward, X[5:], given).attribute_global() for given in (labels, y[5:])
    )
    pd.testing.assert_series_equal(first.counts, second.counts)


def test_sorted_edge_tables_align_by_name():
    space, rng = neuro.EdgeSpace(ATLAS, "tril"), np.random.default_rng(0)
    X, y = rng.normal(size=(80, 66)), np.arange(80) % 2

    def compute_edge_table(X, y):
        return space.map(X[y == 1].mean(0) - X[y == 0].mean(0)).edges()

    for explain in compute_edge_table, lambda X, y: compute_edge_table(X, y)["importance"]:
        assert abs(split_half(explain, X, y).correlations.mean()) < 0.25
    X[y == 1, 40] += 3
    test = permutation_test(compute_edge_table, X, y, n_permutations=19)
    assert space.map(test.p_fwe).values.argmin() == 40
    with pytest.raises(ValueError, match="not its top rows"):
        split_half(lambda X, y: compute_edge_table(X, y).head(10), X, y)


CLASS_ENCODINGS = [[1, 2, 3], [-1, 1, 5], [2, 1, 0], ["rest", "face", "house"], [10.0, 30.0, 20.0]]


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("class_values", CLASS_ENCODINGS, ids=str)
def test_class_encoding_does_not_change_maps(class_values, n_classes):
    X, y = make_data(n_classes=n_classes)
    labels, (class_0, class_1, _) = np.array(class_values)[y], class_values
    index_forward, forward = fit_forward_func(X, y), fit_forward_func(X, labels)
    tolerances = {"rtol": 1e-3, "atol": 1e-5}

    baseline, explainer = ExpectedBoCSoR(index_forward, X, y), ExpectedBoCSoR(forward, X, labels)
    result = explainer.attribute_global(class_0, class_1)
    assert f"{class_0}→{class_1}" in repr(result)
    np.testing.assert_allclose(result.counts, baseline.attribute_global(0, 1).counts, **tolerances)
    np.testing.assert_allclose(
        explainer.attribute_global().by_pair[class_0, class_1].counts, result.counts
    )
    np.testing.assert_allclose(
        explainer.attribute(X[:9], class_1), baseline.attribute(X[:9], 1), **tolerances
    )

    haufe = Haufe(forward, X)
    assert haufe.attribute(X[:1], class_0).iloc[0].idxmax() == PEAK_REGION
    assert haufe.attribute_global().patterns.loc[class_0].idxmax() == PEAK_REGION
    assert haufe.attribute_global().outputs == sorted(class_values[:n_classes])

    methods = ["expected_bocsor", "integrated_gradients"]
    for name, expected in compare(index_forward, X, y, methods).importance.items():
        for given in labels, pd.Series(labels, X.index).astype("category"):
            actual = compare(forward, X, given, methods).importance[name]
            np.testing.assert_allclose(actual, expected, **tolerances)


@pytest.mark.parametrize("class_values", [[1, 2], ["control", "patient"]])
def test_estimator_rejects_column_indices_as_classes(class_values):
    X, y = make_data()
    forward = fit_forward_func(X, np.array(class_values)[y])
    with pytest.raises(ValueError, match="not their column indices"):
        BoCSoR(forward, X, y)
    with pytest.raises(ValueError, match="not their column indices"):
        Haufe(forward, X).attribute(X, 0)
    assert not hasattr(forward, "column_of")
