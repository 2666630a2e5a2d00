"""`haufe_importance`: activation patterns from the weights of a linear model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torch_bocsor._data.alignment import align_rows, get_columns, to_pandas
from torch_bocsor._data.inputs import check_finite
from torch_bocsor._data.tensors import (
    Array,
    promote_to_float32,
    to_device,
    to_float,
    to_float64,
    to_tensor,
)
from torch_bocsor._haufe.moments import MomentAccumulator, split_per_thread
from torch_bocsor._haufe.patterns import solve_normal_equations
from torch_bocsor._model.precision import force_full_precision
from torch_bocsor._utils.checks import check_count
from torch_bocsor._utils.docstrings import fill_doc
from torch_bocsor._utils.memory import get_batch_memory_budget

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class HaufeImportance:
    """The result of `haufe_importance`: pandas objects, if the features have names.

    Attributes
    ----------
    A : Tensor or DataFrame of shape (n_features, n_outputs)
        The activation patterns.
    importance : Tensor or Series of shape (n_features,)
        The result of ``summary_fun(A)``.
    rank : int
        The number of linearly independent scores.

    Examples
    --------
    >>> from torch_bocsor import haufe_importance
    >>> result = haufe_importance([1.0, -1.0], [[2.0, 1.0], [1.0, 1.0]])
    >>> result.A.shape, result.rank
    (torch.Size([2, 1]), 1)
    """

    A: "Tensor | pd.DataFrame"
    importance: "Tensor | pd.Series"
    rank: int


@fill_doc
@torch.no_grad()
def haufe_importance(
    W: Array,
    Sigma_x: "Array | None" = None,
    summary_fun: "Callable[[Tensor], Array] | None" = None,
    X: "Array | None" = None,
    center: bool = True,
    block_size: int | None = None,
) -> HaufeImportance:
    """Convert the weights of a linear model to activation patterns.

    The patterns are A = Σ W (Wᵀ Σ W)⁺, where W is the weights, Σ the covariance of the data, and ⁺
    the pseudo-inverse. The arguments are those of the function of this name in rMVPA.

    Parameters
    ----------
    W : array-like of shape (n_features, n_outputs) or (n_features,)
        The weights. Transpose ``coef_`` or ``weight``.
    Sigma_x : array-like of shape (n_features, n_features), optional
        The covariance matrix. It is ignored if `X` is given.
    summary_fun : callable, optional
        A function from all of A to one value per feature. The default is each row's L2 norm.
    X : array-like of shape (n_samples, n_features), optional
        The data. It is not copied, and no covariance is formed.
    center : bool, default=True
        Whether to center `X`, as a covariance does.
    block_size : int, optional
        The maximum number of features per matrix product. Memory use is small without it too.

    Returns
    -------
    HaufeImportance
        The patterns `A`, one `importance` per feature, and the `rank` of the scores.

    Raises
    ------
    ValueError
        If `X` and `Sigma_x` are both None, or their shape does not match `W`.

    References
    ----------
    %(haufe)s

    Examples
    --------
    %(suppressor_example)s
    >>> from torch_bocsor import haufe_importance
    >>> haufe_importance(torch.tensor([1.0, -1.0]), X=data).importance
    tensor([1., 0.])
    """
    name, source = ("Sigma_x", Sigma_x) if X is None else ("X", X)
    if source is None:
        raise ValueError(
            "`X` and `Sigma_x` are both None. Pass the data as `X`, or its covariance as `Sigma_x`."
        )
    data = to_tensor(source, name)
    weights = to_device(to_float(to_tensor(W, "W")), data.device)
    if weights.ndim == 1:
        weights = weights[:, None]
    _check_shapes(weights, data, name)
    # The rows of `W` and of `Sigma_x` follow the order of the data's columns.
    feature_names, weights = align_rows(weights, W, get_columns(source), "W", name)
    if X is None:
        _, data = align_rows(data, source, get_columns(source), name, name)
    check_finite(weights, "W")
    if block_size is not None:
        check_count(block_size, "block_size")
    dtype = promote_to_float32(torch.promote_types(weights.dtype, to_float(data[:1]).dtype))
    with force_full_precision():
        if X is None:
            cross, factor = _project_covariance(weights, to_float(data))
        else:
            cross, factor = _project_data(weights.to(dtype), data, center, block_size)
    eps = torch.finfo(weights.dtype).eps
    patterns, rank = solve_normal_equations(cross, factor, factor.norm(dim=0), eps)

    A = patterns.T.to(data.device, dtype).contiguous()
    if summary_fun is None:
        importance = patterns.square().sum(dim=0).sqrt().to(A)
    else:
        importance = _apply_summary(summary_fun, A)
    if feature_names is None:
        return HaufeImportance(A, importance, rank)
    return HaufeImportance(
        to_pandas(A.T, feature_names, get_columns(W)).T, to_pandas(importance, feature_names), rank
    )


def _apply_summary(summary_fun: "Callable[[Tensor], Array]", A: Tensor) -> Tensor:
    importance = to_device(to_tensor(summary_fun(A), "summary_fun(A)"), A.device)
    if importance.shape != (len(A),):
        raise ValueError(
            f"`summary_fun` returned shape {tuple(importance.shape)}. It receives all of A, of "
            f"shape {tuple(A.shape)}, and must return one value per row."
        )
    return importance


def _check_shapes(weights: Tensor, data: Tensor, name: str) -> None:
    if data.ndim != 2 or (len(data) < 2 if name == "X" else len(data) != data.shape[1]):
        expected = "(n_rows, n_features), with at least two rows" if name == "X" else "square"
        raise ValueError(f"`{name}` must be {expected}, but has shape {tuple(data.shape)}.")
    if weights.ndim != 2 or len(weights) != data.shape[1] or not weights.numel():
        raise ValueError(
            f"`W` has shape {tuple(weights.shape)}, but `{name}` has {data.shape[1]} features. `W` "
            "must be (n_features, n_outputs): transpose `coef_` or `weight`."
        )


def _project_data(
    weights: Tensor, data: Tensor, center: bool, block_size: int | None
) -> tuple[Tensor, Tensor]:
    """Return Zᵀ X and Z = X W. Each batch of rows enters both products while it is in cache."""
    n_features, n_outputs = weights.shape
    batch_size = get_batch_memory_budget(data.device) // (2 * n_features * weights.element_size())
    # Each batch also reads the weights and the sums, so more outputs need more rows to amortize.
    batch_size = max(batch_size, 3 * n_outputs)
    # The buffer stays a small fraction of X, unless X itself is small.
    batch_size = max(min(batch_size, len(data) // 16), 2**18 // n_features)
    batch_size = 12 * max(1, batch_size // 12)  # divisible by 1 to 4 threads
    accumulator = MomentAccumulator(weights.dtype, center=center)
    # `contiguous()` would keep the transposed strides of a single column.
    transposed = weights.T.clone(memory_format=torch.contiguous_format)
    for batch in data.split(batch_size):
        shifted = accumulator.shift_batch(to_float(batch))
        chunks = split_per_thread(shifted)
        scores = torch.bmm(transposed.expand(len(chunks), -1, -1), chunks.mT).mT
        accumulator.add_batch(shifted, scores.flatten(0, 1), block_size)
    moments = accumulator.compute_moments()
    if not moments.mean.sum().isfinite():  # the mean reveals NaN without another pass over X
        check_finite(data, "X")
    return moments.cross_products, moments.scores - moments.scores.mean(dim=0) * center


def _project_covariance(weights: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Return Wᵀ Σ, and a square root of Wᵀ Σ W without the directions of pure rounding error."""
    check_finite(covariance, "Sigma_x")
    w = to_float64(weights)
    batch_size = max(1, get_batch_memory_budget(covariance.device) // (8 * len(w)))
    cross = torch.cat([to_float64(rows) @ w for rows in covariance.split(batch_size)]).T
    gram = cross @ w
    std = gram.diagonal().abs().sqrt()
    std = torch.where(std > 0, std, 1)
    eigenvalues, vectors = torch.linalg.eigh(gram / torch.outer(std, std))
    # The rounding of Σ adds to a direction's variance about eps times what the diagonal of Σ does.
    diagonal = to_float64(covariance.diagonal()).abs() @ ((w / std) @ vectors).square()
    noise = 10 * torch.finfo(covariance.dtype).eps * diagonal + 100 * torch.finfo(w.dtype).eps
    if (eigenvalues < -100 * noise).any():
        raise ValueError(
            "`Sigma_x` is not a covariance matrix: it gives the standardized scores a variance of "
            f"{eigenvalues.min():.2g}. If it is the data, pass it as `X=`."
        )
    return cross, (eigenvalues * (eigenvalues > noise)).sqrt()[:, None] * vectors.T * std
