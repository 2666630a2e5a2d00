"""Test the label permutations that a design allows."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from torch_bocsor.validation import permutation_test
from torch_bocsor.validation._design import Design, LabelPermuter


@pytest.mark.parametrize("seed", range(10))
def test_permute_labels_preserves_group_structure(spy, seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(14, size=70)
    labels = np.where(groups < 7, groups % 3, rng.integers(3, size=70))
    permutation_test(spy, np.arange(70), labels, groups=groups, n_permutations=30, seed=seed)
    for rows, new in spy.calls:
        assert np.array_equal(rows, np.arange(70))
        table = pd.DataFrame({"group": groups, "old": labels, "new": new}).drop_duplicates()
        assert not table.duplicated(["group", "old"]).any()
        has_one_label = ~table.duplicated("group", keep=False)
        assert sorted(table.old[has_one_label]) == sorted(table.new[has_one_label])
        for _, group in table[~has_one_label].groupby("group"):
            assert sorted(group.old) == sorted(group.new)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("continuous", [False, True])
def test_permute_labels_preserves_strata_and_groups(seed, continuous):
    rng = np.random.default_rng(seed)
    groups = rng.integers(30, size=80)
    strata = pd.DataFrame({"site": np.array(["a", "b"])[groups % 2], "sex": groups % 3 == 0})
    labels = (rng.normal(size=30) if continuous else rng.integers(2, size=30))[groups]
    design = Design.from_arguments(labels, groups, 80, strata)
    table = strata.assign(
        group=groups, old=labels, new=design.label_values[LabelPermuter(design).permute_labels(rng)]
    )
    subjects = table.drop_duplicates()
    assert subjects.group.is_unique and (subjects.old != subjects.new).any()
    for _, stratum in subjects.groupby(["site", "sex"]):
        assert sorted(stratum.old) == sorted(stratum.new)


def test_permute_labels_moves_visits_together():
    subjects = np.repeat(np.arange(12), 2)
    ages = 10.0 * subjects + np.tile([0.5, 1.5], 12)
    design = Design.from_arguments(ages, subjects, 24)
    new = design.label_values[
        LabelPermuter(design).permute_labels(np.random.default_rng(0))
    ].reshape(12, 2)
    assert sorted(new.ravel()) == sorted(ages)
    assert (abs(np.diff(new)) == 1).all() and (new[:, 0] // 10 != np.arange(12)).any()


@pytest.mark.parametrize(
    ("labels", "groups"),
    [
        ("aaabbb", None),
        ("aabbb", None),
        ("aabbc", None),
        ("abababab", "00112233"),
        ("abcabc", "000111"),
        ("ababaabb", "00112233"),
        ("abbcac", "001123"),
    ],
)
def test_permute_labels_is_uniform_and_counted(labels, groups):
    design = Design.from_arguments(list(labels), groups and list(groups), len(labels))
    rng, permuter = np.random.default_rng(0), LabelPermuter(design)
    counts = pd.Series([tuple(permuter.permute_labels(rng)) for _ in range(3000)]).value_counts()
    assert counts.max() < 2.2 * counts.min()
    renamings = {
        tuple(np.array(p)[design.label_codes]) for p in permutations(set(design.label_codes))
    }
    assert permuter.count_distinct_permutations() == len(counts) // len(
        renamings & set(counts.index)
    )


@pytest.mark.parametrize(
    ("labels", "groups"),
    [([0, 1] * 3, None), ([0, 1] * 50, np.arange(100) // 20), ([0, 1] * 50, [0, 1] * 50)],
    ids=["three against three", "five subjects in both conditions", "groups are the classes"],
)
def test_check_permutable_rejects_few_permutations(spy, labels, groups):
    with pytest.raises(ValueError, match="distinct permutations"):
        permutation_test(spy, np.zeros(len(labels)), labels, groups=groups)
    assert not spy.calls


def test_whole_ages_at_two_visits_need_a_task(spy):
    subjects = np.repeat(np.arange(24), 2)
    ages = 6 + subjects // 2 + np.tile([0, 1], 24)
    X = np.random.default_rng(0).normal(size=(48, 3)) + np.outer(ages, [0.5, 0, 0])
    with pytest.raises(ValueError, match=r'13 whole numbers.*`task="regression"`'):
        permutation_test(spy, X, ages, groups=subjects)
    assert not spy.calls
    test = permutation_test(
        lambda X, y: (y - y.mean()) @ X, X, ages, groups=subjects, task="regression",
        n_permutations=99,
    )  # fmt: skip
    assert test.p_fwe[0] == 0.01


@pytest.mark.parametrize(
    ("strata", "message"),
    [
        (["a"] * 70 + ["b"] * 9 + ["single"], r"\['single'\] each hold one label"),
        (np.linspace(0, 1, 80), "Pass a continuous confound as `confounds`"),
    ],
)
def test_permutation_test_rejects_invalid_strata(spy, strata, message):
    with pytest.raises(ValueError, match=message):
        permutation_test(spy, np.zeros(80), np.arange(80) % 2, strata=strata)
    assert not spy.calls
