"""Step 1: the reference data, with the model's predictions and the class of each sample."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._bocsor.points import GridPoints, Points
from torch_bocsor._data.tensors import take_rows
from torch_bocsor._model.outputs import OutputTransform
from torch_bocsor._model.runner import ModelRunner
from torch_bocsor._model.targets import Labels, NoDecisionBoundaryError, get_class_names
from torch_bocsor._utils.messages import warn


class ClassBalance(NamedTuple):
    """How the decision boundary divides the reference."""

    min_class_fraction: float
    """The smallest class's fraction of the correctly predicted rows."""
    recentered: bool
    """Whether `recenter=True` moved the decision boundary."""


@dataclass(frozen=True)
class BackendInputs:
    """A model, and the samples between which it is evaluated."""

    model: ModelRunner
    starts: Tensor
    """The samples to explain: (samples, features). For a global map, the same tensor as `ends`."""
    ends: Tensor
    """The reference samples."""
    labels: Labels
    steps: int
    recenter: bool
    batch_size: int | None
    """The maximum number of inputs in a model call, if the user set one."""
    squared_distances: np.ndarray | None
    """Those between the reference samples, if they are already known."""


@dataclass(frozen=True)
class ReferenceData:
    """The samples and the model's predictions for them. The arrays are on the host."""

    model: ModelRunner
    starts: Tensor
    ends: Tensor
    steps: int
    squared_distances: np.ndarray | None
    transform: OutputTransform
    start_scores: np.ndarray
    end_scores: np.ndarray
    """Shape (samples, classes)."""
    start_predictions: np.ndarray
    end_predictions: np.ndarray
    end_labels: np.ndarray
    """The class index of each reference sample: its label, or else its prediction."""
    class_names: list[Hashable]
    rounding_error: float
    """An upper bound on the change of a margin that rounding alone can cause."""

    @classmethod
    def from_outputs(
        cls, inputs: BackendInputs, start_outputs: Tensor, end_outputs: Tensor
    ) -> Self:
        """Check the model's outputs for all samples, and convert them to scores and classes."""
        model, output_count = inputs.model, inputs.model.probe.n_outputs
        labels = inputs.labels.to_class_indices(model.forward_func, output_count)
        is_regression = inputs.labels.is_regression(output_count)
        transform = model.infer_output_transform(end_outputs, is_regression, labels)
        if inputs.recenter and transform.median is None:  # the median is already central
            offsets = _compute_class_offsets(transform.to_scores(end_outputs), labels)
            transform = replace(transform, class_offsets=offsets)
        start_scores = end_scores = transform.to_scores(end_outputs).cpu()
        if start_outputs is not end_outputs:
            start_scores = transform.to_scores(start_outputs).cpu()
        predictions = end_scores.numpy().argmax(axis=1)
        reference = cls(
            model=model,
            starts=inputs.starts,
            ends=inputs.ends,
            steps=inputs.steps,
            squared_distances=inputs.squared_distances,
            transform=transform,
            start_scores=start_scores.numpy(),
            end_scores=end_scores.numpy(),
            start_predictions=start_scores.numpy().argmax(axis=1),
            end_predictions=predictions,
            end_labels=predictions if labels is None else labels,
            class_names=get_class_names(model.forward_func, end_scores.shape[1]),
            rounding_error=float(transform.estimate_rounding_error(end_scores)),
        )
        if labels is None:
            check_two_predicted_classes(reference)
        else:
            _warn_if_below_chance(reference)
        return reference

    @property
    def feature_count(self) -> int:
        return self.ends.shape[1]

    @property
    def class_count(self) -> int:
        return self.end_scores.shape[1]

    @property
    def is_regression(self) -> bool:
        return self.transform.median is not None

    def compute_class_balance(self) -> ClassBalance:
        is_correct = self.end_predictions == self.end_labels
        correct_counts = np.bincount(self.end_labels, is_correct)[np.unique(self.end_labels)]
        fraction = float(correct_counts.min() / max(correct_counts.sum(), 1))
        return ClassBalance(fraction, recentered=self.transform.class_offsets is not None)

    def upload_points(self, grid_points: GridPoints) -> Points:
        return grid_points.to_device(self.steps, self.model.device, self.model.dtype)

    def gather_endpoints(self, points: Points) -> tuple[Tensor, Tensor]:
        """Return copies of the start and end samples, each of shape (points, features)."""
        return _gather_endpoints(self.model, self.starts, self.ends, points)

    def interpolate(self, points: Points) -> tuple[Tensor, Tensor]:
        """Return the start samples and the points, each of shape (points, features)."""
        return interpolate_rows(self.model, self.starts, self.ends, points)


def interpolate_rows(
    model: ModelRunner, starts: Tensor, ends: Tensor, points: Points
) -> tuple[Tensor, Tensor]:
    """Return b and b + t (c − b), for the rows b of `starts` and c of `ends`."""
    start, end = _gather_endpoints(model, starts, ends, points)
    return start, end.sub_(start).mul_(points.t[:, None]).add_(start)


def _gather_endpoints(
    model: ModelRunner, starts: Tensor, ends: Tensor, points: Points
) -> tuple[Tensor, Tensor]:
    start, end = take_rows(starts, points.start), take_rows(ends, points.end)
    return model.to_device(start), model.to_device(end)


def _compute_class_offsets(scores: Tensor, labels: np.ndarray | None) -> Tensor | None:
    """Return the offsets that put the boundary midway between the classes' mean scores.

    Returns None unless the model misses most of a class. A regularised model with little signal
    predicts the larger class for nearly every sample, so that its own map is empty or faint.
    """
    predictions = scores.cpu().numpy().argmax(axis=1)
    if labels is None:
        members = [np.arange(len(predictions))]
        is_biased = bool((predictions == predictions[0]).all())
    else:
        members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        is_biased = any((predictions[index] == labels[index]).mean() < 0.5 for index in members)
    if not is_biased:
        return None
    return torch.stack([take_rows(scores, index).mean(dim=0) for index in members]).mean(dim=0)


def check_two_predicted_classes(reference: ReferenceData) -> None:
    """Raise `NoDecisionBoundaryError` if all reference samples have the same prediction."""
    predictions = reference.end_predictions
    if (predictions == predictions[0]).all():
        hint = ' If it predicts a quantity, pass `task="regression"`.'
        may_be_regressor = reference.model.probe.n_outputs == 1 and not reference.is_regression
        prediction = f"one class only ({reference.class_names[predictions[0]]})"
        if reference.is_regression:
            prediction = f"one value only ({reference.transform.median:.4g})"
        raise NoDecisionBoundaryError(
            f"The model predicts {prediction} for the whole reference, so there is no boundary to "
            f"explain. Check the model and the data's preprocessing.{hint * may_be_regressor}"
        )


def _warn_if_below_chance(reference: ReferenceData) -> None:
    accuracy = (reference.end_predictions == reference.end_labels).mean()
    if len(reference.ends) >= 30 and 0 < accuracy < 0.4 / reference.class_count:
        warn(
            f"The model predicts only {accuracy:.0%} of `labels`, far below chance, and the map "
            "uses those rows alone. Check that `labels` number the classes as its columns do."
        )
