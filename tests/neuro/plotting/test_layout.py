"""Figure size, fonts, legibility, options and composition into user-supplied figures."""

import importlib
import io
import pickle

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure

import neuro
from tests.neuro.helpers import (
    PLOTS,
    assert_legible,
    get_drawn_texts,
    get_figure_text,
    make_label_table,
    make_noise,
    make_single_edge_map,
    render_pixels,
)


@pytest.mark.parametrize("plot", PLOTS)
def test_plot_is_legible_and_scale_invariant(space, plot):
    values = make_noise(space) ** 3
    normal, tiny = (plot(space.map(values * k), title="A title " * 8) for k in (1, 1e-9))
    assert normal.get_figwidth() == 3.5
    assert_legible(normal)
    assert_legible(tiny)
    footer_height = int(0.45 * normal.dpi)
    assert np.abs(render_pixels(normal) - render_pixels(tiny))[:-footer_height].max() <= 2
    assert np.ptp(render_pixels(tiny)[:-footer_height], axis=-1).max() > 50


@pytest.mark.parametrize("plot", PLOTS)
def test_plot_of_zero_map_is_empty(space, plot):
    figure = plot(space.map(np.zeros(space.shape)))
    assert np.ptp(render_pixels(figure), axis=-1).max() <= 1
    assert "nothing to draw" in [text.get_text() for text in get_drawn_texts(figure)]


def test_plot_into_axes_keeps_text_editable(space):
    figure, grid = plt.subplots(
        2, 3, figsize=(7.5, 5.6), layout="constrained", FigureClass=neuro.PrintFigure
    )
    importlib.import_module("nilearn.plotting")  # which sets the backend again, once
    rc_params = dict(mpl.rcParams)
    brain = space.map(make_noise(space))
    for plot, axes in zip(PLOTS, grid.flat, strict=True):
        assert plot(brain, axes=axes, title=f"$1 & {plot.__name__} $2") is figure
    assert plt.get_fignums() == [figure.number]
    assert_legible(figure)
    (font_size,) = {text.get_fontsize() for text in get_drawn_texts(figure)}
    assert 5 <= font_size <= 8
    svg, pdf = io.StringIO(), io.BytesIO()
    figure.savefig(svg, format="svg", dpi=50)
    figure.savefig(pdf, format="pdf", dpi=50)
    for text in ("$1 &amp; plot_glass $2", "L", "R", "Amyg", "Node degree"):
        assert f">{text}</text>" in svg.getvalue()
    assert b"/FontFile2" in pdf.getvalue()
    assert b"/Type3" not in pdf.getvalue()
    assert dict(mpl.rcParams) == rc_params


def test_plot_into_subfigure_stays_picklable(space):
    figure = plt.figure(figsize=(7, 4))
    left, right = figure.subfigures(1, 2)
    assert neuro.plot_circle(make_single_edge_map(space), figure=right) is figure
    assert (len(left.axes), len(right.axes)) == (0, 1)
    assert len(pickle.loads(pickle.dumps(figure)).axes) == 1


@pytest.mark.parametrize("by", ["lobe", "network", "hemisphere", ["gyrus", "hemisphere"], "region"])
def test_group_labels_do_not_overlap(space, by):
    brain = space.map(make_noise(space))
    assert_legible(neuro.plot_circle(brain, by, top=40))
    assert_legible(neuro.plot_blocks(brain, by))
    assert_legible(neuro.plot_blocks(neuro.RegionSpace(space.atlas).map(-np.arange(246)), by))


def test_region_names_are_not_parsed_as_mathtext():
    names = [r"$\bad{$", "a_b^c", "<i>"]
    brain = neuro.EdgeSpace(neuro.Atlas(make_label_table(names)), "tril").map([1, 2, 3])
    for plot in (neuro.plot_circle, neuro.plot_blocks):
        assert set(names) <= {text.get_text() for text in get_drawn_texts(plot(brain))}


def test_print_settings_apply_only_to_print_figure(small_atlas):
    brain = neuro.RegionSpace(small_atlas).map([1, 2, 3, 4])
    user_figure, axes = plt.subplots()
    print_figure = neuro.plot_blocks(brain)
    neuro.plot_blocks(brain, axes=axes)
    assert user_figure.savefig.__func__ is Figure.savefig
    assert "savefig" not in vars(print_figure)
    png, svg = io.BytesIO(), io.StringIO()
    print_figure.savefig(png, format="png")
    print_figure.savefig(svg, format="svg")
    assert plt.imread(io.BytesIO(png.getvalue())).shape[1] == 3.5 * 300
    assert ">SFG</text>" in svg.getvalue()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ax": None}, TypeError, "valid options are.*axes"),
        ({"axes": [1, 2]}, TypeError, "a single rectilinear matplotlib Axes"),
        ({"vmax": -1}, ValueError, "vmax must be above 0"),
        ({"vmin": -1, "vmax": 2}, ValueError, "centred on 0"),
        ({"cuts": [500]}, ValueError, "cuts must be within the map's bounds"),
        ({"direction": "axial"}, ValueError, "'x', 'y', 'z'"),
    ],
)
def test_plot_volume_rejects_invalid_options(space, options, error, message):
    with pytest.raises(error, match=message):
        neuro.plot_volume(make_single_edge_map(space), **options)
    assert not plt.get_fignums()


@pytest.mark.parametrize("plot", PLOTS)
def test_plot_marks_and_explains_significance(space, plot):
    brain = space.map(
        make_single_edge_map(space).values + make_single_edge_map(space, 1, 21, 0.9).values
    )
    marked, unmarked = (
        plot(brain, significant=make_single_edge_map(space, value=flag)) for flag in (1, 0)
    )
    assert "significant" in get_figure_text(marked)
    assert "No significant edges" in get_figure_text(unmarked)
    top = slice(0, -int(0.6 * marked.dpi))  # above the notes
    assert (render_pixels(marked)[top] != render_pixels(unmarked)[top]).any()
    assert_legible(marked)
