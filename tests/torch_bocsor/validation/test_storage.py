import json
import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from zipfile import ZipFile

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import Ridge, RidgeClassifier

from torch_bocsor import confirm_model, cross_explain, load_study

FROZEN_DIRECTORY = Path(__file__).parent / "data/study_format_1"
CODES = np.arange(90) % 3
X = np.random.default_rng(0).normal(size=(90, 6)) + 3 * (CODES[:, None] == np.arange(6))
LEVELS = {
    "side": pd.Categorical(["left"] * 3 + ["right"] * 3, ["right", "left"]),
    "pair": np.arange(6) // 2,
    "cluster": sparse.eye_array(6, k=1) + sparse.eye_array(6, k=-1),
}


def create_named_study():
    """Return the simulated study that `FROZEN_DIRECTORY` holds."""
    rows = pd.Index([f"sub-{index}" for index in range(90)], name="participant_id")
    inputs = pd.DataFrame(X, rows, pd.Index(list("abcdeé"), name="region"))
    labels = np.array(["rest", "face", "house"])[CODES]
    study = cross_explain(RidgeClassifier(), inputs, labels, cv=2, n_permutations=39, levels=LEVELS)
    study.compute_deletion_curves()
    return study


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if is_dataclass(expected):
        for name in (item.name for item in fields(expected) if item.name != "_fold_models"):
            assert_same(getattr(actual, name), getattr(expected, name))
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
        assert actual.attrs == expected.attrs
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(actual, expected, check_exact=True)
    elif isinstance(expected, np.ndarray | torch.Tensor):
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert actual == expected


def assert_round_trip(study, directory):
    study.save(directory)
    loaded = load_study(directory)
    assert_same(loaded, study)
    assert repr(loaded) == repr(study) and loaded.models == []
    return loaded


@pytest.fixture(scope="module")
def study():
    return create_named_study()


def test_load_study_restores_names_levels_and_curves(study, tmp_path):
    loaded = assert_round_trip(study, tmp_path / "new" / "directory")
    assert len(loaded.tests["haufe"].by_class["face"].levels["cluster"].features) > 0
    with pytest.raises(ValueError, match="before `save`"):
        loaded.compute_deletion_curves()


@pytest.mark.parametrize("labels", [CODES == 1, CODES - 5, CODES.astype(float), X[:, 0]])
def test_load_study_restores_label_types(labels, tmp_path):
    estimator = Ridge() if len(set(labels)) > 3 else RidgeClassifier()
    options = {"cv": 2, "n_permutations": 19, "levels": LEVELS, "cluster_threshold": 50}
    assert_round_trip(cross_explain(estimator, X, labels, "haufe", **options), tmp_path)


@pytest.mark.parametrize(
    "rows",
    [
        pd.MultiIndex.from_product([range(30), list("abc")], names=["scan", None]),
        pd.DatetimeIndex(pd.date_range("2020", periods=90, tz="UTC"), freq=None),
        pd.CategoricalIndex(np.arange(90).astype(str)),
        pd.Index([*range(89), "last"]),
    ],
)
def test_load_study_restores_tuples_and_indexes(rows, tmp_path):
    columns = pd.MultiIndex.from_tuples([("a", 1), ("b", 2)])
    inputs = pd.DataFrame(X[:, :2], rows, columns), torch.as_tensor(X[:, 2:]).view(90, 2, 2)
    mask = np.arange(2)[None], np.array([[[2, 3], [3, 4]]])
    study = confirm_model(
        lambda a, b: a[:, 1] - b[:, 0, 0], inputs, CODES == 1, feature_mask=mask, n_permutations=19
    )
    assert assert_round_trip(study, tmp_path).agreement().equals(study.agreement())


def test_load_study_reads_format_1():
    study = load_study(FROZEN_DIRECTORY)
    assert study.classes == ["face", "house", "rest"] and study.labels["sub-1"] == "face"
    assert study.metrics.estimate["balanced_accuracy"] == pytest.approx(study.scores.mean())
    peaks = {name: values.idxmax() for name, values in study.signed_importance["haufe"].items()}
    assert peaks == {"face": "b", "house": "c", "rest": "a"}
    levels = study.tests["expected_bocsor"].levels
    assert (levels["side"].p_fwe <= 0.05).to_dict() == {"right": False, "left": True}
    assert levels["cluster"].features[1].tolist() == [0, 1, 2]
    assert levels["cluster"].attrs == {"shape": (6,)} and "90 observations" in study.describe()
    assert study.deletion_curves.areas.idxmax() == "random"
    assert len(study.plot().axes[0].lines) == 4 and study.deletion_curves.plot().axes[0].lines
    plt.close("all")


def test_save_keeps_old_study_and_other_files(study, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    content = (path := study.save(tmp_path)).read_bytes()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        study.save(tmp_path)

    def raise_disk_full(_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", raise_disk_full)
        study.save(tmp_path, overwrite=True)
    assert path.read_bytes() == content
    assert study.save(tmp_path, overwrite=True) == path
    assert sorted(item.name for item in tmp_path.iterdir()) == ["notes.txt", "study.zip"]


def test_load_study_detects_damage(study, tmp_path):
    content, error_count = (path := study.save(tmp_path)).read_bytes(), 0
    for position in np.random.default_rng(0).integers(len(content), size=30):
        path.write_bytes(content[:position])
        with pytest.raises(ValueError, match="is damaged"):
            load_study(tmp_path)
        path.write_bytes(
            content[:position] + bytes([content[position] ^ 4]) + content[position + 1 :]
        )
        try:
            loaded = load_study(tmp_path)
        except ValueError as error:
            error_count += "is damaged" in str(error)
        else:  # a timestamp, for example
            assert_same(loaded, study)
    assert error_count > 15


def test_load_study_refuses_newer_and_missing_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"study\.zip"):
        load_study(tmp_path)
    with ZipFile(tmp_path / "study.zip", "w") as archive:
        archive.writestr("study.json", json.dumps({"format": "torch-bocsor study", "version": 2}))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        load_study(tmp_path)


def test_manual_examples_give_same_areas_after_loading(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/results.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    plt.close("all")
    areas = namespace["loaded"].deletion_curves.areas
    assert areas.equals(namespace["curves"].areas) and areas.idxmax() == "random"
