"""Figures of group means: a matrix or a bar chart."""

import math
from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from neuro._atlas.regions import Grouping
from neuro._docstrings import fill_doc
from neuro._plotting.layout.colors import HIDDEN_GRAY
from neuro._plotting.layout.figure import PlotOptions, render_figure
from neuro._plotting.layout.labels import LabelSet
from neuro._plotting.layout.panel import OUTLINE_WIDTH, Panel, PlotSpec
from neuro._plotting.map_data import OUTLINE_MARKER, BlockData, MapData
from neuro._spaces.aggregation import Part
from neuro._spaces.brain_map import BrainMap

_MIN_CHART_LINES, _MAX_CHART_LINES = 6, 52  # height of a bar chart, in lines of text
_TICK_PADDING = 0.07  # inches between an axis and its labels


@fill_doc
def plot_blocks(
    brain: BrainMap,
    by: Grouping | None = None,
    *,
    part: Part | None = None,
    **options: Unpack[PlotOptions],
) -> Figure:
    """Draw `BrainMap.blocks`: a matrix for an edge map, and a bar chart for any other.

    If there are too many groups to label each, evenly spaced ones are labelled. Blocks that are
    hidden or have no features are grey in the matrix.

    Parameters
    ----------
    %(brain)s
    by : str or list of str, optional
        As in `BrainMap.blocks`, but by default the level of `significant`, if it is one.
    %(figure_part)s
    %(options)s

    Returns
    -------
    %(figure)s

    Examples
    --------
    %(edge_example)s
    >>> figure = neuro.plot_blocks(brain, by="network")
    """
    return render_figure(prepare_blocks(brain, options, by=by, part=part), options)


def prepare_blocks(
    brain: BrainMap, options: PlotOptions, *, by: Grouping | None = None, part: Part | None = None
) -> PlotSpec:
    source = MapData.from_options(brain, part, options)
    data = BlockData(source, by)
    color_data = data.color_data
    if data.shown_means.ndim == 2:
        caption = color_data.caption + ", row to column" * data.blocks.directed
        key = source.create_key("Dot", data.marks)
        return PlotSpec(
            replace(color_data, caption=caption), partial(_draw_matrix, data), aspect=1, key=key
        )

    color_data = replace(color_data, is_dense_mean=False)  # bars start at 0
    text_lines = min(max(len(data.shown_means), _MIN_CHART_LINES), _MAX_CHART_LINES)
    key = source.create_key(OUTLINE_MARKER, data.marks)
    return PlotSpec(color_data, partial(_draw_bars, data), 0, text_lines, key=key)


def _draw_matrix(data: BlockData, panel: Panel) -> None:
    group_count = len(data.shown_means)
    margin = _measure_margin(panel, data, 0.3)
    size = panel.width - margin - 0.03
    axes = panel.add_axes(margin, margin, size, size)
    bounds = np.array([[-0.5, group_count - 0.5]] * 2)
    panel.draw_values(axes, data.shown_means.T, bounds)  # rows run along y, which is inverted below
    rows, columns = np.nonzero(data.is_marked)
    diameter = np.clip(0.45 * 72 * size / group_count, 1, 3.5)
    axes.scatter(columns, rows, diameter**2, "k", edgecolors="w", lw=0.3, gid="significant")
    axes.set(xlim=bounds[0], ylim=bounds[1, ::-1], facecolor=str(HIDDEN_GRAY), label="blocks")
    labels = _fit_group_labels(panel, data, margin, size)
    _set_tick_labels(panel, axes.xaxis, labels, rotation=90)
    _set_tick_labels(panel, axes.yaxis, labels)


def _draw_bars(data: BlockData, panel: Panel) -> None:
    scale, means = panel.scale, data.shown_means
    # The panel's colour bar, if any, is aligned below the chart and serves as its x axis.
    tick_labels = [] if panel.has_colorbar else scale.format_ticks()
    exponent_label = "" if panel.has_colorbar else scale.format_label("")
    bottom = 1.3 * panel.line_height * (bool(tick_labels) + bool(exponent_label))
    height = panel.body_height - bottom - 0.02
    margin = _measure_margin(panel, data, 0.45)
    width = panel.width - margin - 1.5 * panel.line_height
    axes = panel.add_axes(margin, bottom, width, height)
    rows = np.flatnonzero(scale.is_visible(means) & (means != 0))
    default_linewidth = 0.2 if height / len(means) > 0.05 else 0  # no outline on thin bars
    axes.barh(
        rows,
        means[rows],
        color=scale.to_rgba(means[rows]),
        edgecolor=["black" if is_marked else "0.5" for is_marked in data.is_marked[rows]],
        linewidth=np.where(data.is_marked[rows], OUTLINE_WIDTH, default_linewidth),
    )
    axes.axvline(0, color="0.3", linewidth=0.5)
    axes.set(xlim=(scale.vmin, scale.vmax), ylim=(len(means) - 0.4, -0.6), label="blocks")
    axes.set_xticks(scale.compute_ticks(), labels=tick_labels)
    axes.set_xlabel(exponent_label, labelpad=1.5, **panel.metrics.font_options)
    panel.colorbar_left, panel.colorbar_width = margin, width
    _set_tick_labels(panel, axes.yaxis, _fit_group_labels(panel, data, margin, height))


def _measure_margin(panel: Panel, data: BlockData, fraction: float) -> float:
    """Return the margin for the group names, which get up to a ``fraction`` of the width."""
    name_width = max(map(panel.metrics.measure_width, data.blocks.groups))
    return min(name_width + 0.001, fraction * panel.width) + _TICK_PADDING


def _fit_group_labels(
    panel: Panel, data: BlockData, margin: float, length: float
) -> dict[int, str]:
    """Return as many evenly spaced labels as fit an axis of ``length`` inches, by group index."""
    metrics, groups = panel.metrics, data.blocks.groups
    step = math.ceil(1.1 * metrics.font_size * len(groups) / (72 * length))
    names, max_width = LabelSet(groups), margin - _TICK_PADDING
    return {i: names.fit_label(i, metrics, max_width) for i in range(0, len(groups), step)}


def _set_tick_labels(panel: Panel, axis: Axis, labels: dict[int, str], rotation: int = 0) -> None:
    axis.set_ticks(list(labels), labels.values(), rotation=rotation, **panel.metrics.font_options)
