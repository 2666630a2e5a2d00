"""Figures of real studies of simulated connectomes."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

import neuro
from tests.neuro.helpers import (
    assert_legible,
    find_artist,
    get_colorbars,
    get_drawn_texts,
    get_figure_text,
    get_map_artist,
    get_views,
)
from torch_bocsor import Haufe, cross_explain, from_estimator

FALLING_EDGES = [0, 1, 2]  # between the first three regions, all in the frontal lobe


@pytest.fixture(scope="module")
def space(sphere_atlas):
    return neuro.EdgeSpace(sphere_atlas.subset([1, 2, 3, 105, 106, 199, 200, 211, 212]), "tril")


@pytest.fixture(scope="module")
def data(space):
    rng = np.random.default_rng(0)
    ages, X = rng.normal(size=150), rng.normal(size=(150, *space.shape)).astype(np.float32)
    X[:, FALLING_EDGES] -= 1.5 * ages[:, None]
    return X, ages


@pytest.fixture(scope="module")
def study(space, data):
    X, ages = data
    labels, levels = np.where(ages > 0, "older", "younger"), space.get_levels("lobe", "cluster")
    return cross_explain(LogisticRegression(), X, labels, cv=3, n_permutations=199, levels=levels)


def test_plot_maps_draws_each_method_with_sign_name_and_test(space, data):
    study = cross_explain(Ridge(), *data, cv=3, n_permutations=199)
    figure = neuro.plot_maps(study, "connectome", space=space, top=3)
    assert [axes.get_title() for axes in figure.axes[:2]] == ["ExpectedBoCSoR", "Haufe"]
    labels = [bar.get_xlabel() for bar in get_colorbars(figure)]
    assert labels == ["Importance", "Correlation with the model's output"]
    figure.canvas.draw()
    for panel in (0, 1):
        red, _, blue, _ = get_map_artist(get_views(figure, panel)["axial"]).get_edgecolor().T
        assert (blue > red).tolist() == [True] * 3
    assert get_figure_text(figure).endswith(
        "Positive: rises with the target. Solid line: significant edges. Significant: family-wise "
        "p ≤ 0.05"
    )
    with pytest.raises(TypeError, match="space must be the space of the Study's features"):
        neuro.plot_maps(study)
    with pytest.raises(ValueError, match="method must be one of 'expected_bocsor', 'haufe'"):
        space.map(study, "Haufe")


@pytest.mark.parametrize("width", [89, 183])
def test_plot_maps_draws_figure_of_paper(space, study, width):
    brain, test = space.map(study, "haufe"), study.tests["haufe"]
    panels = {"Performance": study, "Deletion": study.compute_deletion_curves()}
    figure = neuro.plot_maps(
        panels | {"Cluster": brain, "Lobes": brain},
        kind={"Cluster": "connectome", "Lobes": "blocks"},
        significant={"Cluster": test.levels["cluster"], "Lobes": test.levels["lobe"]},
        significant_only={"Cluster": True},
        width=width,
    )
    assert_legible(figure)
    assert len({text.get_fontsize() for text in get_drawn_texts(figure)}) == 1
    assert all(get_views(figure, panel)["chart"].lines for panel in (0, 1))
    edges = get_map_artist(get_views(figure, 2)["axial"]).get_array()
    assert sorted(edges) == sorted(brain.values[FALLING_EDGES])
    matrix = get_views(figure, 3)["blocks"]
    assert find_artist(matrix, "significant").get_offsets().tolist() == [[0, 0]]
    np.testing.assert_allclose(get_map_artist(matrix).get_array(), brain.blocks("lobe", "signed"))
    assert brain.blocks("lobe", "signed").iloc[0, 0] > 0
    assert "Positive (c, d): higher in younger than in older" in get_figure_text(figure)


def test_plot_maps_repeats_caution_of_study(space, study):
    caution = "The model is no better than chance."
    figure = neuro.plot_maps(replace(study, caution=caution), "blocks", space=space)
    assert figure.axes[-1].texts[0].get_text().startswith(caution)


def test_three_classes_give_unsigned_map(space, data):
    X, ages = data
    study = cross_explain(LogisticRegression(), X, np.digitize(ages, [-0.5, 0.5]), cv=3)
    figure = neuro.plot_maps(study, "connectome", space=space)
    assert [bar.get_xlim()[0] for bar in get_colorbars(figure)] == [0, 0]
    assert "Positive" not in get_figure_text(figure)


def test_quantity_and_direction_survive_saving(space, data, study, tmp_path):
    loaded = neuro.load(space.map(study, "haufe").save(tmp_path))
    assert loaded.direction == "higher in younger than in older"
    X, ages = data
    result = Haufe(from_estimator(Ridge().fit(X, ages)), X).attribute_global()
    for brain in (loaded, space.map(result)):
        label = get_colorbars(neuro.plot_blocks(brain, part="signed"))[0].get_xlabel()
        assert label == "Mean correlation with the model's output over edges"
