"""Convert Gaussian processes with an RBF, Matérn or dot-product kernel."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.linalg import solve_triangular
from sklearn.base import BaseEstimator
from sklearn.gaussian_process.kernels import Kernel
from torch import Tensor

from torch_bocsor._data.tensors import to_float64
from torch_bocsor._estimators.base import (
    ConvertedModel,
    ConverterTable,
    ConvertFunc,
    MetaConverterTable,
)
from torch_bocsor._estimators.converters.common import get_class_name
from torch_bocsor._estimators.converters.sklearn import private_api
from torch_bocsor._estimators.converters.sklearn.kernels import build_log_rbf, interpolate_support
from torch_bocsor._estimators.scores import expand_binary_scores, normalize_ovr
from torch_bocsor._estimators.steps import Columnwise, Sequential, build_affine, concat_outputs

_MIN_EXPONENT = -745.0
"""The exponential of a smaller number underflows to 0 in float64."""
_MATERN_COEFFICIENTS = {0.5: (0, 0), 1.5: (1, 0), 2.5: (1, 1 / 3)}
"""By `nu`, the coefficients a and b of the kernel (1 + a d + b d²) exp(−d)."""
_NARROW_KERNEL_THRESHOLD = 1e-12
"""A kernel is narrow if its value between neighboring training rows is below this."""


@dataclass(frozen=True)
class _ScaledKernel:
    """A composite kernel in the form `amplitude * base + offset`. A constant has no `base`."""

    base: Kernel | None
    amplitude: float
    offset: float

    @property
    def is_radial(self) -> bool:
        return get_class_name(self.base) in ("RBF", "Matern")

    def build_log_base(self, support: np.ndarray) -> Sequential:
        """Build the logarithm of a radial `base`, with one column per support row."""
        scale = np.ravel(self.base.length_scale) if self.base else np.ones(1)
        if len(scale) == 1:
            log_rbf = build_log_rbf(support, 0.5 / scale[0] ** 2)
        else:
            log_rbf = Sequential(Columnwise(torch.div, scale)) + build_log_rbf(support / scale, 0.5)
        nu = getattr(self.base, "nu", None)
        return log_rbf if nu is None else log_rbf.pipe(_compute_log_matern, nu)

    def build_sums(self, support: np.ndarray, weights: np.ndarray) -> Sequential:
        """Build Σ weight × kernel(x, support row), for weights of shape (n_outputs, n_support)."""
        offset = self.offset * weights.sum(axis=1)
        weights = self.amplitude * weights
        if self.is_radial:
            return self.build_log_base(support).pipe(torch.exp) + build_affine(weights, offset)
        sigma = self.base.sigma_0 if self.base else 0
        return build_affine(weights @ support, offset + sigma**2 * weights.sum(axis=1))


def _parse_kernel(kernel: Kernel) -> _ScaledKernel | None:
    name = get_class_name(kernel)
    if name in ("RBF", "DotProduct") or (name == "Matern" and kernel.nu in _MATERN_COEFFICIENTS):
        return _ScaledKernel(kernel, 1, 0)
    if name in ("ConstantKernel", "WhiteKernel"):  # New rows share no noise with training rows.
        return _ScaledKernel(None, 0, getattr(kernel, "constant_value", 0))
    if name not in ("Sum", "Product"):
        return None
    first, second = _parse_kernel(kernel.k1), _parse_kernel(kernel.k2)
    if first is None or second is None or (first.base and second.base):
        return None
    variable, constant = (first, second.offset) if first.base else (second, first.offset)
    if name == "Sum":
        return replace(variable, offset=variable.offset + constant)
    return _ScaledKernel(variable.base, variable.amplitude * constant, variable.offset * constant)


def _compute_log_matern(log_rbf: Tensor, nu: float) -> Tensor:
    # The clamp keeps the gradient of the square root finite at a training row.
    squared_distance = (-4 * nu * log_rbf).clamp(min=torch.finfo(log_rbf.dtype).tiny)
    distance = squared_distance.sqrt()
    linear, quadratic = _MATERN_COEFFICIENTS[nu]
    return (linear * distance + quadratic * squared_distance).log1p() - distance


def _convert_regressor(model: BaseEstimator) -> ConvertedModel | None:
    if (kernel := _parse_kernel(model.kernel_)) is None:
        return None
    support = model.X_train_
    standardized = kernel.build_sums(support, model.alpha_.reshape(len(support), -1).T)
    mean, std = private_api.get_gpr_target_scaling(model)
    predictions = standardized.pipe(torch.mul, std).pipe(torch.add, mean)
    return ConvertedModel(predictions, "predictions", check_inputs=interpolate_support(support))


def _convert_classifier(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel | None:
    inner = model.base_estimator_
    if model.n_classes_ == 2 or model.multi_class == "one_vs_one":
        return convert(inner)
    branches = [_build_centered_probability(binary) for binary in inner.estimators_]
    if None in branches:
        return None
    centered = concat_outputs(filter(None, branches))
    # With a narrow kernel, all probabilities round to 0.5 in float32, so the scores stay centered.
    margins = centered.pipe(torch.mul, 4.0)
    probabilities = centered.pipe(torch.add, 0.5).pipe(normalize_ovr)
    check_inputs = interpolate_support(inner.estimators_[0].X_train_)
    return ConvertedModel(margins, "margins", {"predict_proba": probabilities}, check_inputs)


def _convert_binary_classifier(model: BaseEstimator) -> ConvertedModel | None:
    """Convert a binary classifier, which predicts by the sign of its latent mean."""
    if (kernel := _parse_kernel(model.kernel_)) is None:
        return None
    support, weights = model.X_train_, model.y_train_ - model.pi_
    margin = kernel.build_sums(support, weights[None])
    if kernel.is_radial and not kernel.offset and _has_narrow_kernel(model):
        margin = kernel.build_log_base(support).pipe(_compute_log_ratio, weights)
    margins = margin.pipe(expand_binary_scores)
    converted = ConvertedModel(margins, check_inputs=interpolate_support(support))
    if (centered := _build_centered_probability(model)) is None:
        return converted
    return converted.add_predict_proba(centered.pipe(torch.add, 0.5).pipe(normalize_ovr))


def _has_narrow_kernel(model: BaseEstimator) -> bool:
    # The Cholesky factor approaches a diagonal matrix as the training rows become dissimilar.
    largest_off_diagonal = np.abs(np.tril(model.L_, -1)).max(axis=1)
    return bool(np.median(largest_off_diagonal) < _NARROW_KERNEL_THRESHOLD)


def _compute_log_ratio(log_kernel: Tensor, weights: Tensor) -> Tensor:
    """Compute the log-ratio of the latent mean's positive and negative terms, which has its sign.

    With a narrow kernel, the mean itself spans hundreds of orders of magnitude.
    """
    terms = log_kernel + weights.abs().log()
    positive = terms.masked_fill(weights <= 0, -torch.inf).logsumexp(dim=1, keepdim=True)
    negative = terms.masked_fill(weights >= 0, -torch.inf).logsumexp(dim=1, keepdim=True)
    return positive.clamp(min=_MIN_EXPONENT) - negative.clamp(min=_MIN_EXPONENT)


def _build_centered_probability(model: BaseEstimator) -> Sequential | None:
    """Build a binary classifier's probability of class 1, minus 0.5."""
    kernel = _parse_kernel(model.kernel_)
    if kernel is None or not kernel.is_radial:
        return None
    support = model.X_train_
    whitening = solve_triangular(model.L_, np.diag(model.W_sr_), lower=True)
    sums = kernel.build_sums(support, np.vstack([model.y_train_ - model.pi_, whitening]))
    prior_variance = float(model.kernel_.diag(support[:1])[0])
    return sums.pipe(_integrate_sigmoid, prior_variance, private_api.get_gpc_erf_mixture())


def _integrate_sigmoid(
    sums: Tensor, prior_variance: float, mixture: list[tuple[float, float]]
) -> Tensor:
    """Compute the expected sigmoid of the latent function, minus 0.5.

    `sums` has shape (n_rows, 1 + n_support): the latent mean, then the whitened kernel values.
    """
    sums64 = to_float64(sums)  # The terms of the mixture are large, and cancel.
    mean = sums64[:, :1]
    variance = prior_variance - sums64[:, 1:].square().sum(dim=1, keepdim=True)
    total = torch.zeros_like(mean)
    for weight, slope in mixture:
        total = total + weight / 2 * torch.erf(slope * mean / (1 + 2 * slope**2 * variance).sqrt())
    rounded = (total + 0.5) - 0.5  # Round as scikit-learn does, to reproduce its ties.
    return rounded.to(sums.dtype).to(sums.device)


CONVERTERS: ConverterTable = {
    "GaussianProcessRegressor": _convert_regressor,
    private_api.BINARY_GPC_CLASS_NAME: _convert_binary_classifier,
}
META_CONVERTERS: MetaConverterTable = {"GaussianProcessClassifier": _convert_classifier}
