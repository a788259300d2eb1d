"""Reads a project's packaging files without running them, and keeps sessions/ out of its build."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nox_tiers.host.environments.installed import canonical
from nox_tiers.host.environments.pyproject import table
from nox_tiers.project.pytest_settings import read_section


class Package:
    """The packaging files in a project's folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._setup_py: list[ast.AST] = []
        with suppress(OSError, SyntaxError, ValueError):  # pip will say what is wrong with it.
            self._setup_py = list(ast.walk(ast.parse((root / "setup.py").read_bytes())))

    def section(self, name: str, file: str = "pyproject.toml") -> dict[str, Any]:
        path = self.root / file
        return dict(read_section(path, name) or {}) if path.is_file() else {}

    @property
    def is_installable(self) -> bool:
        return bool(self.name or self.section("project")) or (self.root / "setup.py").is_file()

    @property
    def name(self) -> str:
        """The canonical name, or "" if only running setup.py would tell."""
        tables = [self.section("project"), self.section("tool.poetry")]
        names = [table.get("name") for table in (*tables, self.section("metadata", "setup.cfg"))]
        names += [
            node.value for node in self._given_to_setup("name") if isinstance(node, ast.Constant)
        ]
        return canonical(str(next(filter(None, names), "")))

    @property
    def groups(self) -> dict[str, Any]:
        """The requirements of each dependency group."""
        return self.section("dependency-groups")

    @property
    def poetry_groups(self) -> dict[str, list[str]]:
        """The names of the packages in each of Poetry's own groups, which pip cannot read.

        A package that has more than a version is left out, since it may not be from the index.
        """
        poetry = self.section("tool.poetry")
        if poetry.get("package-mode") is False:  # pip cannot install its main dependencies.
            return {}
        groups = {
            name: table(poetry, "group", name, "dependencies") for name in table(poetry, "group")
        }
        groups["dev"] = table(poetry, "dev-dependencies") | groups.get("dev", {})
        return {
            group: [name for name, version in listed.items() if isinstance(version, str)]
            for group, listed in groups.items()
            if listed
        }

    @property
    def extras(self) -> dict[str, Any]:
        """The requirements of each extra, where they are known."""
        return {
            **dict.fromkeys(_keys_in(self._given_to_setup("extras_require"))),
            **self.section("options.extras_require", "setup.cfg"),
            **self.section("tool.poetry.extras"),
            **self.section("tool.setuptools.dynamic.optional-dependencies"),
            **self.section("project.optional-dependencies"),
        }

    @property
    def lets_setuptools_search(self) -> bool:
        """Whether setuptools builds it, and takes whatever lies in the top folder for its code."""
        backend = self.section("build-system").get("build-backend", "setuptools")
        if not self.is_installable or not str(backend).startswith("setuptools"):
            return False
        keys = [*self.section("tool.setuptools"), *self.section("options", "setup.cfg")]
        settings = set(map(canonical, keys))
        return not (self.root / "src").is_dir() and not any(
            canonical(name) in settings or self._given_to_setup(name)
            for name in ("packages", "py_modules", "package_dir")
        )

    def _given_to_setup(self, argument: str) -> list[ast.AST]:
        """Return all nodes of setup.py that may make up the value of one of setup()'s arguments.

        Those are the value's own, and those of the statements that define the names in it.
        """
        nodes = list(self._values_of(argument))
        followed = set()
        for node in nodes:  # The list grows while it is read.
            nodes += ast.iter_child_nodes(node)
            if isinstance(node, ast.Name) and node.id not in followed:
                followed.add(node.id)
                nodes += (other for other in self._setup_py if node.id in _names_set_by(other))
        return nodes

    def _values_of(self, argument: str) -> Iterator[ast.AST]:
        """Yield what setup() is given, directly or by way of a dictionary of its arguments."""
        for node in self._setup_py:
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("setup", "dict")):
                yield from (given.value for given in node.keywords if given.arg == argument)
            elif isinstance(node, ast.Dict):
                pairs = zip(node.keys, node.values, strict=True)
                yield from (value for key, value in pairs if getattr(key, "value", "") == argument)


def keep_sessions_out(root: Path) -> str | None:
    """Name the project's code in pyproject.toml if that is needed, and say what was done.

    If a project does not list its code, setuptools searches the top folder for it. It would now
    find sessions/ too, and then refuse to build a package, or build sessions/ in place of a module.
    """
    package = Package(root)
    is_built = package.section("build-system") or package.section("tool.uv").get("package")
    if ((root / "uv.lock").exists() and not is_built) or not package.lets_setuptools_search:
        return None
    # Only code that is named after the project is surely what setuptools has found so far.
    all_folders = {file.parent.name for file in root.glob("*/__init__.py")} - {"sessions", "tests"}
    folders = [folder for folder in all_folders if canonical(folder) == package.name]
    modules = [file.stem for file in root.glob("*.py") if canonical(file.stem) == package.name]
    if folders:
        patterns = json.dumps([folders[0], f"{folders[0]}.*"], ensure_ascii=False)
        lines = f"[tool.setuptools.packages.find]\ninclude = {patterns}\n"
    elif modules and not all_folders and not package.section("tool.setuptools"):
        lines = f"[tool.setuptools]\npy-modules = {json.dumps(modules)}\n"
    else:
        lines = ""
    cause = "setuptools would take sessions/ for a part of your package"
    if not lines or not package.section("project"):
        return f"{cause}; list your code in its `packages` or `py_modules` setting."
    file = root / "pyproject.toml"
    with file.open("a", newline="\r\n" if b"\r\n" in file.read_bytes() else "\n") as opened:
        opened.write(f"\n# Without this, {cause}.\n{lines}")
    return f"Added these lines to pyproject.toml; otherwise {cause}.\n{lines.rstrip()}"


def _names_set_by(node: ast.AST) -> list[str]:
    match node:
        case ast.FunctionDef(name=name):
            return [name]
        case ast.Assign(targets=targets):
            return [ast.unparse(target).partition("[")[0] for target in targets]
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.AugAssign(target=ast.Name(id=name)):
            return [name]
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="update")):
            return [name]
    return []


def _keys_in(nodes: list[ast.AST]) -> Iterator[str]:
    """Yield the keys in `{"key": ...}`, `dict(key=...)` and `extras["key"] = ...`."""
    for node in nodes:
        match node:
            case ast.Dict(keys=keys):
                yield from (str(key.value) for key in keys if isinstance(key, ast.Constant))
            case ast.keyword(arg=str(key)):
                yield key
            case ast.Subscript(slice=ast.Constant(value=str(key)), ctx=ast.Store()):
                yield key
