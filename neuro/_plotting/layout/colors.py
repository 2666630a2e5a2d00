"""Colour scales. Positive values always map to warm colours, and negative values to blue."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import matplotlib as mpl
import numpy as np
from matplotlib.colors import Colormap, LinearSegmentedColormap, Normalize
from matplotlib.ticker import MaxNLocator

from neuro._spaces.aggregation import Part, format_caption, resolve_part
from neuro._spaces.base import Level
from neuro._spaces.brain_map import BrainMap

Extend: TypeAlias = Literal["neither", "min", "max", "both"]

_EXTEND_MODES: tuple[Extend, ...] = ("neither", "min", "max", "both")
# The second stop is close to 0, so that even a small value has a hue and does not look grey.
_STOPS = np.array([0, 0.03, 0.2, 0.4, 0.6, 0.8, 1])
_WARM = ["#fdfdfd", "#fffbdc", "#fee9a6", "#fdb863", "#f2703a", "#cf2a27", "#7a0019"]
_COOL = ["#fdfdfd", "#edf6fc", "#c9e3f2", "#8fc3de", "#4a94c6", "#2061a8", "#0a2a5e"]
_PURPLE = ["#fdfdfd", "#faf3fc", "#e6d5ee", "#c4a2d6", "#9d69b8", "#733291", "#410a57"]
HIDDEN_GRAY = 0.85  # for a cell or block whose value is not drawn


def _create_colormap(name: str, stops: np.ndarray, colors: list[str], size: int = 256) -> Colormap:
    return LinearSegmentedColormap.from_list(name, list(zip(stops, colors, strict=True)), size)


POSITIVE_CMAP = _create_colormap("positive", _STOPS, _WARM)
MAGNITUDE_CMAP = _create_colormap("magnitude", _STOPS, _PURPLE)
SIGNED_CMAP = _create_colormap(
    "signed", np.append(1 - _STOPS[:0:-1], 1 + _STOPS) / 2, _COOL[:0:-1] + _WARM, 511
)

_MIN_DENSE_FRACTION = 0.9  # of nonzero values
_TICK_STEPS = [1, 2, 5, 10]
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True, eq=False)
class ColorData:
    """The values that a figure maps to colours, and their caption."""

    values: np.ndarray
    caption: str
    is_magnitude: bool = False  # absolute values of a signed map, which must not look positive
    is_dense_mean: bool = False  # means over many features, few of which are 0

    @classmethod
    def from_map(cls, brain: BrainMap, level: Level, part: Part | None, values: np.ndarray) -> Self:
        """Describe ``values``, which are one ``part`` of ``brain`` aggregated to ``level``."""
        space = brain.space
        is_absolute = resolve_part(space, level, part) == "abs"
        values = values[~np.isnan(values)]
        is_dense = int(np.count_nonzero(values)) > _MIN_DENSE_FRACTION * len(values)
        return cls(
            values,
            format_caption(space, level, part, brain.quantity),
            is_magnitude=is_absolute and bool((brain.values < 0).any()),
            is_dense_mean=is_dense and level not in space.native_levels,
        )

    @classmethod
    def concatenate(cls, items: Sequence["ColorData"]) -> Self:
        """Pool the data of several panels for a shared colour bar."""
        return cls(
            np.concatenate([item.values for item in items]),
            "; ".join(dict.fromkeys(item.caption for item in items)),
            is_magnitude=any(item.is_magnitude for item in items),
            is_dense_mean=all(item.is_dense_mean for item in items),
        )

    @property
    def max_abs(self) -> float:
        return float(np.abs(self.values).max(initial=0))

    @property
    def is_signed(self) -> bool:
        return bool((self.values < 0).any())


NO_COLOR_DATA = ColorData(np.empty(0), "")  # for a panel that has no colour bar


@dataclass(frozen=True)
class ColorScale:
    """A mapping from values to colours. It hides NaN, and absolute values below ``threshold``."""

    cmap: Colormap
    norm: Normalize
    vmin: float
    vmax: float
    threshold: float
    hides_zero: bool
    extend: Extend
    is_empty: bool

    @classmethod
    def from_data(
        cls,
        data: ColorData,
        cmap: str | Colormap | None = None,
        vmin: float | None = None,
        vmax: float | None = None,
        threshold: float | None = None,
    ) -> Self:
        """Fit a scale from 0, or the noise floor, to the maximum; centre it on 0 if signed.

        Zero has a colour like any other value, unless there is a ``threshold``, even one of 0.
        """
        values, cutoff = data.values, threshold or 0
        high = (data.max_abs or 1.0) if vmax is None else vmax
        is_signed = data.is_signed or (vmin is not None and vmin < 0)
        if is_signed:
            low = -high
        elif vmin is not None:
            low = vmin
        else:
            low = _compute_noise_floor(values, high) if data.is_dense_mean else 0.0
        is_valid = low < high < np.inf and 0 <= cutoff < np.inf
        if not is_valid or vmin not in (None, low):
            raise ValueError(
                f"Got vmin={vmin!r}, vmax={vmax!r} and threshold={threshold!r} for a map whose "
                f"maximum absolute value is {data.max_abs:.3g}. vmax must be above 0 and above "
                "vmin, and threshold at least 0. A signed scale is centred on 0, so its vmin "
                "must be -vmax."
            )
        hides_zero = threshold is not None or not values.any()
        visible = values[_is_visible(values, cutoff, hides_zero)]
        extend = _EXTEND_MODES[bool((visible < low).any()) + 2 * bool((visible > high).any())]
        unsigned_cmap = MAGNITUDE_CMAP if data.is_magnitude else POSITIVE_CMAP
        colormap = mpl.colormaps.get_cmap(cmap or (SIGNED_CMAP if is_signed else unsigned_cmap))
        norm = Normalize(low, high)
        return cls(colormap, norm, low, high, cutoff, hides_zero, extend, not visible.size)

    def is_visible(self, values: np.ndarray) -> np.ndarray:
        return _is_visible(values, self.threshold, self.hides_zero)

    def to_rgba(self, values: np.ndarray) -> np.ndarray:
        return self.cmap(self.norm(values))

    def normalize_magnitudes(self, values: np.ndarray) -> np.ndarray:
        """Return the absolute values as fractions of ``vmax``, clipped to 1."""
        return np.minimum(np.abs(values) / self.vmax, 1)

    def compute_ticks(self) -> np.ndarray:
        """Return two to five round values within the scale."""
        locator = MaxNLocator(5, steps=_TICK_STEPS, min_n_ticks=3)
        ticks = np.asarray(locator.tick_values(self.vmin / self._unit, self.vmax / self._unit))
        ticks = ticks.round(10) * self._unit
        tolerance = 1e-9 * (self.vmax - self.vmin)
        ticks = ticks[(self.vmin - tolerance <= ticks) & (ticks <= self.vmax + tolerance)]
        return np.clip(ticks[:: 1 + len(ticks) // 6], self.vmin, self.vmax)

    def format_ticks(self) -> list[str]:
        return [format_number(tick / self._unit, 8) for tick in self.compute_ticks()]

    def format_label(self, caption: str) -> str:
        """Append the power of ten that the tick labels omit."""
        exponent = str(self._exponent).translate(_SUPERSCRIPTS)
        return f"{caption} (×10{exponent})".lstrip() if self._exponent else caption

    @property
    def _exponent(self) -> int:
        exponent = math.floor(math.log10(self.vmax))
        return 0 if -2 <= exponent <= 3 else exponent

    @property
    def _unit(self) -> float:
        return 10.0**self._exponent


def _is_visible(values: np.ndarray, threshold: float, hides_zero: bool) -> np.ndarray:
    return (np.abs(values) >= threshold) & ((values != 0) | (not hides_zero))


def _compute_noise_floor(values: np.ndarray, vmax: float) -> float:
    """Round the smallest positive value down, or return 0 if it is not clearly below ``vmax``."""
    minimum = values[values > 0].min()
    value_range = vmax - minimum
    if value_range <= 1e-6 * abs(vmax):
        return 0.0
    step = 10.0 ** math.floor(math.log10(value_range / 4))
    return float(math.floor(minimum / step) * step)


def format_number(value: float, digits: int = 3) -> str:
    """Format ``value`` to ``digits`` significant digits, with a typographic minus sign."""
    return f"{value + 0:.{digits}g}".replace("-", "−")  # adding 0 converts -0.0 to 0.0
