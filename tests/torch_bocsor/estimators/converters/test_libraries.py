"""Test the converters of the boosting libraries, nilearn and skorch."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from nilearn.connectome import ConnectivityMeasure
from nilearn.decoding import Decoder, DecoderRegressor
from sklearn import linear_model
from sklearn.cluster import KMeans
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from torch import nn

from tests.torch_bocsor.estimators import cases
from tests.torch_bocsor.estimators.cases import (
    Logistic,
    Scaler,
    assert_matches_predict,
    compute_importance,
    fit_clone,
    interpolate_rows,
    make_data,
)
from torch_bocsor import BoCSoR, ExpectedBoCSoR, from_estimator

skorch = pytest.importorskip("skorch")  # This also suppresses its import warnings.
BOOSTERS = [cases.make_catboost, cases.make_lightgbm, cases.make_xgboost]


@pytest.mark.parametrize("make_booster", BOOSTERS)
@pytest.mark.parametrize("columns", [range(9), range(109, 100, -1), [f"A8 {n}" for n in range(9)]])
def test_boosters_align_normalized_column_names(make_booster, columns):
    X, y = make_data(2)
    frame = pd.DataFrame(X, columns=columns)
    estimator = make_booster().fit(frame, y)
    importance = compute_importance(estimator, frame, y)
    assert (importance == compute_importance(make_booster().fit(X, y), X, y)).all()
    if columns != range(9):  # range(9) is indistinguishable from unnamed columns.
        reordered = ExpectedBoCSoR(from_estimator(estimator), frame.iloc[:, ::-1], y)
        by_name = reordered.attribute_global().importance.loc[list(columns)]
        assert (by_name == importance).all()


@pytest.mark.parametrize("classes", [[0, 1, 2], [4, 0, 2]])
def test_catboost_handles_unseen_classes(classes):
    X, y = make_data(3)
    labels = np.array(classes)[y]
    estimator = cases.make_catboost(classes_count=5).fit(X, labels)
    outputs = from_estimator(estimator)(torch.from_numpy(X))
    np.testing.assert_allclose(outputs, estimator.predict_proba(X), atol=1e-12)
    assert compute_importance(estimator, X, labels).any()


def test_catboost_converts_loaded_model(tmp_path):
    X, y = make_data(2)
    estimator = cases.make_catboost().fit(X, y)
    estimator.save_model(tmp_path / "model.cbm")
    loaded = type(estimator)().load_model(tmp_path / "model.cbm")
    assert (compute_importance(loaded, X, y) == compute_importance(estimator, X, y)).all()


def make_time_series():
    """Simulate time series in which region 1 correlates with region 0 in class 1."""
    series = np.random.default_rng(0).normal(size=(20, 25, 4))
    y = np.arange(20) % 2
    series[y == 1, :, 1] += 2 * series[y == 1, :, 0]
    return series, y


@pytest.mark.parametrize("kind", ["correlation", "partial correlation", "tangent"])
def test_connectivity_pipeline_explains_time_series(kind):
    series, y = make_time_series()
    estimator = fit_clone(
        make_pipeline(ConnectivityMeasure(kind=kind, vectorize=True), Logistic()), series, y
    )
    forward = from_estimator(estimator)
    margins = forward(torch.from_numpy(series)).diff()[:, 0]
    np.testing.assert_allclose(margins, estimator.decision_function(series), atol=1e-9)
    assert forward(torch.from_numpy(series[:1])).shape == (1, 2)
    by_region = compute_importance(estimator, series, y, feature_mask=np.arange(4))
    assert by_region.shape == (25, 4)
    assert by_region[0].argmax() in (0, 1)
    with pytest.raises(ValueError, match=r"\(scans, time, regions\)"):
        BoCSoR(forward, series[:, 0], y).attribute_global()


def make_net(cls, n_outputs, *output_layers, **options):
    torch.manual_seed(0)
    layers = nn.Linear(9, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, n_outputs), *output_layers
    return cls(nn.Sequential(*layers), lr=0.3, train_split=None, verbose=0, **options)


@pytest.mark.parametrize(
    ("estimator", "n_classes"),
    [
        (make_net(skorch.NeuralNetClassifier, 3, nn.Softmax(1)), 3),
        (make_net(skorch.NeuralNetClassifier, 3, criterion=nn.CrossEntropyLoss), 3),
        (make_net(skorch.NeuralNetBinaryClassifier, 1, threshold=0.6), 2),
    ],
)
def test_skorch_classifier_uses_fast_path(estimator, n_classes):
    X, y = make_data(n_classes)
    X = X.astype(np.float32)
    pipeline = make_pipeline(Scaler(), estimator).fit(
        X, y if n_classes > 2 else y.astype(np.float32)
    )
    forward, points = from_estimator(pipeline), interpolate_rows(X).astype(np.float32)
    assert (forward(torch.from_numpy(points)).argmax(dim=1) == pipeline.predict(points)).all()
    for rows in X, X.astype(float):
        assert ExpectedBoCSoR(forward, rows, y).attribute_global().path == "fast"


def test_skorch_regressor_matches_predict():
    X, y = (array.astype(np.float32) for array in make_data(None))
    estimator = make_net(skorch.NeuralNetRegressor, 1).set_params(lr=0.01).fit(X, y[:, None])
    outputs = from_estimator(estimator)(torch.from_numpy(X))
    assert outputs.requires_grad
    np.testing.assert_allclose(outputs.detach(), estimator.predict(X), 1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("n_classes", [2, 3, None])
def test_decoder_accepts_masked_voxels(n_classes):
    X, y = make_data(n_classes, n_features=27)
    images = nib.Nifti1Image(X.T.reshape(3, 3, 3, -1), np.eye(4))
    mask = nib.Nifti1Image(np.ones((3, 3, 3), np.uint8), np.eye(4))
    cls = Decoder if n_classes else DecoderRegressor
    decoder = cls(mask=mask, cv=2, screening_percentile=100).fit(images, y)
    voxels = decoder.masker_.transform(images)
    forward = from_estimator(decoder)
    outputs = forward(torch.from_numpy(voxels))
    if n_classes is None:
        np.testing.assert_allclose(outputs[:, 0], decoder.predict(images))
    else:
        assert (forward.classes_[outputs.argmax(dim=1)] == decoder.predict(images)).all()
        assert ExpectedBoCSoR(forward, voxels, y).attribute_global().path == "fast"


@pytest.mark.parametrize(
    "estimator",
    [
        *(make_booster() for make_booster in BOOSTERS),
        Logistic(),
        linear_model.Ridge(),
        make_pipeline(Scaler(), Logistic()),
        GridSearchCV(Logistic(), {"C": [1]}, cv=2, refit=False).fit(*make_data(2)),
        KMeans(2).fit(make_data(2)[0]),
        Scaler().fit(make_data(2)[0]),
        make_net(skorch.NeuralNetClassifier, 2),
        nn.Linear(2, 2),
    ],
)
def test_from_estimator_rejects_unfitted_and_non_estimators(estimator):
    with pytest.raises(TypeError, match="must be a fitted classifier or regressor"):
        from_estimator(estimator)


def test_catboost_threshold_matches_predict():
    X, y = make_data(2)
    estimator = cases.make_catboost().fit(X, y)
    estimator.set_probability_threshold(0.8)
    assert_matches_predict(estimator, interpolate_rows(X))
    assert (
        BoCSoR(from_estimator(estimator), X, y, percentile=100).attribute_global().path == "trees"
    )
