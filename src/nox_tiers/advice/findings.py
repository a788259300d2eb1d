"""The findings of `audit`, and the matching of `Allow` declarations against them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from nox_tiers.project.paths import covers, file_of, is_glob
from nox_tiers.project.specs import AllowSpec, FindingKind


@dataclass(frozen=True)
class Finding:
    """A gap that `audit` reports."""

    kind: FindingKind
    subject: str  # This is the test, file, group, model or source, which an Allow can name.
    problem: str
    remedy: str
    allowed: str | None = None  # If an Allow excuses it, this is that Allow's reason.


def excuse(
    findings: Iterable[Finding], allows: Sequence[AllowSpec]
) -> tuple[list[Finding], list[AllowSpec]]:
    """Return the findings with `allowed` filled in, and the Allows that excuse nothing."""
    # Only patterns are tried on every finding, so that a long list of plain names stays cheap.
    by_subject: dict[str | None, list[AllowSpec]] = {}
    for allow in allows:
        key = None if _is_pattern(allow.subject) else allow.subject.rstrip("/")
        by_subject.setdefault(key, []).append(allow)
    judged, used = [], set()
    for finding in dict.fromkeys(findings):
        keys = [*enclosing_subjects(finding.subject), None]
        candidates = (allow for key in keys for allow in by_subject.get(key, ()))
        match = next((allow for allow in candidates if _excuses(allow, finding)), None)
        judged.append(replace(finding, allowed=match.reason) if match else finding)
        used.add(match)
    return judged, [allow for allow in allows if allow not in used]


def _is_pattern(subject: str) -> bool:
    # Brackets after a test's name are its parameters, and no wildcard.
    return is_glob(file_of(subject)) or "*" in subject or "?" in subject


def enclosing_subjects(subject: str) -> list[str]:
    """Return the subject, and each function, class, file and folder that contains it."""
    names = subject.partition("[")[0].split("::")
    nodes = ["::".join(names[:count]) for count in range(len(names), 0, -1)]
    return [subject, subject.rstrip("/"), *nodes, *map(str, PurePosixPath(names[0]).parents)]


def _excuses(allow: AllowSpec, finding: Finding) -> bool:
    name, subject = allow.subject.rstrip("/"), finding.subject.rstrip("/")
    return allow.kind == finding.kind and (covers(name, subject) or fnmatchcase(subject, name))
