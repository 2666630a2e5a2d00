"""The reader for delimited text, its interpretation as a numeric table, and the TSV writer."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd

from neuro._io.images import translate_read_errors

_DELIMITERS = "\t;,"  # by precedence, since a comma may also be a decimal separator
_BLANK_CHARACTERS = _DELIMITERS + ' "'  # all that a row of empty cells contains
_MAX_TITLE_LINES = 100
_MIN_SORTED_IDS = 8  # fewer integers of data may be in ascending order by chance
_NUMBER = re.compile(r"(?i)[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf")
_DELIMITER_AFTER_NUMBER = re.compile(
    r"""[ \t;,"']*[-+]?\d[-+.\deE]*"?"""
    r"( *[\t;]"
    r"| *,(?!\d)"  # not a decimal comma
    r"| (?! *,|.{0,80}[\t;,]-?\d+\.\d))"  # not the space in a row label such as '1 Visual'
)
_DECIMAL_COMMA = re.compile(r"\d,(\d{1,2}|\d{4,})(?!\d)|(?<!\d)0,\d")  # 1,234 may be a thousand
_MISSING_VALUES = ["", "n/a", "NA", "NaN", "nan", "-nan"]
_INDEX_COLUMN_NAMES = ("", "node", "unnamed: 0")
_FORMULA = re.compile(r"\s*[-=+@]")


class TextTable:
    """The lines of a UTF-8 table with their delimiter: a tab, semicolon, comma or whitespace.

    Parameters
    ----------
    path : Path
    is_header : callable, optional
        Recognises the cells of a header with known column names, which settles the delimiter.
    """

    def __init__(self, path: Path, is_header: Callable[[list[str]], bool] | None = None) -> None:
        self.path = path
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise self._create_format_error(error) from error
        if "\0" in text:
            raise self._create_format_error("it contains NUL bytes")
        self.lines = text.split("\n")
        self.delimiter = _detect_delimiter(self.lines, is_header)
        if self.delimiter == " ":
            self.lines = [line.replace("\t", " ").rstrip(" ") for line in self.lines]

    def split_line(self, line: str, delimiter: str | None = None) -> list[str]:
        reader = csv.reader([line], delimiter=delimiter or self.delimiter, skipinitialspace=True)
        return [cell.strip() for cell in next(reader)]

    def parse_lines(self, lines: list[str], **options: object) -> pd.DataFrame:
        """Parse some of the lines with ``pandas.read_csv``, which also receives ``options``."""
        try:
            return pd.read_csv(
                io.StringIO("\n".join(lines)),
                sep=self.delimiter,
                header=None,
                skipinitialspace=True,
                keep_default_na=False,
                **options,
            )
        except pd.errors.ParserError as error:
            raise self._create_format_error(error) from error

    def _create_format_error(self, cause: object) -> ValueError:
        return ValueError(
            f"{self.path} is not a table in UTF-8 text ({cause}). Save it as 'CSV UTF-8'."
        )


def _detect_delimiter(lines: list[str], is_header: Callable[[list[str]], bool] | None) -> str:
    """Return the delimiter of a recognised header, or else that of the majority of the lines."""
    if is_header is not None:
        for line in lines[:_MAX_TITLE_LINES]:
            for delimiter in _DELIMITERS:  # a title such as 'Region name list' splits at spaces
                if is_header(line.split(delimiter)):
                    return delimiter
    votes: Counter[str] = Counter()
    for line in lines:
        # What follows a leading number is more reliable than punctuation within a name.
        if match := _DELIMITER_AFTER_NUMBER.match(line):
            votes[match[1][-1]] += 2
        elif line.strip(_BLANK_CHARACTERS) and not line.lstrip().startswith("#"):
            votes.update([delimiter for delimiter in _DELIMITERS if delimiter in line][:1])
    return max(_DELIMITERS + " ", key=votes.__getitem__) if votes else " "


def read_numeric_table(path: Path) -> pd.DataFrame:
    """Read rows of numbers, with their header and their column of row labels if they have any."""
    return parse_numeric_table(TextTable(path))


def parse_numeric_table(table: TextTable) -> pd.DataFrame:
    """Parse as ``read_numeric_table`` does. ``attrs["comments"]`` has the leading comments."""
    path = table.path
    lines = {
        number: line for number, line in enumerate(table.lines, 1) if line.strip(_BLANK_CHARACTERS)
    }
    uncommented = [number for number, line in lines.items() if not line.startswith("#")]
    if len(uncommented) < 2:
        raise ValueError(f"{path} is not a table of numbers: it has {len(uncommented)} line(s).")
    first = uncommented[0]
    comments = [lines.pop(number).lstrip("# ") for number in list(lines) if number < first]
    middle = uncommented[len(uncommented) // 2]  # a line of data, despite any header or footer
    if table.delimiter != "," and _DECIMAL_COMMA.search(lines[middle]):
        lines = {number: re.sub(r"(?<=\d),(?=\d)", ".", line) for number, line in lines.items()}
    data_cells = table.split_line(lines[middle])
    width = len(data_cells)
    # A row of data may start with #, as in #N/A. Such a line of another width is a comment.
    lines = {
        number: line
        for number, line in lines.items()
        if not line.startswith("#") or len(table.split_line(line.lstrip("# "))) == width
    }

    header = _split_header(table, lines[first], width)
    if _is_numeric_table_header(header, data_cells):
        del lines[first]
        header = [""] * (len(header) == width - 1) + header  # R omits the index's name
    else:  # AFNI and numpy.savetxt write the header as a comment
        candidates = (_split_header(table, comment, width) for comment in reversed(comments))
        header = next((cells for cells in candidates if len(cells) == width), [])
    _check_column_counts(table, lines, len(header or table.split_line(lines[first])))

    frame = table.parse_lines(list(lines.values()), na_values=_MISSING_VALUES, low_memory=False)
    frame.index = pd.Index(lines)
    # In a matrix, pandas writes a row of NaN as delimiters alone, like a spreadsheet's empty row.
    empty_rows = [
        number
        for number, line in enumerate(table.lines, 1)
        if not line.strip(_BLANK_CHARACTERS) and line.count(table.delimiter) == width - 1
    ]
    if empty_rows and len(frame) + len(empty_rows) == width and all(header):
        frame = frame.reindex(frame.index.union(empty_rows))
    elif not any(header[-1:]) and frame.iloc[:, -1].isna().all():  # each line ends in a delimiter
        frame, header = frame.iloc[:, :-1], header[:-1]
    row_labels = None
    if header:
        frame.columns = pd.Index(map(_normalize_column_label, header))
        if header[0].lower() in _INDEX_COLUMN_NAMES or has_row_label_column(frame):
            frame, row_labels = frame.iloc[:, 1:], pd.Index(frame.iloc[:, 0], name="rows")
    _check_numeric_cells(frame, path)
    values = frame.to_numpy(float)
    _check_thousands_points(values, path)
    frame = pd.DataFrame(values, row_labels, frame.columns if header else None)
    frame.attrs["comments"] = comments
    return frame


def create_region_labels(labels: pd.Index) -> pd.Index:
    """Name an index of integers "id", for a format in which they are label ids, never positions."""
    return labels.astype(int).rename("id") if labels.str.isdecimal().all() else labels


def has_row_label_column(frame: pd.DataFrame) -> bool:
    """Return whether the first column of a matrix lists the names of its other columns."""
    names = frame.iloc[:, 0].astype(str).str.strip()
    return set(names) == set(frame.columns[1:].astype(str).str.strip())


def _split_header(table: TextTable, line: str, width: int) -> list[str]:
    """Split at whichever delimiter gives ``width`` cells: numpy.savetxt takes any header text."""
    splits = [table.split_line(line, delimiter) for delimiter in _DELIMITERS + " "]
    return next((cells for cells in splits if len(cells) == width), table.split_line(line))


def _normalize_column_label(label: str) -> str:
    """Write the label id 1 plainly, which AFNI writes as #1 and numpy.savetxt as 1.0e+00."""
    number = label.removeprefix("#")
    if number.isdecimal():
        return number
    return str(int(float(label))) if "." in label and _parse_number(label) % 1 == 0 else label


def _is_numeric_table_header(cells: list[str], data_cells: list[str]) -> bool:
    """Return whether ``cells`` are text, or distinct integers that can only be label ids."""
    present = [cell for cell in cells if cell not in _MISSING_VALUES]
    text_count = sum(not _NUMBER.fullmatch(cell) for cell in present)
    if text_count > len(present) / 2:
        return True
    ids = [_parse_number(cell) for cell in present[text_count:]]  # after any name of the index
    if len(set(ids)) < max(len(ids), 2) or not all(label % 1 == 0 for label in ids):
        return False
    data = np.array([_parse_number(cell) for cell in data_cells])
    is_sequential = ids[0] in (0, 1) and (np.diff(ids) == 1).all()
    is_sorted = len(ids) >= _MIN_SORTED_IDS and ids == sorted(ids) and (data[1:] < data[:-1]).any()
    has_fractional_data = (np.abs(np.modf(data)[0]) > 0).any()
    return bool(is_sequential or is_sorted or text_count or not cells[0] or has_fractional_data)


def _parse_number(cell: str) -> float:
    return float(cell) if _NUMBER.fullmatch(cell) else np.nan


def _check_column_counts(table: TextTable, lines: dict[int, str], expected: int) -> None:
    """Reject short lines too, which pandas would pad with NaN."""
    for number, line in lines.items():
        count = len(line.split()) if table.delimiter == " " else line.count(table.delimiter) + 1
        if count != expected and len(table.split_line(line)) != expected:  # quotes hide delimiters
            raise ValueError(
                f"Line {number} of {table.path} has {count} cells, and its first line {expected}. "
                "Delete any title or note; if the file is truncated, copy it again."
            )


def _check_numeric_cells(frame: pd.DataFrame, path: Path) -> None:
    """Reject text in a frame whose index has the line numbers."""
    for _, column in frame.select_dtypes(exclude="number").items():
        invalid = pd.to_numeric(column, errors="coerce").isna() & column.notna()
        if invalid.any():
            row = int(invalid.argmax())
            raise ValueError(
                f"Line {frame.index[row]} of {path} has {column.iloc[row]!r} where a number "
                "is expected. Keep only a header and plain numbers, such as -1234.5."
            )


def _check_thousands_points(values: np.ndarray, path: Path) -> None:
    """Reject a column such as 980, 1.012, 997, whose points can only separate thousands."""
    is_hundreds = (values >= 100) & (values < 1000) & (values == np.floor(values))
    is_thousands = (values > 1) & (values < 10) & (values != np.floor(values))
    is_mixed = is_hundreds.any(0) & is_thousands.any(0) & (is_hundreds | is_thousands).all(0)
    if is_mixed.any():
        raise ValueError(
            f"{path} has {values[is_thousands & is_mixed][0]:.3f} among integers such as "
            f"{values[is_hundreds & is_mixed][0]:.0f}. Save it without thousands separators."
        )


def write_tsv(table: pd.DataFrame, path: Path | BinaryIO) -> None:
    table = table.reset_index(drop=True)
    for column in table.select_dtypes(exclude="number"):
        codes, cells = pd.factorize(table[column], use_na_sentinel=False)
        table[column] = np.array([_escape_formula(cell) for cell in cells], object)[codes]
    table = table.rename(columns=_escape_formula)
    table.to_csv(path, sep="\t", index=False, na_rep="n/a", lineterminator="\n")


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if _FORMULA.match(str(cell)) else cell


def read_saved_tsv(path: Path, columns: list[str]) -> pd.DataFrame:
    """Read a table from ``write_tsv`` that has ``columns``, preserving names such as n/a or 007."""
    content = path.read_bytes()
    with translate_read_errors(path, ValueError):
        if not content.endswith((b"\n", b"\r")):
            raise ValueError("its last line has no line ending")
        table = pd.read_csv(
            io.BytesIO(content),
            sep="\t",
            dtype={"name": str, "importance": str},
            na_values="n/a",
            keep_default_na=False,
        )
        if missing := {*columns, "importance"} - set(table.columns):
            raise ValueError(f"it has no tab-separated columns named {sorted(missing)}")
        table["importance"] = table["importance"].map(float)  # older pandas may lose the last digit
    table = table.fillna({"name": "n/a"})  # a name is never missing
    return table.replace(f"^'(?={_FORMULA.pattern})", "", regex=True)
