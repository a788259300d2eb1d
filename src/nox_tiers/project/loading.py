"""Importing the modules in sessions/, and making a Project of what they declare."""

from __future__ import annotations

import ast
import importlib
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from nox_tiers.errors import UserError
from nox_tiers.nox_python import with_packages_of_nox
from nox_tiers.project import checks
from nox_tiers.project import declarations as types
from nox_tiers.project.matrices import with_cells
from nox_tiers.project.mistakes import Declaration, Mistakes, recording
from nox_tiers.project.reading import Reader
from nox_tiers.project.specs import Origin, Project

D = TypeVar("D", bound=Declaration)
S = TypeVar("S")

_PACKAGE = "sessions"
_SESSION_KINDS = ("Tier", "Hardware", "Suite")
_HOW_TO_KEEP = "assign it to a name of its own, or add it to a list"
_FIRST_TIER = 'write this in sessions/tiers.py: `from nox_tiers import Tier`, `l2 = Tier("l2")`'


def load_project(root: Path, *, locking: bool = False) -> Project:
    """Import and check the sessions/ in `root`. Raise one UserError that lists every mistake.

    Pass `locking` for `nox -s lock`, which writes the constraints files, so they need not exist.
    """
    mistakes = Mistakes(root)
    reader = Reader(root, mistakes)
    project = _read(root, root, reader, mistakes)
    checks.check_cycles(project, mistakes)
    checks.check_suites(project, mistakes)
    checks.check_clusters(project, mistakes)
    checks.check_paths(root, reader.read, mistakes, locking=locking)
    mistakes.raise_any()
    if not project.tiers:
        raise UserError(f"{root / _PACKAGE} declares no Tier; {_FIRST_TIER}")
    return project


def load_other_version(root: Path, source: Path) -> Project:
    """Load the project in `root` with the sessions/ that is in `source`, such as an older copy.

    Paths are not checked, because that version may name files which no longer exist.
    """
    mistakes = Mistakes(source)
    project = _read(root, source, Reader(root, mistakes), mistakes)
    mistakes.raise_any()
    return project


def _read(root: Path, source: Path, reader: Reader, mistakes: Mistakes) -> Project:
    declarations, all_imported = _import_declarations(source, mistakes)
    origins: dict[tuple[str, str], Origin] = {}

    def by_name(kind: type[D], read: Callable[[D], S | None], key: str = "name") -> dict[str, S]:
        specs: dict[str, S] = {}
        # Tiers, hardware groups and suites all become sessions, so they share one set of names.
        rivals = _SESSION_KINDS if kind.__name__ in _SESSION_KINDS else (kind.__name__,)
        for declaration in declarations:
            if isinstance(declaration, kind) and (spec := read(declaration)):
                name = getattr(spec, key)
                for rival in (rival for rival in rivals if (rival, name) in origins):
                    owner = f"the {rival} at {mistakes.place(origins[rival, name])}"
                    mistakes.add(declaration, None, f"a duplicate of {owner}; rename one")
                specs.setdefault(name, spec)
                origins.setdefault((kind.__name__, name), declaration._origin)
        return specs

    def every(kind: type[D], read: Callable[[D], S | None]) -> tuple[S, ...]:
        specs = (read(declaration) for declaration in declarations if isinstance(declaration, kind))
        return tuple(filter(None, specs))

    project = Project(
        root,
        tiers=by_name(types.Tier, reader.tier),
        hardware=by_name(types.Hardware, reader.hardware),
        suites=by_name(types.Suite, reader.suite),
        models=by_name(types.Model, reader.model, "id"),
        environments=by_name(types.Environment, reader.environment),
        quarantines=every(types.Quarantine, reader.quarantine),
        allows=every(types.Allow, reader.allow),
        steps=every(types.Step, reader.step),
        history=next(iter(every(types.History, reader.history)), None),
        clusters=by_name(types.Cluster, reader.cluster),
        origins=origins,
    )
    project = with_cells(project, mistakes)
    if all_imported:  # Otherwise a name may be unknown only because its module failed to import.
        checks.check_names(project, reader.read, mistakes)
    return project


def _import_declarations(root: Path, mistakes: Mistakes) -> tuple[list[Declaration], bool]:
    """Return the module-level declarations in the order written, and whether all imports worked."""
    folder = root / _PACKAGE
    files = sorted(
        file
        for file in folder.rglob("*.py")
        if not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )
    variables: dict[str, Mapping[str, object]] = {}  # Each module's variables, by its file.
    with with_packages_of_nox(), _importable(root), recording() as written:
        for file in files:
            parts = file.relative_to(root).with_suffix("").parts
            try:
                module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            except (Exception, SystemExit) as error:
                mistakes.at(_origin_of(error, file), _explain(error))
            else:
                variables[str(file)] = vars(module)
    kept = set(_declarations_among(variables.values(), set()))
    for declaration in written:
        if id(declaration) in kept:
            continue
        if _is_never_assigned(declaration):
            mistakes.add(declaration, None, f"this would be ignored; {_HOW_TO_KEEP}")
        elif name := _variable_lost_by(declaration, variables.get(declaration._origin.file, {})):
            cause = f"this would be ignored, since {name} is assigned again"
            mistakes.add(declaration, None, f"{cause}; {_HOW_TO_KEEP}")
    all_imported = len(variables) == len(files)
    return [declaration for declaration in written if id(declaration) in kept], all_imported


def _is_never_assigned(declaration: Declaration) -> bool:
    """Return whether the declaration is a statement by itself, as in `Tier("l2")`."""
    file, number = declaration._origin
    line, call = linecache.getline(file, number), rf"(\w+\.)?{type(declaration).__name__}\("
    if re.match(call, line):
        return True
    is_part_of_suite = isinstance(declaration, types.Pytest | types.Command | types.Target)
    if is_part_of_suite or not re.match(call, line.lstrip()):
        return False
    # An indented call may be the body of a loop, or else only an item of a list.
    nodes = ast.walk(_parsed(file))
    return any(isinstance(node, ast.Expr) and node.lineno == number for node in nodes)


def _parsed(file: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(file)))


def _variable_lost_by(declaration: Declaration, variables: Mapping[str, object]) -> str | None:
    """Return the name of the variable through which this suite was lost by mistake, or None.

    A suite is lost if a loop or a copied line assigns another suite to the same variable, and its
    tests would then never run. It is no mistake if the suite is replaced on purpose, as under an
    `if`. Nor is it one if the module reads the variable between the two assignments, since it could
    have kept the suite then.
    """
    line = linecache.getline(*declaration._origin)
    assignment = re.match(r"\s*(\w+) *= *(\w+\.)?Suite\(", line)
    if not assignment or not isinstance(declaration, types.Suite):
        return None
    other = variables.get(assignment[1])
    if not isinstance(other, types.Suite) or other.name == declaration.name:
        return None
    is_in_loop = other._origin == declaration._origin
    is_copy = line == line.lstrip() and linecache.getline(*other._origin).startswith(assignment[0])
    if not (is_in_loop or is_copy):
        return None
    file, number = declaration._origin
    module = _parsed(file)
    _, next_number = other._origin
    meantime = _lines_of_loop(module, number) if is_in_loop else range(number + 1, next_number)
    return None if _reads(module, assignment[1], meantime) else assignment[1]


def _lines_of_loop(module: ast.Module, number: int) -> range:
    """Return the line numbers of the innermost loop around a line, or none if it is in no loop."""
    loops = (node for node in ast.walk(module) if isinstance(node, ast.For | ast.While))
    spans = (range(loop.lineno, (loop.body[-1].end_lineno or 0) + 1) for loop in loops)
    return min((span for span in spans if number in span), key=len, default=range(0))


def _reads(module: ast.Module, variable: str, lines: range) -> bool:
    names = (node for node in ast.walk(module) if isinstance(node, ast.Name))
    return any(
        name.id == variable and isinstance(name.ctx, ast.Load) and name.lineno in lines
        for name in names
    )


@contextmanager
def _importable(root: Path) -> Iterator[None]:
    """Let the modules import each other and the project, whatever else is called `sessions`."""
    for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
        del sys.modules[name]
    if not (root / _PACKAGE / "__init__.py").exists():
        package = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
        package.__path__ = [str(root / _PACKAGE)]
    importlib.invalidate_caches()
    linecache.checkcache()
    sys.path.insert(0, str(root))
    try:
        yield
    finally:
        sys.path.remove(str(root))


def _declarations_among(values: Iterable[object], seen: set[int]) -> Iterator[int]:
    """Yield the `id` of each declaration among the values, or inside their lists and dicts."""
    for value in values:
        if isinstance(value, Declaration):
            yield id(value)
        elif isinstance(value, list | tuple | set | frozenset | dict) and id(value) not in seen:
            seen.add(id(value))
            members = value.values() if isinstance(value, dict) else value
            yield from _declarations_among(members, seen)


def _origin_of(error: BaseException, file: Path) -> Origin:
    """Return the line in sessions/ that is to blame for an error in importing `file`."""
    if isinstance(error, SyntaxError) and error.filename:
        return Origin(error.filename, error.lineno or 1)
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(file.parent)]
    return Origin(ours[-1].filename, ours[-1].lineno or 1) if ours else Origin(str(file), 1)


def _explain(error: BaseException) -> str:
    cause = f"{type(error).__name__}: {error.msg if isinstance(error, SyntaxError) else error}"
    if isinstance(error, ModuleNotFoundError):
        return (
            f"{cause}; sessions/ runs in nox's own Python, so import it inside the function that "
            "needs it"
        )
    return f"{cause}; correct this line"
