"""A panel that another object draws, such as a study's ROC curve, in the figure's style."""

import inspect
from typing import Any, Protocol, TypeGuard

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from neuro._plotting.layout.colors import NO_COLOR_DATA
from neuro._plotting.layout.panel import Panel, PlotSpec

_ASPECT = 0.95
_PADDING = 0.03  # inches around the chart's labels
_FONT_SIZE_PARAMETERS = (
    *("font.size", "axes.labelsize", "axes.titlesize", "xtick.labelsize", "ytick.labelsize"),
    *("legend.fontsize", "legend.title_fontsize"),
)
_STYLE = {
    "axes.labelpad": 2,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "legend.borderpad": 0.1,
    "legend.frameon": False,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.4,
    "legend.labelspacing": 0.25,
    "lines.linewidth": 1,
    "lines.markersize": 3,
}


class Chart(Protocol):
    """An object that draws itself into matplotlib axes."""

    def plot(self, *, ax: Axes) -> object: ...


def is_chart(item: object) -> TypeGuard[Chart]:
    """Return whether ``item`` has ``plot(ax=...)``. A pandas object holds a map's values."""
    plot = getattr(item, "plot", None)
    if not callable(plot) or isinstance(item, pd.Series | pd.DataFrame):
        return False
    parameters = inspect.signature(plot).parameters.values()
    return any(p.name == "ax" or p.kind is p.VAR_KEYWORD for p in parameters)


def prepare_chart(chart: Chart) -> PlotSpec:
    def draw_chart(panel: Panel) -> None:
        style: dict[Any, Any] = dict.fromkeys(_FONT_SIZE_PARAMETERS, panel.metrics.font_size)
        limits = Bbox.from_bounds(0, 0, panel.width, panel.body_height).padded(-_PADDING)
        box = limits.frozen()
        style |= _STYLE
        with mpl.rc_context(style):
            axes = panel.add_movable_axes(box)
            axes.set(label="chart", anchor="N")
            chart.plot(ax=axes)
            for _ in range(2):  # the ticks, and so the margins, depend on the size of the axes
                extent = axes.get_tightbbox(for_layout_only=True) or axes.bbox
                margins = np.subtract(extent.get_points(), axes.bbox.get_points())
                box.set_points(limits.get_points() - margins / axes.figure.dpi)

    return PlotSpec(NO_COLOR_DATA, draw_chart, _ASPECT)
