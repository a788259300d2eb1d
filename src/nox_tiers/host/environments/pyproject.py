"""What `groups=` and `extras=` stand for, according to a project's pyproject.toml."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nox_tiers.errors import UserError
from nox_tiers.host.environments.installed import Distribution, canonical
from nox_tiers.project.pytest_settings import tomllib  # type: ignore[attr-defined]
from nox_tiers.project.specs import EnvironmentSpec
from nox_tiers.wording import suggest

_NAME_AND_EXTRAS = re.compile(r"\s*([\w.-]*)\s*(?:\[(.*?)\])?")


def read_toml(file: Path) -> dict[str, Any]:
    """Return the content of a TOML file. One that does not exist is empty."""
    try:
        return dict(tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise UserError(f"{file} cannot be read ({error}); correct that file") from None


def table(document: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Return a nested table, or an empty one if it is missing or is something else."""
    for key in keys:
        document = inner if isinstance(inner := document.get(key), dict) else {}
    return document


def check_names(field: str, wanted: Iterable[str], known: Iterable[str]) -> None:
    """Refuse a name in `groups=` or `extras=` that the project lacks. pip would only warn."""
    names = list(map(canonical, known))
    for name in wanted:
        if canonical(name) not in names:
            remedy = suggest(name, names) if names else "it has none, so remove that"
            raise UserError(f'{field}= names "{name}", which the project does not define; {remedy}')


def check_groups_and_extras(spec: EnvironmentSpec, document: dict[str, Any]) -> None:
    """Check the names that can be checked without building the project."""
    groups = list(table(document, "dependency-groups"))
    if spec.lock and "dev-dependencies" in table(document, "tool", "uv"):
        groups.append("dev")
    check_names("groups", spec.groups, groups)
    project = table(document, "project")
    if project and "optional-dependencies" not in project.get("dynamic", ()):
        check_names("extras", spec.extras, table(project, "optional-dependencies"))


def arguments_for(spec: EnvironmentSpec, root: Path, *, editable: bool) -> list[str]:
    """Return pip's arguments for the project in `root`, with the wanted extras and groups."""
    from dependency_groups import resolve

    document = read_toml(root / "pyproject.toml")
    check_groups_and_extras(spec, document)
    try:
        requirements = list(resolve(table(document, "dependency-groups"), *spec.groups))
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"pyproject.toml: {error}; correct its [dependency-groups]") from None
    if _is_package(document, root):
        project = f".[{','.join(spec.extras)}]" if spec.extras else "."
        return [*(["--editable"] if editable else []), project, *requirements]
    if not (described := table(document, "project")):
        check_names("extras", spec.extras, ())
        return requirements
    itself = f"{described.get('name', '')}[{','.join(spec.extras)}]"
    wanted = [*described.get("dependencies", ()), itself, *requirements]
    return list(_without_itself(wanted, described, set()))


def refuse_releases_of_sources(root: Path, installed: Iterable[Distribution]) -> None:
    """Raise if pip has installed a release of a package that uv would take from somewhere else."""
    releases = {package.name for package in installed if not package.origin}
    for name, listed in table(read_toml(root / "pyproject.toml"), "tool", "uv", "sources").items():
        sources = listed if isinstance(listed, list) else [listed]
        kinds = {kind for source in sources if isinstance(source, dict) for kind in source}
        if canonical(name) in releases and kinds & {"workspace", "path", "git", "url"}:
            raise UserError(
                f"pyproject.toml takes {name} from [tool.uv.sources], which pip does not read, so "
                'a release of it would be tested; run `uv lock` and use lock="uv.lock", or name '
                "that source in install="
            )


def _is_package(document: dict[str, Any], root: Path) -> bool:
    """Return whether the project is meant to be installed. An application often is not."""
    if table(document, "tool", "uv").get("package") is False:
        return False
    if "build-system" in document or (root / "setup.py").is_file():
        return True
    has_layout = table(document, "tool", "setuptools") or (root / "src").is_dir()
    return bool(has_layout and table(document, "project"))


def _without_itself(
    requirements: Sequence[str], project: dict[str, Any], seen: set[str]
) -> Iterator[str]:
    """Yield the requirements, with each `PROJECT[extra]` replaced by what that extra requires."""
    extras = table(project, "optional-dependencies")
    for requirement in requirements:
        parts = _NAME_AND_EXTRAS.match(requirement)
        assert parts
        if canonical(parts[1]) != canonical(project.get("name", "")):
            yield requirement
            continue
        wanted = {canonical(name.strip()) for name in (parts[2] or "").split(",")} - seen
        seen |= wanted
        for name in extras:
            if canonical(name) in wanted:
                yield from _without_itself(extras[name], project, seen)
