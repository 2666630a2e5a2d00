"""Run a study of HCP connectomes, and draw the README's picture.

Set `TORCH_BOCSOR_DATA` as `CONTRIBUTING.md` describes, and run
``python -m docs.make_readme_picture``.
"""

from functools import partial

import torch

import neuro
from benchmarks.common import real
from benchmarks.common.mlp import train_mlp
from docs.make_gallery import DOCS_DIRECTORY, save_png
from torch_bocsor import cross_explain

X, y, subjects = real.load_hcp_tasks()
space = real.load_hcp_space()
regions = space.atlas.regions
regions["network"] = regions["network"].replace(
    {
        "DefaultMode": "Default mode",
        "MedialFrontal": "Medial frontal",
        "VisualAssociation": "Visual assoc.",
        "VisualI": "Visual I",
        "VisualII": "Visual II",
    }
)
study = cross_explain(
    partial(train_mlp, hidden=(32,), epochs=40),
    torch.from_numpy(X),
    [("social cognition", "working memory")[label] for label in y],
    groups=subjects,
    levels=space.get_levels("region", "network"),
    n_permutations=5000,
)
print(study)

titles = "Regions that the model uses", "Its strongest connections", "Networks that differ"
surface, connectome, blocks = titles
bocsor_map = space.map(study, "expected_bocsor")
figure = neuro.plot_maps(
    {surface: bocsor_map, connectome: bocsor_map, blocks: space.map(study, "haufe")},
    kind={connectome: "connectome", blocks: "blocks"},
    part={surface: "abs"},
    significant={
        connectome: study.tests["expected_bocsor"],
        blocks: study.tests["haufe"].levels["network"],
    },
)
save_png(figure, DOCS_DIRECTORY / "images" / "readme.png", dpi=190)
