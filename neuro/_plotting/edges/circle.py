"""The circle figure: the strongest blocks as chords between nodes on a ring."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Unpack

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.typing import ColorType

from neuro._atlas.regions import Grouping
from neuro._docstrings import fill_doc
from neuro._messages import check_count
from neuro._plotting.edges.elements import (
    CASING_COLOR,
    CASING_WIDTH,
    LINE_MARKER,
    GroupColors,
    compute_arrowhead,
    compute_line_styles,
    rotate_clockwise,
    separate_angles,
    strip_hemispheres,
)
from neuro._plotting.edges.selection import select_lines
from neuro._plotting.layout.figure import PlotOptions, render_figure
from neuro._plotting.layout.labels import LabelSet
from neuro._plotting.layout.panel import Panel, PlotSpec, draw_lines, draw_paths
from neuro._plotting.map_data import BlockData, MapData
from neuro._spaces.aggregation import Part
from neuro._spaces.brain_map import BrainMap, check_map

_ARROWHEAD_LENGTH = 0.08  # inches
_MAX_HORIZONTAL_LABELS = 10  # with more nodes, the labels are radial
_MAX_LABELS = 80
_RADIAL_LABEL_WIDTH, _HORIZONTAL_LABEL_WIDTH = 0.22, 0.27  # fractions of the panel's width
_HEMISPHERE_GAP = 0.015  # turns


@fill_doc
def plot_circle(
    brain: BrainMap,
    by: Grouping | None = None,
    top: int = 5,
    *,
    part: Part | None = None,
    within: bool = True,
    **options: Unpack[PlotOptions],
) -> Figure:
    """Draw the top blocks of an edge map as a chord diagram.

    Blocks are selected in the order of `BrainMap.ranked_blocks`, which favours neither large nor
    small groups; a block that does not stand out from the grand mean is not drawn. Significant
    blocks are selected first, and the others are dashed. A chord's colour and width show its
    block's mean, and a node's shade its number of chords. Directed blocks have arrowheads. If there
    are too many groups to label each, those with chords are labelled.

    Parameters
    ----------
    %(brain)s
    by : str or list of str, optional
        As in `plot_blocks`. With ``"region"``, the chords are the strongest edges, and regions are
        drawn on the side of their hemisphere and coloured by network.
    top : int, default=5
        The maximum number of chords.
    %(figure_part)s
    within : bool, default=True
        Whether to draw within-group blocks, as loops. The paper omits them.
    %(options)s

    Returns
    -------
    %(figure)s

    References
    ----------
    Alfeo et al. (2023), Fig. 10. https://doi.org/10.1016/j.cmpb.2023.107550

    Examples
    --------
    %(edge_example)s
    >>> figure = neuro.plot_circle(brain, by="gyrus", top=5)
    """
    spec = prepare_circle(brain, options, by=by, top=top, part=part, within=within)
    return render_figure(spec, options)


def prepare_circle(
    brain: BrainMap,
    options: PlotOptions,
    *,
    by: Grouping | None = None,
    top: int = 5,
    part: Part | None = None,
    within: bool = True,
) -> PlotSpec:
    space = check_map(brain).space
    space.get_edge_list("plot_circle")  # raises unless this is an edge map
    check_count("top", top, minimum=0)
    source = MapData.from_options(brain, part, options)
    data = BlockData(source, by)
    blocks, has_regions = data.blocks, data.has_regions
    ranking = blocks.rank_blocks()
    ranking = ranking[within | (ranking["source"] != ranking["target"])]
    endpoints = ranking[["source", "target"]].to_numpy()  # (blocks, 2) group indices
    values = ranking["importance"].to_numpy()
    scores = np.abs(values) if has_regions else ranking["strength"].to_numpy()
    marks = data.marks._replace(mask=data.marks.mask[*endpoints.T])
    noun = "edge" if has_regions else "block"
    chords, notes = select_lines(values, scores, marks, top, noun, options)
    if not has_regions and 0 < len(chords) < np.count_nonzero(values):
        notes.append("Ranked by weighted deviation from the mean")
    if not within and blocks.means.diagonal()[blocks.counts.diagonal() > 0].any():
        notes.append("Loops not drawn")

    endpoints, values = endpoints[chords], values[chords]
    is_solid = marks.mask[chords] | (not source.has_marks)
    sources, targets = endpoints.T
    names, regions = list(blocks.groups), space.get_atlas().regions
    degrees = np.bincount(np.append(sources, targets[sources != targets]), minlength=len(names))
    ring = _RegionRing(names, degrees, regions) if has_regions else _GroupRing(names, degrees)

    def draw_circle(panel: Panel) -> None:
        limits = np.array([[-panel.width, panel.width]] * 2) / 2
        axes = panel.add_view((0, 0, panel.width, panel.width), limits, "circle")
        points = ring.draw(panel, axes)
        paths = [_create_chord(start, stop, blocks.directed) for start, stop in points[endpoints]]
        _draw_chords(panel, axes, paths, values, is_solid)

    color_data = replace(data.color_data, values=values, is_dense_mean=False)
    key = source.create_key(LINE_MARKER, marks)
    return PlotSpec(color_data, draw_circle, aspect=1, notes=notes, legend=ring.legend, key=key)


def _create_chord(start: np.ndarray, stop: np.ndarray, directed: bool) -> Path:
    """Return a Bézier curve between two nodes, or a loop if they coincide."""
    if np.array_equal(start, stop):
        control, offset = 0.55 * start, 0.25 * rotate_clockwise(start)
        vertices = [start, control + offset, control - offset, stop]
        return Path(vertices, [Path.MOVETO, *[Path.CURVE4] * 3])
    codes = [Path.MOVETO, Path.CURVE3, Path.CURVE3]
    control = 0.2 * (start + stop)
    if not directed:
        return Path([start, control, stop], codes)

    control = control + 0.1 * rotate_clockwise(stop - start)  # avoids the reverse chord
    # De Casteljau's algorithm gives the point and the tangent at t, before the target node.
    t = 0.7
    first, second = start + t * (control - start), control + t * (stop - control)
    head = compute_arrowhead(first + t * (second - first), second - first, _ARROWHEAD_LENGTH)
    return Path([start, control, stop, *head], [*codes, Path.MOVETO, Path.LINETO, Path.LINETO])


def _draw_chords(
    panel: Panel, axes: Axes, paths: list[Path], values: np.ndarray, is_solid: np.ndarray
) -> None:
    width_scale = min(1, (10 / max(len(paths), 1)) ** 0.4)  # thinner if there are many chords
    magnitudes = panel.scale.normalize_magnitudes(values)
    widths = (0.8 + 2.2 * magnitudes) * width_scale * panel.stroke_scale
    for colors, line_widths, gid in (
        (CASING_COLOR, widths + CASING_WIDTH, "casing"),
        (panel.scale.to_rgba(values), widths, "map"),
    ):
        styles = compute_line_styles(line_widths, is_solid)
        draw_paths(axes, paths, colors, line_widths, linestyles=styles, gid=gid)


class _Ring(ABC):
    """Labelled nodes on a circle. ``angles`` are in turns (0 to 1), clockwise from the top."""

    legend: Mapping[str, ColorType | None]  # of the node colours

    def __init__(self, names: list[str], degrees: np.ndarray, angles: np.ndarray) -> None:
        self._names = names
        self._degrees = degrees
        self._angles = angles
        self._is_horizontal = len(names) <= _MAX_HORIZONTAL_LABELS

    @abstractmethod
    def _draw_nodes(self, panel: Panel, axes: Axes, radius: float) -> None: ...

    def draw(self, panel: Panel, axes: Axes) -> np.ndarray:
        """Draw the nodes and their labels, and return the node positions, of shape (nodes, 2)."""
        labels, label_radius, gap = self._fit_labels(panel)
        nodes = np.array(sorted(labels, key=lambda node: self._angles[node]), int)
        label_directions = _to_unit_vectors(separate_angles(self._angles[nodes], gap))
        has_leaders = len(nodes) < len(self._names) or not np.allclose(
            label_directions, _to_unit_vectors(self._angles[nodes]), atol=0.02
        )
        radius = label_radius - (1.7 if has_leaders else 0.9) * panel.line_height
        points = radius * _to_unit_vectors(self._angles)
        anchors = label_radius * label_directions
        self._draw_nodes(panel, axes, radius)
        for node, anchor in zip(nodes, anchors, strict=True):
            text = labels[node]
            if self._is_horizontal and "\n" not in text:  # the top and the bottom have more space
                max_width = panel.width / 2 - abs(anchor[0]) - 0.01
                text = LabelSet(self._names).fit_label(node, panel.metrics, max_width, bold=True)
            label = self._draw_label(panel, axes, text, anchor)
            if not self._degrees[node]:
                label.set_color("0.4")
            elif len(nodes) == len(self._names):
                label.set_fontweight("bold")
        if has_leaders:
            leaders = list(np.stack([points[nodes], 0.985 * anchors], axis=1))
            draw_lines(axes, leaders, colors="0.4", linewidths=0.3, zorder=1)
        return points

    def _fit_labels(self, panel: Panel) -> tuple[dict[int, str], float, float]:
        """Return the labels that fit, by node, their inner radius and their angular spacing."""
        connected = np.argsort(-self._degrees, kind="stable")[: np.count_nonzero(self._degrees)]
        all_nodes = np.arange(len(self._names))
        layouts = [(connected, 2), (connected, 1)]  # (nodes, lines per label), by preference
        if len(all_nodes) <= _MAX_LABELS:
            layouts = [(all_nodes, 2), (all_nodes, 1), *layouts]
        fraction = _HORIZONTAL_LABEL_WIDTH if self._is_horizontal else _RADIAL_LABEL_WIDTH
        metrics, max_width, names = panel.metrics, panel.width * fraction, LabelSet(self._names)
        for nodes, max_lines in layouts:
            bold = nodes is all_nodes
            labels = [names.fit_label(i, metrics, max_width, max_lines, bold) for i in nodes]
            label_width = max((metrics.measure_width(label, bold) for label in labels), default=0)
            radius = panel.width / 2 - label_width - 0.02
            line_count = 1 + any("\n" in label for label in labels)
            gap = line_count * panel.line_height / (2 * np.pi * radius)
            if len(nodes) * gap <= 1:
                break
        return dict(zip(nodes[: int(1 / gap)], labels, strict=False)), radius, gap

    def _draw_label(self, panel: Panel, axes: Axes, label: str, anchor: np.ndarray) -> Text:
        x, y = anchor / np.linalg.norm(anchor)
        is_horizontal, is_left = self._is_horizontal, x < -1e-9
        return panel.draw_text(
            axes,
            anchor[0],
            anchor[1],
            label,
            transform=axes.transData,
            rotation=0 if is_horizontal else np.degrees(np.arctan2(y, x)) + 180 * is_left,
            rotation_mode="anchor",
            ha="center" if is_horizontal and abs(x) < 0.1 else "right" if is_left else "left",
            va=("bottom" if y > 0 else "top") if is_horizontal and abs(y) > 0.9 else "center",
            linespacing=1,
        )


class _GroupRing(_Ring):
    """Evenly spaced markers, shaded by their number of chords."""

    def __init__(self, names: list[str], degrees: np.ndarray) -> None:
        super().__init__(names, degrees, (np.arange(len(names)) + 0.5) / len(names))
        self._max_degree = max(int(degrees.max()), 1)
        levels = np.unique(np.linspace(0, self._max_degree, 4).round().astype(int))
        colors = mpl.colormaps["Greys"](levels / self._max_degree)
        self.legend = {"Node degree": None, **dict(zip(map(str, levels), colors, strict=True))}

    def _draw_nodes(self, panel: Panel, axes: Axes, radius: float) -> None:
        axes.add_patch(Circle((0, 0), radius, fill=False, color="0.85", linewidth=0.5, zorder=0))
        spacing_points = 72 * 2 * np.pi * radius / len(self._names)
        min_diameters = np.where(self._degrees > 0, 3.5, 0)
        diameters = np.clip(0.8 * spacing_points, min_diameters, 1.2 * panel.metrics.font_size)
        order = np.argsort(self._degrees)
        points = radius * _to_unit_vectors(self._angles[order])
        axes.scatter(
            points[:, 0],
            points[:, 1],
            s=diameters[order] ** 2,
            c=mpl.colormaps["Greys"](self._degrees[order] / self._max_degree),
            edgecolors="0.4",
            linewidths=min(0.5, spacing_points / 12),
            zorder=3,
        )


class _RegionRing(_Ring):
    """One arc per region, coloured by network, with the left hemisphere on the left."""

    def __init__(self, names: list[str], degrees: np.ndarray, regions: pd.DataFrame) -> None:
        self._groups = GroupColors(regions)
        # Clockwise from the top: right hemisphere (0), neither (1), left hemisphere (2).
        sectors = regions["hemisphere"].map({"R": 0, "L": 2}).fillna(1).to_numpy(int)
        signs = np.where(sectors == 2, -1, 1)  # both hemispheres are ordered from the top down
        order = np.lexsort([signs * np.arange(len(names)), signs * self._groups.codes, sectors])
        _, sector_ranks = np.unique(sectors, return_inverse=True)
        self._spacing = (1 - (sector_ranks.max() + 1) * _HEMISPHERE_GAP) / len(names)
        angles = (np.argsort(order) + 0.5) * self._spacing + (sector_ranks + 0.5) * _HEMISPHERE_GAP
        right_count, _, left_count = np.bincount(sectors, minlength=3)
        # Position shows the hemisphere only if each covers about half of the circle.
        self._is_balanced = abs(right_count - left_count) < (right_count + left_count) / 4
        super().__init__(
            strip_hemispheres(regions) if self._is_balanced else names, degrees, angles
        )
        self.legend = self._groups.get_legend(np.arange(len(names)))

    def _draw_nodes(self, panel: Panel, axes: Axes, radius: float) -> None:
        thickness = 0.5 * panel.metrics.font_size  # points
        angles = self._angles[:, None] + self._spacing * np.linspace(-0.5, 0.5, 12)
        arcs = list((radius + thickness / 144) * _to_unit_vectors(angles))
        group_colors = self._groups.get_colors(np.arange(len(arcs)))
        for colors, width in ((["0.4"], thickness + 0.5), (group_colors, thickness)):
            draw_lines(axes, arcs, colors=colors, linewidths=width, capstyle="butt", zorder=3)
        if self._is_balanced:
            panel.draw_orientation_labels(axes, "LR")


def _to_unit_vectors(angles: np.ndarray) -> np.ndarray:
    return np.stack([np.sin(2 * np.pi * angles), np.cos(2 * np.pi * angles)], axis=-1)
