"""Ids, output and reasons may hold any character, at any length."""

import json

from support.fake_agent_tools import call
from support.probing import assert_red, junit_cases, notes, write

TEXTS = [
    "new\nline\r\ttab",
    "\x00\x01\x1b[31m\x7f\x85",
    "]]><a b='c'>&amp;\"",
    "[/bold] {0} %s $(x) * ?",
    "a::b/../c@group#2",
    "日本語 🙂 \u202e \u2028 \ufffe\uffff",
    "lone \udc80 \ud800",
    "x" * 200_000,
]
RAW_IDS = "disable_test_id_escaping_and_forfeit_all_rights_to_community_support = true\n"


def test_ids_stay_intact_through_a_run_and_a_resume(project):
    texts = [text for text in TEXTS if "\ud800" not in text]  # pytest fails on those
    project.write("pytest.ini", f"[pytest]\npythonpath = .\n{RAW_IDS}")
    write(
        project,
        "tests/test_ü [1].py",
        f"""
        @pytest.mark.parametrize("text", {texts!a})
        def test_it(text, request): note("ids", request.node.nodeid)
        """,
    )
    run = project.run()
    ids = notes(project, "ids")
    assert len(ids) == len(texts), run.output[-3000:]
    assert [(row["id"], row["outcome"]) for row in run.rows] == [(each, "passed") for each in ids]
    assert len(junit_cases(run)) == len(ids)

    resumed = project.run("l2", "--resume", run.out)
    assert resumed.returncode == 0
    assert [row["id"] for row in resumed.rows] == notes(project, "ids") == ids


def test_any_output_leaves_reports_that_parse_and_tests_with_one_id_each_get_a_row(project):
    write(
        project,
        "tests/test_a.py",
        f"""
        each = pytest.mark.parametrize("text", {TEXTS!a}, ids=range({len(TEXTS)}))
        @each
        def test_skips(text): pytest.skip(text)
        @each
        def test_may_fail(text): pytest.xfail(text)
        @each
        def test_fails(text): raise ValueError(text)
        def test_bytes(): os.write(1, bytes(range(256))); assert False
        def test_flood(): os.write(1, b"line of a server's log\\n" * 300_000); assert False
        def test_bytes_then_a_crash(): os.write(2, bytes(range(256)) * 10_000); segfault()
        """,
    )
    write(
        project,
        "conftest.py",
        """
        def pytest_itemcollected(item):
            if "one_id" in item.nodeid:
                item._nodeid = item.nodeid.partition("[")[0]
                if hasattr(item, "_id"):  # Newer releases of pytest keep the id here.
                    item._id = item.parent.id.child("test_one_id")
        """,
    )
    same_id = "@pytest.mark.parametrize('n', range(3))\ndef test_one_id(n): assert n != 1"
    write(project, "tests/test_b.py", same_id)
    run = project.run(env={"LC_ALL": "C", "PYTHONIOENCODING": "ascii:strict"})
    kinds = {"skips": "skipped", "may_fail": "xfailed", "fails": "failed"}
    assert run.outcomes == {
        **{f"test_{name}[{n}]": kind for name, kind in kinds.items() for n in range(len(TEXTS))},
        "test_bytes": "failed",
        "test_flood": "failed",
        "test_bytes_then_a_crash": "crashed",
        "test_one_id": "passed",
        "test_one_id#2": "failed",
        "test_one_id#3": "passed",
    }
    assert run.row("test_skips[5]")["message"] == TEXTS[5]
    assert len(junit_cases(run)) == len(run.rows)
    assert (run.out / "result.json").stat().st_size < 5_000_000
    assert len(run.output) < 1_000_000
    assert_red(run)

    merged = project.scratch / "merged"
    call(project, "report", run.out, "--out", merged)
    assert json.loads((merged / "result.json").read_text())["tests"] == run.rows
