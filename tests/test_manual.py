"""Test that the code in the README and the manual runs unmodified."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import nibabel as nib
import numpy as np
import pytest

from torch_bocsor import compare
from torch_bocsor._data.inputs import flatten_maps

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def read_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_readme_example_finds_planted_edges():
    namespace = {}
    exec(read_python_blocks("README.md")[0], namespace)
    top_indices = namespace["study"].importance["expected_bocsor"].topk(10).indices
    assert np.isin(top_indices, namespace["scans"].planted).all()
    significant = np.flatnonzero(namespace["test"].p_fwe <= 0.05)
    assert len(significant) > 40 and np.isin(significant, namespace["scans"].planted).all()
    assert nib.load("importance.nii.gz").get_fdata().max() > 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_model_examples_return_nonzero_maps():
    pytest.importorskip("torch_geometric")
    namespace = {}
    for block in read_python_blocks("docs/models.md"):
        exec(block, namespace)
        if result := namespace.pop("result", None):
            importance = flatten_maps(result.importance)
            assert importance.isfinite().all() and importance.any()

    # The graph network thresholds each scan's edges, and still has a gradient.
    methods = ["expected_bocsor", "integrated_gradients"]
    comparison = compare(namespace["network"], namespace["matrices"], None, methods)
    assert comparison.agreement().min(axis=None) > 0  # The network is untrained.


def test_index_example_finds_planted_edges():
    namespace = {}
    exec(read_python_blocks("docs/index.md")[0], namespace)
    assert np.flatnonzero(namespace["brain"].values).tolist() == namespace["scans"].planted.tolist()
    assert Path("connectome.pdf").exists()
