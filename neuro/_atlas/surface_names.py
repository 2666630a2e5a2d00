"""The join of a surface's label names with the table of regions."""

import numpy as np
import pandas as pd

from neuro._atlas.alignment import find_region_indices
from neuro._atlas.regions import add_schaefer_networks
from neuro._geometry.hemispheres import UNASSIGNED, infer_hemispheres, split_words
from neuro._messages import format_list

_MAX_MISMATCH_FRACTION = 0.1  # copies of one atlas may respell, or lose, a few regions


class ConflictingNamesError(ValueError):
    """A surface and a table give the same ids different names."""


def match_surface_labels(names: pd.Series, regions: pd.DataFrame) -> np.ndarray:
    """Return the region index of each surface label, by name if possible and otherwise by id.

    Names take precedence because a surface is often numbered independently of its volume.
    """
    by_name = _find_names(names, regions)
    by_id = regions.index.get_indexer(names.index)
    if (by_name >= 0).all() and len(set(by_name)) == len(by_name):
        if (by_name != by_id).any():
            _check_same_resolution(regions["name"], by_name)
        return by_name
    unmatched = (by_id < 0) | ((by_name >= 0) & (by_name != by_id))
    if unmatched.any():
        labels = (f"{name} (id {label})" for label, name in names[unmatched].items())
        raise ValueError(
            f"The {len(names)} labels of surface match the {len(regions)} regions of table or "
            f"volume neither by name nor by id: {format_list(labels, 5)}. Load it with its own "
            "table, or alone."
        )
    table_names = regions["name"].iloc[by_id]
    if not (_are_placeholders(names) or _are_placeholders(table_names)):
        _check_consistent_names(names[by_name < 0], table_names[by_name < 0], len(names))
    return by_id


def merge_surface_names(regions: pd.DataFrame, names: pd.Series) -> None:
    """Add to ``regions`` what the surface's ``names``, indexed by the regions' ids, state."""
    names = names[names != ""]
    is_unnamed = regions.loc[names.index, "name"] == names.index.astype(str)
    if is_unnamed.any():
        regions.loc[names.index[is_unnamed], "name"] = names[is_unnamed]
        is_assigned = regions["hemisphere"] != UNASSIGNED
        declared = regions if is_assigned.any() else regions[["name"]]
        regions["hemisphere"] = infer_hemispheres(declared)
    add_schaefer_networks(regions, names)
    # Parcellated CIFTI files carry the surface's names, so those must stay resolvable.
    if names.is_unique and (_find_names(names, regions) < 0).any():
        regions["surface_name"] = names.reindex(regions.index, fill_value=UNASSIGNED)


def _find_names(names: pd.Series, regions: pd.DataFrame) -> np.ndarray:
    return find_region_indices(pd.Index(names.to_numpy(), dtype=object), regions)


def _are_placeholders(names: pd.Series) -> bool:
    """Return whether names differ only in their numbers and hemispheres, as Parcel_1 does."""
    stems = {frozenset(filter(str.isalpha, split_words(name))) for name in names}
    return len(stems) == 1


def _check_consistent_names(names: pd.Series, table_names: pd.Series, label_count: int) -> None:
    """Reject a join by id unless, in nearly all pairs, one name contains the other's words."""
    conflicts = []
    for (label, name), table_name in zip(names.items(), table_names, strict=True):
        shorter, longer = sorted(map(split_words, (name, table_name)), key=len)
        if not shorter <= longer and table_name != str(label):
            conflicts.append(f"id {label} is {name} and {table_name}")
    if len(conflicts) > _MAX_MISMATCH_FRACTION * label_count:
        raise ConflictingNamesError(
            f"The names in surface and in table contradict each other for {len(conflicts)} of "
            f"{label_count} labels ({format_list(conflicts, 3, '; ')}). Load the surface with its "
            "own table, or alone. If they are the same regions, add a column with the surface's "
            "names to table."
        )


def _check_same_resolution(table_names: pd.Series, indices: np.ndarray) -> None:
    """Reject a table that continues the surface's numbered names, as a finer Schaefer's does."""
    stems = table_names.str.extract(r"(.*\D)_\d+$")[0]
    is_matched = np.isin(np.arange(len(stems)), indices)
    extra = table_names[~is_matched & stems.isin(stems[is_matched].dropna())]
    if len(extra) > _MAX_MISMATCH_FRACTION * len(table_names):
        raise ValueError(
            f"table has {len(table_names)} regions and surface {len(indices)}, with other ids and "
            f"without {format_list(extra, 3)}. They are two resolutions of an atlas, whose equal "
            "names denote different parcels. Load the surface with its own table, or alone."
        )
