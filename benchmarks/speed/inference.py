"""What 5,000 permutations add to a study, and the association test beside nilearn's."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from nilearn.datasets import load_mni152_brain_mask
from nilearn.mass_univariate import permuted_ols
from torch import Tensor

import neuro
from benchmarks.common import real
from benchmarks.common.mlp import train_mlp
from benchmarks.common.timing import time_call
from benchmarks.speed.rows import Row, measure_row
from torch_bocsor import Haufe, HaufeResult, cross_explain, permutation_test

N_PERMUTATIONS = 5000
PLAIN = "plain cross-validation"
_BASELINE_PERMUTATIONS = 500
_MAX_MEGABYTES = 2000


def time_study(device: str) -> Iterator[Row]:
    """Time the tests of edges, regions, networks and clusters, for a quick and a slower `fit`."""
    if not real.is_available():
        return
    X, y = (torch.as_tensor(array, device=device) for array in real.load_hcp_sex()[:2])
    levels = real.load_hcp_space().get_levels("region", "network", "cluster")
    for width, epochs, max_ratio in (16, 40, 5), (100, 150, 1.5):
        run = partial(cross_explain, partial(train_mlp, hidden=(width,), epochs=epochs), X, y)
        plain = measure_row("", run)[0].seconds
        row, _ = measure_row(
            f"5,000 permutations at four levels, HCP sex, {width} hidden units, {epochs} steps",
            partial(run, n_permutations=N_PERMUTATIONS, levels=levels),
        )
        row.baselines[PLAIN] = plain
        row.targets[PLAIN] = round(1 / (2 if device == "cuda" else max_ratio), 2)
        yield row


def time_association(device: str) -> Iterator[Row]:
    if not real.is_available():
        return
    X, y, _ = real.load_hcp_sex()
    inputs, labels = (torch.as_tensor(array, device=device) for array in (X, y))
    row, _ = measure_row(
        "Association test, 5,000 permutations, HCP sex",
        partial(permutation_test, _explain_difference, inputs, labels, n_permutations=5000),
    )
    run_baseline = partial(permuted_ols, y[:, None] * 1.0, X, random_state=0, output_type="dict")
    run_baseline(n_perm=8, n_jobs=2)  # starts the workers
    row.baselines["permuted_ols"] = (N_PERMUTATIONS / _BASELINE_PERMUTATIONS) * min(
        time_call(partial(run_baseline, n_perm=_BASELINE_PERMUTATIONS, n_jobs=n_jobs))[0]
        for n_jobs in (1, 2)
    )
    row.targets["permuted_ols"] = 10
    yield row


def time_voxels(device: str) -> Iterator[Row]:
    """Measure the memory of a whole study of simulated whole-brain images."""
    space = neuro.VoxelSpace(load_mni152_brain_mask(resolution=2))
    X = torch.randn(300, *space.shape, generator=torch.manual_seed(0)).to(device)
    y = torch.arange(300, device=device) % 3 == 0
    X[:, :2000] += 0.5 * y[:, None]
    run = partial(
        cross_explain,
        partial(train_mlp, hidden=(), epochs=3),
        X,
        y.long(),
        n_permutations=N_PERMUTATIONS,
        levels=space.get_levels("cluster"),
    )
    row, _ = measure_row(
        f"5,000 permutations with clusters, 300 × {np.prod(space.shape):,} voxels", run
    )
    if device == "cpu" and (row.megabytes or 0) > _MAX_MEGABYTES:
        raise AssertionError(f"the study took {row.megabytes:,.0f} MB beyond its data")
    yield row


def _explain_difference(X: Tensor, y: Tensor) -> HaufeResult:
    weights = (y - y.float().mean()) @ X
    return Haufe(lambda x: x @ weights, X, outputs="independent").attribute_global()


JOBS = [time_study, time_association, time_voxels]
