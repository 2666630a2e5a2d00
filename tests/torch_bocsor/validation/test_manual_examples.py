import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

MANUAL_DIRECTORY = Path(__file__).parents[3] / "docs"


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    def run(name):
        namespace, page = {}, (MANUAL_DIRECTORY / name).read_text(encoding="utf-8")
        for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(block, namespace)
        return namespace

    monkeypatch.chdir(tmp_path)
    yield run
    plt.close("all")


def test_validation_examples_find_planted_edges(run_page):
    namespace = run_page("validation.md")
    significant = np.flatnonzero(namespace["test"].p_fwe <= 0.05)
    assert significant.tolist() == namespace["scans"].planted.tolist()
    assert np.flatnonzero(namespace["survives"]).tolist() == namespace["scans"].planted.tolist()
    assert namespace["reliability"].correlations.mean() > 0.5


def test_inference_examples_find_planted_edges(run_page):
    namespace = run_page("inference.md")
    for test in namespace["test"], namespace["confirmation"].tests["expected_bocsor"]:
        assert np.flatnonzero(test.p_fwe <= 0.05).tolist() == namespace["scans"].planted.tolist()
        assert list(test.levels) == ["region", "network", "cluster"]
