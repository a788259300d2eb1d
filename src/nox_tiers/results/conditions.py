"""The conditions that a result depended on, and the one way to tell whether two are the same.

Joining results, the record of usage and learned demands all compare these conditions. Each of them
names the aspects that it ignores, and says why. Of pytest's arguments, only those that can change
an outcome are a condition, and `significant_arguments` picks those out.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from nox_tiers.wording import listing

Aspect = Literal["code", "data", "arguments", "declaration", "python", "packages"]


class Installed(NamedTuple):
    """What a part's tests ran with, once its environment was built and its `setup` had run."""

    python: str = ""  # The implementation and its version.
    packages: str = ""  # A digest of the installed distributions, except the project's own.
    torch: str = ""  # Its version, if it is installed. This decides which port torchrun takes.


@dataclass(frozen=True)
class Conditions:
    """What a result depended on. An unknown aspect is empty, so it differs from any known one."""

    code: str = ""  # A digest of the tracked files, and of source files that are not tracked.
    data: Mapping[str, str] | None = None  # Digests of the other files that git does not ignore.
    arguments: tuple[str, ...] = ()  # The command line's arguments that can change an outcome.
    declaration: str = ""  # A digest of the part, with its job's env, args, image and hardware.
    python: str = ""
    packages: str = ""

    def differences(self, other: Conditions, ignoring: Collection[Aspect] = ()) -> list[Aspect]:
        aspects = (aspect for aspect in get_args(Aspect) if aspect not in ignoring)
        return [aspect for aspect in aspects if getattr(self, aspect) != getattr(other, aspect)]

    def digest(self, ignoring: Collection[Aspect]) -> str:
        """Return a short digest to store, which later shows whether these aspects have changed."""
        return digest_of({name: part for name, part in vars(self).items() if name not in ignoring})


def in_words(one: Conditions, other: Conditions, ignoring: Collection[Aspect] = ()) -> str | None:
    """Return a phrase for the first difference between the conditions, or None if they agree."""
    if not (aspects := one.differences(other, ignoring)):
        return None
    aspect = aspects[0]
    values = getattr(one, aspect), getattr(other, aspect)
    if aspect == "code":
        return "the code has changed"
    if aspect == "arguments":
        spelled = (f"`{' '.join(words)}`" if words else "none" for words in values)
        return f"the arguments differ: {listing(spelled)}"
    if any(value in (None, "") for value in values):
        return "an earlier release did not record what its tests ran with"
    if aspect == "data":
        names = sorted({name for name, _ in values[0].items() ^ values[1].items()})
        return f"files that git does not track or ignore have changed: {listing(names, most=3)}"
    if aspect == "python":
        return f"the Python differs: {listing(values)}"
    if aspect == "packages":
        return "the installed packages differ"
    return "a job's declaration differs, as in its env, args, models, image or hardware"


def installed_change(earlier: Installed | None, now: Installed) -> str | None:
    """Say how the Python or the installed packages have changed, if they have.

    These two aspects are known only once a part is collected, so they are compared last.
    """
    before = earlier or Installed()
    return in_words(
        Conditions(python=before.python, packages=before.packages),
        Conditions(python=now.python, packages=now.packages),
    )


def digest_of(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


# These options are harmless: they change only what is shown or written, or when to stop. They are
# matched by their whole names, because a project's own --skip-report-tests may look much like one.
_SWITCHES = {
    *("--exitfirst", "--verbose", "--quiet", "--showlocals", "--no-showlocals", "--full-trace"),
    *("--disable-warnings", "--no-header", "--no-summary", "--pdb", "--trace"),
    *("--self-contained-html", "--clean-alluredir", "--json-report"),
    *("--cov-append", "--cov-branch", "--no-cov", "--no-cov-on-fail"),
}
_WITH_A_VALUE = {
    *("-r", "-n", "--maxfail", "--capture", "--show-capture", "--tb", "--color", "--verbosity"),
    *("--durations", "--durations-min", "--numprocesses", "--dist", "--basetemp", "--log-file"),
    *("--junitxml", "--junit-xml", "--junitprefix", "--junit-prefix", "--html", "--alluredir"),
    *("--report-log", "--json-report-file", "--json-report-indent"),
    *("--cov", "--cov-report", "--cov-config", "--cov-context", "--cov-fail-under"),
}
_SHORT = re.compile(r"-[xsvql]+|-r[a-zA-Z]+|-n(\d+|auto|logical)")


def significant_arguments(
    words: Iterable[str], swaps: Mapping[str, str] | None = None
) -> list[str]:
    """Return the arguments that can change a test's outcome, followed by any --swap-model.

    `--a=b` and `--a b` give the same words.
    """
    kept, is_harmless_value = [], False
    for word in words:
        if not word.startswith("-"):
            if not is_harmless_value:
                kept.append(word)
            is_harmless_value = False
            continue
        option, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
        is_harmless_value = option in _WITH_A_VALUE and not equals
        if option not in _SWITCHES and option not in _WITH_A_VALUE and not _SHORT.fullmatch(option):
            kept += [option, value] if equals else [option]
    return kept + [f"--swap-model {old}={new}" for old, new in sorted((swaps or {}).items())]
