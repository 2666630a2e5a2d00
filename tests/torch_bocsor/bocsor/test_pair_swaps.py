import numpy as np
import pytest
import torch
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.svm import SVC

from tests.torch_bocsor.common import make_mlp
from torch_bocsor import from_estimator
from torch_bocsor._bocsor.pair_swaps import compute_pair_swaps
from torch_bocsor._data.inputs import ForwardArgs, flatten_inputs
from torch_bocsor._model.runner import prepare_model
from torch_bocsor._model.targets import Labels

SAMPLES = torch.randn(12, 70, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
LABELS, PARTNERS, CLASSES = np.arange(12) % 3, np.roll(np.arange(12), 1), np.array([2, 0, 1])


def compute_swaps(model, group_ids, method):
    with prepare_model(model, flatten_inputs(SAMPLES, "inputs"), ForwardArgs(None, 12)) as runner:
        labels = Labels(LABELS, "classification")
        return compute_pair_swaps(runner, SAMPLES, labels, PARTNERS, CLASSES, group_ids, method)


def swap_in_a_loop(model, group_ids):
    drops = []
    for group in group_ids:
        swapped = torch.where(torch.as_tensor(group_ids == group), SAMPLES[PARTNERS], SAMPLES)
        change = (model(SAMPLES) - model(swapped)).detach()
        drops.append(change[:, CLASSES[1:]] - change[:, CLASSES[:1]])
    return torch.stack(drops).permute(2, 1, 0)


@pytest.mark.parametrize("group_ids", [np.arange(70), np.arange(70) % 9])
@pytest.mark.parametrize("kind", ["affine prefix", "dense", "trees", "separable"])
def test_compute_pair_swaps_matches_loop(kind, group_ids):
    model = make_mlp(70, 3).double()
    if kind == "dense":
        model = torch.nn.Sequential(torch.nn.LayerNorm(70).double(), model)
    elif kind != "affine prefix":
        estimator = GradientBoostingClassifier(n_estimators=3) if kind == "trees" else SVC()
        model = from_estimator(estimator.fit(SAMPLES.numpy(), LABELS))
    expected = swap_in_a_loop(model, group_ids)
    torch.testing.assert_close(compute_swaps(model, group_ids, "exact"), expected)


def test_gradient_swaps_are_exact_for_quadratic_and_thresholded_features():
    weights = torch.randn(70, 3, generator=torch.Generator().manual_seed(1), dtype=torch.float64)

    def model(x):
        return torch.cat([(x[:, :2] > 0).to(x.dtype), x[:, 2:] ** 2], dim=1) @ weights

    expected = swap_in_a_loop(model, np.arange(70))
    assert expected[..., :2].any()
    torch.testing.assert_close(compute_swaps(model, np.arange(70), "gradient"), expected)
