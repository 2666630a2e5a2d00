"""Call the user's `fit`, which is a function or an unfitted estimator."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from sklearn import config_context
from sklearn.base import BaseEstimator, clone
from sklearn.utils.metadata_routing import get_routing_for_object

from torch_bocsor._data.inputs import to_tuple
from torch_bocsor._data.labels import to_label_array
from torch_bocsor._model.interface import ForwardFunc, get_class_values
from torch_bocsor.validation._refits.executor import UserData
from torch_bocsor.validation._refits.isolation import save_generators
from torch_bocsor.validation._refits.leaks import check_model_is_trained
from torch_bocsor.validation._refits.leaks import is_estimator as is_estimator
from torch_bocsor.validation._refits.references import find_reachable_objects

Fit: TypeAlias = Callable[..., ForwardFunc | BaseEstimator] | BaseEstimator


def check_fit(fit: object) -> None:
    if is_estimator(fit) and not isinstance(fit, type):
        for estimator in _list_estimators(fit):
            module = getattr(estimator, "module_", None)
            if getattr(estimator, "history_", None) and module is getattr(estimator, "module", ()):
                raise ValueError(
                    f"`fit` holds a {type(estimator).__name__} that has already trained its "
                    "`module` instance, so every clone would start from weights that may have seen "
                    "the held-out rows. Pass a new net over the module's class, or over weights "
                    "that were pretrained on other data."
                )
    elif not callable(fit) or isinstance(fit, torch.nn.Module | type):
        raise TypeError(
            f"`fit` is a {type(fit).__name__}. Pass a function of (inputs, labels) that trains and "
            "returns a new model, or an unfitted estimator such as `Ridge()`."
        )


def fit_model(
    fit: Fit, inputs: UserData, labels: UserData, groups: UserData = None
) -> ForwardFunc | BaseEstimator:
    """Train a model on these rows. `groups` is theirs too, and goes to a `fit` that asks for it."""
    if is_estimator(fit):
        model = _fit_estimator(fit, *map(_convert_tensor, (inputs, labels, groups)))
    else:
        model = _call_fit_function(fit, inputs, labels, groups)
    if not (callable(model) or hasattr(model, "predict") or is_estimator(model)):
        raise TypeError(
            f"`fit` returned {'None' if model is None else f'a {type(model).__name__}'}. It "
            "must return the trained model: a module, a function or a fitted estimator."
        )
    check_model_is_trained(model)
    return model


def get_groups_argument(function: Callable, groups: UserData) -> dict[str, UserData]:
    """Return `groups` as a keyword argument, if `function` names it and has no value for it."""
    try:
        parameter = inspect.signature(function).parameters["groups"]
    except (KeyError, TypeError, ValueError):  # compiled functions may have no signature
        return {}
    is_unset = parameter.default is None or parameter.default is parameter.empty
    return {"groups": groups} if is_unset else {}


def get_encoded_classes(forward_func: ForwardFunc, label_values: np.ndarray) -> np.ndarray | None:
    """Return the string label of each class index, if the model knows its classes by index only."""
    class_values = get_class_values(forward_func) or [0]
    is_encoded = isinstance(label_values[0], str) and not isinstance(class_values[0], str)
    return np.sort(label_values) if is_encoded else None


def _call_fit_function(fit: Callable, inputs: UserData, labels: UserData, groups: UserData) -> Any:
    """Call `fit` with the labels as given or, if it cannot take strings, with class indices."""
    options = get_groups_argument(fit, groups)
    values = to_label_array(labels)
    if not isinstance(values.flat[0], str):
        return fit(inputs, labels, **options)
    restore_generators = save_generators()
    try:
        return fit(deepcopy(inputs), deepcopy(labels), **options)  # it may overwrite them
    except (AttributeError, TypeError, ValueError):  # PyTorch raises each of these for strings
        restore_generators()  # so that the model is the one that numeric labels would give
        indices = np.unique(values, return_inverse=True)[1].reshape(values.shape)
        if torch.is_tensor(first := to_tuple(inputs)[0]):
            return fit(inputs, torch.as_tensor(indices, device=first.device), **options)
        is_series = isinstance(labels, pd.Series)
        return fit(inputs, pd.Series(indices, labels.index) if is_series else indices, **options)


def _fit_estimator(
    template: BaseEstimator, inputs: UserData, labels: UserData, groups: UserData
) -> BaseEstimator:
    estimator = clone(template)
    _limit_threads(estimator)
    if groups is not None and _requests_groups(estimator):
        with config_context(enable_metadata_routing=True):
            estimator.fit(inputs, labels, groups=groups)
    else:
        options = {} if groups is None else get_groups_argument(estimator.fit, groups)
        estimator.fit(inputs, labels, **options)
    return estimator


def _requests_groups(estimator: BaseEstimator) -> bool:
    try:
        return bool(get_routing_for_object(estimator).consumes("fit", ["groups"]))
    except NotImplementedError:  # a few meta-estimators, such as AdaBoost, route no metadata
        return False


def _limit_threads(root: BaseEstimator) -> None:
    """Set one thread for the boosting libraries, whose own parameters override OpenMP's limit."""
    for estimator in _list_estimators(root):
        packages = {cls.__module__.partition(".")[0] for cls in type(estimator).__mro__}
        if packages & {"lightgbm", "xgboost"}:
            estimator.n_jobs = 1
        elif "catboost" in packages and not estimator.is_fitted():
            estimator.set_params(thread_count=1)


def _list_estimators(root: object) -> list[Any]:
    values = (node.value for node in find_reachable_objects(root).values())
    return [value for value in values if is_estimator(type(value))]


def _convert_tensor(data: UserData) -> UserData:
    return data.numpy(force=True) if torch.is_tensor(data) else data
