"""Split the rows of a study into folds or halves that keep each group whole."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from torch_bocsor._utils.checks import check_count
from torch_bocsor.validation._design import Design

_MAX_ATTEMPTS = 100
_LABEL_BIN_COUNT = 4
_MIN_CORRELATION_ROWS = 3


class Fold(NamedTuple):
    train_indices: np.ndarray
    test_indices: np.ndarray


@runtime_checkable
class Splitter(Protocol):
    """A scikit-learn cross-validator."""

    def split(
        self, X: object, y: object, groups: object
    ) -> Iterable[tuple[np.ndarray, np.ndarray]]: ...

    def get_n_splits(self) -> int: ...


CrossValidation: TypeAlias = int | Splitter | Sequence[tuple[ArrayLike, ArrayLike]]
"""A number of folds, a splitter, or each fold's training and test indices."""


def create_halves(design: Design, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the row indices of two disjoint halves that each contain every class."""
    halves, missing_labels = _partition_rows(design, 2, rng)
    if missing_labels:
        raise ValueError(
            f"No split of `labels` puts {missing_labels} in both halves. Every class needs two or "
            "more rows, from different groups if `groups` is given."
        )
    return halves


def create_folds(design: Design, cv: CrossValidation, rng: np.random.Generator) -> list[Fold]:
    """Return the folds that `cv` describes, without validating them."""
    indices = np.arange(len(design))
    if isinstance(cv, Splitter):
        groups = design.group_codes if _accepts_groups(cv) else None
        cv = list(cv.split(indices[:, None], design.labels, groups))
    if isinstance(cv, list | tuple):
        return [Fold(indices[np.asarray(train)], indices[np.asarray(test)]) for train, test in cv]
    test_sets, _ = _partition_rows(design, check_count(cv, "cv", minimum=2), rng)
    return [Fold(np.setdiff1d(indices, test), test) for test in test_sets]


def check_folds(design: Design, folds: list[Fold]) -> None:
    """Raise if a fold leaks a group or lacks a class, or if a row is never held out."""
    for fold_index, (train, test) in enumerate(folds):
        if np.isin(design.group_codes[test], design.group_codes[train]).any():
            raise ValueError(
                f"Fold {fold_index} of `cv` trains on rows or groups that it holds out, which "
                "would inflate its score. Pass `cv` as a number, or a splitter that takes groups, "
                "such as `GroupKFold`."
            )
        for subset, indices in ("training", train), ("held-out", test):
            if missing_labels := _describe_missing_labels(design, indices):
                raise ValueError(
                    f"The {subset} rows of fold {fold_index} lack {missing_labels}. Lower `cv`, or "
                    "pass a stratified splitter; each class needs as many groups as there are "
                    "folds."
                )
    tested = np.concatenate([fold.test_indices for fold in folds])
    untested = np.setdiff1d(np.arange(len(design)), tested)
    if len(untested):
        raise ValueError(
            f"`cv` never holds out {len(untested)} rows, first row {untested[0]}, so they would "
            "have no prediction. Use folds that cover every row."
        )


def _accepts_groups(splitter: Splitter) -> bool:
    """Return False for the scikit-learn splitters that warn when they are given groups."""
    is_sklearn = type(splitter).__module__.startswith("sklearn.")
    return not is_sklearn or "Group" in type(splitter).__name__


def _describe_missing_labels(design: Design, indices: np.ndarray) -> str:
    """Describe what these rows lack for training or scoring, or return "" if nothing."""
    present_codes = np.unique(design.label_codes[indices])
    if design.task == "regression":
        is_sufficient = len(indices) >= _MIN_CORRELATION_ROWS and len(present_codes) > 1
        return "" if is_sufficient else f"{_MIN_CORRELATION_ROWS} rows whose labels differ"
    missing_classes = np.delete(design.label_values, present_codes).tolist()
    return f"the class {missing_classes[0]!r}" if missing_classes else ""


def _partition_rows(
    design: Design, n_subsets: int, rng: np.random.Generator
) -> tuple[list[np.ndarray], str]:
    """Draw partitions until no subset lacks a label; return the last, and what it lacks."""
    row_counts = _count_rows_by_category(design)
    for _ in range(_MAX_ATTEMPTS):
        assignments = _assign_groups(row_counts, n_subsets, rng)[design.group_codes]
        subsets = [np.flatnonzero(assignments == index) for index in range(n_subsets)]
        descriptions = (_describe_missing_labels(design, subset) for subset in subsets)
        if not (missing_labels := next(filter(None, descriptions), "")):
            break
    return subsets, missing_labels


def _count_rows_by_category(design: Design) -> np.ndarray:
    """Return (groups, categories) row counts, for labels, strata and their combinations."""
    classes, strata = design.label_codes, design.stratum_codes
    if design.task == "regression":
        ranks = pd.Series(design.labels).rank(method="min").to_numpy(int) - 1
        classes = _LABEL_BIN_COUNT * ranks // len(ranks)
    factors = [classes]
    if design.is_stratified:
        factors += [strata, strata * (classes.max() + 1) + classes]
    tables = []
    for factor in factors:
        categories, category_codes = np.unique(factor, return_inverse=True)
        tables.append(np.zeros((design.n_groups, len(categories))))
        np.add.at(tables[-1], (design.group_codes, category_codes), 1)
    return np.hstack(tables)


def _assign_groups(row_counts: np.ndarray, n_subsets: int, rng: np.random.Generator) -> np.ndarray:
    """Assign each group, in random order, to the subset with the fewest rows of its categories.

    scikit-learn's `StratifiedGroupKFold` does not serve here. It sorts the groups by their class
    counts first, so groups of unequal size give nearly the same split for every seed, and it
    balances a single factor, so strata come out less even.
    """
    weights = row_counts / row_counts.sum(axis=0) ** 2
    totals = np.zeros((n_subsets, row_counts.shape[1]))
    assignments = np.empty(len(row_counts), dtype=np.int64)
    for group in rng.permutation(len(row_counts)):
        # The last key is the primary one; ties go to the smallest subset, then at random.
        subset = np.lexsort((rng.random(n_subsets), totals.sum(axis=1), totals @ weights[group]))[0]
        assignments[group] = subset
        totals[subset] += row_counts[group]
    return assignments
