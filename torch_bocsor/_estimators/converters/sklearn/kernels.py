"""Convert the models that compare a row with training rows: SVMs, kernel ridge and k-NN.

`support` denotes those training rows, of shape (n_support, n_features).
"""

import copy
from dataclasses import replace

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.svm import SVC, NuSVC
from torch import Tensor

from torch_bocsor._estimators import scores
from torch_bocsor._estimators.base import ConvertedModel, ConverterTable
from torch_bocsor._estimators.black_box import NumpyCall, to_dense
from torch_bocsor._estimators.converters.common import read_metadata
from torch_bocsor._estimators.converters.sklearn import private_api
from torch_bocsor._estimators.steps import (
    Affine,
    Columnwise,
    Sequential,
    SumColumns,
    build_affine,
    build_centering,
    concat_outputs,
)

_MIN_PROBABILITY, _MAX_ITERATIONS, _TOLERANCE = 1e-7, 100, 0.005
"""libsvm's constants for pairwise coupling."""
_PADDING_SIMILARITY = -1e30
"""Pads the neighbors of a class that has fewer than k training rows."""
_TIE_CHECK_ROW_COUNT, _TIE_CHECK_EXTRA_NEIGHBORS = 64, 16


def interpolate_support(support: np.ndarray) -> np.ndarray:
    """Generate check inputs between training rows. Far from them, any radial kernel gives 0."""
    return 0.75 * support[:4].astype(float) + 0.25 * support[-4:][::-1]


def build_kernel_sums(
    kernel: str, support: np.ndarray, weights: np.ndarray, gamma: float, degree: float, coef0: float
) -> Sequential | None:
    """Build Σ weight × kernel(x, support row), for `weights` of shape (n_outputs, n_support)."""
    if kernel == "linear":
        return build_affine(weights @ support)
    if kernel == "rbf":
        return build_log_rbf(support, gamma).pipe(torch.exp) + build_affine(weights)
    if kernel not in ("poly", "polynomial", "sigmoid"):
        return None
    products = build_affine(support).pipe(torch.mul, float(gamma)).pipe(torch.add, float(coef0))
    values = products.pipe(torch.tanh) if kernel == "sigmoid" else products.pipe(torch.pow, degree)
    return values + build_affine(weights)


def build_log_rbf(support: np.ndarray, gamma: float) -> Sequential:
    """Build −γ |x − s|² for each support row s, with a single matrix product."""
    center = support.mean(axis=0, dtype=float)  # A common offset would cancel, and cost precision.
    weights = torch.from_numpy(support - center)
    bias = -gamma * torch.linalg.vector_norm(weights, dim=1).square()
    products = Sequential(Affine(weights.mul_(2 * gamma), bias))
    squared_norm = Sequential(Columnwise(torch.square), SumColumns(len(center)))
    terms = concat_outputs([products, squared_norm])  # (n_rows, n_support + 1)
    return build_centering(center) + terms.pipe(_subtract_squared_norm, float(gamma))


def _subtract_squared_norm(terms: Tensor, gamma: float) -> Tensor:
    return terms[:, :-1] - gamma * terms[:, -1:]


def _convert_kernel_ridge(model: BaseEstimator) -> ConvertedModel | None:
    if model.kernel == "precomputed":
        return None
    support = to_dense(model.X_fit_)
    weights = model.dual_coef_.reshape(len(support), -1).T
    gamma = 1 / support.shape[1] if model.gamma is None else model.gamma
    sums = build_kernel_sums(model.kernel, support, weights, gamma, model.degree, model.coef0)
    if sums is None:
        return None
    return ConvertedModel(sums, "predictions", check_inputs=interpolate_support(support))


def is_standard_svc(model: BaseEstimator) -> bool:
    """Return whether `model` is an SVC, or a subclass that overrides no prediction method.

    Subclasses are included because, as black boxes, their scores would not follow tied votes.
    """
    user_classes = [cls for cls in type(model).__mro__ if not cls.__module__.startswith("sklearn.")]
    overridden = {name for cls in user_classes for name in vars(cls)}
    methods = ("predict", "decision_function", "predict_proba")
    return isinstance(model, SVC | NuSVC) and overridden.isdisjoint(methods)


def convert_svc(model: SVC) -> ConvertedModel:
    n_classes = len(model.classes_)
    ovo = _build_svm_decision(model, _unpack_ovo_weights(model))  # (n_rows, n_pairs)
    check_inputs = None if ovo is None else interpolate_support(to_dense(model.support_vectors_))
    if ovo is None:
        ovo_model = copy.copy(model).set_params(decision_function_shape="ovo")
        ovo = Sequential(NumpyCall(ovo_model.decision_function, read_metadata(model).feature_names))

    if n_classes == 2:
        converted = scores.wrap_decision(ovo)
        ovo = ovo.pipe(torch.neg)  # scikit-learn flips libsvm's sign for two classes.
    else:
        is_ovr = model.decision_function_shape != "ovo"
        margins = ovo.pipe(_compute_svc_margins, n_classes, is_ovr and model.break_ties)
        decision = ovo.pipe(_compute_ovr_decision, n_classes) if is_ovr else ovo
        converted = ConvertedModel(margins, methods={"decision_function": decision})

    if hasattr(model, "predict_proba"):
        slopes, offsets = private_api.get_platt_parameters(model)
        log_odds = ovo.pipe(torch.mul, -slopes).pipe(torch.sub, offsets)
        converted = converted.add_predict_proba(log_odds.pipe(_couple_probabilities, n_classes))
    return replace(converted, check_inputs=check_inputs)


def _convert_svr(model: BaseEstimator) -> ConvertedModel | None:
    if (predictions := _build_svm_decision(model, to_dense(model.dual_coef_))) is None:
        return None
    check_inputs = interpolate_support(to_dense(model.support_vectors_))
    return ConvertedModel(predictions, "predictions", check_inputs=check_inputs)


def _build_svm_decision(model: BaseEstimator, weights: np.ndarray) -> Sequential | None:
    support = to_dense(model.support_vectors_)
    if not support.size:  # A user-defined kernel, or a constant fit.
        return None
    gamma = private_api.get_svm_gamma(model)
    sums = build_kernel_sums(model.kernel, support, weights, gamma, model.degree, model.coef0)
    return None if sums is None else sums.pipe(torch.add, model.intercept_)


def _unpack_ovo_weights(model: SVC) -> np.ndarray:
    """Unpack libsvm's (n_classes − 1, n_support) dual coefficients to (n_pairs, n_support)."""
    packed = to_dense(model.dual_coef_)
    labels = np.repeat(np.arange(len(model.classes_)), model.n_support_)
    pairs = zip(*np.triu_indices(len(model.classes_), 1), strict=True)
    return np.array([packed[j - 1] * (labels == i) + packed[i] * (labels == j) for i, j in pairs])


def _compute_svc_margins(ovo: Tensor, n_classes: int, break_ties: bool) -> Tensor:
    return scores.compute_min_ovo_margins(ovo, n_classes, ovo if break_ties else None)


def _compute_ovr_decision(ovo: Tensor, n_classes: int) -> Tensor:
    """Compute scikit-learn's decision function: votes plus a confidence in (−1/3, 1/3)."""
    votes, confidences = scores.count_ovo_votes(ovo >= 0, ovo, n_classes)
    return votes + confidences / (3 * (confidences.abs() + 1))


def _couple_probabilities(log_odds: Tensor, n_classes: int) -> Tensor:
    """Compute class probabilities from pairwise log-odds (Wu, Lin and Weng 2004, second method).

    `r`, `q` and `p` follow the paper, with the rows on the last axis. The iteration stops as early
    as libsvm's does, which changes the probabilities in their third decimal.
    """
    first, second = np.triu_indices(n_classes, 1)
    pairwise = log_odds.T.sigmoid().clamp(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    r = pairwise.new_zeros(n_classes, n_classes, len(log_odds))
    r[first, second], r[second, first] = pairwise, 1 - pairwise
    diagonal = r.square().sum(dim=0)
    one_hot = torch.eye(n_classes, dtype=r.dtype, device=r.device)[..., None]
    q = one_hot * diagonal - r * r.transpose(0, 1)

    p = torch.full_like(diagonal, 1 / n_classes)
    for _ in range(_MAX_ITERATIONS):
        qp = (q * p).sum(dim=1)
        is_unconverged = (qp - (p * qp).sum(dim=0)).abs().amax(dim=0) >= _TOLERANCE / n_classes
        if not is_unconverged.any():
            break
        for index in range(n_classes):
            qp = (q * p).sum(dim=1)
            update = is_unconverged * ((p * qp).sum(dim=0) - qp[index]) / diagonal[index]
            p = (p + one_hot[index] * update) / (1 + update)
    return p.T


def _convert_knn(model: BaseEstimator) -> ConvertedModel | None:
    if model.effective_metric_ != "euclidean" or callable(model.weights):
        return None
    support, targets = map(to_dense, private_api.get_neighbors_training_data(model))
    is_classifier, k = hasattr(model, "classes_"), model.n_neighbors
    values = np.eye(len(model.classes_))[targets] if is_classifier else targets.astype(float)
    values = values.reshape(len(support), -1)  # (n_support, n_outputs)
    if _has_tied_neighbors(support, values, k):  # The library's search order resolves such ties.
        return None
    if model.weights == "distance":
        mean = build_log_rbf(support, 1.0).pipe(_average_by_distance, values, k)
        converted = (scores.wrap_probabilities if is_classifier else scores.wrap_predictions)(mean)
    else:
        similarities = _build_similarities(support)
        mean = similarities.pipe(_average_neighbors, values, k)
        converted = scores.wrap_predictions(mean)
        if is_classifier:
            margins = similarities.pipe(_compute_knn_margins, values > 0, k)
            converted = ConvertedModel(margins).add_predict_proba(mean)
    return replace(converted, check_inputs=interpolate_support(support))


def _has_tied_neighbors(support: np.ndarray, values: np.ndarray, k: int) -> bool:
    """Return whether near neighbors with different values are equidistant, as in discrete data."""
    centered = support - support[0].astype(float)
    rows = centered[:: 1 + len(support) // _TIE_CHECK_ROW_COUNT]
    squared_distances = euclidean_distances(rows, centered, squared=True)
    nearest = squared_distances.argsort(axis=1)[:, : k + _TIE_CHECK_EXTRA_NEIGHBORS]
    distances = np.take_along_axis(squared_distances, nearest, axis=1)
    is_tied = np.isclose(distances[:, 1:], distances[:, :-1], rtol=1e-12, atol=0)
    return bool(np.diff(values[nearest], axis=1)[is_tied].any())


def _build_similarities(support: np.ndarray) -> Sequential:
    """Build −|x − s|² for each support row s, without the shared term, which leaves it affine."""
    center = support.mean(axis=0, dtype=float)
    centered = support - center
    squared_norms = np.einsum("ij,ij->i", centered, centered)
    bias = squared_norms.mean() - squared_norms
    return build_centering(center) + build_affine(2 * centered, bias)


def _average_neighbors(similarities: Tensor, values: Tensor, k: int) -> Tensor:
    return values[similarities.topk(k, dim=1).indices].sum(dim=1) / k


def _average_by_distance(negative_squared_distances: Tensor, values: Tensor, k: int) -> Tensor:
    nearest = negative_squared_distances.topk(k, dim=1)
    weights = nearest.values.neg().clamp(min=torch.finfo(torch.float32).tiny).rsqrt()[..., None]
    return (weights * values[nearest.indices]).sum(dim=1) / weights.sum(dim=1)


def _compute_knn_margins(similarities: Tensor, class_masks: Tensor, k: int) -> Tensor:
    """Score each class by its last required neighbor's similarity minus the displaced neighbor's.

    `class_masks` has shape (n_support, n_classes). Only the score of the predicted class is
    positive. Unlike a vote count, the score depends continuously on every feature.
    """
    n_classes = class_masks.shape[1]
    nearest = []  # One (n_rows, k) tensor per class.
    for class_index in range(n_classes):
        values = similarities[:, class_masks[:, class_index]]
        padding = (0, max(0, k - values.shape[1]))
        values = torch.nn.functional.pad(values, padding, value=_PADDING_SIMILARITY)
        nearest.append(values.topk(k, dim=1).values)

    votes = torch.arange(1, k + 1, device=similarities.device)
    margins = []
    for class_index in range(n_classes):
        other_classes = [other for other in range(n_classes) if other != class_index]
        others = torch.cat([nearest[other] for other in other_classes], dim=1).topk(k, dim=1)
        # If this class has n votes, the k − n nearest rows of the other classes cast the rest.
        is_losing = torch.zeros_like(others.values, dtype=torch.bool)
        for position, other in enumerate(other_classes):
            is_other = (others.indices // k == position).long()
            other_votes = (is_other.cumsum(dim=1) - is_other).flip(1)
            is_losing |= votes <= other_votes if other < class_index else votes < other_votes
        last_required = is_losing.sum(dim=1, keepdim=True)
        displaced = others.values.gather(1, k - 1 - last_required)
        margins.append((nearest[class_index].gather(1, last_required) - displaced) / 2)
    return torch.cat(margins, dim=1)


CONVERTERS: ConverterTable = {
    **dict.fromkeys(("KNeighborsClassifier", "KNeighborsRegressor"), _convert_knn),
    **dict.fromkeys(("NuSVR", "SVR"), _convert_svr),
    "KernelRidge": _convert_kernel_ridge,
}
