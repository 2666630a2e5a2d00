import numpy as np
import pytest
from scipy import stats

import neuro


def test_simulate_differs_only_in_planted_edges():
    data = neuro.simulate_connectomes(neuro.brainnetome(), 300, effect=0.2)
    assert (data.X.dtype, data.y.sum()) == (np.float32, 150)
    ones, zeros = data.X[data.y == 1], data.X[data.y == 0]
    t = stats.ttest_ind(ones, zeros).statistic
    np.testing.assert_array_equal(np.sort(np.argsort(-np.abs(t))[:50]), data.planted)
    assert np.delete(t, data.planted).std() == pytest.approx(1, abs=0.1)
    difference = ones.mean(0) - zeros.mean(0)
    np.testing.assert_allclose(difference[data.planted], data.truth[data.planted], atol=0.05)


def test_simulate_has_network_and_homotopic_structure():
    data = neuro.simulate_connectomes(neuro.brainnetome(), 20, order="matrix")
    assert np.linalg.eigvalsh(data.X[0].astype(float)).min() > -1e-4
    mean = data.space.map(data.X.mean(0))
    networks = mean.blocks("network", "signed").loc[["Visual", "Default"], ["Visual", "Default"]]
    assert networks.iloc[0, 0] > networks.iloc[0, 1] + 0.15 > 0.15
    assert mean.matrix().diagonal(1)[::2].mean() > networks.iloc[0, 0] + 0.1


def test_simulate_seed_is_independent_of_order():
    atlas = neuro.Atlas(neuro.brainnetome().regions[["name"]].head(12))
    runs = [neuro.simulate_connectomes(atlas, 4, order=o) for o in ("tril", "triu", "matrix")]
    for data in runs:
        for field in (lambda run: run.X[3], lambda run: run.truth):
            expected = runs[0].space.map(field(runs[0])).matrix()
            np.testing.assert_array_equal(data.space.map(field(data)).matrix(), expected)
        np.testing.assert_array_equal(np.flatnonzero(data.truth), data.planted)
    assert not np.array_equal(neuro.simulate_connectomes(atlas, 4, seed=1).X, runs[0].X)


@pytest.mark.parametrize(
    "options", [{"n_scans": 1}, {"n_edges": 7}, {"effect": 3}, {"n_timepoints": 2}]
)
def test_simulate_rejects_invalid_settings(small_atlas, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        neuro.simulate_connectomes(small_atlas, **options)
