"""The plots of a study's held-out predictions, and of deletion curves."""

from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from torch_bocsor.validation._results.metrics import METRIC_TITLES, format_metric

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend

_REFERENCE_STYLE: dict = {"color": "0.6", "linestyle": ":", "linewidth": 1, "zorder": 1}

# Okabe and Ito's colours, which stay distinct with colour blindness.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINE_STYLES = ("-", "-.", (0, (1, 1)))


def prepare_axes(ax: "Axes | None") -> "tuple[Figure, Axes]":
    """Return `ax` and its figure, or new ones."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(4, 3.8), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax.figure.figure, ax  # the figure of a subfigure is the root


def _get_line_style(index: int) -> dict:
    cycle, color = divmod(index, len(_COLORS))
    return {"color": _COLORS[color], "linestyle": _LINE_STYLES[cycle % len(_LINE_STYLES)]}


def _add_legend(
    ax: "Axes",
    lines: list,
    labels: list[str],
    location: Literal["best", "lower right", "upper right"] = "best",
) -> "Legend":
    """Add a legend whose `labels` stay plain text, even with a dollar sign or an underscore."""
    options = {"handlelength": 1.4, "labelspacing": 0.3, "borderaxespad": 0.2, "borderpad": 0.2}
    legend = ax.legend(lines, ["label"] * len(lines), loc=location, edgecolor="none", **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    return legend


def draw_roc_curves(
    ax: "Axes", classes: list, folds: list[tuple[np.ndarray, np.ndarray]], metrics: pd.DataFrame
) -> None:
    """Draw the mean curve of the `folds` (labels, scores), whose area is the mean of theirs."""
    classes, lines, names = classes if len(classes) > 2 else classes[1:], [], []
    for index, value in enumerate(classes):
        curves = [
            roc_curve(labels == value, scores.reshape(len(labels), -1)[:, index])[:2]
            for labels, scores in folds
        ]
        # A point on either side of each corner keeps the vertical segments vertical.
        corners = np.unique(np.concatenate([curve[0] for curve in curves]))
        x = (corners[:, None] + [-1e-9, 1e-9]).ravel()
        y = np.mean([np.interp(x, *curve) for curve in curves], axis=0)
        lines += ax.plot(x, y, **_get_line_style(index))
        names.append(f"{value} (AUC {np.diff(x) @ (y[1:] + y[:-1]) / 2:.2f})")
    if len(classes) == 1:
        names = ["AUC " + format_metric(metrics, "auc").replace(" (", "\n(")]
    ax.plot([0, 1], [0, 1], **_REFERENCE_STYLE)
    ax.set(xlabel="False positive rate", ylabel="True positive rate")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    _add_legend(ax, lines, names, "lower right")


def draw_predictions(
    ax: "Axes", observed: np.ndarray, predicted: np.ndarray, metrics: pd.DataFrame
) -> None:
    """Draw each row's held-out prediction against its label, with the identity line."""
    size = np.clip(2000 / len(observed), 2, 14)
    ax.scatter(observed, predicted, size, _COLORS[0], alpha=0.6, linewidths=0)
    limits = [min(observed.min(), predicted.min()), max(observed.max(), predicted.max())]
    ax.plot(limits, limits, **_REFERENCE_STYLE)
    ax.set(xlabel="Observed", ylabel="Predicted")
    names = [f"{METRIC_TITLES[name]} = {metrics.estimate[name]:z.2f}" for name in ("r", "r2")]
    _add_legend(ax, ax.plot([], [], linestyle=""), ["\n".join(names).replace("-", "−")])


def draw_deletion_curves(ax: "Axes", scores: pd.DataFrame, names: list[str], metric: str) -> None:
    """Draw each column of `scores`. The last one is the random order."""
    styles = [*map(_get_line_style, range(len(names) - 1)), {"color": "0.5", "linestyle": "--"}]
    lines = [
        ax.plot(100 * scores.index, values, **style)[0]
        for (_, values), style in zip(scores.items(), styles, strict=True)
    ]
    ax.set(xlabel="Top features removed (%)", ylabel=f"Held-out {metric}", xlim=(-2, 102))
    # The curves leave no corner free, so the legend gets room above them.
    legend = _add_legend(ax, lines, names, "upper right")
    height = min(1.1 * legend.get_window_extent().height / ax.bbox.height, 0.5)
    low, high = ax.get_ylim()
    ax.set_yticks([tick for tick in ax.get_yticks() if low <= tick <= high])
    ax.set_ylim(low, low + (high - low) / (1 - height))
    ax.spines["left"].set_bounds(low, high)
    ax.yaxis.label.set_y((1 - height) / 2)
