"""The rules by which an import statement names a module, and a module names a file."""

import ast

import pytest

from nox_tiers.usage.imports import ModuleTable, names_imported


@pytest.mark.parametrize(
    ("path", "statement", "expected"),
    [
        ("p/m.py", "import a.b", ("a", "a", "a.b")),
        ("p/m.py", "import a.b as c", ("c", "a.b", "a.b")),
        ("p/m.py", "from . import x", ("x", "p.x", "p.x")),
        ("p/q/__init__.py", "from .m import x as y", ("y", "p.q.m.x", "p.q.m.x")),
        ("p/q/m.py", "from ..m import *", ("*", "p.m.*", "p.m.*")),
    ],
)
def test_what_a_statement_binds_and_imports(path, statement, expected):
    assert list(names_imported(path, ast.parse(statement).body[0])) == [expected]


@pytest.mark.parametrize(
    ("imported", "loaded"),
    [
        ("engine.logging.log", ["src/engine/__init__.py", "src/engine/logging.py"]),
        ("logging", []),
        ("torch.nn", ["torch"]),
    ],
)
def test_an_import_loads_its_packages_and_python_s_own_modules_come_first(imported, loaded):
    modules = ModuleTable(["src/engine/__init__.py", "src/engine/logging.py"])
    assert modules.loaded_by(imported) == loaded
