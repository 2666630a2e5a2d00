"""Multi-panel journal figures of several maps."""

import inspect
import math
import string
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, cast

import numpy as np
from matplotlib.figure import Figure

from neuro._docstrings import fill_doc
from neuro._messages import check_choice, check_count, format_list
from neuro._plotting.blocks import prepare_blocks
from neuro._plotting.chart import Chart, is_chart, prepare_chart
from neuro._plotting.edges.circle import prepare_circle
from neuro._plotting.edges.connectome import prepare_connectome
from neuro._plotting.layout.colors import NO_COLOR_DATA, ColorData
from neuro._plotting.layout.figure import (
    MARGIN,
    PlotOptions,
    check_options,
    compute_header_height,
    create_figure,
    create_scale,
    draw_panel,
)
from neuro._plotting.layout.key import format_key
from neuro._plotting.layout.panel import Panel, PlotSpec
from neuro._plotting.layout.text import TextMetrics
from neuro._plotting.surface.figure import prepare_surface
from neuro._plotting.volume import prepare_glass, prepare_volume
from neuro._spaces.brain_map import BrainMap
from neuro._spaces.space import Space

PlotKind: TypeAlias = Literal["surface", "volume", "glass", "connectome", "circle", "blocks"]

_SPEC_FACTORIES: dict[str, Callable[..., PlotSpec]] = {
    "surface": prepare_surface,
    "volume": prepare_volume,
    "glass": prepare_glass,
    "connectome": prepare_connectome,
    "circle": prepare_circle,
    "blocks": prepare_blocks,
}
_COLORBAR_OPTIONS = ("label", "cmap", "vmin", "vmax", "threshold")
_MARK_OPTIONS = ("significant", "significant_only")
_MM_PER_INCH = 25.4
_GUTTER = 0.12  # inches between panels
_MIN_PANEL_WIDTH_MM, _MAX_FIGURE_WIDTH_MM = 38, 1500


class HasMethods(Protocol):
    """A study or a comparison."""

    @property
    def importance(self) -> Mapping[str, object]: ...


class _GridItem(NamedTuple):
    panel: Panel
    title: str = ""
    letter: str = ""


@fill_doc
def plot_maps(
    maps: Mapping[str, BrainMap | Chart] | HasMethods,
    kind: PlotKind | Mapping[str, PlotKind] = "surface",
    *,
    space: Space | None = None,
    width: float = 183,
    columns: int | None = None,
    colorbar: Literal["separate", "shared"] = "separate",
    letters: str = string.ascii_lowercase,
    fontsize: float | None = None,
    **options: object,
) -> Figure:
    """Draw several maps and charts as one figure, at its printed size and with one font size.

    One note below the panels explains the signs and the significance marks.

    Parameters
    ----------
    maps : dict, Study or Comparison
        A dict's keys are the panel titles. A value is a `BrainMap`, or any object with a
        ``plot(ax=...)`` method, such as a study or its deletion curves. A study by itself gives one
        panel per method, as ``space.map(study, method)`` does, marked by that method's test.
    kind : str or dict, default="surface"
        ``"surface"``, ``"volume"``, ``"glass"``, ``"connectome"``, ``"circle"`` or ``"blocks"``,
        for `plot_surface`, `plot_volume` and so on.
    %(space)s
    width : float, default=183
        The figure width in millimetres: 89 for one journal column, and 183 for two.
    columns : int, optional
        The number of panels per row. The default is up to three at 183 mm, and one or two at 89 mm.
    colorbar : {"separate", "shared"}, default="separate"
        One colour scale per map, or one for all, which suits maps in the same units.
    letters : str, default="abcdefghijklmnopqrstuvwxyz"
        The panel letters, such as ``"ABCD"``, or ``""`` for none.
    fontsize : float, optional
        In points. The default is 7, or down to 5 if the panels are narrow.
    **options : dict
        The options of the plotting function for `kind`, such as `part`, `threshold`, `significant`
        or `views`. Any of them, and `kind`, may be a dict keyed by map name.

    Returns
    -------
    PrintFigure
        The figure, at its printed size.

    Examples
    --------
    %(edge_example)s
    >>> maps = {"Planted": brain, "One scan": scans.space.map(scans.X[0])}
    >>> figure = neuro.plot_maps(maps, kind="circle", by="network")
    """
    titles = getattr(maps, "titles", {})
    if tests := getattr(maps, "tests", None):
        options.setdefault("significant", tests)
    contents = _collect_contents(maps, space)
    check_choice("colorbar", colorbar, ("separate", "shared"))
    if letters and len(letters) < len(contents):
        raise ValueError(
            f"letters must have a letter for each of {len(contents)} maps; got {letters!r}."
        )
    columns = _resolve_column_count(len(contents), width, columns)
    figure_width = width / _MM_PER_INCH
    panel_width = (figure_width - 2 * MARGIN - (columns - 1) * _GUTTER) / columns
    metrics = TextMetrics.from_panel_width(panel_width, fontsize)

    options_per_map = broadcast_options(contents, {"kind": kind, **options})
    kinds = [str(map_options.pop("kind", "surface")) for map_options in options_per_map]
    kind_options = [name for map_kind in kinds for name in _get_kind_options(map_kind)]
    check_options(options, dict.fromkeys([*_COLORBAR_OPTIONS, *_MARK_OPTIONS, *kind_options]))
    specs = [
        prepare_chart(item) if is_chart(item) else prepare_plot(map_kind, item, map_options)
        for item, map_kind, map_options in zip(
            contents.values(), kinds, options_per_map, strict=True
        )
    ]

    def create_panel(spec: PlotSpec, options: Mapping[str, object], width: float) -> Panel:
        """Create a panel with its own scale, and a colour bar unless it has no caption."""
        options = options if spec.color_data.caption else {}
        scale = create_scale(spec.color_data, cast(PlotOptions, options))
        label = str(options.get("label") or spec.color_data.caption)
        return Panel(spec, scale, metrics, width, label)

    def create_footer(data: ColorData, notes: list[str]) -> Panel:
        spec = PlotSpec(data, lambda panel: None, aspect=0, notes=notes)
        return create_panel(spec, options, figure_width - 2 * MARGIN)

    color_data = [spec.color_data for spec in specs if spec.color_data.caption]
    if colorbar == "shared" and color_data:
        if per_map := [n for n in _COLORBAR_OPTIONS if isinstance(options.get(n), Mapping)]:
            raise ValueError(
                f"colorbar='shared' requires a single value of {format_list(per_map)} for all "
                "maps; got a dict."
            )
        footers = [create_footer(ColorData.concatenate(color_data), [])]
        panels = [Panel(spec, footers[0].scale, metrics, panel_width, "") for spec in specs]
    else:
        footers = []
        panels = list(map(create_panel, specs, options_per_map, [panel_width] * len(specs)))

    names = [str(titles.get(name, name)) for name in contents]
    key = format_key(dict(zip(letters or names, (spec.key for spec in specs), strict=False)))
    if caution := getattr(maps, "caution", None):
        key.insert(0, caution.removesuffix("."))
    if key:
        footers.append(create_footer(NO_COLOR_DATA, key))
    items = list(map(_GridItem, panels, names, letters or [""] * len(names)))
    rows = [items[start : start + columns] for start in range(0, len(items), columns)]
    return _draw_grid(rows + [[_GridItem(footer)] for footer in footers], figure_width)


def _collect_contents(maps: object, space: Space | None) -> Mapping[str, Any]:
    """Return the map or chart of each panel, by name."""
    if isinstance(maps, Mapping) and maps:
        return maps
    methods = getattr(maps, "importance", None)
    if not isinstance(methods, Mapping):
        raise TypeError(
            "maps must be a dict such as {'BoCSoR': brain}, or the result of cross_explain or "
            f"compare; got {maps!r}."
        )
    if not isinstance(space, Space):
        raise TypeError(
            f"space must be the space of the {type(maps).__name__}'s features, such as an "
            f"EdgeSpace; got {type(space).__name__}."
        )
    return {method: space.map(cast(HasMethods, maps), method) for method in methods}


def prepare_plot(kind: str, brain: BrainMap, options: Mapping[str, object]) -> PlotSpec:
    """Prepare a plot of the given ``kind``, ignoring the options of other kinds."""
    kind_options = {name: options[name] for name in _get_kind_options(kind) if name in options}
    return _SPEC_FACTORIES[kind](brain, options, **kind_options)


def broadcast_options(
    maps: Mapping[str, object], options: Mapping[str, object]
) -> list[dict[str, object]]:
    """Return the options of each map. An option is a single value, or a dict keyed by map name."""
    options_per_map: dict[str, dict[str, object]] = {name: {} for name in maps}
    for option, value in options.items():
        values = value if isinstance(value, Mapping) else dict.fromkeys(maps, value)
        if unknown := [name for name in values if name not in maps]:
            raise ValueError(
                f"{option} is a dict, so its keys must be the maps' names, "
                f"{format_list(map(repr, maps))}; got {format_list(map(repr, unknown))}."
            )
        for name, map_value in values.items():
            options_per_map[name][option] = map_value
    return list(options_per_map.values())


def _get_kind_options(kind: str) -> list[str]:
    """Return the names of the options that are specific to ``kind``."""
    check_choice("kind", kind, _SPEC_FACTORIES)
    parameters = inspect.signature(_SPEC_FACTORIES[kind]).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def _resolve_column_count(map_count: int, width: float, columns: int | None) -> int:
    if not _MIN_PANEL_WIDTH_MM <= width <= _MAX_FIGURE_WIDTH_MM:
        raise ValueError(
            f"width must be {_MIN_PANEL_WIDTH_MM} to {_MAX_FIGURE_WIDTH_MM} millimetres, such as "
            f"89 or 183; got {width!r}."
        )
    max_columns = int(width // _MIN_PANEL_WIDTH_MM)
    if columns is None:
        row_count = math.ceil(map_count / (3 if width > 150 else 1 if map_count <= 2 else 2))
        return min(math.ceil(map_count / row_count), max_columns)
    check_count("columns", columns)
    if columns > max_columns:
        raise ValueError(
            f"columns must be at most {max_columns} for legible panels at width={width:g} mm; "
            f"got {columns}."
        )
    return columns


def _draw_grid(rows: list[list[_GridItem]], width: float) -> Figure:
    header_heights = [max(compute_header_height(*item) for item in row) for row in rows]
    row_heights = [max(item.panel.height for item in row) for row in rows]
    gaps = [_GUTTER / 2 * bool(row[0].title) for row in rows[1:]] + [0]
    height = sum(header_heights) + sum(row_heights) + sum(gaps)
    figure = create_figure((width, height))
    top = height
    for index, row in enumerate(rows):
        top -= header_heights[index]
        for column, (panel, title, letter) in enumerate(row):
            left = MARGIN + column * (panel.width + _GUTTER)
            box = np.array([left, top - panel.height, panel.width, panel.height])
            x, y, w, h = box / [width, height, width, height]
            draw_panel(panel, figure.add_axes((x, y, w, h)), title, letter)
        top -= row_heights[index] + gaps[index]
    return figure
