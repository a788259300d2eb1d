"""We delete and replace only what we wrote."""

import os
import stat

import pytest

from nox_tiers.cli.running.folders import empty_folder, prune_run_folders
from nox_tiers.errors import UserError
from nox_tiers.storage import write_whole


@pytest.mark.parametrize(
    "name",
    ["result.json", "junit.xml", "report.html", "events.jsonl", "usage.json.gz", "logs/gw0.log"],
)
def test_a_folder_is_refused_for_any_file_that_a_run_would_replace(tmp_path, name):
    (tmp_path / "logs").mkdir()
    (tmp_path / name).write_text('{"format": 1, "status": "done"}')
    with pytest.raises(UserError, match=f"{name}, which nox-tiers did not write"):
        empty_folder(tmp_path)
    assert (tmp_path / name).exists()


def test_pruning_leaves_what_someone_added_to_a_run_folder(tmp_path):
    runs = [tmp_path / f".nox-tiers/runs/20260101T0000{n:02}-l2-abcd" for n in range(32)]
    for age, folder in enumerate(runs):
        (folder / "logs").mkdir(parents=True)
        for name in ("events.jsonl", "logs/gw0.log"):
            (folder / name).touch()
        os.utime(folder / "events.jsonl", (age, age))
    (runs[1] / "notes.txt").touch()
    prune_run_folders(tmp_path)
    assert not runs[0].exists()
    assert [file.name for file in runs[1].iterdir()] == ["notes.txt"]
    assert (runs[2] / "events.jsonl").exists()


def test_a_file_that_is_written_whole_keeps_its_link_its_mode_and_its_kind(tmp_path):
    real, link, pipe = (tmp_path / name for name in ("real", "link", "pipe"))
    real.touch(mode=0o600)
    link.symlink_to(real)
    write_whole(link, "new")
    assert (link.is_symlink(), real.read_text()) == (True, "new")
    assert stat.S_IMODE(real.stat().st_mode) == 0o600
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_whole(pipe, "through")
    assert (os.read(reader, 100), pipe.is_fifo()) == (b"through", True)
    os.close(reader)
