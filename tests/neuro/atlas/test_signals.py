from pathlib import Path

import nibabel as nib
import nilearn
import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2
from nilearn.maskers import NiftiLabelsMasker

import neuro
from neuro._io import images
from tests.neuro.helpers import make_image, make_line_image
from tests.neuro.surfaces import (
    KEYS,
    make_cifti,
    make_dlabel,
    make_dtseries,
    make_grayordinates,
    make_label_gifti,
    save_image,
)

DATA = np.random.default_rng(0).normal(100, 5, size=(30, 11)).astype(np.float32)
MEANS = np.column_stack([DATA[:, key == KEYS].mean(1, float) for key in range(1, 6)])


@pytest.fixture
def atlas():
    return neuro.Atlas.from_files(make_dlabel())


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_extract_averages_dtseries_in_chunks(atlas, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_CHUNK_BYTES", 250)
    make_dtseries(DATA).to_filename(tmp_path / "a.dtseries.nii", dtype=dtype)
    exact = 1e-12 if dtype == np.float32 else 1e-3
    np.testing.assert_allclose(atlas.extract(tmp_path / "a.dtseries.nii"), MEANS, 0, exact)
    np.testing.assert_allclose(atlas.extract(make_dtseries(DATA)), MEANS)


def test_extract_matches_grayordinates_by_location(atlas):
    kept = np.array([8, 9, 10, 7, 6, 5, 4, 2, 1])
    signals = atlas.extract(make_dtseries(DATA[:, kept], make_grayordinates()[kept]))
    np.testing.assert_allclose(signals[:, 1:], MEANS[:, 1:])
    np.testing.assert_allclose(signals[:, 0], DATA[:, 1])


def test_extract_combines_surface_pair_and_volume():
    names = ["???", "a_L", "a_R"]
    pair = make_label_gifti([1] * 6, names, "Left"), make_label_gifti([2] * 6, names, "Right")
    volume = np.zeros((3, 2, 2), np.int16)
    volume[0, 0, 1], volume[1, 0, 1], volume[2, 1, 1] = 3, 1, 2  # stored with x reversed
    affine = nib.affines.from_matvec(2 * np.eye(3), [-4, 0, 0])
    regions = pd.DataFrame({"id": [1, 2, 3], "name": ["a_L", "a_R", "deep"]})
    volume[0, 0, 0] = 3
    atlas = neuro.Atlas(regions, make_image(volume, affine), surface=pair)
    expected = [DATA[:, :4].mean(1), DATA[:, 4:8].mean(1), DATA[:, 9]]
    np.testing.assert_allclose(atlas.extract(make_dtseries(DATA)).T, expected, 1e-6)


def test_extract_rejects_mismatched_geometry(atlas, sphere_atlas):
    with pytest.raises(ValueError, match=r"32,492 vertices per hemisphere \(fs_LR_32k\).*of 6"):
        atlas.extract(make_dtseries(DATA, make_grayordinates(32492)))
    with pytest.raises(ValueError, match=r"3 x 3 x 3 mm.*not on the grid.*2 x 2 x 2 mm"):
        atlas.extract(make_dtseries(DATA, make_grayordinates(affine=np.diag([3, 3, 3, 1]))))
    with pytest.raises(ValueError, match="no surface labels"):
        sphere_atlas.extract(make_dtseries(DATA))
    with pytest.raises(ValueError, match="no volume, only labels"):
        atlas.extract(sphere_atlas.volume)
    with pytest.raises(ValueError, match=r"got a dlabel.*from_files"):
        atlas.extract(make_dlabel())
    with pytest.warns(UserWarning, match="nucleus_L"):
        assert np.isnan(
            atlas.extract(make_dtseries(DATA[:, :8], make_grayordinates()[:8]))[:, 4]
        ).all()


def test_extract_applies_dscalar_mask(atlas):
    data = DATA.copy()
    data[3, 0] = np.nan
    with pytest.raises(ValueError, match=r"front_L.*volumes 3"):
        atlas.extract(make_dtseries(data))
    inside = np.isfinite(data[3:4]).astype(np.float32)
    mask = make_cifti(inside, cifti2.ScalarAxis(["mask"]), make_grayordinates(), "ConnDenseScalar")
    np.testing.assert_allclose(atlas.extract(make_dtseries(data), mask=mask)[:, 0], DATA[:, 1])


def test_extract_rejects_truncated_dtseries(atlas, tmp_path):
    path = save_image(make_dtseries(DATA), tmp_path / "a.dtseries.nii")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match="truncated"):
        atlas.extract(path)


@pytest.mark.parametrize(
    "options",
    [{}, {"detrend": True, "standardize": "zscore_sample"}, {"high_pass": 0.01, "t_r": 2}],
)
def test_extract_cleaning_matches_nilearn_masker(options, tmp_path):
    rng = np.random.default_rng(0)
    labels, scan = (
        make_line_image([1, 1, 2, 3, 3]),
        make_image(rng.normal(100, 5, size=(5, 1, 1, 60))),
    )
    confounds = pd.DataFrame(rng.normal(size=(60, 3)), columns=["csf", "trans_x", "rot_x"])
    keep = np.delete(np.arange(60), [7, 8])
    masker = NiftiLabelsMasker(labels, **{"standardize": None} | options).fit()
    expected = masker.transform(scan, confounds, sample_mask=keep)
    confounds.to_csv(tmp_path / "confounds.tsv", sep="\t", index=False)
    for argument in (confounds, tmp_path / "confounds.tsv"):
        signals = neuro.Atlas.from_files(labels).extract(
            scan, argument, sample_mask=keep, **options
        )
        np.testing.assert_allclose(signals, expected, atol=1e-4)


def test_extract_keeps_constant_region_constant(atlas):
    data = DATA.copy()
    data[:, 2] = 1234.567
    confounds = np.random.default_rng(1).normal(size=(30, 2))
    signals = atlas.extract(
        make_dtseries(data), confounds, detrend=True, standardize="zscore_sample"
    )
    with pytest.raises(ValueError, match=r"(?s)constant.*back_L"):
        neuro.EdgeSpace(atlas, "tril").connectivity(signals)


def test_extract_rejects_invalid_confounds_and_options(atlas):
    scan = make_dtseries(DATA)
    directory = Path(nilearn.__file__).parent / "interfaces" / "fmriprep" / "data"
    with pytest.raises(
        ValueError, match=r"missing values in the columns .*derivative1.*load_confounds"
    ):
        atlas.extract(scan, directory / "test-v21_desc-confounds_timeseries.tsv")
    with pytest.raises(ValueError, match="each of the 30 volumes"):
        atlas.extract(scan, np.ones(29))
    with pytest.raises(ValueError, match="leave no degrees of freedom"):
        atlas.extract(scan, np.eye(30))
    with pytest.raises(TypeError, match="second as sample_mask"):
        atlas.extract(scan, (np.ones((30, 2)), None))
    with pytest.raises(TypeError, match="highpass is not an option"):
        atlas.extract(scan, highpass=0.01)
    with pytest.raises(ValueError, match="needs t_r"):
        atlas.extract(scan, low_pass=0.1)


def test_extract_matches_workbench_on_real_dtseries(brainnetome_files, real_data):
    directory = real_data / "pipelines"
    atlas = neuro.brainnetome(surface=brainnetome_files["whole"]).subset(range(1, 211))
    actual = atlas.extract(directory / "Conte69.MyelinAndCorrThickness.32k_fs_LR.dtseries.nii")
    reference = nib.load(directory / "brainnetome_by_workbench.ptseries.nii")
    names = [name[2:] for name in reference.header.get_axis(1).name]
    expected = pd.DataFrame(reference.get_fdata(), columns=names)[atlas.regions["name"]]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
