import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import neuro
from tests.neuro.helpers import (
    flip_image,
    make_image,
    make_label_table,
    make_line_image,
    make_noise,
)
from tests.neuro.surfaces import make_dlabel, make_grayordinates, make_label_gifti

VERSION_1 = Path(__file__).parents[1] / "data" / "saved_0.1.0"


def make_mask(atlas):
    return flip_image(
        make_image((atlas.volume.get_fdata() > 0).astype(np.uint8), atlas.volume.affine)
    )


SPACES = {
    "tril": lambda atlas: neuro.EdgeSpace(atlas, "tril"),
    "triu with diagonal": lambda atlas: neuro.EdgeSpace(atlas, "triu", diagonal=True),
    "matrix": lambda atlas: neuro.EdgeSpace(atlas, "matrix"),
    "directed": lambda atlas: neuro.EdgeSpace(atlas, "directed"),
    "regions": neuro.RegionSpace,
    "voxels": lambda atlas: neuro.VoxelSpace(make_mask(atlas), atlas),
    "bare voxels": lambda atlas: neuro.VoxelSpace(make_mask(atlas)),
    "dlabel": lambda _: neuro.RegionSpace(neuro.Atlas.from_files(make_dlabel())),
    "hemispheres": lambda _: neuro.RegionSpace(
        neuro.Atlas.from_files([make_label_gifti([0, 1], "?a", side) for side in ("Left", "Right")])
    ),
    "grayordinates": lambda _: neuro.GrayordinateSpace(
        make_dlabel(), neuro.Atlas.from_files(make_dlabel())
    ),
    "bare cortex": lambda _: neuro.GrayordinateSpace(make_grayordinates()[:8]),
}


@pytest.mark.parametrize("kind", SPACES)
def test_load_round_trips_every_space(sphere_atlas, kind, tmp_path):
    atlas = sphere_atlas.subset([1, 2, 106, 211])
    atlas.regions["weight"] = [0.1, np.nan, 3, 4]
    atlas.regions["=own"] = ["n/a", "007", "NA", "é"]
    space = SPACES[kind](atlas)
    values = make_noise(space) * 1e-9
    values.flat[0] = 0
    brain = space.map(values)
    first = brain.save(tmp_path / "first", part="positive")
    loaded = neuro.load(first)
    assert type(loaded.space) is type(space)
    np.testing.assert_array_equal(loaded.values, brain.values)
    assert loaded.space.is_in_mni() == space.is_in_mni()
    if space.atlas is not None:
        pd.testing.assert_frame_equal(loaded.regions("signed"), brain.regions("signed"))
    second = loaded.save(tmp_path / "second", part="positive")
    for path in first.iterdir():
        assert (second / path.name).read_bytes() == path.read_bytes(), path.name


def test_loaded_map_draws_identical_figure(sphere_atlas, tmp_path):
    space = neuro.EdgeSpace(sphere_atlas.subset([1, 2, 106, 211]), "directed")
    brain = space.map(make_noise(space))
    figures = [neuro.plot_glass(one) for one in (brain, neuro.load(brain.save(tmp_path)))]
    for figure in figures:
        figure.canvas.draw()
    np.testing.assert_array_equal(*(figure.canvas.buffer_rgba() for figure in figures))


def test_load_rejects_newer_corrupt_or_missing_map(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no importance\.json"):
        neuro.load(tmp_path)
    neuro.VoxelSpace(make_line_image([1, 1])).map([1, 2]).save(tmp_path)
    archive, sidecar = tmp_path / "map.npz", tmp_path / "importance.json"
    archive.write_bytes(archive.read_bytes()[:200])
    with pytest.raises(ValueError, match=r"map\.npz is corrupt"):
        neuro.load(tmp_path)
    archive.unlink()
    with pytest.raises(FileNotFoundError, match=r"map\.npz is missing"):
        neuro.load(tmp_path)
    sidecar.write_text('{"format_version": 4}')
    with pytest.raises(ValueError, match=r"format version 4.*Upgrade"):
        neuro.load(tmp_path)
    sidecar.write_text('{"files": []}')
    with pytest.raises(ValueError, match=r"not written by BrainMap\.save"):
        neuro.load(tmp_path)


VERSION_1_VALUES = {"edges": np.arange(66) - 20, "regions": np.arange(12) - 3}


@pytest.mark.parametrize("kind", VERSION_1_VALUES)
def test_load_version_1_tables_with_atlas(sphere_atlas, kind):
    brain = neuro.load(VERSION_1 / kind, atlas=sphere_atlas.subset(range(1, 13)))
    assert brain.values.tolist() == VERSION_1_VALUES[kind].tolist()
    saved = pd.read_csv(VERSION_1 / kind / "regions.tsv", sep="\t")
    np.testing.assert_allclose(brain.regions()["importance"], saved["importance"])
    with pytest.raises(ValueError, match=r"atlas has 246 regions.*saved map 12"):
        neuro.load(VERSION_1 / kind, atlas=sphere_atlas)


def test_load_version_1_edges_recovers_volume(real_data):
    directory = real_data / "saved_0.1.0" / "edges"
    brain = neuro.load(directory)
    expected = neuro.brainnetome(real_data / "brainnetome" / "BN_Atlas_246_3mm.nii.gz")
    assert brain.values.tolist() == VERSION_1_VALUES["edges"].tolist()
    assert brain.space.order == "triu"
    volumes = brain.space.atlas.volume, expected.subset(range(1, 13)).volume
    np.testing.assert_array_equal(*(volume.dataobj for volume in volumes))
    assert brain.ranked_blocks()["n_features"].tolist() == [66]
    assert neuro.plot_connectome(brain).axes


def test_load_version_1_warns_on_zero_region(real_data):
    directory = real_data / "saved_0.1.0" / "regions"
    with pytest.warns(UserWarning, match=r"A8dl_R \(id 4\)\. The images are correct"):
        brain = neuro.load(directory)
    assert brain.values.tolist() == VERSION_1_VALUES["regions"].tolist()
    saved = nib.load(directory / "importance.nii.gz")
    np.testing.assert_array_equal(brain.to_nifti().dataobj, saved.dataobj)
    assert neuro.plot_glass(brain).axes


def test_load_version_1_voxels_without_mask():
    with pytest.warns(UserWarning, match=r"1 voxel\(s\) that are 0"):
        brain = neuro.load(VERSION_1 / "voxels")
    assert brain.values.tolist() == [value for value in range(-100, 430) if value]
    saved = nib.load(VERSION_1 / "voxels" / "importance.nii.gz")
    np.testing.assert_array_equal(brain.to_nifti().dataobj, saved.dataobj)
    with pytest.raises(ValueError, match=r"mask \(800 voxels\) is not the one"):
        neuro.load(VERSION_1 / "voxels", mask=make_image(np.ones(saved.shape), saved.affine))


def test_load_version_1_voxels_with_mask(real_data):
    (mask,) = (real_data / "haxby").glob("mask*")
    assert neuro.load(VERSION_1 / "voxels", mask=mask).values.tolist() == list(range(-100, 430))


def save_as_version_1(brain, directory, part=None):
    """Save in version 1, which is the current format without its archive and version number."""
    sidecar = json.loads((brain.save(directory, part=part) / "importance.json").read_text())
    del sidecar["format_version"]
    (directory / "importance.json").write_text(json.dumps(sidecar))
    (directory / "map.npz").unlink()
    return directory


def test_load_version_1_resolves_tied_regions(tmp_path):
    atlas = neuro.Atlas.from_files(
        make_line_image([1, 1, 0, 0, 2, 3]), make_label_table(["=a", "NA", "007"])
    )
    loaded = neuro.load(save_as_version_1(neuro.RegionSpace(atlas).map([2, 2, 1]), tmp_path / "a"))
    assert loaded.space.atlas.volume.get_fdata().ravel().tolist() == [1, 1, 0, 0, 2, 3]
    assert loaded.regions()["name"].tolist() == ["=a", "NA", "007"]

    # The first region's edges cancel, so the signed image leaves it blank.
    edges = neuro.EdgeSpace(atlas, "triu").map([1, -1, 5])
    with pytest.warns(UserWarning, match=r"=a \(id 1\)\. So there are no images"):
        loaded = neuro.load(save_as_version_1(edges, tmp_path / "b", "signed"))
    assert loaded.space.atlas.volume is None
    assert loaded.values.tolist() == [1, -1, 5]


def test_load_version_1_warns_on_lost_signs(tmp_path):
    brain = neuro.VoxelSpace(make_line_image([1, 0, 1])).map([1, -2])
    with pytest.warns(UserWarning, match="part='abs', so it has only that part"):
        assert neuro.load(save_as_version_1(brain, tmp_path, "abs")).values.tolist() == [1, 2]


def test_load_reads_only_the_archive(sphere_atlas, tmp_path):
    atlas = sphere_atlas.subset([1, 2, 3, 4])
    lower, upper = (neuro.EdgeSpace(atlas, order).map(np.arange(6)) for order in ("tril", "triu"))
    directory = lower.save(tmp_path / "lower")
    (upper.save(tmp_path / "upper") / "map.npz").replace(directory / "map.npz")
    np.testing.assert_array_equal(neuro.load(directory).matrix(), upper.matrix())
    for path in set(directory.iterdir()) - {directory / "map.npz"}:
        path.unlink()
    np.testing.assert_array_equal(neuro.load(directory).matrix(), upper.matrix())


def test_load_rejects_archive_older_than_sidecar(sphere_atlas, tmp_path):
    neuro.EdgeSpace(sphere_atlas.subset(range(1, 13)), "tril").map(np.ones(66)).save(tmp_path)
    old_archive = VERSION_1.with_name("saved_0.2.0") / "edges" / "map.npz"
    (tmp_path / "map.npz").write_bytes(old_archive.read_bytes())
    with pytest.raises(ValueError, match=r"map\.npz is from another save"):
        neuro.load(tmp_path)
