"""Figures of the quality benchmark."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
STYLES = {
    "BoCSoR": ("#E69F00", "o", "-"),
    "ExpectedBoCSoR": ("#D55E00", "o", "-"),
    "ExpectedBoCSoR, net=False": ("#D55E00", "o", ":"),
    "Haufe": ("#009E73", "D", "-"),
    "IG, class-signed": ("#0072B2", "s", "-"),
    "IG, mean absolute": ("#0072B2", "s", ":"),
    "t-test": ("0.3", "x", "-"),
}


def plot_precision_curves(results: pd.DataFrame) -> Figure:
    """Plot the mean ± standard error over seeds, with a row per model and a column per case."""
    suppressors = results[results.case == "suppressors"]
    extra = suppressors.assign(case="suppressors,\ncounted as hits", signal=suppressors.useful)
    results = pd.concat([results, extra])
    models, cases = results.model.unique(), results.case.unique()
    figure, grid = plt.subplots(
        len(models), len(cases), figsize=(11, 5.2), sharex=True, sharey=True, layout="constrained"
    )
    for (row, column), axes in np.ndenumerate(grid):
        panel = results[(results.model == models[row]) & (results.case == cases[column])]
        for method, (color, marker, line) in STYLES.items():
            curve = panel[panel.method == method].groupby("scans").signal.agg(["mean", "sem"])
            style = {"color": color, "marker": marker, "ls": line, "ms": 4, "lw": 1.2}
            fill = "w" if line == ":" else color
            axes.errorbar(curve.index, *curve.to_numpy().T, mfc=fill, label=method, **style)
        axes.set(xscale="log", ylim=(-0.03, 1.03), xlim=(80, 1300))
        axes.set_xticks(curve.index, curve.index)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        grid[0, column].set_title(cases[column], fontsize=11)
        grid[-1, column].set_xlabel("Simulated scans")
        grid[row, 0].set_ylabel(f"Average precision\n({models[row]})")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    return figure
