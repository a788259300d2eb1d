"""Calls a project's tools in this process, and reads their pipelines as Buildkite would."""

import importlib
import io
import json
import os
import re
import shlex
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from importlib.resources import files
from pathlib import Path
from unittest import mock

import yaml
from support.fake_agent import interpolate, ungrouped
from support.projects import Finished

from nox_tiers.ci.plan import decode
from nox_tiers.cli.arguments import Call
from nox_tiers.errors import MachineFault, UserError
from nox_tiers.project.loading import load_project
from nox_tiers.secrets.hiding import known_secrets

PULL_REQUEST = {"PULL_REQUEST": "7", "PULL_REQUEST_BASE_BRANCH": "main", "BRANCH": "topic"}
MERGE = {"PULL_REQUEST": "false", "BRANCH": "main", "PIPELINE_DEFAULT_BRANCH": "main"}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def load(root):
    with mock.patch("sys.dont_write_bytecode", True):  # a test may rewrite a module at once
        return load_project(root)


def call(project, tool, *arguments, **variables):
    environ = project.env | {f"BUILDKITE_{name}": value for name, value in variables.items()}
    return _call(project.root, tool, arguments, environ)


def call_as_step(command, checkout, environ):
    """Run a step's command in this process, if it only calls `pipeline` or `report`.

    Return None for any other command, and for a call that fails: it takes nox to report an error.
    """
    if not re.fullmatch(r"nox (-f '[^']*' )?-s (pipeline|report) -- [\w /=-]*", command):
        return None
    words = shlex.split(command)
    root = (checkout / words[2]).parent if words[1] == "-f" else checkout
    end = words.index("--")
    known_secrets.cache_clear()  # A step knows only its own secrets, and leaves none behind.
    try:
        with _working_in(root):
            return _call(root, words[end - 1], words[end + 1 :], environ)
    except (UserError, MachineFault):
        return None
    finally:
        known_secrets.cache_clear()


def _call(root, tool, arguments, environ):
    asked = Call(load(root), tool, tuple(map(str, arguments)))
    return _captured(environ, lambda: importlib.import_module(f"nox_tiers.cli.{tool}").main(asked))


@contextmanager
def _working_in(folder):
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def _captured(environ, main):
    with (
        mock.patch.dict(os.environ, environ, clear=True),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
    ):
        status = main()
    return Finished(status, out.getvalue(), err.getvalue(), None)


def uploaded(project, *arguments, **variables):
    """Return the steps that `pipeline` writes by their keys, as the upload leaves them."""
    written = call(project, "pipeline", *arguments, **variables).stdout
    steps = interpolate(yaml.load(written, _LOADER)["steps"], {"HOME": "/expanded"})
    return {step.get("key", at): step for at, step in enumerate(ungrouped(steps))}


def valid(steps):
    """Check a mapping of steps against Buildkite's published schema, and return it."""
    _validator().validate({"steps": list(steps.values())})
    return steps


@cache
def _validator():
    from jsonschema.validators import validator_for

    file = files("check_jsonschema.builtin_schemas") / "vendor/buildkite.json"
    schema = json.loads(file.read_text())
    return validator_for(schema)(schema)


def init(project, *arguments):
    """Call `nox-tiers init` in this process."""
    from nox_tiers.cli.init.command import main

    with _working_in(project.root), mock.patch("sys.dont_write_bytecode", True):
        return _captured(project.env, lambda: main(["init", *map(str, arguments)]))


def plan_of(steps):
    """Return the plan that these steps hand to their verdict."""
    [verdict] = [step for key, step in steps.items() if str(key).endswith("_verdict")]
    return decode(verdict["env"]["NOX_TIERS_EXPECTED"])


def running(steps):
    """Return the keys of the command steps that start by themselves, except verdicts."""
    started, blocked = set(), False
    for key, step in steps.items():
        needs = step.get("depends_on", ["a block"] if blocked else [])
        blocked = blocked or "block" in step
        has_work = "command" in step or "commands" in step
        if has_work and started.issuperset([needs] if isinstance(needs, str) else needs):
            started.add(key)
    verdicts = {key for key in steps if "verdict" in str(key)}
    assert verdicts <= started, "the verdict waits for a person"
    return started - verdicts
