"""Convert meta-estimators: ensembles, multiclass strategies, thresholds and calibration.

Each converter calls `convert` on the sub-estimators, which may come from any library.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from scipy.special import logit
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyClassifier
from sklearn.multiclass import OneVsRestClassifier
from torch import Tensor

from torch_bocsor._estimators import scores
from torch_bocsor._estimators.base import (
    ConvertedModel,
    ConvertFunc,
    MetaConverterTable,
    MultilabelError,
    ResponseMethod,
)
from torch_bocsor._estimators.black_box import NumpyCall
from torch_bocsor._estimators.converters.common import get_class_name
from torch_bocsor._estimators.converters.sklearn import private_api, trees
from torch_bocsor._estimators.steps import SelectColumns, Sequential, build_affine, concat_outputs

THRESHOLD_CLASSIFIERS = ("FixedThresholdClassifier", "TunedThresholdClassifierCV")
_POSITIVE_COLUMN = Sequential().pipe(torch.narrow, 1, 1, 1)
"""Selects class 1 from (n_rows, 2) probabilities."""


def _average_members(members: list[ConvertedModel], weights: np.ndarray) -> ConvertedModel:
    if members[0].output_type == "predictions":
        predictions = concat_outputs(member.scores for member in members)
        return scores.wrap_predictions(predictions.pipe(scores.compute_weighted_mean, weights))
    probabilities = concat_outputs(member.methods["predict_proba"] for member in members)
    return scores.wrap_probabilities(probabilities.pipe(scores.compute_weighted_mean, weights))


def _convert_voting(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel:
    members = [convert(member) for member in model.estimators_]
    weights = np.ones(len(members))
    if model.weights is not None:
        is_active = [not isinstance(member, str) for _, member in model.estimators]  # Not "drop".
        weights = np.array(model.weights, dtype=float)[is_active]
    if getattr(model, "voting", "soft") == "soft":
        return _average_members(members, weights)
    return scores.wrap_majority_vote(members, weights, len(model.classes_))


def _convert_bagging(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel | None:
    if trees.are_trees(model.estimators_):
        return trees.convert_bagged_trees(model)
    n_classes = len(getattr(model, "classes_", ()))
    if n_classes and any(len(member.classes_) < n_classes for member in model.estimators_):
        return None
    members = []
    for member, features in zip(model.estimators_, model.estimators_features_, strict=True):
        uses_all = np.array_equal(features, np.arange(model.n_features_in_))
        selection = Sequential() if uses_all else Sequential(SelectColumns(features))
        members.append(convert(member).prepend_steps(selection))
    weights = np.ones(len(members))
    if n_classes and "predict_proba" not in members[0].methods:
        return scores.wrap_majority_vote(members, weights, n_classes)
    return _average_members(members, weights)


def _convert_adaboost_classifier(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel:
    if trees.are_trees(model.estimators_):
        return trees.convert_adaboost_trees(model)
    members = [convert(member) for member in model.estimators_]
    weights = model.estimator_weights_[: len(members)]
    return scores.wrap_majority_vote(members, weights, len(model.classes_))


def _convert_adaboost_regressor(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel:
    predictions = concat_outputs(convert(member).scores for member in model.estimators_)
    weights = model.estimator_weights_[: len(model.estimators_)]
    return scores.wrap_predictions(predictions.pipe(scores.compute_weighted_median, weights))


def _convert_stacking(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel:
    is_binary = len(getattr(model, "classes_", ())) == 2
    methods = [method for method in model.stack_method_ if method is not None]
    features = []
    for member, method in zip(map(convert, model.estimators_), methods, strict=True):
        if is_binary and method == "predict_proba":
            features.append(member.methods[method] + _POSITIVE_COLUMN)
        elif method != "predict":
            features.append(member.methods[method])
        elif member.output_type == "predictions":
            features.append(member.scores)
        else:
            features.append(member.scores.pipe(_compute_class_index))
    if model.passthrough:
        features.append(Sequential())
    stacked = convert(model.final_estimator_).prepend_steps(concat_outputs(features))
    return replace(stacked, is_verified=False)


def _compute_class_index(class_scores: Tensor) -> Tensor:
    return class_scores.argmax(dim=1, keepdim=True).to(class_scores.dtype)


def _build_confidence(binary: ConvertedModel) -> Sequential:
    """Build the (n_rows, 1) response that multiclass strategies read from a binary classifier."""
    if "decision_function" in binary.methods:
        return binary.methods["decision_function"]
    return binary.methods["predict_proba"] + _POSITIVE_COLUMN


def _convert_binary_members(model: BaseEstimator, convert: ConvertFunc) -> list[ConvertedModel]:
    """Convert the members, or return [] if one has no scores, as for a class without samples."""
    if not all(hasattr(member, "classes_") for member in model.estimators_):
        return []
    members = [convert(member) for member in model.estimators_]
    return members if all(member.methods for member in members) else []


def _convert_one_vs_rest(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel | None:
    if model.multilabel_:
        raise MultilabelError.from_classifier(model)
    if not (members := _convert_binary_members(model, convert)):
        return None
    methods: dict[ResponseMethod, Sequential] = {}
    if "predict_proba" in members[0].methods:
        ovr = concat_outputs(m.methods["predict_proba"] + _POSITIVE_COLUMN for m in members)
        converted = scores.wrap_probabilities(ovr.pipe(scores.normalize_ovr))
        methods.update(converted.methods)
    if "decision_function" in members[0].methods:
        converted = scores.wrap_decision(concat_outputs(map(_build_confidence, members)))
        methods.update(converted.methods)
    if len(members) > 1 and _does_last_class_win_ties():
        converted = replace(converted, scores=converted.scores.pipe(_prefer_last_class))
    return replace(converted, methods=methods)


@cache
def _does_last_class_win_ties() -> bool:
    """Find the tie rule of `OneVsRestClassifier`, which differs between releases."""
    model = OneVsRestClassifier(DummyClassifier()).fit(np.zeros((3, 1)), [0, 1, 2])
    return bool(model.predict(np.zeros((1, 1)))[0] == 2)


def _prefer_last_class(class_scores: Tensor) -> Tensor:
    last_index = class_scores.shape[1] - 1
    return scores.force_argmax(class_scores, last_index - class_scores.fliplr().argmax(dim=1))


def _convert_one_vs_one(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel | None:
    members = _convert_binary_members(model, convert)
    if not members or model.pairwise_indices_ is not None:
        return None
    if len(members) == 1 and "decision_function" not in members[0].methods:
        return ConvertedModel(members[0].scores, members[0].output_type)
    if len(members) == 1:
        # Class 1 wins by the member's prediction or by its decision function, which may disagree.
        margin = scores.build_margins(members[0]).pipe(torch.diff)
        both = concat_outputs([margin, _build_confidence(members[0])])
        return ConvertedModel(both.pipe(torch.amax, 1, True).pipe(scores.expand_binary_scores))
    margins = [scores.build_margins(m).pipe(scores.compute_binary_margin) for m in members]
    outputs = concat_outputs([*margins, *map(_build_confidence, members)])
    return ConvertedModel(outputs.pipe(_compute_ovo_scores, len(model.classes_)))


def _compute_ovo_scores(outputs: Tensor, n_classes: int) -> Tensor:
    # `outputs` is (n_rows, 2 * n_pairs), and positive in favor of the second class of a pair.
    decisions, confidences = (-outputs).chunk(2, dim=1)
    return scores.compute_min_ovo_margins(decisions, n_classes, confidences)


def _convert_output_code(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel:
    """Score each class by its distance to its code word, without the bits that are constant."""
    varies = np.ptp(model.code_book_, axis=0) > 0
    if not varies.any():
        return ConvertedModel(build_affine(np.zeros((len(model.classes_), model.n_features_in_))))
    codes = model.code_book_[:, varies]
    members = (model.estimators_[index] for index in np.flatnonzero(varies))
    bits = concat_outputs(_build_confidence(convert(member)) for member in members)
    return ConvertedModel(bits + build_affine(codes, -(codes**2).sum(axis=1) / 2))


def _convert_multi_output(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel:
    return scores.wrap_predictions(concat_outputs(convert(m).scores for m in model.estimators_))


def _convert_rfe(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel:
    selection = Sequential(SelectColumns(model.get_support(indices=True)))
    return convert(model.estimator_).prepend_steps(selection)


def _convert_final_estimator(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel:
    return convert(model.estimator_)


def _convert_transformed_target(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel:
    transformer, name = model.transformer_, get_class_name(model.transformer_)
    if name == "FunctionTransformer" and transformer.inverse_func is None:
        inverse = Sequential()
    elif name == "StandardScaler" and transformer.with_mean and transformer.with_std:
        inverse = build_affine(np.diag(transformer.scale_), transformer.mean_)
    else:
        inverse = Sequential(NumpyCall(transformer.inverse_transform))
    return scores.wrap_predictions(convert(model.regressor_).scores + inverse)


def get_thresholded_classifier(model: BaseEstimator) -> BaseEstimator:
    """Return the classifier inside a fixed or tuned threshold."""
    return getattr(model, "estimator_", model.estimator)


def _convert_threshold(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel:
    """Convert a fixed or tuned threshold, at and above which the positive class is predicted."""
    if get_class_name(model) == "FixedThresholdClassifier":
        threshold = None if model.threshold == "auto" else model.threshold
        pos_label = model.pos_label
    else:
        threshold, pos_label = model.best_threshold_, private_api.get_tuned_positive_label(model)
    classifier = get_thresholded_classifier(model)
    inner = convert(classifier)
    is_reversed = pos_label is not None and pos_label == classifier.classes_[0]
    method: ResponseMethod = model.response_method
    if model.response_method == "auto":
        method = "predict_proba" if "predict_proba" in inner.methods else "decision_function"
    if threshold is None:
        threshold = 0.0 if method == "decision_function" else 0.5

    if method == "decision_function":
        decision = inner.methods[method]
    elif inner.output_type == "logits" and 0 < threshold < 1:
        # Log-odds keep their resolution where probabilities would round to 0 and 1.
        decision, threshold = inner.scores.pipe(scores.compute_binary_margin), logit(threshold)
    else:
        flip = Sequential().pipe(torch.fliplr) if is_reversed else Sequential()
        probabilities = inner.methods["predict_proba"] + flip
        shifted = probabilities.pipe(scores.apply_threshold, float(threshold), True)
        return ConvertedModel(shifted + flip, "probabilities", inner.methods)
    margins = decision.pipe(_shift_decision, float(threshold), -1 if is_reversed else 1)
    return ConvertedModel(margins, "margins", inner.methods)


def _shift_decision(decision: Tensor, threshold: float, sign: int) -> Tensor:
    # The positive class wins a tie, even after `compute_binary_margin` subtracted one epsilon.
    positive_margin = sign * decision - threshold + 2 * scores.TIE_EPSILON
    return scores.expand_binary_scores(sign * positive_margin)


def _convert_calibrated(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel | None:
    folds = model.calibrated_classifiers_
    if any(len(fold.estimator.classes_) != len(model.classes_) for fold in folds):
        return None
    members = [scores.wrap_probabilities(_calibrate_fold(f, convert(f.estimator))) for f in folds]
    return members[0] if len(members) == 1 else _average_members(members, np.ones(len(members)))


def _calibrate_fold(fold: BaseEstimator, inner: ConvertedModel) -> Sequential:
    """Build the calibrated probabilities of one cross-validation fold."""
    is_binary = len(fold.classes) == 2
    has_decision = "decision_function" in inner.methods
    response = inner.methods["decision_function" if has_decision else "predict_proba"]
    if fold.method == "temperature":
        logits = response.pipe(_to_logits, has_decision)
        return logits.pipe(torch.mul, float(fold.calibrators[0].beta_)).pipe(scores.apply_softmax)

    if is_binary and not has_decision:
        response += _POSITIVE_COLUMN
    if fold.method == "isotonic":
        curves = concat_outputs(_build_isotonic(c, i) for i, c in enumerate(fold.calibrators))
        return (response + curves).pipe(scores.normalize_ovr)
    slopes, offsets = np.array([(c.a_, c.b_) for c in fold.calibrators], float).T
    log_odds = response.pipe(torch.mul, -slopes).pipe(torch.sub, offsets)
    if is_binary:
        return log_odds.pipe(scores.apply_softmax)
    return log_odds.pipe(torch.sigmoid).pipe(scores.normalize_ovr)


def _to_logits(response: Tensor, is_decision: bool) -> Tensor:
    if not is_decision:
        return (response + 1e-12).log()
    return 2 * response if response.shape[1] == 1 else response  # scikit-learn expands d to ±d.


def _build_isotonic(calibrator: BaseEstimator, column_index: int) -> Sequential:
    knots, values = calibrator.X_thresholds_, calibrator.y_thresholds_
    slopes = np.append(np.diff(values) / np.diff(knots), 0)
    column = Sequential().pipe(torch.narrow, 1, column_index, 1)
    return column.pipe(_interpolate_knots, knots, values, slopes)


def _interpolate_knots(x: Tensor, knots: Tensor, values: Tensor, slopes: Tensor) -> Tensor:
    clamped = x.clamp(knots[0], knots[-1]).contiguous()
    segment = torch.searchsorted(knots, clamped, right=True) - 1
    return (values[segment] + slopes[segment] * (clamped - knots[segment])).clamp(0, 1)


META_CONVERTERS: MetaConverterTable = {
    **dict.fromkeys(("BaggingClassifier", "BaggingRegressor"), _convert_bagging),
    **dict.fromkeys(THRESHOLD_CLASSIFIERS, _convert_threshold),
    **dict.fromkeys(("RANSACRegressor", "SelfTrainingClassifier"), _convert_final_estimator),
    **dict.fromkeys(("RFE", "RFECV"), _convert_rfe),
    **dict.fromkeys(("StackingClassifier", "StackingRegressor"), _convert_stacking),
    **dict.fromkeys(("VotingClassifier", "VotingRegressor"), _convert_voting),
    "AdaBoostClassifier": _convert_adaboost_classifier,
    "AdaBoostRegressor": _convert_adaboost_regressor,
    "CalibratedClassifierCV": _convert_calibrated,
    "MultiOutputRegressor": _convert_multi_output,
    "OneVsOneClassifier": _convert_one_vs_one,
    "OneVsRestClassifier": _convert_one_vs_rest,
    "OutputCodeClassifier": _convert_output_code,
    "TransformedTargetRegressor": _convert_transformed_target,
}
