"""Label tables without a header, as FreeSurfer, MRIcron, ITK-SNAP and Workbench write them."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import takewhile
from statistics import median_low
from typing import TypeAlias

import pandas as pd

Rows: TypeAlias = dict[int, list[str]]  # by line number

INTEGER = re.compile(r"[0-9]+(?:\.00?)?")
_NUMBER = re.compile(r"[-−]?[0-9]+([.,][0-9]+)?")
_SPREADSHEET_ERROR = re.compile(r"#([A-Z/0]+[!?]|N/A|NV)(?!\w)")  # #DIV/0!, #NAME?
_TRAILING_COMMENT = re.compile(r"#(?![0-9]{1,5}$)|//|%")  # 'Cluster #1' is a name
_WORKBENCH_KEY_LINE = re.compile(r"[0-9]+(\s+[0-9]+){4}")  # key, red, green, blue, alpha
_RGB_COLUMN_COUNT, _RGBA_COLUMN_COUNT = 3, 4


def is_comment(text: str) -> bool:
    text = text.lstrip()
    return text.startswith("#") and not _SPREADSHEET_ERROR.match(text)


def parse_workbench_list(lines: list[str]) -> list[list[object]]:
    """Return the id and the name of each two-line entry, or no rows for another format."""
    lines = [line.strip() for line in lines if line.strip()]
    names, keys = lines[::2], lines[1::2]
    has_key_lines = len(names) == len(keys) and all(map(_WORKBENCH_KEY_LINE.fullmatch, keys))
    if not has_key_lines or any(map(_WORKBENCH_KEY_LINE.fullmatch, names)):
        return []
    return [[key.split()[0], name] for key, name in zip(keys, names, strict=True)]


def parse_lookup_table(rows: Rows, first_line: int, is_space_delimited: bool) -> pd.DataFrame:
    """Parse 'id name' lines from ``first_line`` on, dropping colours, codes and comments.

    The majority of the lines defines the columns, so an irregular line changes no other name.
    """
    id_column = next(index for index, cell in enumerate(rows[first_line]) if cell)
    if _lacks_id(rows, first_line - 1, id_column, is_space_delimited):
        first_line -= 1  # the caller rejects it
    rows = {line: row for line, row in rows.items() if line >= first_line}
    if is_space_delimited or len({len(row) for row in rows.values()}) > 1:
        cells = [list(filter(None, row)) for row in rows.values()]  # delimiters may be padding
    else:
        cells = [row[id_column:] for row in rows.values()]
        cells = [list(row) for row in zip(*filter(any, zip(*cells, strict=True)), strict=True)]

    fields = [row[1:] for row in cells]
    count = median_low(_count_numbers(row[:-1]) for row in fields)  # ITK-SNAP's colours come first
    fields = [row[min(count, _count_numbers(row[:-1])) :] for row in fields]
    if len(rows[first_line]) > id_column + 2 and all(map(_count_numbers, fields)):
        raise ValueError(
            f"table has only numbers, as in line {first_line}: {cells[0]}. Add a header, such as "
            "'id,x,y,z'."
        )
    words = [row if is_space_delimited else "".join(row[:1]).split(" ") for row in fields]
    names = _parse_names(dict(zip(rows, words, strict=True)), is_space_delimited)
    return pd.DataFrame({"id": [row[0] for row in cells], "name": names}, index=list(rows))


def _lacks_id(rows: Rows, line: int, id_column: int, is_space_delimited: bool) -> bool:
    """Return whether the line before the first id is a region, rather than a title."""
    if line not in rows:
        return False
    if any(map(_SPREADSHEET_ERROR.match, rows[line])):
        return True
    if not is_space_delimited and any(rows[line][id_column + 1 :]) and not rows[line][id_column]:
        return True
    widths = {sum(map(bool, row)) for number, row in rows.items() if number > line}
    width = sum(map(bool, rows[line]))
    has_region_width = is_space_delimited and bool({width, width + 1} & widths)
    return has_region_width and float(rows[line + 1][id_column]) > 1


def _parse_names(words: Rows, is_space_delimited: bool) -> list[str]:
    """Join the words of each name, without the numeric columns and the comment that follow it."""
    fields = [
        row[:1] + list(takewhile(lambda word: not _TRAILING_COMMENT.match(word), row[1:]))
        for row in words.values()
    ]
    counts = [_count_numbers(row[:0:-1]) for row in fields]
    column_count = median_low(counts)
    if not is_space_delimited and column_count < _RGB_COLUMN_COUNT:  # the cell is only a name
        return [" ".join(row) for row in words.values()]
    if column_count not in (0, _RGBA_COLUMN_COUNT):
        complete = [row for row, count in zip(fields, counts, strict=True) if count >= column_count]
        column_count -= _has_numbered_names(
            [row[: len(row) - column_count + 1] for row in complete]
        )
    names = []
    for line, row, count in zip(words, fields, counts, strict=True):
        name = row[: len(row) - min(count, column_count)]
        if count < column_count and any(map(_NUMBER.fullmatch, name[1:])):
            raise ValueError(
                f"Line {line} of table has text where the other lines end in {column_count} "
                f"number(s): {' '.join(row)!r}. Complete the line, or start its comment with #."
            )
        names.append(" ".join(name))
    return names


def _count_numbers(cells: Iterable[str]) -> int:
    """Return the number of leading cells that are numbers."""
    return len(list(takewhile(_NUMBER.fullmatch, cells)))


def _has_numbered_names(fields: list[list[str]]) -> bool:
    """Return whether the last field is part of the names, as in 'Network 1', and not a code."""
    name_counts = Counter(tuple(row[:-1]) for row in fields)
    suffixes = [row[-1] for row in fields if name_counts[tuple(row[:-1])] > 1]
    return "1" in suffixes or len(name_counts) <= len(fields) / 2
