# %% [markdown]
# # Why BoCSoR, Haufe, IG and SHAP disagree
#
# In these **simulated** data, feature 0 holds the signal plus a distractor, such as motion.
# Feature 1 holds the distractor alone. A good classifier subtracts it, so it *uses* a feature that
# carries no signal: a suppressor.

# %%
from pathlib import Path

import pandas as pd
import torch
from captum.attr import IntegratedGradients
from torch import nn

from torch_bocsor import ExpectedBoCSoR, compare

output_directory = Path("output/beside_ig_and_shap")
output_directory.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
y = torch.arange(1000) % 2
distractor = 2 * torch.randn(1000)
X = 0.5 * torch.randn(1000, 5)
X[:, 0] += 2 * y - 1 + distractor
X[:, 1] += distractor

model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02, weight_decay=0.01)
for _ in range(200):
    nn.functional.cross_entropy(model(X), y).backward()
    optimizer.step()
    optimizer.zero_grad()

# %% [markdown]
# For single rows, the explainers have the same interface as Captum's.

# %%
for explainer in IntegratedGradients(model), ExpectedBoCSoR(model, X, y):
    attributions = explainer.attribute(X[:2], target=1)
    print(explainer.get_name(), attributions.detach().numpy().round(2), sep="\n")

# %% [markdown]
# `compare` makes one global map per method. The decision relies on the suppressor, so the paper's
# `BoCSoR` finds it, and so does `ExpectedBoCSoR` with the paper's partners and `net=False`. Between
# matched rows, swapping it moves the margin away from the boundary as often as toward it, so by
# default its effects cancel, as they do in class-signed IG and SHAP.
# Haufe scores it near 0, as it does not differ between the classes. Neither result is wrong: choose
# the question before you choose the method.

# %%
methods = {
    "BoCSoR": "bocsor",
    "Nearest, not net": ExpectedBoCSoR(model, X, y, partners="nearest", net=False),
    "ExpectedBoCSoR": "expected_bocsor",
    "Haufe": "haufe",
    "IG": "integrated_gradients",
    "SHAP": "gradient_shap",
}
comparison = compare(model, X, y, methods)
print(f"Pearson r between the maps\n{comparison.agreement().round(2).to_string()}")

features = ["signal +\ndistractor", "distractor\n(suppressor)", "noise", "noise", "noise"]
maps = pd.DataFrame(comparison.importance, index=features)
axes = (maps / maps.max()).plot.bar(
    rot=0,
    width=0.85,
    color=["#56B4E9", "#0072B2", "#009E73", "#D55E00", "#999999", "#444444"],
    figsize=(6.5, 3),
    ylabel="Importance (largest = 1)",
    title="A suppressor is used, but holds no signal (simulated data)",
)
axes.figure.savefig(output_directory / "suppressor.png", dpi=200, bbox_inches="tight")
