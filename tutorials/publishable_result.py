# %% [markdown]
# # A result that survives review
#
# A PyTorch classifier, repeated scans and two sites: held-out accuracy, corrected p-values, a
# figure, and a report for co-authors. The scans are **simulated**, over the default network of the
# Brainnetome Atlas.

# %%
import textwrap
from pathlib import Path

import numpy as np
import torch
from torch import nn

import neuro
from torch_bocsor import ExpectedBoCSoR, cross_explain, split_half

output_directory = Path("output/publishable_result")
atlas = neuro.brainnetome().with_spheres()
atlas = atlas.subset(atlas.regions.index[atlas.regions.network == "Default"])
scans = neuro.simulate_connectomes(atlas, n_scans=150, effect=0.12)
space = scans.space

torch.manual_seed(0)
subject = torch.arange(150).repeat(2)  # Each subject is scanned twice.
site = subject % 2
X = torch.from_numpy(scans.X)[subject] + 0.03 * torch.randn(300, *space.shape)
y = torch.from_numpy(scans.y)[subject]

# %% [markdown]
# Write the training as one function that builds a new model. `groups` keeps each subject's scans
# together, and `strata` balances the folds over the sites and adjusts the tests for them.


# %%
def train_model(X: torch.Tensor, y: torch.Tensor) -> nn.Module:
    model = nn.Sequential(nn.BatchNorm1d(X.shape[1], affine=False), nn.Linear(X.shape[1], 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5, weight_decay=1.0)
    for _ in range(30):
        nn.functional.cross_entropy(model(X), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


study = cross_explain(train_model, X, y, groups=subject, strata=site, n_permutations=5000)
print(study, textwrap.fill(study.describe(), 80), sep="\n\n")
significant_indices = np.flatnonzero(study.tests["expected_bocsor"].p_fwe <= 0.05)
found_count = np.isin(significant_indices, scans.planted).sum()
print(f"\nExpectedBoCSoR finds {found_count} of the {len(scans.planted)} planted edges.")

# %% [markdown]
# Folds share most of their scans, so they agree on noise too. To see whether the map is
# reproducible, train on disjoint halves of the subjects.


# %%
def explain_model(X: torch.Tensor, y: torch.Tensor) -> object:
    return ExpectedBoCSoR(train_model(X, y), X, y).attribute_global()


print(split_half(explain_model, X, y, groups=subject, strata=site))

# %% [markdown]
# Draw the maps with their significant edges, save one with its metadata, and write the report.

# %%
titles = {name: f"{title} (simulated)" for name, title in study.titles.items()}
figure = neuro.plot_maps(
    {title: space.map(study, name) for name, title in titles.items()},
    "connectome",
    top=15,
    significant={title: study.tests[name] for name, title in titles.items()},
)
brain_map = space.map(study, "expected_bocsor")
brain_map.save(
    output_directory, metadata={"data": "simulated", "methods": study.describe()}, overwrite=True
)
neuro.report(study, output_directory / "report.html", space=space, title="A simulated study")
figure.savefig(output_directory / "figure.pdf")
