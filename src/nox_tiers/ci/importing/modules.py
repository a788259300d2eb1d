"""Writes the modules of sessions/: tiers, hardware, and one for each file that was read."""

from __future__ import annotations

import json
import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from nox_tiers.ci.importing import shell
from nox_tiers.ci.importing.conversion import Converted, Imported
from nox_tiers.ci.importing.lines import Line
from nox_tiers.ci.importing.machines import Group
from nox_tiers.ci.importing.old_steps import OldStep
from nox_tiers.ci.importing.ordering import Pipeline
from nox_tiers.ci.importing.scripts import Script, exports
from nox_tiers.ci.importing.triggers import as_if_changed, either
from nox_tiers.project.python_source import (
    GeneratedCall,
    Names,
    Variable,
    assignment,
    comment,
    identifier,
    module,
)
from nox_tiers.project.step_keys import is_conditional, named_by
from nox_tiers.wording import listing

TO_GET_FASTER = (
    'Drop exclusive="run" from suites whose tests can run side by side.',
    "Drop ordered=True where a suite's parts do not depend on each other.",
    'Give suites devices="auto", or mark their tests, so that tests share devices.',
    'Record timings, and give long suites a budget= and shards="auto".',
    "Give suites sources=, so that a pull request runs only those that it affects.",
)
_MOST_NAMED = 60  # A note names at most this many of the steps that it is about.
_WORTH_A_NAME = 80  # A repeated value with more characters than this gets a variable.
# Only a suite with a setup may name paths that do not exist yet, so such a suite gets this one.
_EMPTY_SETUP = "true"
_ABOUT_EMPTY_SETUP = f'setup=["{_EMPTY_SETUP}"] allows missing paths; remove it once they exist.'


def modules_for(imported: Imported) -> dict[str, str]:
    """Return the text of each module by its file name."""
    comments: dict[str, str] = {}  # These go above the group or step that has this name.
    shared_notes = []  # A note that is about several of those is written once, in tiers.py.
    for note, about in imported.notes().items():
        if len(about) == 1:
            comments[about[0]] = comments.get(about[0], "") + comment(f"CHECK: {note}")
        else:
            shared_notes.append(f"{listing(about, _MOST_NAMED)}: {note}")
    texts = {"tiers.py": _tiers(imported.pipeline, shared_notes)}
    if imported.groups:
        blocks = [
            comments.get(name, "") + assignment(name, _hardware(name, group))
            for name, group in imported.groups.items()
        ]
        about_groups = "The queues. With no accelerator, a group's tests see no GPU."
        texts["hardware.py"] = module(about_groups, blocks)
    by_name: dict[str, list[Converted]] = {}  # A step and its mirror may have the same name.
    for step in imported.steps:
        by_name.setdefault(step.name, []).append(step)
    run_all, suites = imported.pipeline.run_all, _usable_in_after(imported.steps)
    by_file: dict[Path, dict[str, list[GeneratedCall]]] = {}
    for name, members in by_name.items():
        first = members[0]
        calls = [_suite(members, suites, run_all)] if first.script else _raw_steps(first, run_all)
        by_file.setdefault(first.old.entry.file, {})[name] = calls
        comments[name] = _origin(members) + comments.get(name, "")
        if first.script and first.absent and not first.script.setup:
            comments[name] += comment(_ABOUT_EMPTY_SETUP)
    headings = _headings_of_raw_steps(imported.steps)
    names = Names({"tiers", "hardware"})
    for file, of_file in by_file.items():
        # The word "test" is removed, since pytest would collect test_x.py or x_test.py.
        stem = names.take(re.sub(r"(?i)(?<![a-z])tests?(?![a-z])", " ", file.stem), "steps")
        texts[f"{identifier(stem)}.py"] = _steps(of_file, headings, comments)
    return texts


def _tiers(pipeline: Pipeline, notes: Sequence[str]) -> str:
    advice = comment("The suites behave as the old steps did. To get faster, in this order:")
    advice += "".join(comment(f"{rank}. {text}") for rank, text in enumerate(TO_GET_FASTER, 1))
    advice += "".join(comment(f"CHECK: {note}") for note in [*pipeline.notes, *notes])
    about = 'This tier has every step. Add budget="30m" to limit its time.'
    has_sources = pipeline.run_all or any(step.sources for step in pipeline.steps)
    if has_sources:
        about += (
            " As before, a changed file that is in no sources= runs nothing. It is safer to drop "
            'unclaimed=, and to name what no test reads, as in ignore=["*.md", "docs/"].'
        )
    unclaimed = "warn" if has_sources else None
    l2 = GeneratedCall(
        "Tier", "l2", on="pull_request", sources=pipeline.run_all, unclaimed=unclaimed
    )
    blocks = [advice, comment(about) + assignment("l2", l2)]
    if has_sources or any(step.optional for step in pipeline.steps):
        blocks.append(
            comment("This tier runs the optional steps too, whatever has changed.")
            + assignment("nightly", GeneratedCall("Tier", "nightly", on="schedule"))
        )
    blocks.append(
        comment("Nothing is installed: the steps' images or agents need nox-tiers beside pytest.")
        + assignment("default", GeneratedCall("Environment", "default", system=True))
    )
    return module("Imported from Buildkite. Search sessions/ for what is left to check.", blocks)


def _hardware(name: str, group: Group) -> GeneratedCall:
    step = {"plugins": json.loads(group.container)} if group.container else {}
    if "$" in group.queue:  # The upload fills in a variable in step=, but not in queue=.
        step["agents"] = {"queue": group.queue}
    return GeneratedCall(
        "Hardware",
        name,
        accelerator=group.accelerator,
        devices=group.devices or ("all" if group.has_gpus else None),
        memory=group.memory,
        queue=shell.with_defaults(group.queue) or "default",
        step=step,
        nox=group.nox,
        workdir=group.workdir,
    )


def _steps(
    calls: Mapping[str, list[GeneratedCall]],
    headings: Mapping[str, str],
    comments: Mapping[str, str],
) -> str:
    """Return the module for the steps of one file. Each argument is keyed by a step's name."""
    blocks = list(_name_repeats([call for of_name in calls.values() for call in of_name]))
    for heading, neighbours in groupby(calls, headings.get):
        names = list(neighbours)
        if heading:
            steps = [call.arguments[0] for name in names for call in calls[name]]
            group = GeneratedCall("Step", {"group": heading, "steps": steps})
            blocks.append("".join(comments[name] for name in names) + assignment(names[0], group))
        else:
            for name in names:
                value = calls[name][0] if len(calls[name]) == 1 else calls[name]
                blocks.append(comments[name] + assignment(name, value))
    return module("Imported steps. Buildkite gets step= and each Step just as written.", blocks)


def _usable_in_after(steps: Sequence[Converted]) -> dict[str, str]:
    """Map the old key of each step to its suite's name, if `after=` can replace depends_on.

    It cannot if the step has a mirror, since `after=` would wait for that too. Nor can it if the
    step has soft_fail or a condition, which `after=` ignores.
    """
    sizes = Counter(step.name for step in steps)
    return {
        step.old.key: step.name
        for step in steps
        if step.script and step.old.key and sizes[step.name] == 1
        if not step.old.fields.get("soft_fail") and not is_conditional(step.old.fields)
    }


def _headings_of_raw_steps(steps: Sequence[Converted]) -> dict[str, str]:
    """Return the heading of each raw step that can stay in a group, by the step's name.

    Steps that may be held, or may wait for a held one, stay outside groups.
    """
    if any(step.old.is_gate or step.old.optional for step in steps):
        return {}
    may_be_held = {step.old for step in steps if step.old.sources or step.old.runs_only_with_all}
    their_keys = {old.key for old in may_be_held}
    return {
        step.name: step.old.group_label
        for step in steps
        if step.old.group_label and not step.script and step.old not in may_be_held
        if their_keys.isdisjoint(map(named_by, step.old.needs or []))
    }


def _origin(members: Sequence[Converted]) -> str:
    """Return comments that say where a step and its mirror came from, and what they became."""
    sentences = []
    for step in members:
        old = step.old
        group = f', in the group "{old.group_label}"' if old.group_label else ""
        origin = "Its mirror, from" if old.mirror_of else "From"
        sentences.append(f"{origin} {old.entry.place()}{group}.")
        for reason in step.reasons:
            sentence = reason if step.kind == "suite" else f"a {step.kind}: {reason}"
            sentences.append(f"{sentence[0].upper()}{sentence[1:]}.")
        if old.optional and old.sources and not (step.script and (old.mirror_of or old).optional):
            sources = ", ".join(old.sources)
            sentences.append(f"It is optional, so a change to these does not start it: {sources}")
    return "".join(map(comment, sentences))


def _suite(
    members: Sequence[Converted], suites: Mapping[str, str], run_all: Sequence[str]
) -> GeneratedCall:
    """Return the Suite for a step and its mirror, which are the `members`.

    `suites` maps an old key to the name of its suite, for the suites that `after` can name.
    """
    first, script = members[0], members[0].script
    assert script
    alone = len(members) == 1
    needs = first.old.needs or []
    strict = alone and not first.old.fields.get("allow_dependency_failure")
    after = [need for need in needs if strict and isinstance(need, str) and need in suites]
    # An optional Target runs when its own sources change, and the old step did not. So the sources
    # of an optional step and its mirror go on the suite.
    shared = [member for member in members if member is first or first.old.optional]
    sources = either([member.old.sources for member in shared])
    if first.old.runs_only_with_all:
        sources = list(run_all)
    targets = [
        GeneratedCall(
            "Target",
            member.hardware,
            optional=member.old.optional,
            sources=_own_sources(member.old, sources),
            step=None if alone else _step_keys(member, ()),
        )
        for member in members
    ]
    parts = list(_parts(script))
    setup = [_setup_line(line, script) for line in script.setup]
    if first.absent and not setup:
        setup = [_EMPTY_SETUP]
    return GeneratedCall(
        "Suite",
        first.name,
        parts=parts,
        ordered=len(parts) > 1 and not first.shards,
        exclusive="run",
        cwd=script.cwd if script.cwd != "." else None,
        env=script.env,
        setup=setup,
        timeout=f"{script.seconds:.10g}s" if script.seconds else None,
        shards=first.shards,
        shard_by="hash" if first.shards else None,
        after=[suites[key] for key in after],
        sources=sources,
        group=shell.with_defaults(first.old.group_label).strip(),
        hardware=[target if target.keywords else target.arguments[0] for target in targets],
        step=_step_keys(first, after) if alone else None,
    )


def _own_sources(old: OldStep, of_suite: Sequence[str]) -> list[str]:
    return [] if old.optional or old.sources == of_suite else old.sources


def _parts(script: Script) -> Iterator[GeneratedCall]:
    names, shared = Names({"setup"}), script.env
    for line in script.parts:
        env = {name: value for name, value in line.env.items() if name not in shared}
        if line.pytest:
            paths = [line.pytest.paths] if line.pytest.paths else []
            part = GeneratedCall("Pytest", *paths, args=line.pytest.args, env=env)
            if not line.pytest.as_module:  # The checkout must not shadow an installed wheel.
                part.keywords["cwd_on_path"] = False
            yield part
        else:
            name = names.take(line.command, "command")
            if len(script.parts) == 1 and "\n" in line.written:
                name = "script"
            cwd = line.cwd if line.cwd != script.cwd else None
            yield GeneratedCall("Command", line.written, name=name, cwd=cwd, env=env)


def _setup_line(line: Line, script: Script) -> str:
    """Return a line for `setup`, in a subshell if its folder or variables are not the suite's."""
    env = {name: value for name, value in line.env.items() if name not in script.env}
    before = [exports(env)] if env else []
    if line.cwd != script.cwd:
        inside = not (line.cwd.startswith("/") or script.cwd.startswith(("/", "..")))
        folder = posixpath.relpath(line.cwd, script.cwd) if inside else line.cwd
        before.append(f"cd {shlex.quote(folder)}")
    return f"({'; '.join([*before, line.written])})" if before else line.written


def _step_keys(step: Converted, after: Sequence[str]) -> dict[str, Any]:
    """Return the `step=` mapping: all keys of the old step that no field of the suite replaces."""
    old = step.old
    keys = _without(old.fields, "commands", "parallelism", "agents", "env")
    if old.needs is not None and (not after or len(after) < len(old.needs)):
        keys["depends_on"] = [need for need in old.needs if need not in after]
    if agents := _without(old.fields.get("agents", {}), "queue"):
        keys["agents"] = agents
    # A plugin or a launcher reads its variables before nox starts.
    keeps_env = "plugins" in keys or (step.script and step.script.launcher)
    env = {
        name: value
        for name, value in old.fields.get("env", {}).items()
        if keeps_env or name.startswith("BUILDKITE") or shell.upload_variable(value)
    }
    return keys | {"env": env} if env else keys


def _without(mapping: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name not in names}


def _raw_steps(step: Converted, run_all: Sequence[str]) -> list[GeneratedCall]:
    """Return the Steps for an old step. If l2 may leave it out, the nightly gets its own copy."""
    old = step.old
    keys = dict(old.fields)
    folder = old.cwd
    if old.container and old.workspace:
        keys["plugins"] = old.container
        folder = posixpath.normpath(posixpath.join(old.workspace, folder))
    if folder != ".":
        keys["commands"] = [f"cd {shlex.quote(folder)}", *keys.get("commands", [])]
    if old.needs is not None:
        keys["depends_on"] = old.needs
    if old.optional:
        gate = {"block": f"Run {old.label}", "key": f"block-{step.name}", "depends_on": []}
        in_l2 = [gate, keys | {"depends_on": [*(old.needs or []), gate["key"]]}]
    elif (old.sources and not old.always_runs) or (old.runs_only_with_all and run_all):
        changed = as_if_changed(either([old.sources, run_all]))
        in_l2 = [{**keys, "if_changed": keys.get("if_changed") or changed}]
    else:
        return [GeneratedCall("Step", keys)]
    calls = [GeneratedCall("Step", mapping, tiers=["l2"]) for mapping in in_l2]
    return [*calls, GeneratedCall("Step", keys, tiers=["nightly"])]


def _name_repeats(calls: Sequence[GeneratedCall]) -> Iterator[str]:
    """Yield a variable for each long value that steps repeat, and use it in their calls.

    What YAML's anchors kept in one place, such as plugins, is then in one place again.
    """
    steps = [step for call in calls for step in _step_mappings(call)]
    counts = Counter((key, repr(value)) for step in steps for key, value in step.items())
    names, named = Names(()), {}
    for step in steps:
        for key, value in step.items():
            repeat = key, repr(value)
            is_long = isinstance(value, list | dict) and len(repeat[1]) > _WORTH_A_NAME
            if is_long and counts[repeat] > 1:
                if repeat not in named:
                    named[repeat] = identifier(names.take(key, "value")).upper()
                    yield assignment(named[repeat], value)
                step[key] = Variable(named[repeat])


def _step_mappings(call: GeneratedCall) -> Iterator[dict[str, object]]:
    step = call.arguments[0] if call.name == "Step" else call.keywords.get("step")
    if isinstance(step, dict):
        yield step
    targets = call.keywords.get("hardware")
    if isinstance(targets, list):
        for target in targets:
            if isinstance(target, GeneratedCall):
                yield from _step_mappings(target)
