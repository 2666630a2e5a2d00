"""Test the Haufe maps that an `explain` function returns, by the association test.

A Haufe pattern estimates each feature's covariance with the target, through the model's scores.
Refits cannot test it: once the model has found some signal, every feature that merely correlates
with that signal's noise has a large pattern, which no model of permuted labels reproduces.
"""

from functools import partial

import numpy as np
import torch

from torch_bocsor._data.inputs import FlatInputs, flatten_inputs
from torch_bocsor._model.targets import NoDecisionBoundaryError
from torch_bocsor.validation._attribution import SignedAttribution
from torch_bocsor.validation._callback import Attributions, ExplainFunc, call_explain
from torch_bocsor.validation._design import LabelPermuter
from torch_bocsor.validation._inference.confounds import Confounds
from torch_bocsor.validation._inference.score_tests import ScoreTestSettings, run_association_test
from torch_bocsor.validation._p_values import PermutationResult
from torch_bocsor.validation._refits.executor import Refit, RefitExecutor, StudyData, UserData

References = dict[str | None, FlatInputs]
"""The data of each Haufe map, by the map's name."""

_MAX_PERMUTED_CALLS = 20


def call_explain_with_references(
    explain: ExplainFunc, label_codes: np.ndarray, data: StudyData
) -> tuple[Attributions, References]:
    """Call `explain` on all rows, and return its maps and the data that Haufe read."""
    indices = np.arange(len(label_codes))
    attributions = call_explain(explain, indices, label_codes, data, keep_references=True)
    references = {
        name: read().align_columns(item.spec.columns, "reference", "the map")
        for name, item in attributions.items()
        if (read := item.read_reference.value) is not None
    }
    return {name: item.drop_reference() for name, item in attributions.items()}, references


def select_tested_features(
    explain: ExplainFunc,
    inputs: UserData,
    references: References,
    executor: RefitExecutor,
    seed: int,
) -> dict[str | None, torch.Tensor]:
    """Return the (rows, features) values of each map, or raise if they depend on the labels.

    `seed` is that of the call which returned `references`.
    """
    features = {name: _match_inputs(inputs, reference) for name, reference in references.items()}
    derived = {name: references[name].flat for name, flat in features.items() if flat is None}
    for flat in derived.values():
        if len(flat) != len(executor.design):
            raise ValueError(
                f"`explain` gives `Haufe` {len(flat):,} transformed rows, but `inputs` has "
                f"{len(executor.design):,}, so their labels are unknown. Give it all, in order."
            )
    if derived:
        _check_label_independence(explain, derived, executor, seed)
    return {name: derived[name] if flat is None else flat for name, flat in features.items()}


def run_haufe_test(
    observed: SignedAttribution,
    features: torch.Tensor,
    executor: RefitExecutor,
    n_permutations: int,
    seed: int,
) -> PermutationResult:
    """Return the association test of `features`, as the result for the map `observed`."""
    design = executor.design
    group_ids = np.arange(features.shape[1]) if observed.group_ids is None else observed.group_ids
    confounds = Confounds({}, len(design))
    settings = ScoreTestSettings(design, confounds, group_ids, {}, n_permutations, np.inf, seed)
    test = run_association_test(settings, settings.create_design(), features)
    return test.to_result(observed, None, executor.device)


def _match_inputs(inputs: UserData, reference: FlatInputs) -> torch.Tensor | None:
    """Return the flat `inputs` if `reference` holds some of their rows unchanged, in any order."""
    try:
        flat = flatten_inputs(inputs, "inputs").flat
    except (TypeError, ValueError):  # `explain` may take images, or impute missing values
        return None
    input_rows, reference_rows = (
        {hash(row.float().numpy(force=True).tobytes()) for row in matrix}
        for matrix in (flat, reference.flat)
    )
    return flat if reference_rows <= input_rows else None


def _check_label_independence(
    explain: ExplainFunc,
    features: dict[str | None, torch.Tensor],
    executor: RefitExecutor,
    seed: int,
) -> None:
    permuter, rng = LabelPermuter(executor.design), np.random.default_rng(seed)
    for _ in range(_MAX_PERMUTED_CALLS):
        function = partial(call_explain_with_references, explain, permuter.permute_labels(rng))
        try:
            _, references = executor.run_locally(Refit("a permutation", function, seed, True))
        except NoDecisionBoundaryError:
            continue
        if all(torch.equal(references[name].flat, flat) for name, flat in features.items()):
            return
        break
    raise ValueError(
        "The data that `explain` gives `Haufe` changes when the labels are permuted, so it cannot "
        "be tested against them. Give `Haufe` the whole model, with its feature selection or other "
        "supervised steps, and the features that this model takes."
    )
