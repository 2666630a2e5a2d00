# %% [markdown]
# # Voxels: face versus house
#
# Real scans of one subject (Haxby et al. 2001, CC BY-SA 3.0). They come from nilearn's fetcher,
# or, if `TORCH_BOCSOR_DATA` is set, from PyMVPA's one-slice excerpt in that directory.

# %%
import os
from pathlib import Path

import pandas as pd
import torch
from nilearn import datasets, image, masking
from torch import nn

import neuro
from torch_bocsor import BoCSoR, ExpectedBoCSoR, Haufe

output_directory = Path("output/haxby_voxels")
output_directory.mkdir(parents=True, exist_ok=True)
if data_directory := os.environ.get("TORCH_BOCSOR_DATA"):
    haxby_directory = Path(data_directory, "haxby")
    bold, mask = haxby_directory / "bold.nii.gz", haxby_directory / "mask.nii.gz"
    design = pd.read_csv(haxby_directory / "attributes_literal.txt", sep=" ", header=None)
else:
    haxby = datasets.fetch_haxby()
    bold, mask = haxby.func[0], haxby.mask_vt[0]
    design = pd.read_csv(haxby.session_target[0], sep=" ")
design.columns = ["condition", "run"]

# %% [markdown]
# Z-score each voxel within each run, and hold out whole runs: volumes of one run are not
# independent.

# %%
voxels = pd.DataFrame(masking.apply_mask(bold, mask))
runs = voxels.groupby(design.run)
voxels = (voxels - runs.transform("mean")) / runs.transform("std")
is_selected = design.condition.isin(["face", "house"])
X = torch.tensor(voxels[is_selected].to_numpy(), dtype=torch.float32)
y = torch.tensor((design.condition[is_selected] == "face").to_numpy()).long()
is_train = torch.tensor((design.run[is_selected] < 9).to_numpy())

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(X.shape[1], 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, weight_decay=0.05)
for _ in range(300):
    nn.functional.cross_entropy(model(X[is_train]), y[is_train]).backward()
    optimizer.step()
    optimizer.zero_grad()
accuracy = (model(X[~is_train]).argmax(1) == y[~is_train]).float().mean()
print(f"Accuracy on three held-out runs: {accuracy:.2f}")

# %% [markdown]
# The two BoCSoR maps show the voxels that the model *uses*. The Haufe pattern shows where the
# *signal* is, and has a sign.

# %%
X, y, results = X[is_train], y[is_train], {}
for explainer in BoCSoR(model, X, y, percentile=100), ExpectedBoCSoR(model, X, y), Haufe(model, X):
    results[explainer.get_name()] = result = explainer.attribute_global()
    print(f"{explainer.get_name()}\n{result}\n")
importance = pd.DataFrame({name: result.importance for name, result in results.items()})
print(f"Pearson r between the maps\n{importance.corr().round(2)}")

# %% [markdown]
# The scans are in the subject's own space, so their mean is the background.

# %%
space, background = neuro.VoxelSpace(mask), image.mean_img(bold)
maps = {
    "BoCSoR": space.map(results["BoCSoR"]),
    "ExpectedBoCSoR": space.map(results["ExpectedBoCSoR"]),
    "Haufe": space.map(results["Haufe"].correlations[1]),
}
label = {
    "BoCSoR": "Share of rows that cross",
    "ExpectedBoCSoR": "Net chance of crossing",
    "Haufe": "House ← correlation → face",
}
for name, brain_map in maps.items():
    brain_map.to_nifti().to_filename(output_directory / f"{name}.nii.gz")
figure = neuro.plot_maps(maps, "volume", cuts=1, bg_img=background, label=label)
figure.savefig(output_directory / "maps.png")
