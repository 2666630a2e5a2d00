"""The code in the manual's pages on brain maps runs as it is printed."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import neuro
from tests.neuro.helpers import make_image

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(autouse=True)
def offline(sphere_atlas, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(neuro, "fetch_brainnetome", lambda: sphere_atlas)


def test_brain_maps_page_runs(sphere_atlas):
    rng = np.random.default_rng(0)
    volume = sphere_atlas.volume
    scans = [
        make_image(rng.random((*volume.shape, 4), np.float32), volume.affine) for _ in range(2)
    ]
    names = {"importance": rng.normal(size=30135), "scans": scans}
    page = (DOCS / "brain-maps.md").read_text(encoding="utf-8")
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    assert Path("results/edges.tsv").is_file()
    assert Path("circle.pdf").is_file()
    kept = [np.delete(signals, [116, 117], axis=1) for signals in names["signals"]]
    np.testing.assert_allclose(names["X"], names["space"].connectivity(kept), atol=1e-12)


def test_findings_page_runs():
    names = {}
    page = (DOCS / "findings.md").read_text(encoding="utf-8")
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    planted = names["space"].map(names["scans"].truth).edges(10)
    assert set(names["edges"].index) == set(planted.index)
    assert len(names["regions"]) > 0
    assert Path("report.html").is_file() and Path("maps.html").is_file()


def test_draw_gallery_writes_every_image(tmp_path):
    runpy.run_path(str(DOCS / "make_gallery.py"))["draw_gallery"](tmp_path)
    expected = {path.name for path in DOCS.glob("images/gallery-*")}
    assert {path.name for path in tmp_path.iterdir()} == expected
    for name in expected:
        assert np.ptp(plt.imread(name)[..., :3], axis=-1).max() > 0.3, f"{name} has no colour"
