"""Provide `from_estimator`, which wraps a fitted estimator as a function on tensors."""

from collections.abc import Hashable
from copy import copy
from functools import cached_property
from typing import Self

import torch
from scipy import sparse
from sklearn.base import BaseEstimator, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torch_bocsor._data.tensors import to_float
from torch_bocsor._estimators.base import ConvertedModel, EstimatorMetadata
from torch_bocsor._estimators.black_box import BlackBoxStep
from torch_bocsor._estimators.converters import (
    adapt_booster,
    convert_estimator,
    convert_for_sparse_data,
    get_metadata,
)
from torch_bocsor._estimators.converters.sklearn.pipelines import flatten_pipeline
from torch_bocsor._estimators.converters.sklearn.private_api import get_legacy_estimator_type
from torch_bocsor._estimators.separable import SeparableModel, extract_separable_model
from torch_bocsor._estimators.steps import Sequential
from torch_bocsor._estimators.trees import extract_tree_model
from torch_bocsor._model.interface import EstimatorBase


class EstimatorFunction(EstimatorBase):
    """The result of `from_estimator`: a fitted estimator as a function on tensors.

    Call it with shape (n_samples, n_features) to get shape (n_samples, n_outputs).

    Attributes
    ----------
    estimator : object
        The estimator that was wrapped.
    classes_ : ndarray or None
        The class of each output column; None for a regressor.
    feature_names_in_ : list or None
        The column names that the estimator was fitted on.

    Examples
    --------
    >>> import torch
    >>> from sklearn.linear_model import LinearRegression
    >>> from torch_bocsor import from_estimator
    >>> forward = from_estimator(LinearRegression().fit([[0.0], [1.0]], [0.0, 2.0]))
    >>> forward(torch.tensor([[3.0]]))
    tensor([[6.]])
    """

    def __init__(self, estimator: BaseEstimator) -> None:
        self.estimator = estimator
        self._adapted = adapt_booster(estimator)
        self._metadata = metadata = get_metadata(self._adapted)
        _check_fitted_model(self._adapted, metadata)
        self.classes_ = metadata.classes
        self.feature_names_in_ = metadata.feature_names
        self._set_model(convert_estimator(self._adapted))

    def _set_model(self, converted: ConvertedModel) -> None:
        self._converted = converted
        vars(self).pop("separable", None)
        self.probabilities = converted.output_type == "probabilities"
        self.trees = trees = extract_tree_model(converted.scores)
        self._forward = converted.scores if trees is None else Sequential(trees)

    def __call__(self, x: Tensor) -> Tensor:
        self._check_row_shape(tuple(x.shape[1:]))
        if x.dtype not in (torch.float32, torch.float64):
            x = x.float() if x.is_floating_point() else to_float(x)
        # If only some members of an ensemble are differentiable, autograd would return their
        # gradient as that of the whole model. Detaching leaves no gradient instead.
        return self._forward(x if self._forward.differentiable else x.detach())

    @cached_property
    def separable(self) -> SeparableModel | None:  # type: ignore[override]
        return extract_separable_model(self._forward)

    def adapt_to_data(self, data: object) -> Self:
        if not sparse.issparse(data):
            return self
        adapted = copy(self)
        adapted._set_model(convert_for_sparse_data(self._adapted, self._converted, data))
        return adapted

    def normalize_feature_name(self, column: Hashable) -> Hashable:
        normalizer = self._metadata.name_normalizer
        return column if normalizer is None else normalizer(column)

    def _check_row_shape(self, shape: tuple[int, ...]) -> None:
        n_features = self._metadata.n_features
        if n_features is None or shape == (n_features,):
            return
        if len(shape) > 1 and isinstance(self._forward.steps[0], BlackBoxStep):
            return  # A user-defined step may flatten the rows, and raises its own error otherwise.
        raise ValueError(
            f"`estimator` was fitted on rows of {n_features} features, but got rows of shape "
            f"{shape}. Pass the data as it was passed to `fit`."
        )

    def __repr__(self) -> str:
        call = f"from_estimator({type(self.estimator).__name__})"
        if self.classes_ is None:
            return f"{call}, a regressor"
        return f"{call}, columns {dict(enumerate(self.classes_.tolist()))}"


def from_estimator(estimator: BaseEstimator) -> EstimatorFunction:
    """Wrap a fitted scikit-learn style classifier, regressor or pipeline as a `forward_func`.

    Parameters
    ----------
    estimator : object
        The fitted estimator, or the ``Booster`` of ``xgboost.train`` or ``lightgbm.train``. Wrap it
        again after a refit.

    Returns
    -------
    EstimatorFunction
        Maps (n_rows, n_features) to (n_rows, n_outputs). A classifier's columns follow
        ``classes_``, and their argmax equals its `predict`, including any custom threshold. A
        regressor's columns are its predictions.

    Raises
    ------
    TypeError
        If `estimator` is not a fitted classifier or regressor.

    Examples
    --------
    >>> from sklearn.svm import LinearSVC
    >>> from torch_bocsor import from_estimator
    >>> forward = from_estimator(LinearSVC().fit([[0.0], [1.0]], ["rest", "task"]))
    >>> forward
    from_estimator(LinearSVC), columns {0: 'rest', 1: 'task'}
    """
    return EstimatorFunction(estimator)


def _check_fitted_model(estimator: BaseEstimator, metadata: EstimatorMetadata) -> None:
    model = flatten_pipeline(estimator)[-1]
    if hasattr(model, "predict") and (metadata.classes is not None or _is_fitted_regressor(model)):
        return
    raise TypeError(
        "`estimator` must be a fitted classifier or regressor with scikit-learn's interface, but "
        f"this {type(model).__name__} is not. Call `fit` first (with `refit=True` for a grid "
        "search), and wrap the estimator itself, not its module."
    )


def _is_fitted_regressor(model: BaseEstimator) -> bool:
    if not hasattr(model, "__sklearn_tags__"):
        return get_legacy_estimator_type(model) == "regressor"
    try:
        check_is_fitted(model)
    except NotFittedError:
        return False
    return is_regressor(model)
