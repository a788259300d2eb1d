"""Tells whether a fresh install would give other packages than an existing build has.

What can be known before a build goes into a digest, which is part of the build's name. The rest is
found by comparing the installed packages with git and with the index.
"""

from __future__ import annotations

import os
import platform
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urljoin

from nox_tiers.host.environments import pyproject
from nox_tiers.host.environments.install_inputs import Inputs
from nox_tiers.host.environments.installed import Distribution, canonical
from nox_tiers.host.environments.interpreter import Python
from nox_tiers.host.environments.requirements_files import (
    LIST_OPTIONS,
    lines_of,
    options_in,
    words_of,
)
from nox_tiers.host.processes.opened_files import content_of
from nox_tiers.project.git import git
from nox_tiers.project.specs import EnvironmentSpec
from nox_tiers.results.conditions import digest_of

# These variables change which packages pip chooses.
_PIP_CHOICES = (
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_PRE"),
    *("PIP_NO_DEPS", "PIP_NO_BINARY", "PIP_ONLY_BINARY"),
)
_PASSWORD = re.compile(r"(?<=://)[^/\s]+@")
# The revision follows an "@" in the path. An "@" before the path ends a user's name.
_GIT_URL = re.compile(r"git\+(\w+://[^/\s]*/[^\s#;@]*)(?:@([^\s#;]+))?")
_COMMIT = re.compile(r"[0-9a-f]{40,64}")
_SHORT_COMMIT = re.compile(r"[0-9a-f]{4,}")  # This may also be the name of a branch.
_PIN = re.compile(r"([\w.-]+)(?:\[.*?\])?\s*==\s*([^\s;,+]+)")
_HASHED_URL = re.compile(r"(https?://[^\s#]+)#(?:\S*&)?sha(?:256|384|512)=")


def packages_digest(spec: EnvironmentSpec, root: Path, inputs: Inputs, python: Python) -> str:
    """Return a digest of everything that decides which packages are installed.

    When it changes, a new environment is built. Another checkout of the same files gives the same.
    """
    words = [*inputs.words, *(os.environ.get(name, "") for name in _PIP_CHOICES)]
    projects = inputs.lock.folders if inputs.lock else inputs.projects
    remote = [line for address in inputs.remote_lists for line in _remote_lines(address)]
    branches = _git_urls_in([*inputs.words, *remote])
    facts = [
        (python.build, platform.machine(), platform.libc_ver()),
        # A new password changes no package.
        [_PASSWORD.sub("", word).replace(f"{root}/", "").replace(str(root), ".") for word in words],
        (spec.groups, spec.extras, inputs.lock and os.path.relpath(inputs.lock.project, root)),
        [content_of(file) for file in inputs.used_whole],
        [_state_of_offered(file, root) for file in inputs.offered],
        [_stated_needs(folder) for folder in projects],
        remote,
        [_commits_at(url, revision, root) for url, revision in branches],
    ]
    return digest_of(facts)


def has_a_moved_branch(installed: Iterable[Distribution], inputs: Inputs, root: Path) -> bool:
    """Return whether a package that another one requires from a git branch is behind that branch.

    The branches that pip's arguments name are left out, since `packages_digest` follows those.
    So are the commits that a lock pins.
    """
    named = {(_PASSWORD.sub("", url), revision) for url, revision in _git_urls_in(inputs.words)}
    locked = inputs.lock.commits if inputs.lock else set()
    for package in installed:
        source = package.origin.get("vcs_info", {})
        if source.get("vcs") != "git" or source["commit_id"] in locked:
            continue
        url, revision = package.origin["url"], source.get("requested_revision") or ""
        if (_PASSWORD.sub("", url), revision) not in named:
            commits = _commits_at(url, revision, root)
            if commits and source["commit_id"] not in commits:
                return True
    return False


def unpinned_among(installed: Iterable[Distribution], inputs: Inputs) -> set[str]:
    """Return the names of the packages from an index whose version no lock or `==` has fixed."""
    pins = [pin.groups() for pin in map(_PIN.match, inputs.words) if pin]
    if inputs.lock:
        pins += inputs.lock.pins()
    # A local label, such as the +cpu of 2.1.0+cpu, may be missing from a pin.
    pinned = {(canonical(name), version.partition("+")[0]) for name, version in pins}
    return {
        name
        for name, version, _, origin in installed
        if not origin and (name, version.partition("+")[0]) not in pinned
    }


def has_an_unpinned_archive(installed: Iterable[Distribution], inputs: Inputs) -> bool:
    """Return whether a package is from an archive on the web that no lock or hash has fixed.

    A version does not fix it, even in the URL, because the file there can be replaced.
    """
    hashed = [url for word in inputs.words for url in _HASHED_URL.findall(word)]
    pinned = {_PASSWORD.sub("", url) for url in hashed + (inputs.lock.urls if inputs.lock else [])}
    origins = [package.origin for package in installed if "archive_info" in package.origin]
    urls = {_PASSWORD.sub("", origin.get("url", "")) for origin in origins}
    return any(not url.startswith("file:") for url in urls - pinned)


def projects_as_pins(installed: Iterable[Distribution], inputs: Inputs) -> list[str]:
    """Return a requirement, such as `engine[test]==1.0`, for each local project outside the lock.

    The installed project satisfies it, so pip reads what that project requires without a build.
    """
    locked = inputs.lock.editable | inputs.lock.not_editable if inputs.lock else {}
    extras = f"[{','.join(inputs.extras)}]" if inputs.extras else ""
    return [
        f"{package.name}{extras}=={package.version}"
        for package in installed
        if package.is_local_project and package.name not in locked
    ]


def _state_of_offered(file: Path, root: Path) -> object:
    if file.is_relative_to(root):  # Each fresh checkout gives it a new time.
        return file.name, content_of(file)
    with suppress(OSError):  # A machine's own folder of wheels is too large to hash.
        return file.name, file.stat().st_size, file.stat().st_mtime_ns
    return None


def _stated_needs(folder: Path) -> object:
    """Return what a pyproject.toml says that its project needs.

    Building the project would show that too. But having it in the digest gives each project and
    branch on an agent a build of its own, so they do not keep replacing each other's.
    """
    document = pyproject.read_toml(folder / "pyproject.toml")
    project = pyproject.table(document, "project")
    needs = [project.get(key) for key in ("name", "dependencies", "optional-dependencies")]
    return needs, pyproject.table(document, "tool", "uv")


def _remote_lines(address: str, being_read: tuple[str, ...] = ()) -> list[str]:
    """Download a requirements file, and return its lines and those of the files that it names.

    A failed download gives a random line, so that the file counts as changed. It is not an error,
    because pip may have other ways to reach the file.
    """
    from http.client import HTTPException
    from urllib.request import urlopen

    try:
        with urlopen(address, timeout=15) as answer:
            lines = lines_of(answer.read())
    except (OSError, ValueError, HTTPException):
        return [uuid.uuid4().hex]
    for option, value in options_in([word for line in lines for word in words_of(line)]):
        if option in LIST_OPTIONS and (nested := urljoin(address, value)) not in being_read:
            lines += _remote_lines(nested, (*being_read, nested))
    return lines


def _git_urls_in(words: Iterable[str]) -> list[tuple[str, str]]:
    """Return each git URL among pip's arguments, with its revision."""
    found = (match for word in words for match in _GIT_URL.findall(word))
    return sorted({(url, unquote(revision)) for url, revision in found})


def _commits_at(url: str, revision: str, root: Path) -> str:
    """Return what a branch or tag points to, or "" if the revision is itself a commit.

    If git cannot tell, or the branch is gone, the text is random. So a build is tried, and reports
    the cause.
    """
    if _COMMIT.fullmatch(revision):
        return ""
    name = revision or "HEAD"
    answer = git(root, "ls-remote", "--", url, name, f"{name}^{{}}")
    if answer == "" and _SHORT_COMMIT.fullmatch(revision):
        return ""
    return answer or uuid.uuid4().hex
