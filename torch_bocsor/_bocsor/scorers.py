"""Step 5: the score of one swap."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._bocsor.points import Counterfactuals, SwapEffects


class Scorer(Protocol):
    is_graded: ClassVar[bool]
    """Whether scores depend on the size of the margin drops."""

    def needs_class_label(self, counterfactuals: Counterfactuals) -> np.ndarray:
        """Return which samples are scored by the predicted class rather than by the margin."""

    def score_swaps(
        self, counterfactuals: Counterfactuals, effects: SwapEffects, rounding_error: float
    ) -> Tensor:
        """Return scores of shape (samples, groups). `effects` may be overwritten."""


@dataclass(frozen=True)
class BinaryScorer:
    """The paper's score: 1 if the swap restores the original class, and otherwise 0."""

    is_graded: ClassVar[bool] = False

    def needs_class_label(self, counterfactuals: Counterfactuals) -> np.ndarray:
        return np.ones(len(counterfactuals), dtype=bool)

    def score_swaps(
        self, counterfactuals: Counterfactuals, effects: SwapEffects, rounding_error: float
    ) -> Tensor:
        assert effects.restores_class is not None
        return effects.restores_class.to(effects.margin_drops.dtype)


@dataclass(frozen=True)
class ExpectedScorer:
    """The probability that a swap crosses, if the overshoot is uniform over one grid step.

    That is the drop of the margin, divided by the margin's increase over the last grid step.
    """

    is_graded: ClassVar[bool] = True
    net: bool
    """Whether a swap that moves away from the boundary scores below 0."""

    def needs_class_label(self, counterfactuals: Counterfactuals) -> np.ndarray:
        return ~counterfactuals.has_valid_step

    def score_swaps(
        self, counterfactuals: Counterfactuals, effects: SwapEffects, rounding_error: float
    ) -> Tensor:
        drops, step = effects.margin_drops.nan_to_num_(0), counterfactuals.margin_step[:, None]
        # A group that never moves the margin by more than rounding scores exactly 0.
        max_drops = torch.maximum(drops.amax(dim=0), -drops.amin(dim=0))
        drops.mul_((max_drops > rounding_error).to(drops.dtype))
        scores = drops.div_(step).clamp_(-1 if self.net else 0, 1)
        if effects.restores_class is not None:
            scores = torch.where(step.isnan(), effects.restores_class.to(scores.dtype), scores)
        weight = counterfactuals.weight
        return scores if weight is None else scores.mul_(weight[:, None])
