import numpy as np
import pandas as pd
import pytest
import torch
from nilearn.connectome import sym_matrix_to_vec
from scipy.spatial.distance import squareform

from neuro import Atlas, EdgeSpace, brainnetome
from tests.neuro.helpers import ORDERS, make_label_table, make_symmetric_matrix


@pytest.mark.parametrize(("order", "pair"), [("triu", [1, 4]), ("tril", [2, 3])])
def test_map_distinguishes_triangle_orders(small_atlas, order, pair):
    edges = EdgeSpace(small_atlas, order).map([0, 0, 1, 0, 0, 0]).edges(1)
    assert edges[["source", "target"]].to_numpy().tolist() == [pair]


def test_edge_space_requires_valid_order(small_atlas):
    with pytest.raises(TypeError, match="order"):
        EdgeSpace(small_atlas)
    with pytest.raises(ValueError, match="'tril', 'triu', 'matrix', 'directed'; got 'upper'"):
        EdgeSpace(small_atlas, "upper")


def test_vectorize_matches_nilearn_scipy_and_matlab(small_atlas):
    matrix = make_symmetric_matrix(4) * (1 - np.eye(4))
    tril = EdgeSpace(small_atlas, "tril").vectorize(matrix)
    np.testing.assert_array_equal(tril, sym_matrix_to_vec(matrix, discard_diagonal=True))
    np.testing.assert_array_equal(tril, matrix.ravel("F")[np.triu(matrix, 1).ravel("F") != 0])
    np.testing.assert_array_equal(
        EdgeSpace(small_atlas, "triu").vectorize(matrix), squareform(matrix)
    )


def test_matrix_preserves_edge_values(small_atlas):
    expected = [[0, 1, 2, 4], [1, 0, 3, 5], [2, 3, 0, 6], [4, 5, 6, 0]]
    assert EdgeSpace(small_atlas, "tril").map(np.arange(1, 7)).matrix().tolist() == expected


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("diagonal", [False, True])
def test_map_inverts_vectorize(order, diagonal):
    for n in (2, 3, 4, 9):
        space, matrix = (
            EdgeSpace(Atlas(make_label_table("ABCDEFGHI"[:n])), order, diagonal),
            make_symmetric_matrix(n, n),
        )
        (row,) = space.vectorize(torch.tensor(matrix)[None])
        expected = matrix if diagonal else matrix * (1 - np.eye(n))
        np.testing.assert_array_equal(space.map(row).matrix(), expected)


def test_vectorize_rejects_invalid_matrices(small_atlas):
    space = EdgeSpace(small_atlas, "tril")
    with pytest.raises(ValueError, match="Scan 1 of matrices is not symmetric"):
        space.vectorize([make_symmetric_matrix(4), np.triu(make_symmetric_matrix(4))])
    with pytest.raises(ValueError, match=r"4 x 4.*\(5, 5\)"):
        space.vectorize([make_symmetric_matrix(5)])
    fisher = make_symmetric_matrix(4) + np.diag([np.inf] * 4)
    assert np.isfinite(space.vectorize(fisher)).all()
    with pytest.raises(ValueError, match="diagonal"):
        EdgeSpace(small_atlas, "matrix").vectorize(fisher)


@pytest.mark.parametrize("order", ORDERS)
def test_connectivity_matches_pearson_correlation(small_atlas, order):
    rng = np.random.default_rng(0)
    scans = [rng.normal(10_000, 50, (length, 4)) for length in (4, 9, 30)]
    space = EdgeSpace(small_atlas, order)
    expected = space.vectorize([np.corrcoef(scan.T) for scan in scans])
    np.testing.assert_allclose(space.connectivity(scans), expected, atol=1e-12)
    np.testing.assert_allclose(space.connectivity(scans[1]), expected[1], atol=1e-12)
    frame = pd.DataFrame(scans[2], columns=small_atlas.regions["name"]).iloc[:, ::-1]
    np.testing.assert_allclose(space.connectivity([frame]), expected[2:], atol=1e-12)
    single = space.connectivity(torch.tensor(scans[2][None], dtype=torch.float32))
    assert single.dtype == np.float32
    np.testing.assert_allclose(single, expected[2:], atol=1e-4)


@pytest.mark.parametrize("value", [0, 0.1, np.nan, np.inf])
def test_connectivity_reports_empty_region(small_atlas, value):
    scans = np.random.default_rng(0).normal(size=(3, 30, 4))
    scans[2, :, 1] = value
    with pytest.raises(ValueError, match=r"scan 2: A8m_R \(id 2\)\n"):
        EdgeSpace(small_atlas, "tril").connectivity(scans)


def test_connectivity_keeps_order_and_errors_in_parallel(small_atlas):
    scans, space = (
        list(np.random.default_rng(0).normal(size=(50, 9, 4))),
        EdgeSpace(small_atlas, "matrix"),
    )
    np.testing.assert_allclose(space.connectivity(scans), [np.corrcoef(scan.T) for scan in scans])
    with pytest.raises(ValueError, match=r"scan 50 has shape \(9, 5\)"):
        space.connectivity([*scans, np.ones((9, 5))])


def test_connectivity_rejects_transposed_series(small_atlas):
    with pytest.raises(ValueError, match="Transpose"):
        EdgeSpace(small_atlas, "tril").connectivity([np.ones((4, 30))])


@pytest.mark.parametrize("order", ORDERS)
def test_check_reports_nan_by_scan_and_region(small_atlas, order):
    matrices = np.stack([make_symmetric_matrix(4)] * 3)
    matrices[1, 2, :] = matrices[1, :, 2] = matrices[2, 0, 3] = matrices[2, 3, 0] = np.nan
    space = EdgeSpace(small_atlas, order)
    layout = {"tril": np.tril_indices(4, -1), "triu": np.triu_indices(4, 1), "matrix": ()}[order]
    rows = matrices[:, *layout]
    message = r"scan 1: every edge of A8dl_L \(id 3\)\n  scan 2: 1 edge.*A8m_L to A8dl_R"
    with pytest.raises(ValueError, match=message):
        space.check(rows)
    with pytest.raises(ValueError, match=message):
        space.check(space.vectorize(matrices))
    with pytest.raises(ValueError, match="NaN or infinite for every edge of A8dl_L"):
        space.map(rows[1])


def test_undirected_space_rejects_asymmetric_matrices(small_atlas):
    matrices = np.stack([make_symmetric_matrix(4)] * 3)
    matrices[2, 0, 1] += 1
    matrices[2, 1, 0] -= 1
    space = EdgeSpace(small_atlas, "matrix")
    for inputs in (matrices, torch.tensor(matrices)[:, None], matrices.reshape(3, -1)):
        for call in (space.check, space.feature_mask):
            with pytest.raises(ValueError, match=r"Scan 2 of inputs is not symmetric.*'directed'"):
                call(inputs)


@pytest.mark.parametrize("diagonal", [False, True])
def test_directed_space_keeps_both_directions(diagonal):
    space = EdgeSpace(Atlas(make_label_table("ABCD", lobe=list("aabb"))), "directed", diagonal)
    matrix = np.zeros((4, 4))
    matrix[3, 0], matrix[0, 3], matrix[1, 1] = 8, -4, 2
    space.check(space.vectorize([matrix]))
    assert len(np.unique(space.feature_mask(matrix[None]))) == 16
    brain = space.map(matrix)
    assert brain.edges(2)["importance"].to_dict() == {(4, 1): 8, (1, 4): -4}
    np.testing.assert_array_equal(brain.matrix(), matrix * (diagonal | ~np.eye(4, dtype=bool)))
    assert brain.blocks(part="signed").to_numpy().tolist() == [[0.5 * diagonal, -1], [2, 0]]
    assert list(brain.ranked_blocks(part="signed").index[:2]) == [("b", "a"), ("a", "b")]
    sums = brain.regions()["importance"] * (6 + diagonal)
    np.testing.assert_allclose(sums, [12, 2 * diagonal, 0, 12])
    mask = space.feature_mask(matrix[None], "lobe")
    assert mask[0, 2] == mask[1, 3] != mask[3, 0]
    with pytest.raises(ValueError, match="no direction"):
        space.connectivity(np.eye(4))


@pytest.mark.parametrize("order", [*ORDERS, "directed"])
@pytest.mark.parametrize("missing", [np.nan, "n/a", pd.NA])
def test_vectorize_passes_empty_region_to_check(small_atlas, order, missing):
    matrix = pd.DataFrame(
        make_symmetric_matrix(4), small_atlas.regions["name"], small_atlas.regions["name"]
    ).astype(object)
    matrix.iloc[2, :] = matrix.iloc[:, 2] = missing
    space = EdgeSpace(small_atlas, order)
    rows = space.vectorize([make_symmetric_matrix(4), matrix])
    with pytest.raises(ValueError, match=r"scan 1: every edge of A8dl_L \(id 3\)\n"):
        space.check(rows)


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_check_detects_single_asymmetric_edge(scale):
    space = EdgeSpace(brainnetome(), "matrix")
    rng = np.random.default_rng(0)
    upper = np.triu(rng.uniform(0, scale, (246, 246)), 1)
    matrix = (upper + upper.T + np.eye(246)).astype(np.float32)
    space.check(matrix[None])
    for row, column in rng.permutation(246)[:40].reshape(20, 2):
        asymmetric = matrix.copy()
        asymmetric[row, column] += 2e-4 * scale
        with pytest.raises(ValueError, match="not symmetric"):
            space.check(asymmetric[None])
