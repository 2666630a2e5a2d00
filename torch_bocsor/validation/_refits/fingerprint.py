"""Hash data, settings and code by content, so that equal objects match in another process.

A pickle does not serve: it holds memory addresses, line numbers and the order of sets, and refers
to a helper function by its name alone.
"""

import hashlib
import io
import random
import sys
import threading
from collections import ChainMap
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch

from torch_bocsor.validation._refits.references import (
    find_package_paths,
    get_function_scope,
    is_library,
    is_library_class,
)

_SCALAR_TYPES = (type(None), bool, int, float, complex, str, type(...), type(NotImplemented))
_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))
_CODE_FIELDS = (
    "co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_exceptiontable",
    "co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags",
)  # fmt: skip
_IGNORED_CLASS_ATTRIBUTES = {
    "__annotations__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl",
}  # fmt: skip
_CHUNK_SIZE = 2**20
_GLOBAL_GENERATORS = [vars(module)["random"].__self__ for module in (random, np.random)]
"""Each refit seeds them, so the state behind `from random import shuffle` is irrelevant."""


class Fingerprinter:
    """Computes digests, and caches those of the objects that many refits share."""

    def __init__(self) -> None:
        self._cache: dict[int, tuple[object, bytes]] = {}

    def compute_digest(self, value: object, *, is_shared: bool) -> str:
        """Return the hexadecimal SHA-256 digest of `value`.

        With `is_shared`, all that it refers to keeps its present digest in later calls. That saves
        time, and hides what the user's function changes as it runs, such as a list of losses.
        """
        memo = ChainMap(self._cache) if is_shared else ChainMap({}, self._cache)
        return _hash_object((sys.version_info[:2], np, torch, value), memo).hex()


def _hash_object(value: Any, memo: ChainMap[int, tuple[object, bytes]]) -> bytes:
    if type(value) in _SCALAR_TYPES:
        return hashlib.sha256(ascii(value).encode()).digest()
    if id(value) in memo:
        return memo[id(value)][1]
    # The memo keeps `value` alive, so that its id stays unique. A cycle finds this placeholder.
    digest = hashlib.sha256(type(value).__name__.encode() + b"\0")
    memo[id(value)] = value, digest.digest()
    if type(value) in (bytes, bytearray):
        digest.update(value)
    elif type(value) in (np.ndarray, np.memmap) and value.dtype.kind not in "OVT":
        digest.update(f"{value.dtype.str}{value.shape}".encode())
        rows = np.atleast_1d(value)
        step = _CHUNK_SIZE * len(rows) // max(rows.size, 1) + 1
        for start in range(0, len(rows), step):
            digest.update(rows[start : start + step].tobytes())
    elif type(value) in (set, frozenset):
        digest.update(b"".join(sorted(_hash_object(item, memo) for item in value)))
    else:
        for part in _decompose_object(value):
            digest.update(_hash_object(part, memo))
    memo[id(value)] = value, digest.digest()
    return digest.digest()


def _decompose_object(value: Any) -> Any:
    """Return the objects that determine how `value` behaves."""
    if type(value) in (list, tuple):
        return value
    if type(value) is dict:
        return [part for item in value.items() for part in item]
    if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
        data = dense.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return str(value.dtype), value.device.type, tuple(value.shape), value.requires_grad, data
    if type(value) in (np.ndarray, np.memmap):
        if value.dtype.names:  # the padding between fields holds arbitrary bytes
            return [{name: value[name] for name in value.dtype.names}]
        return value.shape, value.tolist()
    if isinstance(value, torch.jit.ScriptModule):
        return str(getattr(value, "inlined_graph", "")), value.state_dict()
    if isinstance(value, torch.nn.Module):  # one with a parametrization cannot be pickled
        return type(value), vars(value)
    if isinstance(value, TypeVar):  # cloudpickle gives it a random id
        return [value.__name__]
    if isinstance(value, _LOCK_TYPES) or any(value is item for item in _GLOBAL_GENERATORS):
        return []
    if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO):
        return [getattr(value, "name", None)]
    if isinstance(value, CodeType | FunctionType | ModuleType | type):
        return _decompose_code(value)
    return _reduce_object(value)


def _decompose_code(value: CodeType | FunctionType | ModuleType | type) -> Any:
    """Describe the user's code by its bytecode and references, and a library's by its version."""
    if isinstance(value, CodeType):
        return [getattr(value, field) for field in _CODE_FIELDS]
    if isinstance(value, ModuleType):
        if is_library(value.__name__):
            return value.__name__, _get_library_version(value.__name__)
        path = Path(getattr(value, "__file__", None) or "")
        return value.__name__, path.is_file() and path.read_bytes()
    if isinstance(value, type):
        if is_library_class(value):
            return value.__module__, value.__qualname__, _get_library_version(value.__module__)
        names = [name for name in vars(value) if name not in _IGNORED_CLASS_ATTRIBUTES]
        return value.__qualname__, value.__bases__, {name: vars(value)[name] for name in names}
    module_name = value.__globals__.get("__name__", "")
    parts: list[object] = [value.__code__]
    if is_library(module_name):
        parts += [module_name, _get_library_version(module_name)]
        module = sys.modules.get(value.__module__)
        if is_library(value.__module__) and getattr(module, value.__qualname__, None) is value:
            return [*parts, value.__module__, value.__qualname__]
    scope = get_function_scope(value)
    return [*parts, scope, value.__defaults__, value.__kwdefaults__, vars(value)]


def _reduce_object(value: Any) -> Any:
    """Return the constructor, arguments and state from which pickle would rebuild `value`."""
    reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
    try:
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception as error:
        raise TypeError(
            "`checkpoint_directory` must compare all that the function refers to with the earlier "
            f"run, but cannot read the state of a {type(value).__name__} ({error}). Create that "
            "object inside the function, or omit `checkpoint_directory`."
        ) from error
    if isinstance(reduced, str):  # a global name, as for a built-in or a function in `lru_cache`
        return reduced, getattr(value, "__module__", None), getattr(value, "__wrapped__", None)
    return *reduced[:3], *(list(items or ()) for items in reduced[3:5])


@cache
def _get_library_version(module_name: str) -> str:
    """Return the `__version__` of a module's package, or else a digest of its source files."""
    package = module_name.partition(".")[0]
    if package != module_name:
        return _get_library_version(package)
    if package in sys.stdlib_module_names:
        return ""
    if version := getattr(sys.modules.get(package), "__version__", None):
        return str(version)
    digest = hashlib.sha256()
    for path in find_package_paths(package):
        for source in [path] if path.is_file() else sorted(path.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()
