"""`cross_explain`: cross-validation, a map per fold and corrected p-values, in one call."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import get_args

import numpy as np
import torch
from sklearn.base import is_classifier, is_regressor

from torch_bocsor._bocsor.neighbors.distances import compute_distance_matrix
from torch_bocsor._data.inputs import InputData, flatten_inputs
from torch_bocsor._data.labels import TaskName
from torch_bocsor._utils.checks import check_choice
from torch_bocsor._utils.docstrings import fill_doc
from torch_bocsor.validation._design import Design
from torch_bocsor.validation._fit import Fit, check_fit, is_estimator
from torch_bocsor.validation._fold import (
    ExplainerFactory,
    ExplainOn,
    FoldConfig,
    FoldResult,
    run_block,
    run_fold,
)
from torch_bocsor.validation._inference.blocks import Block
from torch_bocsor.validation._inference.model_use import BlockScores
from torch_bocsor.validation._inference.plan import Inference, plan_inference
from torch_bocsor.validation._inference.score_tests import ScoreTestSettings
from torch_bocsor.validation._methods import parse_methods
from torch_bocsor.validation._refit_test import run_refit_tests
from torch_bocsor.validation._refits.executor import RefitExecutor, UserData
from torch_bocsor.validation._refits.leaks import check_models_differ
from torch_bocsor.validation._results.builder import StudyBuilder
from torch_bocsor.validation._results.study import Study
from torch_bocsor.validation._splits import CrossValidation, Fold, check_folds, create_folds

DEFAULT_METHODS = ("expected_bocsor", "haufe")


_MAX_SHARED_DISTANCE_ROWS = 1500
"""The matrix is sent to every refit, and grows with the square of the rows."""


@fill_doc
def cross_explain(
    fit: Fit,
    inputs: InputData,
    labels: UserData,
    methods: str | Iterable[str] | Mapping[str, str | ExplainerFactory] | None = None,
    *,
    cv: CrossValidation = 5,
    groups: UserData = None,
    strata: UserData = None,
    confounds: UserData = None,
    task: TaskName | None = None,
    feature_mask: "InputData | None" = None,
    explain_on: ExplainOn = "train",
    n_permutations: int = 0,
    levels: Mapping[str, object] | None = None,
    cluster_threshold: float = 3.1,
    inference: Inference = "auto",
    n_jobs: int | None = None,
    seed: int = 0,
    checkpoint_directory: str | PathLike[str] | None = None,
    show_progress: bool = False,
) -> Study:
    """Cross-validate a model, explain every fold, and test the maps.

    Parameters
    ----------
    fit : estimator or callable
        An unfitted estimator, which is cloned, or ``fit(inputs, labels)``, which trains and returns
        a *new* model. Any scaling or feature selection belongs inside it.
    %(inputs)s
    %(labels)s
    methods : str, list of str or dict, optional
        Names that `compare` accepts; by default ``"expected_bocsor"`` and ``"haufe"``. A dict may
        also hold functions from (model, inputs, labels) to an explainer, such as
        ``functools.partial(ExpectedBoCSoR, net=False)``. Every BoCSoR explainer of a classifier
        runs with ``recenter=True``, for true and permuted labels alike.
    cv : int, splitter or list of tuple, default=5
        A number of folds, which keep groups whole and are balanced over labels and strata; a
        scikit-learn splitter; or a list of (training indices, held-out indices). Every fold must
        contain every class.
    %(groups)s
    %(strata)s
    confounds : DataFrame or array-like of shape (n_samples, n_confounds), optional
        Nuisance variables, such as age, head motion and site. Numeric columns are linear terms, and
        the others are categories. Each fold regresses them out of the features, with coefficients
        from its training rows, before `fit`; the tests adjust for them too.
    %(task)s
    %(feature_mask)s
    explain_on : {"train", "held_out"}, default="train"
        The rows on which each fold's model is explained. The held-out rows are fewer, and give a
        noisier map.
    n_permutations : int, default=0
        The number of draws from each null distribution; 5,000 suits a paper. 0 runs no test.
    %(levels)s
    %(cluster_threshold)s
    inference : {"auto", "holdout", "refit"}, default="auto"
        ``"holdout"`` runs the association test for Haufe, and the model-use test for the other
        methods, with three or four further fits. ``"refit"`` repeats the cross-validation for every
        permutation instead of the model-use test, and takes no `confounds` or `levels`. ``"auto"``
        is ``"holdout"`` if either is given. Otherwise it refits for a method that takes no
        baseline, with fewer than 30 independent groups, or with too many `strata`. See
        :doc:`/inference`.
    %(n_jobs)s
    %(seed)s
    %(checkpoint_directory)s
    %(show_progress)s

    Returns
    -------
    Study
        The scores, each method's map and, with `n_permutations`, its test.

    Raises
    ------
    ValueError
        Before any training, if a confound has a missing value or determines the labels, the samples
        are too few for the confounds or for any p-value to reach 0.05, or a level does not match
        the features.

    References
    ----------
    %(nichols)s

    Examples
    --------
    %(regression_example)s
    >>> from torch_bocsor import cross_explain
    >>> study = cross_explain(Ridge(), inputs, age, cv=3, n_permutations=999)
    >>> bool(study.scores.min() > 0.9), study.score_p
    (True, 0.001)
    >>> (study.tests["expected_bocsor"].p_fwe <= 0.05).nonzero().tolist()
    [[3]]
    """
    # Validate everything before the first training run.
    check_fit(fit)
    check_choice(explain_on, get_args(ExplainOn), "explain_on")
    fold_methods = _parse_fold_methods(methods)
    data = flatten_inputs(inputs, "inputs")
    task = task or infer_task(fit)
    executor = RefitExecutor(inputs, labels, groups, strata, task, seed, checkpoint_directory)
    design = executor.design
    settings = ScoreTestSettings.from_arguments(
        data,
        executor,
        feature_mask,
        confounds,
        levels,
        n_permutations,
        cluster_threshold,
        seed,
        show_progress,
    )
    folds = create_folds(design, cv, executor.rng)
    check_folds(design, folds)
    plan = plan_inference(settings, inference, cv, folds, data)
    config = FoldConfig(
        fold_methods, feature_mask, data.spec, explain_on, settings.confounds, plan.requires_holdout
    )
    config = _add_distances(config, data.flat, design, is_refitted=plan.is_refit)
    del data  # it may be a copy of `inputs`

    results, block_scores = _run_folds_and_blocks(
        fit, config, executor, folds, plan.blocks, n_jobs, show_progress
    )
    builder = StudyBuilder(settings, config, executor, folds, results, inputs)
    builder.add_score_tests(plan, block_scores)
    if n_permutations and (plan.is_refit or builder.untested_maps):
        maps, score = builder.untested_maps, float(builder.scores.mean())
        builder.add_refit_tests(
            run_refit_tests(
                fit, config, executor, cv, maps, score, n_permutations, n_jobs, show_progress
            )
        )
    return builder.build_study(cv)


def _run_folds_and_blocks(
    fit: Fit,
    config: FoldConfig,
    executor: RefitExecutor,
    folds: list[Fold],
    blocks: list[Block],
    n_jobs: int | None,
    show_progress: bool,
) -> tuple[list[FoldResult], list[BlockScores]]:
    """Run all fits in one parallel batch. The last fold's model usually serves the last block."""
    design, shared_block = executor.design, None
    if blocks and all(map(np.array_equal, folds[-1], blocks[-1])):
        *blocks, shared_block = blocks
    fold_blocks = [None] * (len(folds) - 1) + [shared_block]
    refits = [
        executor.create_refit(f"fold {index}", partial(run_fold, fit, config, design, *pair))
        for index, pair in enumerate(zip(folds, fold_blocks, strict=True))
    ]
    refits += [
        executor.create_refit(
            f"the fit to the first {len(block.train_indices)} rows, for the model-use test",
            partial(run_block, fit, config, design, block),
        )
        for block in blocks
    ]
    outputs = executor.run_in_order(refits, n_jobs, show_progress)
    results, block_scores = outputs[: len(folds)], outputs[len(folds) :]
    check_models_differ([item.model_digest for item in results], [train for train, _ in folds])
    return results, block_scores + [results[-1].block_scores] * (shared_block is not None)


def _parse_fold_methods(
    methods: str | Iterable[str] | Mapping[str, str | ExplainerFactory] | None,
) -> Mapping[str, str | ExplainerFactory]:
    parsed = parse_methods(DEFAULT_METHODS if methods is None else methods)
    for name, method in parsed.items():
        if not isinstance(method, str) and not callable(method):
            raise TypeError(
                f"`methods[{name!r}]` is a {type(method).__name__}, which is bound to one model, "
                "but each fold has its own. Pass a function such as "
                "`lambda model, inputs, labels: DeepLift(model)`."
            )
    return parsed


def infer_task(fit: Fit) -> TaskName | None:
    """Return the task that the type of an estimator implies, if any."""
    if not (is_estimator(fit) and hasattr(fit, "__sklearn_tags__")):
        return None
    if is_classifier(fit):
        return "classification"
    return "regression" if is_regressor(fit) else None


def _add_distances(
    config: FoldConfig, data: torch.Tensor, design: Design, is_refitted: bool
) -> FoldConfig:
    """Compute the distances for matching partners once, where that is less work than per fold."""
    is_needed = "expected_bocsor" in config.methods.values()
    # Each fold removes the confounds with its own coefficients, so it has its own distances.
    if not is_needed or config.confounds or len(data) > _MAX_SHARED_DISTANCE_ROWS:
        return config
    if is_refitted:
        return replace(config, squared_distances=compute_distance_matrix(data, None))
    if design.task == "classification" and config.explain_on == "train":
        return replace(config, squared_distances=compute_distance_matrix(data, design.label_codes))
    return config
