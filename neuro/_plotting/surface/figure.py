"""The surface figure: a map on the inflated cortex, above subcortical slices."""

import math
from collections.abc import Sequence
from typing import Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from neuro._docstrings import fill_doc
from neuro._geometry.mni import load_mni_template
from neuro._io.surfaces import MeshLike
from neuro._messages import check_choice, check_count, format_list
from neuro._plotting.layout.colors import HIDDEN_GRAY, ColorScale, format_number
from neuro._plotting.layout.figure import PlotOptions, render_figure
from neuro._plotting.layout.panel import (
    NOTE_COLOR,
    OUTLINE_WIDTH,
    Panel,
    PlotSpec,
    draw_image,
    draw_lines,
    draw_segments,
)
from neuro._plotting.map_data import CellData, check_mni_space
from neuro._plotting.surface.rendering import SHADE_COUNT, RenderedView
from neuro._plotting.surface.views import (
    CAMERAS,
    View,
    load_cortex,
    render_hemisphere,
    render_subcortex,
)
from neuro._spaces.aggregation import Part
from neuro._spaces.brain_map import BrainMap, check_map

_DEFAULT_VIEWS: tuple[View, ...] = ("lateral", "medial")
_MAX_DARKENING = 0.17  # fraction by which shading may darken a colour
_GAP = 0.012  # between views; this and the next two are fractions of the panel's width
_HEMISPHERE_WIDTH = (1 - _GAP) / 2
_MAX_SLICE_WIDTH = 0.25
_MAX_SLICES_PER_ROW = 7
_CAPTION_LINES = 1.1


@fill_doc
def plot_surface(
    brain: BrainMap,
    *,
    views: View | Sequence[View] = _DEFAULT_VIEWS,
    mesh: MeshLike | None = None,
    part: Part | None = None,
    **options: Unpack[PlotOptions],
) -> Figure:
    """Draw a map on the inflated cortex, above slices through the subcortex and cerebellum.

    The atlas's surface labels are used if it has any. Otherwise its volume, which must be in MNI
    space, is sampled onto the cortex, and its subcortical regions are drawn in the slices.

    Parameters
    ----------
    %(brain)s
    views : str or list of str, default=("lateral", "medial")
        Any of ``"lateral"``, ``"medial"``, ``"dorsal"`` and ``"ventral"``, each drawn as a row.
    mesh : str, path-like or pair of path-like, optional
        ``"fsaverage5"``, ``"fs_LR_32k"``, a directory of fs_LR files, or your own left and right
        surfaces (nilearn's ``surf_mesh``). The default is the mesh of the labels, and fsaverage5
        for a volume.
    %(figure_part)s
    %(options)s

    Returns
    -------
    %(figure)s

    Examples
    --------
    %(region_example)s
    >>> figure = neuro.plot_surface(brain, views="lateral")
    """
    spec = prepare_surface(brain, options, views=views, mesh=mesh, part=part)
    return render_figure(spec, options)


def prepare_surface(
    brain: BrainMap,
    options: PlotOptions,
    *,
    views: View | Sequence[View] = _DEFAULT_VIEWS,
    mesh: MeshLike | None = None,
    part: Part | None = None,
) -> PlotSpec:
    names: list[View] = [views] if isinstance(views, str) else list(views)
    check_count("The number of views", len(names))
    for name in names:
        check_choice("views", name, CAMERAS)
    space = check_map(brain).space
    if space.get_cell_surface() is None:
        check_mni_space(brain, "plot_surface")
    cells = CellData.from_options(brain, part, options)
    cortex = load_cortex(space, mesh)
    rows = {name: [render_hemisphere(cortex, index, name) for index in (0, 1)] for name in names}
    mask = space.get_cell_volume() if space.has_volume() else None
    slices = render_subcortex(cortex.subcortical, cells, mask)
    hemisphere_grid, slice_grid = _HemisphereGrid(rows), _SliceGrid(slices)

    def draw_grids(panel: Panel) -> None:
        hemisphere_grid.draw(panel, cells)
        slice_grid.draw(panel, cells)

    all_views = [view for row in rows.values() for view in row] + list(slices.values())
    return PlotSpec(
        cells.color_data,
        draw_grids,
        aspect=hemisphere_grid.aspect + slice_grid.aspect,
        text_lines=hemisphere_grid.text_lines + slice_grid.text_lines,
        notes=_format_hidden_regions(brain, cells, all_views),
        key=cells.key,
    )


class _HemisphereGrid:
    """Rows of a left and a right hemisphere, all at the same scale."""

    def __init__(self, rows: dict[View, list[RenderedView]]) -> None:
        self._rows = rows
        extents = np.array([[np.ptp(view.bounds, axis=1) for view in row] for row in rows.values()])
        self._extents = extents.max(axis=1)  # (rows, 2): width and height in millimetres
        self._extents[:, 0] = self._extents[:, 0].max()
        self._heights = _HEMISPHERE_WIDTH * self._extents[:, 1] / self._extents[:, 0]
        self.aspect = float(np.sum(self._heights + _GAP))
        # Dorsal and ventral views look alike, so they have a caption.
        self.text_lines = sum(name not in _DEFAULT_VIEWS for name in rows)

    def draw(self, panel: Panel, cells: CellData) -> None:
        top = panel.body_height
        for (name, row), extent, height in zip(
            self._rows.items(), self._extents, self._heights * panel.width, strict=True
        ):
            if name not in _DEFAULT_VIEWS:
                caption = name.capitalize()
                panel.draw_panel_text(panel.width / 2, top, caption, va="top", color=NOTE_COLOR)
                top -= panel.line_height
            top -= height
            for column, (hemisphere, view) in enumerate(zip(("left", "right"), row, strict=True)):
                left = column * (_HEMISPHERE_WIDTH + _GAP) * panel.width
                limits = view.bounds.mean(1)[:, None] + np.outer(extent, [-0.5, 0.5])
                box = (left, top, _HEMISPHERE_WIDTH * panel.width, height)
                axes = panel.add_view(box, limits, f"{hemisphere} {name}")
                _draw_view(panel, axes, view, cells, is_cortex=True)
                draw_lines(axes, view.silhouette, colors="0.25", lw=0.35 * panel.stroke_scale)
            top -= _GAP * panel.width
        panel.draw_panel_text(0, panel.body_height, "L", ha="left", va="top")
        panel.draw_panel_text(panel.width, panel.body_height, "R", ha="right", va="top")


class _SliceGrid:
    """Rows of axial slices over a low-contrast MNI template."""

    def __init__(self, slices: dict[float, RenderedView]) -> None:
        self._slices = slices
        self._row_count = math.ceil(len(slices) / _MAX_SLICES_PER_ROW)
        self._column_count = math.ceil(len(slices) / max(self._row_count, 1))
        self._width = min(1 / max(self._column_count, 1), _MAX_SLICE_WIDTH)
        shapes = [view.labels.shape for view in slices.values()]
        max_aspect = max((min(rows / columns, 1.3) for rows, columns in shapes), default=0)
        self._height = (self._width - _GAP) * max_aspect
        self.aspect = self._row_count * (self._height + _GAP / 2)
        self.text_lines = self._row_count * _CAPTION_LINES

    def draw(self, panel: Panel, cells: CellData) -> None:
        width, height = self._width * panel.width, self._height * panel.width
        gap = _GAP * panel.width
        caption_height = _CAPTION_LINES * panel.line_height
        row_spacing = height + gap / 2 + caption_height
        margin = (panel.width - self._column_count * width + gap) / 2
        fits_full_caption = panel.metrics.measure_width("z = −00") < width
        for index, (z, view) in enumerate(self._slices.items()):
            row, column = divmod(index, self._column_count)
            bottom = (self._row_count - 1 - row) * row_spacing + caption_height
            z_text = format_number(round(z), 4)
            box = (margin + column * width, bottom, width - gap, height)
            axes = panel.add_view(box, view.bounds, f"z = {z_text} mm")
            _draw_template_slice(axes, z)
            _draw_view(panel, axes, view, cells, is_cortex=False)
            caption = f"z = {z_text}" if fits_full_caption else z_text if index else f"z={z_text}"
            panel.draw_text(axes, 0.5, -0.03, caption, va="top", color=NOTE_COLOR)


def _draw_template_slice(axes: Axes, z: float) -> None:
    template = load_mni_template()
    plane = template.get_slice(2, z).T
    gray = np.where(plane > 0, 255 * np.clip(0.62 + 0.42 * plane, 0, 1), 255).astype(np.uint8)
    draw_image(axes, np.dstack([gray] * 3), template.get_bounds()[:2], "none")


def colorize_view(
    view: RenderedView, cells: CellData, scale: ColorScale, is_cortex: bool
) -> np.ndarray:
    """Return ``view`` as a uint8 RGBA image of shape (rows, columns, 4)."""
    is_visible = scale.is_visible(cells.shown_values)
    # One row per label. The last row is transparent, for label -1 (outside the mesh).
    palette = np.zeros((len(is_visible) + 1, 4), np.uint8)
    palette[:-1, :3] = round(255 * HIDDEN_GRAY)
    palette[:-1, 3] = 255 * is_cortex
    palette[1:-1, 3] = 255 * (is_cortex or not cells.is_dense)
    palette[:-1][is_visible] = (255 * scale.to_rgba(cells.values[is_visible])).round()
    image = palette.take(view.labels, axis=0)
    if is_cortex:  # multiply by the brightness, in fixed point with 8 fractional bits
        levels = (256 * (1 - _MAX_DARKENING * np.linspace(0, 1, SHADE_COUNT))).astype(np.uint16)
        brightness = levels.take(view.shades)
        for channel in range(3):
            image[..., channel] = image[..., channel] * brightness >> 8
    return image


def _draw_view(
    panel: Panel, axes: Axes, view: RenderedView, cells: CellData, is_cortex: bool
) -> None:
    """Draw the coloured cells, the region boundaries and the outline of the significant cells."""
    image = colorize_view(view, cells, panel.scale, is_cortex)
    draw_image(axes, image, view.bounds, "none", gid="map")
    if not cells.is_dense:
        segments = view.compute_boundaries(np.arange(len(cells.values)))
        draw_segments(axes, segments, "0.3", 0.22 * panel.stroke_scale, "borders")
    if cells.outline_groups.any():
        segments = view.compute_boundaries(cells.outline_groups)
        linewidth = OUTLINE_WIDTH * panel.stroke_scale
        if is_cortex and not cells.is_dense:  # black alone has no contrast on dark colours
            draw_segments(axes, segments, "white", 1.5 * linewidth, "halo")
        else:
            linewidth *= 0.55  # the full width would cover a small structure
        draw_segments(axes, segments, "black", linewidth, "significant")


def _format_hidden_regions(
    brain: BrainMap, cells: CellData, views: list[RenderedView]
) -> list[str]:
    """Return a note that names the nonzero or significant regions in none of ``views``."""
    if cells.is_dense:
        return []
    is_hidden = (np.abs(cells.shown_values) > 0) | cells.significant
    for view in views:
        is_hidden[view.visible_labels] = False
    indices = np.flatnonzero(is_hidden[1:])
    indices = indices[np.argsort(-np.abs(cells.values[1:][indices]), kind="stable")]
    names = brain.space.get_atlas().regions["name"].iloc[indices]
    return [f"Not in view: {format_list(names, 2)}"] if len(indices) else []
