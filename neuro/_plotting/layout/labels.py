"""Abbreviation of names to a given width, such that different names get different labels."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise

from neuro._plotting.layout.text import TextMetrics

_WORD = re.compile(r"[^\W\d_]+")
_MIN_WORD_LENGTH = 2
_MAX_LABEL_LENGTH = 80


class LabelSet:
    """The names of an atlas's regions or groups. No label could stand for two of them."""

    def __init__(self, names: Iterable[object]) -> None:
        self._names = [" ".join(str(name).split()) for name in names]

    def fit_label(
        self, index: int, metrics: TextMetrics, width: float, max_lines: int = 1, bold: bool = False
    ) -> str:
        """Return the longest form of a name that fits ``max_lines`` lines of ``width`` inches."""
        for label in self._generate_candidates(index):
            if len(label) > _MAX_LABEL_LENGTH:
                continue
            lines = metrics.wrap_text(label, width, bold) if max_lines > 1 else [label]
            label = "\n".join(lines)
            if len(lines) <= max_lines and metrics.measure_width(label, bold) <= width:
                break
        return label

    def _generate_candidates(self, index: int) -> Iterator[str]:
        """Yield ever shorter forms: abbreviated words, then an elision, then a numbered prefix."""
        name = self._names[index]
        yield name
        lengths = range(min(len(name), _MAX_LABEL_LENGTH), -1, -1)
        yield from dict.fromkeys(self._abbreviate_words(name, length) for length in lengths)

        text = self._abbreviations[index]
        overlaps = {  # the lengths of the prefix and suffix that it shares with each other name
            (_measure_common_prefix(text, other), _measure_common_prefix(text[::-1], other[::-1]))
            for other in self._abbreviations
            if other != text
        }
        lengths = range(min(len(text), _MAX_LABEL_LENGTH) - 2, 0, -1)
        for length in lengths:
            for head in sorted(range(length + 1), key=lambda head: abs(head - length / 2)):
                if all(head > prefix or length - head > suffix for prefix, suffix in overlaps):
                    yield f"{text[:head]}…{text[len(text) - length + head :]}"
                    break
        for length in lengths:
            yield f"{text[:length]}…#{index + 1}"

    def _abbreviate_words(self, name: str, max_length: int) -> str:
        def abbreviate_word(match: re.Match[str]) -> str:
            word = match[0]
            length = max(max_length, self._prefix_lengths[word])
            return word if len(word) <= length + 1 else f"{word[:length]}."

        return _WORD.sub(abbreviate_word, name)

    @cached_property
    def _abbreviations(self) -> list[str]:
        return [self._abbreviate_words(name, 0) for name in self._names]

    @cached_property
    def _prefix_lengths(self) -> dict[str, int]:
        """Return the length of each word's shortest prefix that no other word has."""
        words = sorted({word for name in self._names for word in _WORD.findall(name)})
        lengths = dict.fromkeys(words, _MIN_WORD_LENGTH)
        for pair in pairwise(words):
            for word in pair:
                lengths[word] = max(lengths[word], _measure_common_prefix(*pair) + 1)
        return lengths


def _measure_common_prefix(first: str, second: str) -> int:
    mismatches = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))
