"""Each caption against what its figure draws, alone and as a panel of ``plot_maps``."""

import numpy as np
import pandas as pd
import pytest

import neuro
from tests.neuro.helpers import (
    KINDS,
    find_artist,
    get_colorbars,
    get_figure_text,
    get_map_artist,
    get_views,
    make_image,
    make_noise,
    make_single_edge_map,
    render_pixels,
)


@pytest.fixture(scope="module")
def small_space(sphere_atlas):
    return neuro.EdgeSpace(sphere_atlas.subset(range(1, 247, 7)), "tril")


def get_notes(figure):
    """Return the text of the first panel, without line breaks."""
    return " ".join(text.get_text() for text in figure.axes[0].texts)


def get_line_styles(figure, view):
    return [dashes is None for _, dashes in get_map_artist(get_views(figure)[view]).get_linestyle()]


@pytest.mark.parametrize("kind", KINDS)
def test_colorbar_shows_drawn_color_at_captioned_value(space, draw, kind):
    edge_count = {"connectome": 1, "circle": 24, "blocks": 24}.get(kind, 245)
    figure = draw(kind, make_single_edge_map(space, value=-2), part="signed")
    pixels, bar = render_pixels(figure)[::-1], get_colorbars(figure)[0]
    assert bar.get_xlabel().startswith("Importance" if edge_count == 1 else "Mean importance over")
    x, y = bar.transData.transform([-0.97 * 2 / edge_count, 0.5]).astype(int)
    left, bottom, right, top = figure.axes[0].bbox.extents.astype(int)
    body = pixels[max(bottom, y + 12) : top, left:right]
    assert pixels[y, x, 2] - pixels[y, x, 0] > 50
    assert np.count_nonzero(np.abs(body - pixels[y, x]).max(-1) <= 16) > 10


@pytest.mark.parametrize("part", ["abs", "signed", "negative"])
def test_glass_draws_captioned_fraction_of_regions(space, draw, part):
    brain = space.map(make_noise(space))
    means = brain.regions(part)["importance"]
    strongest = set(means[means.abs().nlargest(25).index])
    weakest = np.arange(246) == means.abs().argmin()
    significant = pd.Series(weakest, pd.Index(space.atlas.regions["name"], name="region"))
    for options, note, expected in (
        ({}, "Strongest 10% of regions", strongest),
        (
            {"significant": significant},
            "Strongest 10% of regions, and those outlined",
            strongest | set(means[weakest]),
        ),
    ):
        figure = draw("glass", brain, part=part, **options)
        views = [get_views(figure)[name] for name in ("sagittal", "coronal", "axial")]
        drawn = np.concatenate([get_map_artist(axes).get_array().compressed() for axes in views])
        assert set(drawn) == expected
        assert get_notes(figure).split(".")[0] == note


@pytest.mark.parametrize(
    ("significant", "options", "note", "expected"),
    [
        (None, {}, "Top 3 edges", [-6, 5, 4]),
        (None, {"top": 9}, "5 edges", [-6, 5, 4, 3, 2]),
        (None, {"threshold": 5}, "Top 2 edges", [-6, 5]),
        ([], {}, "Top 3 edges", [-6, 5, 4]),
        ([2], {}, "3 edges: 1 solid, and the top 2 of the rest", [2, -6, 5]),
        ([2], {"significant_only": True}, "1 edge", [2]),
        ([2, 3, 4, 5], {}, "Top 3 of 4 significant edges", [5, 4, 3]),
    ],
)
@pytest.mark.parametrize("kind", ["connectome", "circle"])
def test_edge_count_matches_drawn_edges(
    small_atlas, draw, kind, significant, options, note, expected
):
    values = np.array([3, -6, 0, 2, 5, 4])
    brain = neuro.EdgeSpace(small_atlas, "tril").map(values)
    mask = None if significant is None else np.isin(values, significant)
    options = {"top": 3, "by": "region", "part": "signed", "significant": mask} | options
    figure = draw(kind, brain, **options)
    view = "axial" if kind == "connectome" else kind
    lines, bar = get_map_artist(get_views(figure)[view]), get_colorbars(figure)[0]
    figure.canvas.draw()
    np.testing.assert_allclose(lines.get_edgecolor(), bar.collections[-1].to_rgba(expected[::-1]))
    is_solid = [significant is None or value in significant for value in expected[::-1]]
    assert get_line_styles(figure, view) == is_solid
    assert note in [text.get_text().split(".")[0] for text in figure.axes[0].texts]
    assert bar.get_xlabel() == "Importance"


def test_connectome_reports_omitted_self_connections(small_atlas, draw):
    brain = neuro.EdgeSpace(small_atlas, "matrix", diagonal=True).map(np.eye(4) + 1)
    figure = draw("connectome", brain)
    assert get_map_artist(get_views(figure)["axial"]).get_array().tolist() == [1] * 6
    assert "6 edges. Self-connections not drawn" in get_notes(figure)


def test_circle_states_ranking_and_omitted_loops(small_space, draw):
    brain = small_space.map(make_noise(small_space))
    figure = draw("circle", brain, by="lobe", top=3, within=False)
    expected = brain.ranked_blocks("lobe").query("source != target").head(3)
    circle, bar = get_views(figure)["circle"], get_colorbars(figure)[0]
    np.testing.assert_allclose(
        get_map_artist(circle).get_edgecolor(),
        bar.collections[-1].to_rgba(expected["importance"].to_numpy()[::-1]),
    )
    assert get_notes(figure).endswith(
        "Top 3 blocks. Ranked by weighted deviation from the mean. Loops not drawn"
    )


def test_node_degree_legend_matches_node_shades(small_space, draw):
    brain = small_space.map(make_noise(small_space))
    figure = draw("circle", brain, by="lobe", top=3, within=False)
    blocks = brain.ranked_blocks("lobe").query("source != target").head(3)
    degrees = pd.concat([blocks["source"], blocks["target"]]).value_counts()
    host, circle = figure.axes[0], get_views(figure)["circle"]
    legend = {
        int(text.get_text()): dot.get_markerfacecolor()
        for text, dot in zip(host.texts[1:], host.lines, strict=False)
    }
    (nodes,) = [item for item in circle.collections if len(item.get_offsets()) > 1]
    for position, color in zip(nodes.get_offsets(), nodes.get_facecolor(), strict=True):
        label = min(circle.texts, key=lambda text: np.hypot(*(text.get_position() - position)))
        np.testing.assert_allclose(
            color, legend[degrees.get(label.get_text().replace("\n", " "), 0)]
        )


def test_directed_matrix_runs_from_row_to_column(small_atlas, draw):
    matrix = np.triu(np.ones((4, 4)), 1)
    figure = draw("blocks", neuro.EdgeSpace(small_atlas, "directed").map(matrix), by="region")
    axes = get_views(figure)["blocks"]
    (x, y), pixels = axes.transData.transform([3, 0]).astype(int), render_pixels(figure)[::-1]
    assert np.ptp(pixels[y, x]) > 50
    assert x > axes.bbox.intervalx.mean()
    assert y > axes.bbox.intervaly.mean()
    assert get_colorbars(figure)[0].get_xlabel().endswith("row to column")


def test_bar_axis_states_exponent(small_atlas, draw):
    brain = neuro.RegionSpace(small_atlas).map([2e-5, 4e-5, 0, 0])
    views = get_views(draw("blocks", brain, by="region"))
    axis = views.get("colour bar", views["blocks"])
    ticks = [float(label.get_text()) for label in axis.get_xticklabels()]
    assert axis.get_xlabel().endswith("(×10⁻⁵)")
    np.testing.assert_allclose(axis.get_xticks(), np.multiply(ticks, 1e-5))


def test_only_significant_items_have_black_outline(small_space, draw):
    brain = neuro.RegionSpace(small_space.atlas).map(np.arange(1, 37))
    significant = brain.values == 3
    bars = get_views(draw("blocks", brain, by="region", significant=significant))["blocks"].patches
    assert [bar.get_edgecolor() == (0, 0, 0, 1) for bar in bars] == significant.tolist()
    figure = draw("volume", brain, cuts=1, significant=significant)
    axes = next(iter(get_views(figure).values()))
    (outline,) = [lines for lines in axes.collections if not lines.get_edgecolor()[0, :3].any()]
    center = brain.space.atlas.regions.iloc[2][["x", "y"]].to_numpy(float)
    np.testing.assert_allclose(outline.get_paths()[0].vertices.mean(0), center, atol=2)
    assert get_figure_text(figure).count("Black outline: significant regions") == 1


def test_adjacent_significant_regions_have_separate_outlines():
    atlas = neuro.Atlas.from_files(make_image(np.arange(1, 5, dtype=np.int16).reshape(4, 1, 1)))
    brain = neuro.RegionSpace(atlas).map([1, 2, 3, 4])
    figure = neuro.plot_volume(brain, cuts=1, direction="z", significant=brain.values < 3)
    (outline,) = find_artist(get_views(figure)["z = 0 mm"], "significant").get_paths()
    start, stop = outline.vertices[::2, 0], outline.vertices[1::2, 0]
    assert sorted(start[start == stop]) == [-0.5, 0.5, 1.5]


def make_level_table(space, level, significant_groups):
    data = space.get_levels(level)[level]
    groups = pd.Index(data.columns if data.ndim == 2 else data.cat.categories, name=level)
    p_values = np.where(groups.isin(significant_groups), 0.01, 0.5)
    return pd.DataFrame({"n_features": 1, "importance": 1.0, "p_fwe": p_values}, groups)


def test_block_level_marks_exactly_its_blocks(space, draw):
    table = make_level_table(space, "network", ["Default - Visual", "Limbic - Limbic"])
    brain = space.map(make_noise(space))
    figure = draw("blocks", brain, part="signed", significant=table)
    axes = get_views(figure)["blocks"]
    names = np.array([label.get_text() for label in axes.get_yticklabels()])
    dots = find_artist(axes, "significant").get_offsets().astype(int)
    assert sorted(map(" ".join, names[dots])) == [
        "Default Visual",
        "Limbic Limbic",
        "Visual Default",
    ]
    np.testing.assert_allclose(get_map_artist(axes).get_array(), brain.blocks("network", "signed"))
    key = "Dot: significant network blocks. Significant: family-wise p ≤ 0.05"
    assert get_figure_text(figure).count(key) == 1

    circle = draw("circle", brain, top=3, significant=table)
    assert get_line_styles(circle, "circle") == [False, True, True]
    assert "Solid line: significant network blocks" in get_figure_text(circle)
    sizes = space.atlas.regions["network"].value_counts()
    edge_count = sizes["Default"] * sizes["Visual"] + sizes["Limbic"] * (sizes["Limbic"] - 1) // 2
    note = f"Top 30 of {edge_count:,} edges in significant network blocks"
    assert note in get_notes(draw("connectome", brain, significant=table))
    text = get_figure_text(draw("glass", brain, significant=table))
    assert "Black outline: has edges in significant network blocks" in text


def test_level_effect_is_drawn_with_its_sign(small_space):
    table = make_level_table(small_space, "lobe", []).assign(effect=-0.2)
    figure = neuro.plot_blocks(small_space.map(table["effect"]), significant=table)
    np.testing.assert_allclose(get_map_artist(get_views(figure)["blocks"]).get_array(), -0.2)
    assert get_colorbars(figure)[0].get_xlabel() == "Mean partial correlation over edges"
    assert "No significant lobe blocks" in get_figure_text(figure)


def test_region_level_of_edges_marks_exactly_its_regions(small_space, draw):
    brain = small_space.map(make_noise(small_space))
    name = small_space.atlas.regions["name"].iloc[5]
    table = make_level_table(small_space, "region", [name])
    figure = draw("glass", brain, significant=table, significant_only=True)
    expected = brain.regions().set_index("name").loc[name, "importance"]
    assert set(get_map_artist(get_views(figure)["axial"]).get_array().compressed()) == {expected}
    assert "In colour: significant regions" in get_figure_text(figure)

    figure = draw("connectome", brain, top=40, significant=table)
    assert get_line_styles(figure, "axial") == [False] * 5 + [True] * 35
    assert "Solid line: edges of significant regions" in get_figure_text(figure)
    figure = draw("connectome", brain, significant=table)
    assert "Top 30 of 35 edges of significant regions" in get_notes(figure)


@pytest.mark.parametrize("kind", ["connectome", "circle"])
def test_edges_stay_legible_if_none_is_significant(space, kind):
    brain = make_single_edge_map(space)
    figure = getattr(neuro, f"plot_{kind}")(brain, significant=np.zeros(space.shape, bool))
    body = render_pixels(figure)[: -int(0.6 * figure.dpi)]
    assert np.count_nonzero(np.abs(body - [0x7A, 0, 0x19]).max(-1) < 10) > 20  # the darkest red
    assert "No significant edges" in get_figure_text(figure)


@pytest.mark.parametrize("kind", KINDS)
def test_significant_only_hides_other_values(space, kind):
    plot, significant = getattr(neuro, f"plot_{kind}"), make_single_edge_map(space)
    brain = space.map(make_single_edge_map(space, 1, 21).values - significant.values)
    figure = plot(brain, part="signed", significant=significant, significant_only=True)
    for axes in get_views(figure).values():
        for nodes in (child for child in axes.collections if child.get_gid() == "nodes"):
            nodes.set_visible(False)
    body = render_pixels(figure)[: -int(0.9 * figure.dpi)]
    assert (body[..., 0] - body[..., 2]).max() <= 2 < (body[..., 2] - body[..., 0]).max()
    with pytest.raises(ValueError, match="significant_only=True requires significant"):
        plot(brain, significant_only=True)
