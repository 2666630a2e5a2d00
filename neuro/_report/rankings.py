"""The strongest features, peaks, regions and blocks of a map, as tables that test nothing."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from neuro._atlas.regions import XYZ, get_default_grouping
from neuro._geometry.grid import CanonicalVolume
from neuro._messages import format_list
from neuro._report.findings import read_feature_results
from neuro._report.sources import ReportedMap
from neuro._report.tables import Table, create_table, get_location_headings, list_row_names
from neuro._spaces.aggregation import (
    Part,
    compute_blocks,
    find_excluded_ties,
    find_top_indices,
    format_caption,
    select_part,
)
from neuro._spaces.base import Level
from neuro._spaces.brain_map import BrainMap
from neuro._spaces.locations import locate_features, locate_regions
from neuro._spaces.significance import FWE_CRITERION, is_significant

_MAX_CLUSTERS = 20


def create_rankings(item: ReportedMap, part: Part | None, top: int) -> Iterator[tuple[str, Table]]:
    """Yield the heading and the table of each ranking that the space supports, finest first."""
    brain, space = item.brain, item.brain.space
    results = None if item.test is None else read_feature_results(space, item.test)
    if space.is_dense and space.has_volume():
        yield "Top peaks", _rank_peaks(brain, part, results, top)
    else:
        level: Level = space.native_levels[0]
        values = select_part(space, level, part, brain.values)
        indices = _rank_with_ties(values, top)
        rows = _add_p_values(locate_features(space, indices), results, indices)
        heading = "Top regions" if "regions" in space.native_levels else f"Top {space.feature_type}"
        yield heading, _create_ranking(brain, rows, values[indices], level, part, top)
    if space.atlas is None:
        return
    if "regions" not in space.native_levels:
        values = brain.regions(part)["importance"].fillna(0).to_numpy()
        indices = _rank_with_ties(values, top)
        rows = locate_regions(space, indices)
        yield "Top regions", _create_ranking(brain, rows, values[indices], "regions", part, top)
    if (by := get_default_grouping(space.atlas.regions)) != "region":
        yield "Top blocks", _rank_blocks(brain, part, by, top)


def _rank_with_ties(values: np.ndarray, top: int) -> np.ndarray:
    """Return the ``top`` non-zero indices by absolute value, and those that tie with the last."""
    magnitudes = np.abs(values)
    indices = np.append(find_top_indices(magnitudes, top), find_excluded_ties(magnitudes, top))
    return indices[values[indices] != 0]


def _add_p_values(
    rows: pd.DataFrame, results: pd.DataFrame | None, features: np.ndarray
) -> pd.DataFrame:
    if results is None:
        return rows
    return rows.assign(**{key: results[key].to_numpy()[features] for key in ("p_fdr", "p_fwe")})


def _create_ranking(
    brain: BrainMap,
    rows: pd.DataFrame,
    values: np.ndarray,
    level: Level,
    part: Part | None,
    top: int,
    note: str = "",
) -> Table:
    """Format the first ``top`` rows, and name the remaining ones as ties."""
    rows = rows.assign(importance=values)
    headings = get_location_headings(brain.space) | {"size_mm3": "Cluster (mm³)"}
    headings["importance"] = format_caption(brain.space, level, part, brain.quantity)
    notes = [note, _format_notes(values[:top], list_row_names(rows[top:]))]
    return create_table(brain.space, rows[:top], headings, "importance", " ".join(notes).strip())


def _format_notes(sort_values: np.ndarray, tied_names: list[str]) -> str:
    notes = ["Sorted by size, whatever the sign."] * bool((sort_values < 0).any())
    if tied_names:
        names = format_list(tied_names, 12)
        notes.append(f"{len(tied_names):,} more tied with the last row: {names}.")
    return " ".join(notes)


def _rank_peaks(
    brain: BrainMap, part: Part | None, results: pd.DataFrame | None, top: int
) -> Table:
    """List every cluster of significant voxels, or if there is none those of the strongest 1%."""
    space = brain.space
    if results is not None and (mask := is_significant(results["p_fwe"])).any():
        statistics = BrainMap(space, results["statistic"].to_numpy() * mask)
        peaks = statistics.peaks(None, threshold=0)
        note, top = f"Every cluster of adjacent voxels that each have {FWE_CRITERION}.", len(peaks)
    else:
        peaks = brain.peaks(max(top, _MAX_CLUSTERS), part)
        note = "A cluster is adjacent voxels among the strongest 1%, which is not a test."
    peaks = peaks.drop_duplicates("cluster")
    cells = space.get_cell_volume()
    labels = CanonicalVolume(cells.to_label_array(), cells.grid)
    features = labels.sample_nearest(peaks[XYZ].to_numpy(float)) - 1
    values = select_part(space, "volume", part, brain.values)[features]
    order = find_top_indices(np.abs(values), None)
    order = order[: top + len(find_excluded_ties(np.abs(values), top))]
    rows = locate_features(space, features).assign(size_mm3=peaks["size_mm3"].to_numpy(float))
    rows = _add_p_values(rows, results, features).iloc[order]
    return _create_ranking(brain, rows, values[order], "volume", part, top, note)


def _rank_blocks(brain: BrainMap, part: Part | None, by: str, top: int) -> Table:
    blocks = compute_blocks(brain.space, brain.values, by, part)
    keys, rows = blocks.key_columns, blocks.to_ranked_table().reset_index(drop=True)
    is_nonzero = (rows["importance"] != 0).to_numpy()
    rows, strengths = rows[is_nonzero], blocks.rank_blocks()["strength"].to_numpy()[is_nonzero]
    headings = dict.fromkeys(keys, by.capitalize())
    if blocks.directed:
        headings = {"source": "From", "target": "To"}
    caption = format_caption(brain.space, "blocks", part, brain.quantity)
    headings |= {"n_features": "Features", "importance": caption, "score": "Score"}
    tied = rows[keys].to_numpy()[find_excluded_ties(strengths, top)]
    note = _format_notes(rows["score"].to_numpy()[:top], [" – ".join(row) for row in tied])
    return create_table(brain.space, rows[:top], headings, "score", note)
