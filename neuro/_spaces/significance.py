"""The significant features or groups of a map, and the meaning of a figure's marks."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from neuro._arrays import Numbers, to_array
from neuro._atlas.regions import Grouping, get_default_grouping, get_group_codes
from neuro._spaces.aggregation import compute_blocks, compute_cell_values
from neuro._spaces.base import BaseSpace
from neuro._spaces.brain_map import BrainMap
from neuro._spaces.levels import Groups, find_groups, select_column
from neuro._spaces.space import Space

ALPHA = 0.05
FWE_CRITERION = f"family-wise p ≤ {ALPHA}"
_P_TOLERANCE = 1e-6  # p-values may be float32, in which 0.05 rounds upwards


class Marks(NamedTuple):
    """A Boolean mask of the elements to mark, and a phrase that is true of each of them."""

    mask: np.ndarray
    meaning: str  # such as "in significant clusters (family-wise p ≤ 0.05)"


@dataclass(frozen=True, eq=False)
class Significance:
    """The parsed ``significant`` option of a figure.

    Attributes
    ----------
    space : BaseSpace
    mask : ndarray of bool
        Whether each of the map's values is significant, or in a significant group.
    criterion : str
        Such as "family-wise p ≤ 0.05". It is empty for a Boolean mask, whose origin is unknown.
    groups : Groups or None
        The significant groups of a level, or None if single features were tested.
    """

    space: BaseSpace
    mask: np.ndarray
    criterion: str = ""
    groups: Groups | None = None

    @classmethod
    def from_groups(
        cls, space: BaseSpace, groups: Groups, is_selected: np.ndarray, criterion: str
    ) -> "Significance":
        selected = groups.select_groups(np.flatnonzero(is_selected))
        mask = np.zeros(space.count_features(), bool)
        mask[selected.features] = True
        return cls(space, mask, criterion, selected)

    @property
    def unit(self) -> str:
        """The plural noun of what was tested, such as "edges" or "network blocks"."""
        return format_unit(self.space, self.groups)

    @property
    def count(self) -> int:
        """The number of significant features or groups."""
        return int(self.mask.sum()) if self.groups is None else len(self.groups.names)

    def describe(self) -> str:
        """Name the level and the criterion: "significant edges (family-wise p ≤ 0.05)"."""
        return f"significant {self.unit}" + f" ({self.criterion})" * bool(self.criterion)

    def mark_features(self) -> Marks:
        """Mark the map's values, such as the edges of a connectome."""
        relation = "" if self.unit == self.space.feature_type else "in "
        if self._is_level("region") and self.space.edge_list is not None:
            relation = "edges of "
        return Marks(self.mask, relation + self.describe())

    def mark_cells(self) -> Marks:
        """Mark the cells of an image: its regions, voxels or grayordinates."""
        if "volume" in self.space.native_levels:
            return self.mark_features()
        if self.groups is not None and self._is_level("region"):
            _, names = get_group_codes(self.space.get_atlas().regions, "region")
            return Marks(names.isin(self.groups.names), self.describe())
        return self._mark_means(compute_cell_values(self.space, self.mask * 1.0, "abs"))

    def mark_blocks(self, by: Grouping | None) -> Marks:
        """Mark the blocks of ``BrainMap.blocks(by)``, in their shape."""
        by = get_default_grouping(self.space.get_atlas().regions) if by is None else by
        blocks = compute_blocks(self.space, self.mask * 1.0, by, "abs")
        if by == "region" and not self.space.is_dense:  # each block is one feature
            return Marks(blocks.means > 0, self.mark_features().meaning)
        if self._is_level(blocks.groups.name):
            return Marks(blocks.means > 0, self.describe())
        return self._mark_means(blocks.means)

    def _is_level(self, name: object) -> bool:
        groups = self.groups
        return groups is not None and groups.by is not None and groups.names.name == name

    def _mark_means(self, means: np.ndarray) -> Marks:
        meaning = self.mark_features().meaning
        subject = f"{self.space.feature_type} " * meaning.startswith("in ")
        return Marks(means > 0, f"has {subject}{meaning}")


def format_unit(space: BaseSpace, groups: Groups | None) -> str:
    """Return the plural noun of a level's groups, or of single features if there are no groups."""
    if groups is None:
        return space.feature_type
    level = str(groups.names.name)
    if groups.by is None:
        return "clusters" if level == "cluster" else f"{level} clusters"
    if level == "region":
        return "regions"
    if space.edge_list is not None:
        return f"{level} blocks"
    plurals = {"network": "networks", "lobe": "lobes", "gyrus": "gyri"}
    return plurals.get(level, f"{level} groups")


def is_significant(p_values: object, alpha: float = ALPHA) -> np.ndarray:
    return to_array(p_values, "p_values") <= alpha * (1 + _P_TOLERANCE)


def read_significance(space: BaseSpace, significant: object) -> Significance | None:
    """Parse a mask, a test, or a level's table or Boolean column; return None for None."""
    if significant is None:
        return None
    if isinstance(significant, Significance | BrainMap):
        if not have_same_features(space, significant.space):
            raise ValueError(
                f"significant is a map of {significant.space.describe_features()}, in another "
                f"space than this map's ({space.describe_features()}). Create both maps "
                "from the same space."
            )
        if isinstance(significant, Significance):
            return significant
        return Significance(space, _check_mask(significant.values, significant))
    if (groups := find_groups(space, significant)) is not None:
        return _read_level_significance(space, groups, cast(pd.Series | pd.DataFrame, significant))
    p_fwe = getattr(significant, "p_fwe", None)
    data = cast(Numbers, significant if p_fwe is None else p_fwe)
    if p_fwe is None:
        return Significance(space, _check_mask(cast(Space, space).map(data).values, significant))
    return Significance(space, is_significant(cast(Space, space).map(data).values), FWE_CRITERION)


def _read_level_significance(
    space: BaseSpace, groups: Groups, data: pd.Series | pd.DataFrame
) -> Significance:
    column = select_column(data, "p_fwe")
    has_p_values = column.name == "p_fwe" and column.dtype.kind == "f"
    values = to_array(column, "significant")
    is_selected = is_significant(values) if has_p_values else _check_mask(values, column)
    return Significance.from_groups(space, groups, is_selected, FWE_CRITERION * has_p_values)


def _check_mask(values: np.ndarray, source: object) -> np.ndarray:
    # Symmetrization gives 0.5 for an edge that is True in only one triangle of a matrix.
    is_mask = np.isin(values, [0, 0.5, 1]).all()
    may_be_p_values = "float" in str(getattr(source, "dtype", "")) and values.size and values.all()
    if not is_mask or may_be_p_values:
        raise ValueError(
            "significant must be True or False for each feature or group, such as test.p_fwe <= "
            "0.05, or else a test or one of its levels; got values from "
            f"{values.min():.3g} to {values.max():.3g}."
        )
    return values > 0


def have_same_features(first: BaseSpace, second: BaseSpace) -> bool:
    """Return whether two spaces have the same edges, regions or voxels, in the same order."""
    if first is second:
        return True
    if first.get_settings() != second.get_settings():
        return False
    if not first.is_dense:
        return first.get_atlas().regions["name"].equals(second.get_atlas().regions["name"])
    if first.has_volume():
        volumes = first.get_cell_volume(), second.get_cell_volume()
        points, others = (volume.grid.get_coordinates(volume.voxels) for volume in volumes)
        return np.array_equal(points, others)
    return True
