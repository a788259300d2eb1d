"""Helpers that ask the tools for facts, and give them timings that no run had to wait for."""

import importlib
import json
import multiprocessing
import os
import sys
import uuid
from dataclasses import replace
from functools import partial

from support.projects import PATIENCE, Finished

from nox_tiers.cli.arguments import Call, HelpShown
from nox_tiers.plan.job import Request
from nox_tiers.project.loading import load_project


def facts(project, tool, *args, status=0):
    """Return what a tool prints with --json, when it is run through nox."""
    return _parsed(project.tool(tool, "--json", *args), status)


def quick_facts(project, tool, *args, status=0):
    """Return the same as `facts`, without starting nox."""
    return _parsed(quick_tool(project, tool, "--json", *args), status)


def quick_tool(project, tool, *args):
    """Run a tool in a fork of this process, which saves the second that nox takes to start."""
    module = importlib.import_module(f"nox_tiers.cli.{tool}")
    return _in_a_fork(project, module.main, tool, args, None)


def quick_run(project, *args, env=None):
    """Run the tier l2 with real workers, as `project.run` does, but without starting nox."""
    out = project.scratch / f"out-{uuid.uuid4().hex[:8]}"
    main = partial(importlib.import_module("nox_tiers.cli.run").main, named=Request(tier="l2"))
    done = _in_a_fork(project, main, "l2", ("--out", out, *args), env)
    return replace(done, out=out)


def _in_a_fork(project, main, session, args, env):
    logs = [project.scratch / f"quick-tool.{stream}" for stream in ("out", "err")]

    def run():
        os.chdir(project.root)
        os.environ.clear()
        os.environ.update(project.env_with(env))
        sys.stdout, sys.stderr = (log.open("w") for log in logs)
        try:
            sys.exit(main(Call(load_project(project.root), session, tuple(map(str, args)))))
        except HelpShown:
            sys.exit(0)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(PATIENCE)
    process.kill()  # it is still running only if it hangs
    return Finished(process.exitcode, *(log.read_text() for log in logs), None)


def _parsed(done, status):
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
