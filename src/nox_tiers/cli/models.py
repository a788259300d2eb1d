"""List the declared models, fetch or build them, or verify their files."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nox_tiers.cli.arguments import Call, Parser
from nox_tiers.cli.running.folders import state_folder
from nox_tiers.cli.running.runner import execute_quietly
from nox_tiers.errors import RETRY_ELSEWHERE, UserError
from nox_tiers.host.inventory import find_machine
from nox_tiers.models import store
from nox_tiers.models.specs import FetchProgress, ModelSpec
from nox_tiers.plan.job import Request
from nox_tiers.plan.run_plan import Plan
from nox_tiers.project.specs import NOX_PYTHON, EnvironmentSpec
from nox_tiers.run.messages import Fetched
from nox_tiers.storage import to_json
from nox_tiers.terminal_text import show, table, warn
from nox_tiers.units import show_size
from nox_tiers.wording import suggest


def main(call: Call) -> int:
    parser = Parser(call, __doc__)
    parser.add_argument("ids", nargs="*", metavar="ID", help="default: every declared model")
    parser.add_argument("--fetch", action="store_true", help="get each model that is missing")
    parser.add_argument(
        "--verify",
        action="store_true",
        help="check every file's hash; with --fetch, replace damaged ones",
    )
    parser.add_argument(
        "--environment",
        metavar="NAME",
        default="default",
        help="the environment in which a model's build= recipe runs",
    )
    parser.add_json()
    options = parser.parse_intermixed_args(call.arguments)
    project = call.project
    for name in options.ids:
        if name not in project.models:
            raise UserError(f'the model "{name}" is not declared; {suggest(name, project.models)}')
    if options.environment not in ("default", *project.environments):
        remedy = suggest(options.environment, project.environments)
        raise UserError(f'the environment "{options.environment}" is not declared; {remedy}')
    models = [project.models[name] for name in options.ids or project.models]
    environment = project.environments.get(options.environment, NOX_PYTHON)
    is_installed = not environment.system and not call.no_venv
    asker = store.Asker(project.root, environment.name if is_installed else "")

    if options.fetch and options.verify:
        for model in models:
            store.repair(model, _show_notice, asker)
    fetched = _fetch(call, models, environment) if options.fetch else {}
    failed = {name: result for name, result in fetched.items() if not result.path}
    facts = []
    for model in models:
        problems = []
        if model.id in failed:
            problems = [failed[model.id].problem]
        elif options.verify:
            problems = store.verify(model, asker)
        path = fetched[model.id].path if model.id in fetched else None
        facts.append(_facts(model, path or store.cached(model, asker), problems))

    if options.json:
        show(to_json({"models": facts}, indent=1))
    else:
        show(_text(facts, verified=options.verify))
    has_problems = any(model["problems"] for model in facts)
    if has_problems and not options.fetch:
        warn(f"To fix them: nox -s {call.session} -- --verify --fetch")
    if failed and all(result.retry for result in failed.values()):
        return RETRY_ELSEWHERE
    return int(has_problems)


def _fetch(
    call: Call, models: Sequence[ModelSpec], environment: EnvironmentSpec
) -> Mapping[str, Fetched]:
    """Fetch or build the models as a run would, and return each one's result by its id."""
    state_folder(call.project.root)
    # The environment is installed only for a model that a recipe builds.
    fetches = {model.id: environment if model.build else NOX_PYTHON for model in models}
    request = Request(no_venv=call.no_venv)
    plan = Plan(call.project, request, find_machine(os.environ), fetches=fetches)
    fetched = execute_quietly(plan).loop.coordinator.fetched
    for result in fetched.values():
        for notice in result.notices:
            warn(notice)
    return {name: fetched[name] for name in fetches}


def _show_notice(progress: FetchProgress) -> None:
    if progress.notice:
        warn(progress.notice)


def _facts(model: ModelSpec, path: Path | None, problems: list[str]) -> dict[str, Any]:
    return {
        "id": model.id,
        "source": "built" if model.build else "folder" if model.path else "hub",
        "revision": model.revision,
        "gated": model.gated,
        "size": model.size,
        "max_len": model.max_len,
        "abilities": sorted(model.abilities),
        "path": path and str(path),
        "problems": problems,
    }


def _text(facts: Sequence[dict[str, Any]], *, verified: bool) -> str:
    if not facts:
        return 'No model is declared. Add one in sessions/: tiny = Model("org/name", size="28MB")'
    rows = [["model", "source", "size", "abilities", "here"]]
    problems = []
    for model in facts:
        source = model["source"]
        if model["revision"]:
            source += f" {model['revision'][:8]}"
        if model["gated"]:
            source += " gated"
        size = show_size(model["size"]) if model["size"] else ""
        abilities = ", ".join(model["abilities"])
        rows.append([model["id"], source, size, abilities, _state(model, verified=verified)])
        problems += [f"{model['id']}: {problem}" for problem in model["problems"]]
    return "\n".join([table(rows, right=(2,)), *problems])


def _state(model: dict[str, Any], *, verified: bool) -> str:
    if not model["path"]:
        return "missing"
    if model["problems"]:
        return "damaged"
    return "verified" if verified else "ready"
