"""The download, against a loopback server that acts as the mirrors."""

import gzip
import hashlib
import os

import numpy as np
import pytest

import neuro
from neuro._atlas import brainnetome as _brainnetome
from neuro._io import downloads, surfaces
from tests.download_server import FAILURES, serve_downloads

NAME = "BN_Atlas_246_2mm.nii.gz"
REAL_CHECKSUMS = dict(_brainnetome._SHA256)


@pytest.fixture(scope="module")
def payload(sphere_atlas):
    return gzip.compress(sphere_atlas.volume.to_bytes(), 1)


@pytest.fixture
def server(payload, monkeypatch, tmp_path):
    """Serve `payload` under every file name, from mirrors that are named for their behaviour."""

    def set_mirrors(*behaviors):
        mirrors = {f"{server.url}/{behavior}/": (2,) for behavior in behaviors}
        monkeypatch.setattr(_brainnetome, "_MIRRORS", mirrors)
        monkeypatch.setattr(_brainnetome, "_SURFACE_MIRRORS", list(mirrors))
        monkeypatch.setattr(surfaces, "_FS_LR_MIRRORS", list(mirrors))

    monkeypatch.setattr(surfaces, "_fetched_meshes", {})
    monkeypatch.setitem(_brainnetome._SHA256, 2, hashlib.sha256(payload).hexdigest())
    with serve_downloads(tmp_path) as server:
        server.default_content, server.set_mirrors = payload, set_mirrors
        server.get_behavior = lambda path: path.split("/")[1]
        set_mirrors("good")
        yield server


@pytest.fixture
def surface_files(real_data):
    return {path.name: path.read_bytes() for path in (real_data / "surface").iterdir()}


def list_file_names(directory):
    return sorted(path.name for path in directory.rglob("*") if path.is_file())


def test_fetch_brainnetome_downloads_once(server, sphere_atlas, tmp_path, capsys):
    atlas = neuro.fetch_brainnetome(surface=False)
    np.testing.assert_array_equal(atlas.volume.dataobj, sphere_atlas.volume.dataobj)
    assert list_file_names(tmp_path / "brainnetome") == [NAME, "TERMS.txt"]
    assert "non-commercial" in capsys.readouterr().err
    server.set_mirrors("down")
    assert neuro.fetch_brainnetome(surface=False).volume.shape == atlas.volume.shape
    assert server.requests == [f"/good/{NAME}"]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("behavior", FAILURES)
def test_fetch_brainnetome_failure_leaves_no_file(server, behavior, tmp_path):
    server.set_mirrors(behavior)
    with pytest.raises(OSError, match=r"manually.*neuro\.brainnetome\(volume\)"):
        neuro.fetch_brainnetome(surface=False)
    assert list_file_names(tmp_path) == []


@pytest.mark.parametrize("behavior", FAILURES)
def test_fetch_brainnetome_tries_next_mirror(server, behavior):
    server.set_mirrors(behavior, "good")
    assert len(neuro.fetch_brainnetome(surface=False)) == 246
    assert server.requests == [f"/{behavior}/{NAME}", f"/good/{NAME}"]


def test_fetch_brainnetome_continues_after_timeout(server, monkeypatch):
    monkeypatch.setattr(downloads, "_TIMEOUT_SECONDS", 0.1)
    server.set_mirrors("stalled", "missing")
    with pytest.raises(OSError, match=r"(?s)stalled.*timed out.*missing"):
        neuro.fetch_brainnetome(surface=False)


def test_fetch_brainnetome_keyboard_interrupt_leaves_no_file(server, tmp_path, monkeypatch):
    def interrupt_stream(response, chunk_size):
        yield response.raw.read(chunk_size)
        raise KeyboardInterrupt

    server.set_mirrors("good", "missing")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("requests.Response.iter_content", interrupt_stream)
        neuro.fetch_brainnetome(surface=False)
    assert server.requests == [f"/good/{NAME}"]
    assert list((tmp_path / "brainnetome").iterdir()) == []
    assert len(neuro.fetch_brainnetome(surface=False)) == 246


@pytest.mark.parametrize("behavior", FAILURES)
def test_fetch_fs_lr_failure_leaves_no_file(server, behavior, tmp_path):
    server.set_mirrors(behavior)
    with pytest.raises(OSError, match=r"(?s)Could not download fs_LR.*as `mesh`"):
        neuro.fetch_fs_lr()
    assert list_file_names(tmp_path) == []


def test_fetch_fs_lr_resumes_at_interrupted_file(server, surface_files):
    names = [f"fs_LR.32k.{name}" for name in surfaces._FS_LR_SHA256]
    server.files = surface_files
    server.get_behavior = lambda path: "truncated" if path.endswith(names[2]) else "good"
    with pytest.raises(OSError, match=names[2]):
        neuro.fetch_fs_lr()
    assert not surfaces.has_mesh("fs_LR_32k")

    server.get_behavior = lambda path: "good"
    assert neuro.fetch_fs_lr() is surfaces.load_mesh("fs_LR_32k")
    assert server.requests == [f"/good/{name}" for name in names[:3] + names[2:]]


def test_fetch_brainnetome_replaces_corrupt_cache(server, payload, tmp_path):
    path = tmp_path / "own" / "brainnetome" / NAME
    path.parent.mkdir(parents=True)
    path.write_bytes(payload[:100])
    mirror = f"{server.url}/good"
    neuro.fetch_brainnetome(data_dir=tmp_path / "own", mirrors=[mirror], surface=False)
    assert path.read_bytes() == payload


def test_fetch_brainnetome_rejects_unknown_resolution(server):
    with pytest.raises(ValueError, match="1, 2, 3; got 4"):
        neuro.fetch_brainnetome(4)


@pytest.mark.parametrize("resolution", [1, 2, 3])
def test_fetch_brainnetome_checksums_match_real_files(server, real_data, resolution, monkeypatch):
    server.default_content = (
        real_data / "brainnetome" / f"BN_Atlas_246_{resolution}mm.nii.gz"
    ).read_bytes()
    monkeypatch.setattr(_brainnetome, "_SHA256", REAL_CHECKSUMS)
    atlas = neuro.fetch_brainnetome(resolution, mirrors=list(_brainnetome._MIRRORS), surface=False)
    assert atlas.volume.header.get_zooms() == (resolution,) * 3


def test_fetch_brainnetome_includes_surface_and_mesh(server, surface_files):
    server.files = surface_files
    assert not surfaces.has_mesh("fs_LR_32k")
    atlas = neuro.fetch_brainnetome()
    assert atlas.surface.mesh == "fs_LR_32k"
    assert len(server.requests) == 7
    surfaces._fetched_meshes.clear()  # as in the next process
    surfaces.load_mesh(atlas.surface.mesh).check_labels(atlas.surface)
    assert neuro.fetch_brainnetome().surface is not None
    assert len(server.requests) == 7


def test_fetch_brainnetome_warns_on_missing_surface(server, tmp_path):
    with pytest.warns(UserWarning, match=r"(?s)dlabel\.nii.*surface=False"):
        atlas = neuro.fetch_brainnetome()  # the server gives the volume's bytes for every name
    assert atlas.surface is None
    assert atlas.volume is not None
    assert neuro.fetch_brainnetome(mirrors=[]).surface is None  # only looks on the disk
    assert list_file_names(tmp_path) == [NAME, "TERMS.txt"]


def test_load_mesh_never_downloads(server, tmp_path):
    with pytest.raises(ValueError, match=r"fetch_fs_lr\(\)"):
        surfaces.load_mesh("fs_LR_32k")
    assert server.requests == []
    with pytest.raises(OSError, match="SHA-256"):
        neuro.fetch_fs_lr()
    assert list_file_names(tmp_path) == []


def test_fetch_brainnetome_uses_read_only_cache(server, tmp_path):
    directory = tmp_path / "brainnetome"
    neuro.fetch_brainnetome(surface=False)
    (directory / "TERMS.txt").unlink()
    directory.chmod(0o555)
    try:
        assert len(neuro.fetch_brainnetome(surface=False)) == 246
        assert list_file_names(directory) == [NAME]
    finally:
        directory.chmod(0o755)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no umask for groups")
@pytest.mark.parametrize("umask", [0o002, 0o027])
def test_fetch_brainnetome_follows_umask_without_chmod(server, umask, tmp_path, monkeypatch):
    monkeypatch.delattr(os, "chmod")
    previous = os.umask(umask)
    try:
        neuro.fetch_brainnetome(surface=False)
    finally:
        os.umask(previous)
    directory = tmp_path / "brainnetome"
    assert directory.stat().st_mode & 0o777 == 0o777 & ~umask
    assert [path.stat().st_mode & 0o777 for path in directory.iterdir()] == [0o666 & ~umask] * 2


def test_fetch_brainnetome_replaces_unreadable_cached_file(server, payload, tmp_path, monkeypatch):
    path = tmp_path / "brainnetome" / NAME
    path.parent.mkdir()
    path.write_bytes(b"another user's file, of mode 0600")

    def deny_access(file):  # root could read a file of any mode
        raise PermissionError(file)

    monkeypatch.setattr("pooch.file_hash", deny_access)
    assert len(neuro.fetch_brainnetome(surface=False)) == 246
    assert path.read_bytes() == payload
