"""Resolve the `methods` argument, and run each method on an `AttributionProblem`."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch
from captum import attr

from torch_bocsor._bocsor.explainers import BoCSoR, ExpectedBoCSoR
from torch_bocsor._bocsor.result import BoCSoRResult
from torch_bocsor._data.inputs import flatten_maps
from torch_bocsor._data.tensors import promote_to_float32
from torch_bocsor._haufe.explainer import Haufe
from torch_bocsor._haufe.reference import OutputKind
from torch_bocsor._model.targets import get_class_names
from torch_bocsor._utils.checks import check_choice
from torch_bocsor.validation._attribution import SignedAttribution
from torch_bocsor.validation._captum import (
    Options,
    check_captum_method,
    run_captum,
)
from torch_bocsor.validation._problem import AttributionProblem

T = TypeVar("T")
Method: TypeAlias = str | attr.Attribution | tuple[attr.Attribution, Options]
Methods: TypeAlias = str | Iterable[str] | Mapping[str, Method]
MethodRunner: TypeAlias = Callable[[], SignedAttribution]

METHOD_CLASSES: dict[str, type] = {
    "bocsor": BoCSoR,
    "expected_bocsor": ExpectedBoCSoR,
    "haufe": Haufe,
    "integrated_gradients": attr.IntegratedGradients,
    "gradient_shap": attr.GradientShap,
    "kernel_shap": attr.KernelShap,
    "feature_ablation": attr.FeatureAblation,
    "feature_permutation": attr.FeaturePermutation,
}


def parse_methods(methods: str | Iterable[str] | Mapping[str, T]) -> Mapping[str, str | T]:
    """Return `methods` as a mapping from names, and validate the values that are strings."""
    if not isinstance(methods, Mapping):
        is_single = isinstance(methods, str) or not isinstance(methods, Iterable)
        names = [methods] if is_single else list(methods)
        for name in names:
            if not isinstance(name, str):
                raise TypeError(
                    f"`methods` must list names, but holds a {type(name).__name__}. Pass Captum "
                    "objects as {name: object}."
                )
        return parse_methods({str(name): str(name) for name in names})
    if not methods:
        raise ValueError(f"`methods` is empty. Choose from {tuple(METHOD_CLASSES)}.")
    for method in methods.values():
        if isinstance(method, str):
            check_choice(method, tuple(METHOD_CLASSES), "methods")
    return methods


def resolve_method(method: Method) -> tuple[Any, Options]:
    """Return the class that a name stands for, or the user's explainer, and its options."""
    if isinstance(method, str):
        return METHOD_CLASSES[method], {}
    return method if isinstance(method, tuple) and len(method) == 2 else (method, {})


def create_runners(
    methods: Mapping[str, Method], problem: AttributionProblem, *, recenter: bool = False
) -> dict[str, MethodRunner]:
    """Validate every method before any runs, and return the function that runs each.

    With `recenter`, every BoCSoR explainer runs with ``recenter=True``.
    """
    return {
        name: partial(_run_checked, name, _create_runner(name, method, problem, recenter), problem)
        for name, method in methods.items()
    }


def _create_runner(
    name: str, method: Method, problem: AttributionProblem, recenter: bool
) -> MethodRunner:
    explainer, options = resolve_method(method)
    if isinstance(method, str):
        if not issubclass(explainer, BoCSoR | Haufe):
            check_captum_method(explainer, problem, name)
            return partial(run_captum, explainer, options, problem, name)
        explainer = _create_explainer(explainer, problem)

    if isinstance(explainer, BoCSoR | Haufe):
        options = {
            "additional_forward_args": problem.forward_args.values,
            "show_progress": problem.show_progress,
            **options,
        }
        if isinstance(explainer, Haufe):
            return partial(_run_haufe, explainer, options, problem)
        if recenter:
            explainer = copy(explainer)
            explainer.recenter = True
        return partial(_run_bocsor, explainer, options, problem)
    is_internal = isinstance(explainer, attr.LayerAttribution | attr.NeuronAttribution)
    if not isinstance(explainer, attr.Attribution) or is_internal:
        raise TypeError(
            f"`methods[{name!r}]` is a {type(explainer).__name__}. Pass a method's name, or a "
            "Captum object that attributes to the inputs, such as `DeepLift(model)`."
        )
    check_captum_method(explainer, problem, name)
    return partial(run_captum, explainer, options, problem, name)


def _create_explainer(method_class: type, problem: AttributionProblem) -> BoCSoR | Haufe:
    inputs = problem.data.spec.restore_shapes(problem.data.flat)
    if method_class is Haufe:
        outputs: OutputKind = "independent" if problem.is_regression else "classes"
        explainer = method_class(problem.forward_func, inputs, outputs=outputs)
    else:
        task = "regression" if problem.is_regression else "classification"
        explainer = method_class(problem.forward_func, inputs, problem.labels, task=task)
    explainer._cache = problem.cache
    return explainer


def _run_checked(name: str, runner: MethodRunner, problem: AttributionProblem) -> SignedAttribution:
    """Run a method, check that its map is finite, and move it to the device of the data."""
    attribution = runner()
    if not attribution.signed.isfinite().all():  # also synchronises a GPU, for the timings
        raise ValueError(
            f"The method {name!r} gave NaN or infinite values. Check that the outputs and "
            "gradients of `forward_func` are finite between the rows of `inputs`."
        )
    return attribution.to(problem.data.flat.device, promote_to_float32(problem.data.flat.dtype))


def _run_haufe(
    explainer: Haufe, options: Options, problem: AttributionProblem
) -> SignedAttribution:
    result = explainer.attribute_global(**options)
    attribution = SignedAttribution.from_result(result)
    if problem.needs_class_maps and len(result.outputs) == problem.n_classes:
        attribution = replace(attribution, class_maps=flatten_maps(result.correlations, 1))
    attribution = replace(
        # The user's own explainer may hold the same columns in another order.
        attribution.align_features(problem.data.spec, None, "methods"),
        method_name=type(explainer).__name__,
        quantity=result.quantity,
        settings=repr(explainer),
    )
    if problem.group_ids is None:
        return attribution
    device = problem.data.flat.device
    groups = problem.create_feature_groups(device)

    def average_groups(values: torch.Tensor) -> torch.Tensor:
        """Average absolute values, since the members of a group may differ in sign."""
        return groups.broadcast_to_features(groups.average_by_group(values.abs().to(device)))

    settings, class_maps = f"{explainer!r}; averaged within groups", attribution.class_maps
    return replace(
        attribution,
        signed=average_groups(attribution.signed[None])[0],
        statistic=average_groups(attribution.statistic[None])[0],
        class_maps=None if class_maps is None else average_groups(class_maps),
        settings=settings,
        group_ids=problem.group_ids,
    )


def _run_bocsor(
    explainer: BoCSoR, options: Options, problem: AttributionProblem
) -> SignedAttribution:
    spec, mask = problem.data.spec, None
    if problem.group_ids is not None:
        mask = spec.to_attribution_map(torch.as_tensor(problem.group_ids[None]))
    result = explainer.attribute_global(feature_mask=mask, **options)
    settings = (
        f"{explainer!r}; {result.path} path; {result.n_crossing:,} of "
        f"{len(result.boundary_indices):,} boundary rows contribute"
    )
    attribution = SignedAttribution.from_result(result)
    if problem.needs_class_maps:
        classes = get_class_names(explainer.forward_func, problem.n_classes)
        class_maps = torch.stack([_pool_class_pairs(result, value) for value in classes])
        attribution = replace(attribution, class_maps=class_maps)
    return replace(
        attribution.align_features(spec, None, "methods"),
        quantity=result.quantity,
        method_name=type(explainer).__name__,
        settings=settings + "; thresholds across the predictions" * (result.median is not None),
        details=_describe_bocsor(explainer, result),
    )


def _pool_class_pairs(result: BoCSoRResult, value: Hashable) -> torch.Tensor:
    """Return the mean score of the boundary rows that leave or enter the class `value`."""
    parts = [part for pair, part in result.by_pair.items() if value in pair]
    zeros = torch.zeros_like(flatten_maps(result.counts))
    counts = sum((flatten_maps(part.counts) for part in parts), zeros)
    return counts / max(sum(part.n_counterfactuals for part in parts), 1)


def _describe_bocsor(explainer: BoCSoR, result: BoCSoRResult) -> tuple[str, ...]:
    is_matched = explainer.partners == "matched"
    details = ["matched partners" if is_matched else f"{explainer.k} nearest partners"]
    details.append(f"{explainer.steps} steps")
    if explainer.percentile < 100:
        details.append(f"the {explainer.percentile:g}% of observations nearest the boundary")
    if isinstance(explainer, ExpectedBoCSoR) and explainer.net:
        details.append("net scores")
    if result.median is not None:
        details.append("thresholds across the range of the predictions")
    if result.class_balance.recentered:
        details.append("the boundary midway between the classes where one was mostly misclassified")
    if result.path == "gradient":
        details.append("swaps approximated by gradients, with an audit")
    return tuple(details)
