"""Test the power and the error rate of `permutation_test` on the explainers' results."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso, LogisticRegression, Ridge

from tests.torch_bocsor.validation.common import find_significant
from torch_bocsor import (
    ExpectedBoCSoR,
    Haufe,
    compare,
    from_estimator,
    permutation_test,
    split_half,
)


def simulate_study(n_planted=30, difference=3.0, minority_count=40, seed=0):
    rng = np.random.default_rng(seed)
    y = (rng.permutation(80) < minority_count).astype(int)
    X = rng.normal(size=(80, 60))
    X[:, :n_planted] += difference * y[:, None]
    return X, y


def fit_logistic(X, y, C=1.0):
    return from_estimator(LogisticRegression(C=C).fit(X, y))


EXPLAINERS = {
    "ExpectedBoCSoR": lambda model, X, y: ExpectedBoCSoR(model, X, y).attribute_global(),
    "Haufe": lambda model, X, y: Haufe(model, X).attribute_global(),
}


@pytest.mark.parametrize("minority_count", [40, 16])
@pytest.mark.parametrize("name", EXPLAINERS)
def test_permutation_test_detects_dense_signal(name, minority_count):
    X, y = simulate_study(minority_count=minority_count)

    def explain(X, y):
        return EXPLAINERS[name](fit_logistic(X, y), X, y)

    test = permutation_test(explain, X, y, n_permutations=19)
    assert find_significant(test) == list(range(30))
    torch.testing.assert_close(test.observed, explain(X, y).importance)
    if name != "Haufe":  # whose statistic is that of the association test
        torch.testing.assert_close(test.statistic, explain(X, y).statistic)
    with pytest.raises(ValueError, match="Return the result object"):
        permutation_test(lambda X, y: explain(X, y).importance, X, y, n_permutations=19)


def test_permutation_test_rejects_averaged_importance():
    def explain(X, y):
        return (
            ExpectedBoCSoR(fit_logistic(X, y), X, y)
            .attribute_global()
            .importance.view(30, 2)
            .mean(1)
        )

    with pytest.raises(ValueError, match="Return the result object"):
        permutation_test(explain, *simulate_study(n_planted=56), n_permutations=19)


def test_comparison_gives_results_per_method():
    names = ["expected_bocsor", "haufe", "integrated_gradients"]
    X, y = simulate_study(n_planted=10)

    def explain(X, y):
        return compare(fit_logistic(X, y), X, y, names)

    tests = permutation_test(explain, X, y, n_permutations=19)
    assert [find_significant(tests[name]) for name in names] == [list(range(10))] * 3
    halves = split_half(explain, X, y, n_splits=1)
    assert list(halves) == names and all(r.correlations > 0.7 for r in halves.values())


def test_permutation_test_corrects_over_tuple_inputs():
    X, y = map(torch.as_tensor, simulate_study(n_planted=10))

    def explain(parts, y):
        model = fit_logistic(torch.cat(parts, dim=1).numpy(), y.numpy())
        return Haufe(lambda a, b: model(torch.cat([a, b], dim=1)), parts).attribute_global()

    first, second = permutation_test(explain, (X[:, :4], X[:, 4:]), y, n_permutations=19).p_fwe
    assert (first <= 0.05).all() and (second <= 0.05).sum() == 6


def test_permutation_test_recenters_majority_class_model():
    X, y = simulate_study(n_planted=10, minority_count=16)

    def explain(X, y, recenter=True):
        return ExpectedBoCSoR(
            fit_logistic(X, y, C=0.01), X, y, recenter=recenter
        ).attribute_global()

    with pytest.raises(ValueError, match="No row has a counterfactual"):
        explain(X, np.random.default_rng(0).permutation(y), recenter=False)
    test = permutation_test(explain, X, y, n_permutations=19)
    assert test.n_degenerate == 0 and test.null_maxima.min() > 2
    assert find_significant(test) == list(range(10))


def test_permutation_test_excludes_constant_models():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 60))
    age = X[:, 0] + 0.5 * rng.normal(size=80)

    def explain(X, y, alpha=0.3):
        return EXPLAINERS["ExpectedBoCSoR"](from_estimator(Lasso(alpha).fit(X, y)), X, y)

    test = permutation_test(explain, X, age, n_permutations=99)
    assert 0 < test.n_degenerate == (test.null_maxima == 0).sum() < 80
    assert test.p_values.min() >= 1 / (100 - test.n_degenerate)
    assert set(find_significant(test)) <= {0} and "degenerate" in repr(test)
    with pytest.warns(UserWarning, match="19 of 19 models .* too few"):
        assert (
            find_significant(
                permutation_test(lambda X, y: explain(X, y, 0.6), X, age, n_permutations=19)
            )
            == []
        )


def test_permutation_test_accepts_continuous_labels():
    rng = np.random.default_rng(0)
    age = rng.uniform(5, 40, 100)
    X = rng.normal(size=(100, 30))
    X[:, :3] += age[:, None] / 5

    def explain(X, y):
        return compare(from_estimator(Ridge(30).fit(X, y)), X, y, ["expected_bocsor", "haufe"])

    for test in permutation_test(explain, X, age, n_permutations=19).values():
        assert find_significant(test) == [0, 1, 2]
    assert split_half(explain, X, age, n_splits=2)["haufe"].correlations.min() > 0.6


def test_permutation_test_ignores_negative_statistic():
    X, y = simulate_study(n_planted=2)

    def explain(X, y):
        score = X[:, 0] - 0.3 * X[:, 1]
        median = float(np.median(score))
        return ExpectedBoCSoR(lambda x: x[:, 0] - 0.3 * x[:, 1] - median, X, y).attribute_global()

    test = permutation_test(explain, X, y, n_permutations=19)
    assert test.statistic[1] < -5 and test.observed[1] == 0 and test.p_values[1] == 1


def make_explain(C, use_labels=True, classes=(), **options):
    """Return an `explain` function that runs ExpectedBoCSoR on a logistic regression."""

    def explain(X, y):
        explainer = ExpectedBoCSoR(fit_logistic(X, y, C), X, y if use_labels else None, **options)
        return explainer.attribute_global(*classes)

    return explain


@pytest.mark.parametrize("options", [{}, {"use_labels": False}, {"classes": (0, 1)}])
def test_permutation_test_excludes_majority_class_models(options):
    X, y = simulate_study(n_planted=10, minority_count=16)
    with pytest.warns(UserWarning, match=r"19 of 19 models .* too few .*`recenter=True`"):
        test = permutation_test(make_explain(0.03, **options), X, y, n_permutations=19)
    assert (test.p_values == 1).all()


@pytest.mark.filterwarnings("ignore:.*independent")
def test_permutation_test_rejects_majority_class_observed():
    X, y = simulate_study(n_planted=2, difference=1.0, minority_count=16)
    assert 0 < LogisticRegression(C=0.03).fit(X, y).predict(X).sum() < 7
    with pytest.raises(ValueError, match=r"misclassifies most of a class.*`recenter=True`"):
        permutation_test(make_explain(0.03), X, y)


def test_permutation_test_recentering_controls_error_rate():
    error_count = detection_count = 0
    for seed in range(12):
        X, y = simulate_study(n_planted=10, minority_count=16, seed=seed)
        test = permutation_test(make_explain(0.02, recenter=True), X, y, n_permutations=19)
        detection_count += int((test.p_fwe[:10] <= 0.05).sum())
        error_count += bool((test.p_fwe[10:] <= 0.05).any())
    assert detection_count >= 0.9 * 120
    assert error_count <= 3  # the 99.8th percentile of Binomial(12, 0.05)


def test_recenter_moves_only_imbalanced_boundaries():
    X, y = simulate_study(n_planted=10, minority_count=16)
    assert torch.equal(make_explain(1, recenter=True)(X, y).counts, make_explain(1)(X, y).counts)

    def compute_logit(x, threshold=6.0):
        return x[:, 0] + x[:, 1] - threshold

    midpoint = np.mean([compute_logit(X[y == label], 0).mean() for label in (0, 1)])
    expected = ExpectedBoCSoR(lambda x: compute_logit(x, midpoint), X, y).attribute_global()
    actual = ExpectedBoCSoR(lambda x: compute_logit(x, 20), X, y, recenter=True).attribute_global()
    torch.testing.assert_close(actual.counts, expected.counts)


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("field", ["importance", "counts", "statistic"])
def test_permutation_test_rejects_bare_bocsor_maps(field, scale):
    def explain(X, y):
        return scale * getattr(make_explain(1)(X, y), field)

    with pytest.raises(ValueError, match="Return the result object"):
        permutation_test(explain, *simulate_study())


def test_permutation_test_greater_matches_result_object():
    X, y = simulate_study()
    explain = make_explain(1, recenter=True)
    expected = permutation_test(explain, X, y, n_permutations=19)
    actual = permutation_test(
        lambda X, y: 100 * explain(X, y).statistic, X, y, n_permutations=19, alternative="greater"
    )
    assert torch.equal(actual.p_values, expected.p_values)
    with pytest.raises(ValueError, match=r"`alternative` is 'greater', but .* a result object"):
        permutation_test(explain, X, y, alternative="greater")


@pytest.mark.filterwarnings("ignore:.*leaves too few")
def test_permutation_test_warns_without_recentering():
    X, y = simulate_study(n_planted=10, minority_count=16)
    with pytest.warns(UserWarning, match=r"predicted a single class.*`recenter=True`"):
        permutation_test(
            lambda X, y: make_explain(0.02)(X, y).statistic,
            X,
            y,
            n_permutations=19,
            alternative="greater",
        )


def test_permutation_test_warns_on_shrinking_map():
    def explain(X, y):
        return LogisticRegression().fit(X, y).coef_[0]

    with pytest.warns(UserWarning, match="no power.*Return the result object"):
        permutation_test(explain, *simulate_study(), n_permutations=19)


def test_permutation_test_needs_no_null_model_for_haufe():
    X, y = simulate_study(n_planted=10, minority_count=16)

    def explain(X, y):
        estimator = LogisticRegression(C=0.01).fit(X, y)
        weight, bias = torch.tensor(estimator.coef_[0]), float(estimator.intercept_[0])

        def compute_logits(x):
            return torch.stack([-(x @ weight + bias), x @ weight + bias], dim=1)

        return Haufe(compute_logits, X).attribute_global()

    test = permutation_test(explain, X, y, n_permutations=19)
    assert find_significant(test) == list(range(10))
