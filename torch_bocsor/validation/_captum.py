"""Captum's local methods as global maps: explain each row's own class, then average the rows."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from captum import attr
from torch import Tensor

from torch_bocsor._data.inputs import TensorOrTuple, flatten_maps
from torch_bocsor._data.tensors import take_rows
from torch_bocsor._model.outputs import gather_class_scores
from torch_bocsor._model.runner import ModelRunner
from torch_bocsor._utils.memory import check_memory
from torch_bocsor._utils.messages import create_progress_bar
from torch_bocsor._utils.statistics import ScoreMoments
from torch_bocsor.validation._attribution import SignedAttribution
from torch_bocsor.validation._problem import AttributionProblem, forward_copies
from torch_bocsor.validation._refits.isolation import seed_generators

_N_STEPS = 50
_N_BASELINES = 25
_SAMPLED_BASELINE_METHODS = (attr.GradientShap, attr.DeepLiftShap, attr.FeaturePermutation)

Options = dict[str, Any]
"""The keyword arguments of a method's `attribute`."""


class _CaptumConfig(NamedTuple):
    """How to call one explainer, and how to reduce its attributions."""

    explainer: attr.Attribution
    options: Options
    batch_size: int
    baseline_description: str
    is_signed: bool
    """Whether attributions are contributions to the output. Plain gradients are not, and would
    cancel between classes."""
    needs_gradient: bool


def check_captum_method(
    method: attr.Attribution | type, problem: AttributionProblem, name: str
) -> None:
    """Raise if a Captum class or object would fail or mislead on `problem`."""
    is_class = isinstance(method, type)
    if lacks_gradient(method if isinstance(method, type) else type(method), problem):
        raise ValueError(
            f"The method {name!r} needs a gradient, but PyTorch cannot differentiate "
            "`forward_func`. Choose another, such as 'feature_ablation'."
        )
    if not is_class and any(tensor.ndim for tensor in problem.forward_args.shared_tensors):
        raise ValueError(
            f"Captum would tile the shared tensors in `additional_forward_args` for {name!r}. "
            "Bind them to the model with `functools.partial`."
        )
    if issubclass(method if is_class else type(_unwrap_noise_tunnel(method)), attr.Lime):
        check_memory(
            32 * problem.n_groups * _count_surrogate_samples(problem),
            torch.device("cpu"),
            f"The regression of {name!r} on {problem.n_groups:,} features",
            "Group the features with `feature_mask`.",
        )


def lacks_gradient(method_class: type, problem: AttributionProblem) -> bool:
    """Return whether the method needs a gradient that the model does not have."""
    return issubclass(method_class, attr.GradientAttribution) and not problem.is_differentiable


def takes_baselines(method: attr.Attribution | type, overrides: Options) -> bool:
    """Return whether the method measures a signed change from other values of the features."""
    if isinstance(method, type):
        return True  # as all that have a name do
    explainer = _unwrap_noise_tunnel(method)
    has_baselines = "baselines" in inspect.signature(explainer.attribute).parameters
    is_permutation = isinstance(explainer, attr.FeaturePermutation)
    return (has_baselines or is_permutation) and _is_signed(explainer, overrides)


def run_captum(
    method: attr.Attribution | type, overrides: Options, problem: AttributionProblem, name: str
) -> SignedAttribution:
    """Explain each row's own class, and average the rows' attributions without keeping them."""
    flat, spec = problem.data.flat, problem.data.spec
    n_rows, n_features = flat.shape
    with (
        _bind_method(
            method, overrides, problem, problem.class_indices, problem.compute_row_weights()
        ) as bound,
        create_progress_bar(name, n_rows, problem.show_progress) as progress_bar,
    ):
        model, config = bound.model, bound.config
        sums, absolute_sums, squares = flat.new_zeros(
            3, n_features, device=model.device, dtype=model.dtype
        )
        class_weights = class_maps = None
        if problem.needs_class_maps:
            indicators = np.eye(problem.n_classes)[problem.class_indices]
            class_weights = model.to_device(torch.as_tensor(indicators / indicators.sum(0).clip(1)))
            class_maps = sums.new_zeros(problem.n_classes, n_features)
        for indices, maps in _attribute_batches(bound, problem):
            if class_weights is not None and class_maps is not None:
                values = maps if config.is_signed else maps.abs()
                class_maps += class_weights[indices].T @ values.detach().to(class_maps)
            sums += maps.sum(dim=0)
            absolute_sums += maps.abs().sum(dim=0)
            squares += maps.square().sum(dim=0)
            progress_bar.update(len(indices))
    if not config.is_signed:
        sums = absolute_sums
    method_name = type(config.explainer).__name__
    details = _describe_config(config, problem, bound.target_description)
    return SignedAttribution(
        signed=sums / n_rows,
        statistic=ScoreMoments(sums, squares).compute_z_scores(n_rows, problem.degrees_of_freedom),
        two_sided=True,
        spec=spec,
        mean_absolute=absolute_sums / n_rows,
        class_maps=class_maps,
        quantity="Attribution",
        method_name=method_name,
        settings="; ".join([f"Captum's {method_name} on all {n_rows:,} rows", *details]),
        details=details,
    )


def attribute_to_partners(
    method: attr.Attribution | type,
    overrides: Options,
    problem: AttributionProblem,
    class_index: int,
    partners: np.ndarray,
) -> Tensor:
    """Return (rows, features) attributions for one class, with each row's partner as baseline."""
    flat = problem.data.flat
    classes, weights = np.full(len(flat), class_index), np.full(len(flat), 2.0 * class_index - 1)
    with _bind_method(method, overrides, problem, classes, weights) as bound:
        attributions = flat.new_empty(flat.shape, dtype=bound.model.dtype)
        for indices, maps in _attribute_batches(bound, problem, torch.as_tensor(partners)):
            attributions[indices.to(flat.device)] = maps.to(attributions)
    return attributions


class _BoundMethod(NamedTuple):
    model: ModelRunner
    config: _CaptumConfig
    attribute_batch: Callable[[TensorOrTuple, Tensor, Options], Tensor]
    """Maps a batch, its row indices and the options to (rows, features) attributions."""
    target_description: str


@contextmanager
def _bind_method(
    method: attr.Attribution | type,
    overrides: Options,
    problem: AttributionProblem,
    class_indices: np.ndarray,
    row_weights: np.ndarray,
) -> Iterator[_BoundMethod]:
    """Prepare `method` to explain each row's class, or a single output times the row's weight."""
    with seed_generators(0), problem.prepare_model() as model:
        model.state_guard.enable_rnn_gradients()
        classes = torch.as_tensor(class_indices, device=model.device)
        weights = model.to_device(torch.as_tensor(row_weights))
        if isinstance(method, type):
            yield _bind_class(method, problem, model, classes, weights)
        else:
            yield _bind_object(method, overrides, problem, model, classes, weights)


def _bind_class(
    method_class: type,
    problem: AttributionProblem,
    model: ModelRunner,
    classes: Tensor,
    weights: Tensor,
) -> _BoundMethod:
    """Build a Captum method on the log-odds of each row's class."""

    def compute_target_score(*args: Tensor) -> Tensor:
        # The row indices travel as a forward argument, so Captum tiles them with the inputs.
        *parts, indices = args
        outputs = forward_copies(model, parts, indices)
        if problem.is_regression:
            return outputs[:, 0] * weights[indices]
        scores = problem.output_transform.to_scores(outputs)  # (rows, classes)
        other_scores = scores.scatter(1, classes[indices, None], -torch.inf)
        return gather_class_scores(scores, classes[indices]) - other_scores.logsumexp(dim=1)

    def attribute_batch(batch: TensorOrTuple, indices: Tensor, options: Options) -> Tensor:
        maps = explainer.attribute(batch, additional_forward_args=(indices,), **options)
        return flatten_maps(maps, 1)

    explainer = method_class(compute_target_score)
    config = _create_config(explainer, {}, problem, model)
    target = "the log-odds of each row's own class against the others"
    return _BoundMethod(model, config, attribute_batch, target)


def _bind_object(
    explainer: attr.Attribution,
    overrides: Options,
    problem: AttributionProblem,
    model: ModelRunner,
    classes: Tensor,
    weights: Tensor,
) -> _BoundMethod:
    """Wrap the user's Captum object, which is bound to the model's own output columns."""
    config = _create_config(explainer, overrides, problem, model)
    class_offsets = range(1, problem.n_classes if config.is_signed else 1)

    def attribute_batch(batch: TensorOrTuple, indices: Tensor, options: Options) -> Tensor:
        def attribute_target(target: Tensor | None) -> Tensor:
            forward_args = problem.forward_args.select_rows(indices, model.device) or None
            # Every target gets the same random draws, so that their noise cancels.
            with seed_generators(int(indices[0])), model.disable_dropout():
                maps = explainer.attribute(
                    batch, target=target, additional_forward_args=forward_args, **options
                )
            return flatten_maps(maps, 1)

        if model.probe.n_outputs == 1:
            return attribute_target(None) * weights[indices, None]
        own_maps = attribute_target(classes[indices])
        other_maps = (
            attribute_target((classes[indices] + offset) % problem.n_classes)
            for offset in class_offsets
        )
        return own_maps - sum(other_maps) / max(len(class_offsets), 1)

    target = "each row's own class" + " less the mean of the others" * config.is_signed
    return _BoundMethod(model, config, attribute_batch, target)


def _attribute_batches(
    bound: _BoundMethod, problem: AttributionProblem, partners: Tensor | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the row indices and the (rows, features) attributions of each batch."""
    model, config, flat = bound.model, bound.config, problem.data.flat
    groups = problem.create_feature_groups(model.device)
    options, method = config.options, _unwrap_noise_tunnel(config.explainer)
    # These methods draw random rows of the data as baselines anyway.
    draws_partners = isinstance(method, _SAMPLED_BASELINE_METHODS)

    def take_batch(indices: Tensor) -> Tensor:
        return take_rows(flat, indices).to(model.device, model.input_dtype)

    # Batches are random, so that `FeaturePermutation` finds every class in each.
    order = torch.randperm(len(flat), device=model.device)
    for unsorted_indices in order.tensor_split(max(1, len(flat) // config.batch_size)):
        indices = unsorted_indices.sort().values
        batch = take_batch(indices).requires_grad_(config.needs_gradient)
        if partners is not None and not draws_partners:
            baselines = take_batch(take_rows(partners, indices))
            options = options | {"baselines": problem.data.spec.restore_shapes(baselines)}
        with torch.set_grad_enabled(config.needs_gradient), model.enable_upcast():
            maps = bound.attribute_batch(problem.data.spec.restore_shapes(batch), indices, options)
        if "feature_mask" not in options:
            maps = groups.broadcast_to_features(groups.sum_by_group(maps))
        yield indices, maps


def _describe_config(
    config: _CaptumConfig, problem: AttributionProblem, target_description: str
) -> tuple[str, ...]:
    if problem.is_regression:
        target_description = "the prediction, times each row's standardised label"
    details = [
        f"baseline: {config.baseline_description}",
        f"target: {target_description}",
        *(f"{key}={value!r}" for key, value in config.options.items() if np.isscalar(value)),
    ]
    if problem.group_ids is not None and "feature_mask" not in config.options:
        details.append("summed within groups")
    reduction = "absolute value of the mean" if config.is_signed else "mean absolute value"
    return (*details, f"{reduction} over rows")


def _create_config(
    explainer: attr.Attribution, overrides: Options, problem: AttributionProblem, model: ModelRunner
) -> _CaptumConfig:
    """Choose the baselines and sample counts that suit the method, then apply `overrides`."""
    method, spec = _unwrap_noise_tunnel(explainer), problem.data.spec
    parameters = inspect.signature(method.attribute).parameters
    options, batch_size = _select_sampling_options(method, problem, model)
    baseline = "other rows of the data" if isinstance(method, attr.FeaturePermutation) else "none"
    if "baselines" in overrides:
        baseline = "as given"
    elif "baselines" in parameters:
        baselines, baseline = _select_baselines(method, problem.data.flat)
        options["baselines"] = spec.restore_shapes(baselines.to(model.device, model.input_dtype))
    if "feature_mask" in parameters and problem.group_ids is not None:
        mask = torch.as_tensor(problem.group_ids[None], device=model.device)
        options["feature_mask"] = spec.restore_shapes(mask)
    is_signed = _is_signed(method, overrides)
    needs_gradient = isinstance(method, attr.GradientAttribution)
    return _CaptumConfig(
        explainer, options | overrides, batch_size, baseline, is_signed, needs_gradient
    )


def _is_signed(method: attr.Attribution, overrides: Options) -> bool:
    is_squared = overrides.get("nt_type") in ("smoothgrad_sq", "vargrad")
    return not is_squared and (method.multiplies_by_inputs or isinstance(method, attr.Lime))


def _select_baselines(method: attr.Attribution, flat: Tensor) -> tuple[Tensor, str]:
    """Return the (baselines, features) tensor for `method`, and its description."""
    if isinstance(method, attr.GradientShap):
        return flat, "random rows of the data"
    if isinstance(method, attr.DeepLiftShap):
        indices = torch.randperm(len(flat), device=flat.device)[:_N_BASELINES]
        return take_rows(flat, indices), f"{len(indices)} random rows of the data"
    return flat.mean(dim=0, keepdim=True), "the data's mean"


def _select_sampling_options(
    method: attr.Attribution, problem: AttributionProblem, model: ModelRunner
) -> tuple[Options, int]:
    """Return the options that set the work per row, and the batch size that then fits in memory."""
    max_rows = model.estimate_input_batch_size(problem.data.flat)
    if isinstance(method, attr.IntegratedGradients):
        internal_size = max_rows if max_rows < _N_STEPS else None
        options = {"n_steps": _N_STEPS, "internal_batch_size": internal_size}
        return options, max(1, max_rows // _N_STEPS)
    if isinstance(method, attr.GradientShap):
        return {"n_samples": _N_BASELINES}, max(1, max_rows // _N_BASELINES)
    if isinstance(method, attr.DeepLiftShap):
        return {}, max(1, max_rows // _N_BASELINES)
    if isinstance(method, attr.Lime):
        n_samples = _count_surrogate_samples(problem)
        return {"n_samples": n_samples, "perturbations_per_eval": max_rows}, 1
    return {}, max_rows


def _count_surrogate_samples(problem: AttributionProblem) -> int:
    """Return the default of the `shap` package. Captum's own, 25, is far too few for the fit."""
    return 2 * problem.n_groups + 2048


def _unwrap_noise_tunnel(explainer: attr.Attribution) -> attr.Attribution:
    return explainer.attribution_method if isinstance(explainer, attr.NoiseTunnel) else explainer
