"""The state of a run as the user sees it, and the views that show it as plain lines."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from nox_tiers.results.outcomes import FAILED_ONCE, FAILING, Outcome
from nox_tiers.results.rerun import named_suite
from nox_tiers.results.result import PartKey, Row
from nox_tiers.terminal_text import one_line, printable, show
from nox_tiers.units import count_of, show_duration
from nox_tiers.wording import listing

_PROGRESS_SECONDS = 60
_SHORT_COLLECTION_SECONDS = 3.0  # A collection that is quicker than this gets no line in a log.
_MOST_RUNNING_SHOWN = 3
_LINE_AND_ENDING = re.compile(r"([^\r\n]*)(\r?\n|\r|\Z)")


class WorkerStatus(NamedTuple):
    """What one worker is doing now."""

    what: str
    devices: tuple[str, ...]
    since: float  # A reading of time.monotonic().


@dataclass
class Board:
    """The state that a view draws. The reporter keeps it up to date, and no decision uses it."""

    devices: tuple[str, ...] = ()
    budgets: dict[str, float | None] = field(default_factory=dict)  # Each tier's budget.
    seconds: Mapping[str, float] = field(default_factory=dict)  # Each tier's clock so far.
    workers: dict[str, WorkerStatus] = field(default_factory=dict)
    waits: dict[str, str] = field(default_factory=dict)  # Downloads, installs and other runs.
    selected: int = 0
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    verbosity: dict[PartKey, int] = field(default_factory=dict)
    # This says what each process that is collecting imports now.
    imports: dict[str, WorkerStatus] = field(default_factory=dict)
    files_reached: set[str] = field(default_factory=set)  # Collection has come to these files.

    def expect(self, tests: int) -> None:
        self.selected += tests

    def count(self, outcome: Outcome, instead_of: Outcome | None) -> None:
        """Count a test's outcome, which may replace one that it had before."""
        if instead_of:
            self.outcomes[instead_of] -= 1
        self.outcomes[outcome] += 1
        self.selected = max(self.selected, self.outcomes.total())

    def set_clocks(self, seconds: Mapping[str, float]) -> None:
        self.seconds = seconds

    def set_worker(self, worker: str, doing: WorkerStatus | None) -> None:
        if doing:
            self.workers[worker] = doing
        else:
            self.workers.pop(worker, None)

    def set_wait(self, subject: str, text: str | None) -> None:
        if text is None:
            self.waits.pop(subject, None)
        else:
            self.waits[subject] = text

    def set_verbosity(self, part: PartKey, level: int) -> None:
        self.verbosity[part] = level

    def set_import(self, process: str, path: str | None, now: float) -> None:
        if path is None:
            self.imports.pop(process, None)
        elif PurePosixPath(path).suffix:
            self.files_reached.add(path)
            self.imports[process] = WorkerStatus(path, (), now)
        else:
            self.imports[process] = WorkerStatus("plugins and conftests", (), now)

    def describe_collection(self, now: float) -> str:
        """Say how far collection has got, and name the import that has lasted longest, if any."""
        if not (imports := list(self.imports.values())):
            return ""
        slowest = min(imports, key=lambda doing: doing.since)
        files = count_of(len(self.files_reached), "file")
        return f"collecting: {files} so far, importing {_with_time(slowest, now)}"


def _with_time(doing: WorkerStatus, now: float) -> str:
    return f"{one_line(doing.what, 100)} ({show_duration(round(now - doing.since))})"


class Lines:
    """The plain view, which the others build on. It prints a line for each test and each minute.

    Under -q, only a test that has failed gets a line.
    """

    least_verbosity = 0  # From this level up, every test gets a line.

    def __init__(self, board: Board) -> None:
        self.board = board
        self._writer = ThreadPoolExecutor(1)  # A reader that stalls must not block the run.
        self._began: float | None = None
        self._minutes = 0
        self._collecting_since: float | None = None
        self._next_collection_line = _SHORT_COLLECTION_SECONDS

    def say(self, text: str) -> None:
        self._writer.submit(show, printable(text))

    def output(self, text: str) -> None:
        """Show what a test printed under -s."""
        self._writer.submit(show, text, end="")

    def script_output(self, script: str, text: str) -> None:
        """Show what a script printed. Outside CI, that is left in the script's log."""

    def tick(self, now: float) -> None:
        """Print the lines of progress that are due."""
        self._began = now if self._began is None else self._began
        if (minutes := int((now - self._began) / _PROGRESS_SECONDS)) > self._minutes:
            self._minutes = minutes
            self.say(f"[after {minutes}m] {self._progress(now)}")
        else:
            self._show_collection(now)

    def _show_collection(self, now: float) -> None:
        """Print how far a long collection has got, at intervals that double."""
        if not self.board.imports:
            self._collecting_since = None
        elif self._collecting_since is None:
            self._collecting_since = now
        elif now - self._collecting_since >= self._next_collection_line:
            self._next_collection_line = 2 * (now - self._collecting_since)
            self.say(self.board.describe_collection(now))

    def _progress(self, now: float) -> str:
        board = self.board
        failing = sum(board.outcomes[outcome] for outcome in FAILING)
        facts = [f"{board.outcomes.total():,} of {board.selected:,} done, {failing:,} failed"]
        for tier, budget in board.budgets.items():
            if budget:
                used = board.seconds.get(tier, 0.0) / budget
                facts.append(f"{one_line(tier)} has used {used:.0%} of its budget")
        if board.imports:
            facts.append(board.describe_collection(now))
        workers = sorted(board.workers.values(), key=lambda doing: doing.since)
        if running := [_with_time(doing, now) for doing in workers]:
            facts.append(f"running {listing(running, _MOST_RUNNING_SHOWN)}")
        return "; ".join([*facts, *map(one_line, board.waits.values())])

    def row(self, row: Row) -> None:
        is_news = row.outcome != "not_run" and not row.resumed
        lists_all = self.board.verbosity.get(row.part_key, 0) >= self.least_verbosity
        if is_news and (lists_all or row.outcome in FAILED_ONCE):
            self.say_row(row)

    def say_row(self, row: Row) -> None:
        self.say(self.describe(row))

    def describe(self, row: Row) -> str:
        selected = self.board.selected
        count = f"{self.board.outcomes.total():>{len(str(selected))}}/{selected}"
        gpus = "GPU " if row.devices and not row.devices[0].startswith("cpu") else ""
        where = ", ".join(filter(None, [named_suite(row), gpus + ",".join(row.devices)]))
        time = show_duration(row.seconds)
        line = f"[{count}] {row.outcome:<9} {time:>6}  {one_line(row.id)}"
        return f"{line}  ({one_line(where)})" if where else line

    def close(self) -> None:
        self._writer.shutdown()


class WithoutRows(Lines):
    """Prints only messages, for --find-polluter and --pdb, where more would be in the way."""

    def tick(self, now: float) -> None:
        pass

    def row(self, row: Row) -> None:
        pass


class Silent(WithoutRows):
    """Prints only messages, to stderr, for a tool whose standard output is its answer."""

    def say(self, text: str) -> None:
        print(printable(text), file=sys.stderr)

    def tick(self, now: float) -> None:
        if sys.stderr.isatty():
            self._show_collection(now)


class CiLines(Lines):
    """Prints the output of scripts too, because a CI job's files cannot be opened until it ends."""

    def __init__(self, board: Board) -> None:
        super().__init__(board)
        self._unfinished: str | None = None  # The script whose last line has not ended yet.

    def say(self, text: str) -> None:
        self._finish_line()
        super().say(text)

    def script_output(self, script: str, text: str) -> None:
        """Print a script's output, with the script's name in the margin of each line.

        The margin also keeps a CI service from reading a line as a heading.
        """
        if self._unfinished != script:
            self._finish_line()
        shown = []
        for line, ending in filter(any, _LINE_AND_ENDING.findall(text)):
            margin = "" if self._unfinished else f"  {one_line(script, 40)} | "
            shown.append(margin + printable(line) + ending[-1:])
            self._unfinished = None if ending else script
        self.output("".join(shown))

    def _finish_line(self) -> None:
        if self._unfinished:
            self._unfinished = None
            self.output("\n")

    def close(self) -> None:
        self._finish_line()
        super().close()
