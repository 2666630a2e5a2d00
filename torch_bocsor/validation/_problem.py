"""The validated model and data that every attribution method receives."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._data.groups import FeatureGroups, parse_feature_mask
from torch_bocsor._data.inputs import FlatInputs, ForwardArgs, InputData, flatten_inputs
from torch_bocsor._data.labels import TaskName
from torch_bocsor._data.tensors import Array, take_rows
from torch_bocsor._model.interface import ForwardFunc, adapt_forward_func, align_to_estimator
from torch_bocsor._model.outputs import OutputTransform, predict_classes
from torch_bocsor._model.runner import ModelRunner, ReferenceCache, prepare_model
from torch_bocsor._model.targets import Labels, get_class_names
from torch_bocsor._utils.messages import warn


@dataclass(frozen=True)
class AttributionProblem:
    """A model and its data, validated once before any method runs."""

    forward_func: ForwardFunc
    data: FlatInputs
    class_indices: np.ndarray
    """(rows,): each row's class, as an output column."""
    targets: np.ndarray | None
    """(rows,): each row's continuous label, for a regression."""
    forward_args: ForwardArgs
    group_ids: np.ndarray | None
    """(features,): each feature's zero-based group, if there is a feature mask."""
    output_transform: OutputTransform
    n_classes: int
    n_saturated: int
    """The number of rows with a probability of exactly 0 or 1."""
    show_progress: bool
    cache: ReferenceCache
    needs_class_maps: bool = False
    """Whether each method also computes a map for each class against the others."""

    @classmethod
    def from_arguments(
        cls,
        forward_func: ForwardFunc,
        inputs: InputData,
        labels: "Array | None",
        *,
        feature_mask: "InputData | None",
        task: TaskName | None,
        additional_forward_args: object = None,
        show_progress: bool = False,
        squared_distances: np.ndarray | None = None,
    ) -> Self:
        """Validate the arguments of `compare`. Without `labels`, use the model's predictions."""
        forward_func = adapt_forward_func(forward_func, inputs)
        data = align_to_estimator(flatten_inputs(inputs, "inputs"), forward_func, "inputs")
        parsed_labels = Labels.from_arguments(labels, data, forward_func, task)
        forward_args = ForwardArgs(additional_forward_args, len(data))
        group_ids = parse_shared_mask(feature_mask, data)
        with prepare_model(forward_func, data, forward_args) as model:
            is_regression = parsed_labels.is_regression(model.probe.n_outputs)
            indices = parsed_labels.to_class_indices(forward_func, model.probe.n_outputs)
            outputs, output_transform = model.compute_predictions(data.flat, is_regression, indices)
        scores = output_transform.to_scores(outputs)  # (rows, classes)
        if parsed_labels.values is None:
            predictions = decode_outputs(outputs, output_transform, forward_func, is_regression)
            task = "regression" if is_regression else "classification"
            parsed_labels = Labels.from_arguments(predictions, data, forward_func, task)
        class_indices = parsed_labels.to_class_indices(forward_func, outputs.shape[1])
        assert class_indices is not None and parsed_labels.values is not None
        return cls(
            forward_func=forward_func,
            data=data,
            class_indices=class_indices,
            targets=parsed_labels.values.astype(float) if is_regression else None,
            forward_args=forward_args,
            group_ids=group_ids,
            output_transform=output_transform,
            n_classes=scores.shape[1],
            n_saturated=int(output_transform.find_saturated(scores).any(dim=1).sum()),
            show_progress=show_progress,
            cache=ReferenceCache(model.probe, outputs, squared_distances),
        )

    def prepare_model(self) -> AbstractContextManager[ModelRunner]:
        """Put the model in eval mode, without probing it again."""
        return prepare_model(self.forward_func, self.data, self.forward_args, self.cache)

    @cached_property
    def is_differentiable(self) -> bool:
        with self.prepare_model() as model:
            model.state_guard.enable_rnn_gradients()
            has_gradient = _has_gradient(model, self.data)
        if has_gradient and self.n_saturated:
            warn(
                f"The probabilities of `forward_func` reach exactly 0 or 1 for "
                f"{self.n_saturated:,} rows, where Captum's methods get no gradient. Return logits "
                "if the model has them."
            )
        return has_gradient

    @property
    def is_regression(self) -> bool:
        return self.targets is not None

    @property
    def labels(self) -> np.ndarray:
        """Each row's label, in the form that the explainers take."""
        if self.targets is not None:
            return self.targets
        return np.array(get_class_names(self.forward_func, self.n_classes))[self.class_indices]

    @property
    def degrees_of_freedom(self) -> int:
        """The degrees of freedom of a mean over the rows; the largest class does not count."""
        if self.is_regression:
            return len(self.data) - 1
        return int(len(self.data) - np.bincount(self.class_indices).max() - 1)

    @property
    def n_groups(self) -> int:
        return self.data.n_features if self.group_ids is None else int(self.group_ids.max()) + 1

    @property
    def feature_group_ids(self) -> np.ndarray:
        """Each feature's group in the feature mask, or its own index without a mask."""
        return np.arange(self.data.n_features) if self.group_ids is None else self.group_ids

    def compute_row_weights(self) -> np.ndarray:
        """Return each row's weight on a single output: ±1 by class, or its standardised target."""
        if self.targets is None:
            return 2.0 * self.class_indices - 1
        return (self.targets - self.targets.mean()) / self.targets.std()

    def create_feature_groups(self, device: torch.device) -> FeatureGroups:
        """Return the groups of the feature mask, or one group per feature without a mask."""
        return FeatureGroups.from_ids(self.feature_group_ids, None, device)


def decode_outputs(
    outputs: Tensor, transform: OutputTransform, forward_func: ForwardFunc, is_regression: bool
) -> np.ndarray:
    """Convert (rows, outputs) to each row's predicted quantity or class value."""
    if is_regression:
        return outputs[:, 0].cpu().numpy()
    scores = transform.to_scores(outputs)
    class_names = np.array(get_class_names(forward_func, scores.shape[1]))
    return class_names[predict_classes(scores).cpu().numpy()]


def forward_copies(model: ModelRunner, parts: Iterable[Tensor], indices: Tensor) -> Tensor:
    """Run the model on copies: in-place layers would break autograd and overwrite baselines."""
    return model.forward_inputs(tuple(part.clone() for part in parts), indices)


def parse_shared_mask(mask: "InputData | None", data: FlatInputs) -> np.ndarray | None:
    """Return each feature's zero-based group, or None without a mask."""
    if mask is None:
        return None
    group_ids = parse_feature_mask(mask, data)  # (1 or rows, features)
    if (group_ids != group_ids[0]).any():
        raise ValueError("`feature_mask` differs between rows. Pass one mask for all of them.")
    return group_ids[0]


def _has_gradient(model: ModelRunner, data: FlatInputs) -> bool:
    indices = model.probe.sample_indices
    with torch.enable_grad(), model.enable_upcast():
        batch = model.to_device(take_rows(data.flat, indices)).requires_grad_()
        try:
            parts = data.spec.unflatten(batch.to(model.input_dtype))
            torch.autograd.grad(forward_copies(model, parts, indices).sum(), batch)
        except RuntimeError:
            return False
    return True
