"""The findings table, for every space and level."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import neuro
from tests.neuro.helpers import make_image, make_label_table, make_level_table, make_line_image
from tests.neuro.studies import make_study
from tests.neuro.surfaces import make_dlabel, make_grayordinates

RESULT_COLUMNS = ["direction", "effect", "importance", "statistic", "p_value", "p_fdr", "p_fwe"]


@pytest.fixture
def atlas():
    table = make_label_table("ABCD", [10, 20, 30, 40], network=list("XXYY"), x=[1, 2, 3, 4])
    return neuro.Atlas(table.assign(y=-5, z=6))


@pytest.mark.parametrize("order", ["tril", "triu", "matrix"])
def test_findings_list_each_edge_once(atlas, order):
    effect, p_fwe = np.zeros((4, 4)), np.ones((4, 4), np.float32)
    for (i, j), value, p in (((0, 3), -0.4, 0.05), ((1, 2), 0.3, 0.01), ((0, 1), 0.9, 0.051)):
        effect[[i, j], [j, i]], p_fwe[[i, j], [j, i]] = value, p
    layout = {"tril": np.tril_indices(4, -1), "triu": np.triu_indices(4, 1), "matrix": ...}[order]
    study, space = make_study(effect[layout], p_fwe[layout]), neuro.EdgeSpace(atlas, order)
    table = neuro.make_findings_table(study, space, "m")
    assert list(table.columns[-7:]) == RESULT_COLUMNS
    columns = ["source", "target_name", "target_x", "source_y", "direction", "effect", "statistic"]
    assert table[columns].to_numpy().tolist() == [
        [20, "C", 3, -5, "higher in patient", 0.3, 3],
        [10, "D", 4, -5, "lower in patient", -0.4, 4],
    ]
    np.testing.assert_allclose(table[["p_value", "p_fdr", "p_fwe"]].iloc[0], [0.0025, 0.005, 0.01])
    assert (table["p_fwe"] <= 0.05).all()
    assert len(neuro.make_findings_table(study, space, "m", correction="fdr")) == 3
    assert len(neuro.make_findings_table(study, space, "m", alpha=1)) == 6
    empty = neuro.make_findings_table(study, space, "m", alpha=0.001)
    assert empty.empty and list(empty.columns) == list(table.columns)


def test_findings_join_regions_by_name(atlas):
    effect = pd.Series({"D": -0.5, "C": 0.1, "B": 0.6, "A": 0})
    study = make_study(effect, 1 - 0.99 * (effect.abs() > 0.2), classes=[])
    table = neuro.make_findings_table(study, neuro.RegionSpace(atlas), "m")
    assert table[["name", "x", "direction"]].T.to_dict("list") == {
        20: ["B", 2, "rises with the target"],
        40: ["D", 4, "falls with the target"],
    }


def test_findings_name_most_distinct_of_several_classes(atlas):
    effect = {0: np.array([0.1, 0.5, 0, 0]), 1: np.array([-0.4, -0.2, 0, 0]), 2: np.full(4, 0.3)}
    study = make_study(effect, np.array([0.01, 0.02, 1, 1]), classes=[0, 1, 2])
    table = neuro.make_findings_table(study, neuro.RegionSpace(atlas), "m")
    assert table["direction"].tolist() == ["lower in class 1", "higher in class 0"]
    assert table["effect"].tolist() == [-0.4, 0.5]


def test_findings_of_edge_levels(atlas):
    levels = {
        "region": make_level_table("region", {"A": 1, "D": 2}, p_fwe=[0.5, 0.01]),
        "network": make_level_table("network", {"X - X": 1, "X - Y": 2}),
        "cluster": make_level_table("cluster", {1: 1}, features=[np.array([1, 3, 5])]),
    }
    effect = np.array([0.2, 0.3, -0.1, 0.5, -0.2, 0.1])  # AB, AC, AD, BC, BD, CD
    study, space = make_study(effect, np.ones(6), levels=levels), neuro.EdgeSpace(atlas, "triu")
    regions, blocks, clusters = (
        neuro.make_findings_table(study, space, "m", key) for key in levels
    )
    columns = ["id", "x", "n_features", "direction", "importance"]
    assert regions[columns].T.to_dict("list") == {"D": [40, 4, 3, "lower in patient", 2]}
    assert blocks["direction"].to_dict() == {"X - Y": "mixed", "X - X": "higher in patient"}
    assert blocks.loc["X - Y", ["n_features", "positive_fraction"]].tolist() == [4, 0.5]
    assert blocks.loc["X - Y", "effect"] == pytest.approx(0.125)
    columns = ["source_name", "target_name", "regions", "n_features"]
    assert clusters.loc[1, columns].tolist() == ["B", "C", "C, A, B, D", 3]
    assert space.map(blocks).values.tolist() == [1, 2, 2, 2, 2, 0]

    study.tests["m"].kind = "association"
    levels["network"]["statistic"] *= -1
    assert set(neuro.make_findings_table(study, space, "m", "network").direction) == {
        "lower in patient"
    }


@pytest.mark.parametrize("is_whole", [False, True])
def test_findings_of_voxel_clusters(is_whole):
    affine = nib.affines.from_matvec(np.diag([-2.0, 2, 3]), [10, -4, 6])
    mask, labels = np.array([[0, 1, 1, 1, 1, 1], [0, 1, 2, 2, 0, 0]], np.uint8)[..., None, None]
    atlas = neuro.Atlas.from_files(make_image(labels, affine), make_label_table("AB"))
    space = neuro.VoxelSpace(make_image(mask, affine), atlas)
    effect = np.array([0, -0.2, -0.5, -0.3, 0, 0.4]).reshape(mask.shape)
    effect = effect if is_whole else effect[mask > 0]
    members = [np.array([0, 1, 2]) + is_whole, np.array([4]) + is_whole]
    levels = {"cluster": make_level_table("cluster", {1: 2, 2: 1}, features=members)}
    levels["cluster"].attrs["shape"] = effect.shape
    study = make_study(effect, np.where(effect > 0, 0.01, 1), levels=levels)
    clusters = neuro.make_findings_table(study, space, "m", "cluster")
    columns = ["x", "y", "z", "name", "regions", "size_mm3", "direction"]
    assert clusters[columns].to_numpy().tolist() == [
        [6, -4, 6, "B", "B, A", 36, "lower in patient"],
        [0, -4, 6, "Unassigned", "", 12, "higher in patient"],
    ]
    assert neuro.make_findings_table(study, space, "m")["x"].to_dict() == {4: 0}

    levels["cluster"] = levels["cluster"][:0]
    empty = neuro.make_findings_table(study, space, "m", "cluster")
    assert empty.empty and list(empty.columns) == list(clusters.columns)


def test_findings_locate_grayordinates():
    space = neuro.GrayordinateSpace(make_grayordinates(), neuro.Atlas.from_files(make_dlabel()))
    p_fwe = np.ones(11)
    p_fwe[[6, 10]] = 0.01, 0.02
    levels = {"region": make_level_table("region", {"nucleus_L": 1})}
    study = make_study(np.ones(11), p_fwe, levels=levels)
    regions = neuro.make_findings_table(study, space, "m", "region")
    assert regions[["x", "y", "z"]].to_numpy().tolist() == [[-3, 1, 2]]
    table = neuro.make_findings_table(study, space, "m")
    assert table.loc[6, ["structure", "vertex", "name"]].tolist() == ["cortex_right", 4, "front_R"]
    assert table.loc[10, ["structure", "x", "y", "z"]].tolist() == ["thalamus_left", -4, 2, 2]
    assert pd.isna(table.loc[10, "vertex"]) and np.isnan(table.loc[6, "x"])  # no known mesh


def test_findings_place_vertices_on_midthickness():
    from nilearn.datasets import load_fsaverage

    axis = nib.cifti2.BrainModelAxis.from_surface([7, 900], 10_242, "cortex_right")
    study = make_study(np.ones(2), np.array([1, 0.01]))
    table = neuro.make_findings_table(study, neuro.GrayordinateSpace(axis), "m")
    meshes = load_fsaverage()
    points = [meshes[name].parts["right"].coordinates[900] for name in ("pial", "white_matter")]
    np.testing.assert_allclose(table[["x", "y", "z"]], [np.mean(points, 0)], rtol=1e-5)


def test_findings_of_own_level_have_no_location():
    levels = {"own": make_level_table("own", {"first": -1, "second": 2}, p_fwe=[0.01, 0.5])}
    study = make_study(np.ones(2), np.ones(2), levels=levels)
    table = neuro.make_findings_table(study, neuro.VoxelSpace(make_line_image([1, 1])), "m", "own")
    assert table["direction"].to_dict() == {"first": "lower in patient"}


def test_findings_reject_clusters_of_reordered_columns(atlas):
    space = neuro.EdgeSpace(atlas, "triu")
    effect = pd.Series(1.0, space.get_levels("network")["network"].index[::-1])
    levels = {"cluster": make_level_table("cluster", {1: 1}, features=[np.array([0])])}
    with pytest.raises(ValueError, match=r"space\.reorder"):
        neuro.make_findings_table(make_study(effect, effect, levels=levels), space, "m", "cluster")


def test_findings_reject_invalid_arguments(atlas):
    study, space = make_study(np.ones(4), np.ones(4)), neuro.RegionSpace(atlas)
    with pytest.raises(ValueError, match="method must be one of 'm'; got 'haufe'"):
        neuro.make_findings_table(study, space, "haufe")
    with pytest.raises(ValueError, match="level must be one of None; got 'network'"):
        neuro.make_findings_table(study, space, "m", "network")
    with pytest.raises(ValueError, match="alpha must be above 0"):
        neuro.make_findings_table(study, space, "m", alpha=5)
    with pytest.raises(TypeError, match="space must be a space"):
        neuro.make_findings_table(study, atlas, "m")
    with pytest.raises(ValueError, match="use RegionSpace"):
        neuro.make_findings_table(study, neuro.EdgeSpace(atlas, "tril"), "m")
    study.tests = {}
    with pytest.raises(ValueError, match="n_permutations"):
        neuro.make_findings_table(study, space, "m")
