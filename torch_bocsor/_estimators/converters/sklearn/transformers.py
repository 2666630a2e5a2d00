"""Convert single transformers: scalers, feature selectors, imputers and projections."""

import copy
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from torch import Tensor

from torch_bocsor._estimators.black_box import NumpyCall, to_dense
from torch_bocsor._estimators.converters.common import get_class_name, read_metadata
from torch_bocsor._estimators.converters.sklearn import private_api
from torch_bocsor._estimators.converters.sklearn.kernels import build_kernel_sums
from torch_bocsor._estimators.steps import (
    Columnwise,
    Restriction,
    SelectColumns,
    Sequential,
    Step,
    build_affine,
    build_centering,
)

_UFUNCS: dict[Callable, Callable[[Tensor], Tensor]] = {
    np.abs: torch.abs,
    np.arctanh: torch.atanh,
    np.log: torch.log,
    np.log1p: torch.log1p,
    np.sqrt: torch.sqrt,
    np.square: torch.square,
    np.tanh: torch.tanh,
}
_NORM_ORDERS = {"l1": 1, "l2": 2, "max": torch.inf}
_PER_COLUMN_ATTRIBUTES = ("center_", "lambdas_", "mean_", "min_", "quantiles_", "scale_")
"""The fitted arrays that scalers apply. Their last axis indexes columns."""
_QUANTILE_CLIP = 1e-7
"""The tail probability at which a QuantileTransformer clips a normal output distribution."""


class _Scaler(Step):
    """Runs a scaler in PyTorch, but calls the original scaler when restricted for a tree model.

    XGBoost sets its thresholds to training values, so the last bit of a value can decide a split.
    """

    def __init__(self, converted: Sequential, scaler: BaseEstimator) -> None:
        super().__init__(converted)
        self._scaler = restrict_scaler(scaler, slice(None))

    def restrict_outputs(self, columns: np.ndarray) -> Restriction:
        return columns, Sequential(NumpyCall(restrict_scaler(self._scaler, columns).transform))


def convert_scaler(step: BaseEstimator) -> Sequential | None:
    """Convert a transformer that rescales each column independently, or return None."""
    match get_class_name(step):
        case "StandardScaler":
            scaled = _build_standardization(step.mean_ if step.with_mean else None, step.scale_)
        case "RobustScaler":
            scaled = _build_standardization(step.center_, step.scale_)
        case "MinMaxScaler":
            scaled = Sequential().pipe(torch.mul, step.scale_).pipe(torch.add, step.min_)
            scaled = scaled.pipe(torch.clamp, *step.feature_range) if step.clip else scaled
        case "MaxAbsScaler":
            scaled = _build_standardization(None, step.scale_)
            scaled = scaled.pipe(torch.clamp, -1, 1) if getattr(step, "clip", False) else scaled
        case "PowerTransformer":
            apply_power = _apply_box_cox if step.method == "box-cox" else _apply_yeo_johnson
            scaled = Sequential().pipe(apply_power, step.lambdas_)
            if step.standardize:
                scaler = private_api.get_power_scaler(step)
                scaled += _build_standardization(scaler.mean_, scaler.scale_)
        case "QuantileTransformer" if step.n_quantiles_ > 1:
            scaled = Sequential().pipe(_compute_empirical_cdf, step.quantiles_.T)
            scaled = scaled.pipe(_apply_probit) if step.output_distribution == "normal" else scaled
        case _:
            return None
    return Sequential(_Scaler(scaled, step))


def convert_transformer(step: BaseEstimator) -> Sequential | None:
    """Convert a transformer that is not a scaler, or return None if it is unsupported."""
    if getattr(type(step), "transform", None) is SelectorMixin.transform:
        return Sequential(SelectColumns(step.get_support(indices=True)))
    match get_class_name(step):
        case "SimpleImputer" if pd.isna(step.missing_values):
            return _convert_imputer(step)
        case "Binarizer":
            return Sequential(Columnwise(binarize_values, step.threshold))
        case "FunctionTransformer" if step.func is None:
            return Sequential()
        case "FunctionTransformer" if isinstance(step.func, np.ufunc) and step.func in _UFUNCS:
            return Sequential(Columnwise(_UFUNCS[step.func]))
        case "TruncatedSVD" | "GaussianRandomProjection":
            return build_affine(step.components_)
        case "FastICA" if step.whiten:
            return build_centering(step.mean_) + build_affine(step.components_)
        case "PCA" | "IncrementalPCA":
            return _convert_pca(step)
        case "KernelPCA":
            return _convert_kernel_pca(step)
        case "Nystroem" if step.kernel == "rbf" and not step.kernel_params:
            support, gamma = to_dense(step.components_), step.gamma or 1 / step.n_features_in_
            return build_kernel_sums("rbf", support, step.normalization_, gamma, 0, 0)
        case "Normalizer":
            return Sequential().pipe(_normalize_rows, _NORM_ORDERS[step.norm])
    return None


def restrict_scaler(scaler: BaseEstimator, columns: np.ndarray | slice) -> BaseEstimator:
    """Return a copy of `scaler`, as if it had been fitted on an array of only these `columns`."""
    restricted = copy.copy(scaler)
    attributes = vars(restricted)
    attributes.pop("feature_names_in_", None)
    attributes["n_features_in_"] = len(np.arange(scaler.n_features_in_)[columns])
    for name, value in attributes.items():
        if name in _PER_COLUMN_ATTRIBUTES and value is not None:
            attributes[name] = value[..., columns]
        elif get_class_name(value) == "StandardScaler":  # Nested in a PowerTransformer.
            attributes[name] = restrict_scaler(value, columns)
    return restricted


def binarize_values(x: Tensor, threshold: float) -> Tensor:
    return (x > threshold).to(x.dtype)


def _build_standardization(center: np.ndarray | None, scale: np.ndarray | None) -> Sequential:
    centered = Sequential() if center is None else build_centering(center)
    return centered if scale is None else centered.pipe(torch.div, scale)


def _apply_box_cox(x: Tensor, lambdas: Tensor) -> Tensor:
    return _apply_power(x.log(), lambdas)


def _apply_yeo_johnson(x: Tensor, lambdas: Tensor) -> Tensor:
    return x.sign() * _apply_power(x.abs().log1p(), torch.where(x >= 0, lambdas, 2 - lambdas))


def _apply_power(log_x: Tensor, lambdas: Tensor) -> Tensor:
    """Compute (x^λ − 1) / λ, which tends to log x as λ tends to 0."""
    lambdas = torch.where(lambdas == 0, 1e-20, lambdas)
    return torch.expm1(lambdas * log_x) / lambdas


def _compute_empirical_cdf(x: Tensor, quantiles: Tensor) -> Tensor:
    """Interpolate each value's rank in [0, 1] from `quantiles` of shape (n_columns, n_quantiles).

    A value that equals several quantiles gets the midpoint of their ranks.
    """
    values = x.T.contiguous()
    last_index = quantiles.shape[1] - 1
    positions = []
    for side in "left", "right":
        upper = torch.searchsorted(quantiles, values, side=side).clamp(1, last_index)
        low, high = quantiles.gather(1, upper - 1), quantiles.gather(1, upper)
        positions.append(upper - 1 + (values - low) / torch.where(high > low, high - low, 1))
    ranks = (positions[0] + positions[1]) / (2 * last_index)
    ranks = ranks.masked_fill(values >= quantiles[:, -1:], 1)
    return ranks.masked_fill(values <= quantiles[:, :1], 0).T


def _apply_probit(ranks: Tensor) -> Tensor:
    return torch.special.ndtri(ranks.clamp(_QUANTILE_CLIP, 1 - _QUANTILE_CLIP))


def _convert_imputer(step: BaseEstimator) -> Sequential:
    """Drop the empty columns, and append zeros as indicators: explained rows contain no NaN."""
    is_kept = ~pd.isna(step.statistics_) | step.keep_empty_features
    kept = Sequential() if is_kept.all() else Sequential(SelectColumns(np.flatnonzero(is_kept)))
    n_indicators = len(step.indicator_.features_) if step.add_indicator else 0
    return kept.pipe(torch.nn.functional.pad, (0, n_indicators)) if n_indicators else kept


def _convert_pca(step: BaseEstimator) -> Sequential:
    projection = build_centering(step.mean_) + build_affine(step.components_)
    if not step.whiten:
        return projection
    std = np.sqrt(step.explained_variance_)
    return projection.pipe(torch.div, std.clip(min=np.finfo(std.dtype).eps))


def _convert_kernel_pca(step: BaseEstimator) -> Sequential | None:
    if step.kernel == "precomputed" or not step.eigenvalues_.all():
        return None
    weights = (step.eigenvectors_ / np.sqrt(step.eigenvalues_)).T
    weights = weights - weights.mean(axis=1, keepdims=True)  # KernelPCA centers the kernel.
    support = to_dense(step.X_fit_)
    sums = build_kernel_sums(step.kernel, support, weights, step.gamma_, step.degree, step.coef0)
    if sums is None:
        return None
    # The rest of the centering is a constant, which one call of `transform` determines.
    row = torch.from_numpy(support[:1].astype(float))
    offset = NumpyCall(step.transform, read_metadata(step).feature_names)(row) - sums(row)
    return sums.pipe(torch.add, offset)


def _normalize_rows(x: Tensor, order: float) -> Tensor:
    return torch.nn.functional.normalize(x, order, eps=torch.finfo(x.dtype).tiny)
