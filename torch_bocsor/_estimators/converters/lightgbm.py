"""Convert LightGBM models. They compare in float64, and a value above a threshold goes right."""

import re
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import Tensor

from torch_bocsor._estimators import scores
from torch_bocsor._estimators.base import ConvertedModel, ConvertFunc, EstimatorMetadata
from torch_bocsor._estimators.converters.common import drop_default_names, get_class_name
from torch_bocsor._estimators.steps import Columnwise, Sequential
from torch_bocsor._estimators.trees import LEAF, Forest, Tree, TreeModel

_ZERO_THRESHOLD = float(np.float32(1e-35))
"""LightGBM treats absolute values up to this one as zero."""
_MISSING_GOES_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 2, 4, 8
"""The bit flags of a split's `decision_type`."""


class BoosterAdapter:
    """A `Booster` as a regressor. LightGBM's own estimators cannot be built from one."""

    _estimator_type = "regressor"

    def __init__(self, booster: Any) -> None:
        self.booster_ = booster
        self.n_features_in_ = booster.num_feature()

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self.booster_.predict(inputs)


class _ClassifierAdapter(BoosterAdapter):
    _estimator_type = "classifier"

    @property
    def classes_(self) -> np.ndarray:
        return np.arange(max(2, self.booster_.num_model_per_iteration()))

    def predict_proba(self, inputs: np.ndarray) -> np.ndarray:
        outputs = self.booster_.predict(inputs)
        return np.column_stack([1 - outputs, outputs]) if outputs.ndim == 1 else outputs

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self.predict_proba(inputs).argmax(axis=1)


def adapt_booster(booster: Any) -> BoosterAdapter:
    """Wrap a `Booster` as a classifier or a regressor, by its objective."""
    is_classifier = _parse_header(booster).get("objective", "").startswith(("binary", "multiclass"))
    return _ClassifierAdapter(booster) if is_classifier else BoosterAdapter(booster)


def get_metadata(estimator: BaseEstimator) -> EstimatorMetadata:
    if not hasattr(estimator, "booster_"):  # Not fitted.
        return EstimatorMetadata()
    header = _parse_header(estimator.booster_)
    names = header["feature_names"].split(" ")
    # A numeric feature has "[min:max]", an unused one "none", and a categorical one its values.
    feature_infos = header["feature_infos"].split(" ")
    indices = [index for index, info in enumerate(feature_infos) if info[0] not in "[n"]
    is_unnamed = names == [f"Column_{index}" for index in range(len(names))]
    feature_names = None if is_unnamed else drop_default_names(names)
    classes = getattr(estimator, "classes_", None)
    return EstimatorMetadata(classes, len(names), feature_names, indices, _normalize_name)


def convert_model(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel | None:
    is_supported = get_class_name(model, "lightgbm") in ("LGBMClassifier", "LGBMRegressor")
    if not (is_supported or isinstance(model, BoosterAdapter)):
        return None
    text = model.booster_.model_to_string()  # Ends at the best iteration, as `predict` does.
    header_text, *tree_texts = text.partition("end of trees")[0].split("\nTree=")
    header, dumps = _parse_fields(header_text), [_parse_fields(block) for block in tree_texts]
    if "objective" not in header or any(dump.get("is_linear") == "1" for dump in dumps):
        return None

    n_outputs = int(header["num_tree_per_iteration"])
    forest = Forest.from_trees(
        [_parse_tree(dump).assign_output(i % n_outputs, n_outputs) for i, dump in enumerate(dumps)]
    )
    flags = np.concatenate([_parse_array(dump, "decision_type", int) for dump in dumps])
    zero_value = np.nan if (flags & _ZERO_IS_MISSING).any() else 0.0
    trees = TreeModel.from_forest(forest, Columnwise(_replace_zeros, zero_value))
    sums = raw = Sequential(trees)
    if "\naverage_output" in header_text:  # A random forest.
        raw = sums.pipe(torch.div, len(dumps) // n_outputs)

    if not hasattr(model, "classes_"):
        converted = scores.wrap_predictions(_append_inverse_link(raw, header["objective"]))
    else:
        converted = _convert_classifier(raw, header["objective"])
        if hasattr(model, "decision_function"):  # Added in LightGBM 4.7.
            probabilities = converted.methods["predict_proba"]
            converted = scores.wrap_decision(sums).add_predict_proba(probabilities)
    return replace(converted, check_inputs=trees.generate_check_inputs(model.n_features_in_))


def _convert_classifier(raw: Sequential, objective: str) -> ConvertedModel:
    if slope := re.search(r"sigmoid:(\S+)", objective):
        raw = raw.pipe(torch.mul, float(slope[1]))
    if not objective.startswith("multiclassova"):
        return scores.wrap_probabilities(raw.pipe(scores.apply_softmax))
    ovr = raw.pipe(torch.sigmoid)  # Its `predict_proba` does not sum to 1.
    return scores.wrap_probabilities(ovr.pipe(scores.normalize_ovr)).add_predict_proba(ovr)


def _append_inverse_link(raw: Sequential, objective: str) -> Sequential:
    name, *options = objective.split(" ")
    if name in ("poisson", "gamma", "tweedie"):
        return raw.pipe(torch.exp)
    if name in ("binary", "cross_entropy"):
        return raw.pipe(torch.sigmoid)
    return raw.pipe(_compute_signed_square) if "sqrt" in options else raw


def _parse_tree(dump: dict[str, str]) -> Tree:
    """Parse a tree with the splits first, then the leaves, which the dump numbers −1, −2, ..."""
    leaf_values = _parse_array(dump, "leaf_value", float)
    n_splits = len(leaf_values) - 1

    def append_leaves(split_values: np.ndarray) -> np.ndarray:
        return np.concatenate([split_values, np.full(len(leaf_values), LEAF)])

    def parse_children(name: str) -> np.ndarray:
        children = _parse_array(dump, name, int)
        return append_leaves(np.where(children < 0, n_splits + ~children, children))

    thresholds = _parse_array(dump, "threshold", float)
    flags = _parse_array(dump, "decision_type", int)
    has_default = (flags & (_ZERO_IS_MISSING | _NAN_IS_MISSING)) > 0
    # A split without a default direction treats a missing value as zero.
    missing_goes_right = np.where(has_default, (flags & _MISSING_GOES_LEFT) == 0, thresholds < 0)
    return Tree(
        append_leaves(_parse_array(dump, "split_feature", int)),
        append_leaves(thresholds),
        parse_children("left_child"),
        parse_children("right_child"),
        append_leaves(missing_goes_right),
        np.concatenate([np.zeros(n_splits), leaf_values]),
    )


def _parse_header(booster: Any) -> dict[str, str]:
    return _parse_fields(booster.model_to_string(num_iteration=1).partition("\n\n")[0])


def _parse_fields(text: str) -> dict[str, str]:
    return dict(line.split("=", 1) for line in text.split("\n") if "=" in line)


def _parse_array(dump: dict[str, str], name: str, dtype: type) -> np.ndarray:
    return np.array(dump[name].split(), dtype=dtype)


def _normalize_name(name: Hashable) -> str:
    return str(name).replace(" ", "_")


def _replace_zeros(values: Tensor, replacement: float) -> Tensor:
    return values.masked_fill(values.abs() <= _ZERO_THRESHOLD, replacement)


def _compute_signed_square(values: Tensor) -> Tensor:
    return values * values.abs()
