"""Selection of a part of a map's values, their means over cells and blocks, and their ranking."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from neuro._atlas.regions import Grouping, get_default_grouping, get_group_codes
from neuro._messages import check_choice, check_count
from neuro._spaces.base import BaseSpace, Level
from neuro._spaces.results import DEFAULT_QUANTITY

Part: TypeAlias = Literal["abs", "signed", "positive", "negative"]

TIE_TOLERANCE = 1e-10  # relative; smaller differences are rounding errors
_PART_CAPTIONS: dict[Part, str] = {
    "abs": "|{}|",
    "signed": "{}",
    "positive": "positive {}",
    "negative": "negative {}",
}


def resolve_part(space: BaseSpace, level: Level, part: Part | None) -> Part:
    """Apply the default part: "abs" in a mean, where signs would cancel, and else "signed"."""
    check_choice("part", part, (None, *_PART_CAPTIONS))
    return part or ("signed" if level in space.native_levels else "abs")


def format_caption(
    space: BaseSpace, level: Level, part: Part | None, quantity: str = DEFAULT_QUANTITY
) -> str:
    """Describe the values at ``level``, for a colour bar or a sidecar."""
    name = quantity[0].lower() + quantity[1:] if quantity[1:2].islower() else quantity  # not "SHAP"
    caption = _PART_CAPTIONS[resolve_part(space, level, part)].format(name)
    if level in space.native_levels:
        return quantity if caption == name else caption[0].upper() + caption[1:]
    return f"Mean {caption.removeprefix('mean ')} over {space.feature_type}"


def select_part(
    space: BaseSpace, level: Level, part: Part | None, values: np.ndarray
) -> np.ndarray:
    match resolve_part(space, level, part):
        case "abs":
            return np.abs(values)
        case "positive":
            return np.maximum(values, 0)
        case "negative":
            return np.minimum(values, 0)
        case "signed":
            return values


def compute_cell_values(space: BaseSpace, values: np.ndarray, part: Part | None) -> np.ndarray:
    selected = select_part(space, "volume", part, values)
    return selected if space.is_dense else space.compute_region_means(selected)[0]


def find_top_indices(scores: np.ndarray, top: int | None) -> np.ndarray:
    """Return the indices of the ``top`` largest scores in descending order, with stable ties."""
    if top is not None:
        check_count("top", top, minimum=0)
    if not top or top >= len(scores):
        return np.argsort(-scores, kind="stable")[:top]
    candidates = np.flatnonzero(scores >= np.partition(scores, -top)[-top])
    return candidates[np.argsort(-scores[candidates], kind="stable")[:top]]


def find_excluded_ties(scores: np.ndarray, top: int | None) -> np.ndarray:
    """Return the indices outside the ``top`` whose non-zero score ties with the last one inside."""
    if not top or top >= len(scores):
        return np.array([], np.intp)
    included = find_top_indices(scores, top)
    is_tied = np.isclose(scores, scores[included[-1]], rtol=TIE_TOLERANCE, atol=0) & (scores != 0)
    is_tied[included] = False
    return np.flatnonzero(is_tied)


@dataclass(frozen=True, eq=False)
class BlockMeans:
    """The mean and the feature count of each group of regions, or of each pair of groups."""

    means: np.ndarray  # (groups,), or (groups, groups) for edges
    counts: np.ndarray
    groups: pd.Index
    part: Part
    caption: str
    directed: bool

    @property
    def key_columns(self) -> list[str]:
        """The names of the columns that identify a block."""
        return ["source", "target"] if self.means.ndim == 2 else ["group"]

    def to_pandas(self) -> pd.DataFrame | pd.Series:
        if self.means.ndim == 2:
            return pd.DataFrame(self.means, index=self.groups, columns=self.groups)
        return pd.Series(self.means, index=self.groups, name="importance")

    def rank_blocks(self) -> pd.DataFrame:
        """List the blocks by descending ``strength``, with their groups as indices."""
        is_symmetric = self.counts.ndim == 2 and not self.directed
        indices = np.nonzero(np.triu(self.counts) if is_symmetric else self.counts)
        means, counts = self.means[indices], self.counts[indices]
        grand_mean = means @ counts / max(counts.sum(), 1)
        is_average = np.isclose(means, grand_mean, rtol=TIE_TOLERANCE, atol=0)
        scores = np.where(is_average, 0, means - grand_mean) * np.sqrt(counts)
        strengths = {"signed": np.abs(scores), "negative": -scores}.get(self.part, scores)

        table = pd.DataFrame(dict(zip(self.key_columns, indices, strict=True)))
        table = table.assign(importance=means, n_features=counts, score=scores, strength=strengths)
        return table.iloc[find_top_indices(strengths, None)].reset_index(drop=True)

    def to_ranked_table(self) -> pd.DataFrame:
        """Return the ranking with the names of the groups, as ``ranked_blocks`` documents it."""
        table = self.rank_blocks().drop(columns="strength")
        table = table.assign(**{key: self.groups[table[key]] for key in self.key_columns})
        # Index levels with the names of columns would be ambiguous to pandas.
        levels = ["source_group", "target_group"] if self.means.ndim == 2 else ["block"]
        return table.set_index(self.key_columns, drop=False).rename_axis(levels)


def compute_blocks(
    space: BaseSpace, values: np.ndarray, by: Grouping | None, part: Part | None
) -> BlockMeans:
    regions = space.get_atlas().regions
    by = get_default_grouping(regions) if by is None else by
    codes, groups = get_group_codes(regions, by)
    level: Level = "regions" if by == "region" else "blocks"
    part = resolve_part(space, level, part)
    selected = select_part(space, level, part, values)
    means, counts = space.compute_block_means(selected, codes, len(groups))
    return BlockMeans(
        means, counts, groups, part, format_caption(space, level, part), space.directed
    )
