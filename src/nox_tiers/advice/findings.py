"""An audit's findings, and the allowlist that excuses some."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from nox_tiers.records.paths import covers
from nox_tiers.records.project import AllowSpec, FindingKind


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    subject: str  # a test, file, group, model or source: what an Allow names
    problem: str
    remedy: str
    allowed: str | None = None  # the reason


def excuse(
    findings: Iterable[Finding], allows: Sequence[AllowSpec]
) -> tuple[list[Finding], list[AllowSpec]]:
    """Also returns the entries that excuse nothing."""
    judged, used = [], set()
    for finding in dict.fromkeys(findings):
        allow = next((each for each in allows if _excuses(each, finding)), None)
        judged.append(replace(finding, allowed=allow.reason) if allow else finding)
        used.add(allow)
    return judged, [allow for allow in allows if allow not in used]


def _excuses(allow: AllowSpec, finding: Finding) -> bool:
    name, subject = allow.subject.rstrip("/"), finding.subject
    return allow.kind == finding.kind and (covers(name, subject) or fnmatchcase(subject, name))
