"""The score statistic, and its two null distributions, as matrix products.

With label residuals r, their adjusted form r* and feature residuals a, a feature's statistic is

    sum(r * a) / sqrt(sum over groups of (sum within the group of r* * a) ** 2).

For a continuous label, the denominator uses a - slope * r instead of a. A few extreme labels would
otherwise let a true effect inflate its own variance, which halves the power for a skewed label.
"""

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._data.tensors import index_add_deterministic, multiply_transposed
from torch_bocsor.validation._inference.residuals import LabelResiduals, ScoreDesign

_MAX_EXPANDED_GROUP_SIZE = 8
"""The squared score of a group up to this size is expanded into products of its units."""
_MIN_VARIANCE = 1e-6
_MIN_RESIDUAL_FRACTION = 1e-5
"""A residual below this fraction of a feature's range is rounding error."""


class FeatureResidualizer:
    """Turns raw values into the residuals `a` of one target."""

    def __init__(self, design: ScoreDesign, target: LabelResiduals, device: torch.device) -> None:
        root = np.sqrt(target.weights)[:, None]
        self._design = design
        self._left = _upload(target.basis / root, device)
        self._right = _upload((target.basis * root).T, device)
        row_units = design.permuter.row_units
        self._has_row_units = np.array_equal(row_units, np.arange(len(row_units)))
        self._row_units = torch.as_tensor(row_units, device=device)
        self._unit_sizes = _upload(np.bincount(row_units)[:, None], device)

    def residualize(self, blocks: list[Tensor]) -> Tensor:
        """Return (units, columns) residuals of unit variance in each block, or of exactly 0."""
        # Remove offsets and scales before narrowing the dtype. A constant column becomes 0.
        shifted = [block - block[0] for block in blocks]
        ranges = [block.abs().amax(dim=0) for block in shifted]
        pairs = zip(shifted, ranges, strict=True)
        values = torch.cat([block.div_(size.masked_fill_(size == 0, 1)) for block, size in pairs])
        values = values.float()
        if not self._has_row_units:
            values = _sum_rows(values, self._row_units, self._design.n_units) / self._unit_sizes
        values.addmm_(self._left, self._right @ values, alpha=-1)
        for units in self._design.block_slices:
            spread = values[units].square().mean(dim=0).sqrt_()
            values[units] /= spread.masked_fill_(spread < _MIN_RESIDUAL_FRACTION, torch.inf)
        return values


class PermutationStatistic:
    """The statistic for permuted label residuals, which holds for skewed and sparse features."""

    def __init__(
        self, design: ScoreDesign, target: LabelResiduals, sources: np.ndarray, device: torch.device
    ) -> None:
        """Prepare the permutations `sources`, of shape (draws, units)."""
        residuals = target.residualize(target.values[sources])
        host_adjusted = target.adjust(residuals)
        self._residuals, adjusted = _upload(residuals, device), _upload(host_adjusted, device)
        self._slope_weights = None
        if target.is_continuous:
            weights = _compute_slope_weights(design, residuals, host_adjusted)
            self._slope_weights = _upload(weights, device)
        pairs, large_groups = list_unit_pairs(design)
        self._first, self._second = torch.as_tensor(pairs, device=device)
        self._has_single_units = design.n_groups == design.n_units
        multiplicities = _upload(1 + (pairs[0] != pairs[1]), device)
        self._pair_weights = adjusted[:, self._first] * adjusted[:, self._second] * multiplicities
        is_constant = (self._pair_weights - self._pair_weights[0]).abs().amax() < 1e-5
        if not (large_groups or target.is_continuous) and is_constant:
            # With balanced classes, every draw has the same denominator.
            self._pair_weights = self._pair_weights[:1]
        self._large_groups = [(units, adjusted[:, units].contiguous()) for units in large_groups]

    def compute_statistics(self, values: Tensor) -> Tensor:
        """Map (units, columns) feature residuals to (columns, draws) statistics."""
        if self._has_single_units:
            products = values.square()
        else:
            products = values[self._first] * values[self._second]
        variances = _multiply(products, self._pair_weights)
        for units, adjusted in self._large_groups:
            scores = _multiply(values[units], adjusted)
            variances.addcmul_(scores, scores)
        numerators = _multiply(values, self._residuals)
        if self._slope_weights is not None:
            variances.addcmul_(numerators, _multiply(values, self._slope_weights), value=-1)
        return _studentize(numerators, variances)


class SignFlipStatistic:
    """The statistic when whole groups' feature residuals change sign and are centred again.

    It holds where a feature's variance depends on the label.
    """

    def __init__(
        self, design: ScoreDesign, target: LabelResiduals, signs: np.ndarray, device: torch.device
    ) -> None:
        """Prepare the `signs`, of shape (draws, groups)."""
        groups, adjusted = design.permuter.unit_groups, target.adjust(target.values)
        self._signs = _upload(signs, device)
        self._unit_groups = torch.as_tensor(groups, device=device)
        self._group_totals = _upload(np.bincount(groups, adjusted)[:, None], device)
        self._blocks = []
        numerator_weights, mean_weights = target.values.copy(), target.weights.copy()
        for units in design.block_slices:
            block = slice(int(groups[units.start]), int(groups[units.stop - 1]) + 1)
            self._blocks.append((block, self._signs[:, block].contiguous()))
            mean_weights[units] /= mean_weights[units].sum()
            # The flipped values are centred, but not residualised on the other terms again. So the
            # adjustment for those terms would shrink this statistic, unless the numerator has it.
            size, term_count = units.stop - units.start, np.square(target.basis[units]).sum()
            numerator_weights[units] *= ((size - 1) / (size - term_count)) ** 0.5
        weights = [numerator_weights, adjusted, mean_weights]
        if target.is_continuous:
            [slope_weights] = _compute_slope_weights(
                design, numerator_weights[None], adjusted[None]
            )
            for units in design.block_slices:  # the flipped values are centred
                slope_weights[units] -= slope_weights[units].mean()
            weights.append(slope_weights)
        self._weights = _upload(np.stack(weights)[..., None], device)

    def compute_statistics(self, values: Tensor) -> Tensor:
        """Map (units, columns) feature residuals to (columns, draws) statistics."""
        group_count = self._signs.shape[1]
        sums, scores, means, *slope_terms = (
            _sum_rows(values * weights, self._unit_groups, group_count) for weights in self._weights
        )
        # With a block's flipped mean m, a group's adjusted score becomes sign * score - m * total.
        # The sum of their squares is sum(score ** 2) - m * v, where v is linear in the signs too.
        variances = scores.square().sum(dim=0)[:, None].repeat(1, len(self._signs))
        for block, signs in self._blocks:
            totals = self._group_totals[block]
            terms = 2 * totals * scores[block] - totals.square().sum() * means[block]
            variances.addcmul_(_multiply(means[block], signs), _multiply(terms, signs), value=-1)
        numerators = _multiply(sums, self._signs)
        for terms in slope_terms:
            variances.addcmul_(numerators, _multiply(terms, self._signs), value=-1)
        return _studentize(numerators, variances)


class TwoClassSignFlipStatistic:
    """`SignFlipStatistic` in a third of the operations, for one class against the rest.

    With no groups, blocks or confounds, all weights depend only on membership in that class. So
    two sums of flipped values suffice.
    """

    def __init__(
        self, design: ScoreDesign, target: LabelResiduals, signs: np.ndarray, device: torch.device
    ) -> None:
        count = design.n_units
        members = [np.flatnonzero(target.values < 0), np.flatnonzero(target.values > 0)]
        self._classes = [
            (torch.as_tensor(units, device=device), _upload(signs[:, units], device))
            for units in members
        ]
        squares = target.adjust(target.values) ** 2
        self._squares = _upload(squares, device)
        first_units = [units[0] for units in members]
        self._residuals = target.values[first_units].tolist()
        self._coefficients = ((2 * squares[first_units] - squares.mean()) / count).tolist()

    @staticmethod
    def applies_to(design: ScoreDesign) -> bool:
        target = design.targets[0]
        has_only_intercept = target.basis.shape[1] == 1
        return has_only_intercept and not target.is_continuous and design.n_groups == design.n_units

    def compute_statistics(self, values: Tensor) -> Tensor:
        """Map (units, columns) feature residuals to (columns, draws) statistics."""
        first, second = (_multiply(values[units], signs) for units, signs in self._classes)
        total, squares = first + second, (self._squares @ values.square())[:, None]
        variances = torch.addcmul(squares, total, first, value=-self._coefficients[0])
        variances.addcmul_(total, second, value=-self._coefficients[1])
        numerators = first.mul_(self._residuals[0]).add_(second, alpha=self._residuals[1])
        return _studentize(numerators, variances)


def draw_signs(group_count: int, draw_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (draws, groups) random signs, which cycle through all patterns if those are few."""
    if group_count < draw_count.bit_length():
        patterns = np.resize(rng.permutation(2**group_count), draw_count)
        return (patterns[:, None] >> np.arange(group_count)) % 2 * 2 - 1
    return rng.integers(2, size=(draw_count, group_count), dtype=np.int8) * 2 - 1


def list_unit_pairs(design: ScoreDesign) -> tuple[np.ndarray, list[slice]]:
    """Return the (2, pairs) units within small groups, and the units of each large group."""
    sizes = np.bincount(design.permuter.unit_groups)
    starts, is_large = np.cumsum(sizes) - sizes, sizes > _MAX_EXPANDED_GROUP_SIZE
    pairs = [
        (np.stack(np.triu_indices(size))[..., None] + starts[sizes == size]).reshape(2, -1)
        for size in np.unique(sizes[~is_large])
    ]
    large_groups = [slice(starts[i], starts[i] + sizes[i]) for i in np.flatnonzero(is_large)]
    return np.hstack([np.empty((2, 0), np.int64), *pairs]), large_groups


def _compute_slope_weights(
    design: ScoreDesign, residuals: np.ndarray, adjusted: np.ndarray
) -> np.ndarray:
    """Return (draws, units) weights w: removing the slope lowers the variance by sum(r a) sum(w a).

    A group's score falls by slope * q, where q is its sum of r* * r.
    """
    groups = design.permuter.unit_groups
    q = np.add.reduceat(adjusted * residuals, np.flatnonzero(np.diff(groups, prepend=-1)), axis=1)
    norms = np.square(residuals).sum(axis=1, keepdims=True).clip(min=_MIN_VARIANCE)
    q_norms = np.square(q).sum(axis=1, keepdims=True)
    return (2 * q[:, groups] * adjusted - residuals * q_norms / norms) / norms


def _multiply(values: Tensor, weights: Tensor) -> Tensor:
    """Multiply (terms, columns) `values` by (draws, terms) `weights`: (columns, draws)."""
    return multiply_transposed(values.T.contiguous(), weights)


def _studentize(numerators: Tensor, variances: Tensor) -> Tensor:
    return numerators.div_(variances.clamp_(min=_MIN_VARIANCE).sqrt_())


def _sum_rows(values: Tensor, indices: Tensor, count: int) -> Tensor:
    return index_add_deterministic(values.new_zeros(count, values.shape[1]), 0, indices, values)


def _upload(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, dtype=np.float32)).to(device)
