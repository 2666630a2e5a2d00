"""Run the tutorials' download branches, with the real fetchers and a loopback server.

The files have the names and formats that the fetchers expect, and simulated contents.
"""

import gzip
import hashlib
import io
import socket
import tarfile
from pathlib import Path

import matplotlib.pyplot as plt
import nibabel as nib
import nilearn
import numpy as np
import pandas as pd
import pytest
import requests

import neuro
from neuro._atlas import brainnetome
from tests.download_server import DownloadServer, serve_downloads

TUTORIAL_DIRECTORY = Path(__file__).parents[1] / "tutorials"
CONFOUND_NAMES = [
    *(f"{motion}_{axis}" for motion in ("trans", "rot") for axis in "xyz"),
    *(f"a_comp_cor_{index:02}" for index in range(6)),
    *("framewise_displacement", "csf", "white_matter"),
]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TORCH_BOCSOR_DATA", raising=False)
    with serve_downloads(tmp_path / "cache") as server:
        yield server
    plt.close("all")


def run_tutorial(name, stop_before):
    """Run a tutorial up to the text `stop_before`, and return its variables."""
    code, namespace = (TUTORIAL_DIRECTORY / f"{name}.py").read_text(encoding="utf-8"), {}
    exec(code[: code.index(stop_before)], namespace)
    return namespace


def run_after_failures(server, file_name, *arguments):
    """Run a tutorial while `file_name` is missing, then truncated, and then available."""
    for behavior, error_type in [
        ("missing", requests.HTTPError),
        ("truncated", requests.exceptions.ChunkedEncodingError),
    ]:
        server.get_behavior = lambda path, kind=behavior: kind if file_name in path else "good"
        with pytest.raises(error_type):
            run_tutorial(*arguments)
    server.get_behavior = lambda path: "good"
    namespace = run_tutorial(*arguments)
    other_requests = [path for path in server.requests if file_name not in path]
    assert len(other_requests) == len(set(other_requests)) == len(server.files) - 1
    return namespace


def encode_image(data):
    return gzip.compress(nib.Nifti1Image(data, np.eye(4)).to_bytes(), 1)


def encode_table(table, separator, **options):
    return pd.DataFrame(table).to_csv(sep=separator, **{"index": False} | options).encode()


def encode_archive(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_serve_downloads_blocks_second_server(server):
    with DownloadServer() as second_server, socket.socket() as client:
        with pytest.raises(pytest.fail.Exception, match="must be the test's server"):
            client.connect(second_server.server_address)
        with pytest.raises(pytest.fail.Exception, match="must be the test's server"):
            socket.getaddrinfo(*second_server.server_address)
        assert requests.get(f"{second_server.url}/file", timeout=5).status_code == 404
    assert server.requests == ["/file"]


def test_haxby_tutorial_downloads_scans(server):
    design = pd.DataFrame({"labels": ["rest", "face", "house", "cat"] * 36})
    design["chunks"] = design.index // 12
    bold = np.random.default_rng(0).normal(1000, 1, size=(4, 4, 4, len(design)))
    bold[1, 2, 3, design.labels == "face"] += 10
    mask = np.zeros((4, 4, 4), np.uint8)
    mask[1, 2] = 1
    files = {"bold.nii.gz": encode_image(bold), "labels.txt": encode_table(design, " ")}
    files["mask4_vt.nii.gz"] = encode_image(mask)
    for name in "mask8b_face_vt", "mask8b_house_vt", "mask8_face_vt", "mask8_house_vt", "anat":
        files[f"{name}.nii.gz"] = b""
    archive_name = "subj2-2010.01.14.tar.gz"
    archive = encode_archive({f"subj2/{name}": content for name, content in files.items()})
    server.files = {
        "mask.nii.gz": encode_image(mask),
        "MD5SUMS": f"{hashlib.md5(archive).hexdigest()}  {archive_name}\n".encode(),
        archive_name: archive,
    }

    namespace = run_after_failures(server, archive_name, "haxby_voxels", "figure =")
    assert namespace["X"].shape == (54, 4)
    assert namespace["accuracy"] > 0.9
    for name in namespace["maps"]:
        volume = nib.load(f"output/haxby_voxels/{name}.nii.gz").get_fdata()
        assert np.unravel_index(volume.argmax(), volume.shape) == (1, 2, 3)


def test_abide_tutorial_downloads_time_series(server):
    region_ids = [2001, 2002, 2101, 2102, 9170]
    labels = "".join(
        f"<label><index>{region_id}</index><name>Region{region_id}</name></label>"
        for region_id in region_ids
    )
    volume = nib.Nifti1Image(np.array([0, *region_ids], np.int16).reshape(1, 2, 3), np.eye(4))
    server.files["aal_for_SPM12.tar.gz"] = encode_archive(
        {
            "aal/atlas/AAL.nii": volume.to_bytes(),
            "aal/atlas/AAL.xml": f"<atlas><data>{labels}</data></atlas>".encode(),
        }
    )
    sites = ["PITT", "OLIN"] * 21 + ["NYU"]  # Fewer than 30 would refit for each permutation.
    phenotypes = pd.DataFrame({"SITE_ID": sites, "FILE_ID": [f"scan{n}" for n in range(43)]})
    for rating in "rater_1", "anat_rater_2", "func_rater_2", "anat_rater_3", "func_rater_3":
        phenotypes[f"qc_{rating}"] = "OK"
    server.files["Phenotypic_V1_0b_preprocessed1.csv"] = encode_table(phenotypes, ",", index=True)
    signals = np.random.default_rng(0).normal(size=(42, 60, 5))
    signals[::2, :, 3] += 3 * signals[::2, :, 0]  # One edge identifies PITT.
    signals[40:, :, 4] = 0
    header = [f"#{region_id}" for region_id in region_ids]
    for index, scan in enumerate(signals):
        server.files[f"scan{index}_rois_aal.1D"] = encode_table(scan, "\t", header=header)

    namespace = run_after_failures(server, "scan3_", "scikit_learn_and_aal", "figure =")
    assert namespace["site"].tolist() == sites[:40]
    strongest = namespace["bocsor_map"].edges(top=1).iloc[0]
    assert (strongest.source_name, strongest.target_name) == ("Region2001", "Region2102")
    assert strongest.importance > 0


def test_age_tutorial_downloads_scans_and_drops_empty_region(server):
    rng, ages = np.random.default_rng(0), np.linspace(4, 40, 12)
    keys = pd.read_csv(Path(nilearn.__file__).parent / "datasets/data/development_fmri.csv")[:12]
    participants = keys[["participant_id"]].assign(
        Age=ages, Child_Adult=np.where(ages < 18, "child", "adult")
    )
    participants[["AgeGroup", "Gender", "Handedness"]] = "n/a"
    server.files["download"] = encode_table(participants, "\t")
    directory = "template_cambridge_basc_multiscale_nii_sym"
    labels = encode_image(np.roll(np.arange(65, dtype=np.int16), -1).reshape(5, 13, 1))  # 0 is last
    server.files["1861819"] = encode_archive(
        {f"{directory}/template_cambridge_basc_multiscale_sym_scale064.nii.gz": labels}
    )
    scans = rng.normal(size=(12, 65, 300)).astype(np.float32)
    scans[:, 1:] += 0.5 * scans[:, :1]  # A global signal keeps the shrinkage of correlations low.
    scans[:, 9] += (ages[:, None] - 22) / 15 * scans[:, 6]  # One edge rises with age.
    scans[0, 4] = 0
    for scan, (_, confounds_key, scan_key) in zip(scans, keys.to_numpy(), strict=True):
        confounds = pd.DataFrame(rng.normal(size=(300, 15)), columns=CONFOUND_NAMES)
        server.files[confounds_key] = encode_table(confounds, "\t")
        server.files[scan_key] = encode_image(scan.reshape(5, 13, 1, -1))

    namespace = run_after_failures(server, keys.iloc[3, 2], "predict_age", "study =")
    space = namespace["space"]
    assert space.atlas.regions.index.tolist() == [*range(1, 5), *range(6, 65)]
    slopes = np.polyfit(namespace["age"], namespace["X"], 1)[0]
    strongest = space.map(slopes).edges(top=1).iloc[0]
    assert (strongest.source_name, strongest.target_name) == ("BASC 7", "BASC 10")
    assert strongest.importance > 0


def test_circle_tutorial_downloads_atlas_and_demo_does_not(server, monkeypatch):
    assert len(run_tutorial("demo", "scans = ")["atlas"]) == 246
    assert server.requests == []

    expected = neuro.brainnetome().with_spheres().volume
    server.default_content = gzip.compress(expected.to_bytes(), 1)
    monkeypatch.setitem(brainnetome._SHA256, 3, hashlib.sha256(server.default_content).hexdigest())
    for behavior in "missing", "truncated":
        server.get_behavior = lambda path, kind=behavior: kind
        with pytest.raises(OSError, match="Could not download BN_Atlas_246_3mm"):
            run_tutorial("scans_to_circle", "rng = ")
    server.get_behavior = lambda path: "good"
    atlas = run_tutorial("scans_to_circle", "rng = ")["atlas"]
    np.testing.assert_array_equal(atlas.volume.dataobj, expected.dataobj)
