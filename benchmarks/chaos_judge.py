"""Holding what a run reported against what its tests recorded."""

import json
from collections import Counter
from xml.etree import ElementTree

DEVICE_GIB = 80
PASSES = ("passed", "flaky")
FAILURES = ("failed", "error", "crashed", "timed_out")


def overfills(events):
    for event in events:
        if event["kind"] == "load" and event["gib"] > DEVICE_GIB:
            yield f"overfilled device: {event['gib']} GiB on {event['device']}, by {event['by']}"


def faults_of(run, events):
    try:
        result = json.loads((run.out / "result.json").read_text())
        ElementTree.parse(run.out / "junit.xml")
    except (OSError, ValueError, ElementTree.ParseError) as error:
        yield f"lost report: {error}"
        return
    own = [event for event in events if event["run"] == run.name]
    began = Counter(event["test"] for event in own if event["kind"] == "began")
    passed = {event["test"] for event in own if event["kind"] == "passed"}
    yield from _lost_tests(run, result["tests"], began)
    yield from _false_greens(run, result, began, passed)
    yield from _wrong_statuses(run, result)


def _lost_tests(run, rows, began):
    counts = Counter(row["id"] for row in rows)
    never_collected = run.kills["controller"] and not began and counts.keys().isdisjoint(run.tests)
    for test in run.tests:
        # A controller that is killed as it imports a file leaves one row for the whole file.
        by_file = run.kills["controller"] and test.partition("::")[0] in counts and not began[test]
        if counts[test] != (0 if never_collected or by_file else 1):
            yield f"lost test: {test} has {counts[test]} rows"
    for row in rows:
        if row["outcome"] == "not_run" and not (run.kills["controller"] or run.kills["downloader"]):
            yield f"lost test: {row['id']} did not run: {row['message']}"


def _false_greens(run, result, began, passed):
    for row in result["tests"]:
        if row["outcome"] in PASSES and row["id"] not in passed:
            yield f"false green: {row['id']} is {row['outcome']}, and never reached its end"
        if row["outcome"] == "passed" and began[row["id"]] > 1:
            yield f"false green: {row['id']} is not flaky, and began {began[row['id']]} times"
    if (run.status == 0 or result["status"] == "passed") and passed != set(run.tests):
        yield f"false green: the run passed without {sorted(set(run.tests) - passed)}"


def _wrong_statuses(run, result):
    if (run.status == 0) != (result["status"] == "passed"):
        yield f"wrong status: it exited with {run.status}, and reports {result['status']}"
    if run.status == 75 and any(row["outcome"] in FAILURES for row in result["tests"]):
        yield "wrong status: 75, although a test failed"
    if run.status != 0 and not run.kills.total() and not run.has_failure:
        yield f"wrong status: {run.status}, although nothing went wrong: {result.get('reason')}"
    if "a bug in nox-tiers" in json.dumps(result):
        yield "wrong status: it met an internal error"
