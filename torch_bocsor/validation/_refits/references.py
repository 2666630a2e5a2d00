"""Find what the user's code refers to: closure variables, globals, helpers and their objects."""

import dis
import gc
import io
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torch_bocsor._estimators import EstimatorFunction

_OWN_PACKAGES = {"torch_bocsor", "neuro"}
_HEAP_TYPE_FLAG = 1 << 9
_STATELESS_TYPES = (str, bytes, int, type(None), CodeType)
_OPAQUE_TYPES = (Tensor, np.ndarray, ModuleType, FrameType, logging.Logger, io.IOBase)


class ObjectNode(NamedTuple):
    """An object, and what it referred to when it was found."""

    value: Any
    variable: str | None
    """The variable of the user's code through which it was reached."""
    referent_ids: list[int]


def find_reachable_objects(root: object) -> dict[int, ObjectNode]:
    """Return `root` and all that it refers to, by id, without entering the globals of libraries."""
    nodes: dict[int, ObjectNode] = {}
    queue: list[tuple[str | None, object]] = [(None, root)]
    for variable, value in queue:  # breadth first, so that the nearest variable names an object
        if id(value) not in nodes:
            referents = _list_referents(value)
            nodes[id(value)] = ObjectNode(value, variable, [id(item) for _, item in referents])
            queue += [(name or variable, item) for name, item in referents]
    return nodes


def _list_referents(value: Any) -> list[tuple[str | None, object]]:
    # `isinstance` would run the `__class__` property of a proxy.
    value_type = type(value)
    named: dict[str, object] = {}
    if issubclass(value_type, _OPAQUE_TYPES):
        unnamed = []
    elif value_type is FunctionType:
        named = get_function_scope(value)
        unnamed = [value.__defaults__, value.__kwdefaults__, vars(value)]
    elif issubclass(value_type, type):
        unnamed = [] if is_library_class(value) else [*value.__bases__, *vars(value).values()]
    elif issubclass(value_type, EstimatorFunction):
        unnamed = [value.estimator]  # the rest is derived from it
    elif value_type is dict:  # from Python 3.13, `gc` lists nothing for an instance's dict
        unnamed = [*value, *value.values()]
    else:
        unnamed = _list_instance_referents(value)
    referents = [*named.items(), *((None, item) for item in unnamed)]
    return [pair for pair in referents if not issubclass(type(pair[1]), _STATELESS_TYPES)]


def _list_instance_referents(value: object) -> list[object]:
    """Return the instance's dict, if it has one, and whatever else it refers to."""
    with suppress(AttributeError, TypeError):
        # Python creates this dict on first access, which would later look like a change.
        attributes = object.__getattribute__(value, "__dict__")
        if type(attributes) is dict:
            # From Python 3.13, `gc` lists the values of the attributes instead of their dict.
            listed_ids = {id(attributes), *map(id, attributes.values())}
            others = [item for item in gc.get_referents(value) if id(item) not in listed_ids]
            return [attributes, *others]
    return gc.get_referents(value)


def get_function_scope(function: FunctionType) -> dict[str, object]:
    """Return a function's closure variables and, for the user's code, its globals and imports.

    The attributes that it takes from the user's modules are included, as `module.attribute`.
    """
    code, namespace = function.__code__, function.__globals__
    scope: dict[str, object] = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that is not assigned yet
            scope[name] = cell.cell_contents
    if is_library(namespace.get("__name__")):
        return scope
    names = list_code_names(code)
    scope |= {name: namespace[name] for name in names.globals if name in namespace}
    for name in names.imports:
        with suppress(ImportError):
            name = resolve_name(name, namespace.get("__package__"))
            if not is_library(name):
                scope[name] = import_module(name)
    modules = [value for value in scope.values() if isinstance(value, ModuleType)]
    for module in modules:
        for name in () if is_library(module.__name__) else names.attributes:
            if name in vars(module):
                scope[f"{module.__name__}.{name}"] = value = vars(module)[name]
                if isinstance(value, ModuleType) and value not in modules:
                    modules.append(value)
    return scope


class CodeNames(NamedTuple):
    """The names that a function and its nested functions use, in order of appearance."""

    globals: list[str]
    imports: list[str]
    attributes: list[str]


@lru_cache(maxsize=1024)
def list_code_names(code: CodeType) -> CodeNames:
    names = CodeNames([], [], [])
    instructions = list(_iterate_instructions(code))
    for index, item in enumerate(instructions):
        if item.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.globals.append(item.argval)
        elif item.opname == "IMPORT_NAME":  # preceded by its level and its list of names
            names.imports.append("." * instructions[index - 2].argval + item.argval)
        elif item.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            names.attributes.append(item.argval)
    return names


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def is_library_class(cls: type) -> bool:
    """Return whether `cls` is compiled or belongs to an installed package."""
    # A class that `exec` defines in an empty namespace claims the module "builtins".
    is_compiled = not cls.__flags__ & _HEAP_TYPE_FLAG
    return is_compiled or (cls.__module__ != "builtins" and is_library(cls.__module__))


@cache
def is_library(module_name: str | None) -> bool:
    """Return whether a module is installed, as opposed to the user's script, notebook or helper."""
    package = (module_name or "__main__").partition(".")[0]
    if package in _OWN_PACKAGES or package in sys.stdlib_module_names:
        return True
    directories = {part for path in find_package_paths(package) for part in path.parts}
    return package != "__main__" and bool(directories & {"site-packages", "dist-packages"})


def find_package_paths(package: str) -> list[Path]:
    """Return the directories of a top-level package, or the file of a module, without importing."""
    with suppress(ImportError, ValueError):
        if spec := find_spec(package):
            return list(map(Path, spec.submodule_search_locations or filter(None, [spec.origin])))
    return []
