"""Test that `from_estimator` reproduces the estimator on every backend, and validates its input."""

import pickle

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import linear_model, preprocessing, svm
from sklearn.compose import ColumnTransformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

from tests.test_manual import read_python_blocks
from tests.torch_bocsor import oracle
from tests.torch_bocsor.estimators import cases
from tests.torch_bocsor.estimators.cases import (
    Logistic,
    compute_importance,
    fit_clone,
    get_fitted,
    interpolate_rows,
    make_data,
)
from torch_bocsor import BoCSoR, ExpectedBoCSoR, Haufe, from_estimator

CLASS_NAMES = np.array(["chair", "face", "house"])
EXPECTED_PATHS = {
    **dict.fromkeys(cases.AFFINE, "fast"),
    **dict.fromkeys(cases.DIFFERENTIABLE | cases.BLACK_BOX, "dense"),
}
ENCODER = make_pipeline(SimpleImputer(), preprocessing.OneHotEncoder())


def predict_labels(forward, X):
    return forward.classes_[forward(torch.from_numpy(X)).argmax(dim=1)]


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("name", cases.CLASSIFIERS)
def test_from_estimator_argmax_equals_predict(name, n_classes):
    estimator, X = get_fitted(name, n_classes), interpolate_rows(make_data(n_classes)[0])
    forward = pickle.loads(pickle.dumps(from_estimator(estimator)))
    if name == "XGBoost forest":  # Its float32 softmax can round two different margins to a tie.
        first, second = forward(torch.from_numpy(X)).topk(2).values.T
        X = X[((first == second) | (first - second > 1e-7)).numpy()]
    assert predict_labels(forward, X).tolist() == estimator.predict(X.copy()).ravel().tolist()
    outputs = forward(torch.from_numpy(X[:50]).float().requires_grad_())
    assert outputs.dtype == torch.float32
    assert forward.probabilities == np.allclose(outputs.detach().sum(dim=1), 1)
    if name in cases.DIFFERENTIABLE | cases.BLACK_BOX:
        assert outputs.requires_grad == (name in cases.DIFFERENTIABLE)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", EXPECTED_PATHS)
@pytest.mark.filterwarnings("ignore:The map relies on only")
def test_bocsor_counts_match_predict_oracle(name, n_classes):
    X, y = make_data(n_classes)
    estimator = get_fitted(name, n_classes)
    options = {"percentile": 30, "k": 2, "steps": 6}

    def predict_one_hot(row):
        return np.eye(n_classes)[estimator.predict(row[None].copy()).item()]

    expected = oracle.explain_all_pairs(predict_one_hot, X, y, [(0, 1)], **options)
    result = BoCSoR(from_estimator(estimator), X, y, **options).attribute_global(0, 1)
    assert expected.binary_scores.any()
    assert result.counts.tolist() == expected.binary_scores.sum(axis=0).tolist()
    assert result.path == EXPECTED_PATHS[name]


@pytest.mark.parametrize("name", cases.REGRESSORS)
def test_from_estimator_returns_regressor_predictions(name):
    estimator, X = get_fitted(name, None), interpolate_rows(make_data(None)[0])
    forward = from_estimator(estimator)
    outputs = forward(torch.from_numpy(X).requires_grad_())
    tolerance = 1e-6 if "XGBoost" in name else 1e-12  # XGBoost sums in float32.
    np.testing.assert_allclose(outputs.detach(), estimator.predict(X)[:, None], tolerance)
    assert (forward.classes_, forward.probabilities) == (None, False)
    assert outputs.requires_grad == (name not in cases.TREE_REGRESSORS)


@pytest.mark.parametrize(
    "name",
    [
        *("ridge regression", "MLP regression", "kernel ridge", "GP regression"),
        *("scaled target", "regression forest", "XGBoost regression"),
    ],
)
def test_from_estimator_converts_multi_target_regressors(name):
    X, y = make_data(None)
    estimator = fit_clone(cases.REGRESSORS[name], X, np.column_stack([y, X[:, 5] + 5]))
    forward, X = from_estimator(estimator), interpolate_rows(X)
    expected = estimator.predict(X)
    estimator.predict = None  # The converted model must not call it.
    np.testing.assert_allclose(forward(torch.from_numpy(X)), expected, 1e-6)


@pytest.mark.parametrize(
    "name",
    [
        *("ridge", "MLP", "PCA and SVC", "SVC", "search", "columns", "kernel PCA", "splines"),
        *("bagged votes", "RFE", "boosting", "CatBoost", "XGBoost", "LightGBM", "mixed voting"),
    ],
)
def test_from_estimator_accepts_dataframes_and_string_labels(name):
    X, y = make_data(3)
    frame = pd.DataFrame(X, columns=list("abcdefghi"))
    names = (
        np.arange(3) if name == "XGBoost" else CLASS_NAMES
    )  # XGBoost accepts only class indices.
    forward = from_estimator(fit_clone(cases.CLASSIFIERS[name], frame, pd.Series(names[y])))
    array_forward = from_estimator(get_fitted(name, 3))
    assert forward.classes_.tolist() == names.tolist()
    np.testing.assert_allclose(
        ExpectedBoCSoR(forward, frame, names[y]).attribute_global(*names[1:]).counts,
        ExpectedBoCSoR(array_forward, X, y).attribute_global(1, 2).counts,
        atol=1e-7,
    )
    np.testing.assert_allclose(
        Haufe(forward, frame).attribute(frame, names[1]),
        Haufe(array_forward, X).attribute(X, 1),
        1e-5,
    )
    frames = frame.iloc[:, ::-1], frame
    reordered, original = (ExpectedBoCSoR(forward, inputs, names[y]) for inputs in frames)
    assert reordered.attribute_global().counts.equals(original.attribute_global().counts)


class SVCSubclass(svm.SVC):
    pass


@pytest.mark.parametrize("cls", [svm.SVC, SVCSubclass])
@pytest.mark.parametrize("break_ties", [False, True])
def test_convert_svc_matches_predict_on_ties(cls, break_ties):
    rng = np.random.default_rng(0)
    estimator = cls(kernel="linear").fit(rng.normal(size=(60, 4)), np.arange(60) % 5)
    X = rng.normal(size=(3000, 4)).astype(np.float32)
    assert (estimator.decision_function(X).argmax(1) != estimator.predict(X)).any()
    estimator.break_ties = break_ties
    assert (predict_labels(from_estimator(estimator), X) == estimator.predict(X)).all()


def test_lda_matches_float64_on_raw_haxby(real_data):
    directory = real_data / "haxby"
    mask = nib.load(directory / "mask.nii.gz").get_fdata() > 0
    conditions = np.loadtxt(directory / "attributes_literal.txt", dtype=str)[:, 0]
    X = np.asarray(nib.load(directory / "bold.nii.gz").dataobj)[mask].T[conditions != "rest"]
    y = conditions[conditions != "rest"]
    estimator = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto").fit(X, y)
    forward = from_estimator(estimator)
    scores = estimator.decision_function(X)
    assert np.abs(scores).min() > 9e5
    np.testing.assert_allclose(forward(torch.from_numpy(X).double()), scores, 0, 1e-6)
    exact, raw = (Haufe(forward, rows).attribute_global() for rows in (X.astype(float), X))
    assert raw.rank == 7
    np.testing.assert_allclose(raw.importance, exact.importance, 1e-5)
    expected = compute_importance(estimator, X.astype(float), y)
    np.testing.assert_allclose(compute_importance(estimator, X, y), expected, 1e-5, 1e-9)


@pytest.mark.parametrize(
    "estimator",
    [
        cases.make_catboost(cat_features=("site",)),
        cases.make_xgboost(enable_categorical=True),
        cases.make_lightgbm(),
        cases.make_histogram_boosting(),
        make_pipeline(
            ColumnTransformer([("sites", ENCODER, ["site"])], remainder="passthrough"),
            Logistic(),
        ),
        cases.make_calibrated(cases.make_xgboost(enable_categorical=True)),
    ],
)
def test_from_estimator_rejects_categorical_features(estimator):
    X, y = make_data(2)
    frame = pd.DataFrame(X, columns=list("abcdefghi"))
    frame.insert(2, "site", pd.Categorical(np.arange(len(X)) % 3))
    with pytest.raises(ValueError, match=r"treats the features \[site\] as categorical"):
        from_estimator(estimator.fit(frame, y))


@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.RidgeClassifier(),
        MLPClassifier(3, max_iter=2),
        cases.make_forest(),
        cases.make_xgboost(),
        cases.make_catboost(loss_function="MultiLogloss"),
    ],
)
def test_from_estimator_rejects_multilabel_classifiers(estimator):
    X, y = make_data(3)
    with pytest.raises(TypeError, match="is a multilabel classifier"):
        from_estimator(fit_clone(estimator, X, np.column_stack([y > 0, y > 1]).astype(int)))


def test_from_estimator_rejects_wrong_feature_count():
    X, y = make_data(2)
    with pytest.raises(ValueError, match=r"rows of 9 features, but got rows of shape \(8,\)"):
        BoCSoR(from_estimator(Logistic().fit(X, y)), X[:, 1:], y).attribute_global()


def test_manual_examples_find_planted_feature():
    namespace = {}
    for block in read_python_blocks("docs/estimators.md"):
        exec(block, namespace)
        assert np.asarray(namespace.pop("result").importance).argmax() == 0
