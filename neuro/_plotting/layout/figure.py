"""The options of every figure, and the placement of a panel in a new or a user-supplied figure."""

import os
from collections.abc import Collection
from dataclasses import replace
from typing import IO, Any, TypedDict

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.colors import Colormap
from matplotlib.figure import Figure, SubFigure

from neuro._plotting.layout.colors import ColorData, ColorScale
from neuro._plotting.layout.key import format_key
from neuro._plotting.layout.panel import COLUMN_WIDTH, Panel, PlotSpec
from neuro._plotting.layout.text import TextMetrics

MARGIN = 0.05  # inches
_MIN_PANEL_SIZE = 0.8  # inches
_HOST_GID = "brain map"  # identifies the axes that contain a panel
_TRUETYPE_FONTTYPE = 42
_PRINT_DPI = 300


class PlotOptions(TypedDict, total=False):
    """The keyword arguments of every figure."""

    title: str | None
    axes: Axes | None
    figure: Figure | SubFigure | None
    label: str | None
    cmap: str | Colormap | None
    vmin: float | None
    vmax: float | None
    threshold: float | None
    significant: object
    significant_only: bool
    fontsize: float | None


class PrintFigure(Figure):
    """A figure whose ``savefig`` writes 300 dpi, and keeps text editable in PDF and SVG.

    The plotting functions create one, unless you pass ``axes`` or ``figure``.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import neuro
    >>> figure, (left, right) = plt.subplots(1, 2, FigureClass=neuro.PrintFigure)
    >>> plt.close(figure)
    """

    def savefig(self, fname: str | os.PathLike[str] | IO[Any], **options: Any) -> None:
        """Save the figure as matplotlib does, with the print settings in effect.

        Parameters
        ----------
        fname : path-like or file-like
            The file to write. Its extension selects the format.
        **options : dict
            Those of ``matplotlib.figure.Figure.savefig``.
        """
        # Matplotlib reads the font type from rcParams at save time, not at figure creation.
        with mpl.rc_context():
            mpl.rcParams["svg.fonttype"] = "none"
            if not isinstance(fname, PdfPages):  # it embeds fonts on close, outside this context
                mpl.rcParams["pdf.fonttype"] = _TRUETYPE_FONTTYPE
                mpl.rcParams["ps.fonttype"] = _TRUETYPE_FONTTYPE
            if mpl.rcParams["savefig.dpi"] == "figure":
                mpl.rcParams["savefig.dpi"] = _PRINT_DPI
            super().savefig(fname, **options)


def check_options(names: Collection[str], valid_names: Collection[str]) -> None:
    if unknown := set(names) - set(valid_names):
        raise TypeError(
            f"Unknown figure options {sorted(unknown)}; valid options are {list(valid_names)}."
        )


def create_scale(data: ColorData, options: PlotOptions) -> ColorScale:
    limits = options.get("vmin"), options.get("vmax")
    return ColorScale.from_data(data, options.get("cmap"), *limits, options.get("threshold"))


def render_figure(spec: PlotSpec, options: PlotOptions, *, use_pyplot: bool = True) -> Figure:
    """Draw one panel into the user's axes or figure, or else into a new single-column figure."""
    check_options(options, PlotOptions.__annotations__)
    spec = replace(spec, notes=[*spec.notes, *format_key({"": spec.key})])
    scale = create_scale(spec.color_data, options)
    label = options.get("label") or spec.color_data.caption
    title = str(options.get("title") or "")
    font_size = options.get("fontsize")
    host = _resolve_host_axes(options.get("axes"), options.get("figure"), title)
    if host is None:
        metrics = TextMetrics.from_panel_width(COLUMN_WIDTH, font_size)
        panel = Panel(spec, scale, metrics, COLUMN_WIDTH, label)
        width = COLUMN_WIDTH + 2 * MARGIN
        height = panel.height + compute_header_height(panel, title)
        figure = create_figure((width, height), use_pyplot)
        host = figure.add_axes((MARGIN / width, 0, COLUMN_WIDTH / width, panel.height / height))
    else:
        panel = _fit_panel(host, spec, scale, label, font_size, title)
    draw_panel(panel, host, title)
    return _get_root_figure(host.figure)


def create_figure(size: tuple[float, float], use_pyplot: bool = True) -> Figure:
    if use_pyplot:
        import matplotlib.pyplot as plt

        figure = plt.figure(figsize=size, dpi=150, FigureClass=PrintFigure)
    else:
        figure = PrintFigure(figsize=size, dpi=150)
    figure.set_layout_engine("none")
    return figure


def compute_header_height(panel: Panel, title: str, letter: str = "") -> float:
    line_count = max(len(_wrap_title(panel, title)), bool(letter))
    return MARGIN + line_count * panel.line_height


def draw_panel(panel: Panel, host: Axes, title: str, letter: str = "") -> None:
    """Draw ``panel`` into ``host``, below its title and its panel letter."""
    panel.draw(host)
    host.set_gid(_HOST_GID)
    lines = _wrap_title(panel, title)
    font_options = panel.metrics.font_options
    host.set_title("\n".join(lines), loc="center", y=1, pad=3, **font_options)
    if letter:
        padded_letter = letter + "\n" * (len(lines) - 1)  # aligned with the title's first line
        host.set_title(padded_letter, loc="left", y=1, pad=3, fontweight="bold", **font_options)


def _wrap_title(panel: Panel, title: str) -> list[str]:
    """Wrap ``title`` so that it does not overlap the panel letter."""
    return panel.metrics.wrap_text(title, panel.width - 3 * panel.line_height)


def _resolve_host_axes(
    axes: Axes | None, figure: Figure | SubFigure | None, title: str
) -> Axes | None:
    """Return ``axes``, or new axes that fill ``figure``, or None if neither is given."""
    if axes is not None:
        if not isinstance(axes, Axes) or axes.name != "rectilinear":
            raise TypeError(
                f"axes must be a single rectilinear matplotlib Axes; got {type(axes).__name__}."
            )
        return axes
    if figure is None:
        return None
    if not isinstance(figure, Figure | SubFigure):
        raise TypeError(f"figure must be a Figure or a SubFigure; got {type(figure).__name__}.")
    width, height = _get_size_inches(figure)
    metrics = TextMetrics.from_panel_width(width)
    header_height = MARGIN + metrics.line_height * len(metrics.wrap_text(title, 0.8 * width))
    return figure.add_axes((MARGIN / width, 0, 1 - 2 * MARGIN / width, 1 - header_height / height))


def _fit_panel(
    host: Axes, spec: PlotSpec, scale: ColorScale, label: str, font_size: float | None, title: str
) -> Panel:
    """Return the widest panel that fits ``host``, at the font size of the figure's first panel."""
    hosts = [axes for axes in _get_root_figure(host.figure).axes if axes.get_gid() == _HOST_GID]
    if font_size is None and hosts:
        font_size = float(hosts[0].title.get_fontsize())
    width, height = _estimate_axes_size(host, has_title=bool(title))
    while True:
        panel = Panel(spec, scale, TextMetrics.from_panel_width(width, font_size), width, label)
        if not spec.aspect:  # a bar chart keeps its width and reduces its row spacing
            available_height = max(height - panel.footer_height, _MIN_PANEL_SIZE)
            panel.body_height = min(panel.body_height, available_height)
            return panel
        if panel.height <= height or width < _MIN_PANEL_SIZE:
            return panel
        width *= 0.98


def _get_root_figure(figure: Figure | SubFigure) -> Figure:
    return figure if isinstance(figure, Figure) else _get_root_figure(figure.figure)


def _get_size_inches(figure: Figure | SubFigure) -> np.ndarray:
    return np.divide(figure.bbox.size, figure.dpi)


def _estimate_axes_size(axes: Axes, has_title: bool) -> tuple[float, float]:
    """Estimate the size of ``axes`` in inches after constrained layout, which runs at draw time."""
    figure = _get_root_figure(axes.figure)
    size = _get_size_inches(axes.figure) * axes.get_position(original=True).size
    subplot_spec = axes.get_subplotspec()
    if subplot_spec is not None and figure.get_constrained_layout():
        grid = subplot_spec.get_topmost_subplotspec().get_gridspec()
        counts = np.array([grid.ncols, grid.nrows])
        gaps = np.array([figure.subplotpars.wspace, figure.subplotpars.hspace])
        growth = 1 + gaps * (counts - 1) / counts  # the axes expand into the gaps between them
        size = size * growth / grid[:, :].get_position(figure).size
        size -= [0.1, 0.1 + 0.15 * has_title]
    return float(size[0]), float(size[1])
