"""The result of `attribute_global`, and the errors and warnings about a map."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._bocsor.accumulator import ScoreTotals
from torch_bocsor._bocsor.backends.error_estimation import MAX_RELATIVE_ERROR
from torch_bocsor._bocsor.neighbors.boundary import BoundarySamples
from torch_bocsor._bocsor.reference import ClassBalance
from torch_bocsor._bocsor.scorers import Scorer
from torch_bocsor._data.inputs import AttributionMap, FlatInputs, flatten_maps, to_tuple
from torch_bocsor._model.targets import NoDecisionBoundaryError
from torch_bocsor._utils.docstrings import fill_doc
from torch_bocsor._utils.messages import format_list, warn
from torch_bocsor._utils.statistics import ScoreMoments

_MIN_CLUSTER_COUNT = 10


@fill_doc
@dataclass(frozen=True, repr=False, eq=False)
class BoCSoRResult:
    """The result of `BoCSoR.attribute_global`: a global map, and the rows behind it.

    A map has the shape of one reference row. It is a Series if the reference is a DataFrame, and a
    tuple if that is a tuple.

    Attributes
    ----------
    importance : Tensor, Series or tuple
        The map of `counts` over `n_counterfactuals`, floored at 0.
    counts : Tensor, Series or tuple
        The map of each feature's scores, summed over the boundary rows.
    statistic : Tensor, Series or tuple
        The map of the mean score over its standard error, as z values. It is what
        `permutation_test` tests, and no test by itself. The two directions of a pair share theirs.
    boundary_indices : Tensor of shape (n_boundary_rows,)
        The boundary rows, as indices into the reference: pair after pair, ascending in each. A
        matched row of the smaller class appears once for each of its partners.
    n_counterfactuals : int
        The number of boundary rows that have a counterfactual.
    n_crossing : int
        The number of boundary rows that have a nonzero score.
    by_pair : dict of tuple to BoCSoRResult
        The result for each ordered pair (original class, counterfactual class).
    class_balance : object
        `min_class_fraction`, the smallest class's fraction of the correctly predicted rows, and
        `recentered`, whether ``recenter=True`` moved the boundary.
    median : float or None
        For a regression, the median prediction. The rows' thresholds lie on both sides of it.
    path : {"fast", "trees", "dense", "gradient"}
        The backend that ran the swaps. The first three are exact.
    reason : str
        Why that backend was selected.
    audit_error : float or None
        With the gradient backend, the estimated ‖map − exact map‖ / ‖exact map‖ of the pooled map.
    counterfactuals : Tensor, DataFrame, tuple or None
        With ``keep_rows=True``, each boundary row's counterfactual; NaN where it has none.
    scores : Tensor, DataFrame, tuple or None
        With ``keep_rows=True``, each boundary row's scores, of shape (n_boundary_rows, ...).

    Examples
    --------
    %(logit_example)s
    >>> from torch_bocsor import BoCSoR
    >>> result = BoCSoR(model, reference, [0, 1], steps=3).attribute_global()
    >>> result.n_counterfactuals, result.by_pair[0, 1].counts
    (2, tensor([1., 1., 0.]))
    """

    importance: AttributionMap
    counts: AttributionMap
    statistic: AttributionMap
    boundary_indices: Tensor
    n_counterfactuals: int
    n_crossing: int
    by_pair: "dict[tuple[Hashable, Hashable], BoCSoRResult]"
    class_balance: ClassBalance
    median: float | None
    path: str
    reason: str
    audit_error: float | None
    counterfactuals: "AttributionMap | None"
    scores: "AttributionMap | None"

    @property
    def quantity(self) -> str:
        """The name of what `importance` measures, as a str for a colour bar."""
        return "Importance"

    def __repr__(self) -> str:
        shapes = " and ".join(str(tuple(np.shape(part))) for part in to_tuple(self.importance))
        nonzero_count = int(flatten_maps(self.importance).count_nonzero())
        lines = [
            f"BoCSoRResult: importance of shape {shapes}, {nonzero_count:,} features not zero",
            f"  classes: {self._format_classes()}",
            f"  rows: {len(self.boundary_indices.unique()):,} on the boundary; counterfactuals: "
            f"{self.n_counterfactuals:,}, {self.n_crossing:,} with a score",
            f"  path: {self.path} ({self.reason})",
        ]
        if self.audit_error is not None:
            lines.append(f"  audit: the map's relative error is about {self.audit_error:.1%}")
        return "\n".join(lines)

    def _format_classes(self) -> str:
        pairs = [f"{original}→{counterfactual}" for original, counterfactual in self.by_pair]
        text = ", ".join(pairs) if len(pairs) <= 6 else f"{len(pairs)} ordered pairs"
        if self.median is None:
            return text
        return f"{text}, below (0) and above (1) thresholds around the median, {self.median:.4g}"


def build_result(totals: ScoreTotals, reference: FlatInputs) -> BoCSoRResult:
    """Build the result that pools all pairs of classes, and that holds each pair's own."""
    selection, boundary = totals.selection, totals.selection.boundary
    contrasts = selection.contrast_indices[boundary.map_index]
    statistics = [
        _compute_z_scores(moments, boundary[totals.has_counterfactual & (contrasts == contrast)])
        for contrast, moments in enumerate(totals.moments.unbind(dim=1))
    ]
    order = boundary.argsort_by_map()
    offsets = np.searchsorted(boundary.map_index[order], np.arange(selection.map_count + 1))

    def build_part(counts: Tensor, statistic: Tensor, samples: slice) -> BoCSoRResult:
        """Build the result for ``order[samples]``, whose scores sum to `counts`."""
        to_map = reference.spec.to_attribution_map
        counterfactual_count = int(totals.has_counterfactual[order[samples]].sum())
        indices = boundary.indices[order[samples]]
        counterfactuals = scores = None
        if len(totals.scores):
            names = None if reference.row_names is None else reference.row_names[indices]
            counterfactuals = to_map(totals.counterfactuals[samples], names)
            scores = to_map(totals.scores[samples], names)
        return BoCSoRResult(
            importance=to_map((counts / max(counterfactual_count, 1)).clamp(min=0)),
            counts=to_map(counts),
            statistic=to_map(statistic.to(counts.dtype)),
            boundary_indices=torch.as_tensor(indices, device=counts.device),
            n_counterfactuals=counterfactual_count,
            n_crossing=int(totals.has_nonzero_score[order[samples]].sum()),
            by_pair={},
            class_balance=totals.class_balance,
            median=totals.median,
            path=totals.backend_info.name,
            reason=totals.backend_info.reason,
            audit_error=totals.backend_info.audit_error,
            counterfactuals=counterfactuals,
            scores=scores,
        )

    by_pair = {}
    for index, (original, counterfactual) in enumerate(selection.class_pairs):
        statistic = statistics[selection.contrast_indices[index]]
        part = build_part(totals.maps[index], statistic, slice(*offsets[index : index + 2]))
        pair = totals.class_names[original], totals.class_names[counterfactual]
        by_pair[pair] = replace(part, by_pair={pair: part})

    statistic = statistics[0]
    if len(statistics) > 1:
        scored = boundary[totals.has_counterfactual]
        statistic = _compute_z_scores(totals.moments.sum(dim=1), scored)
    return replace(build_part(totals.maps.sum(dim=0), statistic, slice(None)), by_pair=by_pair)


def _compute_z_scores(moments: Tensor, scored: BoundarySamples) -> Tensor:
    """Convert (2, features) moments to z, with the degrees of freedom of the smaller class."""
    cluster_count = len(np.unique(scored.cluster_id))
    indices = np.concatenate([scored.indices, scored.partners[:, 0]])
    classes = np.concatenate([scored.original_class, scored.counterfactual_class])
    class_sizes = np.bincount(classes[np.unique(indices, return_index=True)[1]], minlength=1)
    minority_count = int(class_sizes.sum() - class_sizes.max())
    degrees_of_freedom = min(cluster_count, minority_count) - 1
    return ScoreMoments(*moments).compute_z_scores(cluster_count, degrees_of_freedom)


def check_local_maps(totals: ScoreTotals) -> None:
    """Warn about unreliable maps from `attribute`."""
    missing = np.sort(totals.selection.boundary.indices[~totals.has_counterfactual])
    if len(missing):
        warn(
            f"Rows {format_list(missing.tolist())} of `inputs` have no counterfactual and score "
            "zero. More `steps` or a larger `k` may find one."
        )
    _warn_if_imprecise(totals)


def check_global_map(totals: ScoreTotals, scorer: Scorer, reference_size: int) -> None:
    """Raise if `attribute_global` has no map, and warn if the map is unreliable."""
    if not len(totals.has_counterfactual):
        raise NoDecisionBoundaryError(
            "No row has a counterfactual, because the model predicts none of the boundary rows as "
            "labelled, in one class or in all. Check that it predicts both classes, and that "
            "`labels` number them as it does, or raise `percentile`."
        )
    if not totals.has_counterfactual.any():
        raise NoDecisionBoundaryError(
            f"None of the {len(totals.has_counterfactual):,} boundary rows has a counterfactual: "
            "no grid point toward the other class is predicted as that class. Check that the model "
            "predicts both classes, or raise `steps`, `k` or `percentile`."
        )
    _warn_if_few_samples(totals, scorer, reference_size)
    _warn_if_pairs_empty(totals)
    _warn_if_imprecise(totals)


def _warn_if_few_samples(totals: ScoreTotals, scorer: Scorer, reference_size: int) -> None:
    advice = "That is usual with many features: `ExpectedBoCSoR` grades each swap instead."
    if scorer.is_graded:
        advice = "More `steps`, a higher `percentile` or a better model may help."
    cluster_count = len(np.unique(totals.selection.boundary.cluster_id[totals.has_nonzero_score]))
    if cluster_count == 0:
        warn(f"No single swap crosses the boundary, so every score is zero. {advice}")
    elif cluster_count < min(_MIN_CLUSTER_COUNT, reference_size / 10):
        warn(
            f"The map relies on only {cluster_count} independent row(s) of the {reference_size:,}, "
            f"so it is unlikely to replicate. {advice}"
        )


def _warn_if_pairs_empty(totals: ScoreTotals) -> None:
    selection, names = totals.selection, totals.class_names
    explained = set(selection.boundary.map_index[totals.has_counterfactual].tolist())
    empty = [
        f"{names[original]}→{names[counterfactual]}"
        for index, (original, counterfactual) in enumerate(selection.class_pairs)
        if index not in explained
    ]
    if empty:
        warn(
            f"The pairs of classes {format_list(empty, 8)} have no counterfactual, as when a class "
            "is never predicted. Their maps are zero, and the pooled map uses the other "
            f"{len(explained)} pair(s)."
        )


def _warn_if_imprecise(totals: ScoreTotals) -> None:
    if totals.is_saturated:
        warn(
            "The model's probabilities reach exactly 0 or 1 next to the boundary, so those rows' "
            "scores are coarse. Pass logits if the model has them."
        )
    error = totals.backend_info.audit_error
    if error is not None and error > MAX_RELATIVE_ERROR:
        warn(
            "The gradient predicts this model's swaps poorly: the audit puts the map's relative "
            f'error at {error:.2f}, above {MAX_RELATIVE_ERROR}. Use `method="auto"` or "exact".'
        )
