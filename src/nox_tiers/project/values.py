"""Functions that each check one kind of value in a declaration, and return it in a standard form.

They accept what users naturally type, such as one string in place of a list. For anything else they
raise a ValueError that gives the cause and the remedy. reading.py says which field uses which.
"""

from __future__ import annotations

import math
import os
import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, timedelta
from typing import Any, TypeVar

from nox_tiers.host.accelerators.vendors import MASKS
from nox_tiers.project.expressions import evaluate
from nox_tiers.project.mistakes import Declaration
from nox_tiers.project.specs import OLDEST_PYTHON
from nox_tiers.units import parse_duration
from nox_tiers.wording import suggest

T = TypeVar("T")

# With one of these, sbatch would not submit our script as one job that squeue then lists.
_NOT_ONE_JOB = ("--array", "-a", "--clusters", "-M", "--test-only", "--wait", "-W", "--wrap")


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{value!r} is not usable; give a text that is not empty")
    return _without_nul(value)


def _without_nul(value: str) -> str:
    if "\0" in value:
        raise ValueError(f"{value!r} contains a NUL character, which no process accepts; remove it")
    return value


def trimmed(value: object) -> str:
    return text(value).strip()


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def runners(value: object) -> tuple[str | None, tuple[str, ...]]:
    """Read GitHub's `runs-on`. Return the runner group, if there is one, and the labels."""
    if not isinstance(value, Mapping):
        return None, _runner_labels(value)
    for key in value:
        if key not in ("group", "labels"):
            raise ValueError(f'there is no key {key!r}; write {{"group": "...", "labels": [...]}}')
    group = trimmed(value["group"]) if "group" in value else None
    return group, _runner_labels(value.get("labels", ()))


def _runner_labels(value: object) -> tuple[str, ...]:
    labels = words(value)
    for label in labels:
        if label.lower().partition("-")[0] == "windows":
            raise ValueError(
                f'"{label}" is a Windows runner, and nox-tiers needs the process groups, signals '
                "and file locks of Linux; name a Linux runner"
            )
    return labels


def words(value: object) -> tuple[str, ...]:
    """Read names that cannot contain a comma, so that "self-hosted, gpu" is two of them."""
    return tuple(name(word) for item in items(value) for word in text(item).split(","))


def image(value: object) -> str:
    if len((written := name(value)).split()) > 1:
        raise ValueError(f'{value!r} is not an image\'s name; give one word, as in "python:3.12"')
    return written


def python(value: object) -> str:
    """Read an interpreter: a version such as "3.12", a program's name, or a path."""
    if isinstance(value, int | float):
        raise ValueError(f'{value!r} is a number, so 3.10 would be 3.1; use quotes, as in "3.12"')
    if isinstance(value, list | tuple | set):
        raise ValueError(
            "an Environment has one Python; declare one for each, and list them in "
            "Suite(environment=[...])"
        )
    written = name(_path_as_text(value))
    if not re.fullmatch(r"[\w.+-]+|.*[/<>=].*", written):
        raise ValueError(f'{value!r} is no version, name or path of a Python; write it as "3.12"')
    if version := re.fullmatch(r"[a-zA-Z]*(\d)\.(\d+)(\.\d+)?", written):
        check_python_version(int(version[1]), int(version[2]))
    return written


def check_python_version(major: int, minor: int) -> None:
    if (major, minor) < OLDEST_PYTHON:
        oldest = ".".join(map(str, OLDEST_PYTHON))
        raise ValueError(
            f"Python {major}.{minor} is too old, since nox-tiers runs inside the tests' Python and "
            f"needs {oldest} or later; name a newer one, or test this one in a session of your own"
        )


def lock_file(value: object) -> str:
    if posixpath.basename(written := path(value)) != "uv.lock":
        raise ValueError(
            f'only a file named uv.lock can be read; export the pins of "{written}" to a '
            'requirements file, and give install=["-r", FILE]'
        )
    return written


def environments(value: object) -> str | tuple[str, ...]:
    """Read a suite's environment, or the list of them that makes a matrix."""
    if isinstance(value, str | Declaration):
        return reference(value)
    if not (names := tuple(dict.fromkeys(map(reference, items(value))))):
        raise ValueError("this is empty, so nothing would run; name an environment")
    return names


def url(value: object) -> str:
    return trimmed(_path_as_text(value))


def price(value: object) -> float:
    """Read the price of an hour, such as 2.5 or "$2.50/h". The currency is ignored."""
    written = str(value).strip().lower()
    match = re.fullmatch(
        r"[$€£¥]? ?(\d+(?:\.\d+)?) ?(?:[$€£¥]|[a-z]{3})? ?(?:/ ?h(?:r|our)?)?", written
    )
    if not match:
        raise ValueError(f"{value!r} is not the price of an hour; write a number, such as 2.50")
    return float(match[1])


def script(value: object) -> str:
    return text(value).replace("\r\n", "\n")


def name(value: object) -> str:
    if (written := trimmed(value)).startswith("-"):
        raise ValueError(f'{value!r} would be read as an option; remove the leading "-"')
    return written


def reference(value: object) -> str:
    """Read a reference to another declaration, given as its name or as the declaration itself."""
    if isinstance(value, Declaration):
        value = getattr(value, "name", None) or getattr(value, "id", None)
    return name(value)


def path(value: object) -> str:
    place, separator, names = trimmed(_path_as_text(value)).partition("::")
    return posixpath.normpath(place.replace("\\", "/")) + separator + names


def source(value: object) -> str:
    """Read a path in `sources`, where a leading "!" excludes it."""
    if isinstance(value, str) and value.strip().startswith("!"):
        return "!" + path(value.strip()[1:])
    return path(value)


def ignored(value: object) -> tuple[str, ...]:
    """Read the paths of `ignore`, where a leading "!" makes an exception to an earlier path."""
    paths = tuple(map(source, items(value)))
    if paths and paths[0].startswith("!"):
        raise ValueError(
            f'"{paths[0]}" makes an exception to nothing; put it after the path that contains it'
        )
    return paths


def items(value: object) -> list[object]:
    """Return the members of a list. A single value stands for a list of one."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return [value]
    return sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)


def list_of(read: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    """Return a reader for a list whose members are each read with `read`."""
    return lambda value: tuple(map(read, items(value)))


def abilities(value: object) -> frozenset[str]:
    return frozenset(text(ability).strip().lower() for ability in items(value))


def arguments(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        try:
            return tuple(shlex.split(_without_nul(value)))
        except ValueError as error:
            raise ValueError(f"{value!r} cannot be split ({error}); give a list") from None
    return tuple(map(_word, items(value)))


def ssh_host(value: object) -> str:
    if (host := trimmed(value)).startswith("-") or len(host.split()) > 1:
        raise ValueError(
            f'{value!r} is not a host; write "HOST" or "USER@HOST", and put any port or other '
            "option into ~/.ssh/config"
        )
    return host


def remote_folder(value: object) -> str:
    folder = trimmed(_path_as_text(value))
    if not folder.startswith(("/", "~", "$")):
        raise ValueError(
            f'{value!r} is relative; start it with "/", "~/" or a variable that is set on the '
            "cluster, such as $SCRATCH"
        )
    return folder


def slurm_options(value: object) -> tuple[str, ...]:
    """Read options for sbatch. One item may hold an option and its value, as in "-p gpu"."""
    if value is True:
        return ()
    words: list[str] = []
    for word in arguments(value):
        words += word.split(maxsplit=1) if re.match(r"-[\w-]+\s", word) else [word]
    for previous, word in zip(["", *words], words, strict=False):
        name = word.partition("=")[0] if word.startswith("--") else word[:2]  # as in -a1-3
        if name in _NOT_ONE_JOB:
            raise ValueError(
                f"{word} cannot be used, since each job is submitted and watched singly; remove it"
            )
        # sbatch would take such a word for the job's script.
        if not word.startswith("-") and (not previous.startswith("-") or "=" in previous):
            raise ValueError(f'{word!r} is not an option of sbatch; write as in "--partition=gpu"')
    return tuple(words)


def _word(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike):
        raise ValueError(f'{value!r} is not a text; put it in quotes, as in "1"')
    return _without_nul(str(value))


def variables(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError('this is not a mapping; write it as {"NAME": "value"}')
    for key in value:
        if not isinstance(key, str) or not re.fullmatch(r"[^=\0\s]+", key):
            raise ValueError(f'{key!r} cannot name a variable; write it as {{"NAME": "value"}}')
        if key in MASKS:
            raise ValueError(
                f"{key} chooses devices, which nox-tiers does for each test; remove it, and say "
                "how many devices the tests need with devices="
            )
    return {key: _word(item) for key, item in value.items()}


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is not usable; write True or False, with no quotes")
    return value


def exclusive(value: object) -> str | None:
    """Return what a suite has to itself: "host" for True, "run" for "run", and None for False."""
    if str(value).strip().lower() == "run":
        return "run"
    try:
        return "host" if flag(value) else None
    except ValueError as error:
        raise ValueError(f'{error}; or "run"') from None


def number_from(least: int, most: float = math.inf) -> Callable[[object], int]:
    def read(value: object) -> int:
        if isinstance(value, str) and value.strip().isdecimal():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise ValueError(f"{value!r} is not usable; give a whole number of {least} or more")
        if value > most:
            raise ValueError(f"{value} is over the limit; give at most {most}")
        return value

    return read


def one_of(*choices: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if (choice := re.sub(r"[- ]", "_", str(value).strip().lower())) not in choices:
            raise ValueError(
                f"{value!r} is not one of {', '.join(choices)}; {suggest(choice, choices)}"
            )
        return choice

    return read


def duration(value: object) -> float:
    """Read a duration in seconds. Unlike a time limit, it may be zero."""
    return value.total_seconds() if isinstance(value, timedelta) else parse_duration(value)


def time_limit(value: object) -> float:
    if (seconds := duration(value)) <= 0:
        raise ValueError(f"{value!r} leaves no time; give a longer one, or leave it out")
    return seconds


def word_or_number(word: str, least: int) -> Callable[[object], int | str]:
    """Return a reader that accepts one word, such as "auto", or a number of `least` or more."""

    def read(value: object) -> int | str:
        if str(value).strip().lower() == word:
            return word
        try:
            return number_from(least)(value)
        except ValueError as error:
            raise ValueError(f'{error}, or "{word}"') from None

    return read


def marks(value: object) -> str:
    """Read a -m expression. Its syntax is checked now, so that even `nox -l` reports a mistake."""
    if not isinstance(value, str):
        raise ValueError(f'{value!r} is not a text; write one expression, such as "a or b"')
    expression = " ".join(text(value).split())
    try:
        evaluate(expression, lambda _: True)
    except ValueError:
        remedy = 'join marks with "and", "or", "not"'
        raise ValueError(f"{value!r} is not a mark expression; {remedy}") from None
    return expression


def regex(value: object) -> str:
    try:
        return re.compile(text(value)).pattern
    except re.error as error:
        raise ValueError(f"{value!r} is not a regular expression ({error}); escape it") from None


def day(value: object) -> date:
    if isinstance(value, date):
        return value.date() if isinstance(value, datetime) else value
    try:
        return datetime.strptime(str(value).strip().replace("/", "-"), "%Y-%m-%d").date()
    except ValueError:
        raise ValueError(f'{value!r} is not a clear date; write it as "2030-01-31"') from None


def function(value: object) -> object:
    if not callable(value):
        raise ValueError(f"{value!r} is not a function; pass the function, without calling it")
    return value


def step(value: object) -> dict[str, Any]:
    """Read the raw keys of a Buildkite step, whose values must be expressible as JSON."""
    if not isinstance(value, Mapping):
        raise ValueError('this is not a mapping; give Buildkite\'s keys, as in {"priority": 1}')
    return {text(key): _json_value(item) for key, item in value.items()}


def _json_value(value: object) -> object:
    if isinstance(value, Mapping):
        return step(value)
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    raise ValueError(f"{value!r} cannot go into a pipeline; use texts, numbers, lists and mappings")
