"""Registering the Nox sessions, and turning what they return or raise into nox's exit status.

`nox -l` runs only this module, so whatever only a running session needs is imported later.
"""

from __future__ import annotations

import atexit
import importlib
import logging
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import nox
import nox._options
import nox.command
import nox.registry

from nox_tiers.ci.breakdown import Breakdown, names_a_service
from nox_tiers.ci.host_folders import hand_back
from nox_tiers.cli import TOOLS
from nox_tiers.cli.arguments import Call, HelpShown, before_separator, value_given
from nox_tiers.errors import BAD_INPUT, RETRY_ELSEWHERE, MachineFault, UserError
from nox_tiers.plan.fit import describe_group
from nox_tiers.project.loading import load_project
from nox_tiers.project.specs import Project, SuiteSpec, TierSpec
from nox_tiers.units import show_duration
from nox_tiers.wording import listing


class _Entry(NamedTuple):
    """A session to register."""

    kind: str  # This is "Tier", "Hardware", "Suite" or "tool".
    name: str
    description: str


def register_sessions(prefix: str) -> None:
    root = Path.cwd()  # nox has already moved to the noxfile's folder.
    breakdown = _watch_for_breakdown(prefix)
    atexit.register(hand_back, root)
    ours: set[str] = set()

    def refuse(message: str) -> NoReturn:
        _print_error(message, breakdown)
        _record_refusals(root, prefix, ours, UserError(message))
        sys.exit(BAD_INPUT)

    try:
        project = load_project(root, locking=_is_asked_for(f"{prefix}lock"))
        entries = list(_entries(project))
        ours.update(prefix + entry.name for entry in entries)
        _check_clashes(project, entries, prefix)
        # Check for --python now. nox would filter our sessions out for it, so they would never get
        # to refuse it themselves.
        asked = _command_line()
        if asked and not asked.list_sessions and ours.intersection(asked.sessions or ()):
            _refuse_python_options(asked, project, prefix)
    except UserError as error:
        refuse(str(error))
    # nox looks for uv before each session, even one that needs no environment.
    logging.getLogger("nox").addFilter(lambda record: record.msg != "uv binary not found.")
    # nox prints every library's debug messages, and fsspec has one for each file that it opens.
    logging.getLogger("fsspec").setLevel(logging.WARNING)
    for entry in entries:
        function = _session_function(project, entry, prefix, breakdown, refuse)
        function.__doc__ = " ".join(entry.description.split())
        nox.session(name=prefix + entry.name, venv_backend="none", default=False)(function)
    _guard_names(ours, refuse)


def _is_asked_for(session: str) -> bool:
    """Guess from the command line whether a session will run. nox says so only later."""
    words = [*before_separator(sys.argv[1:]), *os.environ.get("NOXSESSION", "").split(",")]
    return any(word in (session, f"-s{session}") or word.endswith(f"={session}") for word in words)


def _command_line() -> Any:
    """Return nox's parsed options, or None if the noxfile is not being read for a call of nox."""
    # During a shell's tab completion, parsing would load the noxfile again, without end.
    if "user_nox_module" not in sys.modules or "_ARGCOMPLETE" in os.environ:
        return None
    return nox._options.options.parse_args()  # nox has no public way to say this yet.


def _refuse_python_options(flags: Any, project: Project, prefix: str) -> None:
    """Refuse nox's options that choose a Python, such as --force-python.

    nox would show that Python in its output, but the tests would still run in their Environment's.
    """
    for option in ("force_python", "extra_python", "python"):
        if versions := getattr(flags, f"{option}s"):
            cells = [prefix + suite.name for suite in project.suites.values() if suite.cell_of]
            if cells:
                remedy = f"give `nox -s` a cell of a matrix instead: {listing(cells, most=5)}"
            else:
                remedy = (
                    f'declare Environment("NAME", python="{versions[0]}"), and give it to a '
                    "suite's environment="
                )
            raise UserError(
                f"--{option.replace('_', '-')} cannot be used with the sessions of nox-tiers, "
                f"since each Environment has its own Python; {remedy}"
            )


def _watch_for_breakdown(prefix: str) -> Breakdown | None:
    """Return a guard if this call is to write a build's pipeline or verdict.

    The guard fails the build if the call ends without having written it.
    """
    if {"-l", "--list", "--list-sessions"}.intersection(sys.argv):
        return None
    if _is_asked_for(f"{prefix}pipeline"):
        return Breakdown("pipeline", sys.argv)
    if _is_asked_for(f"{prefix}report") and names_a_service(sys.argv):
        return Breakdown("report", sys.argv)
    return None


def _record_refusals(root: Path, prefix: str, ours: set[str], error: UserError) -> None:
    """Leave a failed result for each session that was asked to run tests and now cannot.

    Otherwise `report` would find the result of an earlier run, which may be green. `ours` has the
    names of our sessions, but is empty if the declarations cannot be read. So every session gets a
    result unless it is a tool, or the noxfile defines it and we do not.
    """
    asked = _command_line()
    if not asked or asked.list_sessions or asked.install_only:
        return
    names = [asked.keywords] if asked.keywords else asked.sessions or nox.options.sessions
    if not names and value_given(asked.posargs, "--out"):
        # The noxfile may set its default sessions after register(), so their names are not known
        # yet.
        names = ["default"]
    tools = {prefix + name for name in TOOLS}
    if not (names := [name for name in names or () if name not in tools]):
        return

    from nox_tiers.cli.init.noxfiles import read_noxfile
    from nox_tiers.cli.running.folders import RunFolder
    from nox_tiers.secrets.hiding import known_secrets

    known_secrets().learn_arguments(asked.posargs)
    _hand_back_checkout_at_exit(asked.posargs)
    users_sessions = read_noxfile(root).sessions - ours
    for name in names:
        if name not in users_sessions:
            RunFolder(root, name, asked.posargs).record_refusal(error)


def _entries(project: Project) -> Iterator[_Entry]:
    for tier in project.tiers.values():
        description = _describe("Tier" if tier.budget else "Tier, no budget", tier)
        yield _Entry("Tier", tier.name, description)
    for group in project.hardware.values():
        yield _Entry("Hardware", group.name, f"Hardware, {describe_group(group)}")
    for suite in project.suites.values():
        yield _Entry("Suite", suite.name, _describe("Suite", suite))
    for name, description in TOOLS.items():
        yield _Entry("tool", name, description)


def _describe(kind: str, spec: TierSpec | SuiteSpec) -> str:
    """Return the line that `nox -l` shows for a tier or a suite."""
    details = [kind]
    if spec.budget:
        details.append(f"budget {show_duration(spec.budget)}")
    if spec.includes:
        details.append(f"includes {' and '.join(spec.includes)}")
    return ", ".join(details)


def _check_clashes(project: Project, entries: list[_Entry], prefix: str) -> None:
    problems = []
    for entry in entries:
        if entry.kind != "tool" and entry.name in TOOLS:
            place = project.place_of(entry.kind, entry.name)
            problems.append(f"{place} has the name of a tool; rename it")
        elif prefix + entry.name in nox.registry.get():
            problems.append(_clash_message(prefix + entry.name))
    if problems:
        raise UserError("\n".join(problems))


def _clash_message(name: str) -> str:
    return (
        f'noxfile.py: the session "{name}" is defined both there and by nox-tiers; rename yours, '
        'or give ours a prefix with nox_tiers.register(prefix="gpu-")'
    )


def _guard_names(ours: set[str], refuse: Callable[[str], NoReturn]) -> None:
    """Refuse a session further down the noxfile that has the name of one of ours.

    nox would let it replace ours, and it could then pass without running any test.
    """

    class Guarded(OrderedDict[str, Any]):
        def __setitem__(self, name: str, function: object) -> None:
            if name in ours and name in self:
                refuse(_clash_message(name))
            super().__setitem__(name, function)

    nox.registry._REGISTRY = Guarded(nox.registry._REGISTRY)


def _session_function(
    project: Project,
    entry: _Entry,
    prefix: str,
    breakdown: Breakdown | None,
    refuse: Callable[[str], NoReturn],
) -> Callable[[nox.Session], None]:
    """Return the function that nox calls to run this session."""
    if breakdown and breakdown.tool != entry.name:
        breakdown = None

    def run(session: nox.Session) -> None:
        from nox_tiers.ci.host_folders import use_host_folders
        from nox_tiers.host.processes.starting import unblock_signals
        from nox_tiers.host.slurm_job import tidy_variables

        tidy_variables(os.environ)
        _learn_secrets(project, entry, session.posargs)
        unblock_signals()
        use_host_folders()
        _hand_back_checkout_at_exit(session.posargs)
        flags = session._runner.global_config  # nox has no public property for these options.
        try:
            _refuse_python_options(flags, project, prefix)
        except UserError as error:
            refuse(str(error))
        call = Call(
            replace(
                project,
                rebuilds_environments=flags.reuse_venv == "never",
                needs_every_python=bool(flags.error_on_missing_interpreters),
            ),
            prefix + entry.name,
            tuple(session.posargs),
            prefix,
            no_venv=bool(flags.no_venv) or flags.force_venv_backend == "none",
            install_only=bool(flags.install_only),
        )
        try:
            status = _run_tool(call, entry) if entry.kind == "tool" else _run_tests(call, entry)
        except HelpShown:
            status = 0
        except (UserError, MachineFault) as error:
            may_pass = isinstance(error, MachineFault)
            _print_error(str(error), breakdown, may_pass=may_pass)
            _end_session(session, RETRY_ELSEWHERE if may_pass else 1)
        if breakdown:
            breakdown.avert()
        _end_session(session, status)

    return run


def _run_tool(call: Call, entry: _Entry) -> int:
    if call.install_only:
        return 0
    return int(importlib.import_module(f"nox_tiers.cli.{entry.name}").main(call))


def _run_tests(call: Call, entry: _Entry) -> int:
    from nox_tiers.host.environments.interpreter import head_start
    from nox_tiers.plan.job import Request

    named = Request(
        tier=entry.name if entry.kind == "Tier" else None,
        suites=(entry.name,) if entry.kind == "Suite" else (),
        hardware=entry.name if entry.kind == "Hardware" else None,
    )
    seed = value_given(call.arguments, "--build-seed")
    with ExitStack() as stack:
        if not value_given(call.arguments, "--on"):
            stack.enter_context(head_start(call.project, named, seed, no_venv=call.no_venv))
        # This import is slow. Meanwhile, the process that was just started imports pytest.
        from nox_tiers.cli.run import main

        return main(call, named)


def _hand_back_checkout_at_exit(arguments: Sequence[str]) -> None:
    """In a container, give the files that root writes under --checkout to the checkout's owner."""
    if checkout := value_given(arguments, "--checkout"):
        atexit.register(hand_back, Path(checkout).absolute())


def _end_session(session: nox.Session, status: int) -> None:
    """Fail the session unless the status is 0.

    nox turns every failed session into the exit status 1, so any other status exits at once.
    """
    earlier = (getattr(other, "result", None) for other in session._runner.manifest._all_sessions)
    if status == RETRY_ELSEWHERE and any(result is not None and not result for result in earlier):
        status = 1  # An earlier session has failed, and a retry elsewhere would not change that.
    if status == 1:
        raise nox.command.CommandFailed
    if status:
        sys.exit(status)


def _learn_secrets(project: Project, entry: _Entry, arguments: list[str]) -> None:
    """Find the secrets that the session may meet, so that nothing shows them."""
    from nox_tiers.secrets.finding import learn_from_project
    from nox_tiers.secrets.hiding import known_secrets

    secrets = known_secrets()
    secrets.learn_variables(os.environ)
    secrets.learn_arguments(arguments)
    # `pipeline` does not learn the project's secrets. It never prints a suite's settings, so it
    # cannot leak them. And it refuses to print any known secret, so a dummy such as
    # POSTGRES_PASSWORD=postgres would make it refuse the image "postgres".
    if entry.name != "pipeline":
        learn_from_project(secrets, project)
    logging.getLogger("nox").addFilter(_hide_secrets)


def _hide_secrets(record: logging.LogRecord) -> bool:
    """Hide secrets in nox's own log, which shows the text of any unexpected exception."""
    from nox_tiers.secrets.hiding import known_secrets

    hide = known_secrets().hide_whole_values
    record.msg, record.args = hide(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = hide(logging.Formatter().formatException(record.exc_info))
        record.exc_info = None
    return True


def _print_error(message: str, breakdown: Breakdown | None, *, may_pass: bool = False) -> None:
    from nox_tiers.secrets.hiding import known_secrets

    message = known_secrets().hide(message)
    print(f"nox-tiers: {message}", file=sys.stderr)
    if breakdown:
        breakdown.explain(message, may_pass=may_pass)
