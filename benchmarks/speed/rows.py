"""A row of the table, and how a job measures one."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from benchmarks.common.timing import measure_peak_memory, time_call, time_repeats
from torch_bocsor import BoCSoRResult

T = TypeVar("T")
Map = Tensor | tuple[Tensor, ...]
FLOOR = "dense floor"
IG = "Integrated Gradients"
LONG_SECONDS = 3.0  # a call this long needs no warm-up, and one run says enough


@dataclass
class Row:
    """One line of the table."""

    job: str
    seconds: float
    spread: float | None = None
    """The range of the runs, as a share of their median."""
    megabytes: float | None = None
    baselines: dict[str, float] = field(default_factory=dict)
    """The seconds that each baseline takes."""
    targets: dict[str, float] = field(default_factory=dict)
    """The least ratio to each baseline that we aim for."""
    note: str = ""


def measure_row(job: str, call: Callable[[], T]) -> tuple[Row, T]:
    """Return a row with the time and peak memory of `call`, and the call's result."""
    megabytes, (first, result) = measure_peak_memory(lambda: time_call(call))
    if first > LONG_SECONDS:
        return Row(job, first, megabytes=megabytes), result
    times, _ = time_repeats(call, budget=1.0)
    median = statistics.median(times)
    spread = (max(times) - min(times)) / median if len(times) > 1 else None
    return Row(job, median, spread, megabytes), result


def measure_against_floor(
    job: str, call: Callable[[], BoCSoRResult], seconds_per_row: float, target: float | None = None
) -> tuple[Row, BoCSoRResult]:
    """Measure a row whose baseline is the bare model, on every swap of every explained row."""
    row, result = measure_row(job, call)
    row.baselines[FLOOR] = seconds_per_row * result.n_counterfactuals
    row.targets = {FLOOR: target} if target else {}
    row.note = f"{result.n_counterfactuals:,} rows, {result.path} path"
    return row, result


def compute_correlation(first: Map, second: Map) -> float:
    return float(torch.corrcoef(torch.stack([_flatten_map(first), _flatten_map(second)]))[0, 1])


def check_agreement(first: Map, second: Map, least: float = 0.999) -> None:
    if not (r := compute_correlation(first, second)) >= least:
        raise AssertionError(f"the timed results disagree: r = {r:.4f}")


def _flatten_map(values: Map) -> Tensor:
    parts = values if isinstance(values, tuple) else (values,)
    return torch.cat([part.flatten().cpu().double() for part in parts])
