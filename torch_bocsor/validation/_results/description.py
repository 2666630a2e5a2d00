"""The paragraph that describes a study in a Methods section."""

from collections import Counter
from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import pandas as pd

from torch_bocsor.validation._design import Design
from torch_bocsor.validation._fold import (
    FoldConfig,
    FoldResult,
    collect_attributions,
    get_chance_level,
)
from torch_bocsor.validation._inference.score_tests import ScoreTestSettings
from torch_bocsor.validation._methods import METHOD_CLASSES
from torch_bocsor.validation._p_values import PermutationResult
from torch_bocsor.validation._results.metrics import (
    FOLD_VARIANCE_FACTORS,
    METRIC_TITLES,
    format_metric,
    format_score,
)
from torch_bocsor.validation._splits import CrossValidation, Splitter

_ALFEO = "Alfeo et al. 2023, doi:10.1016/j.cmpb.2023.107550"
_HAUFE = "Haufe et al. 2014, doi:10.1016/j.neuroimage.2013.10.067"
_CAPTUM = "Captum, Kokhlikyan et al. 2020"
_METHOD_CITATIONS = {
    "ExpectedBoCSoR": ("ExpectedBoCSoR, a graded Boundary Crossing Solo Ratio", _ALFEO),
    "BoCSoR": ("the Boundary Crossing Solo Ratio", _ALFEO),
    "Haufe": ("Haufe patterns as correlations", _HAUFE),
    "IntegratedGradients": ("Integrated Gradients", f"Sundararajan et al. 2017; {_CAPTUM}"),
    "GradientShap": ("GradientShap", f"Lundberg and Lee 2017; {_CAPTUM}"),
    "KernelShap": ("KernelSHAP", f"Lundberg and Lee 2017; {_CAPTUM}"),
}
_METHOD_TITLES = {
    "IntegratedGradients": "Integrated Gradients",
    "KernelShap": "KernelSHAP",
    "FeatureAblation": "Feature ablation",
    "FeaturePermutation": "Feature permutation",
}
_MAX_NAMED_STRATA = 12


def create_titles(class_names: dict[str, str]) -> dict[str, str]:
    """Return each method's proper name, and add the user's name where two would be equal."""
    titles = {}
    for name, class_name in class_names.items():
        class_name = class_name or getattr(METHOD_CLASSES.get(name), "__name__", name)
        titles[name] = _METHOD_TITLES.get(class_name, class_name)
    counts = Counter(titles.values())
    return {name: title + f" ({name})" * (counts[title] > 1) for name, title in titles.items()}


def describe_study(
    settings: ScoreTestSettings,
    config: FoldConfig,
    cv: CrossValidation | None,
    results: list[FoldResult],
    tests: dict[str, PermutationResult],
    titles: dict[str, str],
    metrics: pd.DataFrame,
    caution: str | None,
    score_p: float | None,
    score_permutation_count: int,
    block_count: int,
) -> str:
    """Return the paragraph of `Study.describe`. `cv` is None for `confirm_model`."""
    design, scores = settings.design, np.array([result.score for result in results])
    model, methods = f"A model ({results[0].model_name})", _describe_methods(config, results)
    task, details = _describe_task(settings), [f"chance {get_chance_level(design):.2g}"]
    if score_p is not None:
        details.append(f"p = {score_p:.3g} in {score_permutation_count:,} permutations")
    if cv is None:
        first = f"{model} that was trained on other data was tested on its ability to {task}."
        last = f"It was explained on these observations with {methods}."
    else:
        first = f"{model} was trained to {task}, with {_describe_cv(design, cv, len(results))}."
        if settings.confounds:
            first += (
                f" In each fold, the confounds ({_join_names(_list_confounds(settings))}) were "
                "regressed out of the features, with coefficients from the training observations."
            )
        details.insert(0, f"SD {scores.std(ddof=1):.2f} over folds")
        subset = "training" if config.explain_on == "train" else "held-out"
        last = (
            f"Each fold's model was explained on its {subset} observations with {methods}, and the "
            "maps were averaged over folds."
        )
    sentences = [first, *_describe_metrics(settings, metrics, details, cv is not None)]
    sentences += [caution] if caution else []
    sentences += [last, *_describe_tests(settings, results, tests, titles, block_count)]
    return " ".join(
        [*sentences, f"Analyses used {_describe_software()} with seed {settings.seed}."]
    )


def _describe_metrics(
    settings: ScoreTestSettings, metrics: pd.DataFrame, details: list[str], has_folds: bool
) -> list[str]:
    design, (first, *others) = settings.design, metrics.index
    titles = METRIC_TITLES
    if len(design.class_codes) > 2:
        titles = titles | {"auc": "mean one-vs-rest AUC"}
    scores = [f"{titles[first]} was {format_metric(metrics, first, *details)}"]
    scores += [f"the {titles[name]} was {format_metric(metrics, name)}" for name in others]
    units = "groups" if design.is_grouped else "observations"
    factors = " to ".join(map(str, sorted({FOLD_VARIANCE_FACTORS[name] for name in metrics.index})))
    widening = f", multiplied by {factors} for the dependence between folds"
    sentences = [
        f"The held-out {_join_names(scores)}.",
        f"Intervals used the first-order variance of a bootstrap over {units}"
        f"{widening * has_folds}.",
    ]
    if settings.confounds:
        values = [f"{titles[key]} {format_score(key, x)}" for key, x in metrics.baseline.items()]
        sentences.append(
            f"A cross-validated linear model of the confounds alone reached {_join_names(values)}."
        )
    return sentences


def _describe_task(settings: ScoreTestSettings) -> str:
    design, objective = settings.design, "predict a continuous label"
    if design.task == "classification":
        sizes = np.bincount(design.label_codes)
        classes = "; ".join(
            f"{design.label_values[i]}, n = {sizes[i]:,}" for i in design.class_codes
        )
        objective = f"distinguish {len(sizes)} classes ({classes})"
    value_count, feature_count = len(settings.group_ids), settings.group_ids.max() + 1
    features = f"{feature_count:,} features"
    if feature_count < value_count:
        features += f" ({value_count:,} input values, scored in {feature_count:,} groups)"
    groups = f" in {design.n_groups:,} groups" * design.is_grouped
    return f"{objective} from {features} of {len(design):,} observations{groups}"


def _describe_software() -> str:
    try:
        return f"torch-bocsor {version('torch-bocsor')}"
    except PackageNotFoundError:  # imported from a checkout
        return "torch-bocsor"


def _describe_cv(design: Design, cv: CrossValidation, n_folds: int) -> str:
    grouping = ", keeping each group within one fold" * design.is_grouped
    if isinstance(cv, Splitter):
        return f"cross-validation over {n_folds} folds ({type(cv).__name__}){grouping}"
    if isinstance(cv, list | tuple):
        return f"cross-validation over {n_folds} predefined folds{grouping}"
    factors = "the label" + f" and {_describe_strata(design)}" * design.is_stratified
    return f"{n_folds}-fold cross-validation balanced over {factors}{grouping}"


def _describe_methods(config: FoldConfig, results: list[FoldResult]) -> str:
    descriptions = []
    for name in config.methods:
        if attributions := collect_attributions(results, name):
            method_name = attributions[0].method_name
            title, citation = _METHOD_CITATIONS.get(method_name, (method_name, _CAPTUM))
            details = dict.fromkeys(detail for item in attributions for detail in item.details)
            descriptions.append(f"{title} ({'; '.join([citation, *details])})")
    return " and with ".join(descriptions) or "no method, as none found a boundary"


def _describe_tests(
    settings: ScoreTestSettings,
    results: list[FoldResult],
    tests: dict[str, PermutationResult],
    method_titles: dict[str, str],
    block_count: int,
) -> list[str]:
    titles: dict[str, list[str]] = {"association": [], "model_use": [], "refit": []}
    for name, test in tests.items():
        titles[test.kind].append(method_titles[name])
    sentences = []
    if titles["association"]:
        sentences.append(
            f"For {_join_names(titles['association'])}, a two-sided association test assessed each "
            "feature's covariance with the label in all observations."
        )
    if titles["model_use"]:
        blocks = (
            f" The observations were split into {block_count + 1} blocks, and each block after the "
            "first was explained by a model trained on the blocks before it."
        )
        sentences.append(
            f"For {_join_names(titles['model_use'])}, a one-sided model-use test assessed whether "
            "replacing a feature by its value in a random other held-out observation moved the "
            f"model's output away from the true label.{blocks * (len(results) > 1)}"
        )
    if sentences:
        sentences += _describe_score_tests(settings)
    if titles["refit"]:
        counts = sorted({test.n_permutations for test in tests.values() if test.kind == "refit"})
        sentences.append(_describe_refit_test(settings.design, titles["refit"], counts))
    if tests:
        sentences.append(
            "The family-wise error rate was controlled by the maximum statistic, separately for "
            f"each method{' and level' * bool(settings.levels)} (Nichols and Holmes 2002, "
            "doi:10.1002/hbm.1058)."
        )
    return sentences


def _describe_score_tests(settings: ScoreTestSettings) -> list[str]:
    design = settings.design
    names = [*_list_confounds(settings), *[_describe_strata(design)] * design.is_stratified]
    adjustment = f", adjusted for {_join_names(names)}," if names else ""
    groups = ", with groups as the independent units" * design.is_grouped
    sentences = [
        f"Score statistics with robust variances{adjustment} were compared with "
        f"{settings.n_permutations:,} sign flips and with as many permutations of the label "
        f"residuals{groups}, and the larger p-value was reported."
    ]
    sums = [
        f"{name} ({len(level.names):,} sets)"
        for name, level in settings.levels.items()
        if level.names is not None
    ]
    if sums:
        sentences.append(f"Features were also summed and tested by {_join_names(sums)}.")
    if len(sums) < len(settings.levels):
        sentences.append(
            f"Connected features beyond z = {settings.cluster_threshold:g} formed clusters, which "
            "were tested by their mass above that threshold."
        )
    return sentences


def _describe_refit_test(design: Design, titles: list[str], counts: list[int]) -> str:
    count = f"{counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1)
    strata = f" within {_describe_strata(design)}" * design.is_stratified
    groups = ", moving together a group's observations that shared a label" * design.is_grouped
    return (
        f"For {_join_names(titles)}, a refit test compared each feature's z statistic, averaged "
        f"over folds, with those of the whole procedure on {count} permutations of the labels"
        f"{strata}{groups}."
    )


def _list_confounds(settings: ScoreTestSettings) -> list[str]:
    """Return the confounds' names, or their number if they came as an array."""
    names = list(settings.confounds.regressors)
    if names and names == list(range(len(names))):
        return [f"{len(names)} covariate{'s' * (len(names) > 1)}"]
    return list(map(str, names))


def _describe_strata(design: Design) -> str:
    names = sorted(
        " × ".join(map(str, name)) if isinstance(name, tuple) else str(name)
        for name in design.stratum_names
    )
    if len(names) > _MAX_NAMED_STRATA:
        names[_MAX_NAMED_STRATA - 2 :] = [f"{len(names) - _MAX_NAMED_STRATA + 2} others"]
    return f"{len(design.stratum_names)} strata ({_join_names(names)})"


def _join_names(names: Iterable[object]) -> str:
    *others, last = map(str, names)
    return f"{', '.join(others)} and {last}" if others else last
