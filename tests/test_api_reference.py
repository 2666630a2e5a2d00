"""Every public object has an entry in the API reference, and a complete docstring."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

pytest.importorskip("numpydoc")

from numpydoc.docscrape import NumpyDocString
from numpydoc.validate import validate

from docs.reference import INTERNAL_MEMBERS, skip_member

# No extended summary or See Also section is required, and a summary starts on the first line.
IGNORED_CHECKS = {"ES01", "SA01", "GL01"}


def read_entries():
    """Map each name that api.md lists to whether its page omits the constructor."""
    page = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
    entries = {}
    for section in page.split(".. currentmodule:: ")[1:]:
        module = section.split()[0]
        for table in section.split(".. autosummary::")[1:]:
            for name in re.findall(r"^   (\w+)$", table, re.MULTILINE):
                entries[f"{module}.{name}"] = "result.rst" in table
    return entries


ENTRIES = read_entries()
CLASSES = [name for name in ENTRIES if inspect.isclass(resolve_name(name))]
MEMBERS = [
    f"{name}.{key}"
    for name in CLASSES
    for key, member in inspect.getmembers(resolve_name(name))
    if not skip_member(None, "class", key, member)
]


def parse_docstring(name):
    return NumpyDocString(inspect.getdoc(resolve_name(name)))


@pytest.mark.parametrize("module", ["torch_bocsor", "torch_bocsor.validation", "neuro"])
def test_every_exported_name_has_entry(module):
    documented = [resolve_name(name) for name in ENTRIES]
    package = import_module(module)
    assert [name for name in package.__all__ if getattr(package, name) not in documented] == []


@pytest.mark.parametrize("name", CLASSES)
def test_every_public_method_has_entry(name):
    expected = {
        key
        for base in resolve_name(name).__mro__
        if base.__module__.startswith(("torch_bocsor", "neuro"))
        for key, member in vars(base).items()
        if key[0] != "_" and (inspect.isroutine(member) or isinstance(member, property))
    }
    shown = {member.rpartition(".")[2] for member in MEMBERS if member.startswith(f"{name}.")}
    assert shown == expected - INTERNAL_MEMBERS - {"set"}  # Matplotlib adds `set` to subclasses.


def test_internal_members_exist():
    classes = [resolve_name(name) for name in CLASSES]
    assert {key for cls in classes for key in [*dir(cls), *cls.__annotations__]} >= INTERNAL_MEMBERS


@pytest.mark.parametrize("name", [*ENTRIES, *MEMBERS])
def test_docstring_passes_numpydoc_validation(name):
    ignored = set(IGNORED_CHECKS)
    if name in MEMBERS:
        ignored.add("EX01")  # The page has the example of its class.
    elif ENTRIES[name]:
        ignored.add("PR01")  # Users do not call the constructor.
    assert [error for error in validate(name)["errors"] if error[0] not in ignored] == []


@pytest.mark.parametrize("name", [*ENTRIES, *MEMBERS])
def test_parameters_have_own_entry_and_true_default(name):
    for entry in parse_docstring(name)["Parameters"]:
        default = inspect.signature(resolve_name(name)).parameters[entry.name.lstrip("*")].default
        expected = {None: "optional", inspect.Parameter.empty: ""}.get(default)
        if expected is None:
            expected = f"default={default!r}".replace("'", '"')
        assert "".join(re.findall(r"optional$|default=.*", entry.type)) == expected, entry.name


@pytest.mark.parametrize("name", [n for n in CLASSES if dataclasses.is_dataclass(resolve_name(n))])
def test_attributes_section_lists_every_field(name):
    fields = [field.name for field in dataclasses.fields(resolve_name(name))]
    expected = [field for field in fields if field[0] != "_" and field not in INTERNAL_MEMBERS]
    assert [entry.name for entry in parse_docstring(name)["Attributes"]] == expected
