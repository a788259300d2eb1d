"""The `nox-tiers` console command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from nox_tiers.ci.github import setup
from nox_tiers.ci.importing import conversion, modules, ordering, summary
from nox_tiers.ci.importing.documents import read_documents
from nox_tiers.ci.importing.verifying import verify
from nox_tiers.cli.init import starter
from nox_tiers.cli.init.noxfiles import Noxfile, read_noxfile
from nox_tiers.cli.init.package import keep_sessions_out
from nox_tiers.cli.init.requirements import find_requirements
from nox_tiers.errors import BAD_INPUT, UserError
from nox_tiers.project.loading import load_project
from nox_tiers.terminal_text import printable, show

_INTERRUPTED = 130  # This is the shell's exit status for Ctrl-C.


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.verify and not options.from_buildkite:
        parser.error("--verify compares with a pipeline; add --from-buildkite PATH")
    sys.dont_write_bytecode = True  # Loading sessions/ should not leave a __pycache__ there.
    try:
        return _init(Path.cwd(), options)
    except UserError as error:
        problem = str(error)
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}; check the path and its permissions"
    except KeyboardInterrupt:
        return _INTERRUPTED
    print(printable(f"nox-tiers: {problem}"), file=sys.stderr)
    return BAD_INPUT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nox-tiers", description="Set a project up. Everything else is a Nox session: see `nox -l`."
    )
    init = parser.add_subparsers(required=True, dest="command").add_parser(
        "init",
        help="write sessions/ in the current folder",
        description="Write sessions/ in the current folder. Nothing is overwritten.",
    )
    init.add_argument(
        "--from-buildkite",
        metavar="PATH",
        type=Path,
        nargs="+",
        action="extend",
        help="pipeline files, or folders of them, to import; nothing in them is run",
    )
    init.add_argument(
        "--verify",
        action="store_true",
        help="compare the tests that the old lines and the new suites collect",
    )
    init.add_argument(
        "--github",
        action="store_true",
        help=f"also write {setup.WORKFLOW}; sessions/ may exist already",
    )
    return parser


def _init(root: Path, options: argparse.Namespace) -> int:
    status = 0
    if options.github:
        setup.workflow_file(root)  # If this refuses, it must do so before anything is written.
    if options.from_buildkite:
        status = _import(root, options.from_buildkite, verifying=options.verify)
    elif not options.github or not _has_declarations(root):
        _write_starter(root)
    elif not (noxfile := read_noxfile(root)).registers:
        show(noxfile.register())
    if options.github:
        show(printable(f"\n{setup.write_workflow(load_project(root), read_noxfile(root).prefix)}"))
    return status


def _write_starter(root: Path) -> None:
    noxfile = read_noxfile(root)
    tests, needs = starter.Tests(root), find_requirements(root)
    _write(root, starter.modules_for(tests, needs, noxfile), noxfile)
    show(printable(tests.describe()))
    if needs.are_stated:
        show("They run in an environment of their own, which the first run installs.")
    show(f"\nNext:\n  nox -s {noxfile.prefix}l2")


def _import(root: Path, paths: Sequence[Path], *, verifying: bool) -> int:
    noxfile = read_noxfile(root)
    pipeline = ordering.pipeline_of(read_documents(paths))
    imported = conversion.convert(pipeline, root, noxfile.taken_names)
    if verifying and _has_declarations(root):
        show("sessions/ exists, so nothing is written; it is compared as it stands.")
    else:
        show(summary.describe(imported))
        _write(root, modules.modules_for(imported), noxfile)
        show(summary.next_steps(noxfile.prefix, verified=verifying))
    return verify(imported, load_project(root)) if verifying else 0


def _has_declarations(root: Path) -> bool:
    return any((root / "sessions").rglob("*.py"))


def _write(root: Path, texts: Mapping[str, str], noxfile: Noxfile) -> None:
    if _has_declarations(root):
        raise UserError(
            "sessions/ already contains Python files, so nothing was written; "
            "edit them, or move the folder away to start again"
        )
    (root / "sessions").mkdir(exist_ok=True)
    for name, text in texts.items():
        with (root / "sessions" / name).open("x", encoding="utf-8") as file:
            file.write(text)
    show(f"Wrote {', '.join(f'sessions/{name}' for name in texts)}.")
    # Load them before the noxfile does, so that a mistake cannot break the user's own sessions.
    load_project(root)
    show(noxfile.register())
    if done := keep_sessions_out(root):
        show(printable(done))
