"""Convert XGBoost models. They compare in float32, and a value equal to a threshold goes right."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import Tensor

from torch_bocsor._estimators import scores
from torch_bocsor._estimators.base import ConvertedModel, ConvertFunc, EstimatorMetadata
from torch_bocsor._estimators.converters import common
from torch_bocsor._estimators.steps import Columnwise, Sequential, build_affine
from torch_bocsor._estimators.trees import Forest, Tree, TreeModel, round_to_float32

_CLASSIFIERS = ("XGBClassifier", "XGBRFClassifier")
_REGRESSORS = ("XGBRegressor", "XGBRFRegressor")
_LOGIT_OBJECTIVES = ("binary:logistic", "reg:logistic", "multi:softprob", "multi:softmax")
_LOG_OBJECTIVES = ("count:poisson", "reg:gamma", "reg:tweedie")


def adapt_booster(booster: Any) -> BaseEstimator:
    """Load a copy of a `Booster` into the library's classifier or regressor, by its objective."""
    import xgboost

    objective = json.loads(booster.save_config())["learner"]["objective"]["name"]
    if objective == "binary:logitraw":
        raise TypeError(
            "`estimator` has the objective binary:logitraw, whose outputs XGBClassifier mistakes "
            "for probabilities. Train it with binary:logistic, which has the same loss."
        )
    is_classifier = objective.startswith(("binary:", "multi:"))
    model = xgboost.XGBClassifier() if is_classifier else xgboost.XGBRegressor()
    model.load_model(booster.save_raw())
    model.get_booster().set_attr(best_iteration=None)  # `Booster.predict` uses all trees.
    return model


def get_metadata(estimator: BaseEstimator) -> EstimatorMetadata:
    if not hasattr(estimator, "n_features_in_"):  # Not fitted.
        return EstimatorMetadata()
    booster = estimator.get_booster()
    indices = [index for index, code in enumerate(booster.feature_types or ()) if code == "c"]
    names = common.drop_default_names(list(booster.feature_names or ()))
    classes = getattr(estimator, "classes_", None)
    return EstimatorMetadata(classes, estimator.n_features_in_, names, indices, str)


def convert_model(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel | None:
    class_name = common.get_class_name(model, "xgboost")
    if class_name not in _CLASSIFIERS + _REGRESSORS:
        return None
    learner = json.loads(model.get_booster().save_raw("json"))["learner"]
    objective = learner["objective"]["name"]
    zeros = np.zeros((1, model.n_features_in_))
    raw_at_zero = model.predict(zeros, output_margin=True, validate_features=False).ravel()
    if learner["gradient_booster"]["name"] == "gblinear":
        weights = np.reshape(model.coef_, (-1, len(raw_at_zero)))
        raw, inputs = build_affine(weights.T, raw_at_zero), None
        if missing := _get_missing_value(model):  # A missing value adds nothing, as a 0 does.
            raw = Sequential(Columnwise(mask_missing, missing, 0.0)) + raw
    elif (trees := _parse_trees(model, learner, len(raw_at_zero))) is not None:
        raw = common.add_base_score(trees, raw_at_zero)
        inputs = trees.generate_check_inputs(model.n_features_in_)
    else:
        return None

    if class_name in _REGRESSORS:
        converted = scores.wrap_predictions(_append_inverse_link(raw, objective))
    elif objective in _LOGIT_OBJECTIVES:
        converted = scores.wrap_probabilities(raw.pipe(scores.apply_softmax))
    else:
        return None
    return replace(converted, check_inputs=inputs)


def _append_inverse_link(raw: Sequential, objective: str) -> Sequential:
    if objective in _LOGIT_OBJECTIVES:
        return raw.pipe(torch.sigmoid)
    return raw.pipe(torch.exp) if objective in _LOG_OBJECTIVES else raw


def _parse_trees(model: BaseEstimator, learner: dict, n_outputs: int) -> TreeModel | None:
    booster = learner["gradient_booster"]
    gbtree = booster.get("gbtree", booster)["model"]
    dumps = gbtree["trees"]
    if "best_iteration" in learner["attributes"]:  # After early stopping, `predict` ends there.
        dumps = dumps[: gbtree["iteration_indptr"][model.best_iteration + 1]]
    if not dumps or int(dumps[0]["tree_param"]["size_leaf_vector"]) > 1:
        return None
    weights = booster.get("weight_drop") or gbtree.get("weight_drop") or np.ones(len(dumps))
    trees = [
        _parse_tree(dump, weight).assign_output(output_index, n_outputs)
        for dump, weight, output_index in zip(dumps, weights, gbtree["tree_info"], strict=False)
    ]
    preprocess = [Columnwise(round_to_float32)]
    if (missing := _get_missing_value(model)) is not None:
        preprocess.append(Columnwise(mask_missing, missing))
    return TreeModel.from_forest(Forest.from_trees(trees), *preprocess)


def _parse_tree(dump: dict, weight: float) -> Tree:
    conditions = np.array(dump["split_conditions"], dtype=np.float32)  # At a leaf, the leaf value.
    return Tree(
        np.array(dump["split_indices"]),
        np.nextafter(conditions, np.float32(-np.inf)),  # Turns XGBoost's ≥ into >.
        np.array(dump["left_children"]),
        np.array(dump["right_children"]),
        np.logical_not(dump["default_left"]),
        weight * conditions.astype(float),
    )


def _get_missing_value(model: BaseEstimator) -> float | None:
    """Return the value that marks a missing entry, or None if only NaN does."""
    return None if model.missing is None or np.isnan(model.missing) else float(model.missing)


def mask_missing(values: Tensor, missing_value: float, replacement: float = torch.nan) -> Tensor:
    return values.masked_fill(values == missing_value, replacement)
