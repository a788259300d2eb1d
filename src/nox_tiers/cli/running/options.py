"""Parsing what follows a test session's `--` into our options, paths, and pytest's options."""

from __future__ import annotations

import argparse
import os
import re
from collections import deque
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import get_args

from nox_tiers.cli.arguments import COLLECT_ONLY, Call, Parser, cluster_named
from nox_tiers.cli.running.positionals import paths_among
from nox_tiers.errors import UserError
from nox_tiers.plan.job import Request, Shard
from nox_tiers.plan.resolving import split_filters, suites_of, with_included
from nox_tiers.project import checks, values
from nox_tiers.project.matrices import ids_in_cells
from nox_tiers.project.paths import file_of
from nox_tiers.project.specs import Project, Select
from nox_tiers.results.rerun import resembles_own_option
from nox_tiers.wording import check_name

_MOST_SHARDS = 10_000
# These pytest options never take the next word as a value, so a word after them is surely a path.
_PYTEST_SWITCH = re.compile(r"-[xsvql]+|--pdb|--trace|--ff|--exitfirst|--[\w-]+=.*", re.DOTALL)


def selection_parser(call: Call, description: str | None) -> Parser:
    """Return a parser for the options that choose tests, which `plan` has too."""
    parser = Parser(
        call,
        description,
        epilog="Paths and test ids narrow the run. All other options go to pytest, and so does "
        "everything after a second --.",
    )
    add = parser.add_argument
    add("--tier", metavar="NAME", help="default: the first tier that applies")
    add(
        "--suite",
        metavar="NAME",
        action="append",
        default=[],
        help="only this suite, with those that it includes; may be repeated",
    )
    add("--hardware", metavar="NAME", help="only this group, which this machine must match")
    add(
        "--changed",
        metavar="BASE",
        nargs="?",
        const="",
        help="only suites that changes since BASE affect; default: the main branch",
    )
    add(
        "--select",
        type=str.lower,
        choices=[*get_args(Select), ""],  # A generated workflow may pass an empty value.
        metavar="HOW",
        help="paths, usage or shadow, instead of the tier's select=; usage works without --changed",
    )
    add("--shard-id", metavar="I", type=int, help="the shard to run, counted from 0")
    add("--num-shards", metavar="N", type=int, help="how many shards there are")
    parser.add_cluster()
    return parser


def run_parser(call: Call) -> Parser:
    parser = selection_parser(call, "Run tests on this machine's devices.")
    add = parser.add_argument
    add(
        "--out",
        metavar="DIR",
        type=Path,
        help="where the results go; default: a new folder in .nox-tiers/runs",
    )
    add(
        "--resume",
        metavar="DIR",
        type=Path,
        help="finish that run: keep its passes, and rerun the files that failed or did not run",
    )
    add(
        "--reproduce",
        metavar="DIR",
        type=Path,
        help="run the same tests in the same workers and order as that run; with a test id, run "
        "only that test's worker, up to that test",
    )
    add(
        "--find-polluter",
        action="store_true",
        help="with a test id and --reproduce: find the earlier tests that break it",
    )
    add("--until-fail", metavar="N", type=int, help="run up to N times, until a test fails")
    add("--serial", action="store_true", help="one process at a time, without xdist")
    add(
        "--lf",
        "--last-failed",
        dest="last_failed",
        action="store_true",
        help="only what failed last time",
    )
    add(
        *COLLECT_ONLY, dest="collect_only", action="store_true", help="list the tests, and run none"
    )
    add(
        "--junitxml",
        "--junit-xml",
        dest="junit_copy",
        metavar="FILE",
        type=Path,
        help="also write junit.xml here",
    )
    add(
        "--step",
        metavar="KEY",
        help="for generated steps: the step's key; a job with no tests then passes, since "
        "`report` judges the whole tier",
    )
    add(
        "--swap-model",
        metavar="A=B",
        action="append",
        default=[],
        help="try the declared model B wherever a test would get A",
    )
    add("--fail-fast", action="store_true", help="with --step: stop when another step has failed")
    add("--record-usage", action="store_true", help="record the functions and files of each test")
    parser.add_checkout()
    add(
        "--snapshot",
        metavar="NAME",
        help="for generated steps: the snapshot of the history that all shards read",
    )
    add(
        "--build-seed", metavar="N", help="for generated steps: the seed that a build's steps share"
    )
    add(
        "--job-order",
        dest="order",
        metavar="FILE",
        type=Path,
        help="for the jobs that --on submits: what to run",
    )
    return parser


def parse(parser: Parser, call: Call, named: Request) -> tuple[Request, argparse.Namespace]:
    """Return the request that a call makes, and its parsed options.

    `named` has the tier, suite or group that the session itself stands for.
    """
    ours, paths, theirs = _split_arguments(parser, call.arguments)
    options = parser.parse_args(ours)
    _, marks, keywords = split_filters(theirs)
    for expression in (*marks, *keywords):
        try:
            values.marks(expression)
        except ValueError:
            parser.error(
                f'"{expression}" is not a -k or -m expression; join words with and, or, not'
            )
    # An option whose `dest` is the name of a field gives that field its value.
    names = {field.name for field in fields(Request)}
    given = Request(**{name: value for name, value in vars(options).items() if name in names})
    debugging = any(word in ("--pdb", "--trace") for word in theirs)
    project, swaps = call.project, getattr(options, "swap_model", ())  # `plan` lacks that option.
    checked = (_checked_path(project, path) for path in paths)
    request = replace(
        given,
        tier=_agreed("--tier", named.tier, given.tier),
        suites=_suites(project, named, options.suite),
        hardware=_agreed("--hardware", named.hardware, given.hardware),
        is_of_tier=bool(named.tier),
        paths=tuple(test for path in checked for test in ids_in_cells(path, project.suites)),
        pytest_args=tuple(theirs),
        shard=_shard(options.shard_id, options.num_shards),
        select=given.select or None,
        serial=given.serial or debugging,
        debugging=debugging,
        swaps=dict(_swap(project, swap) for swap in swaps),
        no_venv=call.no_venv,
        prefix=call.prefix,
    )
    request = _with_late_paths(project, request)
    if request.on is not None:
        cluster_named(project, request.on)
    _check_combinations(request)
    return request, options


def _check_combinations(request: Request) -> None:
    """Refuse an option that lacks another which it needs, or that does not go with another."""
    if request.fail_fast and not request.step:
        raise UserError(
            "--fail-fast is for the steps of a pipeline; to stop at a failure here, use -x"
        )
    if request.find_polluter and not (request.reproduce and request.paths):
        raise UserError(
            "--find-polluter needs a test and the run in which it failed: "
            "ID --reproduce DIR --find-polluter"
        )
    if request.until_fail is not None and request.until_fail < 1:
        raise UserError(f"--until-fail {request.until_fail} would run nothing; give 1 or more")
    for_one_real_run = {
        "--resume": request.resume,
        "--step": request.step,
        "--record-usage": request.record_usage,
    }
    if request.until_fail:
        _refuse_beside("--until-fail", for_one_real_run)
        _refuse_beside("--until-fail", {"--find-polluter": request.find_polluter})
    if request.reproduce:
        choosing_tests = {
            "--lf": request.last_failed,
            "--changed": request.changed is not None,
            "--select": request.select,
            "--shard-id": request.shard.total > 1,
            "-k or -m": any(split_filters(request.pytest_args)[1:]),
        }
        _refuse_beside("--reproduce", for_one_real_run | choosing_tests)
    if request.on:
        needing_this_machine = {
            "--collect-only": request.collect_only,
            "--pdb or --trace": request.debugging,
            "--reproduce": request.reproduce,
            "--until-fail": request.until_fail,
            "--swap-model": request.swaps,
            "--record-usage": request.record_usage,
            f"--select {request.select}": request.select not in (None, "paths"),
            "--shard-id": request.shard.total > 1,
            "--step": request.step,
        }
        _refuse_beside("--on", needing_this_machine)


def _refuse_beside(option: str, others: Mapping[str, object]) -> None:
    for other, is_given in others.items():
        if is_given:
            raise UserError(f"{option} does not go with {other}; leave one out")


def _with_late_paths(project: Project, request: Request) -> Request:
    """Move the paths that follow a pytest option from pytest's arguments to the request's paths.

    `--runslow tests/a.py` narrows the run, and `--ignore tests/a.py` does not.
    """
    words, candidates = request.pytest_args, {}
    for index, word in enumerate(words):
        is_expression = index > 0 and words[index - 1] in ("-k", "-m")
        if not word.startswith("-") and not is_expression:
            with suppress(UserError, ValueError, OSError):
                candidates[index] = _checked_path(project, word)
    positions = paths_among(project, request, candidates) if candidates else ()
    return replace(
        request,
        paths=(*request.paths, *(candidates[index] for index in positions)),
        pytest_args=tuple(word for index, word in enumerate(words) if index not in positions),
    )


def _split_arguments(
    parser: Parser, arguments: Sequence[str]
) -> tuple[list[str], list[str], list[str]]:
    """Return our options, the words that are surely paths, and what is left for pytest."""
    known = parser._option_string_actions
    ours: list[str] = []
    paths: list[str] = []
    theirs: list[str] = []
    words = deque(arguments)
    while words:
        word = words.popleft()
        name = word.partition("=")[0]
        if word == "--":
            theirs += words
            break
        if name in known:
            ours.append(word)
            if words and name == word and _is_value(words[0], known[name]):
                ours.append(words.popleft())
        elif not word.startswith("-") and all(map(_PYTEST_SWITCH.fullmatch, theirs)):
            paths.append(word)
        else:
            _refuse_near_miss(name, known)
            theirs.append(word)
    return ours, paths, theirs


def _is_value(word: str, option: argparse.Action) -> bool:
    """Return whether the word after one of our options is its value. --changed may have none."""
    if option.nargs == "?":
        return not word.startswith("-") and not os.path.exists(file_of(word))  # noqa: PTH110
    return option.nargs != 0


def _refuse_near_miss(name: str, known: Container[str]) -> None:
    """Refuse what looks like a misspelling of one of our options, instead of passing it on."""
    if (meant := resembles_own_option(name)) in known:
        raise UserError(
            f"{name} is not an option of nox-tiers; did you mean {meant}? If it is one of "
            "pytest's, put a second -- before it"
        )


def _agreed(option: str, of_session: str | None, given: str | None) -> str | None:
    """Return the name that the session or the option gives. Refuse if the two differ."""
    if of_session and given not in (None, of_session):
        raise UserError(f'{option} {given} contradicts the session "{of_session}"; leave one out')
    return of_session or given


def _suites(project: Project, named: Request, given: Sequence[str]) -> tuple[str, ...]:
    """Return the suites to run. In a suite's session, --suite may name only what that includes."""
    for session in named.suites:
        members = with_included(session, suites_of(project))
        if outside := [name for name in given if name not in members]:
            raise UserError(
                f'--suite {outside[0]} is not part of the session "{session}"; name a tier instead'
            )
    return tuple(dict.fromkeys(given)) or named.suites


def _checked_path(project: Project, written: str) -> str:
    """Return a path from the command line relative to the noxfile. Refuse one that is not there."""
    suite, separator, _ = written.partition("::")
    if separator and suite in suites_of(project) and not (project.root / suite).is_file():
        return written  # This is the id of a Command, SUITE::NAME.
    if not written.strip():
        raise UserError("an argument is empty; is a variable in your command line unset?")
    path = values.path(written)
    if path.startswith("/"):
        file = Path(file_of(path))
        relative = os.path.relpath(file.parent.resolve() / file.name, project.root)
        path = relative + path.removeprefix(str(file))
    if not checks.exists(project.root, file_of(path)):
        raise UserError(
            f'"{written}" matches nothing; {checks.nearest(project.root, file_of(path))}'
        )
    return path


def _swap(project: Project, written: str) -> tuple[str, str]:
    old, equals, new = (text.strip() for text in written.partition("="))
    if not equals or old == new:
        raise UserError(
            f"--swap-model {written}: give two different models, as in org/large=org/tiny"
        )
    for name in (old, new):
        check_name("--swap-model", name, project.models)
    return old, new


def _shard(shard_id: int | None, total: int | None) -> Shard:
    if shard_id is None and total in (None, 1):
        return Shard()
    if shard_id is None or total is None:
        raise UserError("--shard-id and --num-shards go together; give both")
    if not 1 <= total <= _MOST_SHARDS:
        raise UserError(f"--num-shards {total} is out of range; give 1 to {_MOST_SHARDS:,}")
    if not 0 <= shard_id < total:
        raise UserError(
            f"--shard-id {shard_id} is out of range; shards count from 0 to {total - 1}"
        )
    return Shard(shard_id, total)
