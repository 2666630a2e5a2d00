"""Run ``python -m benchmarks.paper``.

Each fold is cached in ``output/paper/folds``, so a run can resume. Delete the cache to rerun them.
"""

import pandas as pd

from benchmarks.common import real
from benchmarks.common.records import print_table
from benchmarks.paper import figures, folds, tables
from benchmarks.paper.datasets import simulate_brainnetome_scans


def main() -> None:
    scans = simulate_brainnetome_scans()
    datasets = {"simulated": real.Dataset(scans.X, scans.y)}
    if real.is_available():
        datasets |= {"development": real.load_development(), "ABIDE site": real.load_abide_sites()}
    synthetic = folds.run_synthetic_experiments()
    connectomes = folds.run_connectome_experiments(datasets)
    dataset1, dataset2 = (
        {model: value for (dataset_name, model), value in synthetic.items() if dataset_name == name}
        for name in ("Dataset 1", "Dataset 2")
    )
    all_experiments = {", ".join(key): value for key, value in synthetic.items()} | connectomes
    for title, summarize, experiments in [
        ("Agreement with SHAP (Figs. 3, 6, 8)", tables.summarize_agreement, all_experiments),
        ("Seconds (Table 1)", tables.summarize_times, all_experiments),
        ("Trend on Dataset 1 (Fig. 2)", tables.summarize_trends, dataset1),
        (
            "Maximum correlation (Figs. 4, 9)",
            tables.summarize_max_correlations,
            dataset1 | connectomes,
        ),
        ("Duplicates in Dataset 2 (Figs. 5, 7)", tables.summarize_duplicates, dataset2),
    ]:
        print_table(
            title, pd.DataFrame(map(summarize, experiments.values()), index=list(experiments))
        )
    percentages = folds.run_step_experiments(datasets)
    steps = {name: tables.format_step_table(table) for name, table in percentages.items()}
    print_table(
        "% of boundary rows with a counterfactual, by k and steps (Table 3)", pd.concat(steps)
    )
    simulated = connectomes["simulated"]
    print_table(
        "Planted blocks in the top 5 (Fig. 10)", tables.count_recovered_blocks(scans, simulated)
    )
    for name, figure in {
        "curves": figures.plot_curves(synthetic),
        "agreement": figures.plot_agreement(synthetic, connectomes),
        "correlated": figures.plot_correlated_features(synthetic, connectomes),
        "circles": figures.plot_circles(scans, simulated),
    }.items():
        figure.savefig(folds.OUTPUT_DIRECTORY / f"paper-{name}.png", dpi=100)


if __name__ == "__main__":
    main()
