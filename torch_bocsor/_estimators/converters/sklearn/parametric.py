"""Convert the models whose fitted state is a few weight arrays.

These are linear models, multilayer perceptrons, nearest centroids, naive Bayes and discriminant
analysis. Over thousands of features, the probabilities of the generative ones round to 0 and 1, so
their scores are log-odds.
"""

from collections.abc import Callable

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import Tensor

from torch_bocsor._estimators import scores
from torch_bocsor._estimators.base import ConvertedModel, ConverterTable
from torch_bocsor._estimators.black_box import to_dense
from torch_bocsor._estimators.converters.common import evaluate_at_zero
from torch_bocsor._estimators.converters.sklearn.transformers import binarize_values
from torch_bocsor._estimators.steps import (
    Columnwise,
    Sequential,
    SumColumns,
    build_affine,
    build_centering,
    concat_outputs,
)

_LINEAR_CLASSIFIERS = (
    *("LinearSVC", "PassiveAggressiveClassifier", "Perceptron"),
    *("RidgeClassifier", "RidgeClassifierCV"),
)
_LINEAR_REGRESSORS = (
    *("ARDRegression", "BayesianRidge", "ElasticNet", "ElasticNetCV", "HuberRegressor"),
    *("Lars", "LarsCV", "Lasso", "LassoCV", "LassoLars", "LassoLarsCV", "LassoLarsIC"),
    *("LinearRegression", "LinearSVR", "MultiTaskElasticNet", "MultiTaskElasticNetCV"),
    *("MultiTaskLasso", "MultiTaskLassoCV", "OrthogonalMatchingPursuit"),
    *("OrthogonalMatchingPursuitCV", "PassiveAggressiveRegressor", "QuantileRegressor"),
    *("Ridge", "RidgeCV", "SGDRegressor", "TheilSenRegressor"),
)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "exp": torch.exp,
    "identity": torch.clone,
    "logistic": torch.sigmoid,
    "relu": torch.relu,
    "tanh": torch.tanh,
}


def _build_linear_predictor(model: BaseEstimator) -> Sequential:
    return build_affine(to_dense(model.coef_), model.intercept_)


def _convert_linear_classifier(model: BaseEstimator) -> ConvertedModel:
    return scores.wrap_decision(_build_linear_predictor(model))


def _convert_softmax_classifier(model: BaseEstimator) -> ConvertedModel:
    return scores.wrap_logits(_build_linear_predictor(model))


def _convert_ovr_logistic(model: BaseEstimator) -> ConvertedModel:
    if len(model.classes_) == 2:
        return _convert_softmax_classifier(model)
    decision = _build_linear_predictor(model)
    probabilities = decision.pipe(torch.sigmoid).pipe(scores.normalize_ovr)
    return scores.wrap_decision(decision).add_predict_proba(probabilities)


def _convert_logistic(model: BaseEstimator) -> ConvertedModel:
    is_ovr = getattr(model, "multi_class", None) == "ovr" or model.solver == "liblinear"
    return _convert_ovr_logistic(model) if is_ovr else _convert_softmax_classifier(model)


def _convert_sgd_classifier(model: BaseEstimator) -> ConvertedModel:
    is_logistic = model.loss == "log_loss"
    return _convert_ovr_logistic(model) if is_logistic else _convert_linear_classifier(model)


def _convert_linear_regressor(model: BaseEstimator) -> ConvertedModel:
    return scores.wrap_predictions(_build_linear_predictor(model))


def _convert_glm(model: BaseEstimator) -> ConvertedModel:
    link = getattr(model, "link", "log")
    is_identity = link == "identity" or (link == "auto" and model.power <= 0)
    predictor = _build_linear_predictor(model)
    return scores.wrap_predictions(predictor if is_identity else predictor.pipe(torch.exp))


def _convert_cross_decomposition(model: BaseEstimator) -> ConvertedModel:
    intercept = evaluate_at_zero(model, model.predict)  # `intercept_` applies to centered inputs.
    return scores.wrap_predictions(build_affine(model.coef_, intercept))


def _convert_mlp_classifier(model: BaseEstimator) -> ConvertedModel:
    return scores.wrap_probabilities(_build_mlp(model).pipe(scores.apply_softmax))


def _convert_mlp_regressor(model: BaseEstimator) -> ConvertedModel:
    return scores.wrap_predictions(_build_mlp(model).pipe(_ACTIVATIONS[model.out_activation_]))


def _build_mlp(model: BaseEstimator) -> Sequential:
    """Build the network without its output activation."""
    network, *layers = map(build_affine, (weight.T for weight in model.coefs_), model.intercepts_)
    for layer in layers:
        network = network.pipe(_ACTIVATIONS[model.activation]) + layer
    return network


def _convert_nearest_centroid(model: BaseEstimator) -> ConvertedModel | None:
    priors = model.class_prior_
    # With uniform priors, `predict` uses unscaled distances, unlike `decision_function`.
    is_uniform = np.isclose(priors, 1 / len(priors)).all()
    if model.metric != "euclidean":
        return ConvertedModel(_build_manhattan_scores(model.centroids_)) if is_uniform else None
    std = model.within_class_std_dev_
    variance = 1.0 if is_uniform else np.where(std == 0, 1, std) ** 2
    center = model.centroids_.mean(axis=0)
    centroids = model.centroids_ - center
    weights = centroids / variance
    bias = (0 if is_uniform else 2 * np.log(priors)) - (weights * centroids).sum(axis=1)
    return ConvertedModel(build_centering(center) + build_affine(2 * weights, bias))


def _build_manhattan_scores(centroids: np.ndarray) -> Sequential:
    """Build the distance to centroid 0 minus that to each centroid, subtracted before the sum."""
    sum_columns = SumColumns(centroids.shape[1])
    return concat_outputs(
        Sequential(Columnwise(_subtract_distances, centroids[0], centroid), sum_columns)
        for centroid in centroids
    )


def _subtract_distances(x: Tensor, reference: Tensor, centroid: Tensor) -> Tensor:
    return (x - reference).abs() - (x - centroid).abs()


def _wrap_log_likelihoods(log_likelihoods: Sequential) -> ConvertedModel:
    probabilities = log_likelihoods.pipe(scores.apply_softmax)
    return ConvertedModel(log_likelihoods, "logits", {"predict_proba": probabilities})


def _center_classes(weights: np.ndarray) -> np.ndarray:
    """Subtract the mean over classes (axis 0), which affects no decision and costs precision."""
    return weights - weights.mean(axis=0)


def _convert_gaussian_nb(model: BaseEstimator) -> ConvertedModel:
    center = model.theta_.mean(axis=0, dtype=float)
    means, variances = model.theta_ - center, model.var_.astype(float)
    bias = np.log(model.class_prior_) - (np.log(variances) + means**2 / variances).sum(1) / 2
    squares = Sequential(Columnwise(torch.square))
    quadratic = squares + build_affine(_center_classes(-0.5 / variances))
    linear = build_affine(_center_classes(means / variances), bias - bias.max())
    terms = build_centering(center) + concat_outputs([quadratic, linear])  # (n_rows, 2 * n_classes)
    return _wrap_log_likelihoods(terms.pipe(_add_halves))


def _add_halves(terms: Tensor) -> Tensor:
    return torch.add(*terms.chunk(2, dim=1))


def _convert_multinomial_nb(model: BaseEstimator) -> ConvertedModel:
    weights = _center_classes(model.feature_log_prob_)
    return _wrap_log_likelihoods(build_affine(weights, model.class_log_prior_))


def _convert_complement_nb(model: BaseEstimator) -> ConvertedModel:
    return _wrap_log_likelihoods(build_affine(_center_classes(model.feature_log_prob_)))


def _convert_bernoulli_nb(model: BaseEstimator) -> ConvertedModel:
    log_prob_zero = np.log1p(-np.exp(model.feature_log_prob_))
    bias = model.class_log_prior_ + _center_classes(log_prob_zero).sum(axis=1)
    log_likelihoods = build_affine(_center_classes(model.feature_log_prob_ - log_prob_zero), bias)
    if model.binarize is not None:
        log_likelihoods = Sequential(Columnwise(binarize_values, model.binarize)) + log_likelihoods
    return _wrap_log_likelihoods(log_likelihoods)


def _convert_qda(model: BaseEstimator) -> ConvertedModel:
    branches = []
    for index, scalings in enumerate(model.scalings_):
        whitening = (model.rotations_[index] / np.sqrt(scalings)).T
        whitened = build_centering(model.means_[index]) + build_affine(whitening)
        constant = np.log(model.priors_[index]) - np.log(scalings).sum() / 2
        branches.append(whitened.pipe(_compute_log_density, float(constant)))
    logits = concat_outputs(branches)
    return scores.wrap_logits(logits.pipe(torch.diff) if len(branches) == 2 else logits)


def _compute_log_density(whitened: Tensor, constant: float) -> Tensor:
    return constant - whitened.square().sum(dim=1, keepdim=True) / 2


CONVERTERS: ConverterTable = {
    **dict.fromkeys(_LINEAR_CLASSIFIERS, _convert_linear_classifier),
    **dict.fromkeys(_LINEAR_REGRESSORS, _convert_linear_regressor),
    **dict.fromkeys(("CCA", "PLSCanonical", "PLSRegression"), _convert_cross_decomposition),
    **dict.fromkeys(("GammaRegressor", "PoissonRegressor", "TweedieRegressor"), _convert_glm),
    **dict.fromkeys(("LogisticRegression", "LogisticRegressionCV"), _convert_logistic),
    "BernoulliNB": _convert_bernoulli_nb,
    "ComplementNB": _convert_complement_nb,
    "GaussianNB": _convert_gaussian_nb,
    "LinearDiscriminantAnalysis": _convert_softmax_classifier,
    "MLPClassifier": _convert_mlp_classifier,
    "MLPRegressor": _convert_mlp_regressor,
    "MultinomialNB": _convert_multinomial_nb,
    "NearestCentroid": _convert_nearest_centroid,
    "QuadraticDiscriminantAnalysis": _convert_qda,
    "SGDClassifier": _convert_sgd_classifier,
}
