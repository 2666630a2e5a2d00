"""Multi-panel journal figures."""

from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import neuro
from tests.neuro.helpers import (
    KINDS,
    assert_legible,
    get_colorbars,
    get_drawn_texts,
    get_figure_text,
    get_views,
    make_noise,
)


@pytest.mark.parametrize("width", [89, 183])
def test_plot_maps_keeps_width_and_font_size(space, width):
    maps = {kind: space.map(make_noise(space, seed) ** 3) for seed, kind in enumerate(KINDS)}
    figure = neuro.plot_maps(maps, dict(zip(KINDS, KINDS, strict=True)), width=width, top=8)
    assert figure.get_figwidth() * 25.4 == pytest.approx(width)
    assert figure.get_figheight() * 25.4 < 247  # the page height in millimetres
    (font_size,) = {text.get_fontsize() for text in get_drawn_texts(figure)}
    assert 5 <= font_size <= 8
    assert [axes.get_title("left") for axes in figure.axes] == list("abcdef")
    assert [axes.get_title() for axes in figure.axes] == KINDS
    assert len(get_colorbars(figure)) == 6
    assert_legible(figure)


def test_plot_maps_shared_colorbar_matches_colors(small_atlas):
    space = neuro.RegionSpace(small_atlas)
    maps = {"Small": space.map([1, 0, 0, 0]), "Large": space.map([1, -4, 0, 0])}

    def get_first_bar_colors(figure):
        return [get_views(figure, panel)["blocks"].patches[0].get_facecolor() for panel in (0, 1)]

    shared = neuro.plot_maps(maps, "blocks", by="region", colorbar="shared", letters="AB")
    assert [bar.get_xlim() for bar in get_colorbars(shared)] == [(-4, 4)]
    assert len(set(get_first_bar_colors(shared))) == 1
    assert_legible(shared)
    separate = neuro.plot_maps(maps, "blocks", by="region", vmax={"Small": 2})
    assert [bar.get_xlim() for bar in get_colorbars(separate)] == [(0, 2), (-4, 4)]
    assert len(set(get_first_bar_colors(separate))) == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kind": "brain"}, ValueError, "kind must be one of 'surface'"),
        ({"width": 7.2}, ValueError, "millimetres"),
        ({"width": 89, "columns": 3}, ValueError, "at most 2"),
        ({"cuts": 3}, TypeError, "Unknown figure options"),
        ({"vmax": {"b": 1}}, ValueError, "keys must be the maps' names"),
        (
            {"vmax": {"a": 1}, "colorbar": "shared"},
            ValueError,
            "'shared' requires a single value of vmax",
        ),
        ({"significant": [0.01, 0.2, 1, 1]}, ValueError, "True or False"),
        ({"significant": np.ones(4)}, ValueError, "True or False"),  # p-values, all of them 1
    ],
)
def test_plot_maps_rejects_invalid_options(small_atlas, options, error, message):
    with pytest.raises(error, match=message):
        neuro.plot_maps(
            {"a": neuro.RegionSpace(small_atlas).map(np.ones(4))}, **{"kind": "blocks"} | options
        )
    assert not plt.get_fignums()


class LineChart:
    def plot(self, ax=None):
        ax.plot([0, 1], [-12345, 10000], label="A line")
        ax.set(xlabel="Fraction removed", ylabel="Score")
        ax.legend()
        ax.text(0.6, -9000, "A note")


@pytest.mark.parametrize(("width", "colorbar"), [(89, "separate"), (183, "shared")])
def test_plot_maps_fits_chart_into_lettered_panel(small_atlas, width, colorbar):
    brain = neuro.RegionSpace(small_atlas).map([1, 2, 3, 4])
    rc_params = dict(plt.rcParams)
    panels = {"Chart": LineChart(), "Map": brain, "Another chart": LineChart()}
    figure = neuro.plot_maps(panels, "blocks", width=width, colorbar=colorbar, vmin=2, vmax=4)
    assert dict(plt.rcParams) == rc_params
    assert [axes.get_title("left") for axes in figure.axes[:3]] == list("abc")
    assert len(get_colorbars(figure)) == 1
    assert len({text.get_fontsize() for text in get_drawn_texts(figure)}) == 1
    assert_legible(figure)
    chart, host = get_views(figure)["chart"], figure.axes[0]
    assert all(host.bbox.contains(*corner) for corner in chart.get_tightbbox().get_points())
    assert chart.bbox.width > 0.6 * host.bbox.width


def test_plot_maps_rejects_unmapped_values():
    for values in (np.ones(4), pd.Series(np.ones(4))):
        with pytest.raises(TypeError, match=r"Call space\.map"):
            neuro.plot_maps({"Values": values})


def test_plot_maps_explains_marks_in_one_note(small_atlas):
    space = neuro.EdgeSpace(small_atlas, "tril")
    maps = dict.fromkeys("ABC", space.map(np.arange(6)))
    test = SimpleNamespace(p_fwe=np.array([1, 1, 1, 1, 1, 0.01]))

    def get_key(kind="connectome", **options):
        figure = neuro.plot_maps(maps, kind, **options)
        assert_legible(figure)
        key = " ".join(text.get_text() for text in figure.axes[-1].texts)
        assert "ignificant" not in get_figure_text(figure).replace(key, "")
        return key

    criterion = "family-wise p ≤ 0.05"
    assert get_key(significant=test) == f"Solid line: significant edges. Significant: {criterion}"
    significant = {"A": test, "B": test, "C": np.zeros(6, bool)}
    assert get_key({"A": "connectome", "B": "blocks", "C": "circle"}, significant=significant) == (
        "Solid line (a): significant edges. Dot (b): has significant edges. No significant edges "
        f"(c). Significant (a, b): {criterion}"
    )
    assert get_key(significant={"B": test.p_fwe < 1}, letters="") == (
        "Solid line (B): significant edges"
    )
