"""The labels, groups and strata of a study, and the label permutations that they allow."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from math import factorial, prod
from typing import Self

import numpy as np
import pandas as pd

from torch_bocsor._data.labels import (
    TaskName,
    are_continuous,
    check_numeric_labels,
    check_task,
    parse_row_values,
)
from torch_bocsor._utils.messages import format_list

ALPHA = 0.05
"""The significance level of summaries and warnings."""


@dataclass(frozen=True)
class Design:
    """Each row's label, group and stratum, as zero-based integer codes of shape (rows,)."""

    label_codes: np.ndarray
    label_values: np.ndarray
    """The distinct labels, indexed by code."""
    task: TaskName
    group_codes: np.ndarray
    """Without `groups`, each row is its own group."""
    stratum_codes: np.ndarray
    stratum_names: list[Hashable]

    @classmethod
    def from_arguments(
        cls,
        labels: object,
        groups: object,
        n_rows: int,
        strata: object = None,
        task: TaskName | None = None,
        row_names: pd.Index | None = None,
    ) -> Self:
        """Validate and encode the user's `labels`, `groups` and `strata`."""
        labels = parse_row_values(labels, "labels", n_rows, row_names)
        codes, values = pd.factorize(labels)
        if len(values) < 2:
            raise ValueError(
                f"`labels` holds only the class {values.tolist()[0]!r}. Pass two or more classes."
            )
        group_codes = np.arange(n_rows)
        if groups is not None:
            group_codes = pd.factorize(parse_row_values(groups, "groups", n_rows, row_names))[0]
        task = check_task(task) or _infer_task(labels, group_codes)
        if task == "regression":
            check_numeric_labels(labels)
        return cls(codes, values, task, group_codes, *_encode_strata(strata, n_rows, row_names))

    def __len__(self) -> int:
        return len(self.label_codes)

    @property
    def labels(self) -> np.ndarray:
        return self.label_values[self.label_codes]

    @property
    def class_codes(self) -> np.ndarray:
        """The label codes in the order of the sorted classes; empty for a regression."""
        return np.argsort(self.label_values if self.task == "classification" else [])

    @property
    def classes(self) -> np.ndarray:
        """The sorted classes; empty for a regression."""
        return self.label_values[self.class_codes]

    @property
    def n_groups(self) -> int:
        return int(self.group_codes.max()) + 1

    @property
    def is_stratified(self) -> bool:
        return len(self.stratum_names) > 1

    @property
    def is_grouped(self) -> bool:
        return self.n_groups < len(self)

    def encode_targets(self, label_codes: np.ndarray) -> np.ndarray:
        """Return (rows, targets) numbers: the label, or an indicator of each sorted class.

        Two classes have a single target, the indicator of the second.
        """
        if self.task == "regression":
            return self.label_values.astype(float)[label_codes, None]
        codes = self.class_codes
        return (label_codes[:, None] == (codes[1:] if len(codes) == 2 else codes)).astype(float)

    def compute_unit_codes(self) -> np.ndarray:
        """Return each row's exchangeable unit: the rows of one group that share a label."""
        keys = self.group_codes * len(self.label_values) + self.label_codes
        return np.unique(keys, return_inverse=True)[1]


def _infer_task(labels: np.ndarray, group_codes: np.ndarray) -> TaskName:
    if are_continuous(labels):
        return "regression"
    # Classes are permuted only within a group that has several, as conditions of one subject. For
    # whole-numbered ages at two visits, that would discard the differences between subjects.
    label_counts, value_count = pd.Series(labels).groupby(group_codes).nunique(), len(set(labels))
    has_few_labels = 2 * label_counts[label_counts > 1].median() <= value_count
    if labels.dtype.kind in "iuf" and has_few_labels:
        raise ValueError(
            f"`labels` holds {value_count} whole numbers, and each of the `groups` has only a few "
            'of them. Pass `task="regression"` if they are a quantity, such as age at each visit, '
            'or else `task="classification"`.'
        )
    return "classification"


def _encode_strata(
    strata: object, n_rows: int, row_names: pd.Index | None
) -> tuple[np.ndarray, list[Hashable]]:
    """Return the stratum codes and names, crossing the columns of a DataFrame."""
    if strata is None:
        return np.zeros(n_rows, dtype=np.int64), [None]
    factors = [strata[name] for name in strata] if isinstance(strata, pd.DataFrame) else [strata]
    columns = [parse_row_values(factor, "strata", n_rows, row_names) for factor in factors]
    if any(column.dtype.kind == "f" and are_continuous(column, n_rows) for column in columns):
        raise ValueError(
            "`strata` holds fractional numbers, but must be categorical. Pass a continuous "
            "confound as `confounds` to `cross_explain`: bins of it would leave part of its effect."
        )
    keys = pd.Index(columns[0]) if len(columns) == 1 else pd.MultiIndex.from_arrays(columns)
    codes, names = keys.factorize()
    return codes, names.tolist()


class LabelPermuter:
    """Draws label permutations that preserve the groups and strata of a design.

    The rows of a unit (see `Design.compute_unit_codes`) always move together. The units of a group
    exchange labels within each stratum. Whole groups exchange labels within a *block* of groups
    whose units lie in the same strata. In a classification only groups with a single unit do so,
    since the others contain every condition anyway.

    `row_units` is each row's index in `unit_groups`, `unit_labels` and `unit_strata`, which are
    sorted by group.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        unit_codes = design.compute_unit_codes()
        first_rows = np.unique(unit_codes, return_index=True)[1]
        # A unit that spans two strata is exchangeable only with units that span the same two.
        strata = _encode_sequences(*np.unique([unit_codes, design.stratum_codes], axis=1))
        units = pd.DataFrame(
            {
                "group": design.group_codes[first_rows],
                "label": design.label_codes[first_rows],
                "stratum": strata,
            }
        )
        self._units = units = units.sort_values(["group", "stratum", "label"])
        self.row_units = units.index.get_indexer(unit_codes)
        self.unit_groups, self.unit_labels, self.unit_strata = units.to_numpy(copy=True).T

        unit_counts = np.bincount(self.unit_groups)  # (groups,)
        self._group_starts = np.cumsum(unit_counts) - unit_counts
        self._index_in_group = np.arange(len(units)) - self._group_starts[self.unit_groups]
        is_exchangeable = (unit_counts == 1) | (design.task == "regression")
        shared_blocks = _encode_sequences(self.unit_groups, self.unit_strata)
        singleton_blocks = len(unit_counts) + np.arange(len(unit_counts))
        self._group_blocks = np.where(is_exchangeable, shared_blocks, singleton_blocks)

    def permute_labels(self, rng: np.random.Generator) -> np.ndarray:
        """Return each row's label code after one random permutation."""
        return self.unit_labels[self.draw_source_units(rng, 1)[0]][self.row_units]

    def draw_source_units(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return the unit that each unit takes its label from, with shape (count, units)."""
        groups, blocks = self.unit_groups, self._group_blocks
        cells = np.unique([groups, self.unit_strata], axis=1, return_inverse=True)[1].ravel()
        # Sorting by a key plus a random fraction permutes within each run of equal keys.
        within_group_order = np.argsort(cells + rng.random((count, len(groups))))
        block_order = np.argsort(blocks + rng.random((count, len(blocks))))
        source_groups = block_order[:, np.argsort(np.argsort(blocks, kind="stable"))]
        sources = self._group_starts[source_groups[:, groups]] + self._index_in_group
        return np.take_along_axis(within_group_order, sources, axis=1)

    def check_permutable(self) -> None:
        """Raise if a stratum has a single label, or if no p-value could reach `ALPHA`."""
        design = self._design
        label_counts = pd.Series(design.label_codes).groupby(design.stratum_codes).nunique()
        constant_strata = [
            repr(design.stratum_names[code]) for code in label_counts.index[label_counts == 1]
        ]
        if constant_strata:
            raise ValueError(
                f"The `strata` {format_list(constant_strata, 8)} each hold one label only, so "
                "their labels cannot be permuted or separated from the confound. Drop those rows, "
                "or merge small strata."
            )
        permutation_count = self.count_distinct_permutations()
        if permutation_count < 1 / ALPHA:
            raise ValueError(
                f"The `labels` of these {design.n_groups} independent rows or groups have only "
                f"{permutation_count} distinct permutations, so no p-value can reach {ALPHA}. More "
                "subjects are needed; `groups` must name each row's subject or run, not its site "
                "or class."
            )

    def count_distinct_permutations(self) -> int:
        """Count the possible results of `permute_labels`, up to a renaming of the classes.

        Swapping the names of two classes leaves an importance map unchanged, so such a permutation
        always ties with the observed labels.
        """
        units, blocks = self._units, self._group_blocks.tolist()
        group_labels = units.groupby("group")["label"].agg(tuple)
        count = (
            _count_orderings(units.groupby(["group", "stratum"]).size())
            * _count_orderings(Counter(blocks).values())
            // _count_orderings(Counter(zip(blocks, group_labels, strict=True)).values())
        )
        if self._design.task == "regression":
            return count
        # Two classes can swap names if they have equally many units in every (block, stratum).
        unit_blocks = self._group_blocks[self.unit_groups]
        cells = units.assign(block=unit_blocks).groupby(["block", "stratum"]).ngroup()
        class_signatures = cells.groupby(units["label"]).agg(lambda codes: tuple(sorted(codes)))
        return count // _count_orderings(Counter(class_signatures).values())


def _encode_sequences(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return one code per run of the sorted `keys`, equal for runs with the same `values`."""
    codes: dict[bytes, int] = {}
    runs = np.split(values, np.flatnonzero(np.diff(keys)) + 1)
    return np.array([codes.setdefault(run.tobytes(), len(codes)) for run in runs])


def _count_orderings(set_sizes: Iterable[int]) -> int:
    return prod(factorial(size) for size in set_sizes)
