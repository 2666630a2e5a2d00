"""The cells and the TSV of a report's tables."""

import io
import textwrap
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from neuro._atlas.regions import XYZ
from neuro._io.tables import write_tsv
from neuro._plotting.layout.colors import format_number
from neuro._report.pages import encode_base64, format_score
from neuro._spaces.base import BaseSpace

_MAX_DISPLAYED_ROWS = 2000
_MAX_CELL_LENGTH = 80
_LOCATION_KEYS = ("source_x", "target_x", "x")
_METRIC_NAMES = {
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUC",
    "r": "Pearson r",
    "r2": "R²",
    "mae": "Mean absolute error",
}


@dataclass(frozen=True)
class Column:
    heading: str
    is_number: bool = False
    order: str = ""  # "ascending" or "descending", if the table is sorted by this column


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""
    position: list[float] | None = None  # in mm; a click moves the viewers there


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    rows: list[list[Cell]]
    tsv: str  # in base 64
    note: str = ""


def create_agreement_table(correlations: pd.DataFrame) -> Table:
    names = [str(name) for name in correlations.index]
    # The columns are numbered, since five names would not fit on a phone's screen.
    columns = [Column("Pearson r"), *(Column(str(n + 1), True) for n in range(len(names)))]
    rows = []
    for count, (name, values) in enumerate(zip(names, correlations.to_numpy(), strict=True), 1):
        rows.append([Cell(f"{count}. {name}"), *(Cell(format_score(r)) for r in values)])
    exported = pd.DataFrame(correlations.to_numpy(), columns=names)
    exported.insert(0, "method", names, allow_duplicates=True)
    return Table(columns, rows, _encode_tsv(exported))


def create_metrics_table(metrics: pd.DataFrame) -> Table:
    headings = ("Estimate", "95% interval", "Baseline")
    columns = [Column("Held-out metric"), *(Column(heading, True) for heading in headings)]
    rows = []
    for name, row in metrics.iterrows():
        texts = row.map(_format_value if name == "mae" else format_score)  # in the target's units
        cells = texts["estimate"], f"{texts['ci_low']} to {texts['ci_high']}", texts["baseline"]
        rows.append([Cell(_METRIC_NAMES.get(str(name), str(name))), *map(Cell, cells)])
    return Table(columns, rows, _encode_tsv(metrics.rename_axis("metric").reset_index()))


def create_findings_table(space: BaseSpace, rows: pd.DataFrame, level: str | None) -> Table:
    """Format the result of ``make_findings_table``."""
    headings = get_location_headings(space)
    if level is not None and level != "region":
        headings = {level: level.capitalize(), "x": "Peak", "regions": "Regions"}
    if level is not None:
        headings["n_features"] = "Size"
    mean = "" if level is None else " (mean)"
    headings |= {"direction": "Direction", "effect": f"Partial\xa0r{mean}"}
    return create_table(space, rows, headings | {"importance": f"Importance{mean}"}, "p_fwe")


def create_table(
    space: BaseSpace, rows: pd.DataFrame, headings: dict[str, str], sort_column: str, note: str = ""
) -> Table:
    """Display the columns of ``rows`` that have ``headings``, and export all of them.

    A key such as "x" or "source_x" displays that location, with its names and coordinates.
    """
    rows = rows.reset_index(drop=rows.index.name is None or rows.index.name in rows)
    displayed = rows[:_MAX_DISPLAYED_ROWS]
    if len(displayed) < len(rows):
        note += f" The first {len(displayed):,} rows are shown, and the TSV has all {len(rows):,}."
    columns, cells = [], []
    for key, heading in (headings | {"p_fwe": "p\xa0(FWE)"}).items():
        if key in rows and key in _LOCATION_KEYS:
            columns.append(Column(heading))
            cells.append(_create_location_cells(space, displayed, key.removesuffix("x")))
        elif key in rows:
            order = ("ascending" if key == "p_fwe" else "descending") * (key == sort_column)
            columns.append(Column(heading, is_numeric_dtype(rows[key]), order))
            cells.append([Cell(_format_value(value)) for value in displayed[key].tolist()])
    return Table(columns, list(map(list, zip(*cells, strict=True))), _encode_tsv(rows), note)


def get_location_headings(space: BaseSpace) -> dict[str, str]:
    source, target = ("From", "To") if space.directed else ("Region", "Region")
    single = "Location" if space.atlas is None else "Region"
    return {"source_x": source, "target_x": target, "x": single}


def list_row_names(rows: pd.DataFrame) -> list[str]:
    """Return a short text that identifies each row of a table of locations."""
    prefixes = [key.removesuffix("x") for key in _LOCATION_KEYS if key in rows]
    names = [_format_names(rows, prefix) for prefix in prefixes]
    return list(map(" – ".join, zip(*names, strict=True)))


def _format_value(value: object) -> str:
    if not isinstance(value, int | float):
        return textwrap.shorten(str(value), _MAX_CELL_LENGTH, placeholder=" …")
    if np.isnan(value):
        return "n/a"
    return (
        f"{value:,.0f}" if isinstance(value, int) or 1000 <= value < 1e7 else format_number(value)
    )


def _format_coordinates(rows: pd.DataFrame, prefix: str) -> list[str]:
    points = np.rint(rows[[prefix + axis for axis in XYZ]].to_numpy(float)) + 0.0  # never -0
    texts = [f"{x:.0f},\xa0{y:.0f},\xa0{z:.0f}" if np.isfinite(x) else "" for x, y, z in points]
    return [text.replace("-", "−") for text in texts]


def _format_names(rows: pd.DataFrame, prefix: str) -> list[str]:
    """Return the name of each region, or else its CIFTI structure or its coordinates."""
    if prefix + "name" in rows:
        return list(map(str, rows[prefix + "name"]))
    if "structure" in rows:
        return [str(name).replace("_", " ").capitalize() for name in rows["structure"]]
    return _format_coordinates(rows, prefix)


def _create_location_cells(space: BaseSpace, rows: pd.DataFrame, prefix: str) -> list[Cell]:
    names, details = _format_names(rows, prefix), [[""] * len(rows)]
    if prefix + "full_name" in rows:
        details.append(list(map(str, rows[prefix + "full_name"])))
    if "vertex" in rows:
        details.append(["" if pd.isna(index) else f"vertex {index}" for index in rows["vertex"]])
    if (coordinates := _format_coordinates(rows, prefix)) != names:
        details.append([text and f"({text})" for text in coordinates])
    texts = [" ".join(filter(None, parts)) for parts in zip(*details, strict=True)]
    return list(map(Cell, names, texts, _compute_positions(space, rows, prefix)))


def _compute_positions(
    space: BaseSpace, rows: pd.DataFrame, prefix: str
) -> list[list[float] | None]:
    """Return each voxel's coordinates or a point in each region; None if no viewer shows it."""
    if not space.has_volume():
        return [None] * len(rows)
    if "feature" in rows:
        points = rows[XYZ].to_numpy(float)
    else:
        atlas = space.get_atlas()
        indices = atlas.regions.index.get_indexer(pd.Index(rows[prefix.rstrip("_") or "id"]))
        known = np.intersect1d(indices, np.flatnonzero(atlas.has_centroids()))
        nodes = np.full((len(atlas) + 1, 3), np.nan)  # the last row is for the index -1
        nodes[known] = atlas.compute_nodes(known)
        points = nodes[indices]
    return [point.tolist() if np.isfinite(point).all() else None for point in points.round(2)]


def _encode_tsv(table: pd.DataFrame) -> str:
    buffer = io.BytesIO()
    write_tsv(table, buffer)
    return encode_base64(buffer.getvalue())
