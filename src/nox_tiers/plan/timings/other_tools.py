"""Reads the timings of other tools: JUnit XML, and pytest-split's .test_durations."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

from nox_tiers.errors import UserError
from nox_tiers.plan.timings.format import (
    ANY_HARDWARE,
    FileTimings,
    HardwareTimings,
    Timings,
    is_seconds,
)
from nox_tiers.storage import read_limited


def read_foreign(path: Path, root: Path) -> tuple[Timings, int]:
    """Return the timings in another tool's file, and how many of its tests are unknown here."""
    is_xml = path.suffix.lower() == ".xml"
    files: dict[str, FileTimings] = {}
    unknown_tests = 0
    for test_id, written in _junit(path, root) if is_xml else _durations(path, root):
        if test_id is None:
            unknown_tests += 1
            continue
        file, _, name = test_id.partition("::")
        # Under --dist loadgroup, many releases of xdist add "@group" to an id.
        name = re.sub(r"@[^\]]*$", "", name)
        seconds = _seconds(written, path, test_id)
        tests = files.setdefault(file.replace("\\", "/"), FileTimings()).tests
        tests[name] = max(round(seconds, 3), tests.get(name, 0.0))
    return Timings(hardware={ANY_HARDWARE: HardwareTimings(files=files)}), unknown_tests


def _seconds(written: object, path: Path, test_id: str) -> float:
    try:
        seconds = float(str(written))
    except ValueError:
        seconds = -1.0
    if not is_seconds(seconds):
        raise UserError(f"{path}: the time of {test_id} is {written!r}; write seconds, as in 1.5")
    return seconds


def _durations(path: Path, root: Path) -> Iterator[tuple[str | None, object]]:
    """Yield each test's id, or None if its file is not here, and its time as written."""
    remedy = "give pytest-split's .test_durations, a JUnit file named *.xml, or a run's folder"
    try:
        raw = json.loads(read_limited(path))
        pairs = dict(raw)  # Older releases of pytest-split wrote a list of pairs.
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not JSON ({error.msg}); {remedy}") from None
    except (ValueError, TypeError, RecursionError):
        raise UserError(f"{path}: not a mapping of test ids to seconds; {remedy}") from None
    is_file = cache(lambda name: os.path.isfile(root / name.replace("\\", "/")))  # noqa: PTH113
    for key, value in pairs.items():
        file, _, name = str(key).partition("::")
        yield key if name and is_file(file) else None, value


def _junit(path: Path, root: Path) -> Iterator[tuple[str | None, object]]:
    """Yield each passed test's id, or None if its file is not here, and its time as written."""
    try:
        tree = ElementTree.fromstring(read_limited(path))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(
            f"{path}: not XML ({error}); write it again with pytest --junitxml"
        ) from None

    @cache
    def id_of_class(classname: str, file: str) -> str | None:
        """Turn tests.a.TestB back into tests/a.py::TestB, by seeing which file exists."""
        words = classname.split(".")
        for count in range(len(words), 0, -1):
            for candidate in ("/".join(words[:count]) + ".py", file):
                dotted = candidate.removesuffix(".py").replace("/", ".")
                if dotted == ".".join(words[:count]) and os.path.isfile(root / candidate):  # noqa: PTH113
                    return "::".join([candidate, *words[count:]])
        return None

    for case in tree.iter("testcase"):
        if not any(case.find(tag) is not None for tag in ("skipped", "failure", "error")):
            parent = id_of_class(case.get("classname", ""), case.get("file", ""))
            yield parent and f"{parent}::{case.get('name', '')}", case.get("time", "0")
