"""Levels against plain oracles, and the maps and significance masks of their results."""

import itertools

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from scipy.sparse.csgraph import connected_components

import neuro
from neuro._spaces.significance import read_significance
from tests.neuro.helpers import make_image, make_label_table, make_level_table, make_line_image

EDGE_LAYOUTS = list(itertools.product(["tril", "triu", "matrix", "directed"], [False, True]))


@pytest.fixture
def atlas():
    return neuro.Atlas(make_label_table("ABCDE", network=["X", "Y", "X", "Z", "Y"]))


def list_entries(order, diagonal, n=5):
    """Return the (row, column) of each entry of a flattened input row."""
    offset = int(not diagonal)
    triangles = {"tril": np.tril_indices(n, -offset), "triu": np.triu_indices(n, offset)}
    return list(zip(*triangles.get(order, np.indices((n, n)).reshape(2, -1)), strict=True))


def label_components(graph, selected):
    indices = np.flatnonzero(selected)
    return connected_components(graph[indices][:, indices])[1]


@pytest.mark.parametrize(("order", "diagonal"), EDGE_LAYOUTS)
def test_get_levels_matches_edge_oracle(atlas, order, diagonal):
    levels = neuro.EdgeSpace(atlas, order, diagonal).get_levels("region", "network", "cluster")
    networks, entries = "XYXZY", list_entries(order, diagonal)
    assert len(levels["network"]) == len(levels["region"]) == len(entries)
    assert list(levels["region"].columns) == list("ABCDE")
    for index, (row, column) in enumerate(entries):
        endpoints = {row, column} if diagonal or row != column else set()
        assert set(np.flatnonzero(levels["region"].iloc[index])) == endpoints
        assert set(np.flatnonzero(levels["cluster"].toarray()[index])) == endpoints
        pair = networks[row], networks[column]
        block = " -> ".join(pair) if order == "directed" else " - ".join(sorted(pair))
        label = levels["network"].iloc[index]
        assert label == block if endpoints else pd.isna(label)
        assert set(levels["network"].index[index]) == {"ABCDE"[row], "ABCDE"[column]}
    assert levels["network"].value_counts().min() > 0  # Z has one region


def test_get_levels_pads_square_incidence(atlas):
    graph = neuro.EdgeSpace(atlas.subset([1, 2, 3]), "tril").get_levels("cluster")["cluster"]
    assert graph.toarray().astype(int).tolist() == [[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 0]]


def test_get_levels_quotes_ambiguous_block_names():
    atlas = neuro.Atlas(make_label_table("ABCD", network=["a - b", "a", "c", "b - c"]))
    blocks = neuro.EdgeSpace(atlas, "triu").get_levels("network")["network"]
    assert blocks.is_unique
    assert {"'a - b' - 'c'", "'a' - 'b - c'"} <= set(blocks)


def test_get_levels_has_55_blocks_for_ten_networks(real_data):
    directory = real_data / "hcp"
    atlas = neuro.Atlas.from_files(directory / "shen268.nii.gz", directory / "shen268_dseg.tsv")
    assert neuro.EdgeSpace(atlas, "tril").get_levels("network")["network"].nunique() == 55


def test_get_levels_names_features_like_inputs(atlas):
    space = neuro.RegionSpace(atlas)
    labels = space.get_levels("network")["network"]
    assert labels.to_dict() == dict(zip("ABCDE", "XYXZY", strict=True))
    inputs = pd.DataFrame(np.zeros((2, 5)), columns=[5, 4, 3, 2, 1])
    assert space.get_levels("network", inputs=inputs)["network"][4] == "Z"

    edges = neuro.EdgeSpace(atlas, "tril")
    columns = [f"{a}-{b}" for a, b in itertools.combinations("ABCDE", 2)]
    inputs = pd.DataFrame(np.zeros((2, 10)), columns=columns)
    assert edges.get_levels("network", inputs=inputs)["network"]["B-E"] == "Y - Y"
    with pytest.raises(ValueError, match=r"space\.reorder"):
        edges.get_levels("cluster", inputs=inputs)


def test_get_levels_rejects_missing_levels(atlas):
    with pytest.raises(ValueError, match="regions has no level 'cluster'"):
        neuro.RegionSpace(atlas).get_levels("cluster")
    with pytest.raises(ValueError, match="'lobe' is not a grouping"):
        neuro.EdgeSpace(atlas, "tril").get_levels("lobe")
    with pytest.raises(ValueError, match="no regions"):
        neuro.VoxelSpace(make_line_image([1, 1])).get_levels("region")
    with pytest.raises(ValueError, match="names is empty"):
        neuro.RegionSpace(atlas).get_levels()


def test_get_levels_labels_voxels_in_either_layout():
    atlas = neuro.Atlas.from_files(make_line_image([2, 2, 0, 1, 3]), make_label_table("ABC"))
    space = neuro.VoxelSpace(make_line_image([1, 0, 1, 1, 0]), atlas)
    masked = space.get_levels("region")["region"]
    assert list(masked.cat.categories) == ["A", "B"]
    assert masked.cat.codes.tolist() == [1, -1, 0]
    whole = space.get_levels("region", inputs=np.zeros((2, 1, 5, 1, 1)))["region"]
    assert whole.cat.codes.tolist() == [1, -1, -1, 0, -1]
    assert space.map(make_level_table("region", {"B": 4, "A": 7})).values.tolist() == [4, 0, 7]


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_voxel_clusters_match_ndimage(seed, is_whole):
    mask, selected = np.random.default_rng(seed).random((2, 6, 7, 5)) < 0.6
    space = neuro.VoxelSpace(make_image(mask.astype(np.uint8)))
    graph = space.get_levels("cluster", inputs=mask[None] if is_whole else None)["cluster"]
    selected &= mask
    row = selected.ravel() if is_whole else selected[mask]
    labels, expected = label_components(graph, row), ndimage.label(selected)[0]
    np.testing.assert_array_equal(labels + 1, expected[selected])
    assert (graph != graph.T).nnz == 0

    members = np.flatnonzero(row)[labels == np.bincount(labels).argmax()][:12]
    table = make_level_table("cluster", {1: 2}, features=[members])
    table.attrs["shape"] = mask.shape if is_whole else space.shape
    brain = space.map(table[["features", "importance"]])
    expected_mask = np.isin(np.arange(len(row)), members)
    np.testing.assert_array_equal(
        brain.values, 2 * (expected_mask[mask.ravel()] if is_whole else expected_mask)
    )


def test_voxel_clusters_stop_at_mni_midline():
    affine = nib.affines.from_matvec(np.diag([-2.0, 2, 2]), [4, 0, 0])  # x = 4, 2, 0, -2, -4
    mask = make_image(np.ones((5, 1, 1), np.uint8), affine)
    mask.set_sform(affine, "mni")
    graph = neuro.VoxelSpace(mask).get_levels("cluster")["cluster"]
    assert label_components(graph, np.ones(5)).tolist() == [0, 0, 0, 1, 1]


def test_grayordinate_clusters_follow_mesh_and_structures():
    from nilearn.datasets import load_fsaverage

    models, vertices = nib.cifti2.BrainModelAxis, np.arange(10_242)[::-1][5:]
    axis = models.from_surface(vertices, 10_242, "cortex_left")
    axis += models.from_surface(vertices, 10_242, "cortex_right")
    for name, row in (("thalamus_left", [1, 1, 0, 0]), ("thalamus_right", [0, 0, 1, 1])):
        axis += models.from_mask(np.reshape(row, (4, 1, 1)), name, np.eye(4))
    graph = neuro.GrayordinateSpace(axis).get_levels("cluster")["cluster"]
    labels = label_components(graph, np.ones(len(axis)))
    np.testing.assert_array_equal(labels, pd.factorize(axis.name)[0])

    faces = load_fsaverage()["pial"].parts["right"].faces
    for index in (0, 77, 10_236):
        vertex = vertices[index]
        expected = set(faces[(faces == vertex).any(1)].ravel()) & set(vertices) - {vertex}
        assert set(axis.vertex[graph[[len(vertices) + index]].indices]) == expected


@pytest.mark.parametrize(("order", "diagonal"), EDGE_LAYOUTS)
def test_map_inverts_get_levels(atlas, order, diagonal):
    space = neuro.EdgeSpace(atlas, order, diagonal)
    for level, labels in space.get_levels("network", ["network", "hemisphere"]).items():
        values = {name: index + 1.0 for index, name in enumerate(labels.cat.categories)}
        expected = space.map(labels.astype(object).map(values).fillna(0).to_numpy(float)).values
        table = make_level_table(level, values).iloc[::-1]
        np.testing.assert_array_equal(space.map(table).values, expected)
        statistic = space.map(table["statistic"])
        np.testing.assert_array_equal(statistic.values, 2 * expected)
        assert statistic.quantity == "Test statistic"
        np.testing.assert_array_equal(space.map(table[-1:]).values, expected == 1)


def test_map_of_edge_regions_is_region_map(atlas):
    table = make_level_table("region", dict(zip("EDCBA", range(5), strict=True)))
    for data in (table, table["importance"]):
        brain = neuro.EdgeSpace(atlas, "tril").map(data)
        assert isinstance(brain.space, neuro.RegionSpace)
        assert brain.values.tolist() == [4, 3, 2, 1, 0]


def test_map_counts_cluster_edges_once(atlas):
    space = neuro.EdgeSpace(atlas, "matrix")
    table = make_level_table("cluster", {1: 3, 2: -1}, features=[np.array([1, 5]), np.array([23])])
    edges = space.map(table).edges(3)
    assert edges["importance"].tolist() == [3, -1, 0]
    assert list(edges.index[:2]) == [(1, 2), (4, 5)]
    assert space.map(table[["features", "statistic"]]).values.max() == 6
    assert not space.map(table[:0]).values.any()
    with pytest.raises(ValueError, match="column 'features'"):
        space.map(table["statistic"])
    with pytest.raises(ValueError, match="indices up to 23"):
        neuro.EdgeSpace(atlas, "tril").map(table)
    table.attrs["shape"] = (5, 5)
    with pytest.raises(ValueError, match=r"up to 5 in rows of shape \(5, 5\)"):
        neuro.EdgeSpace(atlas, "tril").map(table[:1])


def test_map_rejects_level_of_another_space(atlas):
    with pytest.raises(ValueError, match=r"level 'network' \(X - Y\) are not groups of 5 regions"):
        neuro.RegionSpace(atlas).map(make_level_table("network", {"X - Y": 1}))


def test_read_significance_names_level_and_criterion(atlas):
    space, criterion = neuro.EdgeSpace(atlas, "triu"), " (family-wise p ≤ 0.05)"
    table = make_level_table("network", {"X - Z": 1, "X - X": 1}, p_fwe=np.float32([0.05, 0.06]))
    blocks = read_significance(space, table)
    assert np.flatnonzero(blocks.mask).tolist() == [2, 7]  # A to D, and C to D
    assert blocks.mark_features().meaning == "in significant network blocks" + criterion
    mask, meaning = blocks.mark_blocks("network")
    assert np.argwhere(mask).tolist() == [[0, 2], [2, 0]]
    assert meaning == "significant network blocks" + criterion
    mask, meaning = blocks.mark_cells()
    assert mask.tolist() == [True, False, True, True, False]
    assert meaning == "has edges in significant network blocks" + criterion

    custom = read_significance(space, table["p_fwe"] <= 0.1)
    assert (custom.count, custom.describe()) == (2, "significant network blocks")
    with pytest.raises(ValueError, match="True or False"):
        read_significance(space, table.assign(p_fdr=0.2)["p_fdr"])


def test_read_significance_marks_only_significant_regions_of_edges(atlas):
    table = make_level_table("region", {"A": 1, "D": 1}, p_fwe=[0.5, 0.01])
    for space in (neuro.EdgeSpace(atlas, "triu"), neuro.RegionSpace(atlas)):
        mask, meaning = read_significance(space, table).mark_cells()
        assert mask.tolist() == [False, False, False, True, False]
        assert meaning == "significant regions (family-wise p ≤ 0.05)"
