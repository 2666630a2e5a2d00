"""Step 2: which samples are explained, for a map per pair of classes or a map per input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal, Protocol, get_args

import numpy as np

from torch_bocsor._bocsor.neighbors import regression
from torch_bocsor._bocsor.neighbors.boundary import BoundarySamples, ClassPair, list_contrasts
from torch_bocsor._bocsor.neighbors.matching import find_matched_partners
from torch_bocsor._bocsor.neighbors.nearest import find_input_partners, find_nearest_partners
from torch_bocsor._bocsor.reference import ReferenceData
from torch_bocsor._model.targets import Target, to_class_indices, to_target_indices
from torch_bocsor._utils.messages import format_list

Partners = Literal["matched", "nearest"]
PARTNERS = get_args(Partners)


@dataclass(frozen=True)
class Selection:
    """The samples to explain, and the maps that their scores are summed into."""

    boundary: BoundarySamples
    map_count: int
    class_pairs: Sequence[ClassPair] = ()
    """The classes of each map. Empty if each input has its own map."""

    @cached_property
    def contrast_indices(self) -> np.ndarray:
        """For each map, an index that the two directions of a pair of classes share."""
        indices = {pair: index for index, pair in enumerate(list_contrasts(self.class_pairs))}
        return np.array([indices[min(pair), max(pair)] for pair in self.class_pairs], np.int64)


class SampleSelector(Protocol):
    def estimate_result_size(self, reference: ReferenceData) -> tuple[int, int]:
        """Return the number of maps, and a low estimate of the number of boundary samples."""

    def select_samples(self, reference: ReferenceData) -> Selection: ...


@dataclass(frozen=True)
class ClassPairSelector:
    """The selector of `attribute_global`."""

    original: "Target | None"
    counterfactual: "Target | None"
    percentile: float
    k: int
    partners: Partners

    def estimate_result_size(self, reference: ReferenceData) -> tuple[int, int]:
        pairs, labels = self._list_class_pairs(reference), reference.end_labels
        correct_labels = labels[labels == reference.end_predictions]
        class_sizes = np.bincount(correct_labels, minlength=reference.class_count)
        sample_count = sum(class_sizes[original] for original, _ in pairs)
        return len(pairs), int(sample_count * self.percentile / 100)

    def select_samples(self, reference: ReferenceData) -> Selection:
        pairs = self._list_class_pairs(reference)
        if self.partners == "matched":
            boundary = find_matched_partners(reference, pairs, self.percentile)
        elif reference.is_regression:
            boundary = regression.find_nearest_partners(reference, pairs, self.percentile, self.k)
        else:
            boundary = find_nearest_partners(reference, pairs, self.percentile, self.k)
        return Selection(boundary, len(pairs), pairs)

    def _list_class_pairs(self, reference: ReferenceData) -> list[ClassPair]:
        originals = _list_classes(reference, self.original, "original")
        others = _list_classes(reference, self.counterfactual, "counterfactual")
        pairs = [(first, second) for first in originals for second in others if first != second]
        if not pairs:
            raise ValueError(
                f"`original` and `counterfactual` are both {self.original}. Pass two classes."
            )
        return pairs


@dataclass(frozen=True)
class PerInputSelector:
    """The selector of `attribute`."""

    target: "Target | None"
    k: int

    def estimate_result_size(self, reference: ReferenceData) -> tuple[int, int]:
        return len(reference.starts), len(reference.starts)

    def select_samples(self, reference: ReferenceData) -> Selection:
        targets = self._get_targets(reference)
        if reference.is_regression:  # with two classes, every valid target selects the other one
            return Selection(regression.find_input_partners(reference, self.k), len(targets))
        return Selection(find_input_partners(reference, targets, self.k), len(targets))

    def _get_targets(self, reference: ReferenceData) -> np.ndarray:
        """Return each input's target class, which is its predicted class by default."""
        if self.target is None:
            return reference.start_predictions
        model = reference.model
        shape = model.probe.output_shape
        if prod(shape) == 1:  # one output column represents two classes
            shape = (2, *shape[1:])
        targets = to_target_indices(self.target, len(reference.starts), shape, model.forward_func)
        _check_classes_present(reference, targets[targets != reference.start_predictions], "target")
        return targets


def _list_classes(reference: ReferenceData, classes: "Target | None", name: str) -> list[int]:
    """Return the indices of `classes`, or of all classes in the reference if that is None."""
    if classes is None:
        return np.unique(reference.end_labels).tolist()
    indices = to_class_indices(classes, name, reference.model.forward_func)
    _check_classes_present(reference, indices, name)
    return np.unique(indices).tolist()


def _check_classes_present(reference: ReferenceData, classes: np.ndarray, name: str) -> None:
    if absent := np.setdiff1d(classes, reference.end_labels).tolist():
        names = dict(enumerate(reference.class_names))
        absent_names = [names.get(index, index) for index in absent]
        present_names = [names[index] for index in np.unique(reference.end_labels)]
        raise ValueError(
            f"`{name}` names classes {format_list(absent_names)}, but the reference has rows of "
            f"classes {format_list(present_names)} only."
        )
