"""Convert scikit-learn's trees, forests and boosting. A value above a threshold goes right.

Histogram boosting compares in float64, and all other models in float32.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from sklearn.base import BaseEstimator

from torch_bocsor._estimators import scores
from torch_bocsor._estimators.base import ConvertedModel, ConverterTable
from torch_bocsor._estimators.converters.common import (
    add_base_score,
    evaluate_at_zero,
    get_class_name,
)
from torch_bocsor._estimators.converters.sklearn import private_api
from torch_bocsor._estimators.steps import Columnwise, Sequential
from torch_bocsor._estimators.trees import LEAF, Forest, Tree, TreeModel, round_to_float32

_TREES = (
    *("DecisionTreeClassifier", "DecisionTreeRegressor"),
    *("ExtraTreeClassifier", "ExtraTreeRegressor"),
)
_FORESTS = (
    *("ExtraTreesClassifier", "ExtraTreesRegressor"),
    *("RandomForestClassifier", "RandomForestRegressor"),
)


def are_trees(members: Sequence[BaseEstimator]) -> bool:
    return all(get_class_name(member) in _TREES for member in members)


def convert_bagged_trees(model: BaseEstimator) -> ConvertedModel:
    trees = []
    for member, features in zip(model.estimators_, model.estimators_features_, strict=True):
        tree = _parse_tree(member)
        value = tree.value
        if hasattr(model, "classes_"):  # A member's bootstrap sample may lack some classes.
            value = value @ np.eye(len(model.classes_))[member.classes_]
        trees.append(replace(tree, feature=features[tree.feature.clip(0)], value=value))
    return _average_trees(trees, model)


def convert_adaboost_trees(model: BaseEstimator) -> ConvertedModel:
    """Convert SAMME: a tree adds its weight to its predicted class, and takes it from the rest."""
    n_classes = len(model.classes_)
    class_codes = np.where(np.eye(n_classes), 1, -1 / (n_classes - 1))
    trees = map(_parse_tree, model.estimators_)
    weighted_trees = [
        replace(tree, value=weight * class_codes[tree.value.argmax(axis=1)])
        for tree, weight in zip(trees, model.estimator_weights_, strict=False)
    ]
    sums = _build_float32_model(weighted_trees)
    decision = Sequential(sums).pipe(torch.div, model.estimator_weights_.sum())
    converted = scores.wrap_decision(decision.pipe(torch.diff) if n_classes == 2 else decision)
    probabilities = converted.scores.pipe(torch.div, n_classes - 1).pipe(scores.apply_softmax)
    check_inputs = sums.generate_check_inputs(model.n_features_in_)
    return replace(converted.add_predict_proba(probabilities), check_inputs=check_inputs)


def _parse_tree(model: BaseEstimator) -> Tree:
    nodes = model.tree_
    return Tree(
        nodes.feature,
        nodes.threshold,
        nodes.children_left,
        nodes.children_right,
        nodes.missing_go_to_left == 0,
        nodes.value.reshape(nodes.node_count, -1),
    )


def _build_float32_model(trees: list[Tree]) -> TreeModel:
    return TreeModel.from_forest(Forest.from_trees(trees), Columnwise(round_to_float32))


def _convert_forest(model: BaseEstimator) -> ConvertedModel:
    """Convert a forest, or a single tree as a forest of one."""
    return _average_trees([_parse_tree(m) for m in getattr(model, "estimators_", [model])], model)


def _average_trees(trees: list[Tree], model: BaseEstimator) -> ConvertedModel:
    sums = _build_float32_model(trees)
    wrap = scores.wrap_probabilities if hasattr(model, "classes_") else scores.wrap_predictions
    converted = wrap(Sequential(sums).pipe(torch.div, len(trees)))
    return replace(converted, check_inputs=sums.generate_check_inputs(model.n_features_in_))


def _convert_gradient_boosting(model: BaseEstimator) -> ConvertedModel | None:
    if model.init not in (None, "zero"):  # The initial prediction comes from another estimator.
        return None
    n_outputs = model.estimators_.shape[1]
    trees = []
    for (_, output_index), member in np.ndenumerate(model.estimators_):
        tree = _parse_tree(member)
        scaled = replace(tree, value=model.learning_rate * tree.value)
        trees.append(scaled.assign_output(output_index, n_outputs))
    sums = _build_float32_model(trees)
    check_inputs = sums.generate_check_inputs(model.n_features_in_)
    if not hasattr(model, "classes_"):
        predictions = add_base_score(sums, evaluate_at_zero(model, model.predict))
        return ConvertedModel(predictions, "predictions", check_inputs=check_inputs)

    margins = decision = add_base_score(sums, evaluate_at_zero(model, model.decision_function))
    if n_outputs == 1:  # Class 1 wins a tie.
        margins = decision.pipe(torch.add, scores.TIE_EPSILON).pipe(scores.expand_binary_scores)
    logits = decision.pipe(torch.mul, 2.0 if model.loss == "exponential" else 1.0)
    converted = ConvertedModel(margins, "margins", {"decision_function": decision}, check_inputs)
    return converted.add_predict_proba(logits.pipe(scores.apply_softmax))


def _convert_histogram_boosting(model: BaseEstimator) -> ConvertedModel:
    trees = [
        _parse_histogram_tree(nodes).assign_output(output_index, len(iteration))
        for iteration in private_api.get_histogram_nodes(model)
        for output_index, nodes in enumerate(iteration)
    ]
    sums = TreeModel.from_forest(Forest.from_trees(trees))
    is_classifier = hasattr(model, "classes_")
    at_zero = evaluate_at_zero(model, model.decision_function if is_classifier else model.predict)
    if is_classifier:
        converted = scores.wrap_logits(add_base_score(sums, at_zero))
    elif model.loss in ("gamma", "poisson"):
        converted = scores.wrap_predictions(add_base_score(sums, np.log(at_zero)).pipe(torch.exp))
    else:
        converted = scores.wrap_predictions(add_base_score(sums, at_zero))
    return replace(converted, check_inputs=sums.generate_check_inputs(model.n_features_in_))


def _parse_histogram_tree(nodes: np.ndarray) -> Tree:
    return Tree(
        nodes["feature_idx"],
        nodes["num_threshold"],
        np.where(nodes["is_leaf"], LEAF, nodes["left"].astype(int)),
        nodes["right"],
        nodes["missing_go_to_left"] == 0,
        nodes["value"],
    )


CONVERTERS: ConverterTable = {
    **dict.fromkeys(_TREES + _FORESTS, _convert_forest),
    "GradientBoostingClassifier": _convert_gradient_boosting,
    "GradientBoostingRegressor": _convert_gradient_boosting,
    "HistGradientBoostingClassifier": _convert_histogram_boosting,
    "HistGradientBoostingRegressor": _convert_histogram_boosting,
}
