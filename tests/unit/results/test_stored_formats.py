"""What each released format stored still opens, whole. Add a folder; never edit one."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from nox_tiers.plan.job import JobKey
from nox_tiers.plan.timings import learning
from nox_tiers.results.folders import read_folder
from nox_tiers.results.history.last_failed import read_failed
from nox_tiers.storage import to_json
from nox_tiers.usage import stored as usage_files
from nox_tiers.usage.columns import numbers_in, unpack

FORMATS = sorted((Path(__file__).parents[2] / "data" / "formats").iterdir())
each_format = pytest.mark.parametrize("stored", FORMATS, ids=lambda folder: folder.name)


def contains(now, then):
    """Later releases may add fields, and may lose none."""
    if isinstance(then, dict):
        return all(key in now and contains(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(contains, now, then))
    return now == then


@each_format
@pytest.mark.parametrize("name", ["result.json", "events.jsonl"])
def test_a_run_folder_opens_from_its_result_or_its_journal(stored, name, tmp_path):
    shutil.copy(stored / "run" / name, tmp_path)
    then = json.loads((stored / "run" / "result.json").read_text())
    assert contains(json.loads(to_json(read_folder(tmp_path))), then)


@each_format
def test_timings_and_last_failures_open(stored, tmp_path):
    for folder in ("sessions", ".nox-tiers"):
        shutil.copytree(stored, tmp_path / folder)
    then = json.loads((stored / "timings.json").read_text())
    for read in (learning.read_committed, learning.read_learned):
        assert contains(json.loads(to_json(read(tmp_path))), then)
    assert read_failed(tmp_path).of(JobKey("l2", "engine", "any")) == [
        "tests/test_a.py::test_fails"
    ]


@each_format
def test_a_record_of_usage_opens(stored):
    text = (stored / "usage.json").read_bytes()
    usage = usage_files.decode(gzip.compress(text), "usage")
    assert contains(json.loads(gzip.decompress(usage_files.encode(usage))), json.loads(text))
    [recording] = usage.recordings
    # One that does not name its rules must not pass for a record of today's.
    assert recording.rules == json.loads(text)["recordings"][0].get("rules", 0)
    users = unpack(recording.columns[recording.used["engine.py"]["limit"]], len(recording.tests))
    assert [recording.tests[at] for at in numbers_in(users)] == ["tests/test_a.py::test_a"]
