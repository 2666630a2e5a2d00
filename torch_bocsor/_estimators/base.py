"""Define the converter interface: its records, its protocol and its errors."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, Self, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator

from torch_bocsor._estimators.steps import Sequential
from torch_bocsor._utils.messages import format_list

ResponseMethod: TypeAlias = Literal["decision_function", "predict_proba"]


@dataclass(frozen=True)
class EstimatorMetadata:
    """The classes and features that an estimator was fitted on. The defaults mean unfitted."""

    classes: np.ndarray | None = None
    """None for a regressor."""
    n_features: int | None = None
    feature_names: list[Hashable] | None = None
    categorical_indices: Sequence[int] = ()
    name_normalizer: Callable[[Hashable], Hashable] | None = None
    """Maps a column name to the name that the library stores, if the library rewrites names."""
    is_sparse: bool = False
    """Whether the estimator is called with a sparse matrix, as the user's data is one."""


@dataclass(frozen=True)
class ConvertedModel:
    """An estimator as functions from (n_rows, n_features) to (n_rows, n_outputs) tensors."""

    scores: Sequential
    """A regressor's predictions, or one column per class, whose argmax equals `predict`."""
    output_type: Literal["margins", "logits", "probabilities", "predictions"] = "margins"
    """Logits are margins whose softmax equals `predict_proba`. Predictions are a regressor's."""
    methods: Mapping[ResponseMethod, Sequential] = field(default_factory=dict)
    """The estimator's response methods, which meta-estimators build on."""
    check_inputs: np.ndarray | None = None
    """Inputs that expose an incorrect conversion, for models where random inputs would not."""
    is_verified: bool = False
    """Whether the comparison with the original estimator can be skipped."""

    def prepend_steps(self, steps: Sequential) -> Self:
        """Return a copy that first passes its inputs through `steps`."""
        methods = {name: steps + method for name, method in self.methods.items()}
        return replace(self, scores=steps + self.scores, methods=methods, check_inputs=None)

    def add_predict_proba(self, probabilities: Sequential) -> Self:
        """Return a copy whose `predict_proba` method is `probabilities`."""
        return replace(self, methods={**self.methods, "predict_proba": probabilities})


ConvertFunc: TypeAlias = Callable[[BaseEstimator], ConvertedModel]
"""Converts an estimator of any library. Meta-estimator converters call it on sub-estimators."""
ConverterTable: TypeAlias = dict[str, Callable[[BaseEstimator], ConvertedModel | None]]
"""Converters by class name. A result of None selects the black-box fallback."""
MetaConverterTable: TypeAlias = dict[
    str, Callable[[BaseEstimator, ConvertFunc], ConvertedModel | None]
]
"""The same for meta-estimators."""


class LibraryConverter(Protocol):
    """The converter for one library: a module with these two functions."""

    def get_metadata(self, estimator: BaseEstimator) -> EstimatorMetadata:
        """Return the classes and features that a model or a transformer was fitted on."""

    def convert_model(self, model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel | None:
        """Convert `model` to PyTorch, or return None to select the black-box fallback.

        Only exact types are converted, because a subclass may override `predict`.
        """


class CategoricalFeaturesError(ValueError):
    """An estimator treats some of its features as categorical."""

    @classmethod
    def from_features(cls, estimator: BaseEstimator, features: Sequence[Hashable]) -> Self:
        return cls(
            f"`estimator` must have numeric features, but {type(estimator).__name__} treats the "
            f"features {format_list(features)} as categorical, and categories cannot be "
            "interpolated. Drop these features, or encode them as 0/1 columns before `fit`."
        )


class MultilabelError(TypeError):
    """A classifier predicts more than one label per row."""

    @classmethod
    def from_classifier(cls, classifier: BaseEstimator) -> Self:
        return cls(
            f"`estimator` must predict one label per row, but this {type(classifier).__name__} is "
            "a multilabel classifier, which has no single decision boundary. Fit one classifier "
            "per label, and wrap each."
        )
