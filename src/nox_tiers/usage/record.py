"""The record of what tests used. `Usage`, and all that it contains, is the format of usage.json.gz.

A *unit* is something that a test can use: a function, or a file or folder in one of a few ways.

A *word* is something that code mentions. It is spelled in one of these ways:

    name     a name in the code's own module
    @a.b.c   a name that the code reaches through an import
    .name    an attribute of any object, or a name in a string
    name.    some attribute of `name`

An `&` in front says that the code takes the value, and does not just call it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from nox_tiers.results.conditions import Installed

FORMAT = 1
USAGE_FILE = "usage.json.gz"
COMMON_LOG = "common.log"  # Templates write this log, and their imports count for all processes.

# These words stand for any name, or any name of its own module, that code looks up as it runs.
ANY_NAME, ANY_OWN_NAME = "*", "*own"

# A file can be used in these ways, besides through its functions.
LOADED, OPENED = "<loaded>", "<opened>"
LISTED = "<listed>"  # This is for a folder. A folder is OPENED if a program may read all of it.
SIGNATURE = "()"  # This follows a function's name if only its signature was inspected.
# The unit `~f` lists the tests for which `f` counts although they may never have called it, as
# when a shared fixture did. This changes only the reason that is given for running them.
INDIRECT = "~"
# Units with this path are facts about a test, such as that it failed, and belong to no file.
FACTS = ""
FAILED, SKIPPED, STARTS_PROGRAMS, SEES_ANY_NAME = "failed", "skipped", "programs", "any name"
FAULT = "fault"  # The test's part had a fault, such as a crash as its session ended.
UNSEEN = "unseen: "  # The reason for a gap in the record follows this.

EXECUTABLE, LINK = "+x", "+link"  # These follow the digest of such a file.
FOR_TYPES = "TYPE_CHECKING"  # This is the guard of statements that never run.

Unit = tuple[str, str]  # This is a path, and a function's name or one of the constants above.
NoticedBy = Literal["name", "file", "all"]


@dataclass(frozen=True, slots=True)
class Function:
    """A function or a method, with all that is nested in it.

    `body`, `signature` and `doc` are digests.
    """

    lines: tuple[int, int, int]  # These are its first line, its body's first, and its last.
    body: str
    signature: str
    doc: str
    words: tuple[str, ...]
    remembers: bool = False  # A later call may get what an earlier one worked out.
    is_wrapped: bool = False  # It has a decorator that may answer without calling it.
    fills: tuple[str, ...] = ()  # It binds or stores into these top-level names, of any module.
    signature_words: tuple[str, ...] = ()  # Its annotations and defaults have these of its `words`.


@dataclass(frozen=True, slots=True)
class Statement:
    """One of the things that a module does as it is imported."""

    digest: str
    binds: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    # This says who can notice a change to it: the code that mentions a name which it binds, all
    # tests of its file, or all tests that load the module.
    reach: NoticedBy = "name"
    may_raise: bool = False
    function: str = ""  # This is the name of the function that it defines, if any.
    imports: str = ""  # This is the dotted name that it imports, if any.
    guard: str = ""  # This is a digest of the conditions under which it runs.

    @property
    def is_class(self) -> bool:
        """Whether this is the header of a class, the only statement that mentions itself."""
        return bool(self.binds) and self.binds[0] in self.words

    @property
    def is_run_import(self) -> bool:
        return bool(self.imports) and self.guard != FOR_TYPES


@dataclass(frozen=True)
class Outline:
    """What matters of a Python file, without its comments and formatting."""

    digest: str
    statements: tuple[Statement, ...] = ()
    # The keys are like `Class.method`. Each further function of one name gets a `'` more.
    functions: dict[str, Function] = field(default_factory=dict)
    # These are digests of its classes' docstrings, and under "" of its own.
    docs: dict[str, str] = field(default_factory=dict)
    hooked: tuple[str, ...] = ()  # These classes run code when they are subclassed.
    # It was imported under these names, which its path does not suggest.
    aliases: tuple[str, ...] = ()
    rules: int = 0  # This is the value of outlining.RULES with which it was made.

    def pieces(self) -> tuple[Statement | Function, ...]:
        return *self.statements, *self.functions.values()


EMPTY = Outline("")  # This stands for a file that is new, deleted, or was never loaded.


@dataclass
class Recording:
    """Says what the tests of one part used, in one run."""

    made: float  # This is a Unix time.
    tier: str
    suite: str
    hardware: str
    settings: str  # This is a digest of all that was declared and could change what a test does.
    tree: str
    tests: list[str]  # An id is "" if a later recording has replaced that test.
    # These are each test's marks, separated by spaces, or None if the test did not reach its end.
    marks: list[str | None]
    used: dict[str, dict[str, int]]  # This gives the index of each unit's column, by path and name.
    columns: list[str]  # Each column is the packed set of the tests that used a unit.
    whole: str = ""  # If the run was not narrowed, this is a digest of all that chose its tests.
    # These tests were selected, but no run has recorded them.
    missing: list[str] = field(default_factory=list)
    test_files: list[str] = field(default_factory=list)  # pytest collected these files.
    # The run itself wrote these files, such as a log or .coverage.
    written: list[str] = field(default_factory=list)
    # These units were used to decide which tests there are.
    collection: list[Unit] = field(default_factory=list)
    installed: Installed | None = None  # The tests ran with this Python and these packages.
    # This has all the tests of each collected file, so that merging can drop those that are gone.
    found: dict[str, list[str]] = field(default_factory=dict)
    rules: int = 0  # This is the value of outlining.RULES with which it was made.

    @property
    def key(self) -> tuple[str, str, str]:
        return self.suite, self.hardware, self.settings


@dataclass
class Usage:
    """The whole record.

    Recordings are in order, oldest first. A test is in at most one of those that share a key.
    """

    format: int = FORMAT
    recordings: list[Recording] = field(default_factory=list)
    # Each tree maps its files to their digests.
    trees: dict[str, dict[str, str]] = field(default_factory=dict)
    outlines: dict[str, Outline] = field(default_factory=dict)  # The keys come from `outline_key`.


def owner_and_name(function: str) -> tuple[str, str]:
    """Split a key of `Outline.functions` into the function's classes, or "", and its own name."""
    owner, _, name = function.rstrip("'").rpartition(".")
    return owner, name


def indirect(unit: Unit) -> Unit:
    return unit[0], INDIRECT + unit[1]


def outline_key(path: str, digest: str) -> str:
    return f"{path}@{digest}"


CutKind = Literal[
    "test begins",
    "fixture begins",  # The set-up of a shared fixture begins.
    "fixture ends",  # That set-up ends.
    "teardown begins",
    "fixture is gone",  # A shared fixture has been torn down.
    "test ends",
    "session ends",
]


@dataclass(frozen=True)
class Cut:
    """The entry that a worker writes into its log between two stretches of its work."""

    kind: CutKind
    alive: tuple[int, ...]  # These are the pids of the worker's live descendants.
    # These are the numbers of the shared fixtures that were used. If the cut is about one
    # fixture, that is the first.
    fixtures: tuple[int, ...] = ()
    test: str = ""
    marks: str = ""
    sees_all_threads: bool = True
