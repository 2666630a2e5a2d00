"""Convert scikit-learn's estimators, and those of other libraries that follow its conventions."""

from dataclasses import replace

import numpy as np
from sklearn.base import BaseEstimator

from torch_bocsor._estimators.base import ConvertedModel, ConvertFunc, EstimatorMetadata
from torch_bocsor._estimators.converters.common import get_class_name, read_metadata
from torch_bocsor._estimators.converters.sklearn import (
    gaussian_process,
    kernels,
    meta_estimators,
    parametric,
    pipelines,
    trees,
)

_CONVERTERS = (
    gaussian_process.CONVERTERS | kernels.CONVERTERS | parametric.CONVERTERS | trees.CONVERTERS
)
_META_CONVERTERS = gaussian_process.META_CONVERTERS | meta_estimators.META_CONVERTERS


def get_metadata(estimator: BaseEstimator) -> EstimatorMetadata:
    if get_class_name(estimator) == "FixedThresholdClassifier":
        # The wrapper itself may be unfitted, around a fitted classifier.
        estimator = meta_estimators.get_thresholded_classifier(estimator)
    metadata = read_metadata(estimator)
    if get_class_name(estimator) == "CategoricalNB":
        return replace(metadata, categorical_indices=range(metadata.n_features or 0))
    if (is_categorical := getattr(estimator, "is_categorical_", None)) is not None:
        return replace(metadata, categorical_indices=np.flatnonzero(is_categorical).tolist())
    return metadata


def convert_model(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel | None:
    if pipelines.get_inner_steps(model) is not None:
        return pipelines.convert_pipeline(model, convert)
    if kernels.is_standard_svc(model):
        return kernels.convert_svc(model)
    name = get_class_name(model)
    if name in _META_CONVERTERS:
        return _META_CONVERTERS[name](model, convert)
    return _CONVERTERS[name](model) if name in _CONVERTERS else None
