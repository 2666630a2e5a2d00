"""Plot the paper's figures from the fold results."""

from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import sem

import neuro
from benchmarks.common.planted import Scans
from benchmarks.paper import analyses
from benchmarks.paper.datasets import IMPORTANT_DUPLICATES, N_INFORMATIVE, UNIMPORTANT_DUPLICATES
from benchmarks.paper.experiments import CLASSIFIERS
from benchmarks.paper.folds import Experiment

SyntheticExperiments = dict[tuple[str, str], Experiment]
LINE_STYLES = {
    "BoCSoR": ("#E69F00", "-"),
    "ExpectedBoCSoR": ("#D55E00", "-"),
    "SHAP": ("#0072B2", ":"),
}
FEATURE_BANDS = {
    "Dataset 1": {"informative": slice(0, N_INFORMATIVE)},
    "Dataset 2": {
        "important,\nduplicated": IMPORTANT_DUPLICATES,
        "noisiest,\nduplicated": UNIMPORTANT_DUPLICATES,
    },
}


def plot_curves(experiments: SyntheticExperiments) -> Figure:
    """Plot the mean importance ± its standard error over the folds (Figs. 2 and 5)."""
    figure, grid = _create_subplots(2, 3, (10, 5.4), sharex=True, sharey=True)
    for axes, ((dataset_name, model), experiment) in zip(
        grid.flat, experiments.items(), strict=True
    ):
        for method, (color, line_style) in LINE_STYLES.items():
            maps = experiment.rescale_maps(method)
            features, mean, error = 1 + np.arange(maps.shape[1]), maps.mean(axis=0), sem(maps)
            axes.plot(features, mean, color=color, ls=line_style, marker=".", label=method)
            axes.fill_between(features, mean - error, mean + error, color=color, alpha=0.15, lw=0)
        for name, band in FEATURE_BANDS[dataset_name].items():
            axes.axvspan(band.start + 0.5, band.stop + 0.5, color="0.93", zorder=0)
            axes.text((band.start + band.stop + 1) / 2, 1.12, name, ha="center", va="top", size=8)
        axes.set(
            title=f"{dataset_name}, {model}",
            xticks=[1, 5, 10, 15],
            xlim=(0.5, 15.5),
            ylim=(0, 1.15),
        )
    for axes in grid[-1]:
        axes.set_xlabel("Feature")
    figure.supylabel("Importance, rescaled from 0 to 1", fontsize=10)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure


def plot_agreement(experiments: SyntheticExperiments, connectomes: dict[str, Experiment]) -> Figure:
    """Plot the correlation with SHAP, with one point per fold (Figs. 3, 6 and 8)."""

    def compute_correlations(experiment: Experiment) -> dict[str, np.ndarray]:
        return {"BoCSoR": analyses.compute_shap_correlations(experiment).r.to_numpy()}

    figure, grid = _create_subplots(1, 3, (10, 2.8), sharey=True)
    groups = {name: _select_dataset(experiments, name) for name in FEATURE_BANDS}
    for axes, (title, group) in zip(
        grid, (groups | {"Connectomes, CatBoost": connectomes}).items(), strict=True
    ):
        _draw_strip_plot(axes, group, compute_correlations)
        axes.set(title=title, ylim=(-0.05, 1.05))
    grid[0].set_ylabel("Pearson r, BoCSoR and SHAP")
    return figure


def plot_correlated_features(
    experiments: SyntheticExperiments, connectomes: dict[str, Experiment]
) -> Figure:
    """Plot one point per feature and fold (Figs. 4, 9 and 7)."""
    figure, (first, second, third) = _create_subplots(1, 3, (10.5, 3.6), width_ratios=(1, 1.3, 1))
    for axes, title, group in (
        (first, "Dataset 1", _select_dataset(experiments, "Dataset 1")),
        (second, "Connectomes, CatBoost", connectomes),
    ):
        _draw_strip_plot(axes, group, analyses.compute_max_correlations)
        axes.set(title=title, ylabel="Largest |r| with another feature", ylim=(0, 1.03))
    _draw_strip_plot(
        third,
        _select_dataset(experiments, "Dataset 2"),
        analyses.compute_duplicate_differences,
        ("#009E73", "#CC79A7"),
    )
    third.axhline(0, color="0.6", lw=0.8, zorder=0)
    third.set(title="Dataset 2, duplicated features", ylabel="BoCSoR − SHAP, both rescaled")
    for axes in (first, second, third):
        axes.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=2, frameon=False, markerscale=2
        )
    return figure


def plot_circles(scans: Scans, experiment: Experiment) -> Figure:
    """Plot the circle of Fig. 10 next to the ground truth."""
    figure = plt.figure(figsize=(9, 5))
    maps = {
        "Planted in simulated scans": (scans.signal.astype(float), "Share of edges planted"),
        "BoCSoR, mean of 10 folds": (experiment.compute_mean_map("BoCSoR"), "Mean importance"),
    }
    for panel, (title, (values, label)) in zip(figure.subfigures(1, 2), maps.items(), strict=True):
        brain_map = scans.space.map(values)
        neuro.plot_circle(
            brain_map, by="gyrus", top=5, within=False, figure=panel, title=title, label=label
        )
    return figure


def _create_subplots(
    n_rows: int, n_columns: int, size: tuple[float, float], **options: Any
) -> tuple[Figure, np.ndarray]:
    figure, grid = plt.subplots(n_rows, n_columns, figsize=size, layout="constrained", **options)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def _select_dataset(experiments: SyntheticExperiments, dataset_name: str) -> dict[str, Experiment]:
    return {model: experiments[dataset_name, model] for model in CLASSIFIERS}


def _draw_strip_plot(
    axes: Axes,
    experiments: dict[str, Experiment],
    analyze: Callable[[Experiment], dict[str, np.ndarray]],
    colors: tuple[str, str] = ("#0072B2", "#D55E00"),
) -> None:
    """Draw a strip plot of every value, with a bar at the median."""
    rng = np.random.default_rng(0)
    for position, experiment in enumerate(experiments.values()):
        groups = analyze(experiment)
        for index, (name, values) in enumerate(groups.items()):
            center = position + 0.4 * (index - (len(groups) - 1) / 2)
            x = center + rng.uniform(-0.12, 0.12, values.size)
            label = None if position else name
            axes.scatter(x, values, s=12, color=colors[index], alpha=0.6, lw=0, label=label)
            axes.hlines(np.median(values), center - 0.17, center + 0.17, color="k")
    axes.set_xticks(range(len(experiments)), experiments)
