"""The package's imports run one way, and a new space or file format needs only registration."""

import ast
import graphlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import neuro
from neuro._io.formats import MAP_WRITERS, SCAN_READERS
from neuro._spaces.space import Space

PACKAGE = Path(neuro.__file__).parent


def find_imports(path):
    """Return every neuro module that a file imports, in any scope."""
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {module.removeprefix("neuro.") for module in modules if module.startswith("neuro")}


def test_imports_have_no_cycles():
    files, directories = {}, {}
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        files[".".join(parts)] = used = find_imports(path)
        directories.setdefault(parts[0], set()).update({m.split(".")[0] for m in used} - {parts[0]})
    assert "_atlas" in directories["_spaces"]
    for graph in (files, directories):
        graphlib.TopologicalSorter(graph).prepare()


def test_new_space_saves_loads_and_reports(small_atlas, tmp_path, monkeypatch):
    monkeypatch.setattr(Space, "registry", dict(Space.registry))

    class ProbeSpace(neuro.RegionSpace):
        feature_type = "probes"

    with pytest.warns(UserWarning, match="no NIfTI"):
        ProbeSpace(small_atlas).map([4, 3, 2, 1]).save(tmp_path)
    assert json.loads((tmp_path / "importance.json").read_text())["space"]["kind"] == "probes"
    brain = neuro.load(tmp_path)
    assert type(brain.space) is ProbeSpace
    assert brain.values.tolist() == [4, 3, 2, 1]
    page = neuro.report({"Own": brain}, tmp_path / "r.html").read_text(encoding="utf-8")
    assert "Mean |importance| over probes" in page
    assert page.count("<img") == 1
    del Space.registry["probes"]
    with pytest.raises(ValueError, match="map of probes, and the known spaces are"):
        neuro.load(tmp_path)


def test_save_uses_registered_writer(small_atlas, tmp_path, monkeypatch):
    def write_values(regions, path):
        np.savetxt(path, regions["importance"])

    brain = neuro.RegionSpace(small_atlas.with_spheres()).map([4, 3, 2, 1])
    with monkeypatch.context() as patch:
        patch.setitem(MAP_WRITERS, "probes.txt", ("regions", write_values))
        brain.save(tmp_path)
    assert np.loadtxt(tmp_path / "probes.txt").tolist() == [4, 3, 2, 1]
    brain.save(tmp_path, overwrite=True)
    assert not (tmp_path / "probes.txt").exists()


def test_vectorize_uses_registered_reader(small_atlas, tmp_path, monkeypatch):
    monkeypatch.setitem(SCAN_READERS, ".json", lambda path, *_: pd.read_json(path))
    names = small_atlas.regions["name"]
    matrix = pd.DataFrame(np.arange(16.0).reshape(4, 4), names, names)
    matrix.iloc[::-1, [2, 0, 3, 1]].to_json(tmp_path / "a.json")
    features = neuro.EdgeSpace(small_atlas, "directed").vectorize(tmp_path / "a.json")
    np.testing.assert_array_equal(features, matrix)


def test_import_omits_torch_and_defers_matplotlib():
    code = (
        "import sys, neuro; assert not {'matplotlib', 'nilearn'} & set(sys.modules);"
        "[getattr(neuro, name) for name in neuro.__all__];"
        "assert not {'torch', 'torch_bocsor'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
