"""Convert CatBoost models. They compare in float32, and a value above a border goes right."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import Tensor

from torch_bocsor._estimators import scores
from torch_bocsor._estimators.base import (
    ConvertedModel,
    ConvertFunc,
    EstimatorMetadata,
    MultilabelError,
)
from torch_bocsor._estimators.converters.common import drop_default_names, get_class_name
from torch_bocsor._estimators.steps import Columnwise, Sequential
from torch_bocsor._estimators.trees import LEAF, Forest, Tree, TreeModel, round_to_float32


def get_metadata(estimator: BaseEstimator) -> EstimatorMetadata:
    if not estimator.is_fitted():
        return EstimatorMetadata()
    names = list(estimator.feature_names_)
    indices = [
        *estimator.get_cat_feature_indices(),
        *estimator.get_text_feature_indices(),
        *estimator.get_embedding_feature_indices(),
    ]
    classes = estimator.classes_ if len(estimator.classes_) else None
    return EstimatorMetadata(classes, len(names), drop_default_names(names), sorted(indices), str)


def convert_model(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel | None:
    class_name = get_class_name(model, "catboost")
    if class_name not in ("CatBoostClassifier", "CatBoostRegressor"):
        return None
    loss = model.get_all_params().get("loss_function", "").partition(":")[0]
    if loss in ("MultiLogloss", "MultiCrossEntropy"):
        raise MultilabelError.from_classifier(model)

    dump = _dump_model(model)
    scale, bias = dump["scale_and_bias"]
    trees = TreeModel.from_forest(_parse_forest(dump, len(bias)), Columnwise(round_to_float32))
    raw = Sequential(trees).pipe(torch.mul, scale).pipe(torch.add, np.array(bias, dtype=float))
    if class_name == "CatBoostRegressor":
        has_log_link = loss in ("Poisson", "Tweedie")
        converted = scores.wrap_predictions(raw.pipe(torch.exp) if has_log_link else raw)
    else:
        converted = _convert_classifier(model, raw, len(bias), loss)
    return replace(converted, check_inputs=trees.generate_check_inputs(len(model.feature_names_)))


def _convert_classifier(
    model: BaseEstimator, raw: Sequential, n_outputs: int, loss: str
) -> ConvertedModel:
    if 1 < n_outputs < len(model.classes_):
        # With `classes_count`, the trees have outputs only for the classes in the training data.
        labels = json.loads(model.get_metadata()["class_params"])["class_to_label"]
        raw = raw.pipe(_scatter_logits, np.array(labels, dtype=np.int64), len(model.classes_))
    converted = scores.wrap_probabilities(raw.pipe(scores.apply_softmax))
    if loss == "MultiClassOneVsAll":  # Its `predict_proba` does not sum to 1.
        return converted.add_predict_proba(raw.pipe(torch.sigmoid))
    if n_outputs == 1 and (threshold := float(model.get_probability_threshold())) != 0.5:
        thresholded = converted.scores.pipe(scores.apply_threshold, threshold, False)
        return replace(converted, scores=thresholded)
    return converted


def _scatter_logits(logits: Tensor, indices: Tensor, n_classes: int) -> Tensor:
    return logits.new_full((len(logits), n_classes), -torch.inf).index_copy(1, indices, logits)


def _dump_model(model: BaseEstimator) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.json")
        model.save_model(str(path), format="json")
        return json.loads(path.read_bytes())


def _parse_forest(dump: dict, n_outputs: int) -> Forest:
    if "oblivious_trees" in dump:
        trees = [_parse_oblivious_tree(tree, n_outputs) for tree in dump["oblivious_trees"]]
    else:
        trees = [_parse_nested_tree(root, n_outputs) for root in dump["trees"]]
    forest = Forest.from_trees(trees)
    features = dump["features_info"]["float_features"]
    nan_is_largest = np.array([f["nan_value_treatment"] == "AsTrue" for f in features])
    return replace(forest, missing_goes_right=nan_is_largest[forest.feature] & forest.is_split)


def _parse_oblivious_tree(tree: dict, n_outputs: int) -> Tree:
    """Expand a tree with one split per level. The last split is the top bit of the leaf index."""
    splits = (tree["splits"] or [])[::-1]
    n_leaves = 2 ** len(splits)
    level_sizes = 2 ** np.arange(len(splits) + 1)
    nodes = np.arange(2 * n_leaves - 1)
    left = np.where(nodes < n_leaves - 1, 2 * nodes + 1, LEAF)
    borders = np.array([*(split["border"] for split in splits), 0], dtype=np.float32)
    value = np.zeros((len(nodes), n_outputs))
    value[-n_leaves:] = np.reshape(tree["leaf_values"], (n_leaves, n_outputs))
    return Tree(
        np.repeat([*(split["float_feature_index"] for split in splits), 0], level_sizes),
        np.repeat(borders, level_sizes),
        left,
        left + 1,
        np.zeros(len(nodes), dtype=bool),
        value,
    )


def _parse_nested_tree(root: dict, n_outputs: int) -> Tree:
    nodes, left = [root], []
    for node in nodes:  # Breadth-first search: the loop appends to `nodes`.
        left.append(len(nodes) if "split" in node else LEAF)
        nodes += [node["left"], node["right"]] if "split" in node else []
    splits = [node.get("split", {}) for node in nodes]
    return Tree(
        np.array([split.get("float_feature_index", 0) for split in splits]),
        np.array([split.get("border", 0) for split in splits], dtype=np.float32),
        np.array(left),
        np.array(left) + 1,
        np.zeros(len(nodes), dtype=bool),
        np.array([np.broadcast_to(node.get("value", 0), n_outputs) for node in nodes]),
    )
