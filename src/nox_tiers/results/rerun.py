"""Building the command lines that the reports offer for running a failed test again."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

from nox_tiers.plan.job import Part
from nox_tiers.project.paths import file_of
from nox_tiers.project.specs import ALL_TESTS, AS_FOUND
from nox_tiers.results.result import Result, Row, RunInfo
from nox_tiers.secrets.hiding import HIDDEN, selectable_path
from nox_tiers.wording import CAPTURED, closest

# With no terminal, pdb reads the end of its input and quits. Newer Pythons then exit pytest.
_DEBUGGER_QUIT = re.compile(r"\bbdb\.BdbQuit$|\bExit: Quitting debugger$", re.MULTILINE)
# These are the options of a test session. cli/running/options.py defines them.
OWN_OPTIONS = (
    *("--tier", "--suite", "--hardware", "--changed", "--select", "--shard-id", "--num-shards"),
    *("--on", "--out", "--resume", "--reproduce", "--find-polluter", "--until-fail", "--serial"),
    *("--lf", "--last-failed", "--collect-only", "--co", "--collectonly", "--junitxml"),
    *("--junit-xml", "--step", "--swap-model", "--fail-fast", "--record-usage", "--checkout"),
    *("--snapshot", "--build-seed", "--job-order", "--help"),
)


def resembles_own_option(word: str) -> str | None:
    """Return the option of ours that a word is, or looks like a misspelling of.

    Such a word reaches pytest only after a second `--`.
    """
    name = word.partition("=")[0]
    if name in OWN_OPTIONS:
        return name
    long_ones = [option for option in OWN_OPTIONS if len(option) > 6]
    return closest(name, long_ones, cutoff=0.9) if name.startswith("--") else None


def quote(word: str) -> str:
    """Quote a word for bash and zsh, so that it stays on one line."""
    if word.isprintable():
        return shlex.quote(word)
    # Surrogates from U+DC80 to U+DCFF stand for raw bytes. No shell can pass the other ones.
    data = re.sub(r"[\ud800-\udc7f\udd00-\udfff]", "?", word).encode(errors="surrogateescape")
    characters = (
        chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in data
    )
    return f"$'{''.join(characters)}'"


def named_suite(row: Row) -> str:
    """Return the row's suite, or "" if the project declares neither suites nor hardware."""
    return "" if (row.suite, row.hardware) == (ALL_TESTS.name, AS_FOUND.name) else row.suite


def for_whole_suite(row: Row) -> Row:
    """Return a copy of the row whose commands run its whole suite."""
    return replace(row, id=f"{row.suite}::part {row.part}")


def met_breakpoint(row: Row) -> bool:
    """Return whether the test failed because it entered a debugger that nobody could type into."""
    return bool(_DEBUGGER_QUIT.search(row.message.partition(CAPTURED)[0]))


def plain_pytest(part: Part, ids: Sequence[str]) -> str:
    """Return a command that runs these tests in order, with the part's settings and no nox."""
    launcher = ["torchrun", f"--nproc-per-node={part.ranks}"] if part.ranks else ["python"]
    words = [*launcher, "-m", "pytest", *(word for word in part.args if word != "-x")]
    # These replace any -m or -k in the project's addopts, which might deselect the tests.
    for option, expressions in (("-m", part.marks), ("-k", part.keywords)):
        if expressions:
            words += [option, " and ".join(f"({expression})" for expression in expressions)]
    for stored_id in ids:
        # Tests that share an id have a number after it, which pytest does not know.
        test = re.sub(r"#\d+$", "", selectable_path(stored_id))
        file = file_of(test)
        words.append(posixpath.relpath(file, part.cwd) + test.removeprefix(file))
    variables = [f"{name}={quote(value)}" for name, value in part.env.items()]
    line = " ".join([*variables, *map(quote, words)])
    return line if part.cwd == "." else f"(cd {quote(part.cwd)} && {line})"


def _filters_for(row: Row, info: RunInfo) -> list[str]:
    """Return the run's -m and -k, without which those of addopts might deselect the test."""
    if row.id.startswith(f"{row.suite}::") and not row.is_of_whole_part:
        return []  # A command may have run only as a prerequisite, and need not match them.
    words = []
    for given in info.filters:
        option, _, expression = given.partition(" ")
        words += [option, "" if HIDDEN in expression else expression]
    return words


class RerunCommands:
    """Builds nox commands that run a row again, with the options that its run had."""

    def __init__(self, result: Result) -> None:
        self._runs = {job.key: run.info for run in result.runs for job in run.info.jobs}
        jobs = (job for run in result.runs for job in run.info.jobs)
        self._clusters = {job.key: job.cluster for job in jobs}

    def command(self, row: Row, *options: str) -> str:
        words = [*self._selecting(row), *options]
        if info := self._runs.get(row.job_key):
            if info.cluster and {*options} <= {"--serial"}:  # No other option goes with --on.
                words += ["--on", info.cluster]
            for old, new in info.swaps.items():
                words += ["--swap-model", f"{old}={new}"]
            words += _filters_for(row, info)
            if any(map(resembles_own_option, info.pytest_args)):
                words.append("--")
            words += [word for word in info.pytest_args if word != "-x"]
        return " ".join(map(quote, words)).removesuffix(" --")

    def on_cluster(self, row: Row) -> str | None:
        """Return the command that runs the row on its group's cluster, if that would help."""
        info, cluster = self._runs.get(row.job_key), self._clusters.get(row.job_key)
        if not info or not cluster or info.cluster:
            return None
        may_lack_the_machine = info.step or row.outcome == "unavailable"
        return self.command(row, "--on", cluster) if may_lack_the_machine else None

    def how_to_get_a_prompt(self, row: Row) -> str:
        """Say how to stop at the row's breakpoint. --pdb gives the terminal only to a worker."""
        if row.id.startswith(f"{row.suite}::"):
            return "for a prompt, run the command in your own shell"
        if not row.worker:  # The breakpoint was reached during collection.
            return f"for a prompt: python -m pytest {quote(selectable_path(row.id))}"
        return f"for a prompt: {self.command(row, '--pdb')}"

    def serially(self, row: Row) -> str:
        """Return the command that runs the row's whole suite, one test at a time."""
        return self.command(for_whole_suite(row), "--serial")

    def until_fail(self, row: Row) -> str:
        return self.command(row, "--until-fail", "20")

    def find_polluter(self, row: Row, folder: str) -> str:
        """Return the command that searches for a polluter. It takes its options from the folder."""
        words = [*self._selecting(row), "--reproduce", folder, "--find-polluter"]
        return " ".join(map(quote, words))

    def _selecting(self, row: Row) -> list[str]:
        """Return the start of a command, which selects only this row's test."""
        info = self._runs.get(row.job_key)
        words = ["nox", "-s", (info.prefix if info else "") + row.tier, "--"]
        # If a command's id hides a secret, then all that is left of its path is the suite's name.
        if not row.is_of_whole_part and selectable_path(row.id) != row.suite:
            words.append(selectable_path(row.id))
        if named_suite(row):
            words += ["--suite", row.suite]
        if info and info.named_hardware:
            words += ["--hardware", row.hardware]
        return words
