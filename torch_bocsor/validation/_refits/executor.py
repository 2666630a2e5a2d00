"""Run a function of a study's data many times through joblib, reproducibly."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed, effective_n_jobs
from tqdm.auto import tqdm

from torch_bocsor._data.alignment import align_to_index, get_first_index
from torch_bocsor._data.inputs import align_parts
from torch_bocsor._data.labels import TaskName
from torch_bocsor._data.tensors import check_array_like
from torch_bocsor._utils.messages import format_duration
from torch_bocsor.validation._design import Design
from torch_bocsor.validation._refits.checkpoint import CheckpointStore, load_result, save_result
from torch_bocsor.validation._refits.isolation import (
    GlobalSettings,
    get_global_settings,
    run_deterministically,
    suppress_explanation_warnings,
)
from torch_bocsor.validation._refits.leaks import call_without_leaks
from torch_bocsor.validation._refits.repeats import check_no_repeats

T = TypeVar("T")
UserData = Any
"""Inputs or labels in the user's own container, which is only ever indexed by row."""

_MIN_REPORTED_SECONDS = 60
_MIN_TIMING_SECONDS = 3
_MIN_CHECKPOINT_LOOKAHEAD = 100


@dataclass(frozen=True)
class StudyData:
    """The user's data, from which each refit takes its own copy in the original types."""

    parts: tuple[UserData, ...]
    tensor_options: tuple[tuple[torch.device, torch.dtype] | None, ...]
    """The original device and dtype of each part that was a tensor."""
    is_tuple: bool
    labels: UserData
    first_indices: np.ndarray
    """For each label code, the first row that has it."""
    groups: UserData

    def take_inputs(self, indices: np.ndarray) -> UserData:
        """Return a copy of the inputs at `indices`."""
        copies = [_copy_rows(part, indices) for part in self.parts]
        parts = tuple(
            part if options is None else torch.as_tensor(part, device=options[0]).to(options[1])
            for part, options in zip(copies, self.tensor_options, strict=True)
        )
        return parts if self.is_tuple else parts[0]

    def take_labels(self, indices: np.ndarray, label_codes: np.ndarray) -> UserData:
        """Return the labels at `indices`, given the (possibly permuted) codes of all rows."""
        labels = _copy_rows(self.labels, self.first_indices[label_codes[indices]])
        if isinstance(labels, pd.Series | pd.DataFrame):
            # With their old index, pandas would align permuted labels back to their rows.
            labels.index = self.labels.index[indices]
        return labels

    def take_groups(self, indices: np.ndarray) -> UserData:
        """Return the groups at `indices`, or None for a study without groups."""
        return None if self.groups is None else _copy_rows(self.groups, indices)


class Refit(NamedTuple):
    """One call of a function of the data."""

    name: str
    """The name for error messages, such as "permutation 12"."""
    function: Callable[[StudyData], Any]
    seed: int
    is_permuted: bool
    """Whether the labels are permuted, so that a poor model is expected and needs no warning."""


class RefitExecutor:
    """Holds a study's data, its design and its random generator, and runs its refits."""

    def __init__(
        self,
        inputs: UserData,
        labels: UserData,
        groups: UserData,
        strata: UserData,
        task: TaskName | None,
        seed: int,
        checkpoint_directory: str | PathLike[str] | None = None,
    ) -> None:
        parts: tuple[UserData, ...] = align_parts(inputs, "inputs")
        n_rows = _count_rows(parts)
        self.row_names = get_first_index(*parts)
        self.join_index = index = get_first_index(*parts, labels, groups, strata)
        """The index to which per-row arguments are joined, even if the inputs have none."""
        self.design = Design.from_arguments(labels, groups, n_rows, strata, task, index)
        if groups is None:
            check_no_repeats(parts, index)
        self.rng = np.random.default_rng(seed)
        options = [(part.device, part.dtype) if torch.is_tensor(part) else None for part in parts]
        self.device = next((device for device, _ in filter(None, options)), torch.device("cpu"))
        self._parts = parts
        self._create_data = partial(
            StudyData,
            tensor_options=tuple(options),
            is_tuple=isinstance(inputs, tuple),
            labels=align_to_index(labels, index),
            first_indices=np.unique(self.design.label_codes, return_index=True)[1],
            groups=align_to_index(groups, index),
        )
        self._store = None
        if checkpoint_directory is not None:
            context = self._create_data, get_global_settings(), parts
            self._store = CheckpointStore(checkpoint_directory, context)

    def create_refit(
        self, name: str, function: Callable[[StudyData], object], is_permuted: bool = False
    ) -> Refit:
        """Draw a seed for one call of `function`."""
        return Refit(name, function, int(self.rng.integers(2**32)), is_permuted)

    def run_locally(self, refit: Refit) -> Any:
        """Run one refit without joblib, and return its result."""
        path = None if self._store is None else self._store.compute_path(refit, is_first=True)
        if path is not None:
            with suppress(LookupError):
                return load_result(path)
        _, result = _run_refit(0, refit, *self._get_shared_arguments(is_local=True))
        if path is not None:
            save_result(path, result)
        return result

    def run_parallel(
        self, refits: Iterable[Refit], total: int, n_jobs: int | None, show_progress: bool
    ) -> Iterator[tuple[int, Any]]:
        """Yield (index, result) in order of completion, so none queues behind a slow worker."""
        if self._store is None:
            results = self._compute_results(enumerate(refits), total, n_jobs)
        else:
            results = self._resume_results(self._store, refits, total, n_jobs)
        yield from tqdm(results, total=total, unit="fit", disable=not show_progress)

    def run_in_order(self, refits: list[Refit], n_jobs: int | None, show_progress: bool) -> list:
        """Run `refits` in parallel, and return their results in the same order."""
        results = dict(self.run_parallel(refits, len(refits), n_jobs, show_progress))
        return [results[index] for index in range(len(refits))]

    def _compute_results(
        self, refits: Iterable[tuple[int, Refit]], total: int, n_jobs: int | None
    ) -> Iterator[tuple[int, Any]]:
        n_workers = effective_n_jobs(n_jobs)
        shared = self._get_shared_arguments(is_local=n_workers == 1)
        calls = (delayed(_run_refit)(index, refit, *shared) for index, refit in refits)
        results = Parallel(n_jobs=n_jobs, return_as="generator_unordered")(calls)
        return _report_remaining_time(results, total, n_workers)

    def _resume_results(
        self, store: CheckpointStore, refits: Iterable[Refit], total: int, n_jobs: int | None
    ) -> Iterator[tuple[int, Any]]:
        """Yield the stored results, then compute and store the others."""
        paths: dict[int, Path] = {}

        def assign_path(item: tuple[int, Refit]) -> tuple[int, Refit]:
            paths[item[0]] = store.compute_path(item[1], is_first=item[0] == 0)
            return item

        remaining = map(assign_path, enumerate(refits))
        missing: list[tuple[int, Refit]] = []
        # Refits finish nearly in order, so a long gap marks the end of the stored ones. The rest
        # is created on demand, as memory would not hold the folds of every permutation.
        gap, max_gap = 0, _MIN_CHECKPOINT_LOOKAHEAD + 4 * effective_n_jobs(n_jobs)
        for index, refit in remaining:
            try:
                result = load_result(paths[index])
            except LookupError:
                missing.append((index, refit))
                if (gap := gap + 1) == max_gap:
                    break
            else:
                gap, total = 0, total - 1
                yield index, result
        if missing:
            for index, result in self._compute_results(chain(missing, remaining), total, n_jobs):
                save_result(paths.pop(index), result)
                yield index, result

    def _get_shared_arguments(self, is_local: bool) -> tuple:
        # In this process, data on an accelerator stays there and is indexed there.
        parts = (
            part.detach()
            if is_local and torch.is_tensor(part) and not part.is_cpu
            else _to_shareable(part)
            for part in self._parts
        )
        return self._create_data, get_global_settings(), *parts


def _run_refit(
    index: int,
    refit: Refit,
    create_data: Callable[..., StudyData],
    settings: GlobalSettings,
    *parts: UserData,
) -> tuple[int, object]:
    """Run a refit in a worker. `parts` are separate arguments so that they are sent only once."""
    function = partial(_call_refit_function, index, refit, create_data(parts))
    try:
        return index, run_deterministically(function, refit.seed, settings)
    except Exception as error:
        error.add_note(f"This happened in {refit.name}.")
        raise


def _call_refit_function(index: int, refit: Refit, data: StudyData) -> object:
    with suppress_explanation_warnings() if refit.is_permuted else nullcontext():
        if refit.is_permuted and index > 0:  # the same function has passed the check by now
            return refit.function(data)
        return call_without_leaks(refit.function, data)


def _report_remaining_time(results: Iterable[T], total: int, n_workers: int) -> Iterator[T]:
    """Yield `results`, and print one estimate for a long run from the rate after start-up."""
    has_estimate = False
    start_time = 0.0
    for completed_count, result in enumerate(results, start=1):
        if completed_count == n_workers:
            start_time = perf_counter()
        elapsed = perf_counter() - start_time
        if not has_estimate and completed_count >= 2 * n_workers and elapsed >= _MIN_TIMING_SECONDS:
            has_estimate = True
            remaining = elapsed / (completed_count - n_workers) * (total - completed_count)
            if elapsed + remaining > _MIN_REPORTED_SECONDS:
                tqdm.write(
                    f"The remaining {total - completed_count:,} runs will take about "
                    f"{format_duration(remaining)} with {n_workers} worker(s).",
                    file=sys.stderr,
                )
        yield result


def _count_rows(parts: tuple[UserData, ...]) -> int:
    try:
        row_counts = [part.shape[0] if hasattr(part, "shape") else len(part) for part in parts]
    except (TypeError, IndexError):
        raise TypeError(
            "`inputs` must be a tensor, array, DataFrame or list with one row per scan, or a tuple "
            f"of those, but holds {', '.join(type(part).__name__ for part in parts)}."
        ) from None
    for part in parts:
        if not isinstance(part, list):  # `explain` may take a list of images or graphs
            check_array_like(part, "inputs")
    if len(set(row_counts)) != 1 or row_counts[0] == 0:
        raise ValueError(f"`inputs` has {row_counts} rows, but needs one row count above 0.")
    return row_counts[0]


def _to_shareable(part: UserData) -> UserData:
    """Convert a tensor, which joblib and Dask would send with every task, to an array."""
    if not torch.is_tensor(part):
        return part.tocsr() if hasattr(part, "tocsr") else part
    return (part.float() if part.dtype == torch.bfloat16 else part).numpy(force=True)


def _copy_rows(data: UserData, indices: np.ndarray) -> UserData:
    """Copy rows into the container type of `data`, so that the user's code may overwrite them."""
    if isinstance(data, pd.Series | pd.DataFrame):
        return data.take(indices)
    if hasattr(data, "shape"):
        return data[indices]
    return deepcopy([data[index] for index in indices])
