"""Measurement and wrapping of text at a figure's single font size."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

_LINE_SPACING = 1.3
_FONT_SIZE_PER_INCH = 2.4  # points per inch of panel width
_HINTING_FACTOR = 1.04  # hinted text is slightly wider than its glyph outlines
_WORD = re.compile(r"[^\s_/]*[\s_/]*")


@dataclass(frozen=True)
class TextMetrics:
    """Text metrics for one font size, in points. All other lengths are in inches."""

    font_size: float

    @classmethod
    def from_panel_width(cls, width: float, font_size: float | None = None) -> Self:
        """Use ``font_size`` if given, or else 5 to 7 points, in proportion to ``width``."""
        if font_size is None:
            return cls(min(max(round(2 * _FONT_SIZE_PER_INCH * width) / 2, 5), 7))
        if not 0 < font_size < 100:
            raise ValueError(
                f"fontsize must be between 0 and 100 points, such as 7; got {font_size!r}."
            )
        return cls(font_size)

    @property
    def font_options(self) -> dict[str, Any]:
        return {"fontsize": self.font_size, "parse_math": False}

    @property
    def line_height(self) -> float:
        return _LINE_SPACING * self.font_size / 72

    def measure_width(self, text: str, bold: bool = False) -> float:
        font = FontProperties(size=self.font_size, weight="bold" if bold else "normal")
        return max((_measure_line_width(line, font) for line in text.splitlines()), default=0)

    def wrap_text(self, text: str, width: float, bold: bool = False) -> list[str]:
        """Break ``text`` into lines, after spaces, underscores and slashes."""
        lines: list[str] = []
        for paragraph in text.splitlines():
            lines.append("")
            for word in _WORD.findall(paragraph):
                if lines[-1] and self.measure_width((lines[-1] + word).rstrip(), bold) > width:
                    lines.append("")
                lines[-1] += word
        return [line.rstrip() for line in lines]

    def wrap_sentences(self, sentences: Sequence[str], width: float) -> list[str]:
        """Join ``sentences`` into lines, and break within one only if it exceeds a whole line."""
        lines: list[str] = []
        for sentence in [f"{text}." for text in sentences[:-1]] + list(sentences[-1:]):
            if lines and self.measure_width(f"{lines[-1]} {sentence}") <= width:
                lines[-1] += f" {sentence}"
            else:
                lines += self.wrap_text(sentence, width)
        return lines


@lru_cache(maxsize=4096)
def _measure_line_width(line: str, font: FontProperties) -> float:
    width_points = text_to_path.get_text_width_height_descent(line, font, ismath=False)[0]
    return _HINTING_FACTOR * width_points / 72
