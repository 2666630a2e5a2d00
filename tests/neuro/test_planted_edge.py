"""One edge, from the left amygdala to the right fusiform gyrus, lands there in every output."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import neuro
from tests.neuro.helpers import (
    AMYGDALA_L,
    FUSIFORM_R,
    flip_image,
    get_colored_coordinates,
    get_map_artist,
    get_unmasked_coordinates,
    get_views,
    get_voxel_coordinates,
    make_single_edge_map,
)

IDS = [FUSIFORM_R, AMYGDALA_L]
PUBLISHED_MM = np.array([[31, -62, -14], [-19, -2, -20]])


@pytest.fixture(scope="module", params=["spheres", 1, 2, 3])
def volume(request):
    if request.param == "spheres":
        return request.getfixturevalue("sphere_atlas").volume
    directory = request.getfixturevalue("real_data") / "brainnetome"
    stored = nib.load(directory / f"BN_Atlas_246_{request.param}mm.nii.gz")
    return nib.Nifti1Image(np.asarray(stored.dataobj), stored.affine, stored.header)


@pytest.fixture(scope="module", params=["as stored", "flipped"])
def atlas(request, volume):
    return neuro.brainnetome(flip_image(volume) if request.param == "flipped" else volume)


@pytest.fixture(scope="module")
def parcels_mm(volume):
    return get_voxel_coordinates(volume, np.isin(volume.dataobj, IDS))


@pytest.fixture(params=["tril", "triu", "matrix"])
def brain(request, atlas):
    return make_single_edge_map(neuro.EdgeSpace(atlas, request.param))


def assert_same_points(first, second):
    np.testing.assert_allclose(np.unique(first, axis=0), np.unique(second, axis=0), atol=1e-6)


def test_planted_edge_reaches_tables_and_files(brain, parcels_mm, tmp_path):
    brain.save(tmp_path)
    edges, regions, blocks = (
        pd.read_csv(tmp_path / f"{name}.tsv", sep="\t").query("importance != 0")
        for name in ("edges", "regions", "blocks")
    )
    assert edges.to_numpy().tolist() == [[*IDS, "A37mv_R", "mAmyg_L", 1]]
    assert regions[["id", "hemisphere"]].to_numpy().tolist() == [[106, "R"], [211, "L"]]
    np.testing.assert_allclose(regions[["x", "y", "z"]], PUBLISHED_MM, atol=2.5)
    assert blocks[["source", "target"]].to_numpy().tolist() == [["FuG", "Amyg"]]
    assert brain.blocks().loc["Amyg", "FuG"] == 1 / 24
    nodes = np.loadtxt(tmp_path / "brainnet.node", usecols=range(3))
    endpoints = np.nonzero(np.loadtxt(tmp_path / "brainnet.edge"))[0]
    np.testing.assert_allclose(nodes[endpoints], PUBLISHED_MM, atol=2.5)
    assert_same_points(get_voxel_coordinates(nib.load(tmp_path / "importance.nii.gz")), parcels_mm)


def test_planted_edge_reaches_every_figure(brain, parcels_mm):
    signs = []
    for name, axes in get_views(neuro.plot_volume(brain, cuts=2)).items():
        if name.startswith("z = "):
            z = float(name.split()[2].replace("−", "-"))
            assert_same_points(
                get_unmasked_coordinates(axes), parcels_mm[parcels_mm[:, 2] == z, :2]
            )
            assert_left_label_on_left(axes)
            signs += list(np.sign(get_unmasked_coordinates(axes)[:, 0]))
    assert set(signs) == {-1, 1}

    glass, connectome = get_views(neuro.plot_glass(brain)), get_views(neuro.plot_connectome(brain))
    for axis, name in enumerate(["sagittal", "coronal", "axial"]):
        assert_same_points(get_unmasked_coordinates(glass[name]), np.delete(parcels_mm, axis, 1))
        (segment,) = get_map_artist(connectome[name]).get_segments()
        np.testing.assert_allclose(segment, np.delete(PUBLISHED_MM, axis, 1), atol=2.5)
    for axes in (glass["axial"], glass["coronal"], connectome["axial"], connectome["coronal"]):
        assert_left_label_on_left(axes)

    assert_on_right_fusiform(get_views(neuro.plot_surface(brain)))

    circle = get_views(neuro.plot_circle(brain))["circle"]
    (chord,) = get_map_artist(circle).get_paths()
    labels = [
        min(circle.texts, key=lambda t: np.hypot(*(t.get_position() - end)))
        for end in chord.vertices[::2]
    ]
    assert [label.get_text() for label in labels] == ["FuG", "Amyg"]

    blocks = get_views(neuro.plot_blocks(brain))["blocks"]
    for ticks, rows in zip(
        (blocks.get_xticklabels(), blocks.get_yticklabels()),
        get_unmasked_coordinates(blocks).T,
        strict=True,
    ):
        assert {ticks[round(row)].get_text() for row in rows} == {"FuG", "Amyg"}


def assert_left_label_on_left(axes):
    marks = {text.get_text(): text.get_position()[0] for text in axes.texts}
    assert marks["L"] < 0.5 < marks["R"]
    assert not axes.xaxis_inverted()


def assert_on_right_fusiform(surfaces):
    assert not get_colored_coordinates(surfaces["left medial"]).size
    assert not get_colored_coordinates(surfaces["left lateral"]).size
    axes = surfaces["right medial"]  # seen from the left, so the back of the brain is on the right
    horizontal, vertical = axes.transLimits.transform(get_colored_coordinates(axes).mean(0))
    assert horizontal > 0.55
    assert vertical < 0.3
