"""Call the original estimator through NumPy: as a fallback, and to verify a conversion.

Each converter implements rules that hold for all inputs, so a few rows verify it. The comparison
guards against a library release that changes its computation. Only outputs that were computed and
compared count as a match: if either side raises, the original estimator is used.
"""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import BaseEstimator
from torch import Tensor

from torch_bocsor._estimators import scores
from torch_bocsor._estimators.base import (
    ConvertedModel,
    EstimatorMetadata,
    MultilabelError,
    ResponseMethod,
)
from torch_bocsor._estimators.steps import Sequential, Step

_ARGMAX_TOLERANCE = 1e-6
_CONVERSION_TOLERANCE = 1e-4
"""Relative to the largest absolute output."""
_CHECK_ROW_COUNT = 4


class BlackBoxStep(Step):
    """Passes rows of any shape to code of the user or of a library, and has no gradient."""

    def __init__(self, function: Callable[..., Tensor], *constants: object) -> None:
        super().__init__(function, *constants, differentiable=False)


class NumpyCall(BlackBoxStep):
    """Calls an estimator's method on an array, a DataFrame of `feature_names` or a CSR matrix."""

    def __init__(
        self, method: Callable, feature_names: list[Hashable] | None = None, is_sparse: bool = False
    ) -> None:
        super().__init__(self._forward)
        self._method = method
        self._feature_names = feature_names
        self._is_sparse = is_sparse

    def call_method(self, x: Tensor) -> np.ndarray:
        """Return the method's output as a dense array with at least two dimensions."""
        inputs = x.detach().cpu().numpy().copy()  # Transformers with copy=False modify their input.
        if self._is_sparse:
            inputs = sparse.csr_matrix(inputs)
        elif self._feature_names is not None:
            inputs = pd.DataFrame(inputs, columns=self._feature_names, copy=False)
        outputs = np.asarray(to_dense(self._method(inputs)))
        return outputs[:, None] if outputs.ndim == 1 else outputs

    def _forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(np.array(self.call_method(x), dtype=float)).to(x.dtype).to(x.device)


def to_dense(matrix: np.ndarray | sparse.spmatrix) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix  # type: ignore[union-attr]


def wrap_methods(
    estimator: BaseEstimator, metadata: EstimatorMetadata
) -> dict[ResponseMethod, Sequential]:
    """Wrap each response method that `estimator` has."""
    return {
        name: Sequential(_wrap_method(getattr(estimator, name), metadata))
        for name in get_args(ResponseMethod)
        if hasattr(estimator, name)
    }


def wrap_estimator(
    estimator: BaseEstimator, metadata: EstimatorMetadata, wrapped: ConvertedModel | None = None
) -> ConvertedModel:
    """Wrap any estimator by its `decision_function`, else `predict_proba`, else `predict`.

    A classifier's scores are those of `wrapped` if that is given. Every call checks them.
    """
    if metadata.classes is None:
        return scores.wrap_predictions(Sequential(_wrap_method(estimator.predict, metadata)))
    predict = BlackBoxStep(_predict_one_hot, estimator, metadata)
    methods = wrap_methods(estimator, metadata)
    if wrapped is None and "decision_function" in methods:
        wrapped = scores.wrap_decision(methods["decision_function"])
    elif wrapped is None and "predict_proba" in methods:
        wrapped = scores.wrap_probabilities(methods["predict_proba"])
    elif wrapped is None:
        return ConvertedModel(Sequential(predict))
    validated = BlackBoxStep(_validate_scores, wrapped.scores, predict, estimator)
    return ConvertedModel(Sequential(validated), wrapped.output_type, methods)


def verify_model(
    converted: ConvertedModel, model: BaseEstimator, metadata: EstimatorMetadata
) -> bool:
    """Return whether `converted` reproduces the predictions and response methods of `model`."""
    if metadata.n_features is None:  # Only a skorch net, whose own module is called.
        return True
    inputs = converted.check_inputs
    if inputs is None:
        inputs = generate_random_inputs(metadata.n_features)

    def is_match(metadata: EstimatorMetadata) -> bool:
        if metadata.classes is None:
            return _compare_outputs(converted.scores, _wrap_method(model.predict, metadata), inputs)
        predict = Step(_predict_one_hot, model, metadata)
        return _compare_outputs(converted.scores, predict, inputs, _is_argmax_predicted) and all(
            _compare_outputs(converted.methods[name], method, inputs)
            for name, method in wrap_methods(model, metadata).items()
            if name in converted.methods
        )

    # Try without feature names first: scikit-learn is slow to validate a wide DataFrame.
    return is_match(replace(metadata, feature_names=None)) or is_match(metadata)


def verify_transformer(
    converted: Sequential, transformer: BaseEstimator, inputs: np.ndarray
) -> bool:
    """Return whether `converted` reproduces `transformer.transform` on `inputs`."""
    return any(
        _compare_outputs(converted, NumpyCall(transformer.transform, names), inputs)
        for names in (None, getattr(transformer, "feature_names_in_", None))
    )


def generate_random_inputs(n_features: int) -> np.ndarray:
    return np.random.default_rng(0).random((_CHECK_ROW_COUNT, n_features))


def _wrap_method(method: Callable, metadata: EstimatorMetadata) -> NumpyCall:
    return NumpyCall(method, metadata.feature_names, metadata.is_sparse)


def _predict_one_hot(x: Tensor, classifier: BaseEstimator, metadata: EstimatorMetadata) -> Tensor:
    """Call `classifier.predict`, and encode the labels as (n_rows, n_classes)."""
    labels = _wrap_method(classifier.predict, metadata).call_method(x)
    if labels.shape[1] > 1:
        raise MultilabelError.from_classifier(classifier)
    one_hot = labels.astype(object) == np.asarray(metadata.classes).astype(object)
    if unknown_labels := labels[~one_hot.any(axis=1), 0].tolist():
        raise ValueError(
            f"{type(classifier).__name__}.predict returned {unknown_labels[0]!r}, which is not in "
            "its `classes_`. List every label that it can predict in `classes_`."
        )
    return torch.from_numpy(one_hot).to(x.device, x.dtype)


def _validate_scores(
    x: Tensor, compute_scores: Sequential, predict: Step, classifier: BaseEstimator
) -> Tensor:
    """Compute the class scores, and check in every row that their argmax equals `predict`."""
    one_hot, class_scores = predict(x), compute_scores(x)
    if not _is_argmax_predicted(class_scores, one_hot):
        raise ValueError(
            f"{type(classifier).__name__}.predict does not always return the class with the "
            "highest score, so the scores do not define its decision boundary. For a custom "
            "threshold, use scikit-learn's `FixedThresholdClassifier`; for any other rule, write a "
            "`forward_func` whose argmax is the prediction."
        )
    return scores.force_argmax(class_scores, one_hot.argmax(dim=1))


def _is_argmax_predicted(class_scores: Tensor, one_hot: Tensor) -> bool:
    """Return whether each predicted class has the highest score, up to rounding error."""
    if class_scores.shape != one_hot.shape:
        return False
    maximum = class_scores.amax(dim=1)
    lower_bound = maximum - _ARGMAX_TOLERANCE * maximum.abs().clamp(min=1)
    return not (class_scores[one_hot > 0] < lower_bound).any()


def _are_outputs_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
    tolerance = _CONVERSION_TOLERANCE * scale
    return torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def _compare_outputs(
    converted: Sequential,
    reference: Callable[[Tensor], Tensor],
    inputs: np.ndarray,
    is_match: Callable[[Tensor, Tensor], bool] = _are_outputs_close,
) -> bool:
    x = torch.from_numpy(inputs)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            expected = reference(x)
            return is_match(converted(x), expected)
        except MultilabelError:
            raise
        except Exception:
            return False
