"""A study's file: a ZIP archive of one JSON document and the NumPy arrays that it refers to."""

import json
import os
from dataclasses import fields, is_dataclass
from io import BytesIO
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import pandas as pd
import torch

from torch_bocsor._utils.files import replace_atomically

FILE_NAME = "study.zip"
FORMAT_VERSION = 1

_FORMAT_NAME = "torch-bocsor study"
_DOCUMENT_NAME = "study.json"


def write_archive(record: object, directory: Path, overwrite: bool) -> Path:
    """Write the dataclass `record` to a temporary file, and then rename that."""
    path = directory / FILE_NAME
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Pass `overwrite=True`, or another directory.")
    directory.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        with ZipFile(file, "w") as archive:
            encoder = _Encoder(archive)
            document = {"format": _FORMAT_NAME, "version": FORMAT_VERSION}
            document |= {"study": encoder.encode(record), "indexes": encoder.index_nodes}
            archive.writestr(_DOCUMENT_NAME, json.dumps(document))
        file.flush()
        os.fsync(file.fileno())
    return path


def read_archive(path: Path, record_types: list[type]) -> Any:
    """Return the record in `path`, which may hold only dataclasses of `record_types`."""
    with path.open("rb") as file:
        try:
            with ZipFile(file) as archive:
                document = json.loads(archive.read(_DOCUMENT_NAME))
                if document["format"] != _FORMAT_NAME:
                    raise ValueError(f"its format is {document['format']!r}")
                if document["version"] <= FORMAT_VERSION:
                    decoder = _Decoder(archive, record_types, document["indexes"])
                    return decoder.decode(document["study"])
        except MemoryError:
            raise
        except Exception as error:  # a damaged byte may surface in zipfile, json, NumPy or pandas
            raise ValueError(
                f"{path} is damaged, or was not written by `Study.save` "
                f"({type(error).__name__}: {error}). Copy it again, or rerun the study."
            ) from error
    raise ValueError(
        f"{path} has format version {document['version']}, but this release reads up to "
        f"{FORMAT_VERSION}. Upgrade torch-bocsor."
    )


class _Encoder:
    """Converts a value to JSON. What JSON lacks becomes an object with one key, the type."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._indexes: list[pd.Index] = []
        self.index_nodes: list[object] = []
        """Each distinct index, since all maps have the same feature names."""

    def encode(self, value: Any) -> object:
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, list):
            return list(map(self.encode, value))
        if isinstance(value, pd.Index):
            return {"index": self._register_index(value)}
        if isinstance(value, np.ndarray) and value.dtype != object:
            name = f"{len(self._archive.filelist)}.npy"
            with self._archive.open(name, "w", force_zip64=True) as file:
                np.save(file, value, allow_pickle=False)
            return {"array": name}
        if parts := _decompose_value(value):
            return {parts[0]: self.encode(list(parts[1:]))}
        return str(value)  # a label such as a date or a path

    def _register_index(self, index: pd.Index) -> int:
        for position, other in enumerate(self._indexes):
            if index.identical(other) and index.dtype == other.dtype:
                return position
        levels = [_get_values(index.get_level_values(level)) for level in range(index.nlevels)]
        self.index_nodes.append(self.encode([levels, list(index.names)]))
        self._indexes.append(index)
        return len(self._indexes) - 1


def _decompose_value(value: Any) -> tuple | None:
    """Return the name of the type of `value`, followed by the arguments of its constructor."""
    if isinstance(value, tuple):
        return "tuple", *value
    if isinstance(value, dict):
        return "dict", list(value), list(value.values())
    if isinstance(value, np.ndarray):
        return "objects", *value
    if isinstance(value, torch.Tensor):
        return "tensor", value.numpy(force=True)
    if isinstance(value, pd.Categorical):
        return "categorical", list(value.categories), value.codes, value.ordered
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return "pandas_array", value.to_numpy(object, na_value=None).tolist(), str(value.dtype)
    if isinstance(value, pd.Series):
        return "series", _get_values(value), value.index, value.name
    if isinstance(value, pd.DataFrame):
        if value.dtypes.nunique() == 1:  # such as (folds, features) maps
            return "matrix", value.to_numpy(), value.index, value.columns, value.attrs
        columns = [_get_values(column) for _, column in value.items()]
        return "table", columns, value.index, value.columns, value.attrs
    if is_dataclass(value):
        names = [item.name for item in fields(value) if not item.metadata.get("is_transient")]
        return type(value).__name__, {name: getattr(value, name) for name in names}
    return None


def _get_values(data: pd.Index | pd.Series) -> object:
    return data.to_numpy() if isinstance(data.dtype, np.dtype) else data.array


class _Decoder:
    def __init__(self, archive: ZipFile, record_types: list[type], index_nodes: list) -> None:
        self._archive = archive
        self._record_types = {cls.__name__: cls for cls in record_types}
        self._indexes = [_create_index(*self.decode(node)) for node in index_nodes]

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return list(map(self.decode, node))
        if not isinstance(node, dict):
            return node
        [(kind, content)] = node.items()
        if kind == "index":
            return self._indexes[content]
        if kind == "array":  # only a read of the whole member verifies its checksum
            return np.load(BytesIO(self._archive.read(content)), allow_pickle=False)
        arguments = self.decode(content)
        if kind in self._record_types:
            return self._record_types[kind](**arguments[0])
        return _CONSTRUCTORS[kind](*arguments)


def _create_index(levels: list, names: list) -> pd.Index:
    if len(levels) > 1:
        return pd.MultiIndex.from_arrays(levels, names=names)
    return pd.Index(levels[0], levels[0].dtype, name=names[0], tupleize_cols=False)


def _create_frame(values: Any, index: pd.Index, columns: pd.Index, attrs: dict) -> pd.DataFrame:
    frame = pd.DataFrame(dict(enumerate(values)) if isinstance(values, list) else values)
    frame.index, frame.columns, frame.attrs = index, columns, attrs
    return frame


_CONSTRUCTORS: dict[str, Any] = {
    "tuple": lambda *items: items,
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "objects": lambda *items: np.fromiter(items, object, len(items)),
    "tensor": torch.from_numpy,
    "categorical": lambda names, codes, ordered: pd.Categorical.from_codes(codes, names, ordered),
    "pandas_array": pd.array,
    "series": lambda values, index, name: pd.Series(values, index, values.dtype, name),
    "matrix": _create_frame,
    "table": _create_frame,
}
