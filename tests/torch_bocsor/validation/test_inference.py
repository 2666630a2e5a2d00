"""Test the association test and the model-use test through `cross_explain` and `confirm_model`."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from captum.attr import DeepLift, Saliency
from nilearn.mass_univariate import permuted_ols
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import KFold, LeaveOneGroupOut, RepeatedStratifiedKFold
from sklearn.svm import SVC

from tests.torch_bocsor.common import make_mlp, train_model
from tests.torch_bocsor.validation.common import find_significant
from torch_bocsor import confirm_model, cross_explain

run_study = partial(cross_explain, n_permutations=199)
ignore_chance = pytest.mark.filterwarnings("ignore:The held-out")


def simulate_study(n_rows=120, n_features=24, class_count=2, seed=0):
    """Return data in which feature 0 rises with the last class, and feature 1 falls."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(n_rows) % class_count
    inputs = rng.normal(size=(n_rows, n_features))
    inputs[:, :2] += np.outer(labels == class_count - 1, [1.8, -1.8])
    return inputs, labels


def train_network(inputs, labels):
    model = make_mlp(inputs.shape[1], int(labels.max()) + 1)
    return train_model(model, torch.as_tensor(inputs), torch.as_tensor(labels), epochs=30)


def create_recording_fit(calls):
    def fit(inputs, labels):
        calls.append(inputs)
        return RidgeClassifier().fit(inputs, labels)

    return fit


@pytest.mark.parametrize("class_count", [2, 3])
def test_every_method_finds_planted_features(class_count):
    methods = {
        name: name for name in ("expected_bocsor", "haufe", "integrated_gradients", "gradient_shap")
    } | {"ablation": "feature_ablation", "deep_lift": lambda model, *_: DeepLift(model)}
    inputs, labels = map(torch.as_tensor, simulate_study(150, class_count=class_count))
    with pytest.warns(UserWarning, match="hooks"):  # DeepLift's own
        study = run_study(train_network, inputs, labels, methods)
    assert study.score_p == 1 / 200
    for name, test in study.tests.items():
        assert (test.p_fwe <= 0.01).nonzero().flatten().tolist() == [0, 1], name
        assert test.kind == ("association" if name == "haufe" else "model_use")
        assert list(test.by_class) == [0, 1, 2] * (class_count == 3)
    direction = study.tests["haufe"].by_class.get(2, study.tests["haufe"]).statistic
    assert direction[0] > 4 and direction[1] < -4


def test_model_use_ignores_class_order_and_names():
    inputs, labels = simulate_study()
    names = np.array(["b", "a"])[labels]
    study = run_study(RidgeClassifier(), inputs, names)
    assert study.classes == ["a", "b"] and study.effect[0] < -0.5 < 0.5 < study.effect[1]
    assert study.tests["haufe"].statistic[0] < -4
    assert study.tests["expected_bocsor"].statistic[:2].min() > 4


def test_blocks_train_only_on_earlier_blocks():
    inputs, labels = simulate_study()
    calls, groups = [], np.arange(120) // 2
    run_study(create_recording_fit(calls), pd.DataFrame(inputs), labels, groups=groups)
    rows = [set(call.index) for call in calls]
    assert len(rows) == 8  # the last fold's model also serves the last block
    held_out = [set(range(120)) - train for train in rows[:5]]
    assert rows[5:] == [set().union(*held_out[:count]) for count in (1, 2, 3)]


@pytest.mark.parametrize(
    ("cv", "fit_count"),
    [
        (2, 2 + 4),
        (KFold(3), 3 + 1),
        (RepeatedStratifiedKFold(n_splits=2, n_repeats=2, random_state=0), 4 + 4),
        (20, 20 + 9),
    ],
)
def test_block_count_follows_cv(cv, fit_count):
    calls = []
    study = run_study(create_recording_fit(calls), *simulate_study(), cv=cv)
    assert len(calls) == fit_count and find_significant(study.tests["expected_bocsor"]) == [0, 1]


def test_model_use_finds_interaction_that_association_misses():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(400, 6))
    labels = (inputs[:, 0] * inputs[:, 1] > 0).astype(int)
    study = run_study(SVC(), inputs, labels)
    assert find_significant(study.tests["expected_bocsor"]) == [0, 1]
    assert find_significant(study.tests["haufe"]) == []


@pytest.mark.parametrize("has_confounds", [False, True])
def test_association_agrees_with_permuted_ols(has_confounds):
    rng = np.random.default_rng(0)
    confounds = rng.normal(size=(200, 2))
    labels = confounds[:, 0] + rng.normal(size=200)
    inputs = rng.normal(size=(200, 60)) + np.outer(labels, np.linspace(0, 0.5, 60))
    confounds = confounds if has_confounds else None
    study = cross_explain(Ridge(), inputs, labels, "haufe", confounds=confounds, n_permutations=999)
    expected = permuted_ols(
        labels[:, None], inputs, confounds, n_perm=999, random_state=0, output_type="dict"
    )
    t, is_significant = expected["t"][0], expected["logp_max_t"][0] >= -np.log10(0.05)
    degrees_of_freedom = 198 - 2 * has_confounds
    np.testing.assert_allclose(study.effect, t / np.sqrt(t**2 + degrees_of_freedom), atol=1e-6)
    test = study.tests["haufe"]
    assert np.corrcoef(test.statistic, t)[0, 1] > 0.98
    assert ((test.p_fwe.numpy() <= 0.05) != is_significant).sum() <= 4 < is_significant.sum()


def test_confounds_remove_confounded_findings():
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"age": rng.normal(size=300), "site": rng.choice(list("abc"), 300)})
    labels = (table.age + (table.site == "a") + rng.normal(size=300) > 0.3).to_numpy(int)
    inputs = rng.normal(size=(300, 12))
    inputs[:, :3] += np.column_stack([1.5 * labels, 2 * table.age, 6 * (table.site == "a")])
    unadjusted = run_study(RidgeClassifier(), inputs, labels)
    assert find_significant(unadjusted.tests["haufe"]) == [0, 1, 2]
    study = run_study(RidgeClassifier(), inputs, labels, confounds=table)
    assert [find_significant(test) for test in study.tests.values()] == [[0], [0]]
    assert "confounds (age and site) were regressed out" in study.describe()
    assert "model-use test" in study.describe() and "association test" in study.describe()


@ignore_chance
@pytest.mark.parametrize("container", [np.asarray, torch.as_tensor, pd.DataFrame])
def test_confounds_use_training_coefficients(container):
    inputs, labels = simulate_study()
    inputs[:, 5] = 0.1
    age, calls = np.random.default_rng(1).normal(size=120), []
    cross_explain(
        create_recording_fit(calls), container(inputs), labels, cv=KFold(3), confounds=age
    )
    slopes = np.polyfit(age[40:], inputs[40:], 1)[0]
    expected = inputs[40:] - np.outer(age[40:] - age[40:].mean(), slopes)
    assert type(calls[0]) is type(container(inputs))
    np.testing.assert_allclose(calls[0], expected, atol=1e-9)
    assert (np.asarray(calls[0])[:, 5] == 0.1).all()


def test_confounds_allow_held_out_site():
    inputs, labels = simulate_study(160)
    site = np.array(list("abcd"))[np.arange(160) // 40]
    study = run_study(RidgeClassifier(), inputs, labels, cv=KFold(4), confounds=site)
    assert find_significant(study.tests["expected_bocsor"]) == [0, 1]


def test_confounds_and_levels_join_by_name():
    inputs, labels = simulate_study()
    frame = pd.DataFrame(inputs).add_prefix("edge_").add_prefix("sub-", axis=0)
    confounds = pd.DataFrame({"motion": frame.edge_0 + frame.edge_5, "sex": frame.edge_6 > 0})
    level = pd.Series(list("abcd"), dtype="category").repeat(6).set_axis(frame.columns)
    expected, actual = (
        run_study(RidgeClassifier(), frame, labels, confounds=table, levels={"set": sets})
        for table, sets in [(confounds, level), (confounds[::-1], level[::-1])]
    )
    for name, test in actual.tests.items():
        pd.testing.assert_frame_equal(test.levels["set"], expected.tests[name].levels["set"])
    with pytest.raises(ValueError, match=r"levels\['set'\].*unknown: \[edge_x\]"):
        run_study(Ridge(), frame, labels, levels={"set": level.rename({"edge_3": "edge_x"})})


def test_levels_sum_their_members():
    inputs, labels = simulate_study()
    names = np.array(["mixed"] * 2 + ["null"] * 21 + [None])
    membership = pd.DataFrame({"first": np.arange(24) < 1, "both": np.arange(24) < 2})
    levels = {"set": names, "overlap": membership.astype(pd.SparseDtype(int, 0))}
    study = run_study(RidgeClassifier(), inputs, labels, levels=levels)
    use, association = (test.levels["set"] for test in study.tests.values())
    # Opposite effects cancel in a sum of features, but a model weights them by their signs.
    assert use.p_fwe["mixed"] <= 0.05 < min(use.p_fwe["null"], association.p_fwe["mixed"])
    assert use.index.name == "set" and use.n_features.to_dict() == {"mixed": 2, "null": 21}
    assert use.importance["mixed"] == pytest.approx(study.importance["expected_bocsor"][:2].mean())
    assert use.effect["mixed"] == pytest.approx(study.effect[:2].mean())

    sums = np.column_stack([inputs[:, 0], inputs[:, :2].sum(axis=1)])
    expected = run_study(RidgeClassifier(), sums, labels, "haufe").tests["haufe"]
    table = study.tests["haufe"].levels["overlap"]
    np.testing.assert_allclose(table.statistic, expected.statistic, atol=1e-4)
    np.testing.assert_allclose(table.p_fwe, expected.p_fwe)


def test_clusters_split_by_sign_and_count_tied_features_once():
    rng = np.random.default_rng(0)
    labels, values = np.arange(200) % 2, rng.normal(size=(200, 30))
    values[:, 10:17] += np.outer(labels, [1, 1, 1, 1, -1, -1, -1])
    chain = sparse.eye(30, k=1)
    levels = {"cluster": sparse.block_diag([chain, chain])}
    study = run_study(
        RidgeClassifier(100), np.tile(values, 2), labels, feature_mask=np.arange(60) % 30,
        levels=levels,
    )  # fmt: skip
    table = study.tests["haufe"].levels["cluster"].query("p_fwe <= 0.05")
    assert table.n_features.to_dict() == {1: 4, 2: 3}
    assert table.features[2].tolist() == [14, 15, 16, 44, 45, 46]
    excesses = study.tests["haufe"].statistic[14:17] + 3.1
    assert table.statistic[2] == pytest.approx(float(excesses.sum()), abs=1e-4)
    assert study.tests["expected_bocsor"].levels["cluster"].n_features[1] == 7
    assert "30 features" in study.describe() and "beyond z = 3.1" in study.describe()


@ignore_chance
def test_cluster_table_may_be_empty():
    inputs, labels = simulate_study()
    levels = {"cluster": sparse.eye(22, k=1)}
    study = run_study(RidgeClassifier(), inputs[:, 2:], labels, levels=levels, cluster_threshold=5)
    table = study.tests["haufe"].levels["cluster"]
    assert table.empty and {"p_fwe", "features"} <= set(table)


@ignore_chance
@pytest.mark.parametrize("design", ["unequal variance", "sparse", "repeated scans"])
def test_error_rate_is_controlled(design):
    error_counts = np.zeros(2)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        groups = np.arange(100) // (2 if design == "repeated scans" else 1)
        labels = (groups % 5 == 0).astype(int)
        inputs = rng.normal(size=(100, 50))[groups] + 0.3 * rng.normal(size=(100, 50))
        inputs *= (1 + labels[:, None]) if design == "unequal variance" else 1
        inputs = (inputs > 1.5) * 1.0 if design == "sparse" else inputs
        weights = rng.normal(size=50)
        study = confirm_model(
            lambda x, weights=weights: x @ torch.as_tensor(weights), inputs, labels,
            ["feature_ablation", "haufe"], groups=groups, n_permutations=99, seed=seed,
        )  # fmt: skip
        error_counts += [bool(find_significant(test)) for test in study.tests.values()]
    assert error_counts.max() <= 6  # the 99.6th percentile of Binomial(40, 0.05)


def test_auto_refits_only_where_needed():
    inputs, labels = simulate_study()
    methods = {"swaps": "expected_bocsor", "saliency": lambda model, *_: Saliency(model)}
    study = cross_explain(LogisticRegression(), inputs, labels, methods, cv=2, n_permutations=19)
    assert [test.kind for test in study.tests.values()] == ["model_use", "refit"]
    assert "For Saliency, a refit test" in study.describe()
    with pytest.raises(ValueError, match="'saliency' takes no baseline"):
        run_study(LogisticRegression(), inputs, labels, methods, confounds=inputs[:, 9])

    options = {"groups": np.arange(120) // 10, "cv": 2, "n_permutations": 19}
    study = cross_explain(RidgeClassifier(), inputs, labels, **options)
    assert [test.kind for test in study.tests.values()] == ["refit", "association"]


def test_holdout_handles_conditions_within_runs():
    inputs, labels = simulate_study(240)
    runs = np.arange(240) // 20
    inputs += 5 * np.random.default_rng(1).normal(size=(12, 24))[runs] * (np.arange(24) > 1)
    options = {"groups": runs, "cv": LeaveOneGroupOut(), "inference": "holdout"}
    study = cross_explain(RidgeClassifier(), inputs, labels, n_permutations=999, **options)
    assert [find_significant(test) for test in study.tests.values()] == [[0, 1]] * 2


@pytest.mark.filterwarnings("ignore:.*leaves too few")
def test_describe_counts_the_permutations_used():
    inputs, labels = simulate_study(24)
    labels = np.tile([1, 0, 0, 0, 0, 0], 4)
    inputs[:, 3] += 9 * labels
    study = cross_explain(RidgeClassifier(), inputs, labels, cv=KFold(3), n_permutations=60)
    count = study.tests["expected_bocsor"].n_permutations
    assert 10 < count < 50 and f"on {count} permutations" in study.describe()
    assert study.score_p == 1 / (1 + count)


def test_trees_give_unused_features_a_p_value_of_one():
    inputs, labels = simulate_study(200)
    inputs[:, 7] = 3
    study = run_study(
        HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=5), inputs, labels
    )
    for test in study.tests.values():
        assert find_significant(test) == [0, 1] and test.p_values[7] == 1


AGE = np.random.default_rng(0).normal(size=120)
LABELS = simulate_study()[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confounds": pd.DataFrame({"fd": np.where(AGE > 2, np.nan, AGE)})}, "'fd'.* is missing"),
        ({"confounds": pd.Series(["a", None] * 60, name="site")}, "'site'.* is missing"),
        (
            {"confounds": pd.DataFrame({"age": AGE, "dose": AGE / 9 + LABELS})},
            r"\[dose\] determine",
        ),
        ({"confounds": np.array(["x", "y"])[LABELS], "n_permutations": 0}, "determine `labels`"),
        ({"confounds": np.random.default_rng(0).normal(size=(120, 15))}, "block .* 24 samples"),
        ({"confounds": pd.Series([*AGE[1:].astype(str), "n/a"])}, "such as 'n/a'"),
        ({"confounds": AGE[:-1]}, r"shape \(119,\)"),
        ({"levels": {"set": np.arange(23)}}, "describes 23 features, but `inputs` has 24"),
        ({"levels": {"set": pd.DataFrame({"id": np.arange(24)})}}, "other than 0 and 1"),
        ({"levels": {"set": [None] * 24}}, "no feature"),
        ({"levels": {"set": np.arange(24)}, "n_permutations": 0}, "`n_permutations` is 0"),
        ({"levels": {"set": np.arange(24)}, "inference": "refit"}, "tests single features"),
        ({"groups": np.arange(120) // 20, "inference": "holdout"}, "needs 6"),
        ({"inference": "sequential"}, "`inference` must be one of"),
        ({"cluster_threshold": 0.001}, "must be a z value"),
    ],
)
def test_cross_explain_validates_inference_before_training(spy, options, message):
    with pytest.raises(ValueError, match=message):
        run_study(spy, *simulate_study(), **options)
    assert not spy.calls


def test_confirm_model_joins_reordered_columns():
    inputs, labels = simulate_study(240)
    frame = pd.DataFrame(inputs).add_prefix("edge_")
    model = RidgeClassifier().fit(frame[:120], labels[:120])
    methods = ["expected_bocsor", "haufe", "integrated_gradients"]
    expected, actual = (
        confirm_model(model, cohort, labels[120:], methods, n_permutations=199)
        for cohort in (frame[120:], frame[120:].iloc[:, ::-1])
    )
    assert expected.score_p == 1 / 200 and "trained on other data" in expected.describe()
    for name, test in expected.tests.items():
        assert find_significant(test) == [0, 1]
        pd.testing.assert_series_equal(
            actual.tests[name].statistic[::-1], test.statistic, atol=1e-4
        )


def test_confirm_model_rejects_reversed_effect():
    inputs, labels = simulate_study()
    model = RidgeClassifier().fit(inputs, labels)
    cohort, cohort_labels = simulate_study(seed=1)
    cohort[:, 1] *= -1
    with pytest.warns(UserWarning, match="no better than chance"):
        study = confirm_model(model, cohort, cohort_labels, n_permutations=199)
    assert find_significant(study.tests["expected_bocsor"]) == [0]
    assert find_significant(study.tests["haufe"]) == [0, 1]
