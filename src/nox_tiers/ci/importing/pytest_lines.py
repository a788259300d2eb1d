"""Reads a call of pytest: which arguments are paths, and whether a part can take the others."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nox_tiers.ci.importing.shell import Word, spaced, within_checkout, words_in
from nox_tiers.plan.resolving import EMPTY_FILTERS, split_filters
from nox_tiers.project import values

_SWITCH = re.compile(
    r"-[xsvql]+|--(?:verbose|quiet|exitfirst|showlocals|strict(?:-\w+)?|forked|full-trace|runxfail"
    r"|disable-(?:pytest-)?warnings|no-(?:header|summary|cov)|cov-(?:append|branch)|cache-clear"
    r"|doctest-modules|continue-on-collection-errors|noconftest)"
)
_TAKES_A_VALUE = re.compile(
    r"-[xsvql]*[kmpcoWrn]|--(?:ignore(?:-glob)?|deselect|maxfail|tb|durations(?:-min)?|color|capture"
    r"|junit-?xml|basetemp|confcutdir|import-mode|override-ini|log-[\w-]+|timeout|reruns|dist|html"
    r"|cov(?:-report|-config|-fail-under)?|numprocesses|shard-id|num-shards)"
)
# With these options, pytest runs no tests, or does something that nox-tiers must do itself, such as
# splitting the tests or starting workers. A line that has one stays a shell command.
_NEEDS_OWN_PROCESS = re.compile(
    r"-h|-V|(?:-p)?no:(?:xdist|cacheprovider)|--(?:help|version|co|collect-?only|fixtures|markers"
    r"|setup-(?:only|plan)|pdb|trace|lf|last-failed|sw|stepwise|rootdir|pyargs|splits|tx|)(?:=.*)?"
)
# In these two patterns, JOB stands for BUILDKITE_PARALLEL_JOB.
_SHARD_ID = r"""\s--shard-id[=\s]("?)\$(?:JOB|\{JOB(?::-\d+)?\})\1(?!\S)"""
_NUM_SHARDS = r"""\s--num-shards[=\s](?:\d+|("?)\$(?:JOB_COUNT|\{JOB_COUNT(?::-\d+)?\})\1)(?!\S)"""
_PYTEST = re.compile(
    r"(?:(?P<python>(?:\S*/)?python[\d.]*)(?: -[uB])* -m |(?P<bin>\S*env\S*/bin/)?)py\.?test(?= |$)"
)
CALLS_PYTEST = re.compile(r"(?<![\w.=-])(?<!install )(?<!--with )py\.?test(?![\w./=<>-])")


class NotAPart(Exception):
    """A line calls pytest, but has to stay a shell command. The message says why."""


@dataclass
class PytestLine:
    """A shell line that calls pytest, taken apart."""

    words: Sequence[Word]  # These are pytest's arguments as they were written.
    as_module: bool  # The line has `python -m pytest`.
    python: str | None  # This is its interpreter, unless that is simply the one on PATH.
    is_sharded: bool  # The line had pytest-shard's flags, which `words` now lacks.
    paths: list[str] = field(default_factory=list)  # They start at the project's top folder.
    args: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_outside_path: bool = False


def pytest_call(words: Sequence[Word], *, is_parallel: bool) -> PytestLine:
    """Return the call of pytest that these words are, or raise NotAPart.

    In a step with `parallelism`, the flags that give each job its shard are taken out.
    """
    if not (match := _PYTEST.match(spaced(words))):
        raise NotAPart("another program starts its pytest")
    python = None
    if match["bin"]:
        python = posixpath.join(posixpath.dirname(words[0].text), "python3")
    elif match["python"] not in (None, "python", "python3"):
        python = words[0].text
    arguments = words[match[0].count(" ") + 1 :]
    unsharded = _without_shard_flags(arguments) if is_parallel else None
    if unsharded is not None:
        arguments = unsharded
    refuse_variables([words[0], *arguments])
    return PytestLine(arguments, bool(match["python"]), python, is_sharded=unsharded is not None)


def refuse_variables(words: Sequence[Word]) -> None:
    for word in words:
        if not word.is_literal:
            raise NotAPart(f"only the shell knows what {word.written} is")


def _without_shard_flags(words: Sequence[Word]) -> list[Word] | None:
    """Return the words without pytest-shard's two flags, or None unless parallelism sets them."""
    text = "".join(f" {word.written}" for word in words)
    for flag in (_SHARD_ID, _NUM_SHARDS):
        text, count = re.subn(flag.replace("JOB", "BUILDKITE_PARALLEL_JOB"), "", text)
        if count != 1:
            return None
    return words_in(text)


def masks(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that `env=` refuses, such as CUDA_VISIBLE_DEVICES."""
    refused = {}
    for name, value in env.items():
        try:
            values.variables({name: value})
        except ValueError:
            refused[name] = value
    return refused


def sort_arguments(line: PytestLine, root: Path, cwd: str, workspace: str | None) -> None:
    """Fill in the line's paths and other arguments. In doubt, all of them stay arguments."""
    doubt, previous = None, ""
    for word in line.words:
        text = word.text
        if _NEEDS_OWN_PROCESS.fullmatch(text) or text.startswith("@"):
            raise NotAPart(f"{text} does not work in a Pytest part")
        file, separator, names = text.partition("::")
        path = within_checkout(posixpath.normpath(posixpath.join(cwd, file)), workspace)
        follows_option = re.fullmatch(r"-[xsvql]*\w|--[^=]+", previous)
        if text.startswith("-") or (follows_option and not _SWITCH.fullmatch(previous)):
            is_value = text.startswith("-") or _TAKES_A_VALUE.fullmatch(previous)
            if not is_value and _may_name_tests(root, path, text):
                doubt = f"{text} may be a path or the value of {previous}"
            if word.is_glob:
                raise NotAPart(f"only the shell knows what {text} matches")
            line.args.append(text)
        else:
            if path.startswith(("/", "..")) or "\\" in path or file != file.strip() or not file:
                doubt = f'"{text}" is not a path within the project'
                line.has_outside_path = True
            line.paths.append(path + separator + names)
        if re.fullmatch(r"-n(?:\d+|auto|logical)?|--numprocesses(?:=.*)?", text):
            line.notes.append("xdist's -n has no effect; for several workers, drop exclusive=")
        previous = text
    others, *expressions = split_filters(line.args)
    for of_option, empty in zip(expressions, EMPTY_FILTERS, strict=True):
        if len(of_option) + others.count(empty) > 1:
            raise NotAPart("it repeats -m or -k; pytest obeys the last, but nox-tiers obeys all")
    if doubt:
        if any(word.is_glob for word in line.words):
            raise NotAPart(doubt)
        line.paths, line.args = [], [word.text for word in line.words]
        line.notes.append(f"{doubt}, so that line's paths stay in args=")


def _may_name_tests(root: Path, path: str, text: str) -> bool:
    if "::" in text or text.endswith((".py", "/")) or "test" in text.partition("/")[0]:
        return True
    return bool(text) and len(path) < 200 and (root / path).is_dir()
