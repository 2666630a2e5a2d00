"""The label side of a score test: residuals given the confounds, adjusted for their leverage."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import block_diag, orth
from sklearn.linear_model import LogisticRegression

from torch_bocsor._utils.messages import format_list
from torch_bocsor.validation._design import Design, LabelPermuter
from torch_bocsor.validation._inference.confounds import Confounds

MIN_GROUP_COUNT = 6
"""With fewer groups, no two-sided p-value of sign flips is below 0.05."""
_MIN_WEIGHT = 1e-6
_MAX_EXPLAINED_FRACTION = 0.999


class UnsupportedDesignError(ValueError):
    """The samples are too few for a score test with these confounds and blocks."""


@dataclass(frozen=True)
class LabelResiduals:
    """The residuals of one numeric target, with one value per unit."""

    values: np.ndarray
    weights: np.ndarray
    """The variance of each label given the confounds, up to a constant."""
    basis: np.ndarray
    """(units, terms): an orthonormal basis of each block's weighted confounds and intercept."""
    adjustment: sparse.csr_array
    """(units, units): multiplies a group's residuals by the inverse root of 1 - leverage. This is
    the CR2 correction of Bell and McCaffrey (2002)."""
    is_continuous: bool

    def residualize(self, values: np.ndarray) -> np.ndarray:
        """Return (draws, units) `values` made orthogonal to the confounds within each block."""
        root = np.sqrt(self.weights)[:, None]
        return values - values @ (self.basis / root) @ (self.basis * root).T

    def adjust(self, values: np.ndarray) -> np.ndarray:
        """Return (draws, units) residuals, rescaled for what `residualize` has removed."""
        return (self.adjustment @ values.T).T


@dataclass(frozen=True)
class ScoreDesign:
    """The samples of a score test, block after block.

    The test sees *units*: the rows of a group that share a label are averaged. Units are sorted by
    block and then by group.
    """

    permuter: LabelPermuter
    block_slices: list[slice]
    """The units of each block."""
    targets: list[LabelResiduals]
    """One for a regression or two classes, and otherwise one per sorted class."""
    class_fractions: np.ndarray

    @classmethod
    def from_blocks(cls, design: Design, confounds: Confounds, blocks: list[np.ndarray]) -> Self:
        """Residualise the labels of the rows in `blocks`, or raise if that leaves no test."""
        rows = np.concatenate(blocks)
        permuter = LabelPermuter(
            replace(
                design,
                label_codes=design.label_codes[rows],
                group_codes=pd.factorize(design.group_codes[rows])[0],
                stratum_codes=np.repeat(np.arange(len(blocks)), list(map(len, blocks))),
            )
        )
        offsets = np.searchsorted(permuter.unit_strata, np.arange(len(blocks) + 1)).tolist()
        block_slices = [slice(*bounds) for bounds in pairwise(offsets)]
        regressors = {
            name: pd.DataFrame(values[rows]).groupby(permuter.row_units).mean().to_numpy()
            for name, values in confounds.add_strata(design).regressors.items()
        }
        unit_confounds = Confounds(regressors, offsets[-1])
        _check_block_sizes(unit_confounds, block_slices)
        targets = design.encode_targets(permuter.unit_labels).T
        residuals = [
            _compute_residuals(target, design, unit_confounds, block_slices, permuter.unit_groups)
            for target in targets
        ]
        return cls(permuter, block_slices, residuals, targets.mean(axis=1))

    @property
    def n_groups(self) -> int:
        return int(self.permuter.unit_groups[-1]) + 1

    @property
    def n_units(self) -> int:
        return len(self.permuter.unit_groups)

    def check_group_count(self) -> None:
        """Raise if no p-value could reach 0.05."""
        if self.n_groups < MIN_GROUP_COUNT:
            raise UnsupportedDesignError(
                f"The test would have {self.n_groups} independent samples or `groups`, but needs "
                f"{MIN_GROUP_COUNT} for any p-value to reach 0.05. `groups` must name each row's "
                "subject or run, not its site or class."
            )


def compute_basis(confounds: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the intercept and `confounds`, with weighted rows."""
    matrix = np.column_stack([np.ones(len(confounds)), confounds])
    return orth(matrix * np.sqrt(weights)[:, None], rcond=1e-9)


def _check_block_sizes(confounds: Confounds, block_slices: list[slice]) -> None:
    matrix = confounds.to_matrix()
    for block in block_slices:
        size = block.stop - block.start
        term_count = compute_basis(matrix[block], np.ones(size)).shape[1]
        if size < 2 * term_count:
            subset = "One block of held-out samples" if len(block_slices) > 1 else "The test"
            raise UnsupportedDesignError(
                f"{subset} has {size} samples, but {term_count} terms need {2 * term_count}: an "
                f"intercept and the confounds {format_list(list(confounds.regressors))}. Drop "
                "confounds, merge small categories, or pass a splitter with fewer folds as `cv`."
            )


def _compute_residuals(
    target: np.ndarray,
    design: Design,
    confounds: Confounds,
    block_slices: list[slice],
    unit_groups: np.ndarray,
) -> LabelResiduals:
    matrix, is_regression = confounds.to_matrix(), design.task == "regression"
    # One model for all blocks, since a logistic model of a small block would often separate it.
    predictions = _predict_target(target, matrix, is_regression)
    if confounds and _is_determined(target, predictions, is_regression):
        names = [
            name
            for name, values in confounds.regressors.items()
            if _is_determined(target, _predict_target(target, values, is_regression), is_regression)
        ]
        raise UnsupportedDesignError(
            f"The confounds {format_list(names or list(confounds.regressors))} determine `labels`, "
            "so no effect of the labels can be separated from theirs. Drop that confound, or add "
            "samples in which it overlaps between the labels."
        )
    weights = np.ones(len(target))
    if not is_regression:
        weights = (predictions * (1 - predictions)).clip(min=_MIN_WEIGHT)
    basis = block_diag(*(compute_basis(matrix[block], weights[block]) for block in block_slices))
    adjustment = _compute_adjustment(basis, weights, unit_groups)
    residuals = LabelResiduals(target - predictions, weights, basis, adjustment, is_regression)
    values = residuals.residualize(residuals.values)
    return replace(residuals, values=values / (values.std() or 1))


def _predict_target(target: np.ndarray, confounds: np.ndarray, is_regression: bool) -> np.ndarray:
    basis = compute_basis(confounds, np.ones(len(target)))
    if is_regression or basis.shape[1] == 1:
        return basis @ (basis.T @ target)
    # The weak penalty keeps the coefficient of a category with a single class finite.
    regressors = basis * len(target) ** 0.5
    model = LogisticRegression(C=1e3, solver="newton-cholesky", fit_intercept=False)
    return model.fit(regressors, target).predict_proba(regressors)[:, 1]


def _is_determined(target: np.ndarray, predictions: np.ndarray, is_regression: bool) -> bool:
    if is_regression:
        return bool(np.var(target - predictions) <= (1 - _MAX_EXPLAINED_FRACTION) * target.var())
    return bool((abs(target - predictions) < 0.49).all())


def _compute_adjustment(
    basis: np.ndarray, weights: np.ndarray, unit_groups: np.ndarray
) -> sparse.csr_array:
    """Return `LabelResiduals.adjustment`, computed for all groups of one size at once."""
    sizes = np.bincount(unit_groups)
    adjustment = sparse.csr_array((len(weights), len(weights)))
    for size in np.unique(sizes):
        units = np.flatnonzero(sizes[unit_groups] == size).reshape(-1, size)  # (groups, size)
        leverages, vectors = np.linalg.eigh(basis[units] @ basis[units].transpose(0, 2, 1))
        # Where the leverage is 1, as for the only sample of a site, the residual is 0 anyway.
        factors = (leverages < 1 - 1e-6) / np.sqrt((1 - leverages).clip(min=1e-6))
        root = np.sqrt(weights[units])[..., None]
        matrices = (root * vectors * factors[:, None]) @ (vectors / root).transpose(0, 2, 1)
        rows, columns = np.broadcast_arrays(units[:, :, None], units[:, None, :])
        indices = rows.ravel(), columns.ravel()
        adjustment += sparse.csr_array((matrices.ravel(), indices), shape=adjustment.shape)
    return adjustment
