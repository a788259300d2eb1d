"""Find tests that never run, hardware that nothing mandatory covers, and other gaps."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence

from nox_tiers.advice.code_reading import ProjectFiles
from nox_tiers.advice.findings import Finding, excuse
from nox_tiers.advice.path_audit import audit_paths, audit_unclaimed, unclaimed_files
from nox_tiers.cli.arguments import Call, Parser
from nox_tiers.cli.running.folders import state_folder
from nox_tiers.plan.changes.ownership import ignore_for
from nox_tiers.plan.job import Request
from nox_tiers.plan.resolving import jobs_of
from nox_tiers.project.specs import Project
from nox_tiers.storage import to_json
from nox_tiers.terminal_text import indented, one_line, show
from nox_tiers.units import count_of
from nox_tiers.wording import listing

_MOST_SHOWN = 50  # This many causes are shown for each kind of finding.
_MOST_ALIKE = 10  # This many findings are shown for each cause.


def main(call: Call) -> int:
    parser = Parser(call, __doc__)
    parser.add_argument("--quick", action="store_true", help="check paths only, and import no test")
    parser.add_json()
    options = parser.parse_args(call.arguments)
    project = call.project
    jobs = [job for tier in project.tiers.values() for job in jobs_of(project, tier)]
    files = ProjectFiles(project.root)
    by_tier = unclaimed_files(project)
    unclaimed = sorted({file for of_tier in by_tier.values() for file in of_tier})
    findings = [*audit_paths(project, jobs, files), *audit_unclaimed(project, by_tier)]
    if not options.quick:
        from nox_tiers.advice.survey import survey
        from nox_tiers.advice.survey_audit import audit_survey
        from nox_tiers.host.inventory import find_machine

        state_folder(project.root)
        machine = find_machine(os.environ)
        parts = survey(project, machine, Request(no_venv=call.no_venv)).parts
        findings += audit_survey(project, parts, files, machine)
    findings, unused = excuse(findings, project.allows)
    standing = [finding for finding in findings if finding.allowed is None]
    allowed = [finding for finding in findings if finding.allowed is not None]
    if options.quick:  # An Allow may be for a finding that only a full audit makes.
        unused = []
    if options.json:
        facts = {"findings": standing, "allowed": allowed, "unused_allows": unused}
        show(to_json(facts | {"unclaimed": unclaimed}, indent=1))
        return int(bool(standing))
    lines = list(_finding_lines(standing))
    if unclaimed and all(finding.kind != "unclaimed" for finding in findings):
        lines += _unclaimed_note(project, unclaimed, by_tier)
    for allow in unused:
        entry = one_line(f"Allow({allow.kind!r}, {allow.subject!r})")
        lines.append(f"note: {entry} excuses nothing; remove it")
    total = count_of(len(standing), "finding")
    if allowed:
        total += f", and {len(allowed):,} allowed"
    show("\n".join([*lines, total]))
    return int(bool(standing))


def _unclaimed_note(
    project: Project, unclaimed: Sequence[str], by_tier: Mapping[str, list[str]]
) -> Iterator[str]:
    yield "note: no suite claims these, so a change to one runs every mandatory suite:"
    yield indented(listing(map(one_line, unclaimed), most=_MOST_SHOWN))
    for name, files in by_tier.items():
        if files:
            remedy = one_line(ignore_for(project.tiers[name], files))
            yield indented(f'-> for those that no test needs, give Tier("{name}") {remedy}')


def _finding_lines(findings: Sequence[Finding]) -> Iterator[str]:
    """Yield the findings by kind. Those with the same cause and remedy are explained only once."""
    causes: dict[str, dict[str, list[str]]] = {}
    for finding in findings:
        cause = f"{finding.problem}\n-> {finding.remedy}"
        causes.setdefault(finding.kind, {}).setdefault(cause, []).append(finding.subject)
    for kind, subjects_by_cause in causes.items():
        groups = list(subjects_by_cause.items())
        for cause, subjects in groups[:_MOST_SHOWN]:
            yield from (f"{kind}: {one_line(subject)}" for subject in subjects[:_MOST_ALIKE])
            if len(subjects) > _MOST_ALIKE:
                yield f"{kind}: and {len(subjects) - _MOST_ALIKE:,} more like these; see --json"
            yield indented(cause)
        if hidden := sum(len(subjects) for _, subjects in groups[_MOST_SHOWN:]):
            yield f"{kind}: and {hidden:,} more; see --json"
    if findings:
        example = f'Allow("{findings[0].kind}", {to_json(findings[0].subject)}, reason="...")'
        yield f"\nTo accept one, add to sessions/: allowed = [{one_line(example)}]"
