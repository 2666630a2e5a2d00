# %% [markdown]
# # An MLP on HCP connectomes, beside IG and SHAP
#
# Which connections does a network use to tell two tasks apart? The data are the connectomes of 337
# subjects of the Human Connectome Project (Van Essen et al. 2013) during the social cognition and
# working memory tasks, over the 268 regions of Shen et al. 2013. A GPU is used where there is one.
#
# HCP's data use terms do not let us distribute them, so there are three ways to run this:
#
# - **As it is.** Without `TORCH_BOCSOR_DATA` it runs on **simulated** connectomes of the same size.
# - **On HCP.** Accept the terms at humanconnectome.org, and set `TORCH_BOCSOR_DATA` to a directory
#   with the `hcp/` files that `CONTRIBUTING.md` describes.
# - **On your own data.** Set `space`, and `X` to `space.connectivity(time_series)`.

# %%
import os
from pathlib import Path

import numpy as np
import torch
from torch import nn

import neuro
from torch_bocsor import ExpectedBoCSoR, compare

output_directory = Path("output/hcp_tasks")
output_directory.mkdir(parents=True, exist_ok=True)
device = "cuda" if torch.cuda.is_available() else "cpu"

if data_directory := os.environ.get("TORCH_BOCSOR_DATA"):
    hcp = Path(data_directory, "hcp")
    atlas = neuro.Atlas.from_files(hcp / "shen268.nii.gz", hcp / "shen268_dseg.tsv")
    space, source = neuro.EdgeSpace(atlas, order="tril"), "HCP"
    with np.load(hcp / "connectomes.npz") as saved:
        X = np.concatenate([saved["social"], saved["working_memory"]]) * saved["scale"]
    y, subjects = np.repeat([0, 1], 337), np.tile(np.arange(337), 2)
else:
    scans = neuro.simulate_connectomes(neuro.brainnetome().with_spheres(), n_scans=674)
    X, y, space, subjects, source = scans.X, scans.y, scans.space, np.arange(674), "simulated"

X, y = torch.tensor(X, dtype=torch.float32, device=device), torch.tensor(y, device=device)

# %% [markdown]
# Hold out whole subjects, since the two scans of one subject are not independent.

# %%
is_test = torch.tensor(subjects % 5 == 0, device=device)
X_train, y_train = X[~is_test], y[~is_test]

torch.manual_seed(0)
scaler = nn.BatchNorm1d(X.shape[1], affine=False, momentum=None)
model = nn.Sequential(scaler, nn.Linear(X.shape[1], 100), nn.ReLU(), nn.Linear(100, 2)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
for _ in range(20):
    nn.functional.cross_entropy(model(X_train), y_train).backward()
    optimizer.step()
    optimizer.zero_grad()
accuracy = (model.eval()(X[is_test]).argmax(1) == y[is_test]).float().mean()
print(f"Held-out accuracy ({source}): {accuracy:.2f}")

# %% [markdown]
# The default call selects the fastest backend that is accurate, and reports which one that was.

# %%
result = ExpectedBoCSoR(model, X_train, y_train).attribute_global()
brain_map = space.map(result)
brain_map.to_nifti().to_filename(output_directory / "importance.nii.gz")
print(result, brain_map.edges(top=5).round(4).to_string(index=False), sep="\n")

# %% [markdown]
# `compare` gives Captum's Integrated Gradients and GradientSHAP the same model and data.

# %%
methods = {
    "ExpectedBoCSoR": "expected_bocsor",
    "IG": "integrated_gradients",
    "SHAP": "gradient_shap",
}
comparison = compare(model, X_train, y_train, methods)
print(f"Pearson r between the maps\n{comparison.agreement().round(3)}")

maps = {f"{name} ({source})": space.map(comparison, name) for name in methods}
figure = neuro.plot_maps(maps, "connectome", width=183)
figure.savefig(output_directory / "maps.png")
