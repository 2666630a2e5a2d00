# %% [markdown]
# # From 4-D scans to the circle plot
#
# Scans become Brainnetome connectomes, a classifier learns them, and the connections that it
# relies on are drawn as in Fig. 10 of Alfeo et al. 2023. The scans are **simulated**: during the
# task, the amygdala and the fusiform gyrus share a signal. The atlas is downloaded once.

# %%
import os
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from torch import nn

import neuro
from torch_bocsor import ExpectedBoCSoR

output_directory = Path("output/scans_to_circle")
atlas = neuro.fetch_brainnetome(3, data_dir=os.environ.get("TORCH_BOCSOR_DATA"), surface=False)
rng = np.random.default_rng(0)


def simulate_scan(task: bool, n_volumes: int = 40) -> nib.Nifti1Image:
    signals = rng.normal(size=(1 + len(atlas), n_volumes))  # Row 0 is the background.
    if task:
        coupled = atlas.regions.index[atlas.regions.gyrus.isin(["Amyg", "FuG"])]
        signals[coupled] += rng.normal(size=n_volumes)
    bold = (10_000 + 50 * signals).astype(np.float32)
    return nib.Nifti1Image(bold[np.asarray(atlas.volume.dataobj)], atlas.volume.affine)


# %% [markdown]
# `extract` takes an image or a path, which must be in the atlas's space. The `EdgeSpace` makes the
# features and later indexes the map, so both use the same edge order.

# %%
y = torch.arange(120) % 2
space = neuro.EdgeSpace(atlas, order="tril")
X = torch.as_tensor(space.connectivity([atlas.extract(simulate_scan(task)) for task in y])).float()

torch.manual_seed(0)
model = nn.Sequential(nn.BatchNorm1d(X.shape[1], affine=False), nn.Linear(X.shape[1], 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.05)
for _ in range(100):
    nn.functional.cross_entropy(model(X[:100]), y[:100]).backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"Held-out accuracy: {(model.eval()(X[100:]).argmax(1) == y[100:]).float().mean():.2f}")

# %% [markdown]
# Score single edges, then average them over pairs of gyri.

# %%
result = ExpectedBoCSoR(model, X[:100], y[:100]).attribute_global()
brain_map = space.map(result)
print(result, brain_map.ranked_blocks("gyrus").head(4).round(3).to_string(index=False), sep="\n")
brain_map.save(output_directory, overwrite=True)
figure = neuro.plot_circle(brain_map, by="gyrus", top=3, title="Task against rest (simulated)")
figure.savefig(output_directory / "circle.png")
