# %% [markdown]
# # A scikit-learn model, with another atlas
#
# Which connections identify the scanning site? Real connectomes from ABIDE I (Di Martino et al.
# 2014, non-commercial use) over the AAL atlas. They come from nilearn's fetchers, or from the
# directory in `TORCH_BOCSOR_DATA`.

# %%
import os
from pathlib import Path

import numpy as np
from nilearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import neuro
from torch_bocsor import cross_explain

output_directory = Path("output/scikit_learn_and_aal")
output_directory.mkdir(parents=True, exist_ok=True)
if data_directory := os.environ.get("TORCH_BOCSOR_DATA"):
    abide = Path(data_directory, "abide")
    atlas = neuro.Atlas.from_files(abide / "aal_mask_pad.nii.gz", abide / "atlas-AAL116_dseg.tsv")
    space = neuro.EdgeSpace(atlas, order="tril")
    with np.load(abide / "connectomes.npz") as saved:
        X, site = saved["X"], saved["site"]
else:
    space = neuro.EdgeSpace(neuro.Atlas.from_nilearn(datasets.fetch_atlas_aal("SPM12")), "tril")
    fetched = datasets.fetch_abide_pcp(derivatives=["rois_aal"], SITE_ID=["PITT", "OLIN"])
    with np.errstate(invalid="ignore", divide="ignore"):  # A region with no signal gives NaN.
        X = np.stack([np.corrcoef(signals.T) for signals in fetched.rois_aal])
    X, site = X[:, *np.tril_indices(len(space.atlas), -1)], fetched.phenotypic.SITE_ID.to_numpy()

# %% [markdown]
# Some scans missed a region, and hold NaN. Nearly all come from one site, so imputing the values
# would leak the label to the classifier. Drop those scans.

# %%
is_selected = np.isin(site, ["PITT", "OLIN"]) & np.isfinite(X).all(axis=1)
X, site = X[is_selected], site[is_selected]
pipeline = make_pipeline(StandardScaler(), LogisticRegression(C=0.01))
study = cross_explain(pipeline, X, site, n_permutations=5000)
print(study)

# %% [markdown]
# A study's maps are signed: positive where a connection is stronger in the second class. AAL has no
# surface labels, so its volume is sampled onto the cortex.

# %%
bocsor_map = space.map(study, "expected_bocsor")
print(bocsor_map.edges(top=5).round(3).to_string(index=False))
figure = neuro.plot_maps(
    {"ExpectedBoCSoR": bocsor_map, "Haufe": space.map(study, "haufe")},
    kind={"ExpectedBoCSoR": "connectome", "Haufe": "surface"},
    significant={"ExpectedBoCSoR": study.tests["expected_bocsor"]},
)
figure.savefig(output_directory / "maps.png")

# %% [markdown]
# In the excerpt of `TORCH_BOCSOR_DATA`, the strongest edges all end in one inferior cerebellar
# region. That suggests a difference in the sites' field of view rather than in their subjects.
