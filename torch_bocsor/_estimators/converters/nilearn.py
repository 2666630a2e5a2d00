"""Convert nilearn's decoders and its `ConnectivityMeasure`.

A decoder is a linear model of the voxels that its `masker_` extracts. A `ConnectivityMeasure` maps
(n_scans, n_times, n_regions) to connectivity matrices, or to their vectorized edges.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import Tensor

from torch_bocsor._estimators import scores
from torch_bocsor._estimators.base import ConvertedModel, ConvertFunc, EstimatorMetadata
from torch_bocsor._estimators.black_box import NumpyCall
from torch_bocsor._estimators.converters.common import get_class_name, read_metadata
from torch_bocsor._estimators.steps import SelectColumns, Sequential, build_affine

_CLASSIFIERS = ("Decoder", "FREMClassifier")
_REGRESSORS = ("DecoderRegressor", "FREMRegressor")
_MIN_CHECK_LENGTH = 50


def get_metadata(estimator: BaseEstimator) -> EstimatorMetadata:
    metadata = read_metadata(estimator)
    if not _is_linear_decoder(estimator):
        # A ConnectivityMeasure counts regions as features, but its rows are whole time series.
        return replace(metadata, n_features=None)
    is_classifier = get_class_name(estimator, "nilearn") in _CLASSIFIERS
    return EstimatorMetadata(metadata.classes if is_classifier else None, estimator.coef_.shape[1])


def convert_model(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel | None:
    if not _is_linear_decoder(model):
        return None
    wrap = scores.wrap_predictions if get_metadata(model).classes is None else scores.wrap_decision
    return wrap(build_affine(model.coef_, model.intercept_))


def convert_connectivity_measure(measure: BaseEstimator) -> Sequential:
    """Convert `measure`. The result is differentiable for the common covariance estimators."""
    n_regions = len(measure.mean_)
    series = Sequential().pipe(_check_series_shape, n_regions)
    name = get_class_name(measure.cov_estimator_)
    if name not in ("LedoitWolf", "EmpiricalCovariance") or measure.cov_estimator_.assume_centered:
        return series + Sequential(NumpyCall(partial(_transform_series, measure)))

    if measure.kind == "correlation" and measure.standardize is True:
        series = series.pipe(_scale_series)
    matrices = series.pipe(_compute_covariance, name == "LedoitWolf")
    if measure.kind in ("precision", "partial correlation"):
        matrices = matrices.pipe(torch.linalg.inv)
    if measure.kind.endswith("correlation"):
        matrices = matrices.pipe(_compute_correlation, 1 if measure.kind == "correlation" else -1)
    if measure.kind == "tangent":
        matrices = matrices.pipe(_project_to_tangent_space, measure.whitening_)
    if not measure.vectorize:
        return matrices
    # nilearn takes the lower triangle in row-major order, and divides the diagonal by √2.
    rows, columns = np.tril_indices(n_regions, -1 if measure.discard_diagonal else 0)
    edges = matrices.pipe(torch.flatten, 1) + Sequential(SelectColumns(rows * n_regions + columns))
    return edges.pipe(torch.div, np.where(rows == columns, np.sqrt(2), 1))


def generate_check_series(measure: BaseEstimator) -> np.ndarray:
    n_regions = len(measure.mean_)
    return np.random.default_rng(0).random((2, max(_MIN_CHECK_LENGTH, 2 * n_regions), n_regions))


def _is_linear_decoder(estimator: BaseEstimator) -> bool:
    is_decoder = get_class_name(estimator, "nilearn") in _CLASSIFIERS + _REGRESSORS
    return is_decoder and getattr(estimator, "coef_", None) is not None


def _check_series_shape(x: Tensor, n_regions: int) -> Tensor:
    if x.ndim != 3 or x.shape[2] != n_regions:
        raise ValueError(
            f"A ConnectivityMeasure takes an array of (scans, time, regions) with {n_regions} "
            f"regions, but got rows of shape {tuple(x.shape[1:])}. Pass the time series."
        )
    return x


def _transform_series(measure: BaseEstimator, series: np.ndarray) -> np.ndarray:
    # kind="tangent" rejects a single scan, although it transforms each scan independently.
    return measure.transform([*series, series[0]])[:-1]


def _scale_series(series: Tensor) -> Tensor:
    std = series.std(dim=1, keepdim=True)
    return series / torch.where(std < np.finfo(float).eps, 1, std)


def _compute_covariance(series: Tensor, shrink: bool) -> Tensor:
    """Compute (n_scans, n_regions, n_regions), with Ledoit-Wolf (2004) shrinkage if `shrink`."""
    _, n_times, n_regions = series.shape
    centered = series - series.mean(dim=1, keepdim=True)
    covariance = centered.mT @ centered / n_times
    if not shrink:
        return covariance
    mean_variance = covariance.diagonal(dim1=1, dim2=2).mean(dim=1)
    identity = torch.eye(n_regions, dtype=series.dtype, device=series.device)
    target = mean_variance[:, None, None] * identity
    distance = (covariance - target).square().sum(dim=(1, 2))
    fourth_moment = centered.square().sum(dim=2).square().mean(dim=1)
    error = (fourth_moment - covariance.square().sum(dim=(1, 2))) / n_times
    shrinkage = (error / distance.clamp(min=torch.finfo(series.dtype).tiny)).clamp(max=1)
    return torch.lerp(covariance, target, shrinkage[:, None, None])


def _compute_correlation(matrices: Tensor, sign: int) -> Tensor:
    scale = matrices.diagonal(dim1=1, dim2=2).rsqrt()
    scaled = sign * matrices * scale[:, :, None] * scale[:, None, :]
    return scaled.diagonal_scatter(torch.ones_like(scale), dim1=1, dim2=2)


def _project_to_tangent_space(covariance: Tensor, whitening: Tensor) -> Tensor:
    """Compute the matrix logarithm of each whitened covariance."""
    eigenvalues, eigenvectors = torch.linalg.eigh(whitening @ covariance @ whitening)
    return eigenvectors * eigenvalues.log()[:, None, :] @ eigenvectors.mT
