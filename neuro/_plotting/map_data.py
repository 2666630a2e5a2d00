"""The inputs of a figure: a map's cell or block values, its marks and its background image."""

from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from neuro._atlas.regions import Grouping, get_default_grouping
from neuro._geometry.grid import CanonicalVolume
from neuro._geometry.label_volume import SparseLabelVolume
from neuro._geometry.mni import load_mni_template
from neuro._io.images import ImageLike, read_volume
from neuro._plotting.layout.colors import ColorData
from neuro._plotting.layout.figure import PlotOptions
from neuro._plotting.layout.key import CRITERION_TERM, KeyEntry, format_key
from neuro._spaces.aggregation import Part, compute_blocks, compute_cell_values
from neuro._spaces.base import Level
from neuro._spaces.brain_map import BrainMap, check_map
from neuro._spaces.significance import Marks, Significance, read_significance

OUTLINE_MARKER = "Black outline"


class MapData:
    """The part of a map that a figure draws, and its significant features or groups."""

    def __init__(
        self,
        brain: BrainMap,
        part: Part | None,
        significant: object = None,
        significant_only: bool = False,
    ) -> None:
        self.brain = check_map(brain)
        self.part: Part | None = part or ("signed" if brain.direction else None)
        self.significant_only = significant_only
        significance = read_significance(brain.space, significant)
        self.has_marks = significance is not None
        if significant_only and significance is None:
            raise ValueError("significant_only=True requires significant; got None.")
        significance = significance or Significance(brain.space, np.zeros(len(brain.values), bool))
        self._criterion = significance.criterion  # the key states it once, for all marks
        self.significance = replace(significance, criterion="")

    @classmethod
    def from_options(cls, brain: BrainMap, part: Part | None, options: PlotOptions) -> Self:
        return cls(brain, part, options.get("significant"), options.get("significant_only", False))

    def apply_marks(self, values: np.ndarray, marks: Marks) -> tuple[np.ndarray, np.ndarray]:
        """Return ``values`` with NaN for those to hide, and a mask of those that get a marker."""
        if self.significant_only:
            return np.where(marks.mask, values, np.nan), np.zeros_like(marks.mask)
        return values, marks.mask

    def create_key(self, marker: str, marks: Marks) -> list[KeyEntry]:
        """Explain the sign of the values and the ``marker``, and state any known criterion."""
        entries = []
        if self.brain.direction and self.part != "abs":
            entries.append(KeyEntry("Positive", self.brain.direction))
        if self.significance.count:
            entries.append(
                KeyEntry("In colour" if self.significant_only else marker, marks.meaning)
            )
        elif self.has_marks:
            entries.append(KeyEntry(f"No significant {self.significance.unit}"))
        if self._criterion:
            entries.append(KeyEntry(CRITERION_TERM, self._criterion))
        return entries


class CellData(MapData):
    """The value, region number and significance of each cell (region, voxel or grayordinate).

    The arrays have shape (cells + 1,) and are indexed by cell label. Label 0 is the background.
    ``shown_values`` is NaN there, and for each cell that ``significant_only`` hides. Cells that
    have the same nonzero ``outline_groups`` share an outline.
    """

    def __init__(
        self,
        brain: BrainMap,
        part: Part | None,
        significant: object = None,
        significant_only: bool = False,
    ) -> None:
        super().__init__(brain, part, significant, significant_only)
        space = brain.space
        self.values = np.append(0, compute_cell_values(space, brain.values, self.part))
        self.color_data = ColorData.from_map(brain, "volume", self.part, self.values[1:])
        self.regions = np.append(0, space.get_cell_regions() + 1)  # 0 for a cell in no region
        self.is_dense = space.is_dense

        marks = self.significance.mark_cells()
        shown_values, is_outlined = self.apply_marks(self.values[1:], marks)
        self.shown_values = np.append(np.nan, shown_values)
        self.significant = np.append(False, marks.mask)
        # Each region gets its own outline, or the gaps in their union would look significant.
        groups = 1 if self.is_dense else np.arange(1, len(self.values))
        self.outline_groups = np.append(0, groups * is_outlined)
        self.key = self.create_key(OUTLINE_MARKER, marks)
        self.notes = format_key({"": self.key})


class VolumeData(CellData):
    """Cell data on a grid of voxels."""

    @cached_property
    def labels(self) -> CanonicalVolume:
        """Return the cell label of each voxel."""
        return to_canonical_volume(self._cell_volume)

    @cached_property
    def is_in_mni(self) -> bool:
        return self.brain.space.is_in_mni()

    @cached_property
    def _cell_volume(self) -> SparseLabelVolume:
        return self.brain.space.get_cell_volume()

    def load_background(self, bg_img: ImageLike | None) -> CanonicalVolume:
        """Return ``bg_img``, the MNI template or the map's mask, scaled from 0 (empty) to 1."""
        if bg_img is not None:
            return self._read_background(bg_img)
        if self.is_in_mni:
            return load_mni_template()
        return CanonicalVolume((self.labels.data > 0) * np.float32(0.8), self.labels.grid)

    def _read_background(self, bg_img: ImageLike) -> CanonicalVolume:
        data, grid = read_volume(bg_img, "bg_img")
        data = np.nan_to_num(data.astype(np.float32), posinf=0, neginf=0)
        background = CanonicalVolume.from_volume(data, grid)
        if not background.sample_nearest(self._cell_volume.subsample_coordinates()).any():
            raise ValueError(
                f"bg_img ({grid}) does not overlap the map ({self._cell_volume.grid}). "
                "Pass an anatomical image that is in the same space as the scans."
            )
        low, high = min(data.min(), 0), np.percentile(data[data != 0], 99)
        intensities = (background.data - low) / ((high - low) or 1)
        intensities = np.clip(intensities, 1e-3, 1)  # 0 is reserved for empty voxels
        return CanonicalVolume(intensities * (background.data != 0), background.grid)


class BlockData:
    """The mean and significance of each block. ``shown_means`` is NaN for a hidden block."""

    def __init__(self, source: MapData, by: Grouping | None) -> None:
        brain, space, groups = source.brain, source.brain.space, source.significance.groups
        if by is None:
            # The regions of an edge map are nodes, and so are not a level of its blocks.
            by = groups.by if groups and not (space.edge_list and groups.by == "region") else None
            by = by or get_default_grouping(space.get_atlas().regions)
        self.has_regions = by == "region"
        self.blocks = compute_blocks(space, brain.values, by, source.part)
        region_level: Level = "edges" if space.edge_list else "regions"
        level = region_level if self.has_regions else "blocks"
        self.color_data = ColorData.from_map(brain, level, self.blocks.part, self.blocks.means)
        self.marks = source.significance.mark_blocks(by)
        self.shown_means, self.is_marked = source.apply_marks(self.blocks.means, self.marks)


def to_canonical_volume(volume: SparseLabelVolume) -> CanonicalVolume:
    """Convert sparse labels to a dense label array in canonical orientation."""
    return CanonicalVolume.from_volume(volume.to_label_array(), volume.grid)


def check_mni_space(brain: BrainMap, caller: str) -> None:
    if not check_map(brain).space.is_in_mni():
        raise ValueError(
            f"{caller} requires a map in MNI space, and brain does not appear to be in it. Use "
            "plot_volume(brain, bg_img=anatomy) for native space. If it is in MNI space, set the "
            "sform code of the mask or atlas: image.set_sform(image.affine, code='mni')."
        )
