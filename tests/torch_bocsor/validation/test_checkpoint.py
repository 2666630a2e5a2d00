"""A rerun with `checkpoint_directory` repeats only unfinished fits, and reuses no other fit."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from joblib import parallel_config
from sklearn.ensemble import RandomForestClassifier

from torch_bocsor import cross_explain, permutation_test, split_half
from torch_bocsor.validation._refits import fingerprint

Y = np.arange(40) % 2
X = np.random.default_rng(0).normal(size=(40, 6)) + Y[:, None]

SCRIPT = """
import os, sys, time
from dataclasses import dataclass
from random import shuffle
import numpy as np, pandas as pd, torch
from sklearn.tree import DecisionTreeClassifier
from torch_bocsor import cross_explain

@dataclass
class Settings:
    rate: float = 0.1
    tags: frozenset = frozenset("abcdef")

class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(6, 2).double()

    def forward(self, x):
        return self.layer(backbone(x))

torch.manual_seed(0)
backbone = torch.nn.Linear(6, 6).double().requires_grad_(False)
y = pd.Series(np.arange(40) % 2, [f"sub-{index}" for index in range(40)])
X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 6)), y.index).add(y, axis=0)
settings, tree = Settings(), DecisionTreeClassifier(random_state=0).fit(X, y)

def fit(inputs, labels):
    with open("calls.log", "a") as log:
        log.write("x")
    if os.path.getsize("calls.log") == int(os.environ["BLOCKING_CALL"]):
        time.sleep(600)
    rows, model = list(range(len(labels))), Network()
    shuffle(rows)
    optimizer = torch.optim.SGD(model.parameters(), lr=settings.rate * tree.get_depth())
    inputs, labels = torch.tensor(inputs.to_numpy()), torch.tensor(labels.to_numpy())
    for row in rows:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs[[row]]), labels[[row]]).backward()
        optimizer.step()
    return model

def run_study(path):
    options = {"cv": 2, "n_permutations": 5, "inference": "refit"}
    study = cross_explain(fit, X, y, "haufe", checkpoint_directory=path, **options)
    return study.scores.tolist(), study.tests["haufe"].null_maxima.tolist()

result = run_study("checkpoints")
print(os.path.getsize("calls.log"))
assert result == run_study(None)
"""


def test_killed_study_resumes_with_uninterrupted_result(tmp_path):
    (tmp_path / "study.py").write_text(SCRIPT)
    log, command = tmp_path / "calls.log", [sys.executable, "study.py"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3]), "BLOCKING_CALL": "8"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as process:
        try:
            while not (log.exists() and log.stat().st_size == 8):
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.kill()
    # Two folds and two permutations had finished. A comment moves every line, and changes no code.
    (tmp_path / "study.py").write_text(f"# resumed\n{SCRIPT}")
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert int(output) == 8 + 3 * 2


@pytest.fixture
def count_calls(tmp_path, monkeypatch):
    """Return a function that counts the calls logged in calls.log since it last ran."""
    monkeypatch.chdir(tmp_path)

    def count():
        log = tmp_path / "calls.log"
        call_count = log.stat().st_size if log.exists() else 0
        log.unlink(missing_ok=True)
        return call_count

    return count


@pytest.fixture
def explain(tmp_path):
    def explain(X, y):
        with (tmp_path / "calls.log").open("a") as log:
            log.write("x")
        X, y = np.asarray(X), np.asarray(y)
        return X[y == 1].mean(0) - X[y == 0].mean(0) + torch.randn(6).numpy()

    return explain


@pytest.mark.parametrize("backend", ["sequential", "loky"])
def test_damaged_entries_are_recomputed(explain, count_calls, tmp_path, backend):
    run = partial(permutation_test, explain, X, Y, n_permutations=12, alternative="two-sided")
    expected = run()
    with parallel_config(backend=backend):
        run(n_jobs=2, checkpoint_directory=tmp_path / "fits")
        entries = sorted((tmp_path / "fits").iterdir())
        assert (len(entries), count_calls()) == (13, 26)
        content = bytearray(entries[0].read_bytes())
        entries[1].write_bytes(content)
        entries[2].write_bytes(entries[2].read_bytes()[:-1])
        entries[3].write_bytes(b"")
        entries[4].unlink()
        content[len(content) // 2] ^= 0xFF
        entries[0].write_bytes(content)
        resumed = run(n_jobs=2, checkpoint_directory=tmp_path / "fits")
    assert count_calls() == 5
    assert torch.equal(resumed.null_maxima, expected.null_maxima)
    assert torch.equal(resumed.p_values, expected.p_values)


def test_more_permutations_reuse_earlier_ones(explain, count_calls):
    run = partial(permutation_test, explain, X, Y, alternative="two-sided")
    run(n_permutations=120, checkpoint_directory="fits")
    count_calls()
    resumed = run(n_permutations=250, checkpoint_directory="fits")
    assert count_calls() == 130
    assert torch.equal(resumed.null_maxima, run(n_permutations=250).null_maxima)


@pytest.mark.parametrize(
    "change",
    [
        {"inputs": X + 1e-12 * (np.arange(240) == 200).reshape(40, 6)},
        {"inputs": X.astype(np.float32)},
        {"inputs": pd.DataFrame(X)},
        {"labels": 1 - Y},
        {"groups": np.arange(40) // 2},
        {"strata": np.arange(40) < 20},
        {"seed": 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_data_or_settings_reuse_nothing(explain, count_calls, change):
    run = partial(split_half, explain, inputs=X, labels=Y, n_splits=2, checkpoint_directory="fits")
    run(), run(inputs=X.copy(order="F"))
    assert count_calls() == 4
    run(**change)
    assert count_calls() == 4


def test_digest_reads_lazy_and_parametrized_modules():
    normalized = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    module = torch.nn.Sequential(normalized, torch.nn.LazyLinear(2))
    compute_digest = partial(fingerprint.Fingerprinter().compute_digest, module, is_shared=False)
    digest = compute_digest()
    assert compute_digest() == digest
    normalized.weight = normalized.weight.detach() * 2
    assert compute_digest() != digest


def test_other_package_version_reuses_nothing(explain, count_calls, monkeypatch):
    run = partial(split_half, explain, X, Y, n_splits=1, checkpoint_directory="fits")
    run()
    get_version = fingerprint._get_library_version
    monkeypatch.setattr(
        fingerprint,
        "_get_library_version",
        lambda name: "next" if name.startswith("torch_bocsor") else get_version(name),
    )
    run()
    assert count_calls() == 4


NOTEBOOK = """
import functools, sys, torch
import numpy as np
from sklearn.linear_model import Ridge
import lab_helpers

SCALE, OPTIONS, UNUSED = 1, {"shift": [1]}, 1
WEIGHTS, TEMPLATE, losses = torch.ones(6), Ridge(alpha=1), []

class Base:
    @property
    def gain(self): return 1

class Model(Base):
    offset = 1

@functools.cache
def get_factor(power=1): return 2**power

@torch.no_grad()
def transform(X): return np.array([row * SCALE for row in X]) + OPTIONS["shift"][0]

def create_explain(rate):
    def explain(X, y):
        from lab_imported import BIAS
        with open("calls.log", "a") as log: log.write("x")
        losses.append(len(losses))
        factor = rate * get_factor() * Model().gain * TEMPLATE.alpha * lab_helpers.get_gain()
        return np.mean(transform(X), axis=0) * factor * WEIGHTS.numpy() + Model.offset + BIAS
    return explain

explain = create_explain(rate=1)
"""


@pytest.mark.parametrize(
    ("old", "new", "is_reused"),
    [
        ("import lab_helpers", "# a comment\n\nimport lab_helpers", True),
        ('[1]}, 1', '[1]}, 2', True),
        ("UNUSED = 1,", "UNUSED = 2,", False),
        ("[1]}", "[2]}", False),
        ("torch.ones(6)", "torch.ones(6) * 2", False),
        ("alpha=1", "alpha=2", False),
        ("return 1", "return 2", False),
        ("offset = 1", "offset = 2", False),
        ("power=1", "power=2", False),
        ("row * SCALE", "row + SCALE", False),
        ("np.mean", "np.median", False),
        ("rate=1", "rate=2", False),
        ("import lab_helpers", "import lab_helpers; lab_helpers.GAIN = 2", False),
        ("import lab_helpers", "import lab_helpers, lab_imported; lab_imported.BIAS = 2", False),
    ],
)  # fmt: skip
def test_changed_code_reuses_nothing(count_calls, tmp_path, monkeypatch, old, new, is_reused):
    (tmp_path / "lab_helpers.py").write_text("GAIN = 1\ndef get_gain(): return GAIN")
    (tmp_path / "lab_imported.py").write_text("BIAS = 1")
    monkeypatch.syspath_prepend(tmp_path)
    assert NOTEBOOK.count(old) == 1
    for source in NOTEBOOK, NOTEBOOK.replace(old, new):
        exec(source, namespace := {"__name__": "__main__"})
        split_half(namespace["explain"], X, Y, n_splits=1, checkpoint_directory="fits")
        del sys.modules["lab_helpers"], sys.modules["lab_imported"]
    assert count_calls() == (2 if is_reused else 4)


@pytest.mark.filterwarnings("ignore:The held-out|The model's probabilities")
def test_study_of_estimator_is_stored_per_setting(tmp_path):
    run = partial(cross_explain, inputs=X, labels=Y, cv=2, checkpoint_directory=tmp_path)
    first, second = run(RandomForestClassifier(5)), run(RandomForestClassifier(5))
    assert len(list(tmp_path.iterdir())) == 2
    assert torch.equal(first.importance["haufe"], second.importance["haufe"])
    run(RandomForestClassifier(6)), run(RandomForestClassifier(5), explain_on="held_out")
    assert len(list(tmp_path.iterdir())) == 6


def test_permutation_is_stored_in_about_one_bit_per_feature(tmp_path):
    inputs = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 8000))).add_prefix("edge ")
    run = partial(permutation_test, n_permutations=4, checkpoint_directory=tmp_path)
    for _ in range(2):
        run(lambda X, y: X[y == 1].mean() - X[y == 0].mean(), inputs, Y)
    *permutations, _ = sorted(path.stat().st_size for path in tmp_path.iterdir())
    assert len(permutations) == 4 and max(permutations) < 2000


def test_unusable_checkpoint_is_refused_before_training(spy, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="`checkpoint_directory` must be a writable directory"):
        split_half(spy, X, Y, checkpoint_directory=tmp_path / "file")
    spy.rates = (rate for rate in [0.1, 0.2])
    with pytest.raises(TypeError, match="cannot read the state of a generator"):
        split_half(spy, X, Y, checkpoint_directory=tmp_path)
    assert not spy.calls
