"""Convert pipelines, hyperparameter searches, frozen estimators and column transformers."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from torch_bocsor._estimators import black_box
from torch_bocsor._estimators.base import CategoricalFeaturesError, ConvertedModel, ConvertFunc
from torch_bocsor._estimators.converters import nilearn
from torch_bocsor._estimators.converters.common import get_class_name, read_metadata
from torch_bocsor._estimators.converters.sklearn import transformers
from torch_bocsor._estimators.steps import Columnwise, Concatenate, SelectColumns, Sequential

_CHECK_COLUMN_COUNT = 16
_ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
_DISCRETIZERS = ("Binarizer", "KBinsDiscretizer")


def get_inner_steps(estimator: BaseEstimator) -> list[BaseEstimator] | None:
    """Return the estimators that a container applies in order, or None for other estimators."""
    if get_class_name(estimator) == "FrozenEstimator":
        return [estimator.estimator]
    if "Pipeline" in (get_class_name(estimator), get_class_name(estimator, "imblearn")):
        steps = [step for _, step in estimator.steps if not isinstance(step, str | None)]
        return [step for step in steps if not hasattr(step, "fit_resample")]
    is_search = hasattr(estimator, "cv_results_") and hasattr(estimator, "best_estimator_")
    return [estimator.best_estimator_] if is_search else None


def flatten_pipeline(estimator: BaseEstimator) -> list[BaseEstimator]:
    """Return the transformers in order and then the model, through any nested containers."""
    if (inner_steps := get_inner_steps(estimator)) is None:
        return [estimator]
    return [step for inner in inner_steps for step in flatten_pipeline(inner)]


def convert_pipeline(pipeline: BaseEstimator, convert: ConvertFunc) -> ConvertedModel | None:
    *steps, model = flatten_pipeline(pipeline)
    has_discretizer = _check_numeric_inputs(steps)
    try:
        converted = convert(model)
    except CategoricalFeaturesError:
        if has_discretizer:  # The pipeline's own inputs are numeric, and can be interpolated.
            return None
        raise
    prefix, remaining = _convert_prefix(steps)
    if not remaining:
        return converted.prepend_steps(prefix)
    if get_class_name(model, "xgboost"):  # It treats a sparse matrix's absent entries as missing.
        return None
    if not any(get_class_name(s) in ("PCA", "TruncatedSVD") for s in steps[: -len(remaining)]):
        # The prefix has no projection to exploit, so let all steps pass on their own containers.
        prefix, remaining = Sequential(), steps
    feature_names = read_metadata(remaining[0]).feature_names
    suffix = Sequential(black_box.NumpyCall(partial(_apply_transformers, remaining), feature_names))
    return replace(converted.prepend_steps(prefix + suffix), is_verified=False)


def _convert_prefix(steps: list[BaseEstimator]) -> tuple[Sequential, list[BaseEstimator]]:
    """Convert the longest supported prefix of `steps`, and return it with the remaining steps."""
    prefix = Sequential()
    for index, step in enumerate(steps):
        if (converted := _convert_step(step)) is None:
            return prefix, steps[index:]
        prefix += converted
    return prefix, []


def _convert_step(step: BaseEstimator) -> Sequential | None:
    """Convert a transformer, or return None if it is unsupported or fails verification."""
    if get_class_name(step, "nilearn") == "ConnectivityMeasure":
        measure = nilearn.convert_connectivity_measure(step)
        inputs = nilearn.generate_check_series(step)
        return measure if black_box.verify_transformer(measure, step, inputs) else None
    if (scaler := transformers.convert_scaler(step)) is not None:
        # Some scalers loop over their columns in Python, so verify only the first columns.
        subset = transformers.restrict_scaler(step, slice(_CHECK_COLUMN_COUNT))
        inputs = black_box.generate_random_inputs(subset.n_features_in_)
        converted_subset = transformers.convert_scaler(subset) or Sequential()
        return scaler if black_box.verify_transformer(converted_subset, subset, inputs) else None
    if get_class_name(step) == "ColumnTransformer":
        converted = _convert_column_transformer(step)
    else:
        converted = transformers.convert_transformer(step)
    if converted is None or (n_features := read_metadata(step).n_features) is None:
        return converted
    inputs = black_box.generate_random_inputs(n_features)
    return converted if black_box.verify_transformer(converted, step, inputs) else None


def _convert_column_transformer(step: BaseEstimator) -> Sequential | None:
    branches, widths = [], []
    for name, columns, transformer in _get_column_branches(step):
        branch, remaining = _convert_prefix(flatten_pipeline(transformer))
        if remaining:
            return None
        if (weight := (step.transformer_weights or {}).get(name)) is not None:
            branch += Sequential(Columnwise(torch.mul, weight))
        branches.append(Sequential(SelectColumns(columns)) + branch)
        widths.append(step.output_indices_[name].stop - step.output_indices_[name].start)
    return Sequential(Concatenate(branches, widths))


def _get_column_branches(step: BaseEstimator) -> list[tuple[str, np.ndarray, BaseEstimator]]:
    """Return the name, input column indices and transformer of each ColumnTransformer branch."""
    indices = pd.Series(range(step.n_features_in_), index=read_metadata(step).feature_names)
    branches = []
    for name, transformer, key in step.transformers_:
        key_values = [key.start, key.stop] if isinstance(key, slice) else np.ravel(key)
        is_named = any(isinstance(value, str) for value in key_values)
        columns = np.ravel(indices.loc[key] if is_named else indices.iloc[key])
        if len(columns) and transformer != "drop":
            branches.append((name, columns, transformer))
    return branches


def _apply_transformers(steps: list[BaseEstimator], inputs: ArrayLike) -> ArrayLike:
    for step in steps:
        inputs = step.transform(inputs)
    return inputs


def _check_numeric_inputs(steps: list[BaseEstimator], names: np.ndarray | None = None) -> bool:
    """Raise if an encoder precedes every discretizer, and return whether there is a discretizer."""
    for step in steps:
        metadata = read_metadata(step)
        if names is None or len(names) != metadata.n_features:
            names = np.array(metadata.feature_names or range(metadata.n_features or 0))
        if get_class_name(step) in _DISCRETIZERS:
            return True
        if get_class_name(step) in _ENCODERS:
            raise CategoricalFeaturesError.from_features(step, names.tolist())
        if get_class_name(step) == "ColumnTransformer":
            has_discretizer = [  # A list, so that every branch is checked.
                _check_numeric_inputs(flatten_pipeline(transformer), names[columns])
                for _, columns, transformer in _get_column_branches(step)
            ]
            if any(has_discretizer):
                return True
    return False
