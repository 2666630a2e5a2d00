"""`permutation_test`: p-values for any map, from models that are refitted on permuted labels."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from torch_bocsor._data.labels import TaskName
from torch_bocsor._model.targets import NoDecisionBoundaryError
from torch_bocsor._utils.checks import check_choice, check_count
from torch_bocsor._utils.docstrings import fill_doc
from torch_bocsor._utils.messages import warn
from torch_bocsor.validation._attribution import SignedAttribution
from torch_bocsor.validation._callback import (
    Attributions,
    ExplainFunc,
    align_attribution,
    call_explain,
    check_explain,
    unwrap_results,
)
from torch_bocsor.validation._design import Design, LabelPermuter
from torch_bocsor.validation._haufe_test import (
    call_explain_with_references,
    run_haufe_test,
    select_tested_features,
)
from torch_bocsor.validation._p_values import NullDistribution, NullSummary, PermutationResult
from torch_bocsor.validation._refits.executor import Refit, RefitExecutor, StudyData, UserData

Alternative = Literal["two-sided", "greater"]


class _NullResult(NamedTuple):
    """The outcome of one permutation."""

    summaries: dict[str | None, NullSummary]
    """Those of the maps that are not degenerate."""
    sign: int
    """The sign of a single map's sum, or 0."""


NullMaps: TypeAlias = Iterator[tuple[int, _NullResult]]
"""Each permutation's index and outcome, in order of completion."""

_RECENTER_REMEDY = "Build BoCSoR explainers with `labels` and `recenter=True`"
_MIN_SIGN_Z_SCORE = 3.8  # first exceeded by 15 equal signs out of 15
_MIN_MEAN_SIGN = 0.6
_MAX_UNSTRATIFIED_REFITS = 19


@fill_doc
def permutation_test(
    explain: ExplainFunc,
    inputs: UserData,
    labels: UserData,
    *,
    groups: UserData = None,
    strata: UserData = None,
    task: TaskName | None = None,
    n_permutations: int = 1000,
    alternative: Alternative | None = None,
    n_jobs: int | None = None,
    seed: int = 0,
    checkpoint_directory: str | PathLike[str] | None = None,
    show_progress: bool = False,
) -> PermutationResult | dict[str, PermutationResult]:
    """Test each value of a map against the maps of models trained on permuted labels.

    The null hypothesis is that the labels are unrelated to the inputs, within each of the `strata`.
    Groups with one label exchange labels, and a group with several has its own labels permuted. A
    result object is tested on its `statistic`, and a bare map on its own values. Haufe's result
    needs no refits: it gets the association test of `cross_explain`.

    Parameters
    ----------
    %(explain)s
    %(inputs)s
    %(labels)s
    %(groups)s
    %(strata)s
    %(task)s
    n_permutations : int, default=1000
        The number of calls of `explain` on permuted labels. No p-value is below 1 / (1 +
        `n_permutations`).
    alternative : {"two-sided", "greater"}, optional
        For a bare map only: whether to test its absolute values or its positive values. By default
        it must be a signed effect, such as a difference of means, and is tested two-sided. With
        `strata`, verifying that may take up to 19 further calls.
    %(n_jobs)s
    %(seed)s
    %(checkpoint_directory)s
    %(show_progress)s

    Returns
    -------
    PermutationResult or dict of str to PermutationResult
        The p-values, in the shape of the map; by method if `explain` returns a `Comparison`.

    Raises
    ------
    ValueError
        If the labels have too few distinct permutations for any p-value to reach 0.05, or a
        stratum holds one label only; if BoCSoR, without ``recenter=True``, explains a model that
        misclassifies most of a class; or if `alternative` is None and a bare map keeps its sign
        under permutation, as `importance` does.

    References
    ----------
    %(nichols)s

    Examples
    --------
    %(classification_example)s
    >>> from torch_bocsor import permutation_test
    >>> test = permutation_test(explain, inputs, labels, n_permutations=99)
    >>> (test.p_fwe <= 0.05).nonzero().tolist()
    [[7]]
    """
    check_count(n_permutations, "n_permutations")
    check_choice(alternative, (None, *get_args(Alternative)), "alternative")
    check_explain(explain)
    executor = RefitExecutor(inputs, labels, groups, strata, task, seed, checkpoint_directory)
    design = executor.design
    permuter = LabelPermuter(design)
    permuter.check_permutable()

    function = partial(call_explain_with_references, explain, design.label_codes)
    refit = executor.create_refit("the true labels", function)
    observed, references = executor.run_locally(refit)
    if alternative is not None and not any(item.is_bare for item in observed.values()):
        raise ValueError(
            f"`alternative` is {alternative!r}, but `explain` returned a result object, whose "
            "method sets the alternative. Omit `alternative`."
        )
    features = select_tested_features(explain, inputs, references, executor, refit.seed)
    results = {
        name: run_haufe_test(observed[name], values, executor, n_permutations, seed)
        for name, values in features.items()
    }
    tests = {
        name: _MapTest(attribution, design, n_permutations, alternative)
        for name, attribution in observed.items()
        if name not in results
    }
    if not tests:
        return unwrap_results(results)

    tested = {name: test.observed for name, test in tests.items()}
    run_permutation = partial(_explain_permutation, explain, tested, _get_min_fraction(design))
    refits = (
        executor.create_refit(
            f"permutation {index}",
            partial(run_permutation, permuter.permute_labels(executor.rng)),
            is_permuted=True,
        )
        for index in range(n_permutations)
    )
    null_maps = executor.run_parallel(refits, n_permutations, n_jobs, show_progress)
    if alternative is None and any(attribution.is_bare for attribution in observed.values()):
        null_maps = _check_signed_effect(
            null_maps, partial(_changes_sign_without_strata, explain, executor, seed)
        )
    for index, result in null_maps:
        for name, summary in result.summaries.items():
            tests[name].null.add_permutation(index, summary)
    results |= {name: test.compute_result(executor) for name, test in tests.items()}
    return unwrap_results({name: results[name] for name in observed})


def _explain_permutation(
    explain: ExplainFunc,
    observed: Attributions,
    min_class_fraction: float,
    label_codes: np.ndarray,
    data: StudyData,
) -> _NullResult:
    """Compare the maps for permuted labels with the `observed` ones, unless they are degenerate."""
    try:
        attributions = call_explain(explain, np.arange(len(label_codes)), label_codes, data)
    except NoDecisionBoundaryError:
        return _NullResult({}, 0)
    summaries = {}
    for name in attributions.keys() & observed.keys():
        attribution = attributions[name]
        if attribution.is_bare != observed[name].is_bare:
            raise ValueError(
                "`explain` returned a result object in one call and a bare map in another. It must "
                "return the same type every time."
            )
        statistic = align_attribution(attribution, observed[name]).statistic.numpy()
        is_balanced = attribution.min_class_fraction >= min_class_fraction
        if attribution.is_bare or (is_balanced and statistic.any()):
            summaries[name] = NullSummary.from_statistic(statistic, observed[name])
    return _NullResult(summaries, _compute_sign(attributions))


def _get_min_fraction(design: Design) -> float:
    """Return the fraction of the correct predictions below which a class makes a map degenerate.

    A model that misclassifies most of a class leaves BoCSoR few rows of it, and so a small
    statistic. As a null map it would make the noise in the observed map significant. The same
    threshold applies to true and permuted labels, which keeps the test exact.
    """
    return float(np.bincount(design.label_codes).min() / len(design) / 2)


class _MapTest:
    """The test of one method's map."""

    def __init__(
        self,
        observed: SignedAttribution,
        design: Design,
        n_permutations: int,
        alternative: Alternative | None,
    ) -> None:
        if alternative is not None:
            observed = replace(observed, two_sided=alternative == "two-sided")
        if observed.min_class_fraction < (min_fraction := _get_min_fraction(design)):
            raise ValueError(
                "The model for the true `labels` misclassifies most of a class, so its map cannot "
                f"be tested: that class has {observed.min_class_fraction:.0%} of the correctly "
                f"predicted rows, but at least {2 * min_fraction:.0%} of all rows. "
                f"{_RECENTER_REMEDY}."
            )
        self.observed = observed
        self.null = NullDistribution(observed, n_permutations)

    def compute_result(self, executor: RefitExecutor) -> PermutationResult:
        is_classification = executor.design.task == "classification"
        remedy = f"{_RECENTER_REMEDY}, if they are not yet. "
        result = self.null.compute_result(executor.device, remedy * is_classification)
        if not self.observed.is_bare:
            return result
        if result.n_degenerate and is_classification:
            warn(
                f"{result.n_degenerate:,} models for permuted labels predicted a single class, and "
                "a bare map does not show whether others came close, which would make the p-values "
                f"too small. {_RECENTER_REMEDY}, or return the result object."
            )
        maxima = result.null_maxima.numpy(force=True)
        if len(maxima) >= 19 and self.observed.evidence.max() < maxima.min() / 2:
            warn(
                "The map is far smaller for the true labels than for every permutation, so the "
                "test has no power. Weights and `patterns` shrink like this as the signal grows. "
                "Return the result object, or a map made from its `statistic`."
            )
        return result


def _check_signed_effect(null_maps: NullMaps, is_confounded: Callable[[], bool]) -> NullMaps:
    """Yield `null_maps`, and raise as soon as the sums of the bare maps keep one sign.

    Under permuted labels a signed effect is as often negative as positive. Any other array may be
    an `importance`, which has almost no power, or a one-sided statistic, whose negative values are
    no evidence. Its values do not tell which. Only the signs are read, so the scale is irrelevant.
    """
    pending_signs: dict[int, int] = {}
    next_index = sign_sum = sign_count = 0
    for index, result in null_maps:
        yield index, result
        pending_signs[index] = result.sign
        # Read the signs in order of index, so that the outcome does not depend on `n_jobs`.
        while next_index in pending_signs:
            sign = pending_signs.pop(next_index)
            next_index += 1
            sign_sum += sign
            sign_count += abs(sign)
            limit = max(_MIN_SIGN_Z_SCORE * sign_count**0.5, _MIN_MEAN_SIGN * sign_count)
            if abs(sign_sum) <= limit:
                continue
            if is_confounded():
                yield from null_maps
                return
            raise ValueError(
                "`explain` returned a bare map that is not a signed effect: its sum has the same "
                f"sign in {(sign_count + abs(sign_sum)) // 2} of {sign_count} permutations. Return "
                "the result object of `attribute_global` or `compare` instead; a map made from "
                "`importance` or `counts` has almost no power. For a test statistic of your own, "
                'pass `alternative="greater"` or `"two-sided"`. If it is made from BoCSoR\'s '
                '`statistic`, pass `"greater"`, and build the explainer with `recenter=True`.'
            )


def _changes_sign_without_strata(explain: ExplainFunc, executor: RefitExecutor, seed: int) -> bool:
    """Return whether the map takes both signs once labels may move between strata.

    Within strata, a confound gives even a signed effect the same sign in every permutation.
    """
    design = executor.design
    if not design.is_stratified:
        return False
    permuter = LabelPermuter(replace(design, stratum_codes=np.zeros_like(design.stratum_codes)))
    rng = np.random.default_rng(seed)  # drawing from the executor's would change the permutations
    signs = []
    for _ in range(_MAX_UNSTRATIFIED_REFITS):
        function = partial(_explain_permutation, explain, {}, 0.0, permuter.permute_labels(rng))
        refit = Refit("an unstratified permutation", function, int(rng.integers(2**32)), True)
        signs.append(executor.run_locally(refit).sign)
        if min(signs.count(1), signs.count(-1)) >= 2:
            return True
    return False


def _compute_sign(attributions: Attributions) -> int:
    """Return the sign of a bare map's sum, or 0 for a degenerate permutation."""
    if None not in attributions:
        return 0
    return int(np.sign(attributions[None].signed.numpy().sum(dtype=np.float64)))
