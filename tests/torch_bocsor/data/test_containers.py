"""Array-likes and loaders are accepted, and other containers raise an error with the remedy."""

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import sparse
from torch.utils.data import DataLoader, TensorDataset

from tests.torch_bocsor.common import EXPLAINER_CLASSES, make_explainer, make_problem
from torch_bocsor import ExpectedBoCSoR, Haufe

MODEL, X, Y = make_problem()
IMAGE = nib.Nifti1Image(np.zeros((2, 2, 2, 40)), np.eye(4))


def forward_two_inputs(first, second):
    return MODEL(torch.cat([first, second], dim=1))


@pytest.mark.parametrize("cls", EXPLAINER_CLASSES)
@pytest.mark.parametrize(
    "data",
    [
        sparse.coo_matrix(X.numpy()),
        sparse.csr_array(X.numpy()),
        X.to_sparse(),
        X.numpy().astype(object),
        list(X),
    ],
    ids=["coo", "csr", "sparse tensor", "objects", "list"],
)
def test_array_likes_give_same_map(cls, data):
    actual, expected = (
        make_explainer(cls, MODEL, d, Y, percentile=100).attribute_global() for d in (data, X)
    )
    torch.testing.assert_close(actual.importance, expected.importance)


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(X[:, :2], X[:, 2:], Y),
        [((x[:2], x[2:]), y) for x, y in zip(X, Y, strict=True)],
        [{"label": y, "second": x[2:], "first": x[:2]} for x, y in zip(X, Y, strict=True)],
    ],
    ids=["flat", "nested", "dicts"],
)
def test_loader_batches_map_to_model_inputs(dataset):
    result = Haufe(forward_two_inputs, DataLoader(dataset, batch_size=16)).attribute_global()
    torch.testing.assert_close(
        torch.cat(result.importance), Haufe(MODEL, X).attribute_global().importance
    )


def test_loader_rejects_mismatched_dict_keys():
    loader = DataLoader([{"scan": x, "label": 0} for x in X], batch_size=16)
    with pytest.raises(TypeError, match=r"lambda scan: model\(scan\)"):
        Haufe(MODEL, loader).attribute_global()
    assert Haufe(lambda scan: MODEL(scan), loader).attribute_global().rank == 1


@pytest.mark.parametrize("cls", EXPLAINER_CLASSES)
@pytest.mark.parametrize(
    ("make_data", "message"),
    [
        (lambda: (row for row in X), "read only once"),
        (lambda: IMAGE, "apply_mask"),
        (lambda: [IMAGE, IMAGE], "apply_mask"),
        (lambda: "bold.nii.gz", "apply_mask"),
        (lambda: ["sub-01.nii.gz", "sub-02.nii.gz"], "apply_mask"),
        (lambda: {"x": X}, "as a tuple"),
        (lambda: [X[0], X[1, :3]], "all of one shape"),
    ],
)
def test_unsupported_containers_raise_with_hint(cls, make_data, message):
    with pytest.raises(TypeError, match=message):
        make_explainer(cls, MODEL, make_data()).attribute_global()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_graph_batches_raise_with_hint():
    data = pytest.importorskip("torch_geometric.data")
    graph = data.Data(x=X, edge_index=torch.zeros(2, 1, dtype=torch.long))
    for graphs in data.Batch.from_data_list([graph, graph]), [graph, graph]:
        for cls in ExpectedBoCSoR, Haufe:
            with pytest.raises(TypeError, match="build the graphs inside `forward_func`"):
                cls(MODEL, graphs).attribute_global()


class AffineTensor(torch.Tensor):
    """A tensor with metadata that every operation passes on, as MONAI's `MetaTensor` does."""

    affine = torch.eye(4)


@pytest.mark.parametrize("cls", EXPLAINER_CLASSES)
def test_tensor_subclass_with_affine_equals_plain_tensor(cls):
    def forward_subclass(x):
        return MODEL(x).as_subclass(AffineTensor)

    data, labels = X.as_subclass(AffineTensor), Y.as_subclass(AffineTensor)
    explainer, plain = (
        make_explainer(cls, forward_subclass, data, labels),
        make_explainer(cls, MODEL, X, Y),
    )
    for actual, expected in (
        (explainer.attribute_global().importance, plain.attribute_global().importance),
        (explainer.attribute(data[:3]), plain.attribute(X[:3])),
    ):
        assert type(actual) is torch.Tensor
        torch.testing.assert_close(actual, expected)
