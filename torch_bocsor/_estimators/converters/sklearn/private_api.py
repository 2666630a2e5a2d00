"""Access the private names of scikit-learn that have no public equivalent.

No other module uses one, so review this module when a scikit-learn release breaks a converter.
"""

import numpy as np
from sklearn.base import BaseEstimator

BINARY_GPC_CLASS_NAME = "_BinaryGaussianProcessClassifierLaplace"
"""The class of the binary models inside a `GaussianProcessClassifier`."""


def get_legacy_estimator_type(estimator: BaseEstimator) -> str | None:
    """Return the type of an estimator that predates `__sklearn_tags__`."""
    return getattr(estimator, "_estimator_type", None)


def get_svm_gamma(model: BaseEstimator) -> float:
    """Return the numeric value of `gamma`, which may have been given as "scale" or "auto"."""
    return model._gamma


def get_platt_parameters(model: BaseEstimator) -> tuple[np.ndarray, np.ndarray]:
    """Return an SVC's sigmoid slopes and offsets, whose public names are deprecated."""
    return model._probA, model._probB


def get_neighbors_training_data(model: BaseEstimator) -> tuple[np.ndarray, np.ndarray]:
    """Return the training inputs and targets. A classifier's targets are class indices."""
    return model._fit_X, model._y


def get_gpr_target_scaling(model: BaseEstimator) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation that `normalize_y` removed from the targets."""
    return np.ravel(model._y_train_mean), np.ravel(model._y_train_std)


def get_gpc_erf_mixture() -> list[tuple[float, float]]:
    """Return the (weight, slope) pairs of the error functions that approximate the sigmoid."""
    from sklearn.gaussian_process._gpc import COEFS, LAMBDAS

    return list(zip(COEFS.ravel().tolist(), LAMBDAS.ravel().tolist(), strict=True))


def get_histogram_nodes(model: BaseEstimator) -> list[list[np.ndarray]]:
    """Return the structured node array of each histogram boosting tree, by iteration and output."""
    return [[predictor.nodes for predictor in iteration] for iteration in model._predictors]


def get_tuned_positive_label(model: BaseEstimator) -> object:
    """Return the positive class of the scorer of a `TunedThresholdClassifierCV`."""
    return model._curve_scorer._get_pos_label()


def get_power_scaler(transformer: BaseEstimator) -> BaseEstimator:
    """Return the `StandardScaler` that a `PowerTransformer` applies if `standardize` is set."""
    return transformer._scaler
