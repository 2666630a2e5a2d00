"""Files that carry region names or ids are joined by them, in each program's own layout."""

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

import neuro
from tests.neuro.helpers import make_label_table
from tests.neuro.io.scan_files import write_conn, write_netcc, write_netts, write_roi_stats

NAMES, IDS = ["Alpha_L", "Beta.1", "Gamma_L", "Delta_R"], [1, 3, 5, 20]
SIGNALS = np.random.default_rng(0).integers(-999, 999, (20, 4)).astype(float)
MATRIX = np.corrcoef(SIGNALS.T)
EDGES = MATRIX[np.tril_indices(4, -1)]


@pytest.fixture
def space():
    return neuro.EdgeSpace(neuro.Atlas(make_label_table(NAMES, IDS)), "tril")


def write_savetxt(path, values, labels, separator, **options):
    np.savetxt(path, values, header=separator.join(map(str, labels)), **options)


def write_matlab(path, values, names):
    savemat(path, {"values": values, "names": names})


# By file name. Each takes the path, the values, the names and the ids.
SERIES_WRITERS = {
    "savetxt_commas.txt": lambda p, x, names, _: write_savetxt(p, x, names, ","),
    "savetxt_spaces.csv": lambda p, x, names, _: write_savetxt(p, x, names, " ", delimiter=","),
    "savetxt_tabs.txt": lambda p, x, names, _: write_savetxt(p, x, names, "\t"),
    "savetxt_bare.txt": lambda p, x, names, _: write_savetxt(p, x, names, ", ", comments=""),
    "savetxt_ids.txt": lambda p, x, _, ids: write_savetxt(p, x, ids, ",", fmt="%d"),
    "integers.csv": lambda p, x, _, ids: pd.DataFrame(x, columns=ids).to_csv(p, index=False),
    "cpac.1D": lambda p, x, _, ids: write_roi_stats(p, x, ids),
    "roistats.txt": lambda p, x, _, ids: write_roi_stats(p, x, ids, "default"),
    "roistats_names.1D": lambda p, x, names, _: write_roi_stats(p, x, names, "1Dformat"),
    "labeled.netts": lambda p, x, _, ids: write_netts(p, x, ids),
    "cell.mat": lambda p, x, names, _: write_matlab(p, x, np.array(names, object)),
    "char.mat": lambda p, x, names, _: write_matlab(p, x, names),
}
MATRIX_WRITERS = {
    "savetxt.txt": SERIES_WRITERS["savetxt_commas.txt"],
    "ids.netcc": lambda p, m, _, ids: write_netcc(p, {"CC": m}, ids),
    "names.netcc": lambda p, m, names, _: write_netcc(p, {"CC": m}, [1, 2, 3, 4], names),
    "conn.mat": lambda p, m, names, _: write_conn(p, [m], [f"atlas.{name}" for name in names]),
    "conn_bare.mat": lambda p, m, names, _: write_conn(p, [m], names),
    "conn_ids.mat": lambda p, m, _, ids: write_conn(p, [m], [f"a.cluster{i:03d}" for i in ids]),
    "cell.mat": SERIES_WRITERS["cell.mat"],
}


def generate_permutations():
    rng = np.random.default_rng(0)
    for order in [np.arange(4), *(rng.permutation(4) for _ in range(4))]:
        yield order, [NAMES[i] for i in order], [IDS[i] for i in order]


@pytest.mark.parametrize("file_name", SERIES_WRITERS)
def test_connectivity_is_invariant_to_region_order(space, file_name, tmp_path):
    subset = neuro.EdgeSpace(space.atlas.subset([1, 5, 20]), "tril")
    for order, names, ids in generate_permutations():
        SERIES_WRITERS[file_name](tmp_path / file_name, SIGNALS[:, order], names, ids)
        np.testing.assert_allclose(space.connectivity(tmp_path / file_name), EDGES)
        np.testing.assert_allclose(subset.connectivity([tmp_path / file_name]), [EDGES[[1, 3, 5]]])


@pytest.mark.parametrize("file_name", MATRIX_WRITERS)
def test_vectorize_is_invariant_to_region_order(space, file_name, tmp_path):
    path, subset = tmp_path / file_name, neuro.EdgeSpace(space.atlas.subset([1, 5, 20]), "tril")
    for order, names, ids in generate_permutations():
        MATRIX_WRITERS[file_name](path, MATRIX[np.ix_(order, order)], names, ids)
        np.testing.assert_allclose(space.vectorize(path), EDGES, atol=5e-5)
        np.testing.assert_allclose(subset.vectorize([path]), [EDGES[[1, 3, 5]]], atol=5e-5)


@pytest.mark.parametrize("file_name", [*SERIES_WRITERS, *MATRIX_WRITERS])
def test_readers_reject_labels_of_another_atlas(space, file_name, tmp_path):
    path, labels = tmp_path / file_name, (["One", "Two", "Three", "Four"], [1, 2, 4, 3])
    if file_name in MATRIX_WRITERS:
        MATRIX_WRITERS[file_name](path, MATRIX, *labels)
    else:
        SERIES_WRITERS[file_name](path, SIGNALS + 0.5, *labels)
    with pytest.raises(ValueError, match=r"not the names or ids|ids that the atlas lacks: 2, 4"):
        (space.vectorize if file_name in MATRIX_WRITERS else space.connectivity)(path)


def test_connectivity_never_reads_stated_ids_as_positions(space, tmp_path):
    path = write_roi_stats(tmp_path / "a.1D", SIGNALS, [1, 2, 3, 4])
    with pytest.raises(ValueError, match="label ids that the atlas lacks: 2, 4"):
        space.connectivity(path)


def test_connectivity_rejects_row_of_totals_in_roi_stats(space, tmp_path):
    path = write_roi_stats(tmp_path / "a.txt", SIGNALS, IDS, "default")
    path.write_text(path.read_text() + "Total\t\t1\t2\t3\t4\n")
    with pytest.raises(ValueError, match=r"Line 22 .* note"):
        space.connectivity(path)


def test_connectivity_rejects_integer_header_of_another_atlas(tmp_path):
    space = neuro.EdgeSpace(neuro.brainnetome().subset(range(1, 9)), "tril")
    signals = np.random.default_rng(0).integers(900, 1100, (20, 8))
    pd.DataFrame(signals, columns=range(2001, 2017, 2)).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(ValueError, match="unknown or ambiguous: 2001"):
        space.connectivity(tmp_path / "a.csv")


def test_vectorize_reads_integer_matrix_below_ids(space, tmp_path):
    counts = pd.DataFrame(np.round(MATRIX * 1000), IDS, IDS, int).iloc[::-1, ::-1]
    counts.to_csv(tmp_path / "a.csv", index=False)
    np.testing.assert_array_equal(space.vectorize(tmp_path / "a.csv"), np.round(EDGES * 1000))


@pytest.mark.parametrize("header", [f"regions: {' '.join(NAMES[::-1])}", str(["time", *NAMES])])
def test_connectivity_never_ignores_names_in_comment(space, header, tmp_path):
    np.savetxt(tmp_path / "a.txt", SIGNALS[:, ::-1], header=header)
    with pytest.raises(ValueError, match=r"comment in .*a\.txt names regions.*4 columns"):
        space.connectivity(tmp_path / "a.txt")


def test_connectivity_prefers_header_to_comment_of_same_width(space, tmp_path):
    table = pd.DataFrame(SIGNALS, columns=NAMES).iloc[:, ::-1].to_csv(sep=" ", index=False)
    (tmp_path / "a.txt").write_text("# four words of comment\n" + table)
    np.testing.assert_allclose(space.connectivity(tmp_path / "a.txt"), EDGES)


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(("header", "index"), [(True, True), (True, False), (False, False)])
@pytest.mark.parametrize("region", range(4))
def test_vectorize_reads_nan_row_from_pandas(space, delimiter, header, index, region, tmp_path):
    matrix = pd.DataFrame(MATRIX, NAMES, NAMES, copy=True)
    matrix.iloc[region] = matrix.iloc[:, region] = np.nan
    matrix.to_csv(tmp_path / "a.txt", sep=delimiter, header=header, index=index)
    expected = matrix.to_numpy()[np.tril_indices(4, -1)]
    np.testing.assert_allclose(space.vectorize(tmp_path / "a.txt"), expected)


def test_connectivity_reads_netts_without_ids(space, tmp_path):
    for signals in (SIGNALS, SIGNALS[:4]):  # a square file is also a row per region
        path = write_netts(tmp_path / "a.netts", signals)
        np.testing.assert_allclose(space.connectivity(path), space.connectivity(signals))


def test_vectorize_selects_matrix_of_netcc(space, tmp_path):
    path = write_netcc(tmp_path / "a.netcc", {"CC": MATRIX, "FZ": 2 * MATRIX}, IDS)
    np.testing.assert_allclose(space.vectorize(path), EDGES, atol=5e-5)
    np.testing.assert_allclose(space.vectorize(path, variable="FZ"), 2 * EDGES, atol=5e-5)
    with pytest.raises(ValueError, match="contains CC, FZ"):
        space.vectorize(path, variable="PC")


@pytest.mark.parametrize("file_name", ["ids.netcc", "labeled.netts", "conn.mat"])
@pytest.mark.parametrize("fraction", [0, 0.3, 0.6, 0.7])
def test_readers_reject_truncated_file(space, file_name, fraction, tmp_path):
    path, is_matrix = tmp_path / file_name, file_name in MATRIX_WRITERS
    (SERIES_WRITERS | MATRIX_WRITERS)[file_name](path, MATRIX if is_matrix else SIGNALS, NAMES, IDS)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=file_name):
        (space.vectorize if is_matrix else space.connectivity)(path)


@pytest.mark.parametrize("variable", [None, "Z"])
def test_vectorize_selects_atlas_among_conn_sources(space, variable, tmp_path):
    names = ["networks.DMN.PCC (1,-61,38)", *(f"atlas.{name}" for name in NAMES[::-1])]
    stack = np.random.default_rng(0).normal(size=(6, 5, 5))
    path = write_conn(tmp_path / "resultsROI_Condition001.mat", stack, names)
    expected = stack[:, :0:-1, :0:-1] * (1 - np.eye(4))
    for atlas in (space.atlas, neuro.Atlas(make_label_table(names[:0:-1]))):
        features = neuro.EdgeSpace(atlas, "directed").vectorize(path, variable=variable)
        np.testing.assert_array_equal(features, expected)


def test_vectorize_rejects_ambiguous_conn_sources(space, tmp_path):
    names = [f"{atlas}.cluster{label:03d}" for atlas in "ab" for label in IDS]
    path = write_conn(tmp_path / "a.mat", np.ones((1, 8, 8)), names)
    with pytest.raises(ValueError, match=r"a, b .* match the atlas equally well"):
        space.vectorize(path)
    space.atlas.regions["conn"] = names[4:]
    assert space.vectorize(path).tolist() == [1] * 6


def test_connectivity_reads_matlab_stack_with_scans_last(space, tmp_path):
    stack = np.random.default_rng(0).normal(size=(15, 4, 4))  # (time, regions, scans)
    savemat(tmp_path / "a.mat", {"signals": stack})
    expected = [np.corrcoef(stack[..., scan].T)[np.tril_indices(4, -1)] for scan in range(4)]
    np.testing.assert_allclose(space.connectivity(tmp_path / "a.mat"), expected)


def test_vectorize_reads_matlab_stack_that_is_square_only_with_scans_first(space, tmp_path):
    savemat(tmp_path / "a.mat", {"matrices": [MATRIX] * 15})
    np.testing.assert_allclose(space.vectorize(tmp_path / "a.mat"), [EDGES] * 15)
    with pytest.raises(ValueError, match="symmetric matrix, not time series"):
        space.connectivity(tmp_path / "a.mat")
