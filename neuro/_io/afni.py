"""Readers for the output of AFNI's 3dNetCorr and 3dROIstats, which C-PAC runs too."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from neuro._io.images import translate_read_errors
from neuro._io.tables import TextTable, create_region_labels, parse_numeric_table
from neuro._messages import format_list

# 3dROIstats starts each row with the file and the sub-brick, which -1Dformat moves to a comment.
_ROI_STATS_TITLE = re.compile(r"#?File\tSub-brick")
_ROI_STATS_ROW_PREFIX = re.compile(r"^(#?File\tSub-brick|[^\t]+\t\d[^\t]*|\t\t#?)(\t|$)")
_ROI_STATS_COLUMN = r"^#?(?:NZ)?Mean_(.+)"


def read_text_scan(path: Path, *_: object) -> pd.DataFrame:
    """Read a numeric table, in which 3dROIstats's column ``Mean_7`` is the region with id 7."""
    table = TextTable(path)
    if _ROI_STATS_TITLE.match(table.lines[0]):
        table.lines = [_ROI_STATS_ROW_PREFIX.sub("", line) for line in table.lines]
    frame = parse_numeric_table(table)
    if re.match(_ROI_STATS_COLUMN, str(frame.columns[0])):
        frame.columns = create_region_labels(
            frame.columns.str.replace(_ROI_STATS_COLUMN, r"\1", regex=True)
        )
    return frame


def read_netts(path: Path, *_: object) -> pd.DataFrame:
    """Read 3dNetCorr's time series: a row per region, which -ts_label starts with its id."""
    rows = [line.split() for line in TextTable(path).lines if line.strip()]
    with translate_read_errors(path, ValueError):
        series = np.array(rows, float, ndmin=2).T
    # The values are in scientific notation, so only an id is all digits.
    if rows and all(row[0].isdecimal() for row in rows):
        return pd.DataFrame(
            series[1:], columns=create_region_labels(pd.Index(row[0] for row in rows))
        )
    return pd.DataFrame(series)


def read_netcc(path: Path, _: object, variable: str | None) -> pd.DataFrame:
    """Read one of 3dNetCorr's matrices, by default the Pearson correlations."""
    sections: dict[str, list[list[str]]] = {}  # the rows below each comment
    title = ""
    for line in map(str.strip, TextTable(path).lines):
        if line.startswith("#"):
            title = line.strip("# ")
        elif line:
            sections.setdefault(title, []).append(
                re.split(r" *\t *" if "\t" in line else " +", line)
            )
    if len(sections) < 2:
        raise ValueError(f"{path} has no matrix below a header of regions, as 3dNetCorr writes it.")
    header = sections.pop(next(iter(sections)))  # any row of names, and then the row of ids
    if (variable := variable or "CC") not in sections:
        raise ValueError(
            f"{path} contains {format_list(sections)}. Select one with variable='...'."
        )
    has_names = not any(name.isdecimal() for name in header[0])  # an id replaces an unknown name
    with translate_read_errors(path, ValueError):
        labels = create_region_labels(pd.Index(header[0 if has_names else -1]))
        return pd.DataFrame(np.array(sections[variable], float), labels, labels)
