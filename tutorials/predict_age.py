# %% [markdown]
# # A complete study: predicting age
#
# Which connections predict a person's age? These are real scans of 122 children and 33 adults who
# watched a film (Richardson et al. 2018, OpenNeuro ds000228), as correlations between the 64
# regions of the BASC atlas. They come from nilearn's fetchers, or from the directory in
# `TORCH_BOCSOR_DATA`.

# %%
import os
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
from nilearn import connectome, datasets, maskers
from sklearn.linear_model import Ridge

import neuro
from torch_bocsor import cross_explain

output_directory = Path("output/predict_age")
output_directory.mkdir(parents=True, exist_ok=True)
if data_directory := os.environ.get("TORCH_BOCSOR_DATA"):
    with np.load(Path(data_directory, "development/ages.npz")) as saved:
        X, age = saved["X"], saved["age"]
else:
    scans = datasets.fetch_development_fmri()
    labels = datasets.fetch_atlas_basc_multiscale_2015(resolution=64).maps
    masker = maskers.NiftiLabelsMasker(labels, standardize="zscore_sample").fit()
    signals = [masker.transform(*files) for files in zip(scans.func, scans.confounds, strict=True)]
    measure = connectome.ConnectivityMeasure(
        kind="correlation", vectorize=True, discard_diagonal=True
    )
    X, age = measure.fit_transform(signals), scans.phenotypic["Age"].to_numpy()

# %% [markdown]
# A region that a scan does not cover has no signal, so all of its correlations are about 0. If that
# happens more often in children, the model can read age from the coverage. Drop such regions from
# every scan.

# %%
rows, columns = np.tril_indices(64, -1)  # nilearn's edge order
is_empty = np.stack(  # (regions, scans)
    [np.abs(X[:, (rows == index) | (columns == index)]).max(axis=1) < 0.01 for index in range(64)]
)
is_covered = ~is_empty.any(axis=1)
for index in np.flatnonzero(~is_covered):
    scan_count, child_count = is_empty[index].sum(), is_empty[index, age < 18].sum()
    print(f"BASC {index + 1} has no signal in {scan_count} scans ({child_count} children)")

X, ids = X[:, is_covered[rows] & is_covered[columns]], np.flatnonzero(is_covered) + 1
regions = pd.DataFrame({"id": ids, "name": [f"BASC {region_id}" for region_id in ids]})
space = neuro.EdgeSpace(neuro.Atlas(regions, name="BASC-64"), order="tril")

# %% [markdown]
# One call cross-validates the model, explains each fold, and tests every edge. Children move more
# than adults, and this study does not adjust for that: in yours, pass head motion as `confounds`.

# %%
study = cross_explain(Ridge(alpha=10), X, age, n_permutations=5000)
print(study, textwrap.fill(study.describe(), 80), sep="\n\n")

# %% [markdown]
# Haufe's test finds the connections that change with age, and ExpectedBoCSoR's those that the model
# uses. `effect` is a connection's correlation with age, and gives both maps their signs.

# %%
findings = neuro.make_findings_table(study, space, "haufe")
print(findings[["direction", "effect", "p_fwe"]].head().round(4))

methods = {"ExpectedBoCSoR": "expected_bocsor", "Haufe": "haufe"}
figure = neuro.plot_maps(
    {"Performance": study} | {title: space.map(study, name) for title, name in methods.items()},
    "blocks",
    significant={title: study.tests[name] for title, name in methods.items()},
    significant_only=True,
)
figure.savefig(output_directory / "age.png")
