# %% [markdown]
# # From a classifier to a brain map
#
# The full workflow at the size of the BoCSoR paper, on **simulated** scans and offline.

# %%
import os
from pathlib import Path

import numpy as np
import torch
from sklearn.model_selection import train_test_split
from torch import nn

import neuro
from torch_bocsor import BoCSoR, ExpectedBoCSoR, Haufe

output_directory = Path("output/demo")
output_directory.mkdir(parents=True, exist_ok=True)
try:  # With no mirrors, this reads only local files.
    data_directory = os.environ.get("TORCH_BOCSOR_DATA")
    atlas = neuro.fetch_brainnetome(data_dir=data_directory, mirrors=[], surface=False)
except OSError:
    print("Regions are drawn as spheres. Call neuro.fetch_brainnetome() once to get the parcels.")
    atlas = neuro.brainnetome().with_spheres()

scans = neuro.simulate_connectomes(atlas, n_scans=1500)
X, y = torch.from_numpy(scans.X), torch.from_numpy(scans.y)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=300, stratify=y, random_state=0)
n_planted = len(scans.planted)
print(f"Simulated data: {len(X):,} scans, {X.shape[1]:,} edges, {n_planted} planted differences")

# %% [markdown]
# Train a multilayer perceptron.

# %%
torch.manual_seed(0)
model = nn.Sequential(
    nn.BatchNorm1d(X.shape[1], affine=False, momentum=None),
    nn.Linear(X.shape[1], 100),
    nn.ReLU(),
    nn.Linear(100, 2),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=0.05)
for _ in range(20):
    for batch_indices in torch.randperm(len(X_train)).split(200):
        loss = nn.functional.cross_entropy(model(X_train[batch_indices]), y_train[batch_indices])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
print(f"Held-out accuracy: {(model.eval()(X_test).argmax(1) == y_test).float().mean():.2f}")

# %% [markdown]
# Explain it with three methods, and save each map as a NIfTI file.

# %%
explainers = [BoCSoR(model, X_train, y_train), ExpectedBoCSoR(model, X_train, y_train)]
maps = {}
for explainer in [*explainers, Haufe(model, X_train)]:
    name, result = explainer.get_name(), explainer.attribute_global()
    top = result.importance.topk(n_planted)
    n_recovered = np.isin(top.indices[top.values > 0], scans.planted).sum()
    print(f"\n{name}: {n_recovered} of its top {n_planted} edges are planted")
    print(result)
    maps[name] = scans.space.map(result)
    print(maps[name].edges(top=3).round(3).to_string(index=False))
    maps[name].to_nifti().to_filename(output_directory / f"{name}.nii.gz")

# %% [markdown]
# Draw the strongest edges of each map next to the ground truth.

# %%
maps = {"Planted edges": scans.space.map(scans.truth)} | maps
maps = {f"{name} (simulated)": brain_map for name, brain_map in maps.items()}
label = {"Planted edges (simulated)": "Difference in Pearson r"}
figure = neuro.plot_maps(maps, "connectome", columns=2, top=n_planted, label=label)
figure.savefig(output_directory / "maps.png")
print(f"\nWrote NIfTI files and maps.png to {output_directory}")
