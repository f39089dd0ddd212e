"""Each module imports only from its own layer and those below it."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import jaxcast

PACKAGE = Path(jaxcast.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))
LAYERS = [
    "_compat",
    "_jax",
    "_xla",
    "_formats",
    "reference",
    "_bits",
    "_backends",
    "_cast",
    "_jaxprs",
    "_scaled",
    "_layouts",
    "_diagnostics",
    "_trees",
    "_matmul",
    "_training",
    "_interp",
    "_passes",
    "_selfcheck",
    "_report _transform tree checkpoint optim",
    "__init__ __main__",
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names.split()}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports(path):
    own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for name in imported(path):
        if name.startswith("jaxcast."):
            assert HEIGHTS[name.split(".")[1]] <= HEIGHTS[own], name
    forbidden = r"jax\._src" if own in ("_jax", "_xla") else r"jax\.(_src|core|interpreters)\b"
    assert not re.search(forbidden, "\n".join([path.read_text(encoding="utf-8"), *imported(path)]))


def test_no_modules_import_one_another():
    """Imports for the type checker, and those inside functions, count too."""
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in SOURCES
    }

    def module_of(name):
        return name if name in modules else name.rpartition(".")[0]

    graph = {name: set(map(module_of, imported(path))) - {name} for name, path in modules.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= modules.keys()


def test_each_class_name_has_one_meaning():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in SOURCES)
    classes = (node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    names = [node.name.lstrip("_") for node in classes]
    assert {name for name in names if names.count(name) > 1} == set()
