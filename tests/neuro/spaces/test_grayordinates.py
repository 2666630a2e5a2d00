import shutil
import subprocess

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import neuro
from tests.neuro.helpers import make_label_table, make_line_image, make_noise
from tests.neuro.surfaces import (
    KEYS,
    NAMES,
    make_dlabel,
    make_dtseries,
    make_grayordinates,
    save_image,
)

VALUES = np.arange(11.0) - 4


@pytest.fixture
def space():
    template = make_dtseries(np.zeros((2, 11), np.float32))
    return neuro.GrayordinateSpace(template, neuro.Atlas.from_files(make_dlabel()))


def test_map_gives_regions_dscalar_and_surface(space, tmp_path):
    brain = space.map(VALUES)
    assert brain.regions("signed")["importance"].tolist() == [-3.5, 1.5, -2, 1.5, 5]
    assert brain.regions()["n_features"].tolist() == [2, 2, 1, 2, 2]
    path = brain.save(tmp_path) / "importance.dscalar.nii"
    assert nib.load(path).header.get_axis(1) == make_grayordinates()
    assert space.map(path).values.tolist() == VALUES.tolist()
    cells = space.get_cell_surface()
    assert cells.right.tolist() == [-1, 4, 5, -1, 6, 7]
    assert cells.subcortical.fill_volume(brain.values)[2, 1, 1] == 6
    groups = space.feature_mask(np.zeros((3, 11)), by="region")
    assert groups.tolist() == np.where(KEYS == 0, 5, KEYS - 1).tolist()


def test_grayordinate_space_rejects_mismatched_inputs(space):
    with pytest.raises(ValueError, match=r"shape \(12,\).*11 grayordinates"):
        space.map(np.ones(12))
    with pytest.raises(ValueError, match=r"1 grayordinate\(s\).*back_L"):
        space.map(np.where(KEYS == 3, np.nan, 1))
    reoriented = neuro.GrayordinateSpace(make_grayordinates()[::-1]).map(VALUES).to_cifti()
    with pytest.raises(ValueError, match="not the 11 of the scans"):
        space.map(reoriented)
    with pytest.raises(ValueError, match=r"no volume.*to_cifti"):
        space.map(VALUES).to_nifti()
    with pytest.raises(ValueError, match="must be a CIFTI dtseries"):
        neuro.GrayordinateSpace(make_line_image([1, 1]))
    with pytest.raises(TypeError, match="GrayordinateSpace"):
        neuro.VoxelSpace(make_dlabel())
    with pytest.raises(ValueError, match="no grayordinates"):
        neuro.VoxelSpace(make_line_image([1, 1])).map([1, 2]).to_cifti()


def test_to_cifti_warns_on_absent_regions(space):
    image = neuro.RegionSpace(space.atlas).map([10, 20, 30, 40, 50]).to_cifti()
    assert image.get_fdata().tolist() == [(10 * KEYS).tolist()]
    larger = neuro.Atlas.from_files(
        make_dlabel(), make_label_table([*list(NAMES.values())[1:], "f"])
    )
    with pytest.warns(UserWarning, match=r"omits 1 regions.*f \(id 6\)"):
        neuro.RegionSpace(larger).map(np.ones(6)).to_cifti()


def parcellate_with_workbench(dense, labels, kind, directory):
    """Return Workbench's mean over each parcel, by name."""
    if shutil.which("wb_command") is None:
        pytest.skip("Connectome Workbench is not installed")
    output = directory / f"means.{kind}.nii"
    command = ["wb_command", "-cifti-parcellate", dense, labels, "COLUMN", output]
    subprocess.run(command, check=True, capture_output=True)
    means = nib.load(output)
    return pd.DataFrame(means.get_fdata(), columns=means.header.get_axis(1).name)


@pytest.fixture(params=["simulated", "Brainnetome"])
def atlas_and_labels(request, tmp_path):
    if request.param == "simulated":
        path = save_image(make_dlabel(), tmp_path / "small.dlabel.nii")
        return neuro.Atlas.from_files(path), path
    path = request.getfixturevalue("brainnetome_files")["whole"]
    return neuro.brainnetome(surface=path), path


@pytest.mark.parametrize("features", ["edges", "grayordinates"])
def test_saved_dscalar_matches_workbench_means(atlas_and_labels, features, tmp_path):
    atlas, labels = atlas_and_labels
    edges = features == "edges"
    space = neuro.EdgeSpace(atlas, "tril") if edges else neuro.GrayordinateSpace(labels, atlas)
    brain = space.map(make_noise(space))
    directory = brain.save(tmp_path / "map", part="signed")
    reference = parcellate_with_workbench(
        directory / "importance.dscalar.nii", labels, "pscalar", tmp_path
    )
    actual = brain.regions("signed")
    np.testing.assert_allclose(reference.iloc[0][actual["name"]], actual["importance"], atol=1e-6)


def test_extract_matches_workbench_signals(atlas_and_labels, tmp_path):
    atlas, labels = atlas_and_labels
    axis = atlas.surface.axis
    data = np.random.default_rng(0).normal(100, 5, (5, len(axis))).astype(np.float32)
    scan = save_image(make_dtseries(data, axis), tmp_path / "a.dtseries.nii")
    reference = parcellate_with_workbench(scan, labels, "ptseries", tmp_path)
    np.testing.assert_allclose(atlas.extract(scan), reference[atlas.regions["name"]], rtol=1e-6)


def test_saved_dscalar_includes_subcortical_regions(brainnetome_files, tmp_path):
    atlas = neuro.brainnetome(brainnetome_files["volume"], brainnetome_files["cortex"])
    directory = neuro.RegionSpace(atlas).map(np.arange(1, 247)).save(tmp_path / "map")
    scalars = directory / "importance.dscalar.nii"
    assert atlas.extract(scalars).tolist() == [list(range(1, 247))]
    reference = parcellate_with_workbench(scalars, brainnetome_files["cortex"], "pscalar", tmp_path)
    assert reference.loc[0, ["L_A8m_L", "R_A8m_R", "R_lsOccG_R"]].tolist() == [1, 2, 210]
