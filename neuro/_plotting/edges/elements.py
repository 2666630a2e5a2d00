"""Elements that the connectome and the circle share: node colours and labels, and line styles."""

import re
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.colors import to_hex
from scipy.optimize import isotonic_regression

from neuro._atlas.regions import Grouping, get_default_grouping, get_group_codes, get_unique_names

_YEO_COLORS = {  # the hues of the networks in Yeo et al. 2011, keyed by name prefix
    ("vis",): "#8e3b9c",
    ("sommot", "somatomotor"): "#4682b4",
    ("dorsattn", "dorsalatt"): "#1b8a3a",
    ("salventattn", "ventralatt"): "#d98cf5",
    ("limbic",): "#cfe08a",
    ("cont", "frontoparietal"): "#e69422",
    ("default",): "#cd3e4e",
    ("subcort",): "#444444",
    ("unassigned",): "#ffffff",
}
_OKABE_ITO_COLORS = [  # distinguishable with colour vision deficiency
    *("#009e73", "#e69f00", "#56b4e9", "#cc79a7", "#f0e442", "#0072b2", "#d55e00", "#444444")
]
_MAX_LEGEND_ENTRIES = 24
_DASH_POINTS = np.array([4, 1.8])  # the lengths of a dash and a gap
LINE_MARKER = "Solid line"
CASING_COLOR, CASING_WIDTH = "0.35", 0.4  # a wider line below each edge keeps pale colours visible
_HEMISPHERE_AFFIX = re.compile(
    r"^(?:\d+Networks_|ctx-)?(?:[LR]H?|[lr]h|Left|Right)[-_ ]|[-_. ](?:[LR]|[lr]h)$"
)


class GroupColors:
    """Region colours by the grouping ``by``: networks, or else lobes, gyri or hemispheres."""

    def __init__(self, regions: pd.DataFrame, by: Grouping | None = None) -> None:
        by = _get_color_grouping(regions) if by is None else by
        self.codes, groups = get_group_codes(regions, by)  # the group index of each region
        if groups.name == "hemisphere":
            groups = groups.map(lambda code: {"L": "Left", "R": "Right"}.get(code, "Neither side"))
        self.names = list(groups)
        self.palette = np.array(_select_palette(self.names))

    def get_colors(self, region_indices: np.ndarray) -> list[str]:
        return self.palette[self.codes[region_indices]].tolist()

    def get_legend(self, region_indices: np.ndarray) -> dict[str, str]:
        """Return the groups of the given regions, or none if there are too many to distinguish."""
        codes = np.unique(self.codes[region_indices])
        has_distinct_colors = len(set(self.palette[codes])) == len(codes) <= _MAX_LEGEND_ENTRIES
        if len(self.names) == 1 or not has_distinct_colors:
            return {}
        return {self.names[code]: str(self.palette[code]) for code in codes}


def _get_color_grouping(regions: pd.DataFrame) -> str:
    for keyword in ("network", "lobe", "gyrus"):
        columns = [column for column in regions if keyword in str(column).lower()]
        if (grouping := get_default_grouping(regions[columns])) != "region":
            return grouping
    return "hemisphere"


def _select_palette(names: list[str]) -> list[str]:
    keys = ["".join(filter(str.isalpha, name.lower())) for name in names]
    colors = [
        color for key in keys for prefixes, color in _YEO_COLORS.items() if key.startswith(prefixes)
    ]
    if len(set(colors)) == len(colors) == len(names):
        return colors
    if len(names) <= len(_OKABE_ITO_COLORS):
        return _OKABE_ITO_COLORS[: len(names)]
    colors = [to_hex(mpl.colormaps[name](i)) for name in ("tab20", "tab20b") for i in range(20)]
    return [colors[i % len(colors)] for i in range(len(names))]


def strip_hemispheres(regions: pd.DataFrame) -> list[str]:
    """Return names without hemisphere affixes, for labels whose position shows the hemisphere."""
    names, hemispheres = regions["name"], regions["hemisphere"]
    stripped = names.map(lambda name: _HEMISPHERE_AFFIX.sub("", name) or name)
    stripped = stripped.where(hemispheres.isin(["L", "R"]), names)
    is_ambiguous = pd.concat([stripped, hemispheres], axis=1).duplicated(keep=False)
    return np.where(is_ambiguous, get_unique_names(regions), stripped).tolist()


def compute_line_styles(widths: np.ndarray, is_solid: np.ndarray) -> Any:
    """Return solid or dashed styles. Dashes have one length at all ``widths``, as casings need."""
    if is_solid.all():
        return "solid"
    scales = widths if mpl.rcParams["lines.scale_dashes"] else np.ones(len(widths))
    return [
        "solid" if solid else (0, tuple(_DASH_POINTS / scale))
        for solid, scale in zip(is_solid, scales, strict=True)
    ]


def separate_positions(
    positions: np.ndarray, gap: float | np.ndarray, low: float, high: float
) -> np.ndarray:
    """Shift sorted ``positions`` minimally, to be ``gap`` apart and within [low, high]."""
    if not len(positions):
        return positions
    # With the cumulative gaps subtracted, the spacing constraint reduces to monotonicity.
    offsets = np.append(0, np.cumsum(np.full(len(positions) - 1, gap)))
    fitted = isotonic_regression(positions - offsets).x
    return np.clip(fitted, low, high - offsets[-1]) + offsets


def separate_angles(angles: np.ndarray, gap: float) -> np.ndarray:
    """Shift sorted ``angles``, in turns from 0 to 1, minimally to be ``gap`` apart."""
    if not len(angles):
        return angles
    # Unroll the circle at the middle of its widest gap.
    gaps = np.diff(angles, append=angles[0] + 1)
    origin = angles[gaps.argmax()] + gaps.max() / 2
    unrolled = (angles - origin) % 1
    order = np.argsort(unrolled)
    unrolled[order] = separate_positions(unrolled[order], gap, gap / 2, 1 - gap / 2)
    return unrolled + origin


def rotate_clockwise(vector: np.ndarray) -> np.ndarray:
    """Rotate a 2D vector by 90 degrees clockwise."""
    return np.array([vector[1], -vector[0]])


def compute_arrowhead(tip: np.ndarray, direction: np.ndarray, length: float) -> list[np.ndarray]:
    """Return the three vertices of an open arrowhead, with ``tip`` in the middle."""
    along = length * _normalize_vector(direction)
    across = 0.45 * rotate_clockwise(along)
    return [tip - along + across, tip, tip - along - across]


def compute_arrow(start: np.ndarray, stop: np.ndarray, head_length: float) -> np.ndarray:
    """Return an arrow as a polyline, offset to its right so as not to overlap the reverse edge."""
    direction = stop - start
    unit_direction = _normalize_vector(direction)
    tip = stop - min(head_length, np.linalg.norm(direction) / 3) * unit_direction  # before the node
    vertices = np.array([start, tip, *compute_arrowhead(tip, direction, head_length)])
    return vertices + 0.3 * head_length * rotate_clockwise(unit_direction)


def _normalize_vector(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)
