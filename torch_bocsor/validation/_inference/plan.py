"""Decide which tests a study runs, and check before any training that they can."""

from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np

from torch_bocsor._data.inputs import FlatInputs
from torch_bocsor._utils.checks import check_choice
from torch_bocsor._utils.memory import check_memory
from torch_bocsor.validation._design import LabelPermuter
from torch_bocsor.validation._inference.blocks import Block, create_sequential_blocks
from torch_bocsor.validation._inference.residuals import ScoreDesign, UnsupportedDesignError
from torch_bocsor.validation._inference.score_tests import ScoreTestSettings
from torch_bocsor.validation._splits import CrossValidation, Fold

Inference = Literal["auto", "holdout", "refit"]

_MIN_HOLDOUT_GROUP_COUNT = 30
"""With fewer groups the first blocks train poor models, and the refit test has more power."""


@dataclass(frozen=True)
class InferencePlan:
    association: ScoreDesign | None = None
    model_use: ScoreDesign | None = None
    blocks: list[Block] = field(default_factory=list)
    requires_holdout: bool = False
    """Whether a method that takes no baseline is an error, rather than tested by refits."""

    @property
    def is_refit(self) -> bool:
        """Whether refits take the role of the model-use test."""
        return self.association is not None and self.model_use is None


def plan_inference(
    settings: ScoreTestSettings,
    inference: Inference,
    cv: CrossValidation,
    folds: list[Fold],
    data: FlatInputs,
) -> InferencePlan:
    """Return the plan for `cross_explain`, or raise if the samples cannot support it."""
    check_choice(inference, get_args(Inference), "inference")
    design = settings.design
    if not settings.n_permutations:
        if settings.confounds:
            settings.create_design()  # raises if the confounds leave nothing to predict
        return InferencePlan()
    requires_holdout = inference == "holdout" or bool(settings.confounds or settings.levels)
    if inference == "refit" and requires_holdout:
        raise ValueError(
            '`inference` is "refit", which tests single features and cannot adjust for '
            '`confounds`. Pass `inference="auto"`, or omit `confounds` and `levels`.'
        )
    if requires_holdout or (inference == "auto" and design.n_groups >= _MIN_HOLDOUT_GROUP_COUNT):
        try:
            blocks = create_sequential_blocks(
                design, cv, folds, np.random.default_rng([settings.seed, 2])
            )
            return plan_holdout(settings, blocks, data, requires_holdout)
        except UnsupportedDesignError:
            if requires_holdout:
                raise
    LabelPermuter(design).check_permutable()
    return InferencePlan(association=settings.create_design())


def plan_holdout(
    settings: ScoreTestSettings, blocks: list[Block], data: FlatInputs, requires_holdout: bool
) -> InferencePlan:
    """Return the plan that tests the held-out rows of `blocks`."""
    association = settings.create_design()
    model_use = settings.create_design([block.test_indices for block in blocks])
    model_use.check_group_count()
    row_count = len(model_use.permuter.row_units) * len(model_use.targets)
    check_memory(
        row_count * (int(settings.group_ids.max()) + 1) * max(4, data.flat.element_size()),
        data.flat.device,
        f"The model-use test of {data.n_features:,} features",
        "Pass float32 inputs, or group the features with `feature_mask`.",
    )
    return InferencePlan(association, model_use, blocks, requires_holdout)
