import re

import nibabel as nib
import numpy as np
import pytest
from nilearn.masking import apply_mask
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

import neuro
from tests.neuro.helpers import PLOTS, assert_legible, get_views


@pytest.fixture(scope="module")
def abide(real_data):
    with np.load(real_data / "abide" / "connectomes.npz") as stored:
        return stored["X"], stored["site"]


def test_check_reports_abide_nan_regions(abide, aal):
    X, _ = abide
    with pytest.raises(ValueError, match="13 scan") as error:
        neuro.EdgeSpace(aal, "tril").check(X)
    named = dict(re.findall(r"scan (\d+): (.*)", str(error.value)))
    assert list(map(int, named)) == list(np.flatnonzero(np.isnan(X).any(1)))
    for scan, text in named.items():
        matrix = np.zeros((116, 116), int)
        matrix[np.tril_indices(116, -1)] = np.isnan(X[int(scan)])
        empty = aal.regions["name"][(matrix + matrix.T).sum(0) == 115]
        assert re.findall(r"(\w+) \(id", text) == list(empty)


def test_subset_keeps_every_abide_scan(abide, aal):
    X, _ = abide
    space = neuro.EdgeSpace(aal, "tril")
    keep = aal.regions.index < 9000  # the cerebrum
    rows = X[:, space.vectorize(np.outer(keep, keep)) > 0]
    smaller = neuro.EdgeSpace(aal.subset(aal.regions.index[keep]), space.order)
    smaller.check(rows)
    np.testing.assert_array_equal(smaller.map(rows[0]).matrix(), space.map(X[0]).matrix()[:90, :90])


def test_abide_classifier_reaches_figures_and_report(abide, aal, tmp_path):
    X, site = abide
    keep = np.isfinite(X).all(1) & (site != "OHSU")
    classifier = LogisticRegression().fit(X[keep], site[keep])
    assert cross_val_score(classifier, X[keep], site[keep]).mean() > 0.8
    brain = neuro.EdgeSpace(aal, "tril").map(classifier.coef_)
    for plot in PLOTS:
        assert_legible(plot(brain))
    page = neuro.report({"Site": brain}, tmp_path / "abide.html").read_text(encoding="utf-8")
    assert page.count("<img") == 6
    assert f">{brain.edges(1)['source_name'].item()}</button>" in page


def test_haxby_volume_round_trips_in_native_space(real_data):
    mask, bold = (nib.load(real_data / "haxby" / f"{name}.nii.gz") for name in ("mask", "bold"))
    first = bold.slicer[..., 0]
    brain = neuro.VoxelSpace(mask).map(apply_mask(first, mask))
    result = brain.to_nifti()
    np.testing.assert_array_equal(result.get_fdata(), first.get_fdata() * (mask.get_fdata() > 0))
    assert result.header["sform_code"] == mask.header["sform_code"]
    assert list(get_views(neuro.plot_volume(brain, bg_img=first))) == ["z = 0 mm", "colour bar"]
    with pytest.raises(ValueError, match="MNI"):
        neuro.plot_glass(brain)


def test_check_finds_uncovered_regions_in_development_data(real_data):
    X = np.load(real_data / "development" / "connectomes.npz")["X"]
    space = neuro.EdgeSpace(neuro.brainnetome().subset(range(1, 65)), "tril")
    has_zeros = (X == 0).any(axis=1)
    with pytest.raises(ValueError, match=rf"all exactly 0, in {has_zeros.sum()} scan\(s\)"):
        space.check(X)
    space.check(X[~has_zeros])
