"""The key of a figure: one note that explains the signs and significance marks of all panels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

CRITERION_TERM = "Significant"


class KeyEntry(NamedTuple):
    """One sentence of the key, such as "Dot: significant network blocks"."""

    term: str
    meaning: str = ""


def format_key(entries_by_panel: Mapping[str, Sequence[KeyEntry]]) -> list[str]:
    """Return each distinct entry once, with the names of its panels unless all panels have it."""
    panels_by_entry: dict[KeyEntry, list[str]] = {}
    for panel, entries in entries_by_panel.items():
        for entry in entries:
            panels_by_entry.setdefault(entry, []).append(panel)
    sentences = []
    for entry in sorted(panels_by_entry, key=lambda entry: entry.term == CRITERION_TERM):
        panels = panels_by_entry[entry]
        scope = "" if len(panels) == len(entries_by_panel) else f" ({', '.join(panels)})"
        sentences.append(entry.term + scope + (entry.meaning and f": {entry.meaning}"))
    return sentences
