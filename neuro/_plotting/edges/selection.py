"""Selection of the edges or blocks to draw as lines, and the caption that states it."""

import re

import numpy as np

from neuro._plotting.layout.figure import PlotOptions
from neuro._spaces.aggregation import find_excluded_ties, find_top_indices
from neuro._spaces.significance import Marks


def select_lines(
    values: np.ndarray,
    scores: np.ndarray,
    marks: Marks,
    top: int | None,
    noun: str,
    options: PlotOptions,
) -> tuple[np.ndarray, list[str]]:
    """Return the indices of up to ``top`` lines by ascending priority, and notes on the selection.

    The marked lines are selected first, and then the others that have a positive score, each by
    descending ``scores``. Lines whose ``values`` are zero or below the threshold are omitted.
    """
    is_visible = (values != 0) & (np.abs(values) >= (options.get("threshold") or 0))
    is_other = ~marks.mask & (scores > 0) & (not options.get("significant_only"))
    selections: list[np.ndarray] = []
    tie_count, remaining = 0, top
    for is_candidate in (marks.mask, is_other):
        candidates = np.flatnonzero(is_candidate & is_visible)
        selections.append(candidates[find_top_indices(scores[candidates], remaining)])
        tie_count += len(find_excluded_ties(scores[candidates], remaining))
        remaining = None if remaining is None else remaining - len(selections[-1])
    selected = np.concatenate(selections)[::-1]  # the last are drawn on top
    if not len(selected):
        return selected, []

    solid_count, other_count = map(len, selections)
    note = f"{len(selected):,} {noun}{'s' * (len(selected) > 1)}"
    if len(selected) < np.count_nonzero(values):
        if not solid_count:
            note = f"Top {note}"
        elif other_count:
            note += f": {solid_count:,} solid, and the top {other_count:,} of the rest"
        elif solid_count < marks.mask.sum():
            subject = re.sub(r"^in ", f"{noun}s in ", marks.meaning)
            subject = re.sub(r"^has ", f"{noun}s with ", subject)
            note = f"Top {solid_count:,} of {marks.mask.sum():,} {subject}"
    return selected, [note] + [f"{tie_count:,} more tied, not drawn"] * bool(tie_count)
