"""The tables and the plot."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.speed.rows import IG, Row

HEADER = "| Job | Time | Spread | Peak MB | Times faster than | Target |\n|---|--:|--:|--:|---|---|"
SUMMARY_ROWS = {
    "HCP tasks, MLP with 100": ("MLP, real HCP data", "674 × 35,778", IG),
    "Paper-size job, all rows": ("MLP, 100 hidden units", "1,200 × 30,135", IG),
    "Deep MLP, 30,135 edges": ("MLP, 1,024 and 256 hidden units", "1,200 × 30,135", IG),
    "Full size: BrainNetCNN": ("BrainNetCNN", "400 × 30,135", IG),
    "Full size: Transformer": ("Brain network transformer", "400 × 30,135", IG),
    "Full size: Graph network": ("Graph network, thresholded per scan", "400 × 30,135", IG),
    "3-D CNN, 16³": ("3-D CNN", "400 × 4,096", IG),
    "Full size: 3-D CNN": ("3-D CNN", "400 × 262,144", IG),
    "`from_estimator`, bare": ("`LinearSVC`", "1,200 × 30,135", None),
    "`from_estimator`, RBF `SVC`": ("RBF `SVC`", "1,200 × 30,135", "its own `predict`"),
    "`from_estimator`, XGBoost": ("XGBoost, 200 trees", "1,200 × 30,135", "TreeSHAP"),
    "`from_estimator`, CatBoost": ("CatBoost, 200 trees", "1,200 × 30,135", "TreeSHAP"),
    "`from_estimator`, random forest": ("Random forest, 200 trees", "1,200 × 30,135", "TreeSHAP"),
}
"""The manual's rows, by the start of their job: the model, its scans and features, its baseline."""
_BASELINE_STYLES = {
    IG: {"color": "#D55E00", "marker": "s"},
    "TreeSHAP": {"color": "#009E73", "marker": "^"},
}


def format_duration(seconds: float) -> str:
    for limit, unit, size in (1, "ms", 1e-3), (120, "s", 1), (7200, "min", 60):
        if seconds < limit:
            return f"{format_number(seconds / size)} {unit}"
    return f"{format_number(seconds / 3600)} h"


def format_number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 10 else f"{value:.2g}"


def format_row(row: Row) -> str:
    ratios = {name: seconds / row.seconds for name, seconds in row.baselines.items()}
    cells = [
        f"{row.job} ({row.note})" if row.note else row.job,
        format_duration(row.seconds),
        "" if row.spread is None else f"{row.spread:.0%}",
        "" if row.megabytes is None else f"{row.megabytes:,.0f}",
        "; ".join(f"{name} {format_number(ratio)}×" for name, ratio in ratios.items()),
        "; ".join(
            f"{target:,g}× {'met' if ratios[name] >= target else '**missed**'}"
            for name, target in row.targets.items()
        ),
    ]
    return f"| {' | '.join(cells)} |"


def format_summary(rows: list[Row]) -> str:
    """Format the manual's table, with one row for each kind of model."""
    lines = ["| Model | Scans × features | Path | Time | Faster than |", "|---|--:|---|--:|---|"]
    for row, (model, size, baseline) in _select_summary_rows(rows):
        [path] = re.findall(r"(\w+) path", row.note)
        ratio = (
            f"{baseline}, {format_number(row.baselines[baseline] / row.seconds)}×"
            if baseline
            else ""
        )
        lines.append(f"| {model} | {size} | {path} | {format_duration(row.seconds)} | {ratio} |")
    return "\n".join(lines)


def plot_summary(rows: list[Row], hardware: str, path: Path) -> None:
    """Plot our time beside that of the usual method, for each kind of model that has one."""
    kinds = [
        (row, *kind) for row, kind in _select_summary_rows(rows) if kind[2] in _BASELINE_STYLES
    ]
    if not kinds:
        return
    figure = Figure(figsize=(7.5, 1.4 + 0.3 * len(kinds)), layout="constrained")
    axes = figure.subplots()
    for index, (row, _, _, baseline) in enumerate(kinds):
        seconds = row.baselines[baseline]
        axes.plot([row.seconds, seconds], [index, index], color="0.8", zorder=1)
        axes.scatter(row.seconds, index, color="#0072B2", label="ExpectedBoCSoR")
        axes.scatter(seconds, index, label=baseline, **_BASELINE_STYLES[baseline])
        axes.annotate(
            f"{format_number(seconds / row.seconds)}×",
            (max(seconds, row.seconds), index),
            xytext=(7, 0),
            textcoords="offset points",
            va="center",
            fontsize=9,
        )
    labels = [f"{model} ({size})" for _, model, size, _ in kinds]
    axes.set_yticks(range(len(kinds)), labels, fontsize=9)
    axes.set(xscale="log", ylim=(len(kinds) - 0.5, -0.5))
    axes.set_xmargin(0.12)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel(f"Seconds for a map of all scans (simulated, except HCP)\n({hardware})")
    axes.spines[["top", "right"]].set_visible(False)
    handles, names = axes.get_legend_handles_labels()
    once = dict(zip(names, handles, strict=True))
    figure.legend(once.values(), once, loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)


def _select_summary_rows(rows: list[Row]) -> list[tuple[Row, tuple[str, str, str | None]]]:
    return [
        (row, kind)
        for start, kind in SUMMARY_ROWS.items()
        for row in rows
        if row.job.startswith(start)
    ]
