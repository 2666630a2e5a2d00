# %% [markdown]
# # BrainNetCNN on connectivity matrices
#
# For a convolutional model each exact swap costs a forward pass. So by default the swaps are
# estimated from gradients, and the map is audited. The scans are **simulated**, over the
# subcortical regions. A GPU is used where there is one.

# %%
from pathlib import Path

import numpy as np
import torch
from sklearn.model_selection import train_test_split
from torch import nn

import neuro
from torch_bocsor import ExpectedBoCSoR

output_directory = Path("output/brainnetcnn")
output_directory.mkdir(parents=True, exist_ok=True)
device = "cuda" if torch.cuda.is_available() else "cpu"

atlas = neuro.brainnetome()
atlas = atlas.subset(atlas.regions.index[atlas.regions.lobe == "Subcortical"])
scans = neuro.simulate_connectomes(atlas, n_scans=600, order="matrix")
X, y = torch.as_tensor(scans.X, device=device), torch.as_tensor(scans.y, device=device)
X_train, X_test, y_train, y_test = train_test_split(
    X, y, test_size=100, stratify=scans.y, random_state=0
)


class BrainNetCNN(nn.Module):
    """Edge-to-edge, edge-to-node and node-to-graph filters (Kawahara et al. 2017)."""

    def __init__(self, mean: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        row_kernel, column_kernel = (1, len(mean)), (len(mean), 1)
        self.row_conv = nn.Conv2d(1, 16, row_kernel)
        self.column_conv = nn.Conv2d(1, 16, column_kernel)
        self.head = nn.Sequential(
            nn.LeakyReLU(0.33), nn.Conv2d(16, 16, row_kernel),
            nn.LeakyReLU(0.33), nn.Conv2d(16, 32, column_kernel),
            nn.LeakyReLU(0.33), nn.Flatten(), nn.Dropout(), nn.Linear(32, 2),
        )  # fmt: skip

    def forward(self, matrices: torch.Tensor) -> torch.Tensor:
        x = (matrices - self.mean)[:, None]
        return self.head(self.row_conv(x) + self.column_conv(x))


torch.manual_seed(0)
model = BrainNetCNN(X_train.mean(dim=0)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, weight_decay=1e-3)
for _ in range(15):
    for batch_indices in torch.randperm(len(X_train)).split(50):
        loss = nn.functional.cross_entropy(model(X_train[batch_indices]), y_train[batch_indices])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
print(f"Held-out accuracy: {(model.eval()(X_test).argmax(1) == y_test).float().mean():.2f}")

# %% [markdown]
# Swapping (i, j) without (j, i) would make an asymmetric matrix, so put both in one feature group.

# %%
mask = scans.space.feature_mask(X)
explainer = ExpectedBoCSoR(model, X_train, y_train)
result = explainer.attribute_global(feature_mask=mask)
top_indices = result.importance.flatten().topk(len(scans.planted)).indices.cpu()
print(f"{result}\n{np.isin(top_indices, scans.planted).mean():.0%} of the top edges are planted")

# %% [markdown]
# On a few scans the exact scores are cheap to compute, and show the error of the approximation.

# %%
exact, approximate = (
    ExpectedBoCSoR(model, X_train, y_train, method=method).attribute(X_test[:10], feature_mask=mask)
    for method in ("exact", "gradient")
)
r = np.corrcoef(exact.flatten().cpu(), approximate.flatten().cpu())[0, 1]
print(f"r with the exact scores: {r:.3f}")

brain_map = scans.space.map(result)
edge_count = len(scans.planted) // 2  # An edge has two entries in the matrix.
figure = neuro.plot_connectome(brain_map, top=edge_count, title="BrainNetCNN (simulated)")
figure.savefig(output_directory / "edges.png")
