"""Abbreviated labels fit their width and stay distinct."""

import numpy as np
import pytest

import neuro
from neuro._plotting.layout.labels import LabelSet
from neuro._plotting.layout.text import TextMetrics
from tests.neuro.helpers import assert_legible, get_views, make_label_table

METRICS = TextMetrics(6)


@pytest.mark.parametrize("seed", range(4))
def test_fit_label_keeps_names_distinct(seed):
    rng = np.random.default_rng(seed)
    words = ["Frontal", "Front", "Fusiform", "Sup", "Superior", "Orb", "1", "11", "Médial"]
    names = {rng.choice(list("_ /")).join(rng.choice(words, rng.integers(1, 7))) for _ in range(25)}
    label_set, width = LabelSet(sorted(names)), rng.uniform(0.35, 0.7)
    labels = [label_set.fit_label(i, METRICS, width, 1 + seed % 2) for i in range(len(names))]
    assert len(set(labels)) == len(names)
    assert max(map(METRICS.measure_width, labels)) <= width


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Precentral_Sup", "Precuneus_Sup"], "Prece._Sup"),
        (["a_b_c_d_e_f_g_h_1_x_y_z", "a_b_c_d_e_f_g_h_2_x_y_z"], "a…1_x_y_z"),
        (["1" * 5000 + "2" + "1" * 5000, "1" * 10001], "1111…#1"),
    ],
    ids=["abbreviation", "elision", "number"],
)
def test_fit_label_keeps_distinguishing_part(names, expected):
    assert LabelSet(names).fit_label(0, METRICS, METRICS.measure_width(expected)) == expected


@pytest.mark.parametrize("columns", [1, 2])
def test_aal_labels_stay_distinct(aal, columns):
    names = aal.regions["name"]
    is_frontal = (names.str.startswith("Frontal") & names.str.endswith("_L")).to_numpy()
    space = neuro.EdgeSpace(aal, "tril")
    brain = space.map(space.vectorize(np.outer(is_frontal, is_frontal) * 1.0))
    for kind, view in (("connectome", "axial"), ("circle", "circle")):
        options = {"by": "region"} if kind == "circle" else {}
        figure = neuro.plot_maps({"A": brain}, kind, width=89, columns=columns, top=45, **options)
        labels = [text.get_text() for text in get_views(figure)[view].texts]
        assert len(set(labels) - {"L", "R"}) == is_frontal.sum()
        assert_legible(figure)
        if (kind, columns) == ("connectome", 1):  # there is space for the whole names
            assert {label.replace("\n", "") + "_L" for label in labels} > set(names[is_frontal])


def test_connectome_distinguishes_duplicate_and_long_names():
    networks = [f"A network with a very long name, number {number}" for number in (1, 2, 3)]
    table = make_label_table(
        ["Area", "Area", "Area"], hemisphere=list("LLR"), network=networks, x=[-30, -40, 30], z=0
    )
    atlas = neuro.Atlas(table.assign(y=[-20, 20, 0]))
    figure = neuro.plot_connectome(neuro.EdgeSpace(atlas, "tril").map([1, 2, 3]))
    labels = {text.get_text() for text in get_views(figure)["axial"].texts}
    assert labels == {"L", "R", "Area (id 1)", "Area (id 2)", "Area"}
    assert [text.get_text() for text in figure.axes[0].texts[:3]] == networks
