"""Convert test statistics to z-scores, which are comparable across features, models and methods."""

from typing import NamedTuple

import torch
from torch import Tensor


class ScoreMoments(NamedTuple):
    """Per feature, the sum of some independent scores and the sum of their squares."""

    sums: Tensor
    sums_of_squares: Tensor

    def compute_z_scores(self, n_scores: int, degrees_of_freedom: int) -> Tensor:
        """Return the one-sample t statistic of `n_scores` scores per feature, as a z-score."""
        if degrees_of_freedom < 1:
            return torch.zeros_like(self.sums)
        mean = self.sums / n_scores
        variance = (self.sums_of_squares - n_scores * mean.square()) / (n_scores - 1)
        t = mean / (variance / n_scores).sqrt()
        # Binary scores can all be equal by chance. With one different score, t is about n_scores.
        all_equal = variance <= 1e-6 * mean.square()
        return convert_t_to_z(torch.where(all_equal, mean.sign() * n_scores, t), degrees_of_freedom)


def convert_t_to_z(t: Tensor, degrees_of_freedom: int) -> Tensor:
    """Return the z-score with the same tail probability as `t`, by Wallace's (1959) formula.

    It is accurate to 2% from five degrees of freedom on, and unlike a p-value it never underflows.
    """
    magnitude = (degrees_of_freedom * torch.log1p(t.square() / degrees_of_freedom)).sqrt()
    return magnitude.copysign(t) * (8 * degrees_of_freedom + 1) / (8 * degrees_of_freedom + 3)


def convert_correlation_to_z(r: Tensor, n_rows: int, n_predictors: int) -> Tensor:
    """Convert a correlation to a z-score, which is never negative for a multiple correlation."""
    degrees_of_freedom = n_rows - 1 - n_predictors
    if degrees_of_freedom < 1 or n_predictors < 1:
        return torch.zeros_like(r)
    unexplained = (1 - r.square()).clamp(min=1e-6)  # anything smaller is rounding error
    if n_predictors == 1:
        return convert_t_to_z(r * (degrees_of_freedom / unexplained).sqrt(), degrees_of_freedom)
    # Bartlett's chi-square for Wilks's lambda, and the signed root of its own deviance.
    chi_square = -(n_rows - 2 - n_predictors / 2) * unexplained.log()
    ratio = (chi_square / n_predictors).clamp(min=1)
    root = (n_predictors * (ratio - 1 - ratio.log())).sqrt()
    return root + (ratio > 1) * (2 / n_predictors) ** 0.5 / 3  # corrects for skewness
