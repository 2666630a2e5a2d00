"""One panel of a figure (a plot above its legend, notes and colour bar), and drawing primitives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.transforms import Affine2D, Bbox, BboxTransformTo
from matplotlib.typing import ColorType

from neuro._plotting.layout.colors import HIDDEN_GRAY, ColorData, ColorScale
from neuro._plotting.layout.key import KeyEntry
from neuro._plotting.layout.labels import LabelSet
from neuro._plotting.layout.text import TextMetrics

COLUMN_WIDTH = 3.4  # inches: one journal column, excluding the margins
NOTE_COLOR = "0.3"
OUTLINE_WIDTH = 0.75  # points, for the outline of significant cells
_COLORBAR_LINES = 2.5  # height of the colour bar and its ticks, in lines of text


@dataclass(frozen=True, eq=False)
class PlotSpec:
    """The content of a panel, independent of its size and colour scale.

    The plot's height is ``aspect`` times its width, plus ``text_lines`` line heights. An entry of
    ``legend`` whose colour is None is a heading. ``notes`` stay with the panel, and ``key`` joins
    that of the figure's other panels.
    """

    color_data: ColorData
    draw: Callable[["Panel"], None]
    aspect: float
    text_lines: float = 0
    notes: Sequence[str] = ()
    legend: Mapping[str, ColorType | None] = field(default_factory=dict)
    key: Sequence[KeyEntry] = ()


class Panel:
    """A plot laid out at a given width. It has no colour bar if ``label`` is empty.

    Lengths are in inches. The origin is the lower left corner of the plot (the body), so the
    legend, notes and colour bar (the footer) have negative y coordinates.
    """

    def __init__(
        self,
        spec: PlotSpec,
        scale: ColorScale,
        metrics: TextMetrics,
        width: float,
        label: str,
    ) -> None:
        self.scale = scale
        self.metrics = metrics
        self.width = width
        self.line_height = metrics.line_height
        self.stroke_scale = min(1.0, (width / COLUMN_WIDTH) ** 0.5)  # thinner in a narrow panel
        self.has_colorbar = bool(label)
        self.colorbar_width = min(0.6 * width, 1.8)
        self.colorbar_left = (width - self.colorbar_width) / 2
        self.body_height = spec.aspect * width + spec.text_lines * self.line_height

        self._spec = spec
        names, max_width = LabelSet(spec.legend), width - 1.4 * self.line_height
        self._legend = {
            names.fit_label(index, metrics, max_width): color
            for index, color in enumerate(spec.legend.values())
        }
        self._legend_rows = self._wrap_legend()
        self._note_lines = metrics.wrap_sentences(spec.notes, width)
        self._label_lines = metrics.wrap_text(scale.format_label(label), width) if label else []
        self._text_row_count = len(self._legend_rows) + len(self._note_lines)
        colorbar_lines = self.has_colorbar * (_COLORBAR_LINES + len(self._label_lines))
        self.footer_height = (self._text_row_count + colorbar_lines + 0.3) * self.line_height

    @property
    def height(self) -> float:
        return self.body_height + self.footer_height

    def draw(self, host: Axes) -> None:
        self._host = host
        host.set_axis_off()
        host.set_box_aspect(self.height / self.width)
        host.set_anchor("N")
        to_host = Affine2D().translate(0, self.footer_height).scale(1 / self.width, 1 / self.height)
        self._transform = to_host + host.transAxes
        self._spec.draw(self)
        self._draw_legend()
        for row, note in enumerate(self._note_lines, len(self._legend_rows)):
            self.draw_panel_text(self.width / 2, self._get_row_y(row), note, color=NOTE_COLOR)
        if self.has_colorbar:
            self._draw_colorbar()

    def add_axes(self, left: float, bottom: float, width: float, height: float) -> Axes:
        return self.add_movable_axes(Bbox.from_bounds(left, bottom, width, height))

    def add_movable_axes(self, box: Bbox) -> Axes:
        """Add axes that follow later changes to ``box``."""
        axes = self._host.inset_axes((0, 0, 1, 1), transform=BboxTransformTo(box) + self._transform)
        axes.tick_params(labelsize=self.metrics.font_size, length=2, width=0.5, pad=1.5)
        for spine in axes.spines.values():
            spine.set_linewidth(0.5)
        return axes

    def add_view(self, box: Sequence[float], limits: np.ndarray, name: str) -> Axes:
        """Add frameless axes with equal aspect. The rows of ``limits`` are the x and y ranges."""
        axes = self.add_axes(*box)
        axes.set(xlim=limits[0], ylim=limits[1], aspect="equal", label=name, xticks=[], yticks=[])
        axes.set_autoscale_on(False)
        axes.set_axis_off()
        return axes

    def draw_text(self, axes: Axes, x: float, y: float, text: str, **style: Any) -> Text:
        """Draw ``text``, by default centred and in axes coordinates."""
        defaults = {"transform": axes.transAxes, "ha": "center", "va": "center"}
        style = {**defaults, **self.metrics.font_options, **style}
        return axes.text(x, y, text, **style)

    def draw_panel_text(self, x: float, y: float, text: str, **style: Any) -> Text:
        """Draw ``text`` in panel coordinates, outside any view."""
        return self.draw_text(self._host, x, y, text, transform=self._transform, **style)

    def draw_orientation_labels(self, axes: Axes, letters: str) -> None:
        """Draw one of two ``letters``, such as "LR", in each top corner."""
        self.draw_text(axes, 0.04, 1, letters[0], ha="left", va="top")
        self.draw_text(axes, 0.96, 1, letters[1], ha="right", va="top")

    def draw_values(self, axes: Axes, values: np.ndarray, bounds: np.ndarray) -> None:
        """Draw ``values`` of shape (x, y) on the colour scale, without smoothing."""
        image = np.ma.masked_array(values.T, ~self.scale.is_visible(values.T))
        cmap, norm = self.scale.cmap, self.scale.norm
        draw_image(axes, image, bounds, "nearest", cmap=cmap, norm=norm, gid="map")

    def _get_row_y(self, row: int) -> float:
        """Return the y coordinate of a text row in the footer."""
        return -(row + 0.7) * self.line_height

    def _measure_legend_entry(self, name: str) -> float:
        has_marker = self._legend[name] is not None
        return self.metrics.measure_width(name) + (0.6 + 0.8 * has_marker) * self.line_height

    def _wrap_legend(self) -> list[list[str]]:
        rows: list[list[str]] = []
        for name in self._legend:
            if not rows or sum(map(self._measure_legend_entry, [*rows[-1], name])) > self.width:
                rows.append([])
            rows[-1].append(name)
        return rows

    def _draw_legend(self) -> None:
        for row, names in enumerate(self._legend_rows):
            row_width = sum(map(self._measure_legend_entry, names))
            x, y = (self.width - row_width + 0.6 * self.line_height) / 2, self._get_row_y(row)
            for name in names:
                color = self._legend[name]
                indent = 0.0
                if color is not None:
                    indent = 0.8 * self.line_height
                    self._draw_marker(x + 0.35 * indent, y, color)
                self.draw_panel_text(x + indent, y, name, ha="left", va="center_baseline")
                x += self._measure_legend_entry(name)

    def _draw_marker(self, x: float, y: float, color: ColorType) -> None:
        size, transform = 0.7 * self.metrics.font_size, self._transform
        self._host.plot(x, y, "o", mfc=color, mec="0.3", mew=0.3, ms=size, transform=transform)

    def _draw_colorbar(self) -> None:
        scale, left, width = self.scale, self.colorbar_left, self.colorbar_width
        bottom = -(self._text_row_count + 1.2) * self.line_height
        axes = self.add_axes(left, bottom, width, 0.55 * self.line_height)
        mappable = ScalarMappable(scale.norm, scale.cmap)
        colorbar = axes.figure.colorbar(
            mappable, cax=axes, orientation="horizontal", extend=scale.extend
        )
        colorbar.set_ticks(list(scale.compute_ticks()), labels=scale.format_ticks())
        max_hidden = scale.vmax if scale.is_empty else min(scale.threshold, scale.vmax)
        if max_hidden > max(scale.vmin, 0):
            axes.axvspan(max(-max_hidden, scale.vmin), max_hidden, color=str(HIDDEN_GRAY), lw=0)
        if scale.is_empty:
            axes.set_xticks([(scale.vmin + scale.vmax) / 2], ["nothing to draw"])
            axes.tick_params(length=0, pad=3.5)
        colorbar.set_label("\n".join(self._label_lines), labelpad=1.5, **self.metrics.font_options)
        # The label is wrapped to the panel's width, so centre it on the panel, not on the bar.
        axes.xaxis.label.set_x((self.width / 2 - left) / width)
        axes.spines["outline"].set_linewidth(0.5)
        axes.set_label("colour bar")


def draw_image(
    axes: Axes, image: np.ndarray, bounds: np.ndarray, interpolation: str, **style: Any
) -> None:
    """Draw ``image``, indexed by (y, x), over the x and y ranges in the rows of ``bounds``."""
    left, right, bottom, top = bounds.ravel()
    extent = (left, right, bottom, top)
    axes.imshow(image, extent=extent, origin="lower", interpolation=interpolation, **style)


def draw_mask_outline(
    axes: Axes,
    mask: np.ndarray,
    bounds: np.ndarray,
    linewidth: float,
    gid: str = "significant",
    color: str = "black",
) -> None:
    """Outline each group of equal, nonzero pixels of ``mask``, which has shape (x, y)."""
    pixel_size = np.ptp(bounds, axis=1) / mask.shape
    segments = []
    for axis, offset in enumerate(([0, 1], [1, 0])):
        starts = np.argwhere(np.diff(mask, axis=axis, prepend=False, append=False))
        segments.append(np.stack([starts, starts + offset], axis=1))
    coordinates = bounds[:, 0] + np.concatenate(segments) * pixel_size
    draw_segments(axes, coordinates, color, linewidth, gid)


def draw_segments(axes: Axes, segments: np.ndarray, color: str, linewidth: float, gid: str) -> None:
    """Draw ``segments`` of shape (n, 2, 2) as one path, which is much faster than n paths."""
    codes = np.tile([Path.MOVETO, Path.LINETO], len(segments))
    paths = [Path(segments.reshape(-1, 2), codes)]
    draw_paths(axes, paths, color, linewidth, capstyle="round", zorder=2, gid=gid, snap=False)


def draw_paths(axes: Axes, paths: list[Path], colors: Any, widths: Any, **style: Any) -> None:
    """Stroke ``paths``, which are in data coordinates, without changing the axis limits."""
    style |= {"facecolors": "none", "edgecolors": colors, "linewidths": widths}
    axes.add_collection(PathCollection(paths, transform=axes.transData, **style), autolim=False)


def draw_lines(axes: Axes, lines: Sequence[np.ndarray], **style: Any) -> None:
    """Draw polylines of shape (vertices, 2), without changing the axis limits."""
    axes.add_collection(LineCollection(lines, **style), autolim=False)
