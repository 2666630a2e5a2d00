"""Small simulated problems that several test modules share."""

import numpy as np
import torch
from torch import nn

from tests.torch_bocsor import oracle
from torch_bocsor import BoCSoR, ExpectedBoCSoR, Haufe

EXPLAINER_CLASSES = [BoCSoR, ExpectedBoCSoR, Haufe]
NEAREST_OPTIONS = {"partners": "nearest", "net": False}
"""`ExpectedBoCSoR` with the paper's partners, and scores that are probabilities."""


def make_mlp(n_features, n_classes=2, hidden=12, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(n_features, hidden), nn.ReLU(), nn.Linear(hidden, n_classes)
    return nn.Sequential(*layers).double()


def train_model(model, X, y, epochs=60):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(epochs):
        nn.functional.cross_entropy(model(X), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def make_problem(n_rows=40, n_features=6, n_classes=2, seed=0):
    """Return a trained MLP, its data and its labels."""
    rng = np.random.default_rng(seed)
    y = np.arange(n_rows) % n_classes
    X = rng.normal(size=(n_rows, n_features)) + rng.normal(size=(n_classes, n_features))[y]
    X, y = torch.from_numpy(X), torch.from_numpy(y)
    return train_model(make_mlp(n_features, n_classes, seed=seed), X, y), X, y


def make_explainer(cls, model, X, y=None, **options):
    return Haufe(model, X) if cls is Haufe else cls(model, X, y, **options)


def assert_matches_oracle(model, X, y, *, mask=None, logits=None, method="exact", **options):
    """Check both BoCSoR classes against the oracle, and return the last result."""
    options = {"percentile": 50, "k": 3, "steps": 4} | options
    groups = None if mask is None else np.asarray(mask).ravel()
    logits = logits or oracle.make_logit_function(model, X.shape[1:])
    nearest = oracle.explain_all_pairs(logits, X, y, groups=groups, **options)
    matched = oracle.explain_all_pairs(logits, X, y, groups=groups, partners="matched", **options)
    assert nearest.binary_scores.any(), "the case should have crossings"
    cases = [
        (BoCSoR, {}, nearest, nearest.binary_scores),
        (ExpectedBoCSoR, {}, matched, matched.expected_scores.clip(-1, 1)),
        (ExpectedBoCSoR, NEAREST_OPTIONS, nearest, nearest.expected_scores.clip(0, 1)),
    ]
    for cls, settings, expected, scores in cases:
        explainer = cls(model, X, y, method=method, **options, **settings)
        result = explainer.attribute_global(feature_mask=mask)
        assert result.boundary_indices.tolist() == expected.boundary_indices
        assert result.n_counterfactuals == expected.n_counterfactuals
        tolerance = 0 if cls is BoCSoR else 1e-8
        np.testing.assert_allclose(result.counts.flatten(), scores.sum(axis=0), 0, tolerance)
    return result
