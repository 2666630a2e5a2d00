"""The connectome and the circle: edge selection, direction, sign, ties and labels."""

import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex

import neuro
from tests.neuro.helpers import (
    assert_legible,
    get_figure_text,
    get_map_artist,
    get_unmasked_coordinates,
    get_views,
    make_noise,
    make_single_edge_map,
    read_report_table,
)


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_plot_connectome_draws_exactly_top_edges(space, scale):
    values = make_noise(space) * scale
    axial = get_views(neuro.plot_connectome(space.map(values), top=7))["axial"]
    np.testing.assert_array_equal(
        get_map_artist(axial).get_array(), values[np.argsort(np.abs(values))[-7:]]
    )


def test_plot_connectome_labels_and_colors_nodes(space):
    figure = neuro.plot_connectome(make_single_edge_map(space))
    axial = get_views(figure)["axial"]
    label_signs = {text.get_text(): np.sign(text.get_position()[0]) for text in axial.texts}
    assert (label_signs["mAmyg"], label_signs["A37mv"]) == (-1, 1)
    (nodes,) = [child for child in axial.collections if child.get_gid() == "nodes"]
    host = figure.axes[0]
    marker_colors = [dot.get_markerfacecolor() for dot in host.lines]
    legend = dict(zip(marker_colors, (text.get_text() for text in host.texts), strict=False))
    assert [legend[to_hex(color)] for color in nodes.get_facecolor()] == ["Visual", "Subcortical"]


def test_plot_connectome_prioritizes_significant_edges(small_atlas):
    space = neuro.EdgeSpace(small_atlas, "tril")
    brain = space.map([6, 5, 4, 3, 2, -1])
    mask = np.array([0, 0, 0, 0, 0, 1], bool)
    indexed_mask = (space.map(mask).edges()["importance"] > 0).iloc[::-1]
    for significant in (mask, space.map(mask), indexed_mask, pd.Series(mask)):
        lines = get_map_artist(
            get_views(neuro.plot_connectome(brain, top=2, significant=significant))["axial"]
        )
        is_solid = [dashes is None for _, dashes in lines.get_linestyle()]
        assert dict(zip(lines.get_array(), is_solid, strict=True)) == {6: False, -1: True}
    with pytest.raises(ValueError, match="another space"):
        neuro.plot_connectome(brain, significant=neuro.EdgeSpace(small_atlas, "triu").map(mask))


def test_plot_circle_draws_top_between_group_blocks(space):
    brain = space.map(make_noise(space))
    blocks = brain.ranked_blocks().query("source != target").head(5)
    circle = get_views(neuro.plot_circle(brain, by="gyrus", top=5, within=False))["circle"]
    bold = {text.get_text() for text in circle.texts if text.get_fontweight() == "bold"}
    assert bold == {*blocks["source"], *blocks["target"]}
    assert len(get_map_artist(circle).get_paths()) == 5
    constant_circle = get_views(neuro.plot_circle(space.map(np.full(space.shape, 0.1))))["circle"]
    assert not get_map_artist(constant_circle).get_paths()


def test_plot_circle_colors_chords_by_block(sphere_atlas):
    space = neuro.EdgeSpace(sphere_atlas.subset([1, 106, 211, 231]), "tril")
    brain = space.map(
        make_single_edge_map(space, 1, 106, 4).values
        + make_single_edge_map(space, 211, 231, -3).values
    )
    circle = get_views(neuro.plot_circle(brain, top=2, part="signed"))["circle"]
    chords = get_map_artist(circle)
    for chord, (red, _, blue, _) in zip(chords.get_paths(), chords.get_edgecolor(), strict=True):
        label = min(circle.texts, key=lambda t: np.hypot(*(t.get_position() - chord.vertices[0])))
        assert label.get_text() == ("SFG" if red > blue else "Amyg")


def test_plot_circle_draws_within_group_loop():
    space = neuro.EdgeSpace(neuro.brainnetome(), "tril")
    default = space.atlas.regions["network"] == "Default"
    brain = space.map(make_noise(space) + 20 * space.vectorize(np.outer(default, default)))
    figure = neuro.plot_circle(brain, by="network")
    circle = get_views(figure)["circle"]
    (loop,) = get_map_artist(circle).get_paths()
    np.testing.assert_array_equal(loop.vertices[0], loop.vertices[-1])
    assert min(loop.get_extents().size) > 0.05
    assert [t.get_text() for t in circle.texts if t.get_fontweight() == "bold"] == ["Default"]
    assert_legible(figure)


def test_plot_circle_labels_both_chord_endpoints(space, aal):
    for atlas in (space.atlas, aal):
        edges = neuro.EdgeSpace(atlas, "tril")
        brain = edges.map(make_noise(edges))
        figure = neuro.plot_maps(dict.fromkeys("ABC", brain), "circle", by="region", top=10)
        assert_legible(figure)
        circle = get_views(figure)["circle"]
        top = brain.edges(10)[::-1]
        endpoints = top[["source", "target"]].to_numpy()
        assert len(circle.texts) == len(np.unique(endpoints)) + 2  # and L and R
        for chord, pair in zip(get_map_artist(circle).get_paths(), endpoints, strict=True):
            for x, hemisphere in zip(
                chord.vertices[::2, 0], atlas.regions.loc[pair, "hemisphere"], strict=True
            ):
                assert hemisphere not in "LR" or (x < 0) == (hemisphere == "L")


def test_directed_edges_point_to_target():
    atlas = neuro.brainnetome().subset([1, 106, 211])
    brain = neuro.EdgeSpace(atlas, "directed").map([[0, 0, 0], [0, 0, 0], [0, 5, 0]])
    source, target = atlas.regions.loc[[211, 106], ["x", "y"]].to_numpy()
    (arrow,) = get_map_artist(get_views(neuro.plot_connectome(brain))["axial"]).get_segments()
    np.testing.assert_allclose(arrow[0], source, atol=2)
    np.testing.assert_allclose(arrow[-2], target, atol=7)

    assert get_unmasked_coordinates(
        get_views(neuro.plot_blocks(brain, "gyrus"))["blocks"]
    ).tolist() == [[1, 2]]

    circle = get_views(neuro.plot_circle(brain))["circle"]
    (chord,) = get_map_artist(circle).get_paths()
    labels = {text.get_text(): np.array(text.get_position()) for text in circle.texts}
    barb, tip, other_barb = chord.vertices[-3:]
    assert (2 * tip - barb - other_barb) @ (labels["FuG"] - labels["Amyg"]) > 0


@pytest.mark.parametrize(("part", "expected"), [("positive", [1, 2]), ("negative", [-8, -9])])
def test_part_applies_to_figures_and_tables(small_atlas, part, expected, tmp_path):
    brain = neuro.EdgeSpace(small_atlas, "tril").map([-9, 2, 0, -8, 1, 0])
    assert brain.edges(2, part)["importance"].tolist() == expected[::-1]
    connectome = neuro.plot_connectome(brain, part=part)
    assert get_map_artist(get_views(connectome)["axial"]).get_array().tolist() == expected
    html = neuro.report({"Map": brain}, tmp_path / "r.html", part=part).read_text(encoding="utf-8")
    edges, regions = (read_report_table(html, f"Map - Top {name}") for name in ("edges", "regions"))
    assert edges["importance"].tolist() == expected[::-1]
    assert set(np.sign(regions["importance"])) == {np.sign(expected[0])}


def test_ties_beyond_top_are_reported(tmp_path):
    atlas = neuro.brainnetome().subset(range(1, 41))
    values = np.array([1.0] * 9 + [0.5] * 6 + [0] * 20 + [2] * 5)
    maps = {"Tied": neuro.RegionSpace(atlas).map(values)}
    html = neuro.report(maps, tmp_path / "r.html").read_text(encoding="utf-8")
    assert re.findall(r"\d+ more tied.*\.", html) == [
        "4 more tied with the last row: A9l_R, A6dl_L, A6dl_R, A6m_L."
    ]
    assert "tied" not in neuro.report(maps, tmp_path / "r.html", top=14).read_text(encoding="utf-8")

    brain = neuro.EdgeSpace(atlas, "tril").map(np.arange(780) % 20 == 0)
    connectome, circle = neuro.plot_connectome(brain), neuro.plot_circle(brain, "region")
    assert "9 more tied" in get_figure_text(connectome)
    assert "34 more tied" in get_figure_text(circle)
    assert_legible(connectome)
    assert_legible(circle)
    assert "tied" not in get_figure_text(neuro.plot_connectome(brain, top=39))
