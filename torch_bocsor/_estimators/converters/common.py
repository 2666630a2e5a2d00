"""Inspect a fitted estimator of any library through scikit-learn's conventions."""

from collections.abc import Callable, Hashable

import numpy as np
import torch
from sklearn.base import BaseEstimator

from torch_bocsor._estimators.base import EstimatorMetadata, MultilabelError
from torch_bocsor._estimators.black_box import NumpyCall
from torch_bocsor._estimators.steps import Sequential
from torch_bocsor._estimators.trees import TreeModel


def read_metadata(estimator: BaseEstimator) -> EstimatorMetadata:
    """Read `classes_`, `n_features_in_` and `feature_names_in_`, where they exist."""
    classes = getattr(estimator, "classes_", None)
    if isinstance(classes, list) and np.ndim(classes[0]):
        raise MultilabelError.from_classifier(estimator)
    return EstimatorMetadata(
        None if classes is None else np.asarray(classes),
        getattr(estimator, "n_features_in_", None) or None,
        list(getattr(estimator, "feature_names_in_", ())) or None,
    )


def get_class_name(instance: object, package: str = "sklearn") -> str:
    """Return the class name if `package` defines the class, and "" otherwise, as for a subclass.

    Dispatching by name needs no import, and keeps working when a library removes a class.
    """
    cls = type(instance)
    return cls.__name__ if cls.__module__.partition(".")[0] == package else ""


def drop_default_names(names: list[str]) -> list[Hashable] | None:
    """Return None for "0", "1", ..., the names that some libraries give to an array's columns."""
    return None if names == [str(index) for index in range(len(names))] else [*names]


def evaluate_at_zero(estimator: BaseEstimator, method: Callable) -> np.ndarray:
    """Call `method` on a row of zeros, which recovers an offset through the public API."""
    zeros = torch.zeros(1, estimator.n_features_in_, dtype=torch.float64, device="cpu")
    return NumpyCall(method, read_metadata(estimator).feature_names).call_method(zeros)[0]


def add_base_score(trees: TreeModel, raw_at_zero: np.ndarray) -> Sequential:
    """Add a booster's initial prediction to `trees`, inferred from its raw output for zeros."""
    zeros = torch.zeros(1, len(trees.columns), dtype=torch.float64, device="cpu")
    return Sequential(trees).pipe(torch.add, raw_at_zero - trees.compute_outputs(zeros).numpy()[0])
