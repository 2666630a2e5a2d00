"""Maps that releases 0.2.0 and 0.3.0 saved load with their values, space, atlas and exports."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import neuro
from tests.neuro.surfaces import make_dlabel, make_grayordinates

DATA = Path(__file__).parents[1] / "data"
EXPORTS = DATA / "saved_0.2.0"
EXPECTED = {
    "edges": (neuro.EdgeSpace, (66,), np.arange(66) - 20),
    "directed": (neuro.EdgeSpace, (12, 12), np.delete(np.arange(144), np.s_[::13])),
    "regions": (neuro.RegionSpace, (12,), np.arange(12) - 3),
    "voxels": (neuro.VoxelSpace, (530,), np.arange(530) - 100),
    "surface_regions": (neuro.RegionSpace, (5,), np.arange(5) - 1),
    "grayordinates": (neuro.GrayordinateSpace, (11,), np.arange(11) - 4),
}


@pytest.fixture(params=["0.2.0", "0.3.0"])
def saved(request):
    return DATA / f"saved_{request.param}"


@pytest.mark.parametrize("name", EXPECTED)
def test_load_restores_values_and_space(saved, name):
    space_type, shape, values = EXPECTED[name]
    brain = neuro.load(saved / name)
    assert type(brain.space) is space_type
    assert brain.space.shape == shape
    np.testing.assert_array_equal(brain.values, values)


def test_load_restores_edge_order(saved):
    undirected, directed = (neuro.load(saved / name) for name in ("edges", "directed"))
    assert (undirected.space.order, undirected.space.diagonal) == ("triu", False)
    assert (directed.space.order, directed.space.diagonal) == ("directed", False)
    np.testing.assert_array_equal(undirected.matrix()[np.triu_indices(12, 1)], np.arange(66) - 20)
    expected = np.arange(144).reshape(12, 12) * (1 - np.eye(12))
    np.testing.assert_array_equal(directed.matrix(), expected)


@pytest.mark.parametrize("name", ["edges", "directed", "regions"])
def test_load_restores_volume_atlas(saved, name):
    atlas = neuro.load(saved / name).space.atlas
    expected = neuro.brainnetome().subset(range(1, 13)).with_spheres()
    assert (atlas.name, atlas.history) == (expected.name, expected.history)
    pd.testing.assert_frame_equal(atlas.regions, expected.regions)
    assert atlas.volume.to_bytes() == expected.volume.to_bytes()


@pytest.mark.parametrize("name", ["surface_regions", "grayordinates"])
def test_load_restores_surface_atlas(saved, name):
    atlas, expected = neuro.load(saved / name).space.atlas, neuro.Atlas.from_files(make_dlabel())
    pd.testing.assert_frame_equal(atlas.regions, expected.regions, check_dtype=False)
    np.testing.assert_array_equal(atlas.surface.left, expected.surface.left)
    np.testing.assert_array_equal(atlas.surface.right, expected.surface.right)
    assert atlas.surface.axis == make_grayordinates()
    assert atlas.volume is None


@pytest.mark.parametrize("name", EXPECTED)
def test_load_reproduces_tables_and_images(saved, name, tmp_path):
    brain = neuro.load(saved / name)
    brain.save(tmp_path)
    old, new = (
        json.loads((path / "importance.json").read_bytes()) for path in (EXPORTS / name, tmp_path)
    )
    for key in ("atlas", "space", "aggregation", "files"):
        assert new[key] == old[key]
    for file_name in set(old["files"]) - {"map.npz"}:
        old_path, new_path = EXPORTS / name / file_name, tmp_path / file_name
        if ".nii" in file_name:
            old_image = nib.load(old_path)
            image = brain.to_cifti() if "dscalar" in file_name else brain.to_nifti()
            np.testing.assert_array_equal(image.dataobj, old_image.dataobj)
            assert nib.load(new_path).to_bytes() == old_image.to_bytes()
        else:
            assert new_path.read_text("utf-8") == old_path.read_text("utf-8"), file_name
