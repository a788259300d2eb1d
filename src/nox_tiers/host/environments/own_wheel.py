"""A wheel of the running nox-tiers, so that test environments get the very same code."""

from __future__ import annotations

import base64
import hashlib
import re
import zipfile
from collections.abc import Container
from importlib import metadata
from pathlib import Path

from nox_tiers.host.environments.installed import canonical
from nox_tiers.usage.tracing.log import STARTER

PACKAGE = Path(__file__).parents[2]
# The code that runs beside the tests needs only these. Each package that we add to an environment
# would let a project's tests import it without declaring it, and so pass where pytest fails.
_NEEDED_BY_TESTS = re.compile(r"(?:pytest[\w-]*|filelock|msgspec|pathspec|psutil)\b")


def requirements() -> list[str]:
    """Return what nox-tiers requires in an environment that only runs tests."""
    return [line for line in _all_requirements() if _NEEDED_BY_TESTS.match(line)]


def has_all_it_requires(installed: Container[str]) -> bool:
    """Return whether these packages are enough for all of nox-tiers, and not only to run tests."""
    names = (re.split(r"[^\w.-]", line)[0] for line in _all_requirements())
    return all(canonical(name) in installed for name in names)


def _all_requirements() -> list[str]:
    return [line for line in metadata.requires("nox-tiers") or () if "extra ==" not in line]


def contents() -> dict[str, bytes]:
    """Return the wheel's files by name, apart from its RECORD."""
    installed = metadata.distribution("nox-tiers")
    info = f"nox_tiers-{installed.version}.dist-info"
    files = {
        file.relative_to(PACKAGE.parent).as_posix(): file.read_bytes()
        for file in sorted(PACKAGE.rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts
    }
    files["nox_tiers.pth"] = STARTER.encode()
    for name in ("METADATA", "entry_points.txt"):
        files[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    return files


def digest() -> str:
    """Return a digest that changes whenever the wheel would."""
    return _digest(b"".join(contents().values()))


def write(folder: Path, *, requires_all: bool) -> Path:
    """Write the wheel into a folder, and return its path.

    With `requires_all`, a project that depends on nox-tiers gets all that it would get from a
    release. Without, the wheel requires only `requirements()`, so that `pip check` passes, and it
    has no command `nox-tiers`, which could not run.
    """
    files = contents()
    version = metadata.version("nox-tiers")
    info = f"nox_tiers-{version}.dist-info"
    if not requires_all:
        lines = ["Metadata-Version: 2.1", "Name: nox-tiers", f"Version: {version}"]
        lines += [f"Requires-Dist: {requirement}" for requirement in requirements()]
        files[f"{info}/METADATA"] = "\n".join([*lines, ""]).encode()
        files[f"{info}/entry_points.txt"] = b"[pytest11]\nnox_tiers = nox_tiers.plugin.entry\n"
    record = f"{info}/RECORD"
    lines = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[record] = "".join([*lines, f"{record},,\n"]).encode()
    path = folder / f"nox_tiers-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return path


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
