"""The connectome figure: the strongest edges, between labelled nodes on a glass brain."""

from dataclasses import dataclass
from functools import partial
from typing import Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from neuro._atlas.regions import Grouping
from neuro._docstrings import fill_doc
from neuro._plotting.edges.elements import (
    CASING_COLOR,
    CASING_WIDTH,
    LINE_MARKER,
    GroupColors,
    compute_arrow,
    compute_line_styles,
    separate_positions,
    strip_hemispheres,
)
from neuro._plotting.edges.selection import select_lines
from neuro._plotting.layout.colors import ColorData
from neuro._plotting.layout.figure import PlotOptions, render_figure
from neuro._plotting.layout.labels import LabelSet
from neuro._plotting.layout.panel import Panel, PlotSpec, draw_lines
from neuro._plotting.map_data import MapData, check_mni_space
from neuro._plotting.volume import add_glass_view
from neuro._spaces.aggregation import Part, find_top_indices, select_part
from neuro._spaces.brain_map import BrainMap, check_map

_ARROWHEAD_MM = 5
# A node further from its centroid along x belongs to a bilateral region, not just a curved one.
_BILATERAL_OFFSET_MM = 6
_VIEW_BOXES = np.array([[0.12, 0, 0.4, 0.33], [0.54, 0, 0.34, 0.33], [0.23, 0.34, 0.54, 0.64]])
_ASPECT = 0.98
_LABEL_OFFSET_MM = 78  # from the midline to the label columns


@dataclass(frozen=True, eq=False)
class _Graph:
    """The nodes and edges to draw. Edges are sorted by increasing priority."""

    coordinates: np.ndarray  # (nodes, 3)
    names: LabelSet  # of all regions
    regions: np.ndarray  # (nodes,) region indices
    hemispheres: np.ndarray  # (nodes,): -1 for left and 1 for right
    colors: list[str]
    endpoints: np.ndarray  # (edges, 2) node indices
    values: np.ndarray  # (edges,)
    is_solid: np.ndarray  # (edges,)
    directed: bool

    def draw(self, panel: Panel) -> None:
        for axis, box in enumerate(_VIEW_BOXES * panel.width):
            axes = add_glass_view(panel, axis, box)
            size = panel.stroke_scale * (1 if axis == 2 else 0.7)
            self._draw_view(panel, axes, np.delete(self.coordinates, axis, 1), size)
        for hemisphere in (-1, 1):
            self._draw_labels(panel, axes, hemisphere)  # in the last view, which is axial

    def _draw_view(self, panel: Panel, axes: Axes, points: np.ndarray, size: float) -> None:
        segments = list(points[self.endpoints])
        if self.directed:
            segments = [compute_arrow(start, stop, _ARROWHEAD_MM) for start, stop in segments]
        widths = (0.4 + panel.scale.normalize_magnitudes(self.values)) * size
        draw_edges = partial(draw_lines, axes, segments, zorder=3)
        casing_widths = widths + CASING_WIDTH
        styles = compute_line_styles(casing_widths, self.is_solid)
        draw_edges(colors=CASING_COLOR, linewidths=casing_widths, linestyles=styles, gid="casing")
        colors = {"array": self.values, "cmap": panel.scale.cmap, "norm": panel.scale.norm}
        styles = compute_line_styles(widths, self.is_solid)
        draw_edges(**colors, linewidths=widths, linestyles=styles, gid="map")
        degrees = np.bincount(self.endpoints.ravel(), minlength=len(points))
        areas = 15 * np.minimum(degrees, 25) ** 0.5 * size**2
        x, y = points.T
        axes.scatter(x, y, areas, self.colors, edgecolors="0.15", lw=0.3, zorder=4, gid="nodes")

    def _draw_labels(self, panel: Panel, axes: Axes, hemisphere: int) -> None:
        """Label as many nodes of one hemisphere as fit in a column, by decreasing strength."""
        low, high = axes.get_ylim()
        mm_per_inch = (high - low) / (_VIEW_BOXES[2, 3] * panel.width)
        spacing = 0.92 * panel.line_height * mm_per_inch
        high -= 1.7 * spacing  # below the orientation label
        capacity = int((high - low) / spacing)  # in lines of text
        weights = np.abs(self.values) * np.where(self.is_solid, 1, 1e-6)
        strengths = np.bincount(self.endpoints.ravel(), weights.repeat(2), len(self.coordinates))
        nodes = np.flatnonzero(self.hemispheres == hemisphere)
        nodes = nodes[find_top_indices(strengths[nodes], capacity)]
        if not len(nodes):
            return
        nodes = nodes[np.argsort(self.coordinates[nodes, 1], kind="stable")]
        max_width = panel.width / 2 - _LABEL_OFFSET_MM / mm_per_inch
        for max_lines in (2, 1):
            labels = [
                self.names.fit_label(region, panel.metrics, max_width, max_lines)
                for region in self.regions[nodes]
            ]
            heights = spacing * np.array([1 + 1.2 * ("\n" in label) for label in labels])
            if heights.sum() <= high - low:
                break
        gaps = (heights[1:] + heights[:-1]) / 2
        limits = low + heights[0] / 2, high + (spacing - heights[-1]) / 2
        positions = separate_positions(self.coordinates[nodes, 1], gaps, *limits)
        x, alignment = hemisphere * _LABEL_OFFSET_MM, "left" if hemisphere > 0 else "right"
        leaders = []
        for node, label, y in zip(nodes, labels, positions, strict=True):
            panel.draw_text(
                axes, x, y, label, transform=axes.transData, ha=alignment, linespacing=1
            )
            leaders.append(np.array([self.coordinates[node, :2], (x - 1.5 * hemisphere, y)]))
        draw_lines(axes, leaders, colors="0.45", linewidths=0.3, linestyles=":", zorder=2.5)


@fill_doc
def plot_connectome(
    brain: BrainMap,
    *,
    top: int | None = 30,
    by: Grouping | None = None,
    part: Part | None = None,
    **options: Unpack[PlotOptions],
) -> Figure:
    """Draw the strongest edges of an edge map on a glass brain, with each node in its region.

    Colour and width show an edge's value, and a node's size its number of drawn edges. Nodes are
    labelled, the most strongly connected first if not all labels fit. Zero-valued edges and
    self-connections are not drawn. Directed edges are arrows. With `significant`, significant edges
    are selected first and the others are dashed. The atlas must be in MNI space.

    Parameters
    ----------
    %(brain)s
    top : int or None, default=30
        The maximum number of edges; None draws all.
    by : str or list of str, optional
        The grouping that colours the nodes: by default the networks, or else lobes or hemispheres.
    %(figure_part)s
    %(options)s

    Returns
    -------
    %(figure)s

    Examples
    --------
    %(edge_example)s
    >>> figure = neuro.plot_connectome(brain, top=10)
    """
    return render_figure(prepare_connectome(brain, options, top=top, by=by, part=part), options)


def prepare_connectome(
    brain: BrainMap,
    options: PlotOptions,
    *,
    top: int | None = 30,
    by: Grouping | None = None,
    part: Part | None = None,
) -> PlotSpec:
    space = check_map(brain).space
    edge_list = space.get_edge_list("plot_connectome")
    check_mni_space(brain, "plot_connectome")
    source = MapData.from_options(brain, part, options)
    marks, is_loop = source.significance.mark_features(), edge_list.source == edge_list.target
    values = select_part(space, "edges", source.part, brain.values)
    drawable_values = np.where(is_loop, 0, values)
    edges, notes = select_lines(drawable_values, np.abs(values), marks, top, "edge", options)
    region_pairs = np.column_stack([edge_list.source[edges], edge_list.target[edges]])
    nodes, endpoints = np.unique(region_pairs, return_inverse=True)
    atlas = space.get_atlas()
    groups = GroupColors(atlas.regions, by)
    coordinates = atlas.compute_nodes(nodes)
    regions, x = atlas.regions.iloc[nodes], coordinates[:, 0]
    hemispheres = regions["hemisphere"].map({"L": -1, "R": 1}).to_numpy(float)
    graph = _Graph(
        coordinates=coordinates,
        hemispheres=np.where(np.isnan(hemispheres), np.where(x > 0, 1, -1), hemispheres),
        names=LabelSet(strip_hemispheres(atlas.regions)),
        regions=nodes,
        colors=groups.get_colors(nodes),
        endpoints=endpoints.reshape(region_pairs.shape),
        values=values[edges],
        is_solid=marks.mask[edges] | (not source.has_marks),
        directed=edge_list.directed,
    )

    if values[is_loop].any():
        notes.append("Self-connections not drawn")
    if (np.abs(x - regions["x"].to_numpy()) > _BILATERAL_OFFSET_MM).any():
        notes.append("Bilateral regions shown on one side")  # else the effect looks lateralized
    data = ColorData.from_map(brain, "edges", source.part, graph.values)
    legend, key = groups.get_legend(nodes), source.create_key(LINE_MARKER, marks)
    return PlotSpec(data, graph.draw, _ASPECT, notes=notes, legend=legend, key=key)
