"""A job that cannot fit raises at once, and a batch that does not fit is halved."""

import pytest
import torch

from tests.torch_bocsor.common import make_problem
from torch_bocsor import BoCSoR, ExpectedBoCSoR, Haufe

MODEL, X, Y = make_problem()


def test_keep_rows_raises_on_insufficient_memory(monkeypatch):
    monkeypatch.setattr("torch_bocsor._utils.memory.get_free_bytes", lambda device: 5 * 10**7)
    data = torch.randn(400, 50_000, generator=torch.Generator().manual_seed(0))
    with pytest.raises(MemoryError, match=r"would need 0\.2 GB.*keep_rows"):
        ExpectedBoCSoR(lambda x: x.sum(1), data).attribute_global(keep_rows=True)


def test_huge_steps_raises_memory_error():
    with pytest.raises(MemoryError, match="Lower `steps`"):
        BoCSoR(MODEL, X, steps=10**12)


@pytest.mark.filterwarnings("ignore:The gradient predicts")  # with few features, swaps are large
@pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
@pytest.mark.parametrize("method", ["exact", "dense", "gradient"])
def test_out_of_memory_halves_batch_size(cls, method):
    def forward_small_batches(x):
        if len(x) > 5:
            raise torch.OutOfMemoryError
        return MODEL(x)

    actual, expected = (
        cls(f, X, Y, method=method).attribute_global() for f in (forward_small_batches, MODEL)
    )
    torch.testing.assert_close(actual.counts, expected.counts)
    assert actual.path == expected.path
    torch.testing.assert_close(
        Haufe(forward_small_batches, X).attribute(X), Haufe(MODEL, X).attribute(X)
    )
