"""Alignment of labelled data with an atlas's regions. Only sequential labels are positional."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pandas as pd

from neuro._atlas.regions import SCHAEFER_PREFIX, get_unique_names
from neuro._geometry.hemispheres import UNASSIGNED, generate_lateralized_names
from neuro._io.label_table import ID_COLUMNS, normalize_column_name
from neuro._messages import format_list

_MAX_SEPARATOR_LENGTH = 5  # between the two names of an edge, as in 'A <-> B'


def find_region_indices(labels: pd.Index, regions: pd.DataFrame) -> np.ndarray:
    """Return the index of the region that each label names, or -1.

    All labels are read in one naming convention: the one that matches most of them. The table's
    names and ids take precedence, so that a column of homotopic regions cannot override them.
    """
    codes, distinct = pd.factorize(labels, use_na_sentinel=False)
    if pd.api.types.is_integer_dtype(distinct):
        return regions.index.get_indexer(distinct)[codes]
    texts = [str(label) for label in distinct.tolist()]
    by_id = _look_up_labels(texts, regions.index.astype(str).tolist(), _normalize_id)
    if pd.api.types.is_numeric_dtype(distinct):
        return by_id[codes]
    by_name = _look_up_labels(texts, get_unique_names(regions).tolist(), _normalize_name)
    best = max(by_name, by_id, key=_count_matches)
    if _count_matches(best) == len(texts):
        return best[codes]

    by_alias = [_look_up_labels(texts, *aliases) for aliases in _generate_aliases(regions)]
    if len({tuple(indices) for indices in by_alias if _count_matches(indices) == len(texts)}) > 1:
        raise ValueError(
            f"Labels such as {texts[0]!r} are in several columns of atlas.regions, for "
            "different regions. Use the names in atlas.regions['name']."
        )
    return max([best, *by_alias], key=_count_matches)[codes]


def _generate_aliases(regions: pd.DataFrame) -> Iterator[tuple[list[str], Callable[[str], str]]]:
    """Yield each alternative naming of the regions, with its normalisation function."""
    yield regions["name"].tolist(), _keep_alphanumerics  # R and MATLAB replace punctuation
    yield regions["name"].replace(SCHAEFER_PREFIX, "", regex=True).tolist(), _keep_alphanumerics
    for names in generate_lateralized_names(regions):
        yield names, _keep_alphanumerics
    for column in regions.columns.drop("name"):
        names = regions[column].astype(str)
        if pd.to_numeric(names, errors="coerce").isna().all():  # numbers always denote ids
            # XCP-D's label_7network names only the cortex; other regions keep their names.
            yield names.mask(names == UNASSIGNED, regions["name"]).tolist(), _fold_case


def _look_up_labels(
    labels: list[str], names: Iterable[object], normalize: Callable[[str], str]
) -> np.ndarray:
    indices: dict[str, int] = {}
    for index, name in enumerate(names):
        key = normalize(str(name))
        indices[key] = -1 if key in indices else index  # a duplicate name is ambiguous
    return np.array([indices.get(normalize(label), -1) for label in labels], np.intp)


def _count_matches(indices: np.ndarray) -> int:
    return int((indices >= 0).sum())


def _normalize_id(label: str) -> str:
    return label.strip().removeprefix("#").removesuffix(".0")  # AFNI writes #2001


def _normalize_name(label: str) -> str:
    return unicodedata.normalize("NFC", label).strip()


def _keep_alphanumerics(label: str) -> str:
    return re.sub(r"[\W_]+", "", _normalize_name(label))


def _fold_case(label: str) -> str:
    return re.sub(r"[\W_]+", "_", _normalize_name(label).replace(" _", "_")).casefold()


def is_sequential_index(labels: pd.Index) -> bool:
    """Return whether labels only number their positions, as 0, 1, 2 or 'f1', 'f2', 'f3' do."""
    if isinstance(labels, pd.RangeIndex):
        return labels.step == 1 and labels.start in (0, 1)
    numbers = _parse_permuted_sequence(labels)
    return numbers is not None and bool((np.diff(numbers) == 1).all())


def _parse_permuted_sequence(labels: pd.Index) -> np.ndarray | None:
    """Return the numbers of labels that count from 0 or 1 after one prefix, in any order."""
    if isinstance(labels, pd.MultiIndex) or labels.empty:
        return None
    parts = labels.astype(str).str.extract(r"^(\D*)([0-9]+)$")
    if parts[1].isna().any() or parts[0].nunique() > 1:
        return None
    numbers = parts[1].astype(float).to_numpy()
    is_complete = numbers.min() in (0, 1) and (np.diff(np.sort(numbers)) == 1).all()
    return numbers if is_complete else None


def check_positional_labels(labels: pd.Index, argument: str, hint: str) -> None:
    """Raise ValueError for labels that are not sequential, since their order is unknown."""
    if not is_sequential_index(labels):
        raise ValueError(
            f"The labels of {argument} ({format_list(labels[:3])}, ...) do not identify the "
            f"features, and they may have been sorted. {_get_error_hint(labels, hint)}"
        )


def _get_error_hint(labels: pd.Index, default: str) -> str:
    """Suggest dropping the labels only where they cannot be region names."""
    if _parse_permuted_sequence(labels) is not None:
        return "If they number the features, sort by that number, and then pass .to_numpy()."
    if all(re.fullmatch("[a-z]", str(label)) for label in labels):
        return "If the values are already in feature order, pass them with .to_numpy()."
    return default


def get_region_order(labels: pd.Index, regions: pd.DataFrame, argument: str) -> np.ndarray:
    """Return the index in ``labels`` of each region."""
    if isinstance(labels, pd.MultiIndex):
        raise ValueError(
            f"{argument} must have one level of region names or label ids; got {labels.nlevels}."
        )
    indices = find_region_indices(labels, regions)
    if np.array_equal(np.sort(indices), np.arange(len(regions))):
        return np.argsort(indices)
    is_matched = indices >= 0
    are_numbers = labels.astype(str).str.fullmatch("#?[0-9]+").all()
    has_region_names = labels.isin(regions["name"]).any() if are_numbers else is_matched.any()
    if is_sequential_index(labels) and not has_region_names:
        # Numbers from 0 are not ids, whatever their column's name, since 0 is the background.
        has_id_name = normalize_column_name(labels.name) in ID_COLUMNS
        if has_id_name and is_matched.any() and str(labels[0]) == "1":
            raise ValueError(
                f"The column {labels.name!r} of {argument} has the ids 1 to {len(labels)}, and the "
                f"atlas has {format_list(regions.index, 5)}. Use the atlas's ids; if the values "
                "are already in its order, pass them without that column."
            )
        return np.arange(len(labels))

    errors = {
        "unknown or ambiguous": labels[~is_matched],
        "repeated": labels[is_matched & pd.Index(indices).duplicated()],
        "missing": get_unique_names(regions).delete(indices[is_matched]),
    }
    details = [f"{kind}: {format_list(names, 5)}" for kind, names in errors.items() if len(names)]
    if is_matched.all() and len(set(indices)) == len(indices):
        hint = "Keep only these regions in the atlas, with atlas.subset."
    else:
        hint = (
            "Load the atlas with the table that defines these labels, such as a pipeline's "
            "dseg.tsv, or add them to atlas.regions as a column."
        )
    raise ValueError(
        f"The {len(labels)} labels of {argument} are not the names or ids of the atlas's "
        f"{len(regions)} regions ({'; '.join(details)}). "
        + (hint if has_region_names else _get_error_hint(labels, hint))
    )


def get_matrix_order(
    index: pd.Index, columns: pd.Index, regions: pd.DataFrame, argument: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the column of each region in a labelled matrix."""
    column_order = get_region_order(columns, regions, argument)
    row_order = column_order if index is columns else get_region_order(index, regions, argument)
    is_reordered = not np.array_equal(row_order, column_order)
    if is_reordered and index.name is None and is_sequential_index(index):
        if index[0] != 0:
            raise ValueError(
                f"The rows of {argument} are numbered, and its columns are named in another order. "
                "If the rows follow the columns, set frame.index = frame.columns."
            )
        row_order = column_order  # a CSV with a header and no row labels
    return row_order, column_order


def get_edge_order(
    labels: pd.Index, regions: pd.DataFrame, directed: bool, diagonal: bool, argument: str
) -> np.ndarray | None:
    """Return the index in ``labels`` of each matrix entry, or None if they are not region pairs.

    The result is (regions, regions), with -1 on a missing diagonal. For undirected edges, the
    labels may list one triangle, in either orientation, or both.
    """
    pairs = _parse_region_pairs(labels, regions)
    if pairs is None:
        return None
    n = len(regions)
    endpoints = pairs.get_level_values(0).append(pairs.get_level_values(1))
    indices = find_region_indices(endpoints, regions)
    order = np.full((n, n), -1)
    order[*indices.reshape(2, -1)] = np.arange(len(pairs))

    is_listed = order >= 0
    off_diagonal = ~np.eye(n, dtype=bool)
    is_triangle = not directed and (is_listed != is_listed.T)[off_diagonal].all()
    has_edges = is_triangle or is_listed[off_diagonal].all()
    has_diagonal = not diagonal or is_listed.diagonal().all()
    is_unique = (indices >= 0).all() and is_listed.sum() == len(pairs)
    if not (is_unique and has_edges and has_diagonal):
        edge_count = n * (n - 1) // (1 if directed else 2) + n * diagonal
        unknown = endpoints[indices < 0].unique()
        raise ValueError(
            f"The {len(pairs):,} pairs that label {argument} must name each of the {edge_count:,} "
            "edges once, by region names or label ids."
            + (f" Unknown or ambiguous: {format_list(unknown, 5)}." if len(unknown) else "")
        )
    return np.where(is_listed, order, order.T)


def _parse_region_pairs(labels: pd.Index, regions: pd.DataFrame) -> pd.MultiIndex | None:
    """Convert labels that name two regions each to (source, target); return None for others."""
    if labels.nlevels == 2:
        first, second = (str(name).lower() for name in labels.names)
        is_reversed = first.startswith("target") or second.startswith(("source", "from"))
        return labels.swaplevel() if is_reversed else labels
    if labels.nlevels > 2 or labels.empty or pd.api.types.is_numeric_dtype(labels):
        return None
    if all(isinstance(label, tuple) and len(label) == 2 for label in labels):
        return pd.MultiIndex.from_tuples(labels)
    return _split_joined_names(labels.astype(str), list(get_unique_names(regions)))


def _split_joined_names(labels: pd.Index, names: list[str]) -> pd.MultiIndex | None:
    """Split labels such as 'A8m_L-A8m_R', whose names may contain the separator."""
    example = labels[0]
    prefixes = [name for name in names if example.startswith(name)]
    suffixes = [name for name in names if example.endswith(name)]
    for separator in {example[len(first) : -len(last)] for first in prefixes for last in suffixes}:
        is_left_arrow = "<" in separator and ">" not in separator  # it would reverse every edge
        if is_left_arrow or not 0 < len(separator) <= _MAX_SEPARATOR_LENGTH:
            continue
        pairs = pd.MultiIndex.from_product([names, names])
        joined = pd.Series(range(len(pairs)), index=[separator.join(pair) for pair in pairs])
        matches = joined[~joined.index.duplicated(keep=False)].reindex(labels)
        if matches.notna().all():
            return pairs[matches.to_numpy(int)]
    return None
