"""The figures that a map's space supports in a report, and the level that each one marks."""

import io
from collections.abc import Iterator

from neuro._io.images import ImageLike
from neuro._io.surfaces import has_mesh
from neuro._plotting.chart import Chart, prepare_chart
from neuro._plotting.layout.colors import ColorData
from neuro._plotting.layout.figure import PlotOptions, render_figure
from neuro._plotting.layout.panel import PlotSpec
from neuro._plotting.map_data import CellData
from neuro._plotting.maps import prepare_plot
from neuro._report.findings import find_level_groups
from neuro._report.pages import encode_base64
from neuro._report.sources import ReportedMap
from neuro._report.viewer import create_viewer_data
from neuro._spaces.aggregation import Part
from neuro._spaces.base import BaseSpace
from neuro._spaces.levels import Groups
from neuro._spaces.significance import FWE_CRITERION, Significance, is_significant

HEADINGS = {
    "viewer": "Viewer",
    "surface": "Cortical surface",
    "connectome": "Connectome",
    "circle": "Circle",
    "volume": "Slices",
    "glass": "Glass brain",
    "blocks": "Blocks",
}
_CLUSTER_FIGURES = ("connectome", "circle", "volume", "surface")  # in order of preference
_FONT_SIZE = 8  # the largest that journals allow, since the figures are small on a screen


def render_chart(chart: Chart, title: str) -> str:
    """Return the PNG of a study's or its deletion curves' ``plot``, in base 64."""
    return _render_png(prepare_chart(chart), {"title": title})


def render_figures(
    item: ReportedMap, options: PlotOptions, part: Part | None, bg_img: ImageLike | None
) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield the heading and the content of each figure's card."""
    brain = item.brain
    for heading, figure_type, marks in _plan_figures(item):
        plot_options: PlotOptions = {**options, "title": item.title}
        if options.get("significant") is None:
            plot_options["significant"] = marks
        if figure_type == "viewer":
            plot_options = _drop_invalid_vmin(plot_options, CellData(brain, part).color_data)
            yield heading, {"viewer": create_viewer_data(brain, part, bg_img, plot_options)}
            continue
        spec = prepare_plot(figure_type, brain, {**plot_options, "part": part, "bg_img": bg_img})
        yield heading, {"png": _render_png(spec, _drop_invalid_vmin(plot_options, spec.color_data))}


def _plan_figures(item: ReportedMap) -> list[tuple[str, str, object]]:
    """Return each figure's heading and type, and the test of the level that it draws, if any."""
    space, test = item.brain.space, item.test
    figure_types = _list_figure_types(space)
    marks: dict[str, object] = dict.fromkeys(figure_types, test)
    extra_figures: list[tuple[str, str, object]] = []
    for groups, significance in _read_levels(item):
        if groups.by is None:
            if suitable := [key for key in _CLUSTER_FIGURES if key in figure_types]:
                extra_figures.append((f"Map of {significance.unit}", suitable[0], significance))
        elif groups.by == "region" and space.edge_list is not None:
            marks |= dict.fromkeys(("viewer", "surface", "volume", "glass"), significance)
        elif groups.by == "region":
            extra_figures += [("Means by region", "blocks", significance)] * space.is_dense
        elif marks["blocks"] is test:  # the first grouping
            marks |= dict.fromkeys(("circle", "blocks"), significance)
        else:
            extra_figures.append((f"Means by {groups.names.name}", "blocks", significance))
    return [(HEADINGS[key], key, marks[key]) for key in figure_types] + extra_figures


def _read_levels(item: ReportedMap) -> Iterator[tuple[Groups, Significance]]:
    """Yield the groups and the significant ones of each tested level that the space defines."""
    space, test = item.brain.space, item.test
    if test is None:
        return
    for level, table in test.levels.items():
        if (groups := find_level_groups(space, test, level)) is not None:
            mask = is_significant(table["p_fwe"])
            yield groups, Significance.from_groups(space, groups, mask, FWE_CRITERION)


def _list_figure_types(space: BaseSpace) -> list[str]:
    """Return the keys of ``HEADINGS`` that the geometry of ``space`` supports."""
    surface, in_mni, has_edges = space.get_cell_surface(), space.is_in_mni(), bool(space.edge_list)
    has_mni_volume = space.has_volume() and in_mni
    is_supported = {
        "viewer": space.has_volume(),
        "volume": space.has_volume(),
        "glass": has_mni_volume,
        "surface": has_mni_volume if surface is None else has_mesh(surface.mesh),
        "blocks": space.atlas is not None,
        "circle": has_edges,
        "connectome": has_edges and in_mni and space.get_atlas().has_centroids().all(),
    }
    return [figure_type for figure_type, supported in is_supported.items() if supported]


def list_notes(space: BaseSpace) -> list[str]:
    """Describe ``space`` for the methods section, with the reason for each missing figure."""
    notes = [space.describe_features()]
    if space.atlas is not None:
        notes.append("; ".join([f"Atlas: {space.atlas.name}", *space.atlas.history]))
    surface = space.get_cell_surface()
    if not space.has_volume():
        missing = "slices, glass brain or surface" if surface is None else "slices or glass brain"
        notes.append(f"The map has no volume, so there are no {missing}.")
    if surface is not None and not has_mesh(surface.mesh):
        notes.append(f"The {surface.mesh} mesh was not available, so the surface is not drawn.")
    if not space.is_in_mni():
        notes.append(
            "The map does not seem to be in MNI space, so it is not drawn on an MNI brain."
        )
    return notes


def _render_png(spec: PlotSpec, options: PlotOptions) -> str:
    buffer = io.BytesIO()
    figure = render_figure(spec, options | {"fontsize": _FONT_SIZE}, use_pyplot=False)
    figure.savefig(buffer, format="png", dpi=300, pil_kwargs={"compress_level": 3})
    return encode_base64(buffer.getvalue())


def _drop_invalid_vmin(options: PlotOptions, color_data: ColorData) -> PlotOptions:
    """Drop a vmin that is invalid for this figure, as edges and their means differ in scale."""
    vmin = options.get("vmin")
    if vmin is not None and vmin >= 0 and (color_data.is_signed or vmin >= color_data.max_abs):
        return options | {"vmin": None}
    return options
