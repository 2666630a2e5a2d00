"""Run ten Monte Carlo folds of every experiment, and cache them on disk."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.common.real import Dataset
from benchmarks.common.records import load_or_compute
from benchmarks.paper.datasets import make_dataset1, make_dataset2
from benchmarks.paper.experiments import (
    CLASSIFIERS,
    Fold,
    run_connectome_fold,
    run_step_fold,
    run_synthetic_fold,
)

OUTPUT_DIRECTORY = Path("output/paper")
SEEDS = range(10)


class Experiment(NamedTuple):
    """The result and the input matrix of each fold."""

    folds: list[Fold]
    inputs: list[np.ndarray]

    def rescale_maps(self, method: str) -> np.ndarray:
        """Return (n_folds, n_features), with each fold min-max scaled as in the paper."""
        values = np.stack([fold.maps[method] for fold in self.folds])
        span = np.ptp(values, axis=1, keepdims=True)
        return (values - values.min(axis=1, keepdims=True)) / np.where(span > 0, span, 1)

    def compute_mean_map(self, method: str) -> np.ndarray:
        return np.mean([fold.maps[method] for fold in self.folds], axis=0)


def run_synthetic_experiments() -> dict[tuple[str, str], Experiment]:
    """Run each dataset with each classifier, on new data per fold to avoid relying on one draw."""
    experiments = {}
    for name, make_dataset in {"Dataset 1": make_dataset1, "Dataset 2": make_dataset2}.items():
        inputs = [make_dataset(seed).X for seed in SEEDS]
        for model in CLASSIFIERS:
            folds = _run_folds(f"{name}_{model}", partial(run_synthetic_fold, make_dataset, model))
            experiments[name, model] = Experiment(folds, inputs)
    return experiments


def run_connectome_experiments(datasets: dict[str, Dataset]) -> dict[str, Experiment]:
    return {
        name: Experiment(
            _run_folds(name, partial(run_connectome_fold, data)), [data.X] * len(SEEDS)
        )
        for name, data in datasets.items()
    }


def run_step_experiments(datasets: dict[str, Dataset]) -> dict[str, pd.DataFrame]:
    return {
        name: pd.DataFrame(_run_folds(f"steps_{name}", partial(run_step_fold, data)))
        for name, data in datasets.items()
    }


def _run_folds(name: str, run_fold: Callable[[int], Any]) -> list[Any]:
    return [
        load_or_compute(OUTPUT_DIRECTORY / "folds" / f"{name}_{seed}", partial(run_fold, seed))
        for seed in SEEDS
    ]
