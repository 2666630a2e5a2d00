"""The result of a test, and the p-values of maps that were refitted on permuted labels."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from scipy.stats import false_discovery_control

from torch_bocsor._data.inputs import AttributionMap, flatten_maps
from torch_bocsor._data.tensors import to_device
from torch_bocsor._utils.docstrings import fill_doc
from torch_bocsor._utils.messages import warn
from torch_bocsor.validation._attribution import SignedAttribution
from torch_bocsor.validation._design import ALPHA

TestKind = Literal["association", "model_use", "refit"]


class PValues(NamedTuple):
    """The statistic and the p-values of each feature, group or cluster."""

    statistic: np.ndarray
    p_value: np.ndarray
    p_fdr: np.ndarray
    p_fwe: np.ndarray
    null_maxima: np.ndarray

    @classmethod
    def from_nulls(
        cls,
        statistic: np.ndarray,
        thresholds: np.ndarray,
        p_values: np.ndarray,
        maxima: list[np.ndarray],
    ) -> "PValues":
        """Correct `p_values`, given each null distribution's maxima. The larger p-value counts."""
        largest = np.sort(maxima, axis=1).max(axis=0)
        p_fwe = (1 + count_at_least(largest, thresholds)) / (1 + len(largest))
        p_fdr = false_discovery_control(p_values) if len(p_values) else p_values
        return cls(statistic, p_values, p_fdr, p_fwe, largest)


def count_at_least(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return how many of `values` reach each threshold."""
    return len(values) - np.searchsorted(np.sort(values), thresholds)


@fill_doc
@dataclass(frozen=True, repr=False, eq=False)
class PermutationResult:
    """The test of one map, from `permutation_test` or in `study.tests`.

    The first five attributes have the shape of the map.

    Attributes
    ----------
    observed : Tensor, pandas object or tuple
        The map for the true labels.
    statistic : Tensor, pandas object or tuple
        The test statistic, as z values unless the map is bare. In an association test of two
        classes or a quantity, its sign is the direction of the effect.
    p_values : Tensor, pandas object or tuple
        Uncorrected: (1 + permutations with at least the observed statistic) / (1 + permutations).
    p_fdr : Tensor, pandas object or tuple
        Corrected for the false discovery rate, by Benjamini and Hochberg's method.
    p_fwe : Tensor, pandas object or tuple
        Corrected for the family-wise error rate, by comparison with `null_maxima`.
    null_maxima : Tensor of shape (n_permutations + n_degenerate,)
        Each permutation's largest statistic; 0 for a degenerate one. A test without refits sorts
        them, and keeps the larger of its two null distributions at each rank.
    kind : {"association", "model_use", "refit"}
        What was tested: where the signal is, what the model uses on held-out samples, or the map
        against those of permuted labels.
    n_degenerate : int
        The number of permutations that the p-values exclude, because the model was constant or
        misclassified most of a class, or a predefined fold lacked a class.
    levels : dict of str to DataFrame
        For each level, one row per group or cluster, with the columns `n_features`, `importance`
        and `effect` (means over the members), `statistic`, `p_value`, `p_fdr` and `p_fwe`. A
        cluster's statistic is its mass, and `features` holds the flat indices of its members.
    by_class : dict of class to PermutationResult
        Beyond two classes, the test of each class against the others, corrected on its own. Empty
        for a refit test.
    quantity : str
        The name of what `observed` measures.

    Examples
    --------
    %(classification_example)s
    >>> from torch_bocsor import permutation_test
    >>> test = permutation_test(explain, inputs, labels, n_permutations=49)
    >>> test.kind, round(float(test.p_values[7]), 2)
    ('refit', 0.02)
    """

    observed: AttributionMap
    statistic: AttributionMap
    p_values: AttributionMap
    p_fdr: AttributionMap
    p_fwe: AttributionMap
    null_maxima: torch.Tensor
    kind: TestKind
    n_degenerate: int = 0
    levels: dict[str, pd.DataFrame] = field(default_factory=dict)
    by_class: "dict[Hashable, PermutationResult]" = field(default_factory=dict)
    quantity: str = "Importance"

    @classmethod
    def from_p_values(
        cls,
        test: PValues,
        kind: TestKind,
        observed: SignedAttribution,
        device: torch.device,
        group_ids: np.ndarray | None = None,
    ) -> Self:
        """Give the values of `test`, one per feature or per group, the shape of `observed`."""
        unflatten = partial(observed.unflatten, device=device)
        statistic, p_values, p_fdr, p_fwe = (
            unflatten(values if group_ids is None else values[group_ids]) for values in test[:4]
        )
        maxima = to_device(torch.from_numpy(test.null_maxima.astype(float)), device)
        return cls(
            unflatten(observed.importance),
            statistic,
            p_values,
            p_fdr,
            p_fwe,
            maxima,
            kind,
            quantity=observed.quantity,
        )

    @property
    def n_permutations(self) -> int:
        """The number of permutations that the p-values count."""
        return len(self.null_maxima) - self.n_degenerate

    @property
    def importance(self) -> AttributionMap:
        """The same as `observed`, under the name that every result has for its map."""
        return self.observed

    def __repr__(self) -> str:
        uncorrected_count, fdr_count, fwe_count = (
            int((flatten_maps(p) <= ALPHA).sum()) for p in (self.p_values, self.p_fdr, self.p_fwe)
        )
        degenerate = f", {self.n_degenerate:,} degenerate" * (self.n_degenerate > 0)
        levels = "".join(
            f"; {name}: {(table.p_fwe <= ALPHA).sum():,} of {len(table):,} family-wise"
            for name, table in self.levels.items()
        )
        return (
            f"PermutationResult({self.kind}, {len(flatten_maps(self.observed)):,} features, "
            f"{len(self.null_maxima):,} permutations{degenerate}; p <= {ALPHA}: "
            f"{uncorrected_count:,} uncorrected, {fdr_count:,} FDR, {fwe_count:,} family-wise"
            f"{levels})"
        )


class NullSummary(NamedTuple):
    """What a test needs of a permutation's map, and all that a checkpoint stores of it."""

    exceedance_bits: np.ndarray
    """Whether each feature reached its observed statistic, packed into bytes."""
    maximum: float

    @classmethod
    def from_statistic(cls, statistic: np.ndarray, observed: SignedAttribution) -> "NullSummary":
        evidence = np.abs(statistic) if observed.two_sided else statistic.clip(min=0)
        return cls(np.packbits(evidence >= _compute_thresholds(observed)), float(evidence.max()))


def _compute_thresholds(observed: SignedAttribution) -> np.ndarray:
    """Lower the observed evidence by its rounding error, so that a tie counts as an exceedance."""
    evidence = observed.evidence.numpy()
    tolerance = min(100 * float(np.finfo(evidence.dtype).eps), 1e-3)
    return evidence.astype(np.float64) * (1 - tolerance)


class NullDistribution:
    """Counts how often permuted labels reach each feature's observed statistic.

    A permutation that is never added is degenerate, and the p-values exclude it. Counted as a map
    of zeros, it would make the noise in the observed map significant. Without it the test is still
    exact, conditional on the model not being degenerate.
    """

    def __init__(self, observed: SignedAttribution, n_permutations: int) -> None:
        self._observed = observed
        self._thresholds = _compute_thresholds(observed)  # (features,)
        self._exceedance_counts = np.zeros(len(self._thresholds), dtype=np.int64)
        self._maxima = np.zeros(n_permutations)
        self._is_valid = np.zeros(n_permutations, dtype=bool)

    def add_permutation(self, index: int, summary: NullSummary) -> None:
        feature_count = len(self._thresholds)
        self._exceedance_counts += np.unpackbits(summary.exceedance_bits, count=feature_count)
        self._maxima[index] = summary.maximum
        self._is_valid[index] = True

    def compute_result(self, device: torch.device, remedy: str = "") -> PermutationResult:
        """Compute the p-values. If too few permutations are valid, warn, and advise `remedy`."""
        maxima = self._maxima[self._is_valid]
        n_degenerate = len(self._maxima) - len(maxima)
        if n_degenerate and 1 + len(maxima) < 1 / ALPHA:
            warn(
                f"{n_degenerate:,} of {len(self._maxima):,} models for permuted labels were "
                "constant or misclassified most of a class, which leaves too few for any p-value "
                f"to reach {ALPHA}. {remedy}Regularise the model less, or raise `n_permutations`."
            )
        p_values = (1 + self._exceedance_counts) / (1 + len(maxima))
        test = PValues.from_nulls(
            self._observed.statistic.numpy(), self._thresholds, p_values, [maxima]
        )._replace(null_maxima=self._maxima)
        result = PermutationResult.from_p_values(test, "refit", self._observed, device)
        return replace(result, n_degenerate=n_degenerate)
