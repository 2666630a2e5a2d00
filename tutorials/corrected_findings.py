# %% [markdown]
# # From connectomes to corrected findings
#
# Which edges, regions and networks does a neural network use to predict sex, once head size is
# accounted for? The data are the working-memory connectomes of 337 subjects of the Human
# Connectome Project (Van Essen et al. 2013), over the 268 regions of Shen et al. 2013. Without
# `TORCH_BOCSOR_DATA` this runs on **simulated** connectomes; [the first tutorial](hcp_tasks.ipynb)
# says how to get HCP's.

# %%
import os
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import neuro
from torch_bocsor import cross_explain

if data_directory := os.environ.get("TORCH_BOCSOR_DATA"):
    hcp = Path(data_directory, "hcp")
    atlas = neuro.Atlas.from_files(hcp / "shen268.nii.gz", hcp / "shen268_dseg.tsv")
    space, source = neuro.EdgeSpace(atlas, order="tril"), "HCP"
    with np.load(hcp / "connectomes.npz") as saved:
        X = saved["working_memory"] * saved["scale"]
    participants = pd.read_csv(hcp / "participants.tsv", sep="\t")
else:
    scans = neuro.simulate_connectomes(neuro.brainnetome().with_spheres(), n_scans=337)
    X, space, source = scans.X, scans.space, "simulated"
    volumes = scans.y + np.random.default_rng(0).normal(size=337)
    participants = pd.DataFrame(
        {"sex": np.array(["F", "M"])[scans.y], "intracranial_volume": volumes}
    )

# %% [markdown]
# `train` builds a new model on every call. The study regresses head size out of each fold's
# features, explains each fold's model, and tests every edge, region and network block.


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


study = cross_explain(
    train,
    torch.tensor(X, dtype=torch.float32),
    participants.sex,
    confounds=participants[["intracranial_volume"]],
    levels=space.get_levels("region", "network"),
    n_permutations=5000,
)
print(f"Data: {source}", study, sep="\n")

# %% [markdown]
# ExpectedBoCSoR's test says what the model **uses** on subjects that it has not seen. Haufe's says
# where the sexes **differ** on average. A model weights a block's edges by their signs, so it finds
# blocks whose mean is the same in both.

# %%
networks = neuro.make_findings_table(study, space, "expected_bocsor", "network")
print(networks[["n_features", "direction", "statistic", "p_fwe"]].head().round(4))
