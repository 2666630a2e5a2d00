"""Run ``python -m benchmarks.quality [name ...]``, with names from ``BENCHMARKS``; all by default.

Raw results are cached in ``output/quality``, so a run resumes; delete them to measure again.
"""

import sys
from functools import partial

import pandas as pd
import torch

from benchmarks.common import real
from benchmarks.common.records import load_or_compute, print_table
from benchmarks.quality import deletion, error_rates, findings, intervals, power, studies
from benchmarks.quality.figures import plot_precision_curves


def report_planted() -> None:
    results = studies.collect_results("planted", studies.list_network_runs())
    balanced = results[results.minority == 50]
    plot_precision_curves(balanced).savefig(
        studies.OUTPUT_DIRECTORY / "quality-planted.png", dpi=100
    )
    _show_precision(results)


def report_trees() -> None:
    _show_precision(studies.collect_results("trees", studies.list_tree_runs()))


def report_reliability() -> None:
    results = studies.collect_results("halves", studies.list_split_half_runs())
    print_table("Split-half r", _tabulate_means(results, "r", ["shuffled", "model", "case"]))
    print_table("Mean over the data sets", _tabulate_means(results, "r", ["shuffled"]))


def report_power() -> None:
    results = studies.collect_results("power", power.list_runs())
    for measure in "power", "family-wise", "per feature":
        print_table(measure.capitalize(), _tabulate_means(results, measure, ["case"]).T)
    print(f"\nFamily-wise errors, pooled\n{power.compute_pooled_error_rates(results).to_string()}")


def report_error_rates() -> None:
    results = studies.collect_results("errors", error_rates.list_runs())
    for has_signal, runs in results.groupby("has_signal"):
        table = runs.pivot_table("error", ["model", "case"], ["method", "level"], sort=False)
        print_table(f"Family-wise error, {'with' if has_signal else 'no'} signal", table)
    table = results.pivot_table("power", ["model", "case"], ["method", "level"], sort=False)
    print_table("Power", table)
    print_table("Pooled errors", error_rates.pool_error_rates(results))


def report_findings() -> None:
    for name, function in findings.TABLES.items():
        print_table(name, load_or_compute(studies.OUTPUT_DIRECTORY / "findings" / name, function))


def report_intervals() -> None:
    directory = studies.OUTPUT_DIRECTORY / "intervals"
    rows = {
        name: load_or_compute(directory / name, partial(intervals.measure_coverage, case))
        for name, case in intervals.CASES.items()
    }
    print_table("Coverage of the 95% intervals", pd.concat(rows, axis=1).T)


def report_deletion() -> None:
    directory = studies.OUTPUT_DIRECTORY / "deletion"
    tables = {
        name: load_or_compute(directory / name, partial(deletion.measure_areas, name))
        for name in deletion.CASES
    }
    for measure, table in pd.concat(tables).groupby(level=1):
        print_table(f"Deletion curves, {measure}; lower is better", table.droplevel(1))


def _show_precision(results: pd.DataFrame) -> None:
    for (model, scans, minority), runs in results.groupby(["model", "scans", "minority"]):
        table = _tabulate_means(runs, "signal", ["case"])
        suppressors = runs[runs.case == "suppressors"]
        table["suppressors as hits"] = suppressors.groupby("method").useful.mean()
        table.loc["held-out accuracy"] = runs.groupby("case").accuracy.mean()
        print_table(f"Average precision: {model}, {scans} scans, {minority}% in class 1", table)


def _tabulate_means(runs: pd.DataFrame, value: str, by: list[str]) -> pd.DataFrame:
    return runs.pivot_table(value, "method", by, sort=False)


BENCHMARKS = {
    "planted": report_planted,
    "trees": report_trees,
    "real": report_reliability,
    "power": report_power,
    "errors": report_error_rates,
    "findings": report_findings,
    "intervals": report_intervals,
    "deletion": report_deletion,
}
NEED_REAL_DATA = {"deletion", "real", "errors", "findings"}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(BENCHMARKS):
        sys.exit(f"Choose from {list(BENCHMARKS)}.")
    torch.set_flush_denormal(True)  # weight decay produces denormal weights, which are slow
    for name in sys.argv[1:] or BENCHMARKS:
        if name in NEED_REAL_DATA and not real.is_available():
            print(f"Set TORCH_BOCSOR_DATA to run {name!r}.")
        else:
            BENCHMARKS[name]()
