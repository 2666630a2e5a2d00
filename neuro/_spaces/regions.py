"""The space of one feature per region."""

import math
from typing import Self

import numpy as np
import pandas as pd

from neuro._arrays import Shape
from neuro._atlas.alignment import get_region_order
from neuro._atlas.atlas import Atlas, check_atlas
from neuro._atlas.regions import Grouping, get_group_codes, get_unique_names
from neuro._docstrings import fill_doc
from neuro._io.serialization import Arrays, Json
from neuro._spaces.importance import extract_series
from neuro._spaces.space import Space


@fill_doc
class RegionSpace(Space):
    """The space of one feature per region (ROI), by ascending label id.

    Parameters
    ----------
    atlas : Atlas
        The regions.

    Attributes
    ----------
    %(space_attributes)s

    Examples
    --------
    >>> import numpy as np
    >>> import neuro
    >>> brain = neuro.RegionSpace(neuro.brainnetome()).map(np.arange(246))
    >>> brain.regions().loc[[211], ["name", "importance"]].to_dict("records")
    [{'name': 'mAmyg_L', 'importance': 210.0}]
    """

    atlas: Atlas
    feature_type = "regions"
    native_levels = ("volume", "regions")

    def __init__(self, atlas: Atlas) -> None:
        self.atlas = check_atlas(atlas)
        self.shape = (len(atlas),)

    @classmethod
    def from_saved(cls, atlas: Atlas | None, settings: Json, arrays: Arrays) -> Self:
        return cls(check_atlas(atlas))

    def describe_features(self) -> str:
        return f"{len(self.atlas):,} regions"

    def _align_importance(self, importance: object) -> object:
        if isinstance(importance, pd.Series) and importance.index.nlevels > 1:
            importance = importance.to_frame()  # such as (network, name)
        if isinstance(importance, pd.DataFrame):
            importance = extract_series(importance, self.atlas.regions)
        return super()._align_importance(importance)

    def _get_feature_order(self, labels: pd.Index, argument: str) -> np.ndarray:
        return get_region_order(labels, self.atlas.regions, argument)

    def _get_feature_names(self) -> pd.Index:
        return get_unique_names(self.atlas.regions)

    def _get_feature_groups(self, shape: Shape, by: Grouping | None) -> np.ndarray:
        return get_group_codes(self.atlas.regions, "region" if by is None else by)[0]

    def _get_shape_hint(self, shape: Shape) -> str:
        n = len(self.atlas)
        size = math.prod(shape)
        if size in (n * (n - 1) // 2, n * (n + 1) // 2, n * n):
            return "That is one value per edge: use EdgeSpace."
        if size == n + 1:
            return f"That would fit an atlas of {size} regions, or one that counts the background."
        return f"That would fit an atlas of {size:,} regions."

    def _format_features(self, mask: np.ndarray) -> str:
        return self.atlas.format_regions(mask)
