"""The values of the model-use test: what each feature adds to the margin of a held-out row."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._bocsor.explainers import BoCSoR
from torch_bocsor._bocsor.pair_swaps import compute_pair_swaps
from torch_bocsor._data.tensors import take_rows
from torch_bocsor._haufe.explainer import Haufe
from torch_bocsor._model.runner import prepare_model
from torch_bocsor._model.targets import Labels
from torch_bocsor.validation._captum import attribute_to_partners, takes_baselines
from torch_bocsor.validation._methods import Method, resolve_method
from torch_bocsor.validation._p_values import TestKind
from torch_bocsor.validation._problem import AttributionProblem


class BlockScores(NamedTuple):
    """The values of one block, none of which depends on the label of its row."""

    margins: Tensor
    """(targets, rows, 1): the model's output."""
    by_method: dict[str, Tensor]
    """(targets, rows, feature groups), in the order of the user's features. Methods that have the
    same swaps share one tensor."""


def get_test_kind(method: Method) -> TestKind:
    """Return the test that serves `method` without refits, or ``"refit"`` if none does."""
    explainer, options = resolve_method(method)
    if _is_kind_of(explainer, Haufe):
        return "association"
    serves = _is_kind_of(explainer, BoCSoR) or takes_baselines(explainer, options)
    return "model_use" if serves else "refit"


def compute_block_scores(
    problem: AttributionProblem,
    methods: Mapping[str, Method],
    classes: np.ndarray,
    partners: np.ndarray,
) -> BlockScores:
    """Swap features with `partners`. `classes` are the output columns of the sorted classes."""
    flat = problem.data.flat
    ids = problem.group_ids if problem.group_ids is not None else problem.data.original_indices
    ids = np.arange(flat.shape[1]) if ids is None else ids
    representatives = torch.as_tensor(np.unique(ids, return_index=True)[1], device=flat.device)
    values_by_key: dict[object, Tensor] = {}
    by_method = {}
    for name, method in methods.items():
        if get_test_kind(method) != "model_use":
            continue
        key = BoCSoR if method in ("bocsor", "expected_bocsor") else name
        if key not in values_by_key:
            values = _swap_features(method, problem, classes, partners)
            values = _remove_partner_noise(values, problem, partners)
            values_by_key[key] = values.index_select(2, representatives)
        by_method[name] = values_by_key[key]
    scores = problem.output_transform.to_scores(problem.cache.outputs).to(flat.device)
    scores = take_rows(scores.T, classes)[..., None]
    return BlockScores(_contrast_classes((scores[1:] - scores[0]).nan_to_num(0)), by_method)


def _swap_features(
    method: Method, problem: AttributionProblem, classes: np.ndarray, partners: np.ndarray
) -> Tensor:
    """Return the (targets, rows, features) effects of swaps, or attributions in their place."""
    explainer, options = resolve_method(method)
    if not _is_kind_of(explainer, BoCSoR):
        targets = classes[1:] if len(classes) == 2 else classes
        maps = [attribute_to_partners(explainer, options, problem, i, partners) for i in targets]
        return torch.stack(maps).nan_to_num_(0, 0, 0)
    data, is_named = problem.data, isinstance(explainer, type)
    forward_func = problem.forward_func if is_named else explainer.forward_func
    cache = problem.cache if forward_func is problem.forward_func else None
    labels = Labels(problem.labels, "regression" if problem.is_regression else "classification")
    ids = problem.feature_group_ids
    backend_method: Any = "auto" if is_named else explainer.method
    with prepare_model(forward_func, data, problem.forward_args, cache) as model:
        samples = data.flat.contiguous()
        drops = compute_pair_swaps(model, samples, labels, partners, classes, ids, backend_method)
    return _contrast_classes(drops)


def _contrast_classes(margins: Tensor) -> Tensor:
    """Turn the margins over the first class into each class's margin over the mean of all."""
    if len(margins) == 1:
        return margins
    scores = torch.cat([torch.zeros_like(margins[:1]), margins])
    return scores.sub_(scores.mean(dim=0))


def _remove_partner_noise(
    values: Tensor, problem: AttributionProblem, partners: np.ndarray
) -> Tensor:
    """Regress each feature's values on the partner's feature, which is half of their variance."""
    groups = problem.create_feature_groups(values.device)
    regressors = take_rows(problem.data.flat, partners).to(values.dtype)
    regressors = groups.broadcast_to_features(groups.average_by_group(regressors - regressors[0]))
    regressors -= regressors.mean(dim=0)
    slopes = (values * regressors).sum(dim=1, keepdim=True) / regressors.square().sum(dim=0)
    return values.addcmul_(slopes.nan_to_num_(0, 0, 0), regressors, value=-1)


def _is_kind_of(explainer: object, base: type) -> bool:
    return issubclass(explainer if isinstance(explainer, type) else type(explainer), base)
