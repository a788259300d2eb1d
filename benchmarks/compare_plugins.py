"""Comparing what plugins write or send, under plain pytest and under nox-tiers.

One small project runs on two declared devices, with several workers in turn, and as one suite, as
two suites and with --serial. Times, ids of runs and the order of tests are left out.
"""

import html
import json
import os
import re
import shutil
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from xml.etree import ElementTree

import oracle

PLUGINS = [
    "syrupy",
    "pytest-html",
    "allure-pytest",
    "pytest-reportlog",
    "pytest-json-report",
    "pytest-benchmark",
    "buildkite-test-collector",
]

TESTS = """
import logging, os, pytest
cards = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
@pytest.mark.devices(1, memory="8GiB")
def test_one(snapshot): assert snapshot == "one"
@pytest.mark.devices(2)
def test_two(snapshot): assert snapshot == "two"
@pytest.mark.skipif(cards < 2, reason="few")
def test_pair(snapshot): assert snapshot == "pair"
@pytest.mark.parametrize("n", [1, 2])
def test_logs(n, record_property):
    record_property("n", n)
    logging.warning("from %s %s", __name__, n)
@pytest.mark.skip(reason="never")
def test_skips(): pass
@pytest.mark.xfail
def test_xfails(): assert False
def test_speed(benchmark): benchmark.pedantic(sum, [[1, 2]], rounds=2)
def test_fails(): assert not os.path.exists("failing")
"""
SNAPSHOTS = "# serializer version: 1\n" + "".join(
    f"# name: test_{name}\n  '{name}'\n# ---\n" for name in ("one", "pair", "two")
)
STALE = SNAPSHOTS + "# name: test_zombie\n  'gone'\n# ---\n"
LAYOUTS = {
    "one suite": ("Suite('all', paths=['tests'], devices=1)", []),
    "two suites": ("[Suite(n, paths=[f'tests/{n}'], devices=1) for n in 'ab']", []),
    "--serial": ("Suite('all', paths=['tests'], devices=1)", ["--serial"]),
}


def snapshots(root):
    files = root.glob("tests/*/__snapshots__/*")
    return [(file.name, file.read_text()) for file in files]


def pages(root):
    for page in root.glob("made/*.html"):
        for blob in re.findall(r'data-jsonblob="(.*?)"', page.read_text()):
            tests = json.loads(html.unescape(blob))["tests"]
            yield from ((test, each["result"]) for test in tests for each in tests[test])


def allure_results(root):
    results = (json.loads(file.read_text()) for file in root.glob("made/*-result.json"))
    return [(each["fullName"], each["name"], each["status"]) for each in results]


def report_log(root):
    lines = map(json.loads, (root / "made" / "log.jsonl").read_text().splitlines())
    reports = (each for each in lines if each["$report_type"] == "TestReport")
    return [(each["nodeid"], each["when"], each["outcome"]) for each in reports]


def json_report(root):
    report = json.loads((root / "made" / "report.json").read_text())
    tests = [(each["nodeid"], each["outcome"]) for each in report["tests"]]
    return [*tests, *report["summary"].items(), ("exitcode", report["exitcode"])]


def benchmarks(root):
    report = json.loads((root / "made" / "speed.json").read_text())
    return [(each["fullname"], each["stats"]["rounds"]) for each in report["benchmarks"]]


def uploads(root):
    results = map(json.loads, (root / "uploads.jsonl").read_text().splitlines())
    saved = json.loads((root / "made" / "results.json").read_text())
    both = [*(("sent", each) for each in results), *(("saved", each) for each in saved)]
    return [(how, each["scope"], each["name"], each["result"]) for how, each in both]


def junit_and_log(root):
    for case in ElementTree.parse(root / "made" / "own.xml").iter("testcase"):
        inside = tuple((each.tag, each.get("value")) for each in case.iter())
        yield case.get("classname"), case.get("name"), inside
    yield from re.findall(r"from .*", (root / "made" / "tests.log").read_text())


class Case(NamedTuple):
    name: str
    options: list[str]
    read: Callable
    paths: tuple[str, ...] = ()
    snapshots: str = SNAPSHOTS
    failing: bool = True
    shards: int = 1


CASES = [
    Case("syrupy, stale", [], snapshots, snapshots=STALE, failing=False),
    Case("syrupy, update", ["--snapshot-update"], snapshots, snapshots=STALE, failing=False),
    Case("syrupy, new", ["--snapshot-update"], snapshots, snapshots="", failing=False),
    Case("syrupy, one id", ["--snapshot-update"], snapshots, ("tests/a/test_a.py::test_one",)),
    Case("syrupy, shards", ["--snapshot-update", "-k", "test_"], snapshots, shards=2),
    Case("pytest-html", ["--html=made/page.html"], pages),
    Case("allure-pytest", ["--alluredir=made", "--clean-alluredir"], allure_results),
    Case("pytest-reportlog", ["--report-log=made/log.jsonl"], report_log),
    Case(
        "pytest-json-report", ["--json-report", "--json-report-file=made/report.json"], json_report
    ),
    Case("pytest-benchmark", ["--benchmark-json=made/speed.json"], benchmarks),
    Case("Buildkite's collector", ["--json=made/results.json"], uploads),
    Case(
        "JUnit and --log-file",
        ["--", "--junitxml=made/own.xml", "--log-file=made/tests.log"],
        junit_and_log,
    ),
]


@contextmanager
def mock_test_engine(file):
    """Buildkite's upload service, on loopback. Gives the variables that lead to it."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            upload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with file.open("a") as lines:
                lines.write("".join(json.dumps(each) + "\n" for each in upload["data"]))
            self.send_response(202)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield {"BUILDKITE_ANALYTICS_API_URL": url, "BUILDKITE_ANALYTICS_TOKEN": "for-the-mock"}
        server.shutdown()


def write_project(root, case, suites):
    shutil.rmtree(root, ignore_errors=True)
    files = {
        "noxfile.py": oracle.NOXFILE,
        "pytest.ini": "[pytest]\n",
        "sessions/ci.py": f"from nox_tiers import *\nl2 = Tier('l2')\nsuites = {suites}\n",
        "made/earlier-result.json": '{"fullName": "earlier", "name": "", "status": ""}',
    }
    files |= {"failing": ""} if case.failing else {}
    for name in "ab":
        files[f"tests/{name}/test_{name}.py"] = TESTS
        if case.snapshots:
            files[f"tests/{name}/__snapshots__/test_{name}.ambr"] = case.snapshots
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def what_is_left(case, root):
    try:
        return Counter(case.read(root))
    except (OSError, ValueError, ElementTree.ParseError) as error:
        return Counter([repr(error)])


def compare_case(python, root, case, layouts, env):
    write_project(root, case, None)
    options = [each for each in case.options if each != "--"]
    theirs = oracle.plain_pytest(python, root, [*(case.paths or ["tests"]), *options], env)
    expected = what_is_left(case, root)
    count = 0
    for layout, (suites, more) in layouts.items():
        write_project(root, case, suites)
        args = [*more, *case.paths, *case.options]
        ours = oracle.nox_tiers(python, root, args, env, case.shards)
        left = what_is_left(case, root)
        found = oracle.differences(theirs, ours) + ["pytest left nothing"] * (expected.total() < 2)
        found += [f"only pytest left {each}" for each in (expected - left).elements()]
        found += [f"only nox-tiers left {each}" for each in (left - expected).elements()]
        print(f"  {case.name:24}{layout:12}{len(found)} differ, of {expected.total()} entries")
        for line in found[:6]:
            print(f"    {line}")
        count += len(found)
    return count


def compare_all(python, folder, *, quick):
    root = folder / "project"
    layouts = {"two suites": LAYOUTS["two suites"]} if quick else LAYOUTS
    env = os.environ | {"NOX_TIERS_DEVICES": "2xH100:80GiB", "CUDA_VISIBLE_DEVICES": "0,1"}
    with mock_test_engine(root / "uploads.jsonl") as collector:
        return sum(compare_case(python, root, case, layouts, env | collector) for case in CASES)
