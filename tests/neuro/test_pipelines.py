"""The manual's recipes for each pipeline run as they are printed."""

import re
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2
from nilearn.connectome import ConnectivityMeasure

import neuro
from tests.neuro.helpers import make_image, make_label_table, make_line_image
from tests.neuro.io.scan_files import write_conn, write_roi_stats
from tests.neuro.surfaces import make_cifti, make_dlabel, make_dtseries, make_grayordinates

PAGE = Path(__file__).parents[2] / "docs" / "pipelines.md"
SIGNALS = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 5)), columns=list("ABCDE"))
GIGA_MATRIX = (
    "giga_connectome/sub-1/ses-1/func/sub-1_ses-1_task-rest_run-01_seg-Schaefer2018100Parcels"
    "7Networks_meas-PearsonCorrelation_desc-denoise{}_relmat.tsv"
)


@pytest.fixture
def run_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def execute_recipe(heading, fetched=None, blocks=slice(None), **names):
        monkeypatch.setattr(neuro, "fetch_brainnetome", lambda: fetched)
        section = PAGE.read_text(encoding="utf-8").split(f"\n## {heading}")[1].split("\n## ")[0]
        names |= {"neuro": neuro, "Path": Path}
        for block in re.findall(r"```python\n(.*?)```", section, re.DOTALL)[blocks]:
            exec(block, names)
        return names

    return execute_recipe


def create_parent_directory(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return path


def compute_edges(signals):
    return np.corrcoef(signals.T)[np.tril_indices(signals.shape[1], -1)]


@pytest.mark.parametrize("prefix", ["sub-1/func/sub-1", "sub-1/ses-2/func/sub-1_ses-2"])
def test_fmriprep_recipe_on_simulated_scans(run_recipe, prefix):
    rng = np.random.default_rng(0)
    motion = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
    confounds = pd.DataFrame(rng.normal(size=(300, 9)))
    confounds.columns = [*motion, "csf", "white_matter", "cosine00"]
    neural = rng.normal(size=(300, 3))
    neural[:, 1] += neural[:, 0]
    bold = 1000 + neural + 10 * confounds[["trans_x"]].to_numpy()
    bold[0] = 5000  # before the steady state
    confounds["non_steady_state_outlier00"] = np.eye(300)[0]
    stem = create_parent_directory(f"fmriprep/{prefix}_task-rest")
    confounds.to_csv(f"{stem}_desc-confounds_timeseries.tsv", sep="\t", index=False)
    Path(f"{stem}_desc-confounds_timeseries.json").write_text("{}")
    scan = make_image(bold.T.reshape(3, 1, 1, 300))
    scan.to_filename(f"{stem}_space-MNI152NLin6Asym_res-2_desc-preproc_bold.nii.gz")
    scan.to_filename(f"{stem}_space-MNI152NLin2009cAsym_res-2_desc-preproc_bold.nii.gz")

    X = run_recipe("fMRIPrep", neuro.Atlas.from_files(make_line_image([1, 2, 3])))["X"]
    np.testing.assert_allclose(X, [compute_edges(neural[1:])], atol=0.05)


def test_extract_rejects_fmriprep_default_template(brainnetome_files, real_data, tmp_path):
    scan = tmp_path / "sub-1_space-MNI152NLin2009cAsym_boldref.nii.gz"
    shutil.copyfile(real_data / "pipelines" / "fmriprep_boldref.nii.gz", scan)
    atlas = neuro.brainnetome(brainnetome_files["volume"])
    with pytest.raises(ValueError, match="MNI152NLin2009cAsym, and the atlas in MNI152NLin6Asym"):
        atlas.extract(scan)


@pytest.fixture
def space():
    atlas = neuro.Atlas.from_files(make_line_image([1, 2, 3, 4, 5]), make_label_table("ABCDE"))
    return neuro.EdgeSpace(atlas, "tril")


@pytest.mark.parametrize("entity", ["seg", "atlas"])  # by XCP-D's version
def test_xcp_d_recipe_on_simulated_matrices(run_recipe, entity):
    prefixes = {"sub-1/func/sub-1": SIGNALS, "sub-2/ses-1/func/sub-2_ses-1": SIGNALS**2}
    for prefix, signals in prefixes.items():
        for atlas, desc, volume_count in [
            (156, "", 30),
            (156, "_desc-26volumes", 26),
            (256, "", 9),
        ]:
            path = create_parent_directory(
                f"xcp_d/{prefix}_task-rest_run-1_space-fsLR_{entity}-4S{atlas}Parcels_"
                f"stat-pearsoncorrelation{desc}_relmat.tsv"
            )
            signals[list("CABED")][:volume_count].corr().to_csv(path, sep="\t", index_label="Node")
    labels = make_line_image([1, 2, 3, 4, 5])
    X = run_recipe("XCP-D", labels=labels, table=make_label_table("ABCDE"))["X"]
    np.testing.assert_allclose(X, [compute_edges(signals) for signals in prefixes.values()])


@pytest.mark.parametrize("mode", ["abcd", "linc"])
def test_xcp_d_series_omit_interpolated_volumes(space, mode, tmp_path):
    is_outlier = np.isin(np.arange(30), [3, 4, 5, 6, 20, 21])
    stem = tmp_path / "sub-1_ses-1_task-rest_run-1"
    flags = pd.DataFrame({"framewise_displacement": is_outlier, "exact_20": np.arange(30) > 25})
    flags.astype(int).to_csv(f"{stem}_outliers.tsv", sep="\t", index=False)
    retained = SIGNALS[~is_outlier]
    signals = retained.reindex(range(30)).interpolate() if mode == "abcd" else retained

    table = f"{stem}_space-fsLR_seg-Own_stat-mean_timeseries.tsv"
    signals.to_csv(table, sep="\t", index=False)
    ptseries = f"{stem}_space-fsLR_seg-Own_den-91k_stat-mean_timeseries.ptseries.nii"
    parcels = [(name, make_grayordinates()[[index]]) for index, name in enumerate(signals)]
    axes = cifti2.SeriesAxis(0, 1, len(signals)), cifti2.ParcelsAxis.from_brain_models(parcels)
    make_cifti(signals.to_numpy(), *axes, "ConnParcelSries").to_filename(ptseries)
    image = f"{stem}_space-MNI152NLin6Asym_res-2_desc-denoised_bold.nii.gz"
    make_image(signals.to_numpy().T.reshape(5, 1, 1, -1)).to_filename(image)
    for scan in (table, ptseries, space.atlas.extract(image)):
        np.testing.assert_allclose(space.connectivity(scan), compute_edges(retained))
    np.testing.assert_allclose(space.atlas.extract(image, sample_mask=None), signals)

    signals[1:].to_csv(table, sep="\t", index=False)
    with pytest.raises(ValueError, match=r"outliers\.tsv lists 30, of which 24 have low motion"):
        space.connectivity(table)
    flags.astype(int).rename(columns=str.upper).to_csv(f"{stem}_outliers.tsv", sep="\t")
    with pytest.raises(ValueError, match="must have a column framewise_displacement"):
        space.connectivity(table)


XCP_D = "sub-1_task-rest{}_space-fsLR_seg-{}_stat-pearsoncorrelation{}_relmat.tsv"


@pytest.mark.parametrize(
    ("template", "first", "second", "is_duplicate"),
    [
        (XCP_D.format("", "Own", "{}"), "", "_desc-26volumes", True),
        (XCP_D.format("", "{}", ""), "Own", "Other", True),
        (XCP_D.format("{}", "Own", ""), "_dir-AP_run-1", "", True),
        (GIGA_MATRIX, "Simple", "Scrubbing.5", True),
        ("sub-1_atlas-Own_reg-{}_desc-PearsonNilearn_correlations.tsv", "36P", "aCompCor", True),
        ("rfMRI_REST1_LR_Atlas{}_hp2000_clean.txt", "", "_MSMAll", True),
        (XCP_D.format("{}", "Own", ""), "_run-1", "_run-2", False),
        (XCP_D.format("", "Own", "{}"), "_desc-faces", "_desc-houses", False),
        ("sub-1_task-rest{}_relmat.tsv", "", "_run-2", False),
        ("{}/atlas-Own_relmat.tsv", "sub-1", "sub-2", False),
        ("resampled{}.tsv", "", "", False),
    ],
)
def test_vectorize_rejects_duplicate_acquisition(
    space, template, first, second, is_duplicate, tmp_path
):
    paths = [create_parent_directory(tmp_path / template.format(part)) for part in (first, second)]
    for path in paths:
        SIGNALS.corr().to_csv(path, sep="\t")
    for ordered in (paths, paths[::-1]):
        if is_duplicate:
            with pytest.raises(ValueError, match=r"same acquisition.*glob pattern"):
                space.vectorize(ordered)
        else:
            np.testing.assert_allclose(space.vectorize(ordered), [compute_edges(SIGNALS)] * 2)


@pytest.mark.parametrize("region", "ACE")
def test_giga_connectome_recipe_rejects_uncovered_region(run_recipe, space, region):
    signals = SIGNALS.add(SIGNALS["B"], axis=0).assign(**{region: 0.0}).to_numpy()
    matrix = ConnectivityMeasure(kind="correlation", standardize=False).fit_transform([signals])[0]
    for strategy in ("Simple", "Scrubbing.5"):
        path = create_parent_directory(GIGA_MATRIX.format(strategy))
        pd.DataFrame(matrix).to_csv(path, sep="\t", index=False)
    with pytest.raises(ValueError, match=rf"scan 0: every edge of {region} "):
        run_recipe("giga_connectome", blocks=slice(1), space=space)
    with pytest.raises(ValueError, match=rf"(?s)all exactly 0.*scan 0: {region} "):
        space.check(matrix[np.tril_indices(5, -1)][None])

    covered = np.flatnonzero(SIGNALS.columns != region)
    subset = neuro.EdgeSpace(space.atlas.subset(covered + 1), "tril")
    X = run_recipe("giga_connectome", blocks=slice(1), space=subset)["X"]
    np.testing.assert_allclose(X, [matrix[np.ix_(covered, covered)][np.tril_indices(4, -1)]])


@pytest.mark.parametrize("layout", ["thresholded", "clique"])
def test_vectorize_keeps_isolated_regions_of_sparse_matrix(layout):
    matrix = np.corrcoef(np.random.default_rng(0).normal(size=(20, 30)))
    matrix[matrix < 0.2] = matrix[7] = matrix[:, 7] = 0
    if layout == "clique":
        matrix = np.pad(np.ones((5, 5)), (0, 15))
    space = neuro.EdgeSpace(neuro.brainnetome().subset(range(1, 21)), "matrix")
    np.testing.assert_array_equal(space.vectorize(matrix), matrix)
    space.check(matrix[None])


def test_cpac_recipe_on_simulated_series(run_recipe, space):
    stem = "cpac/output/pipeline_cpac-default-pipeline/sub-1/ses-1/func/sub-1_ses-1_task-rest_run-1"
    for strategy, signals in {"default": SIGNALS, "defaultNoGSR": SIGNALS**2}.items():
        name = f"{stem}_atlas-CC200_space-MNI152NLin6ASym_reg-{strategy}_desc-Mean_timeseries.1D"
        write_roi_stats(create_parent_directory(Path(name)), signals, range(1, 6))
    X = run_recipe("giga_connectome", blocks=slice(1, 2), space=space)["X"]
    np.testing.assert_allclose(X, [compute_edges(SIGNALS)], atol=1e-5)


def test_conn_recipe_on_simulated_matrices(run_recipe, space):
    subjects = [SIGNALS, SIGNALS**2]
    path = "conn_project/results/firstlevel/RRC_01/resultsROI_Condition001.mat"
    matrices = [signals[list("CABED")].corr() for signals in subjects]
    write_conn(create_parent_directory(path), matrices, [f"atlas.{name}" for name in "CABED"])
    X = run_recipe("CONN", space=space)["X"]
    np.testing.assert_allclose(X, [compute_edges(signals) for signals in subjects])


def test_giga_connectome_recipe_on_real_files(run_recipe, real_data):
    directory = real_data / "pipelines"
    path = create_parent_directory(GIGA_MATRIX.format("Simple"))
    shutil.copyfile(directory / "giga_connectome_relmat.tsv", path)
    labels = real_data / "surface" / "Schaefer2018_100Parcels_7Networks_order.dlabel.nii"
    space = neuro.EdgeSpace(neuro.Atlas.from_files(labels), "tril")
    names = run_recipe("giga_connectome", blocks=slice(1), space=space)
    matrix = np.loadtxt(path, skiprows=1)
    np.testing.assert_allclose(names["X"], [matrix[np.tril_indices(100, -1)]])
    series = directory / "giga_connectome_timeseries.tsv"
    expected = compute_edges(np.loadtxt(series, skiprows=1))
    np.testing.assert_allclose(names["space"].connectivity(series), expected)


@pytest.mark.parametrize("labels", ["simulated", "Brainnetome"])
def test_hcp_recipe_on_simulated_scans(run_recipe, labels, request):
    if labels == "simulated":
        atlas = neuro.Atlas.from_files(make_dlabel())
    else:
        atlas = neuro.brainnetome(surface=request.getfixturevalue("brainnetome_files")["whole"])
    axis = atlas.surface.axis
    signals = np.random.default_rng(0).normal(size=(8, len(atlas))).astype(np.float32)
    data = signals[:, atlas.surface.get_region_indices(axis, "")]
    directory = "hcp/100307/MNINonLinear/Results/rfMRI_REST1_LR"
    for registration, values in {"Atlas": data[::-1] ** 2, "Atlas_MSMAll": data}.items():
        path = f"{directory}/rfMRI_REST1_LR_{registration}_hp2000_clean.dtseries.nii"
        make_dtseries(values, axis).to_filename(create_parent_directory(path))
    names = run_recipe("HCP", atlas, importance=data[0])
    np.testing.assert_allclose(names["X"], [compute_edges(signals)], atol=1e-6)
    np.testing.assert_array_equal(nib.load("results/importance.dscalar.nii").dataobj, data[:1])
