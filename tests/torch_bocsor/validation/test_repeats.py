"""Repeated samples need `groups`, and chance duplicates among discrete features do not."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.datasets import load_iris

from torch_bocsor import cross_explain, permutation_test, split_half

RNG = np.random.default_rng(0)
SUBJECTS = np.tile(np.arange(40), 3)
SCANS = RNG.normal(size=(120, 3000))
COPIES = SCANS[SUBJECTS]
IDS = pd.Index([f"sub-{subject}" for subject in SUBJECTS], name="participant_id")

REPEATED_INPUTS = {
    "array": COPIES[:, :300],
    "one pair": SCANS[[*range(119), 7]],
    "two features": COPIES[:, :2],
    "binary": COPIES[:, :300] > 0,
    "volumes": torch.as_tensor(COPIES).reshape(120, 10, 15, 20).bfloat16(),
    "tuple": (COPIES[:, :5], COPIES[:, 5]),
    "index": pd.DataFrame(SCANS[:, :5], IDS),
    "integer index": pd.DataFrame(SCANS[:, :5], np.sort(SUBJECTS)),
    "index level": pd.DataFrame(SCANS[:, :5], [IDS, np.arange(120) // 40]),
}
INDEPENDENT_INPUTS = {
    "binary": RNG.integers(2, size=(120, 8)),
    "ratings": RNG.integers(5, size=(120, 4)),
    "one-hot": np.eye(300)[RNG.integers(300, size=120)],
    "rare events": csr_array(RNG.random((120, 300)) < 0.003),
    "one feature": SCANS[:, 0].round(1),
    "empty scans": SCANS * (np.arange(120) > 3)[:, None],
    "iris": load_iris().data[30:],
    "shared part": (SCANS, np.tile(SCANS[0], (120, 1))),
    "concatenated tables": pd.concat([pd.DataFrame(SCANS[:50]), pd.DataFrame(SCANS[50:])]),
    "text": [f"scan-{index}.nii" for index in range(120)],
}


@pytest.mark.parametrize("name", REPEATED_INPUTS)
@pytest.mark.parametrize("validate", [cross_explain, permutation_test, split_half])
def test_repeated_samples_are_refused_before_training(validate, spy, name):
    with pytest.raises(ValueError, match="but `groups` is None"):
        validate(spy, REPEATED_INPUTS[name], SUBJECTS % 2)
    assert not spy.calls


@pytest.mark.parametrize(
    ("inputs", "labels"),
    [(SCANS, pd.Series(SUBJECTS % 2, IDS)), (csr_array(COPIES), SUBJECTS % 2)],
    ids=["index of labels", "sparse"],
)
def test_repeated_samples_run_with_groups(spy, inputs, labels):
    with pytest.raises(ValueError, match="but `groups` is None"):
        split_half(spy, inputs, labels)
    assert len(split_half(spy, inputs, labels, groups=SUBJECTS, n_splits=1).correlations) == 1


@pytest.mark.parametrize("name", INDEPENDENT_INPUTS)
def test_independent_samples_need_no_groups(spy, name):
    split_half(spy, INDEPENDENT_INPUTS[name], SUBJECTS % 2, n_splits=1)
    assert len(spy.calls) == 2


def test_empty_rows_of_standardised_sparse_features_are_no_repeats(spy):
    X = (RNG.random((100, 400)) < 0.1) * RNG.random((100, 400))
    X[:2] = 0
    split_half(spy, (X - X.mean(axis=0)) / X.std(axis=0), np.arange(100) % 2, n_splits=1)
    assert len(spy.calls) == 2
