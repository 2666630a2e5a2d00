"""Colour scales, and their agreement with the colour bar."""

import numpy as np
import pytest
from matplotlib import colormaps

import neuro
from neuro._plotting.layout.colors import SIGNED_CMAP, ColorData, ColorScale
from tests.neuro.helpers import (
    PLOTS,
    get_figure_text,
    get_map_artist,
    get_views,
    has_hue,
    make_image,
    make_noise,
    make_single_edge_map,
    render_pixels,
)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([1, 2, 3, 4], {}, []),
        ([1, 2, 3, 4], {"vmax": 3}, ["max"]),
        ([1, 2, 3, 4], {"vmin": 2}, ["min"]),
        ([1, 2, 3, 4], {"vmin": 2, "threshold": 2}, []),
        ([-4, 2, 1, 1], {"vmax": 3}, ["min"]),
        ([-4, 2, 3, 4], {"vmax": 3}, ["min", "max"]),
    ],
)
def test_colorbar_extends_for_out_of_range_values(small_atlas, values, options, expected):
    figure = neuro.plot_blocks(neuro.RegionSpace(small_atlas).map(values), "region", **options)
    figure.canvas.draw()
    outline = get_views(figure)["colour bar"].spines["outline"].get_path().vertices[:, 0]
    assert ["min"] * int(outline.min() < 0) + ["max"] * int(outline.max() > 1) == expected


def test_colorbar_matches_drawn_colors(small_atlas):
    figure = neuro.plot_blocks(neuro.RegionSpace(small_atlas).map([-8, 4, 2, 0]), "region")
    bars, colorbar = get_views(figure).values()
    assert colorbar.get_xticks().tolist() == [-5, 0, 5]
    assert [tick.get_text() for tick in colorbar.get_xticklabels()] == ["−5", "0", "5"]
    names = [tick.get_text() for tick in bars.get_yticklabels()]
    bars_by_name = {names[round(bar.get_center()[1])]: bar for bar in bars.patches}
    assert {name: bar.get_width() for name, bar in bars_by_name.items()} == {
        "A8m_L": -8,
        "A8m_R": 4,
        "A8dl_L": 2,
    }
    assert bars_by_name["A8m_R"].get_facecolor() == SIGNED_CMAP(0.75)


@pytest.mark.parametrize("plot", PLOTS)
def test_signed_scale_is_centered_on_zero(space, plot):
    options = {} if plot is neuro.plot_connectome else {"part": "signed"}
    figure = plot(make_single_edge_map(space, value=-2), **options)
    bar = get_views(figure)["colour bar"]
    low, high = bar.get_xlim()
    assert low == -high < 0
    assert "mportance" in bar.get_xlabel()
    body = render_pixels(figure)[: -int(0.45 * figure.dpi)]
    assert (body[..., 2] - body[..., 0]).max() > 50  # blue
    assert (body[..., 0] - body[..., 2]).max() <= 1  # and no red


def test_ticks_are_round_with_exponent_in_label():
    rng = np.random.default_rng(0)
    for max_abs in 10 ** rng.uniform(-12, 9, 200):
        for sign in (1, -1):
            scale = ColorScale.from_data(ColorData(np.array([sign * max_abs]), ""))
            labels = [label.strip("−0.").replace(".", "") for label in scale.format_ticks()]
            assert 2 <= len(labels) <= 5
            assert all(len(digits) <= 1 or digits[1:] in "25468" for digits in labels), labels
    scale = ColorScale.from_data(ColorData(np.array([8.08e-5]), ""))
    assert scale.format_ticks() == ["0", "2", "4", "6", "8"]
    np.testing.assert_allclose(scale.compute_ticks(), [0, 2e-5, 4e-5, 6e-5, 8e-5])
    assert scale.format_label("r") == "r (×10⁻⁵)"


@pytest.mark.parametrize("plot", PLOTS)
def test_negative_edge_never_has_warm_colors(space, plot):
    for value in (1, -1):
        figure = plot(make_single_edge_map(space, value=value))
        for axes in get_views(figure).values():
            for nodes in (child for child in axes.collections if child.get_gid() == "nodes"):
                nodes.set_visible(False)
        body = render_pixels(figure)[: -int(0.75 * figure.dpi)]
        red_minus_blue = (body[..., 0] - body[..., 2])[has_hue(body)]
        assert (
            red_minus_blue.max() > 50
            if value > 0
            else red_minus_blue.max() <= 2 < -red_minus_blue.min()
        )


def test_signed_scale_keeps_positive_colors():
    values = np.linspace(0.05, 1, 20)
    positive, signed = (
        ColorScale.from_data(ColorData(np.append(values, low), "")) for low in (0, -1)
    )
    np.testing.assert_allclose(positive.to_rgba(values), signed.to_rgba(values), atol=0.02)


def test_dense_edge_scale_starts_at_noise_floor(space):
    brain = space.map(np.abs(make_noise(space)))
    means = brain.regions()["importance"]
    assert means.min() > 0.6 * means.max()  # from 0, every region would be dark
    for plot in (neuro.plot_surface, neuro.plot_volume):
        low, high = get_views(plot(brain))["colour bar"].get_xlim()
        assert 0 <= (means.min() - low) / (high - low) < 0.34
    assert get_views(neuro.plot_surface(brain, vmin=0))["colour bar"].get_xlim()[0] == 0
    glass = neuro.plot_glass(brain)
    assert get_map_artist(get_views(glass)["axial"]).get_array().min() >= means.quantile(0.9)
    assert "Strongest 10%" in get_figure_text(glass)
    assert "Strongest" not in get_figure_text(neuro.plot_glass(brain, threshold=0))


@pytest.mark.parametrize(("sign", "position"), [(1, 0), (-1, 0.5)])
def test_zero_inside_mask_has_scale_color(draw, sign, position):
    mask = np.zeros((8, 8, 1), np.uint8)
    mask[:6] = 1
    anatomy = np.where(np.arange(64).reshape(8, 8, 1) > 59, 100, 1.0)  # nearly all black
    brain = neuro.VoxelSpace(make_image(mask)).map(sign * (np.arange(48) == 0))

    def get_colors(**options):
        """Return the colours of a zero inside the mask, and of a voxel outside it."""
        figure = draw(
            "volume", brain, cuts=1, bg_img=make_image(anatomy), cmap="viridis", **options
        )
        pixels = render_pixels(figure)[::-1]
        x, y = get_views(figure)["z = 0 mm"].transData.transform([[3, 3], [6, 3]]).astype(int).T
        return pixels[y, x]

    inside, outside = get_colors()
    np.testing.assert_allclose(inside, colormaps["viridis"](position, bytes=True)[:3], atol=1)
    assert outside.max() < 10
    assert get_colors(threshold=0).max() < 10


@pytest.mark.parametrize("plot", [neuro.plot_surface, neuro.plot_glass, neuro.plot_blocks])
def test_zero_region_has_scale_color_unless_thresholded(space, plot):
    def count_pixels(**options):
        figure = plot(make_single_edge_map(space), cmap="cool", **options)
        body = render_pixels(figure)[: -int(0.6 * figure.dpi)]
        return np.count_nonzero((body[..., 0] == 0) & (body[..., 1] > 200))  # cyan, maybe shaded

    assert count_pixels() > 5000
    assert count_pixels(threshold=0) == 0
