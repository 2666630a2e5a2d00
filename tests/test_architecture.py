"""Imports have no cycles, and the architecture page names every directory."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = pytest.mark.parametrize("package", ["torch_bocsor", "neuro"])


def list_imports(path):
    """Yield every module that a file imports, inside functions and type-checking blocks too."""
    directory = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            base = directory[: len(directory) + 1 - node.level] if node.level else ()
            module = (*base, *filter(None, (node.module or "").split(".")))
            yield module
            yield from ((*module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)


def map_module_imports(package):
    return {
        path.relative_to(ROOT).with_suffix("").parts: set(list_imports(path))
        for path in (ROOT / package).rglob("*.py")
    }


@PACKAGES
def test_no_import_cycles(package):
    files = map_module_imports(package)
    directories = {}
    for file, used in files.items():
        others = {module[1] for module in used if module[0] == package and module[1:]}
        directories.setdefault(file[1], set()).update(others - {file[1]})
    assert max(map(len, directories.values())) > 3
    for graph in files, directories:
        graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("neuro", {"torch", "torch_bocsor"}),
        ("torch_bocsor", {"neuro", "unittest"}),
        ("benchmarks", {"tests"}),
    ],
)
def test_no_forbidden_imports(package, forbidden):
    assert (
        not {module[0] for used in map_module_imports(package).values() for module in used}
        & forbidden
    )


@PACKAGES
def test_architecture_page_lists_directories(package):
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    named = set(re.findall(r"(\w+)/", page))
    assert {directory for file in map_module_imports(package) for directory in file[1:-1]} <= named
