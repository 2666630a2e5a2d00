from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from captum.attr import FeatureAblation

import neuro
from neuro import EdgeSpace, RegionSpace
from tests.neuro.helpers import ORDERS, make_symmetric_matrix


def test_simulate_rejects_result_exceeding_memory():
    with pytest.raises(ValueError, match=r"needs 120,540\.0 GB.*Lower n_scans"):
        neuro.simulate_connectomes(neuro.brainnetome(), 10**9)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda values: torch.tensor(values, requires_grad=True) * 1,
        lambda values: torch.tensor(values, dtype=torch.bfloat16)[None, :, None],
        lambda values: (torch.tensor(values),),
        lambda values: SimpleNamespace(values=values, base_values=0.5),
        lambda values: values.astype(int).tolist(),
        lambda values: pd.Series(values, index=["f0", "f1", "f2", "f3"]),
        lambda values: SimpleNamespace(importance=torch.tensor(values)),
        pd.Series,
        pd.DataFrame,
    ],
)
def test_map_accepts_any_array_type(small_atlas, wrap):
    assert RegionSpace(small_atlas).map(wrap(np.array([1.0, -2, 3, 4]))).values.tolist() == [
        1,
        -2,
        3,
        4,
    ]


def test_map_copies_its_input(small_atlas):
    values = np.ones(4)
    brain = RegionSpace(small_atlas).map(values)
    values[:] = 7
    assert brain.values.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("importance", "error", "message"),
    [
        (np.ones((20, 6)), ValueError, r"stack of 20 maps.*mean\(0\)"),
        (np.ones((20, 6, 2)), ValueError, "stack of 20 maps"),
        (np.ones((6, 2)), ValueError, "last axis is the class"),
        (np.ones(10), ValueError, "5 regions with diagonal=False, or 4 regions with diagonal=True"),
        (np.ones((4, 4)), ValueError, "4 regions with order='matrix'"),
        (np.ones(4), ValueError, "RegionSpace"),
        (np.ma.masked_equal(np.arange(6), 2), ValueError, "A8m_R to A8dl_L"),
        (np.ones(6, complex), TypeError, "real numbers"),
        (
            SimpleNamespace(importance={"BoCSoR": np.ones(6), "Haufe": np.ones(6)}),
            ValueError,
            r"'BoCSoR', 'Haufe'.*space.map\(result, 'BoCSoR'\)",
        ),
        (pd.Series(np.arange(6)).sort_values(ascending=False), ValueError, "may have been sorted"),
    ],
)
def test_map_rejects_invalid_importance(small_atlas, importance, error, message):
    with pytest.raises(error, match=message):
        EdgeSpace(small_atlas, "tril").map(importance)


def test_feature_mask_keeps_matrix_symmetric(small_atlas):
    space, inputs = (
        EdgeSpace(small_atlas, "matrix"),
        torch.tensor(make_symmetric_matrix(4))[None, None],
    )
    mask = space.feature_mask(inputs)
    assert (mask.shape, mask.dtype) == ((1, 4, 4), torch.int64)
    assert mask.unique().tolist() == list(range(10))

    def model(batch):
        assert torch.equal(batch, batch.mT)
        return batch[:, 0, 0, 3]

    scores = FeatureAblation(model).attribute(inputs, feature_mask=mask)
    assert space.map(scores).edges(2)["importance"].tolist() == [inputs[0, 0, 0, 3], 0]


def test_feature_mask_matches_input_type_and_device(small_atlas):
    space = RegionSpace(small_atlas)
    assert space.feature_mask(torch.empty(3, 4, device="meta")).device.type == "meta"
    assert space.feature_mask(np.ones((3, 4)), "hemisphere").tolist() == [0, 1, 0, 1]
    frame = pd.DataFrame(np.ones((3, 4)), columns=["A8m_R", "A8dl_R", "A8dl_L", "A8m_L"])
    assert space.feature_mask(frame, "hemisphere").tolist() == [1, 1, 0, 0]
    with pytest.raises(ValueError, match="Add a first axis"):
        space.feature_mask(np.ones(4))


@pytest.mark.parametrize("order", ORDERS)
def test_feature_mask_groups_match_blocks(order):
    space = EdgeSpace(neuro.brainnetome(), order)
    mask = space.feature_mask(np.ones((1, *space.shape)), by="lobe")
    blocks = space.map(mask).blocks("lobe")
    assert sorted(blocks.to_numpy()[np.triu_indices(7)]) == list(range(28))
    lobes = space.atlas.regions["lobe"]
    expected = blocks.loc[lobes, lobes].to_numpy() * (1 - np.eye(246))
    np.testing.assert_array_equal(space.map(mask).matrix(), expected)
    with pytest.raises(ValueError, match="each edge belongs to two regions"):
        space.feature_mask(np.ones((1, *space.shape)), by="region")
