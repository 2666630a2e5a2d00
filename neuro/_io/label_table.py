"""The ids, names and groupings of a label table, from text, an Excel workbook or a DataFrame."""

import os
import re
import unicodedata
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from neuro._io.lookup_table import (
    INTEGER,
    Rows,
    is_comment,
    parse_lookup_table,
    parse_workbench_list,
)
from neuro._io.tables import TextTable
from neuro._messages import format_list

TableLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame

ID_COLUMNS = (
    "index", "id", "label", "label_id", "roi", "roi_id", "roi_label", "region_id", "value",
    "number", "roi_number", "parcel_id",
)  # fmt: skip
NAME_COLUMNS = (
    "name", "label_name", "region_name", "roi_name", "label", "region", "roi", "structure",
)  # fmt: skip
BACKGROUND_NAME = (
    r"(?i)\W*|0|.*(background|unknown|unlabell?ed|unassigned|undefined|medial.?wall|outside).*"
    r"|bg|none|null|n/?a|nan|empty|air|(clear|no).?label"
)
_KNOWN_COLUMNS = {name.replace("_", ""): name for name in ID_COLUMNS + NAME_COLUMNS}
_OPTIONAL_COLUMNS = ("x", "y", "z", "r", "a", "s", "hemisphere", "network", "lobe")
_COORDINATE_COLUMN = re.compile(r"(?:mni_?)?([xyz])(?:_?mni|_?\(mm\))?")
_TEXT_ESCAPE = re.compile(r"'(?=[-=+@]|[0-9]+$)")  # marks a spreadsheet cell as text


def read_label_table(table: TableLike) -> pd.DataFrame:
    """Return a table of strings indexed by label id, with a ``name`` column.

    The names are empty if the table has none. A row with id 0 is dropped if its name denotes
    the background.
    """
    cells, is_space_delimited = _read_cells(table)
    normalized = ([_normalize_cell(cell) for cell in row] for row in cells)
    rows = {line: row for line, row in enumerate(normalized, 1) if any(row)}
    header_line = next((line for line, row in rows.items() if _is_header(row)), None)
    if header_line is None:
        frame = _parse_table_without_header(rows, is_space_delimited)
    else:
        frame = _parse_table_with_header(rows, header_line)
    for line, text in frame["id"].items():
        if not INTEGER.fullmatch(text):
            raise ValueError(
                f"Line {line} of table has {text!r} where a label id is expected. Ids are "
                "integers with no separators; delete any line that is not a region."
            )
    frame["id"] = frame["id"].astype(float).astype("int64")
    is_background = (frame["id"] == 0) & frame["name"].str.fullmatch(BACKGROUND_NAME)
    return frame[~is_background].set_index("id")


def normalize_column_name(name: object) -> str:
    """Convert a column name to lower case, with underscores between its words."""
    text = re.sub(r"[\s_.-]+", "_", str(name).strip(' \t"').lower())
    return _KNOWN_COLUMNS.get(text.replace("_", ""), text)  # ROIid, regionName


def _normalize_cell(cell: object) -> str:
    text = unicodedata.normalize("NFC", str(cell))  # macOS may store accents decomposed
    text = text.replace("\xa0", " ").strip()
    return text[1:] if _TEXT_ESCAPE.match(text) else text


def _is_header(cells: Sequence[object]) -> bool:
    if any(str(cell).strip(' \t"').isdigit() for cell in cells):
        return False
    names = [normalize_column_name(cell) for cell in cells]
    key_count = sum(name in ID_COLUMNS + NAME_COLUMNS for name in names)
    has_optional = any(name in _OPTIONAL_COLUMNS for name in _rename_coordinates(names))
    has_known_names = key_count > 1 or (has_optional and any(name in ID_COLUMNS for name in names))
    return has_known_names and (names[0] == "#" or not names[0].startswith("#"))  # not a comment


def _rename_coordinates(header: list[str]) -> list[str]:
    """Rename columns such as ``mni_x``, or ``r``, ``a`` and ``s``, to ``x``, ``y`` and ``z``."""
    axes = {name: match[1] for name in header if (match := _COORDINATE_COLUMN.fullmatch(name))}
    if not axes and set("ras") <= set(header):
        axes = dict(zip("ras", "xyz", strict=True))
    return [axes.get(name, name) for name in header] if len(axes) == 3 else header


def _read_cells(table: TableLike) -> tuple[list[list[object]], bool]:
    """Return the rows of cells, including any header, and whether they were split at spaces."""
    if isinstance(table, pd.DataFrame):
        numeric = set(map(normalize_column_name, table.select_dtypes("number"))) - {"value"}
        has_ids = any(
            name in ("id", "index") or (name in ID_COLUMNS and name in numeric)
            for name in map(normalize_column_name, table.columns)
        )
        if table.index.name is not None or not (has_ids or 0 in table.index):
            table = table.reset_index(allow_duplicates=True)  # the index holds the ids
        body = table.astype(object).mask(table.isna(), "").to_numpy().tolist()
        return [list(table.columns), *body], False
    if not isinstance(table, str | os.PathLike):
        raise TypeError(
            f"table must be a path, or a DataFrame with ids and names; got {type(table).__name__}. "
            "Names are matched to the volume by id, never by position."
        )
    path = Path(table)
    if path.suffix.lower() == ".xlsx":
        if path.is_file() and not zipfile.is_zipfile(path):
            raise ValueError(f"{path} is not an Excel workbook. Save it again, or as 'CSV UTF-8'.")
        workbook = pd.read_excel(path, None, header=None, dtype=object, keep_default_na=False)
        sheets = [sheet.to_numpy().tolist() for sheet in workbook.values()]
        return next((sheet for sheet in sheets if any(map(_is_header, sheet))), sheets[0]), False

    text = TextTable(path, _is_header)
    if workbench_rows := parse_workbench_list(text.lines):
        return workbench_rows, False
    lines, is_space_delimited = text.lines, text.delimiter == " "
    if is_space_delimited:  # a comment could be taken for a header, or contain unpaired quotes
        lines = ["" if is_comment(line) else line for line in lines]
    # Titles and notes make the rows ragged, so every row is padded to the maximum width. Only the
    # Python engine rejects misplaced quotes, which would otherwise merge two regions into one.
    columns = range(max(line.count(text.delimiter) for line in lines) + 1)
    frame = text.parse_lines(
        ["", *lines], names=columns, dtype=object, skip_blank_lines=False, engine="python"
    )
    rows = frame.to_numpy()[1:].tolist()  # with a blank first line, pandas infers no index
    return [[cell for cell in row if isinstance(cell, str)] for row in rows], is_space_delimited


def _parse_table_with_header(rows: Rows, header_line: int) -> pd.DataFrame:
    header = _rename_coordinates([normalize_column_name(cell) for cell in rows[header_line]])
    columns = [name for name in header if name]
    starts_with_ids = header[0] in ID_COLUMNS and header[0] not in NAME_COLUMNS
    records = {}
    for line, row in rows.items():
        # A row that starts with a colour such as #ff0000 has its id in a later column.
        has_later_id = not starts_with_ids and any(map(INTEGER.fullmatch, row[1:]))
        if row == rows[header_line] or (is_comment(row[0]) and not has_later_id):
            continue
        if line < header_line:
            has_id = any(
                name in ID_COLUMNS and INTEGER.fullmatch(cell)
                for name, cell in zip(header, row, strict=False)
            )
            if has_id and sum(map(bool, row)) > 1:
                raise ValueError(
                    f"Line {line} of table has a label id, but precedes the header in line "
                    f"{header_line}. Move the header to the top, or delete what is not a region."
                )
            continue
        if any(row[len(header) :]):
            raise ValueError(
                f"Line {line} of table has more cells than the header: {row}. "
                "Quote any name that contains the delimiter."
            )
        records[line] = (row + [""] * len(header))[: len(header)]
    if not records:
        raise ValueError(f"table has the header {columns} and no regions below it.")
    if len(set(columns)) < len(columns):
        raise ValueError(f"table has duplicate column names, in {columns}. Rename one.")

    frame = pd.DataFrame(list(records.values()), list(records), header)[columns]
    id_columns = _find_id_columns(frame)
    name = next((key for key in NAME_COLUMNS if key in frame and key not in id_columns), None)
    others = [key for key in columns if key not in (*id_columns, name, "id")]
    may_be_names = (
        key not in _OPTIONAL_COLUMNS and frame[key].nunique() > len(frame) / 2 for key in others
    )
    if name is None and any(may_be_names):
        raise ValueError(f"table has no column of names among {columns}. Rename one to 'name'.")
    keys = pd.DataFrame({"id": frame[id_columns[0]], "name": frame[name] if name else ""})
    return keys.join(frame[others])


def _find_id_columns(frame: pd.DataFrame) -> list[str]:
    candidates = [key for key in ID_COLUMNS if key in frame]
    columns = [key for key in candidates if frame[key].str.match(r"[-0-9., ]+$").mean() > 0.5]
    if not columns:
        raise ValueError(
            f"table has no column of integer label ids among {list(frame.columns)}. "
            "Rename the column that contains the volume's values to 'index'."
        )
    columns = [key for key in columns if frame[key].is_unique] or columns
    if any(not frame[key].equals(frame[columns[0]]) for key in columns):
        raise ValueError(
            f"The columns {columns} of table could each be the label ids, and they differ. "
            "Keep the one that contains the volume's values, and delete or rename the others."
        )
    return columns


def _parse_table_without_header(rows: Rows, is_space_delimited: bool) -> pd.DataFrame:
    """Parse the lines from the first with an id, unless an unrecognised header precedes it."""
    rows = {line: row for line, row in rows.items() if not is_comment(row[0])}
    previous: list[str] = []
    for line, row in rows.items():
        cells = list(filter(None, row))
        if len(cells) > 1 and INTEGER.fullmatch(cells[0]):
            has_known_name = set(map(normalize_column_name, previous)) & {
                *ID_COLUMNS,
                *NAME_COLUMNS,
            }
            if len(previous) == len(cells) or has_known_name:
                break
            return parse_lookup_table(rows, line, is_space_delimited)
        previous = cells
    raise ValueError(
        f"table must have a column of label ids (named {format_list(ID_COLUMNS, 4)}) and a column "
        "of names (named name, label or region), or no header and an id and a name on each line; "
        f"it starts with {next(iter(rows.values()), 'nothing')}."
    )
