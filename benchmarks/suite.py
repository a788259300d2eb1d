"""Turn a workload file into a pytest project whose tests record the devices they held.

The tests sleep, as a test that waits on a GPU does. Each one, and each start and
stop of a module fixture, appends its times and visible devices to ``witness/``, so
a run is judged from what the tests saw and never from what the runner reports.
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

WITNESS = """\
import json, os, time
from pathlib import Path

# Read once, as CUDA does: changing the variable later moves nothing.
VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")

def record(**fields):
    line = json.dumps({**fields, "end": time.time(), "visible": VISIBLE})
    with (Path(__file__).parent / "witness" / f"{os.getpid()}.jsonl").open("a") as file:
        file.write(line + "\\n")
"""

# Real imports keep a core busy, so these do.
ENGINE = """\
import time

def work_for(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass

work_for({shared})
"""

MODULE = """\
import time
import pytest
import engine
from witness_log import record

engine.work_for({import_seconds})

pytestmark = [pytest.mark.core_model, pytest.mark.width_{devices}, pytest.mark.devices({demand})]

@pytest.fixture(scope="module")
def server():
    start = time.time()
    time.sleep({setup})
    record(kind="up", module={name!r}, start=start)
    yield
    record(kind="down", module={name!r}, start=start)

@pytest.mark.parametrize("case", range({count}))
def test_case(server, case):
    start = time.time()
    time.sleep({tests}[case])
    record(kind="test", module={name!r}, case=case, start=start)
"""

PYTEST_INI = """\
[pytest]
pythonpath = .
testpaths = tests
markers =
    core_model
    devices
    width_1
    width_2
    width_4
    width_8
"""

SESSIONS = """\
from nox_tiers import Environment, Hardware, Suite, Tier

default = Environment("default", system=True, preload={preload})
l2 = Tier("l2", marks="core_model", budget="10m")
host = Hardware("host", accelerator="H100", devices={devices}, memory="{memory}GiB", queue="h100")
suites = [Suite(f"bench-{{n}}", paths=paths, hardware=["host"]) for n, paths in enumerate({paths})]
"""


@dataclass(frozen=True)
class Module:
    """One test file. Times are in seconds, already scaled."""

    name: str
    devices: int
    memory_gib: int
    setup: float
    tests: tuple[float, ...]

    @property
    def seconds(self) -> float:
        return self.setup + sum(self.tests)


@dataclass(frozen=True)
class Workload:
    devices: int
    memory_gib: int
    modules: tuple[Module, ...]

    @classmethod
    def load(cls, path: Path, stretch: float = 1) -> Workload:
        raw = json.loads(path.read_text())
        scale = raw["time_scale"] * stretch
        modules = tuple(
            Module(
                entry["name"],
                entry["devices"],
                entry.get("memory_gib", raw["memory_gib"]),
                round(entry["setup"] * scale, 4),
                tuple(round(seconds * scale, 4) for seconds in entry["tests"]),
            )
            for entry in raw["modules"]
        )
        return cls(raw["devices"], raw["memory_gib"], modules)

    @property
    def lower_bound(self) -> float:
        """No schedule beats perfect packing, nor the longest fixture plus test."""
        area = sum(m.seconds * m.devices * m.memory_gib for m in self.modules)
        longest = max(m.setup + max(m.tests) for m in self.modules)
        return max(area / (self.devices * self.memory_gib), longest)


@dataclass(frozen=True)
class Imports:
    """Seconds of a core: for the engine that all files import, and for each file itself."""

    shared: float = 0.0
    each_file: float = 0.0
    preload: bool = False


def write_project(
    workload: Workload, root: Path, suites: int = 1, imports: Imports | None = None
) -> None:
    imports = imports or Imports()
    for folder in ("tests", "sessions", "witness"):
        (root / folder).mkdir(parents=True)
    (root / "pytest.ini").write_text(PYTEST_INI)
    (root / "witness_log.py").write_text(WITNESS)
    (root / "engine.py").write_text(ENGINE.format(shared=imports.shared))
    (root / "noxfile.py").write_text("import nox_tiers\n\nnox_tiers.register()\n")
    files = [f"tests/test_{module.name}.py" for module in workload.modules]
    paths = [files[first::suites] for first in range(min(suites, len(files)))]
    sessions = SESSIONS.format(
        devices=workload.devices,
        memory=workload.memory_gib,
        paths=paths,
        preload=["engine"] * imports.preload,
    )
    (root / "sessions" / "bench.py").write_text(sessions)
    for module in workload.modules:
        demand = str(module.devices)
        if module.memory_gib < workload.memory_gib:
            demand += f', memory="{module.memory_gib}GiB"'
        text = MODULE.format(
            **vars(module), demand=demand, count=len(module.tests), import_seconds=imports.each_file
        )
        (root / "tests" / f"test_{module.name}.py").write_text(text)


def take_faults(workload: Workload, root: Path) -> list[str]:
    """Read and clear the witness log: every test ran once, in full, on devices with room for it."""
    records = []
    for path in (root / "witness").iterdir():
        records += map(json.loads, path.read_text().splitlines())
        path.unlink()
    modules = {module.name: module for module in workload.modules}
    runs = Counter((r["module"], r["case"]) for r in records if r["kind"] == "test")
    faults = [
        f"{module.name}[{case}] ran {runs[module.name, case]} times"
        for module in workload.modules
        for case in range(len(module.tests))
        if runs[module.name, case] != 1
    ]
    kinds = Counter(r["kind"] for r in records)
    if kinds["up"] != kinds["down"]:
        faults.append(f"{kinds['up']} fixtures were set up and {kinds['down']} torn down")
    host = {str(index) for index in range(workload.devices)}
    changes = defaultdict(list)
    for record in records:
        module = modules[record["module"]]
        held = set((record["visible"] or "").split(","))
        if len(held) < module.devices or not held <= host:
            faults.append(
                f"{module.name} needs {module.devices} devices, saw {record['visible']!r}"
            )
        due = module.tests[record["case"]] if record["kind"] == "test" else module.setup
        if record["end"] - record["start"] < due * 0.98:
            faults.append(f"{module.name} was cut short")
        if record["kind"] == "down":
            for device in held:
                changes[device] += [
                    (record["start"], module.memory_gib),
                    (record["end"], -module.memory_gib),
                ]
    for device, steps in changes.items():
        if max(accumulate(change for _, change in sorted(steps))) > workload.memory_gib:
            faults.append(f"device {device} was given more than its {workload.memory_gib} GiB")
    return faults
