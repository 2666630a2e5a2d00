"""`split_half`: the correlation between the maps of disjoint halves of the data."""

from dataclasses import dataclass
from functools import partial
from os import PathLike

import numpy as np
import torch

from torch_bocsor._data.labels import TaskName
from torch_bocsor._data.tensors import to_device
from torch_bocsor._utils.checks import check_count
from torch_bocsor._utils.docstrings import fill_doc
from torch_bocsor._utils.messages import warn
from torch_bocsor.validation._attribution import SignedAttribution
from torch_bocsor.validation._callback import (
    Attributions,
    ExplainFunc,
    align_attribution,
    call_explain,
    check_explain,
    unwrap_results,
)
from torch_bocsor.validation._refits.executor import RefitExecutor, UserData
from torch_bocsor.validation._splits import create_halves


@fill_doc
@dataclass(frozen=True, repr=False, eq=False)
class SplitHalfResult:
    """The result of `split_half`.

    Attributes
    ----------
    correlations : Tensor of shape (n_splits,)
        Pearson's r between the halves of each split. Uncorrected: it describes half the data.

    Examples
    --------
    %(classification_example)s
    >>> from torch_bocsor import split_half
    >>> split_half(explain, inputs, labels, n_splits=3).correlations.shape
    torch.Size([3])
    """

    correlations: torch.Tensor

    def __repr__(self) -> str:
        r = self.correlations
        return (
            f"SplitHalfResult(mean r = {r.mean():.2f}, from {r.min():.2f} to {r.max():.2f} "
            f"over {len(r)} splits)"
        )


@fill_doc
def split_half(
    explain: ExplainFunc,
    inputs: UserData,
    labels: UserData,
    *,
    groups: UserData = None,
    strata: UserData = None,
    task: TaskName | None = None,
    n_splits: int = 10,
    n_jobs: int | None = None,
    seed: int = 0,
    checkpoint_directory: str | PathLike[str] | None = None,
    show_progress: bool = False,
) -> SplitHalfResult | dict[str, SplitHalfResult]:
    """Measure how well a map replicates between two disjoint halves of the data.

    Parameters
    ----------
    %(explain)s
    %(inputs)s
    %(labels)s
    %(groups)s
    %(strata)s
    %(task)s
    n_splits : int, default=10
        The number of random splits, each balanced over the labels. Each calls `explain` twice.
    %(n_jobs)s
    %(seed)s
    %(checkpoint_directory)s
    %(show_progress)s

    Returns
    -------
    SplitHalfResult or dict of str to SplitHalfResult
        The correlations of the maps' `importance`; by method if `explain` returns a `Comparison`.

    Raises
    ------
    ValueError
        If a map is constant, so that its correlation is undefined.

    Examples
    --------
    %(classification_example)s
    >>> from torch_bocsor import split_half
    >>> bool(split_half(explain, inputs, labels).correlations.mean() > 0.8)
    True
    """
    check_count(n_splits, "n_splits")
    check_explain(explain)
    executor = RefitExecutor(inputs, labels, groups, strata, task, seed, checkpoint_directory)
    design = executor.design
    refits = [
        executor.create_refit(
            f"half {half_index} of split {split_index}",
            partial(call_explain, explain, indices, design.label_codes),
        )
        for split_index in range(n_splits)
        for half_index, indices in enumerate(create_halves(design, executor.rng))
    ]
    halves: list[Attributions] = executor.run_in_order(refits, n_jobs, show_progress)
    results = {
        name: _correlate_halves([half[name] for half in halves], executor.device)
        for name in halves[0]
    }
    return unwrap_results(results)


def _correlate_halves(halves: list[SignedAttribution], device: torch.device) -> SplitHalfResult:
    """Correlate each consecutive pair of maps."""
    maps = [align_attribution(half, halves[0]).importance.numpy() for half in halves]
    if any(np.ptp(values) == 0 for values in maps):
        raise ValueError(
            "`explain` returned a map whose values are all equal, so its correlation is undefined. "
            "If BoCSoR finds no crossing in half of the data, use ExpectedBoCSoR."
        )
    pairs = list(zip(maps[::2], maps[1::2], strict=True))
    if all(np.array_equal(*pair) for pair in pairs):
        warn(
            "`explain` returned identical maps for both halves of every split. Check that it "
            "trains a new model on the inputs and labels that it receives."
        )
    correlations = np.array([np.corrcoef(*pair)[0, 1] for pair in pairs])
    return SplitHalfResult(to_device(torch.from_numpy(correlations), device))
