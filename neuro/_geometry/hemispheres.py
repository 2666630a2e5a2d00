"""Parsing of hemisphere markers in names, and their validation against coordinates."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

from neuro._geometry.surface import SurfaceLabels
from neuro._messages import format_list

UNASSIGNED = "Unassigned"
_HEMISPHERES = {"l": "L", "lh": "L", "left": "L", "r": "R", "rh": "R", "right": "R"}
_MARKER = re.compile(
    r"(?<![^\W_])(?:(?i:left|right|lh|rh)|[LR]|^[lr]|[lr]$)(?![^\W_])"  # V1_L, ctx-lh-insula
    r"|(?<![^\W_])(?:[Ll]eft|[Rr]ight|lh|rh)(?=[A-Z])"  # LeftThal
    r"|(?<=[^\W_])(?:Left|Right)(?![a-z])"  # ThalamusLeft
)
# An undelimited letter, as in lAMG or ThalamusL, may also mean lateral, rostral or lobule.
_AMBIGUOUS_MARKERS = (
    re.compile(r"^(?:[LR]H(?=[A-Z][a-z])|[lrLR](?=[A-Z]))"),
    re.compile(r"(?<=[^\W_])[LR]H?$"),
)
_NAME_FORMATS = (
    "{side}_{name}",  # Workbench
    "{side}_{name}_ROI",
    "{name}_{side}",
    "{hemi}_{name}",  # FreeSurfer
    "ctx-{hemi}-{name}",
    "{name}-{hemi}",  # MNE
)
_MIDLINE_TOLERANCE_MM = 2


def parse_hemisphere(name: str, pattern: re.Pattern[str] = _MARKER) -> str:
    """Return "L" or "R", or "Unassigned" if ``name`` has no marker or conflicting ones."""
    hemispheres = {_HEMISPHERES[marker.lower()] for marker in pattern.findall(name)}
    return hemispheres.pop() if len(hemispheres) == 1 else UNASSIGNED


def split_words(name: str) -> set[str]:
    """Return the words and numbers of a name, in lower case and without hemisphere markers."""
    return set(re.findall(r"[^\W\d_]+|\d+", _MARKER.sub(" ", name).casefold()))


def _strip_hemispheres(regions: pd.DataFrame) -> pd.Series:
    """Return each region's name without the marker of its hemisphere."""
    base_names = []
    for name, hemisphere in regions[["name", "hemisphere"]].to_numpy():
        patterns = (_MARKER, *_AMBIGUOUS_MARKERS)
        pattern = next((p for p in patterns if parse_hemisphere(name, p) == hemisphere), None)
        base_names.append(name if pattern is None else pattern.sub("", name))
    return pd.Series(base_names, index=regions.index, dtype=object)


def generate_lateralized_names(regions: pd.DataFrame) -> Iterator[list[str]]:
    """Yield the regions' names in each format that other tools use to mark the hemisphere."""
    regions = regions[["name", "hemisphere"]].astype(str)
    names, sides = regions["name"].tolist(), regions["hemisphere"].tolist()
    for name_format, base_names in product(_NAME_FORMATS, (names, _strip_hemispheres(regions))):
        yield [
            name_format.format(name=base_name, side=side, hemi=f"{side.lower()}h")
            if side in ("L", "R")
            else name
            for name, base_name, side in zip(names, base_names, sides, strict=True)
        ]


def get_homotopic_pair_ids(regions: pd.DataFrame) -> np.ndarray:
    """Return an integer for each region, which it shares with its homotopic region."""
    return pd.factorize(_strip_hemispheres(regions))[0]


def infer_hemispheres(regions: pd.DataFrame) -> pd.Series:
    """Return "L", "R" or "Unassigned" for each region, from a column or else from its name."""
    parsed = regions["name"].map(parse_hemisphere)
    column = next((key for key in ("hemisphere", "hemi", "side") if key in regions), None)
    if column is None:
        return _resolve_ambiguous_markers(regions["name"], parsed)
    declared = regions[column].str.lower().map(_HEMISPHERES).fillna(parsed)
    conflicts = (parsed != UNASSIGNED) & (parsed != declared)
    if conflicts.any():
        raise ValueError(
            f"The {column} column of table contradicts the names "
            f"{format_list(regions['name'][conflicts])}. Correct the column or the names."
        )
    return declared


def _resolve_ambiguous_markers(names: pd.Series, hemispheres: pd.Series) -> pd.Series:
    """Accept an undelimited L or R if at least half of the names form pairs that differ by it."""
    unassigned = names[hemispheres == UNASSIGNED]
    for pattern in _AMBIGUOUS_MARKERS:
        parsed = unassigned.map(partial(parse_hemisphere, pattern=pattern))
        parsed = parsed[parsed != UNASSIGNED]
        base_names = unassigned[parsed.index].map(partial(pattern.sub, ""))
        paired = parsed[parsed.groupby(base_names).transform("nunique") == 2]
        if 2 * len(paired) >= len(unassigned) > 0:
            return paired.reindex(hemispheres.index).fillna(hemispheres)
    return hemispheres


def merge_surface_hemispheres(regions: pd.DataFrame, surface: SurfaceLabels) -> pd.Series:
    """Fill unassigned hemispheres from the surface labels; raise ValueError on a conflict."""
    left, right = surface.count_vertices(len(regions))
    observed = pd.Series(UNASSIGNED, regions.index, dtype=object)
    observed[(left > 0) & (right == 0)] = "L"
    observed[(right > 0) & (left == 0)] = "R"
    declared = regions["hemisphere"]
    conflicts = (observed != UNASSIGNED) & (declared != UNASSIGNED) & (observed != declared)
    if conflicts.any():
        raise ValueError(
            f"surface has {conflicts.sum()} regions in the other hemisphere than their names "
            f"specify ({format_list(regions['name'][conflicts], 3)}). Pass a pair as "
            "(left, right), and a table only if it belongs to the surface."
        )
    return declared.mask(declared == UNASSIGNED, observed)


def check_hemispheres(regions: pd.DataFrame) -> None:
    """Raise ValueError if left regions have centroids on the right, or the reverse.

    The midline is the midpoint of each homotopic pair, so native-space atlases pass too.
    """
    regions = regions[regions["hemisphere"].isin(["L", "R"]) & regions["x"].notna()]
    base_names = _strip_hemispheres(regions)
    pairs = regions["x"].groupby([base_names, regions["hemisphere"]]).mean().unstack()
    midpoints = pairs.reindex(columns=["L", "R"]).mean(axis=1, skipna=False).dropna()

    pair_midline = base_names.map(midpoints).astype(float)
    midline = pair_midline.fillna(midpoints.median() if len(midpoints) else 0.0)
    tolerance = np.where(pair_midline.isna(), _MIDLINE_TOLERANCE_MM, 0)
    signs = np.where(regions["hemisphere"] == "L", 1, -1)
    invalid = regions[(regions["x"] - midline) * signs > tolerance]
    if len(invalid):
        examples = (f"{name} at x = {x:.0f} mm" for name, x in invalid[["name", "x"]].to_numpy())
        raise ValueError(
            f"{len(invalid)} of {len(regions)} regions lie in the other hemisphere than table "
            f"specifies ({format_list(examples, 3)}; left is negative). volume is mirrored, or "
            "table belongs to another atlas. Download both again from the atlas authors. If the "
            "names do not encode hemispheres, add a hemisphere column to table."
        )
