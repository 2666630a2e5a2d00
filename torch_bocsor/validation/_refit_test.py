"""The refit test of `cross_explain`: repeat the whole cross-validation on permuted labels."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from torch_bocsor.validation._attribution import SignedAttribution
from torch_bocsor.validation._design import Design, LabelPermuter
from torch_bocsor.validation._fit import Fit
from torch_bocsor.validation._fold import FoldConfig, average_folds, run_fold
from torch_bocsor.validation._p_values import NullDistribution, NullSummary, PermutationResult
from torch_bocsor.validation._refits.executor import Refit, RefitExecutor, StudyData
from torch_bocsor.validation._splits import CrossValidation, Fold, check_folds, create_folds


class _NullResult(NamedTuple):
    """The cross-validation of one permutation."""

    mean_score: float
    summaries: dict[str, NullSummary]
    """That of the mean statistic of each method that has a map in some fold."""


class RefitTests(NamedTuple):
    tests: dict[str, PermutationResult]
    score_p: float
    n_counted: int
    """The number of permutations behind `score_p`."""


def run_refit_tests(
    fit: Fit,
    config: FoldConfig,
    executor: RefitExecutor,
    cv: CrossValidation,
    observed: dict[str, SignedAttribution],
    mean_score: float,
    n_permutations: int,
    n_jobs: int | None,
    show_progress: bool,
) -> RefitTests:
    """Test the `observed` maps, which may be those of only some methods, and the mean score."""
    permuter = LabelPermuter(executor.design)
    permuter.check_permutable()
    methods = {name: config.methods[name] for name in observed}
    config = replace(config, methods=methods, is_permuted=True)
    refits = (
        _create_permutation_refit(index, fit, executor, permuter, config, cv, observed)
        for index in range(n_permutations)
    )
    nulls = {name: NullDistribution(item, n_permutations) for name, item in observed.items()}
    reaches_score = []
    for index, result in executor.run_parallel(refits, n_permutations, n_jobs, show_progress):
        if result is not None:
            reaches_score.append(result.mean_score >= mean_score - 1e-12)
            for name, summary in result.summaries.items():
                nulls[name].add_permutation(index, summary)
    tests = {name: null.compute_result(executor.device) for name, null in nulls.items()}
    score_p = float(1 + sum(reaches_score)) / (1 + len(reaches_score))
    return RefitTests(tests, score_p, len(reaches_score))


def _create_permutation_refit(
    index: int,
    fit: Fit,
    executor: RefitExecutor,
    permuter: LabelPermuter,
    config: FoldConfig,
    cv: CrossValidation,
    observed: dict[str, SignedAttribution],
) -> Refit:
    design = replace(executor.design, label_codes=permuter.permute_labels(executor.rng))
    # Folds are balanced over the labels, so permuted labels need their own.
    function = partial(
        _run_permutation, fit, config, design, create_folds(design, cv, executor.rng), observed
    )
    return executor.create_refit(f"permutation {index}", function, is_permuted=True)


def _run_permutation(
    fit: Fit,
    config: FoldConfig,
    design: Design,
    folds: list[Fold],
    observed: dict[str, SignedAttribution],
    data: StudyData,
) -> _NullResult | None:
    """Cross-validate permuted labels, or return None if the user's folds then lack a class."""
    try:
        check_folds(design, folds)
    except ValueError:
        return None
    results = []
    for index, fold in enumerate(folds):
        try:
            results.append(run_fold(fit, config, design, fold, None, data))
        except Exception as error:
            error.add_note(f"This happened in fold {index}.")
            raise
    summaries = {
        name: NullSummary.from_statistic(mean.statistic.numpy(), observed[name])
        for name, mean in average_folds(results).items()
    }
    return _NullResult(float(np.mean([result.score for result in results])), summaries)
