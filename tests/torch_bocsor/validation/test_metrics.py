"""A study's scores, intervals, directions, class maps and models."""

import pickle
import threading
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from joblib import parallel_config
from scipy.special import logit
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import balanced_accuracy_score, mean_absolute_error, r2_score, roc_auc_score
from sklearn.model_selection import KFold, LeaveOneGroupOut, RepeatedKFold, cross_val_predict

from torch_bocsor import ExpectedBoCSoR, confirm_model, cross_explain, from_estimator
from torch_bocsor.validation import _refit_test

RNG = np.random.default_rng(0)
CLASSES = np.array(["c", "a", "b"])[np.arange(120) % 3]
X = RNG.normal(size=(120, 8))
X[:, :3] += (CLASSES[:, None] == ["a", "b", "c"]) * np.array([2.0, -2.0, 2.0])
AGE = 30 + 3 * X[:, 5] - 3 * X[:, 6] + 3 * RNG.normal(size=120)
run_study = partial(cross_explain, methods="haufe", cv=3)


@pytest.mark.parametrize("labels", [CLASSES, CLASSES == "a"])
def test_classification_metrics_match_sklearn(labels):
    study = run_study(LogisticRegression(), X, labels)
    areas = []
    for model, (_, test), scores in zip(
        study.models, study.splits, study.decision_scores, strict=True
    ):
        probabilities = model.predict_proba(X[test])
        probabilities = probabilities[:, 1] if scores.ndim == 1 else probabilities
        np.testing.assert_allclose(scores, logit(probabilities), atol=1e-6)
        areas.append(roc_auc_score(labels[test], probabilities, multi_class="ovr"))
    assert study.metrics.estimate.tolist() == pytest.approx([study.scores.mean(), np.mean(areas)])
    assert study.metrics.baseline.tolist() == pytest.approx([study.chance, 0.5])
    curves = study.plot().axes[0].lines[:-1]
    drawn = [np.diff(line.get_xdata()) @ line.get_ydata()[1:] for line in curves]
    assert np.mean(drawn) == pytest.approx(np.mean(areas), abs=1e-6)
    plt.close("all")


def test_regression_metrics_match_sklearn():
    study = run_study(Ridge(), X, AGE)
    expected = [study.scores.mean(), r2_score(AGE, study.predictions)]
    expected.append(mean_absolute_error(AGE, study.predictions))
    assert study.metrics.estimate.tolist() == pytest.approx(expected)
    assert study.metrics.baseline.tolist() == pytest.approx([0, 0, abs(AGE - AGE.mean()).mean()])
    figure, ax = plt.subplots()
    assert study.plot(ax) is figure and not ax.get_title()
    np.testing.assert_allclose(ax.collections[0].get_offsets(), np.c_[AGE, study.predictions])
    plt.close("all")


def test_auc_ignores_offsets_and_scales_of_folds():
    def fit_rescaled(inputs, labels):
        model, scale = RidgeClassifier().fit(inputs, labels), np.exp(inputs[:, 7].sum() / 3)
        model.coef_, model.intercept_ = scale * model.coef_, scale * model.intercept_ + scale / 5
        return model

    first, second = (run_study(fit, X, CLASSES == "a") for fit in (RidgeClassifier(), fit_rescaled))
    pd.testing.assert_series_equal(first.metrics.loc["auc"], second.metrics.loc["auc"])


@pytest.mark.parametrize("is_regression", [False, True])
def test_interval_width_matches_bootstrap_over_groups(is_regression):
    rng, groups = np.random.default_rng(1), np.arange(600) // 3
    truth = rng.normal(size=200)[groups]
    outputs = (truth + rng.normal(size=200)[groups] + 0.3 * rng.normal(size=600)) / 2
    labels, functions = truth > 0.4, [lambda y, x: balanced_accuracy_score(y, x > 0), roc_auc_score]
    if is_regression:
        labels, functions = truth, [lambda *pair: np.corrcoef(pair)[0, 1], r2_score]
        functions.append(mean_absolute_error)
    study = confirm_model(lambda x: x[:, 0], outputs[:, None], labels, "haufe", groups=groups)
    resamples = (3 * rng.integers(200, size=(300, 200, 1)) + np.arange(3)).reshape(300, -1)
    for function, (_, row) in zip(functions, study.metrics.iterrows(), strict=True):
        error = np.std([function(labels[rows], outputs[rows]) for rows in resamples])
        assert row.ci_high - row.ci_low == pytest.approx(2 * 1.96 * error, rel=0.12)


def test_intervals_do_not_shrink_with_repeats_or_copies():
    def measure_widths(*data, **options):
        metrics = run_study(Ridge(), *data, **options).metrics
        return (metrics.ci_high - metrics.ci_low).to_numpy()

    expected, rows = measure_widths(X, AGE), np.arange(480) // 4
    repeated = measure_widths(X, AGE, cv=RepeatedKFold(n_splits=3, n_repeats=4, random_state=0))
    np.testing.assert_allclose(repeated, expected, rtol=0.2)
    np.testing.assert_allclose(measure_widths(X[rows], AGE[rows], groups=rows), expected, rtol=0.2)


def test_intervals_have_width_for_perfect_scores_and_one_group_per_fold():
    labels = CLASSES == "a"
    perfect = run_study(RidgeClassifier(), X + 20 * labels[:, None], labels).metrics
    assert (perfect.estimate == 1).all() and perfect.ci_low.between(0.9, 0.98).all()
    runs = np.arange(120) // 15
    study = run_study(RidgeClassifier(), X, labels, groups=runs, cv=LeaveOneGroupOut())
    _, low, high, _ = study.metrics.loc["balanced_accuracy"]
    assert 4 < (high - low) / (study.scores.std(ddof=1) / 8**0.5) < 8


def test_baseline_is_model_of_confounds():
    confounds = pd.DataFrame({"motion": X[:, 5] + X[:, 7], "site": np.array(["u", "v"]).repeat(60)})
    cv = KFold(3, shuffle=True, random_state=0)
    study = run_study(Ridge(), X, AGE, confounds=confounds, cv=cv)
    expected = cross_val_predict(LinearRegression(), pd.get_dummies(confounds), AGE, cv=cv)
    assert study.metrics.baseline["r2"] == pytest.approx(r2_score(AGE, expected))
    assert "model of the confounds alone reached Pearson r" in study.describe()

    labels, model = CLASSES == "a", RidgeClassifier().fit(X, CLASSES == "a")
    noisy = X[:, 0] + X[:, 7]
    baseline = confirm_model(model, X, labels, "haufe", confounds=noisy).metrics.baseline
    assert baseline["auc"] == pytest.approx(roc_auc_score(labels, noisy), abs=0.03)
    assert baseline["balanced_accuracy"] > 0.65


def test_caution_flags_significant_r_with_negative_r2():
    rng = np.random.default_rng(0)
    outputs, noise = np.linalg.qr(np.c_[np.ones(900), rng.normal(size=(900, 2))])[0].T[1:] * 30
    labels = 0.18 * outputs + (1 - 0.18**2) ** 0.5 * noise
    with pytest.warns(UserWarning, match="r is 0.18 .* but R² is -0.03") as record:
        study = confirm_model(lambda x: 0.43 * x[:, 0], outputs[:, None], labels, "haufe")
    assert study.score_p < 0.001 and study.caution == str(record[0].message)
    assert study.caution in repr(study) and study.caution in study.describe()
    assert run_study(Ridge(), X, AGE).caution is None


@pytest.mark.filterwarnings("ignore:The model's scores|The method")
def test_constant_model_gets_finite_metrics():
    with pytest.warns(UserWarning, match="no better than chance"):
        study = run_study(DummyRegressor(), X, AGE)
    assert np.isfinite(study.metrics).all(axis=None) and study.titles == {"haufe": "Haufe"}


def test_describe_gives_intervals_and_strata():
    strata = pd.DataFrame({"site": np.repeat(["u", "v"], 60), "sex": np.tile(["F", "M"], 60)})
    study = run_study(Ridge(), X, AGE, strata=strata)
    assert "4 strata (u × F, u × M, v × F and v × M)" in study.describe()
    for name in "r", "r2":
        value, low, high, _ = study.metrics.loc[name]
        assert f"was {value:.2f} (95% CI {low:.2f} to {high:.2f}" in study.describe()


def test_signed_importance_has_sign_of_effect():
    study = cross_explain(Ridge(), (X * [1, 1, 1, 1, 1, 1, 1, 0]), AGE, cv=3)
    for name, signed in study.signed_importance.items():
        assert torch.equal(signed.abs(), study.importance[name])
        assert (signed.argmax(), signed.argmin()) == (5, 6) and study.class_importance[name] == {}


@pytest.mark.parametrize("feature_mask", [None, np.array([0, 1, 2, 3, 3, 4, 4, 4])])
def test_class_importance_finds_each_class_feature(feature_mask):
    frame, methods = pd.DataFrame(X, columns=list("abcdefgh")), ["expected_bocsor", "haufe"]

    def fit_reversed(inputs, labels):
        return LogisticRegression().fit(inputs.iloc[:, ::-1], labels)

    methods.append("integrated_gradients")
    options = {"n_permutations": 19, "levels": {"all": np.arange(8) // 3}}
    mask = None if feature_mask is None else pd.Series(feature_mask, frame.columns)
    study = cross_explain(fit_reversed, frame, CLASSES, methods, cv=3, feature_mask=mask, **options)
    assert list(study.titles.values()) == ["ExpectedBoCSoR", "Haufe", "Integrated Gradients"]
    assert study.quantities["haufe"] == "Correlation with the model's output"
    for name in methods:
        for value, importance in study.class_importance[name].items():
            test = study.tests[name].by_class[value]
            assert importance.idxmax() == value and test.observed.equals(importance)
            assert test.levels["all"].importance[0] == pytest.approx(importance.iloc[:3].mean())
            assert (study.signed_importance[name][value][value] < 0) == (value == "b")


def test_class_importance_pools_pairs_of_bocsor():
    model = from_estimator(LogisticRegression().fit(X, CLASSES))
    pairs = ExpectedBoCSoR(model, X, CLASSES).attribute_global().by_pair
    parts = [pairs[key] for key in [("a", "b"), ("b", "a"), ("b", "c"), ("c", "b")]]
    expected = sum(part.counts for part in parts) / sum(part.n_counterfactuals for part in parts)
    study = confirm_model(model, X, CLASSES, "expected_bocsor", n_permutations=19)
    torch.testing.assert_close(study.class_importance["expected_bocsor"]["b"], expected.clamp(0))


def fit_unpicklable(inputs, labels):
    model = Ridge().fit(inputs, labels)
    model.lock = threading.Lock()
    return model


def test_unpicklable_models_break_neither_workers_nor_checkpoints(tmp_path):
    expected = run_study(fit_unpicklable, X, AGE, checkpoint_directory=tmp_path)
    assert [type(model) for model in expected.models] == [Ridge] * 3
    assert pickle.loads(pickle.dumps(expected)).models == []
    with parallel_config(backend="loky"):
        assert run_study(Ridge(), X, AGE, n_jobs=2).models[2].coef_.shape == (8,)
        studies = [run_study(fit_unpicklable, X, AGE, n_jobs=2)]
    studies.append(run_study(fit_unpicklable, X, AGE, checkpoint_directory=tmp_path))
    for study in studies:
        assert study.metrics.equals(expected.metrics) and study.models == [None] * 3
        with pytest.raises(ValueError, match="cannot be pickled"):
            study.compute_deletion_curves()


def test_models_are_copies_of_a_shared_estimator():
    shared = Ridge()
    study = run_study(lambda inputs, labels: shared.fit(inputs, labels), X, AGE)
    for model, (train, _) in zip(study.models, study.splits, strict=True):
        np.testing.assert_allclose(model.coef_, Ridge().fit(X[train], AGE[train]).coef_)


def test_permuted_folds_keep_no_models_or_class_maps(monkeypatch):
    results, average_folds = [], _refit_test.average_folds
    monkeypatch.setattr(
        _refit_test, "average_folds", lambda folds: results.extend(folds) or average_folds(folds)
    )
    options = {"n_permutations": 2, "inference": "refit", "cv": 2}
    cross_explain(LogisticRegression(), X, CLASSES, "expected_bocsor", **options)
    assert len(results) == 4
    for result in results:
        assert result.model.model is None and result.decision_scores is None
        assert result.attributions["expected_bocsor"].class_maps is None
