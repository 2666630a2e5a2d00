"""A saved map of any format version loads whole, or is refused."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import neuro
from neuro._spaces import loading
from tests.neuro.helpers import make_label_table, make_line_image

DATA = Path(__file__).parents[1] / "data"


def copy_saved_map(version, kind, directory):
    """Return a directory of that version. Those of version 1 with an atlas list no image."""
    if version == 3:
        return neuro.load(DATA / "saved_0.2.0" / kind).save(directory)
    shutil.copytree(DATA / f"saved_0.{version}.0" / kind, directory)
    sidecar = json.loads((directory / "importance.json").read_text())
    sidecar["files"] = [name for name in sidecar["files"] if (directory / name).exists()]
    (directory / "importance.json").write_text(json.dumps(sidecar))
    return directory


def load_state(directory):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # version 1 has no mask
        brain = neuro.load(directory)
    space = brain.space
    names = None if space.atlas is None else space.atlas.regions["name"].to_dict()
    volume = brain.to_nifti().get_fdata().tobytes() if space.has_volume() else None
    return space.get_settings(), names, brain.values.tolist(), volume


def generate_damaged_contents(path, rng):
    content = path.read_bytes()
    for length in [0, len(content) - 2, *rng.integers(len(content), size=4)]:
        yield content[:length]
    if path.suffix == ".tsv":
        header, *rows = content.splitlines(keepends=True)
        yield b"".join([header, *rng.permutation(rows)])
        yield b"".join([header, *rows[: len(rows) // 2]])
        yield b"".join([header, *rows[1:], rows[-1]])
    elif path.suffix != ".json":  # only archives have a checksum
        # A zip file's directory is at its end.
        for index in [*rng.integers(len(content), size=8), *rng.integers(-300, 0, size=16)]:
            damaged = bytearray(content)
            damaged[index] ^= 1 << rng.integers(8)
            yield bytes(damaged)


@pytest.mark.parametrize("kind", ["edges", "regions", "voxels"])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_load_damaged_map_is_whole_or_refused(version, kind, tmp_path):
    directory = copy_saved_map(version, kind, tmp_path / "map")
    expected, rng, errors = load_state(directory), np.random.default_rng(0), []
    names = ["importance.json", "edges.tsv"]
    names += ["regions.tsv", "importance.nii.gz"] if version == 1 else ["map.npz"]
    for path in filter(Path.exists, (directory / name for name in names)):
        original = path.read_bytes()
        for content in generate_damaged_contents(path, rng):
            path.write_bytes(content)
            try:
                assert load_state(directory) == expected, path.name
            except ValueError as error:
                errors.append(str(error))
        path.write_bytes(original)
    assert errors
    assert [error for error in errors if str(directory) not in error] == []


@pytest.mark.parametrize("kind", ["edges", "regions"])
def test_load_version_1_sorts_regions(kind, tmp_path):
    directory = copy_saved_map(1, kind, tmp_path / "map")
    expected = load_state(directory)
    header, *rows = (directory / "regions.tsv").read_text().splitlines(keepends=True)
    (directory / "regions.tsv").write_text("".join([header, *rows[::-1]]))
    assert load_state(directory) == expected
    atlas = neuro.brainnetome().subset(range(1, 13))
    assert neuro.load(directory, atlas=atlas).values.tolist() == expected[2]


def test_load_version_1_keeps_region_named_like_missing_value(tmp_path):
    path = copy_saved_map(1, "regions", tmp_path / "map") / "regions.tsv"
    path.write_text(path.read_text().replace("A8m_R", "n/a"))
    assert neuro.load(path.parent).regions()["name"].tolist()[:2] == ["A8m_L", "n/a"]


def test_load_version_1_rejects_image_of_another_save(tmp_path):
    directory = copy_saved_map(1, "voxels", tmp_path / "map")
    make_line_image(np.ones(600)).to_filename(directory / "importance.nii.gz")
    with pytest.raises(ValueError, match=r"more than the 530 voxels.*another save"):
        neuro.load(directory)


def test_load_version_1_rejects_concurrent_overwrite(tmp_path, monkeypatch):
    directory = copy_saved_map(1, "regions", tmp_path / "map")
    edges, read_regions = neuro.load(DATA / "saved_0.2.0" / "edges"), loading._read_regions

    def overwrite_and_read(*arguments):
        edges.save(directory, overwrite=True)
        return read_regions(*arguments)

    monkeypatch.setattr(loading, "_read_regions", overwrite_and_read)
    with pytest.raises(ValueError, match="overwritten while it was read"):
        neuro.load(directory)


def save_as_version_2(brain, directory):
    """Save in version 2, which is the current format without the sidecar in its archive."""
    sidecar = json.loads((brain.save(directory) / "importance.json").read_text())
    (directory / "importance.json").write_text(json.dumps(sidecar | {"format_version": 2}))
    with np.load(directory / "map.npz") as archive:
        arrays = {name: archive[name] for name in archive if name != "sidecar"}
    np.savez(directory / "map.npz", **arrays)
    return directory


@pytest.mark.parametrize("file_name", ["map.npz", "importance.json"])
@pytest.mark.parametrize("other", ["tril", "directed", "regions", "voxels"])
def test_load_version_2_rejects_file_of_another_save(file_name, other, tmp_path):
    atlas = neuro.Atlas.from_files(make_line_image([1, 2, 3, 4]), make_label_table("ABCD"))
    brain = neuro.EdgeSpace(atlas, "triu").map(np.arange(6))
    if other == "voxels":
        other_map = neuro.VoxelSpace(make_line_image([1] * 6)).map(np.arange(6))
    elif other == "regions":
        other_map = neuro.RegionSpace(atlas).map(np.arange(4))
    else:
        other_map = neuro.EdgeSpace(atlas, other).map(pd.DataFrame(brain.matrix()))
    directory = save_as_version_2(brain, tmp_path / "first")
    (save_as_version_2(other_map, tmp_path / "second") / file_name).replace(directory / file_name)
    with pytest.raises(ValueError, match=r"first.*[Cc]opy (it|the directory) again"):
        neuro.load(directory)


def test_load_version_2_accepts_edited_or_missing_table(tmp_path):
    directory = copy_saved_map(2, "edges", tmp_path / "map")
    expected, path = load_state(directory), directory / "edges.tsv"
    pd.read_csv(path, sep="\t").sort_values("source").head(10).to_csv(path, sep="\t", index=False)
    assert load_state(directory) == expected
    path.write_text(path.read_text().replace("\t", ";"))
    assert load_state(directory) == expected
    path.unlink()
    assert load_state(directory) == expected


def test_load_between_steps_of_overwrite_gives_one_whole_map(tmp_path, monkeypatch):
    directory = copy_saved_map(3, "edges", tmp_path / "map")
    old = neuro.load(directory)
    new = neuro.EdgeSpace(old.space.atlas, "tril").map(-old.values)
    expected = [load_state(directory), load_state(new.save(tmp_path / "new"))]
    observed, replace = [], Path.replace

    def load_and_replace(source, target):
        observed.append(expected.index(load_state(directory)))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", load_and_replace)
    new.save(directory, overwrite=True)
    assert observed == [0] + [1] * 7
