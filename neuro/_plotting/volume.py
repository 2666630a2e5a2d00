"""Figures of a map's volume: slices, and projections on a glass brain."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Literal, Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.path import Path

from neuro._docstrings import fill_doc
from neuro._geometry.grid import CanonicalVolume
from neuro._io.images import ImageLike
from neuro._messages import check_choice, check_count
from neuro._plotting.layout.colors import format_number
from neuro._plotting.layout.figure import PlotOptions, render_figure
from neuro._plotting.layout.panel import (
    OUTLINE_WIDTH,
    Panel,
    PlotSpec,
    draw_image,
    draw_mask_outline,
    draw_paths,
)
from neuro._plotting.map_data import CellData, VolumeData, check_mni_space
from neuro._spaces.aggregation import Part
from neuro._spaces.brain_map import BrainMap

_CAPTION_LINES = 1.4
_MAX_SLICE_HEIGHT = 0.76  # fraction of the panel's width

# The next three are indexed by projection axis. Boxes are fractions of the panel's width.
_GLASS_LIMITS_MM = np.array([[-82, 82], [-114, 80], [-76, 90]])
_GLASS_VIEWS = (("sagittal", "PA"), ("coronal", "LR"), ("axial", "LR"))
_GLASS_BOXES = np.array([[0, 0.37, 0.43, 0.36], [0, 0, 0.43, 0.36], [0.43, 0.02, 0.57, 0.67]])
_GLASS_ASPECT = 0.735
_GLASS_TOP_FRACTION = 0.1  # of the regions of a dense edge map


@fill_doc
def plot_volume(
    brain: BrainMap,
    *,
    part: Part | None = None,
    cuts: int | Sequence[float] = 6,
    direction: Literal["x", "y", "z"] | None = None,
    bg_img: ImageLike | None = None,
    **options: Unpack[PlotOptions],
) -> Figure:
    """Draw slices through the largest absolute values of a map, with left on the left.

    Parameters
    ----------
    %(brain)s
    %(figure_part)s
    cuts : int or list of float, default=6
        The number of slices to select, or their coordinates in mm (nilearn's ``cut_coords``).
    direction : {"x", "y", "z"}, optional
        The axis perpendicular to the slices (nilearn's ``display_mode``). The default is ``"z"``,
        unless the image is a thin slab along another axis.
    %(bg_img)s
    %(options)s

    Returns
    -------
    %(figure)s

    Examples
    --------
    %(region_example)s
    >>> figure = neuro.plot_volume(brain, cuts=[-20, 4, 40], title="Three slices")
    """
    spec = prepare_volume(brain, options, part=part, cuts=cuts, direction=direction, bg_img=bg_img)
    return render_figure(spec, options)


def prepare_volume(
    brain: BrainMap,
    options: PlotOptions,
    *,
    part: Part | None = None,
    cuts: int | Sequence[float] = 6,
    direction: Literal["x", "y", "z"] | None = None,
    bg_img: ImageLike | None = None,
) -> PlotSpec:
    check_choice("direction", direction, (None, "x", "y", "z"))
    data = VolumeData.from_options(brain, part, options)
    axis = _get_default_axis(data.labels) if direction is None else "xyz".index(direction)
    coordinates = _resolve_cuts(data, axis, cuts)
    background = data.load_background(bg_img)
    map_bounds = np.delete(data.labels.get_bounds(), axis, 0)
    background_bounds = np.delete(background.get_bounds(), axis, 0)
    limits = _compute_view_limits(map_bounds, background_bounds)
    column_count = 2 if len(coordinates) == 4 else min(len(coordinates), 3)
    row_count = math.ceil(len(coordinates) / column_count)
    row_aspect = min(np.ptp(limits[1]) / np.ptp(limits[0]) / column_count, _MAX_SLICE_HEIGHT)

    def draw_slices(panel: Panel) -> None:
        width, height = panel.width / column_count, panel.width * row_aspect
        row_spacing = panel.body_height / row_count
        for index, coordinate in enumerate(coordinates):
            row, column = divmod(index, column_count)
            name = f"{'xyz'[axis]} = {format_number(round(coordinate, 1), 4)} mm"
            box = (column * width, panel.body_height - row * row_spacing - height, width, height)
            axes = panel.add_view(box, limits, name)
            image = np.ma.masked_equal(background.get_slice(axis, coordinate).T, 0)
            draw_image(axes, image, background_bounds, "nearest", cmap="gray", vmin=0, vmax=1)
            labels = data.labels.get_slice(axis, coordinate)
            values = data.shown_values[labels]
            panel.draw_values(axes, values, map_bounds)
            # Pale colours need a rim against a white background.
            rim = labels > 0 if data.is_dense else panel.scale.is_visible(values)
            draw_mask_outline(axes, rim, map_bounds, 0.3 if data.is_dense else 0.15, "rim", "0.45")
            linewidth = 0.7 * OUTLINE_WIDTH * panel.stroke_scale
            draw_mask_outline(axes, data.outline_groups[labels], map_bounds, linewidth)
            panel.draw_orientation_labels(axes, "PA" if axis == 0 else "LR")
            if axis == 0 and coordinate and data.is_in_mni:  # else x = 0 may not be the midline
                name += " (L)" if coordinate < 0 else " (R)"
            if panel.metrics.measure_width(name) > width:
                name = name.replace(" mm", "")
            panel.draw_text(axes, 0.5, -0.01, name, va="top")

    text_lines = row_count * _CAPTION_LINES
    return PlotSpec(data.color_data, draw_slices, row_count * row_aspect, text_lines, key=data.key)


def _compute_view_limits(map_bounds: np.ndarray, background_bounds: np.ndarray) -> np.ndarray:
    """Return x and y ranges that contain both images, with a margin for orientation labels."""
    bounds = np.hstack([map_bounds, background_bounds])
    limits = np.column_stack([bounds.min(1), bounds.max(1)])
    return limits + np.ptp(limits) * np.array([[-0.03, 0.03], [-0.003, 0.047]])


def _get_default_axis(volume: CanonicalVolume) -> int:
    """Return the z axis, unless ``volume`` is a thin slab along another axis."""
    extents = np.ptp(volume.get_bounds(), axis=1)
    return int(extents.argmin()) if extents.min() < extents[2] / 4 else 2


def _resolve_cuts(data: VolumeData, axis: int, cuts: int | Sequence[float]) -> np.ndarray:
    """Convert ``cuts`` to slice coordinates in millimetres."""
    if not isinstance(cuts, Sequence | np.ndarray):
        check_count("cuts", cuts)
        indices = select_slices(data.labels, data, axis, cuts)
        return data.labels.get_axis_coordinates(axis)[indices]
    coordinates = np.asarray(cuts, float)
    low, high = data.labels.get_bounds()[axis]
    if not coordinates.size or not ((low <= coordinates) & (coordinates <= high)).all():
        raise ValueError(
            f"cuts must be within the map's bounds, {low:g} to {high:g} mm; got {list(cuts)}."
        )
    return coordinates


def select_slices(volume: CanonicalVolume, cells: CellData, axis: int, max_count: int) -> list[int]:
    """Return the indices of slices through the significant cells, then the largest values.

    If fewer than ``max_count`` slices cover all nonzero cells, the rest bisect the largest gaps.
    """
    planes = np.moveaxis(volume.data, axis, 0)
    count = min(max_count, len(planes))
    slice_indices, *in_plane_indices = np.nonzero(planes)
    labels = planes[slice_indices, *in_plane_indices]  # (labelled voxels,)
    magnitudes = np.abs(np.nan_to_num(cells.shown_values))
    priorities = (magnitudes + cells.color_data.max_abs * cells.significant)[labels]
    suppression_radius = len(planes) // (3 * count)
    selected: list[int] = []
    while len(selected) < count and priorities.any():
        areas = np.bincount(slice_indices[labels == labels[priorities.argmax()]])
        selected.append(int(areas.argmax()))
        if cells.is_dense:  # adjacent slices would show the same cluster
            priorities[np.abs(slice_indices - selected[-1]) <= suppression_radius] = 0
        else:
            priorities[np.isin(labels, labels[slice_indices == selected[-1]])] = 0
    while len(selected) < count:
        distances = np.abs(np.arange(len(planes))[:, None] - [-1, len(planes), *selected]).min(1)
        selected.append(int(distances.argmax()))
    return sorted(selected)


@fill_doc
def plot_glass(
    brain: BrainMap, *, part: Part | None = None, **options: Unpack[PlotOptions]
) -> Figure:
    """Draw a signed maximum intensity projection of a map on a glass brain.

    Each pixel shows the value of largest magnitude along its line of sight. For a dense edge map,
    only the top 10% of the regions and any significant ones are drawn, unless you pass `threshold`
    or `significant_only`. The map must be in MNI space.

    Parameters
    ----------
    %(brain)s
    %(figure_part)s
    %(options)s

    Returns
    -------
    %(figure)s

    Examples
    --------
    %(region_example)s
    >>> figure = neuro.plot_glass(brain, threshold=210)
    """
    return render_figure(prepare_glass(brain, options, part=part), options)


def prepare_glass(brain: BrainMap, options: PlotOptions, *, part: Part | None = None) -> PlotSpec:
    check_mni_space(brain, "plot_glass")
    data = VolumeData.from_options(brain, part, options)
    cell_values, notes = data.shown_values, []
    is_selected_by_user = options.get("threshold") is not None or data.significant_only
    if data.color_data.is_dense_mean and not is_selected_by_user:
        # Every line of sight crosses some region with a large mean, which would fill the brain.
        magnitudes = np.abs(cell_values)
        is_strongest = magnitudes >= np.quantile(magnitudes[1:], 1 - _GLASS_TOP_FRACTION)
        cell_values = np.where(is_strongest | data.significant, cell_values, np.nan)
        notes = [f"Strongest {is_strongest[1:].mean():.0%} of regions"]
        notes[0] += ", and those outlined" * bool((data.significant & ~is_strongest).any())
    values, is_outlined = cell_values[data.labels.data], (data.outline_groups > 0)[data.labels.data]

    def draw_projections(panel: Panel) -> None:
        for axis, box in enumerate(_GLASS_BOXES * panel.width):
            axes = add_glass_view(panel, axis, box)
            maxima: np.ndarray = np.fmax.reduce(values, axis)
            minima: np.ndarray = np.fmin.reduce(values, axis)
            bounds = np.delete(data.labels.get_bounds(), axis, 0)
            panel.draw_values(axes, np.where(maxima >= -minima, maxima, minima), bounds)
            linewidth = OUTLINE_WIDTH * panel.stroke_scale
            draw_mask_outline(axes, is_outlined.any(axis), bounds, linewidth)

    return PlotSpec(data.color_data, draw_projections, _GLASS_ASPECT, notes=notes, key=data.key)


def add_glass_view(panel: Panel, axis: int, box: Sequence[float]) -> Axes:
    """Add axes with the outline of the brain, projected along ``axis``."""
    name, letters = _GLASS_VIEWS[axis]
    axes = panel.add_view(box, np.delete(_GLASS_LIMITS_MM, axis, 0), name)
    paths, relative_widths = _load_brain_outline("xyz"[axis])
    colors = [(0, 0, 0, 0.15 + 0.4 * width) for width in relative_widths]
    draw_paths(axes, paths, colors, 0.6 * relative_widths * panel.stroke_scale, zorder=2)
    panel.draw_orientation_labels(axes, letters)
    return axes


@cache
def _load_brain_outline(direction: str) -> tuple[list[Path], np.ndarray]:
    """Return nilearn's glass brain paths in millimetres, and their line widths scaled to 1."""
    from nilearn.plotting.glass_brain import plot_brain_schematics

    axes = Figure().add_subplot()
    plot_brain_schematics(axes, direction)
    paths = [
        patch.get_path().transformed(patch.get_transform() - axes.transData)
        for patch in axes.patches
    ]
    widths = np.array([patch.get_linewidth() for patch in axes.patches])
    return paths, widths / widths.max()
