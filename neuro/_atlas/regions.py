"""The table of regions: its standard columns, names and groupings."""

import re
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd

from neuro._geometry.hemispheres import UNASSIGNED, infer_hemispheres
from neuro._messages import format_list

Grouping: TypeAlias = str | Sequence[str]

XYZ = ["x", "y", "z"]
SCHAEFER_PREFIX = r"^(\d+)Networks_(?=[LR]H_)"
_FULL_NAME_COLUMNS = ("full_name", "long_name", "description")
_DEFAULT_GROUPINGS = ("gyrus", "network", "lobe")


def normalize_regions(table: pd.DataFrame) -> pd.DataFrame:
    """Sort a label table by id, and add the columns that every atlas has."""
    if table.empty:
        raise ValueError("table has no regions, only background.")
    if table.index.has_duplicates:
        duplicates = table.index[table.index.duplicated()].unique()
        raise ValueError(
            f"table lists the ids {format_list(duplicates)} more than once. Keep one row each."
        )
    regions = table.sort_index()
    regions["name"] = [name or str(label) for label, name in regions["name"].items()]
    regions["hemisphere"] = infer_hemispheres(regions)
    for axis in XYZ:
        regions[axis] = _parse_coordinates(regions[axis]) if axis in regions else np.nan
    standard = ["name", "hemisphere", *XYZ]
    groupings = regions.drop(columns=standard).replace({"": UNASSIGNED, "n/a": UNASSIGNED})
    return regions[standard].join(groupings)


def _parse_coordinates(column: pd.Series) -> pd.Series:
    texts = column.str.replace(",", ".").str.replace("−", "-").replace(["", "n/a", "NA"], "nan")
    values = pd.to_numeric(texts, errors="coerce").astype(float)
    invalid = column[~np.isfinite(values) & (texts.str.lower() != "nan")]
    if len(invalid):
        raise ValueError(
            f"The {column.name} column of table must contain plain numbers, in millimetres; "
            f"id {invalid.index[0]} has {invalid.iloc[0]!r}."
        )
    return values


def add_schaefer_networks(regions: pd.DataFrame, names: pd.Series) -> None:
    """Add a ``network`` column if there is none, and ``names`` follow Schaefer's convention."""
    networks = names.astype(str).str.extract(SCHAEFER_PREFIX + "[LR]H_([^_]+)")[1].dropna()
    if len(networks) and not {"network", "network_label", "network_name"} & set(regions):
        regions["network"] = networks.reindex(regions.index, fill_value=UNASSIGNED)


def check_schaefer_order(names: pd.Series, file_name: str) -> None:
    """Reject names of Schaefer's 7 networks for a volume in the order of its 17, or the reverse."""
    match = re.search(r"(\d+)Networks", file_name)
    counts = set(names.str.extract(SCHAEFER_PREFIX)[0].dropna())
    if match and counts - {match[1]}:
        raise ValueError(
            f"volume is {file_name}, and its regions are named for {format_list(counts)} networks. "
            "The two versions number the parcels differently; load the files of one version."
        )


def get_unique_names(regions: pd.DataFrame) -> pd.Index:
    """Return the names, with the label id appended to duplicates."""
    names = regions["name"]
    if names.is_unique:
        return pd.Index(names)
    with_ids = names + " (id " + regions.index.astype(str) + ")"
    return pd.Index(names.mask(names.duplicated(keep=False), with_ids))


def get_full_names(regions: pd.DataFrame) -> pd.Series | None:
    """Return the unabbreviated names, or None if the table has none."""
    return next((regions[column] for column in _FULL_NAME_COLUMNS if column in regions), None)


def get_default_grouping(regions: pd.DataFrame) -> str:
    """Return the name of the column of gyri, networks or lobes, or else "region"."""
    for grouping in _DEFAULT_GROUPINGS:
        if grouping in regions:
            return grouping
    columns = [column for column in regions.columns if isinstance(column, str)]
    for grouping in _DEFAULT_GROUPINGS:
        for column in (f"{grouping}_label", f"{grouping}_name"):
            if column in regions:
                return column
        for column in columns:  # such as yeo_7network, unless it has one value per region
            if grouping in column.lower() and not regions[column].is_unique:
                return column
    return "region"


def get_group_codes(regions: pd.DataFrame, by: Grouping) -> tuple[np.ndarray, pd.Index]:
    """Return each region's group index, and the group names in order of appearance."""
    if isinstance(by, str) and by == "region":
        return np.arange(len(regions)), get_unique_names(regions).rename("region")
    requested = list(by) if isinstance(by, list | tuple) else [by]
    available = [key for key in regions.columns if key not in XYZ]
    columns = [key for key in requested if isinstance(key, str) and key in available]
    if not columns or len(columns) < len(requested):
        raise ValueError(
            f"by={by!r} is not a grouping of this atlas, which has "
            f"{format_list(map(repr, available))}. Add one as a column of the label table, or "
            "with atlas.regions['lobe'] = ..."
        )
    cells = regions[columns].astype(object).fillna(UNASSIGNED).to_numpy()
    codes, names = pd.factorize(pd.Index([" ".join(map(str, row)) for row in cells]))
    if "name" not in columns:
        _check_distinct_spellings(names, by)
    return codes, names.rename(" and ".join(columns))


def _check_distinct_spellings(names: pd.Index, by: Grouping) -> None:
    normalized = names.str.normalize("NFKC").str.casefold().str.rstrip(". ")
    if len(similar := names[normalized.duplicated(keep=False)]):
        raise ValueError(
            f"The groups {format_list(map(repr, similar))} of by={by!r} look like spellings of "
            "one name. Spell them identically in the table, or give them distinct names."
        )
