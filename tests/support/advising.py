"""Helpers that ask the tools for facts, and give them timings that no run had to wait for."""

import json


def facts(project, tool, *args, status=0):
    """Return what a tool prints with --json."""
    done = project.tool(tool, "--json", *args)
    assert done.returncode == status, done.output
    return json.loads(done.stdout)


def write_timings(project, hardware, seconds_by_id):
    files = {}
    for test, seconds in seconds_by_id.items():
        file, _, name = test.partition("::")
        files.setdefault(file, {"tests": {}})["tests"][name] = seconds
    timings = {"format": 1, "hardware": {hardware: {"files": files}}}
    project.write("sessions/timings.json", json.dumps(timings))


def edit(project, name, old, new):
    text = (project.root / name).read_text()
    assert old in text
    project.write(name, text.replace(old, new))


def users_files(project):
    """Return the content of each file of the project, to show that a tool edits none."""
    files = (path for path in project.root.rglob("*") if path.is_file())
    state_folders = {".nox-tiers", ".nox", "__pycache__"}
    return {path: path.read_bytes() for path in files if state_folders.isdisjoint(path.parts)}
