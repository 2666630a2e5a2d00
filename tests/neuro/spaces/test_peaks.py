import nibabel as nib
import numpy as np
import pytest
from nilearn.reporting import get_clusters_table
from scipy.ndimage import gaussian_filter

import neuro
from neuro._report.rankings import create_rankings
from neuro._report.sources import ReportedMap
from tests.neuro.helpers import (
    AMYGDALA_L,
    FUSIFORM_R,
    make_image,
    make_label_table,
    make_line_image,
    make_single_edge_map,
)


def test_peaks_matches_nilearn_at_any_scale():
    data = gaussian_filter(np.random.default_rng(0).normal(size=(20, 18, 16)), 1.5)
    data /= data.std()
    affine = nib.affines.from_matvec(np.diag([-3.0, 3, 4]), [30, -20, -10])
    reference = get_clusters_table(
        make_image(data, affine), 1.5, cluster_threshold=20, two_sided=True
    )
    brain = neuro.VoxelSpace(make_image(np.ones(data.shape), affine)).map(data * 1e-12)
    actual = brain.peaks(None, threshold=1.5e-12, min_voxels=20)
    assert "1a" in actual.index or "2a" in actual.index
    assert actual.drop_duplicates("cluster")["importance"].abs().is_monotonic_decreasing
    actual, reference = actual.sort_values("importance"), reference.sort_values("Peak Stat")
    np.testing.assert_allclose(actual[["x", "y", "z"]], reference[["X", "Y", "Z"]])
    np.testing.assert_allclose(actual["importance"] * 1e12, reference["Peak Stat"])
    main = (reference["Cluster Size (mm3)"] != "").to_numpy()
    assert actual["size_mm3"][main].tolist() == reference["Cluster Size (mm3)"][main].tolist()


def test_peaks_includes_region_names():
    atlas = neuro.Atlas.from_files(
        make_line_image([1, 1, 0, 2, 0]), make_label_table("AB", long_name=["a a", "b b"])
    )
    space = neuro.VoxelSpace(make_line_image([1] * 5), atlas)
    brain = space.map([1, 2, 0, -5, 3])
    peaks = brain.peaks(threshold=1)
    assert peaks[["x", "importance", "size_mm3", "name", "full_name"]].to_numpy().tolist() == [
        [3, -5, 1, "B", "b b"],
        [4, 3, 1, "Unassigned", "Unassigned"],
        [1, 2, 2, "A", "a a"],
    ]
    assert brain.peaks()["id"].tolist() == [2]
    assert brain.peaks(1, "positive", threshold=1)["x"].tolist() == [4]
    assert space.map(np.zeros(5)).peaks().empty
    with pytest.raises(ValueError, match="needs a map of voxels"):
        neuro.RegionSpace(atlas).map([1, 2]).peaks()


def test_edge_details_include_names_and_coordinates():
    space = neuro.EdgeSpace(neuro.brainnetome().subset([1, FUSIFORM_R, AMYGDALA_L]), "tril")
    brain = make_single_edge_map(space)
    edges = brain.edges(details=True)
    assert edges["target_full_name"].iloc[0] == "Left amygdala, medial amygdala"
    assert edges["target_x"].iloc[0] == space.atlas.regions.loc[AMYGDALA_L, "x"]
    assert space.map(edges).values.tolist() == brain.values.tolist()
    _, table = next(create_rankings(ReportedMap("Planted", brain), None, top=1))
    assert [(cell.text, cell.detail) for cell in table.rows[0][1:]] == [
        ("mAmyg_L", "Left amygdala, medial amygdala (−19,\xa0−2,\xa0−20)"),
        ("1", ""),
    ]
