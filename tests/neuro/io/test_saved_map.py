import json
import os
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import neuro
from neuro._io.saved_map import write_text_atomically
from tests.neuro.helpers import make_label_table, make_line_image, make_noise


@pytest.fixture
def brain(sphere_atlas):
    space = neuro.EdgeSpace(sphere_atlas.subset([1, 2, 106, 211]), "triu")
    return space.map(make_noise(space) * 1e-9)


def read_contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_save_writes_files_and_sidecar(brain, tmp_path):
    extra = {"method": "Haufe", "k": np.int64(3), "model": Path("mlp.pt")}
    directory = brain.save(tmp_path / "new" / "map", part="signed", metadata=extra)
    sidecar = json.loads((directory / "importance.json").read_text())
    assert {*sidecar["files"], "importance.json"} == {path.name for path in directory.iterdir()}
    assert sidecar["metadata"] == {"method": "Haufe", "k": 3, "model": "mlp.pt"}
    assert sidecar["space"] == {"kind": "edges", "shape": [6], "order": "triu", "diagonal": False}
    assert (sidecar["atlas"]["name"], sidecar["atlas"]["n_regions"]) == ("Brainnetome", 4)
    assert sidecar["aggregation"]["volume"]["value"] == "Mean importance over edges"
    assert sidecar["versions"]["numpy"] == np.__version__
    edges = pd.read_csv(directory / "edges.tsv", sep="\t")
    np.testing.assert_allclose(brain.space.map(edges).values, brain.values, rtol=1e-13)
    np.testing.assert_allclose(np.loadtxt(directory / "brainnet.edge"), brain.matrix(), rtol=1e-8)
    nodes = np.loadtxt(directory / "brainnet.node", usecols=3)
    np.testing.assert_allclose(nodes, brain.regions("signed")["importance"], rtol=1e-8)
    blocks = pd.read_csv(directory / "blocks.tsv", sep="\t")
    np.testing.assert_allclose(
        blocks["importance"], brain.ranked_blocks(part="signed")["importance"]
    )
    volume = nib.load(directory / "importance.nii.gz")
    np.testing.assert_array_equal(volume.dataobj, brain.to_nifti("signed").dataobj)


def test_save_escapes_formulas_in_names(tmp_path):
    names = ["=1+1", 'say "a"\tb', "Précunéus, dorsal", "@home"]
    atlas = neuro.Atlas.from_files(make_line_image([1, 2, 3, 4]), make_label_table(names))
    directory = neuro.EdgeSpace(atlas, "tril").map(-np.arange(6)).save(tmp_path)
    saved = pd.read_csv(directory / "regions.tsv", sep="\t")
    assert list(saved["name"]) == ["'=1+1", *names[1:3], "'@home"]
    assert set(pd.read_csv(directory / "edges.tsv", sep="\t")["source_name"]) == set(
        saved["name"][:3]
    )
    assert list(neuro.Atlas(directory / "regions.tsv").regions["name"]) == names
    nodes = (directory / "brainnet.node").read_text(encoding="utf-8").splitlines()
    assert [len(node.split()) for node in nodes] == [6] * 4


def test_save_replaces_map_only_with_overwrite(brain, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    brain.save(tmp_path)
    voxels = neuro.VoxelSpace(make_line_image([1, 1])).map([1, 2])
    with pytest.raises(FileExistsError, match="overwrite=True"):
        voxels.save(tmp_path)
    voxels.save(tmp_path, overwrite=True)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["importance.json", "importance.nii.gz", "map.npz", "notes.txt"]


def test_save_never_replaces_user_files(brain, tmp_path):
    (tmp_path / "regions.tsv").write_text("mine")
    with pytest.raises(FileExistsError, match=r"regions\.tsv"):
        brain.save(tmp_path, overwrite=True)
    assert read_contents(tmp_path) == {tmp_path / "regions.tsv": b"mine"}


def test_save_failure_leaves_no_files(brain, tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="metadata"):
        brain.save(tmp_path / "a" / "map", metadata={"model": object()})

    def raise_disk_full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savetxt", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        brain.save(tmp_path / "a" / "map")
    assert read_contents(tmp_path) == {}


@pytest.mark.parametrize("failing_move", [0, 1, 2, 4, 7])
def test_save_interrupt_leaves_one_whole_map(brain, tmp_path, monkeypatch, failing_move):
    other = brain.space.map(np.ones(6))
    after = read_contents(other.save(tmp_path))
    before = read_contents(brain.save(tmp_path, overwrite=True))
    moves, replace = iter(range(99)), Path.replace

    def replace_or_interrupt(source, target):
        if next(moves) == failing_move:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        other.save(tmp_path, overwrite=True)
    assert read_contents(tmp_path) == (after if failing_move else before)  # move 0 is the commit


def test_save_ignores_foreign_sidecar(brain, tmp_path):
    (tmp_path / "importance.json").write_text('{"files": ["scans.csv"]}')
    (tmp_path / "scans.csv").write_text("mine")
    before = read_contents(tmp_path)
    with pytest.raises(FileExistsError, match="not from a saved map"):
        brain.save(tmp_path, overwrite=True)
    assert read_contents(tmp_path) == before


def test_save_escapes_formulas_in_column_names(tmp_path):
    atlas = neuro.Atlas.from_files(
        make_line_image([1, 2]), make_label_table("AB", **{"=cmd()": ["@a", "b"]})
    )
    atlas.regions[0.5] = ["+c", "d"]
    directory = neuro.RegionSpace(atlas).map([1, 2]).save(tmp_path)
    saved = pd.read_csv(directory / "regions.tsv", sep="\t")
    assert saved[["'=cmd()", "0.5"]].iloc[0].tolist() == ["'@a", "'+c"]
    assert neuro.Atlas(directory / "regions.tsv").regions["=cmd()"].tolist() == ["@a", "b"]


def test_save_overwrites_version_1_directory(real_data, tmp_path):
    first = real_data / "saved_0.1.0" / "edges"
    atlas = neuro.brainnetome(real_data / "brainnetome" / "BN_Atlas_246_3mm.nii.gz")
    brain = neuro.EdgeSpace(atlas.subset(range(1, 13)), "triu").map(np.arange(66) - 20)
    for path in first.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    brain.save(tmp_path, overwrite=True, metadata={"data": "made up"})
    for name in ("edges.tsv", "blocks.tsv", "brainnet.edge"):
        assert (tmp_path / name).read_bytes() == (first / name).read_bytes()
    old, new = (pd.read_csv(directory / "regions.tsv", sep="\t") for directory in (first, tmp_path))
    pd.testing.assert_frame_equal(new[old.columns], old)
    old, new = (json.loads((f / "importance.json").read_text()) for f in (first, tmp_path))
    added = {"format_version": 3, "files": sorted([*old["files"], "map.npz"])}
    added |= {"quantity": "Importance", "direction": ""}
    assert new | {"versions": None} == old | {"versions": None} | added


def test_save_warns_without_volume(small_atlas, tmp_path):
    with pytest.warns(UserWarning, match="no NIfTI"):
        neuro.RegionSpace(small_atlas).map([1, 2, 3, 4]).save(tmp_path)
    assert pd.read_csv(tmp_path / "regions.tsv", sep="\t")["importance"].tolist() == [1, 2, 3, 4]


def test_save_works_where_chmod_is_refused(brain, tmp_path, monkeypatch):
    def raise_not_permitted(*_, **__):
        raise PermissionError("Operation not permitted")

    for name in ("chmod", "utime", "symlink", "link"):  # as on a network share
        monkeypatch.setattr(os, name, raise_not_permitted)
    brain.save(tmp_path)
    brain.save(tmp_path, overwrite=True)
    np.testing.assert_array_equal(neuro.load(tmp_path).values, brain.values)
    write_text_atomically("page", tmp_path / "page.html")
    (tmp_path / "plain.txt").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
