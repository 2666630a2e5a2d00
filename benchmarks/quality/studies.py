"""The runs of each study. No default was chosen on their seeds or sizes."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import real
from benchmarks.common.boosting import create_small_catboost
from benchmarks.common.mlp import train_mlp
from benchmarks.common.planted import CASES
from benchmarks.common.records import load_or_compute
from benchmarks.quality.measures import (
    compute_network_maps,
    compute_tree_maps,
    measure_precision,
    measure_reliability,
)
from torch_bocsor import from_estimator

OUTPUT_DIRECTORY = Path("output/quality")
SMALL_ATLAS_CASES = ("suppressors", "interaction")  # harder to learn, so they get fewer regions
SEEDS, SPLITS = range(5), range(10)
SAMPLE_SIZES = [(300, 50), (300, 30), (100, 50), (1000, 50)]
"""The number of scans, and the percentage of them in the smaller class."""

Runs = dict[tuple, Callable[[], pd.DataFrame]]
"""Each key starts with the names of a model and a case."""


def train_catboost(X: np.ndarray, y: np.ndarray) -> Callable:
    return from_estimator(create_small_catboost().fit(X, y))


NETWORKS = {"weight decay": train_mlp, "no weight decay": partial(train_mlp, decay=0)}
DATASET_LOADERS = {
    "Haxby": real.load_haxby,
    "development": real.load_development,
    "ABIDE site": real.load_abide_sites,
}


def list_network_runs() -> Runs:
    create_run = partial(_create_precision_run, compute_network_maps)
    return {
        (model, case, *sample, seed): create_run(NETWORKS[model], case, *sample, seed)
        for sample, model, case, seed in product(SAMPLE_SIZES, NETWORKS, CASES, SEEDS)
    }


def list_tree_runs() -> Runs:
    return {
        ("CatBoost", case, *sample, seed): _create_precision_run(
            compute_tree_maps, train_catboost, case, *sample, seed
        )
        for sample, case, seed in product(SAMPLE_SIZES[:2], CASES, SEEDS)
    }


def list_split_half_runs() -> Runs:
    datasets = {name: load() for name, load in DATASET_LOADERS.items()}
    return {
        (model, name, *split): partial(
            measure_reliability, compute_network_maps, train, datasets[name], *split
        )
        for (model, train), name in product(NETWORKS.items(), datasets)
        for split in product((False, True), SPLITS)
    }


def collect_results(study: str, runs: Runs) -> pd.DataFrame:
    """Return the results of all `runs`, computing those that are not yet cached."""
    tables = (
        load_or_compute(OUTPUT_DIRECTORY / study / "_".join(map(str, key)), run).assign(
            model=key[0], case=key[1]
        )
        for key, run in runs.items()
    )
    return pd.concat(tables, ignore_index=True)


def _create_precision_run(
    compute_maps: Callable, train: Callable, case: str, n_scans: int, minority: int, seed: int
) -> Callable[[], pd.DataFrame]:
    n_regions = 30 if case in SMALL_ATLAS_CASES else 100
    return partial(measure_precision, compute_maps, train, case, n_scans, n_regions, minority, seed)
