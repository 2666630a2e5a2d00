"""Summarize the statistics that test each of the paper's claims."""

import numpy as np
import pandas as pd

from benchmarks.common.planted import Scans
from benchmarks.paper import analyses
from benchmarks.paper.folds import Experiment


def summarize_agreement(experiment: Experiment) -> dict[str, float]:
    folds, correlations = experiment.folds, analyses.compute_shap_correlations(experiment)
    return {
        "accuracy": np.mean([fold.accuracy for fold in folds]),
        "boundary rows": np.mean([fold.n_boundary for fold in folds]),
        "rows with a crossing": np.mean([fold.n_crossing for fold in folds]),
        "folds with a map": len(correlations),
        "r with SHAP": correlations.r.mean(),
        "r where scored": analyses.compute_nonzero_correlation(experiment),
        "folds with r > 0, p < 0.05": ((correlations.r > 0) & (correlations.p < 0.05)).sum(),
    }


def summarize_times(experiment: Experiment) -> dict[str, float]:
    """Return the median seconds, because the first fold includes the time to load libraries."""
    return pd.DataFrame(fold.seconds for fold in experiment.folds).median().to_dict()


def summarize_trends(experiment: Experiment) -> dict[str, float]:
    return {
        f"{name}, {method}": value
        for method in ("BoCSoR", "SHAP")
        for name, value in analyses.compute_trend(experiment, method).items()
    } | {"BoCSoR − SHAP, features 1 and 2": analyses.compute_control_difference(experiment)}


def summarize_max_correlations(experiment: Experiment) -> dict[str, float]:
    correlations = analyses.compute_max_correlations(experiment)
    most_similar, least_similar = (values.mean(axis=1) for values in correlations.values())
    return {
        "most alike": most_similar.mean(),
        "least alike": least_similar.mean(),
        "folds as claimed": (least_similar > most_similar).sum(),
    }


def summarize_duplicates(experiment: Experiment) -> dict[str, float]:
    differences = analyses.compute_duplicate_differences(experiment)
    return {f"median, {name}": np.median(values) for name, values in differences.items()} | {
        f"gap between copies, {method}": analyses.compute_duplicate_gap(experiment, method)
        for method in ("BoCSoR", "SHAP")
    }


def format_step_table(percentages: pd.DataFrame) -> pd.DataFrame:
    """Format the mean ± standard deviation over folds, with k as rows and steps as columns."""
    return percentages.apply(lambda column: f"{column.mean():.0f} ± {column.std():.0f}").unstack()


def count_recovered_blocks(scans: Scans, experiment: Experiment) -> pd.DataFrame:
    """Count the planted blocks among the top five, per fold and in the mean map."""

    def get_top_blocks(values: np.ndarray) -> set[tuple[str, str]]:
        ranked = scans.space.map(values).ranked_blocks("gyrus").query("source != target").head(5)
        return set(zip(ranked.source, ranked.target, strict=True))

    planted = get_top_blocks(scans.signal.astype(float))
    return pd.DataFrame(
        {
            method: {
                "one fold": np.mean(
                    [len(planted & get_top_blocks(m)) for m in experiment.rescale_maps(method)]
                ),
                "mean map": len(planted & get_top_blocks(experiment.compute_mean_map(method))),
            }
            for method in ("BoCSoR", "SHAP")
        }
    )
