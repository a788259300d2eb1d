"""Writing junit.xml, which has a test suite for each job and a test case for each row."""

from __future__ import annotations

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from nox_tiers.results.outcomes import MEANINGS
from nox_tiers.results.result import Result, Row
from nox_tiers.terminal_text import printable
from nox_tiers.wording import raised_error


def junit_xml(result: Result) -> str:
    jobs: dict[tuple[str, str, str], list[Row]] = {}
    for row in result.tests:
        jobs.setdefault(row.job_key, []).append(row)
    root = Element("testsuites", name="nox-tiers")
    for key, rows in jobs.items():
        suite = SubElement(root, "testsuite", name=_text("/".join(key)))
        suite.extend([_case(row) for row in rows])
    has_red_case = any(MEANINGS[row.outcome].junit in ("failure", "error") for row in result.tests)
    if result.status != "passed" and not has_red_case:  # The file must not look green.
        suite = SubElement(root, "testsuite", name="nox-tiers")
        case = SubElement(suite, "testcase", classname="nox-tiers", name="run", time="0")
        SubElement(case, "error", type=result.status, message=_text(result.reason))
    for element in (*root, root):
        cases = list(element.iter("testcase"))
        kinds = Counter(child.tag for case in cases for child in case)
        element.attrib |= {
            "tests": str(len(cases)),
            "failures": str(kinds["failure"]),
            "errors": str(kinds["error"]),
            "skipped": str(kinds["skipped"]),
            "time": f"{sum(float(case.attrib['time']) for case in cases):.3f}",
        }
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode") + "\n"


def _case(row: Row) -> Element:
    """Return a test case, named as pytest names it so that services keep each test's history."""
    path, bracket, parameters = row.id.partition("[")
    file, *names = path.split("::")
    *containers, name = [file.removesuffix(".py").replace("/", "."), *names]
    case = Element(
        "testcase",
        classname=_text(".".join(containers)),
        name=_text(name + bracket + parameters),
        file=_text(file),
        time=f"{row.seconds:.3f}",
    )
    flaky = [("flaky", f"{row.attempts} attempts")] if row.outcome == "flaky" else []
    if flaky or row.properties:
        properties = SubElement(case, "properties")
        for key, value in (*row.properties, *flaky):
            SubElement(properties, "property", name=_text(key), value=_text(value))
    if tag := MEANINGS[row.outcome].junit:
        detail = SubElement(case, tag, type=row.outcome, message=_text(headline(row.message)))
        detail.text = _text(row.message)
    return case


def headline(message: str) -> str:
    """Return the one line that best says what went wrong."""
    return (raised_error(message) or message.strip().partition("\n")[0])[:500]


def _text(text: str) -> str:
    """Spell out the characters that XML does not allow."""
    return printable(text).replace("\ufffe", "\\ufffe").replace("\uffff", "\\uffff")
