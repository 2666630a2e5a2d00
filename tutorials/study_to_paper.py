# %% [markdown]
# # From a study to a paper
#
# One study gives the figure, the supplementary table and the Methods paragraph. A network predicts
# sex from the working-memory connectomes of 337 subjects of the Human Connectome Project (Van Essen
# et al. 2013). Without `TORCH_BOCSOR_DATA` this runs on **simulated** connectomes;
# [the first tutorial](hcp_tasks.ipynb) says how to get HCP's.

# %%
import os
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import neuro
from torch_bocsor import cross_explain, load_study

output_directory = Path("output/study_to_paper")

if data_directory := os.environ.get("TORCH_BOCSOR_DATA"):
    hcp = Path(data_directory, "hcp")
    atlas = neuro.Atlas.from_files(hcp / "shen268.nii.gz", hcp / "shen268_dseg.tsv")
    space, source = neuro.EdgeSpace(atlas, order="tril"), "HCP"
    with np.load(hcp / "connectomes.npz") as saved:
        X = saved["working_memory"] * saved["scale"]
    sex = pd.read_csv(hcp / "participants.tsv", sep="\t").sex
else:
    scans = neuro.simulate_connectomes(neuro.brainnetome().with_spheres(), n_scans=337)
    X, sex, space, source = scans.X, np.array(["F", "M"])[scans.y], scans.space, "simulated"

# %% [markdown]
# Run the study once, beside Integrated Gradients and SHAP, and save it.


# %%
def train(X: torch.Tensor, y: torch.Tensor) -> nn.Module:
    scaler = nn.BatchNorm1d(X.shape[1], affine=False, momentum=None)
    model = nn.Sequential(scaler, nn.Linear(X.shape[1], 16), nn.ReLU(), nn.Linear(16, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for _ in range(20):
        nn.functional.cross_entropy(model(X), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


methods = ["expected_bocsor", "haufe", "integrated_gradients", "gradient_shap"]
inputs, levels = torch.tensor(X, dtype=torch.float32), space.get_levels("region", "network")
study = cross_explain(train, inputs, sex, methods, levels=levels, n_permutations=1000)
study.compute_deletion_curves()
study.save(output_directory, overwrite=True)

# %% [markdown]
# Everything else needs only the saved study and the space, so it can run on another day.

# %%
study = load_study(output_directory)
brain, test = space.map(study, "expected_bocsor"), study.tests["expected_bocsor"]
figure = neuro.plot_maps(
    {
        "Regions": brain,
        "Significant edges": brain,
        "Networks": brain,
        f"Performance ({source})": study,
        "Deletion curves": study.deletion_curves,
    },
    kind={"Significant edges": "connectome", "Networks": "blocks"},
    significant={"Significant edges": test, "Networks": test.levels["network"]},
    significant_only={"Significant edges": True},
)
figure.savefig(output_directory / "figure.png")
table = neuro.make_findings_table(study, space, "expected_bocsor")
table.to_csv(output_directory / "supplementary_table.tsv", sep="\t")
neuro.report(study, output_directory / "report.html", space=space)
print(study.metrics.round(2), textwrap.fill(study.describe(), 80), sep="\n\n")

# %% [markdown]
# This study does not adjust for head size, which differs between the sexes.
# [Doing so](corrected_findings.ipynb) removes most of its findings.
