import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2
from scipy.io import savemat

import neuro
from tests.neuro.helpers import make_label_table
from tests.neuro.surfaces import make_cifti, make_dtseries, make_grayordinates, save_image

NAMES = ["A8m_L", "A8m_R", "A8dl_L", "A8dl_R"]
SIGNALS = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 4)), columns=NAMES)
SHUFFLED = SIGNALS.iloc[:, [2, 0, 3, 1]]
EDGES = np.corrcoef(SIGNALS.T)[np.tril_indices(4, -1)]


@pytest.fixture
def space(small_atlas):
    return neuro.EdgeSpace(small_atlas, "tril")


def make_parcels_axis(names):
    axis = make_grayordinates()
    return cifti2.ParcelsAxis.from_brain_models([(n, axis[[i]]) for i, n in enumerate(names)])


def rename_to_ids(frame, prefix=""):
    return frame.rename(columns={name: f"{prefix}{i}" for i, name in enumerate(NAMES, 1)})


TIME_SERIES = {
    "named": SHUFFLED.to_csv(sep="\t", index=False),
    "pandas index": SHUFFLED.to_csv(),
    "counted from 0": SIGNALS.set_axis(range(4), axis=1).to_csv(sep="\t", index=False),
    "ids": rename_to_ids(SHUFFLED).to_csv(sep="\t", index=False),
    "ids as floats": "3.0e+00 1.0e+00 4.0e+00 2.0e+00\n"
    + SHUFFLED.to_csv(sep=" ", index=False, header=False),
    "AFNI": rename_to_ids(SHUFFLED, "#").to_csv(sep="\t", index=False),
    "indented AFNI with an index": " "
    + rename_to_ids(SHUFFLED, "#").to_csv(sep=" ", index_label=False),
    "no header": SIGNALS.to_csv(sep=" ", index=False, header=False),
    "comments": "# made by hand\n" + SIGNALS.to_csv(sep=" ", index=False, header=False),
    "decimal commas": "\ufeff" + SHUFFLED.to_csv(sep=";", decimal=",", index=False) + ";;;\n",
    "trailing tabs": SHUFFLED.to_csv(sep="\t", index=False).replace("\n", "\t\n"),
    "R": SHUFFLED.to_csv(sep=" ", index_label=False, quoting=2),
}


@pytest.mark.parametrize("variant", TIME_SERIES)
def test_connectivity_reads_text_variants(space, variant, tmp_path):
    (tmp_path / "a.tsv").write_text(TIME_SERIES[variant], encoding="utf-8")
    np.testing.assert_allclose(space.connectivity(tmp_path / "a.tsv"), EDGES)


def test_connectivity_reads_integer_first_row_as_data(space, tmp_path):
    integers = (SIGNALS * 100 + 1000).astype(int)
    integers.to_csv(tmp_path / "a.csv", index=False, header=False)
    np.testing.assert_allclose(space.connectivity(tmp_path / "a.csv"), space.connectivity(integers))


def test_connectivity_reads_mixed_file_formats(space, tmp_path):
    time, named = cifti2.SeriesAxis(0, 1, 20), make_parcels_axis(f"{n[-1]}_{n}" for n in SHUFFLED)
    save_image(
        make_cifti(SHUFFLED.to_numpy(), time, named, "ConnParcelSries"), tmp_path / "a.ptseries.nii"
    )
    np.save(tmp_path / "b.npy", SIGNALS)
    savemat(tmp_path / "c.mat", {"ROISignals": SIGNALS.to_numpy(), "TR": 2})
    paths = sorted(tmp_path.iterdir())
    for scans in (paths, np.array(list(map(str, paths))), pd.Series(list(map(str, paths)))):
        np.testing.assert_allclose(space.connectivity(scans), [EDGES] * 3)
    with pytest.raises(TypeError, match="no order"):
        space.connectivity(set(paths))


MATRIX = SHUFFLED.corr()
MATRICES = {
    "XCP-D": MATRIX.to_csv(sep="\t", index_label="Node"),
    "own title": MATRIX.to_csv(index_label="region"),
    "header only": MATRIX.to_csv(sep="\t", index=False),
    "rows in another order": MATRIX.sort_index().to_csv(),
    "rows by id": rename_to_ids(rename_to_ids(MATRIX).T).T.sort_index().to_csv(),
    "rows counted": MATRIX.set_axis(range(1, 5)).to_csv(),
    "bare": SIGNALS.corr().to_csv(sep=" ", index=False, header=False),
}


@pytest.mark.parametrize("variant", MATRICES)
def test_vectorize_reads_text_variants(space, variant, tmp_path):
    (tmp_path / "a.tsv").write_text(MATRICES[variant])
    np.testing.assert_allclose(space.vectorize([tmp_path / "a.tsv"]), [EDGES])


def test_vectorize_aligns_rows_of_directed_matrix(small_atlas, tmp_path):
    matrix = pd.DataFrame(np.arange(16.0).reshape(4, 4), NAMES, NAMES)
    matrix.iloc[[3, 1, 0, 2], [2, 0, 3, 1]].to_csv(tmp_path / "a.csv")
    assert (
        neuro.EdgeSpace(small_atlas, "directed").vectorize(tmp_path / "a.csv") == matrix.values
    ).all()


def test_vectorize_reads_stacks_and_variables(space, tmp_path):
    stack = np.array([SIGNALS.corr() * scale for scale in (1, 2, 3, 4)])
    np.save(tmp_path / "a.npy", stack)
    savemat(tmp_path / "a.mat", {"Z": np.moveaxis(stack, 0, 2), "other": np.eye(3)})
    expected = np.outer([1, 2, 3, 4], EDGES)
    np.testing.assert_allclose(space.vectorize(tmp_path / "a.npy"), expected)
    np.testing.assert_allclose(space.vectorize(tmp_path / "a.mat", variable="Z"), expected)
    for variable in (None, "z"):
        with pytest.raises(ValueError, match=r"contains Z \(4, 4, 4\), other \(3, 3\)"):
            space.vectorize(tmp_path / "a.mat", variable=variable)


@pytest.mark.parametrize("header", [True, False])
def test_subset_reads_files_of_parent_atlas(header, tmp_path):
    atlas = neuro.Atlas(make_label_table(NAMES))
    signals = (SHUFFLED if header else SIGNALS).assign(A8m_R=np.nan)
    signals.to_csv(tmp_path / "a.tsv", sep="\t", index=False, header=header, na_rep="n/a")
    with pytest.raises(ValueError, match=r"a\.tsv\): A8m_R \(id 2\)"):
        neuro.EdgeSpace(atlas, "tril").connectivity([tmp_path / "a.tsv"])
    space = neuro.EdgeSpace(atlas.subset([1, 3, 4]), "tril")
    np.testing.assert_allclose(space.connectivity(tmp_path / "a.tsv"), EDGES[[1, 3, 5]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SIGNALS.assign(V1=1.5).to_csv(index=False), "unknown or ambiguous: V1"),
        (SIGNALS[NAMES[:3]].to_csv(index=False), r"missing: A8dl_R.*atlas\.subset"),
        (SIGNALS.T.to_csv(index=False), "20 columns.*Transpose"),
        (SIGNALS.assign(V1=1.5).to_csv(index=False, header=False), "5 columns.*4 regions"),
        (TIME_SERIES["named"][:-30], "Line 21 .* truncated"),
        ("Subject 1\n" + TIME_SERIES["named"], "Line 2 .*title"),
        (TIME_SERIES["named"] + "1\t2\tthree\t4\n", "Line 22 .*'three'"),
        ("980;1;1;3\n1.012;3;5;4\n997;4;1;1\n", "1.012 .* thousands"),
        ("", "not a table"),
    ],
)
def test_connectivity_rejects_invalid_table(space, text, message, tmp_path):
    (tmp_path / "a.tsv").write_text(text)
    with pytest.raises(ValueError, match=message) as error:
        space.connectivity([tmp_path / "a.tsv"])
    assert "a.tsv" in str(error.value)


def test_readers_reject_wrong_scan_type(space, tmp_path):
    dense = save_image(make_dtseries(np.ones((3, 11), np.float32)), tmp_path / "a.dtseries.nii")
    with pytest.raises(ValueError, match=r"ptseries; got a dtseries.*atlas\.extract"):
        space.connectivity(dense)
    (tmp_path / "a.tsv").write_text(TIME_SERIES["named"])
    with pytest.raises(ValueError, match=r"square.*\(20, 4\).*connectivity"):
        space.vectorize(tmp_path / "a.tsv")
    (tmp_path / "a.tsv").write_text(MATRICES["XCP-D"])
    with pytest.raises(ValueError, match=r"symmetric matrix.*vectorize"):
        space.connectivity(tmp_path / "a.tsv")
    with pytest.raises(FileNotFoundError):
        space.vectorize(tmp_path / "none.pconn.nii")


def test_vectorize_reorders_real_pconn(real_data):
    path = real_data / "pipelines" / "cortex_fc_avg.pconn.nii"
    pconn = nib.load(path)
    names = list(pconn.header.get_axis(0).name)
    expected = pd.DataFrame(pconn.get_fdata(), names, names).sort_index().sort_index(axis=1)
    space = neuro.EdgeSpace(neuro.Atlas(make_label_table(sorted(names))), "triu")
    np.testing.assert_allclose(space.vectorize(path), expected.to_numpy()[np.triu_indices(360, 1)])
    with pytest.raises(ValueError, match=r"360 labels.*246 regions.*L_V1_ROI"):
        neuro.EdgeSpace(neuro.brainnetome(), "triu").vectorize(path)


@pytest.mark.parametrize("delimiter", "\t;,")
def test_vectorize_reads_names_starting_with_numbers(delimiter, tmp_path):
    names = {name: f"{index} {name}" for index, name in enumerate(NAMES)}
    MATRIX.rename(index=names, columns=names).to_csv(tmp_path / "a.txt", sep=delimiter)
    space = neuro.EdgeSpace(neuro.Atlas(make_label_table(names.values())), "tril")
    np.testing.assert_allclose(space.vectorize(tmp_path / "a.txt"), EDGES)
