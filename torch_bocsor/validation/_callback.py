"""Call the user's `explain` function, and validate what it returns."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np
import pandas as pd
import torch

from torch_bocsor._bocsor.result import BoCSoRResult
from torch_bocsor._data.alignment import NameMismatchError
from torch_bocsor._haufe.explainer import HaufeResult
from torch_bocsor.validation._attribution import SignedAttribution
from torch_bocsor.validation._compare import Comparison
from torch_bocsor.validation._fit import get_groups_argument
from torch_bocsor.validation._refits.executor import StudyData

T = TypeVar("T")
ExplainFunc: TypeAlias = Callable[..., object]
Attributions: TypeAlias = dict[str | None, SignedAttribution]
"""The maps of a `Comparison` by method name, or a single map under the key None."""


def check_explain(explain: object) -> None:
    if not callable(explain) or isinstance(explain, torch.nn.Module):
        raise TypeError(
            f"`explain` is a {type(explain).__name__}. Pass a function of (inputs, labels) "
            "that trains a new model and returns its result, or one map."
        )


def call_explain(
    explain: ExplainFunc,
    indices: np.ndarray,
    label_codes: np.ndarray,
    data: StudyData,
    keep_references: bool = False,
) -> Attributions:
    """Call `explain` on the rows at `indices`, and return its maps on the CPU."""
    options = get_groups_argument(explain, data.take_groups(indices))
    output = explain(data.take_inputs(indices), data.take_labels(indices, label_codes), **options)
    attributions: Attributions
    if isinstance(output, Comparison):
        attributions = dict(output.findings.items())
    elif isinstance(output, BoCSoRResult | HaufeResult):
        attributions = {None: SignedAttribution.from_result(output)}
    else:
        attributions = {None: _parse_bare_map(output)}
    attributions = {name: attribution.to("cpu") for name, attribution in attributions.items()}
    for attribution in attributions.values():
        _check_finite(attribution)
    if keep_references:
        return attributions
    return {name: item.drop_reference() for name, item in attributions.items()}


def align_attribution(
    attribution: SignedAttribution, first: SignedAttribution
) -> SignedAttribution:
    """Return `attribution` with the features of the study's `first` map, in the same order."""
    if attribution.spec.shapes != first.spec.shapes:
        raise ValueError(
            f"`explain` returned maps of shapes {first.spec} and {attribution.spec}. It must "
            "return the same features every time."
        )
    try:
        return attribution.align_features(first.spec, first.index, "explain")
    except NameMismatchError as error:
        raise ValueError(
            f"`explain` returned maps whose labels differ or repeat ({error.details}). It must "
            "return the same features every time, each once: all of a table, not its top rows."
        ) from None


def unwrap_results(results: dict[str | None, T]) -> T | dict[str, T]:
    """Return the single result, or a dict by method if `explain` returned a `Comparison`."""
    return results.get(None) or {name: result for name, result in results.items() if name}


def _parse_bare_map(output: object) -> SignedAttribution:
    """Copy a numeric array, with its pandas labels if it has any."""
    if isinstance(output, pd.DataFrame) and "importance" in output:  # one of neuro's tables
        output = output["importance"]
    if isinstance(output, torch.Tensor):
        output = (output.float() if output.dtype == torch.bfloat16 else output).numpy(force=True)
    values = np.array(None if isinstance(output, tuple) else output)
    if values.dtype.kind not in "biuf" or values.size == 0:
        raise TypeError(
            f"`explain` returned a {type(output).__name__} that is not one map of numbers. "
            "Return the result of `attribute_global` or `compare`, or a tensor, array or Series."
        )
    axes = output.axes if isinstance(output, pd.Series | pd.DataFrame) else []
    values = values if values.dtype.kind == "f" else values.astype(float)
    return SignedAttribution.from_array(values, axes)


def _check_finite(attribution: SignedAttribution) -> None:
    is_finite = np.isfinite(attribution.signed.numpy()) & np.isfinite(attribution.statistic.numpy())
    if len(invalid := np.flatnonzero(~is_finite)):
        raise ValueError(
            f"`explain` returned NaN or infinite values for {len(invalid)} features, first feature "
            f"{invalid[0]}. Check for missing data, constant features or training that diverged."
        )
