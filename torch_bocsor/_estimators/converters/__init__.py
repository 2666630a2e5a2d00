"""Dispatch an estimator to the converter of its library, and verify the result.

No converter imports an optional library: each recognizes estimators by package and class name.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

from torch_bocsor._estimators import black_box
from torch_bocsor._estimators.base import (
    CategoricalFeaturesError,
    ConvertedModel,
    EstimatorMetadata,
    LibraryConverter,
    MultilabelError,
)
from torch_bocsor._estimators.converters import (
    catboost,
    lightgbm,
    nilearn,
    sklearn,
    skorch,
    xgboost,
)
from torch_bocsor._estimators.converters.common import get_class_name
from torch_bocsor._estimators.steps import Columnwise, Sequential

_CONVERTERS: dict[str, LibraryConverter] = {
    "catboost": catboost,
    "lightgbm": lightgbm,
    "nilearn": nilearn,
    "skorch": skorch,
    "xgboost": xgboost,
}
"""By package name. Any other estimator is assumed to follow scikit-learn's conventions."""
_MAX_SPARSE_CHECK_ROW_COUNT = 256


def adapt_booster(estimator: object) -> BaseEstimator:
    """Give a `Booster` of XGBoost or LightGBM scikit-learn's interface, and return others as is."""
    if get_class_name(estimator, "xgboost") == "Booster":
        return xgboost.adapt_booster(estimator)
    if get_class_name(estimator, "lightgbm") == "Booster":
        return lightgbm.adapt_booster(estimator)
    return estimator


def get_metadata(estimator: BaseEstimator) -> EstimatorMetadata:
    """Return the features of a pipeline's first step, with the classes of its last step."""
    steps = sklearn.pipelines.flatten_pipeline(estimator)
    metadata = _get_converter(steps[0]).get_metadata(steps[0])
    if len(steps) == 1:
        return metadata
    return replace(metadata, classes=_get_converter(steps[-1]).get_metadata(steps[-1]).classes)


def convert_estimator(estimator: BaseEstimator) -> ConvertedModel:
    """Convert `estimator` to PyTorch, or wrap it as a black box if no conversion matches it."""
    metadata = get_metadata(estimator)
    if len(indices := metadata.categorical_indices):
        names = metadata.feature_names or range(max(indices) + 1)
        raise CategoricalFeaturesError.from_features(estimator, [names[i] for i in indices])

    model = _try_conversion(estimator)
    if model and (model.is_verified or black_box.verify_model(model, estimator, metadata)):
        # Meta-estimators dispatch on which methods exist, so expose exactly the estimator's own.
        originals = black_box.wrap_methods(estimator, metadata)
        methods = {name: model.methods.get(name, method) for name, method in originals.items()}
        return replace(model, methods=methods, check_inputs=None, is_verified=True)
    if get_class_name(estimator) not in sklearn.meta_estimators.THRESHOLD_CLASSIFIERS:
        model = None  # A threshold's own response methods ignore it, so only its conversion serves.
    return replace(black_box.wrap_estimator(estimator, metadata, model), is_verified=True)


def convert_for_sparse_data(
    estimator: BaseEstimator, converted: ConvertedModel, data: sparse.spmatrix
) -> ConvertedModel:
    """Return a model that predicts for dense rows what `estimator` does for those of `data`.

    To XGBoost, an entry that a sparse matrix does not store is missing rather than 0.
    """
    rows = sparse.csr_matrix(data)[:: 1 + data.shape[0] // _MAX_SPARSE_CHECK_ROW_COUNT]
    try:
        predictions = estimator.predict(rows.copy())
    except (TypeError, ValueError):  # It was fitted on dense data, and accepts nothing else.
        return converted
    inputs = rows.toarray()
    if not rows.data.all():
        without_zeros = estimator.predict(sparse.csr_matrix(inputs))
        if not np.array_equal(predictions, without_zeros):
            raise ValueError(
                f"The sparse data stores zeros, and {type(estimator).__name__} tells those from "
                "absent entries. Call the matrix's `eliminate_zeros()`, and fit again."
            )
    metadata = replace(get_metadata(estimator), is_sparse=True)
    masked = converted.prepend_steps(Sequential(Columnwise(xgboost.mask_missing, 0.0)))
    for model in converted, masked:
        with_inputs = replace(model, check_inputs=inputs.astype(float))
        if black_box.verify_model(with_inputs, estimator, metadata):
            return model
    return black_box.wrap_estimator(estimator, metadata)


def _try_conversion(estimator: BaseEstimator) -> ConvertedModel | None:
    try:
        return _get_converter(estimator).convert_model(estimator, convert_estimator)
    except (CategoricalFeaturesError, MultilabelError):
        raise
    except Exception:  # A release of the library may have changed what its converter reads.
        return None


def _get_converter(estimator: BaseEstimator) -> LibraryConverter:
    if isinstance(estimator, lightgbm.BoosterAdapter):
        return lightgbm
    packages = (cls.__module__.partition(".")[0] for cls in type(estimator).__mro__)
    return next((_CONVERTERS[name] for name in packages if name in _CONVERTERS), sklearn)
