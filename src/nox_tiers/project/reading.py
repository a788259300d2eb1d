"""Checking one declaration and turning it into a spec. checks.py compares declarations."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from nox_tiers.digests import digest
from nox_tiers.models.specs import ModelSpec
from nox_tiers.project import declarations, specs, values
from nox_tiers.project.mistakes import Declaration, Mistakes
from nox_tiers.units import parse_size
from nox_tiers.wording import suggest

Fields = dict[str, Any]

_MOST_RANKS_OR_NODES = 128

# This gives the reader of each field. A field's name means the same in every declaration that has
# it, unless a method of Reader passes another reader for it.
_READERS: dict[str, Callable[[object], object]] = {
    field: read
    for names, read in (
        ("name id", values.name),
        ("accelerator label queue group nox reason revision test subject", values.trimmed),
        ("runs_on", values.runners),
        ("image", values.image),
        ("python", values.python),
        ("groups extras", values.words),
        ("owners", values.list_of(values.trimmed)),
        ("cost", values.price),
        ("url", values.url),
        ("environment cluster", values.reference),
        ("ssh", values.ssh_host),
        ("slurm", values.slurm_options),
        ("folder", values.remote_folder),
        ("includes tiers after models hardware", values.list_of(values.reference)),
        ("abilities", values.abilities),
        ("files preload", values.list_of(values.text)),
        ("run", values.script),
        ("setup", values.list_of(values.script)),
        ("cwd constraints path workdir", values.path),
        ("lock", values.lock_file),
        ("paths", values.list_of(values.path)),
        ("sources", values.list_of(values.source)),
        ("ignore", values.ignored),
        ("budget timeout test_timeout build_timeout keep", values.time_limit),
        ("startup start_gap", values.duration),
        ("memory reserve size max_model_size", parse_size),
        ("devices reruns", values.number_from(0)),
        ("capacity parallel max_len", values.number_from(1)),
        ("ranks nodes", values.number_from(1, most=_MOST_RANKS_OR_NODES)),
        ("share optional ordered split gated system record_usage cwd_on_path", values.flag),
        ("exclusive", values.exclusive),
        ("args install", values.arguments),
        ("env", values.variables),
        ("marks", values.marks),
        ("only_rerun", values.list_of(values.regex)),
        ("over_budget", values.one_of("warn", "fail")),
        ("unclaimed", values.one_of("run", "warn")),
        ("select", values.one_of(*get_args(specs.Select))),
        ("on", values.one_of("pull_request", "merge", "schedule")),
        ("shard_by", values.one_of("time", "hash")),
        ("isolate", values.one_of("file", "test")),
        ("kind", values.one_of(*get_args(specs.FindingKind))),
        ("shards", values.word_or_number("auto", 1)),
        ("step", values.step),
        ("build", values.function),
        ("until", values.day),
    )
    for field in names.split()
}


class Reader:
    """Turns each kind of declaration into its spec.

    A wrong value is added to the mistakes and its field is dropped, so that checking can go on.
    A method returns None if a required field is wrong or missing.
    """

    def __init__(self, root: Path, mistakes: Mistakes) -> None:
        self._root = root
        self._mistakes = mistakes
        # checks.py goes through this list. It includes the parts and targets inside suites.
        self.read: list[tuple[Declaration, Fields]] = []

    def _read_fields(
        self, declaration: Declaration, **readers: Callable[[object], object]
    ) -> Fields | None:
        """Return the checked value of each field that was given. `readers` override _READERS."""
        declared = dataclasses.fields(declaration)  # type: ignore[arg-type]
        for keyword in declaration._unknown_keywords:
            remedy = suggest(keyword, [field.name for field in declared])
            self._mistakes.add(declaration, None, f'there is no field "{keyword}"; {remedy}')
        if declaration._has_surplus_arguments:
            remedy = "pass the extra ones by keyword, as in marks=..."
            self._mistakes.add(declaration, None, f"too many arguments by position; {remedy}")
        fields: Fields = {}
        usable = True
        for field in declared:
            value = getattr(declaration, field.name)
            required = field.default is dataclasses.MISSING
            try:
                if value is not None and value is not field.default:
                    fields[field.name] = (readers.get(field.name) or _READERS[field.name])(value)
                elif required:
                    raise ValueError(f"this is required; add {field.name}=...")
            except ValueError as error:
                self._mistakes.add(declaration, field.name, str(error))
                usable = usable and not required
        self.read.append((declaration, dict(fields)))
        return fields if usable else None

    def _refuse_both(self, declaration: Declaration, fields: Fields, one: str, other: str) -> None:
        if fields.get(one) and fields.get(other):
            self._mistakes.add(declaration, other, f"this cannot go with {one}=; keep one of them")

    def tier(self, tier: declarations.Tier) -> specs.TierSpec | None:
        fields = self._read_fields(tier)
        return specs.TierSpec(**fields) if fields else None

    def hardware(self, hardware: declarations.Hardware) -> specs.HardwareSpec | None:
        if not (fields := self._read_fields(hardware, devices=values.word_or_number("all", 1))):
            return None
        if (kind := fields.get("accelerator", "cpu").lower()) in ("cpu", "auto"):
            fields |= {"accelerator": None, "is_as_found": kind == "auto"}
        else:
            fields.setdefault("devices", 1)
        fields["runner_group"], fields["runs_on"] = fields.get("runs_on", (None, ()))
        if fields.get("devices") == "all":
            fields["devices"] = None
        if fields.get("reserve", 0) >= fields.get("memory", float("inf")):
            self._mistakes.add(hardware, "reserve", "this leaves no memory for tests; lower it")
        return specs.HardwareSpec(**fields)

    def cluster(self, cluster: declarations.Cluster) -> specs.ClusterSpec | None:
        if not (fields := self._read_fields(cluster)):
            return None
        if cluster.ssh is None and cluster.slurm is None:
            cause = 'it names no machines; give ssh="HOST", or slurm=[] if this is the login host'
            self._mistakes.add(cluster, None, cause)
        return specs.ClusterSpec(**fields)

    def suite(self, suite: declarations.Suite) -> specs.SuiteSpec | None:
        readers = {
            "parts": self._parts,
            "hardware": self._targets,
            "devices": values.word_or_number("auto", 0),
            "environment": values.environments,
        }
        if not (fields := self._read_fields(suite, **readers)):
            return None
        if isinstance(fields.get("environment"), tuple):
            fields["matrix"] = fields.pop("environment")
        if fields.get("exclusive") == "run":
            fields["parallel"] = 1
        if fields.get("devices") == "auto":
            # parallel=1 keeps tests that share state in one worker. A worker's devices are fixed,
            # so learning a different demand for each test would split those tests up.
            fields |= {"devices": None, "learns_devices": fields.get("parallel") != 1}
        self._turn_paths_into_part(suite, fields)
        if not fields.get("parts") and not fields.get("includes"):
            fields["parts"] = (specs.PytestSpec(),)
        return specs.SuiteSpec(**fields)

    def _turn_paths_into_part(self, declaration: Declaration, fields: Fields) -> None:
        self._refuse_both(declaration, fields, "paths", "parts")
        if paths := fields.pop("paths", None):
            fields["parts"] = (specs.PytestSpec(paths),)

    def _parts(self, value: object) -> tuple[specs.PartSpec, ...]:
        parts: list[specs.PartSpec] = []
        unnamed: list[int] = []
        for part in values.items(value):
            if not isinstance(part, declarations.Pytest | declarations.Command):
                raise ValueError(f"{part!r} is not a part; write Pytest([...]) or Command(...)")
            fields = self._read_fields(part)
            if isinstance(part, declarations.Pytest):
                parts.append(specs.PytestSpec(**fields or {}))
            elif fields:
                if "name" not in fields:
                    fields["name"] = " ".join(fields["run"].split())[:80]
                    unnamed.append(len(parts))
                parts.append(specs.CommandSpec(**fields))
        return tuple(
            _told_apart(part, parts) if index in unnamed else part
            for index, part in enumerate(parts)
        )

    def _targets(self, value: object) -> tuple[specs.TargetSpec, ...]:
        targets = []
        for target in values.items(value):
            if not isinstance(target, declarations.Target):
                targets.append(specs.TargetSpec((values.reference(target),)))
            elif fields := self._read_fields(target, parts=self._parts):
                self._turn_paths_into_part(target, fields)
                if fields["hardware"]:
                    targets.append(specs.TargetSpec(**fields))
                else:
                    self._mistakes.add(target, "hardware", "this is empty; name a hardware group")
        return tuple(targets)

    def model(self, model: declarations.Model) -> ModelSpec | None:
        if not (fields := self._read_fields(model)):
            return None
        self._refuse_both(model, fields, "path", "build")
        self._refuse_both(model, fields, "path", "files")
        self._refuse_both(model, fields, "build", "files")
        if "path" in fields:
            fields["path"] = self._root / Path(fields["path"]).expanduser()
        return ModelSpec(**fields)

    def environment(self, environment: declarations.Environment) -> specs.EnvironmentSpec | None:
        if not (fields := self._read_fields(environment)):
            return None
        for field in ("install", "constraints", "lock", "groups", "extras"):
            self._refuse_both(environment, fields, "system", field)
        self._refuse_both(environment, fields, "lock", "constraints")
        return specs.EnvironmentSpec(**fields)

    def quarantine(self, quarantine: declarations.Quarantine) -> specs.QuarantineSpec | None:
        fields = self._read_fields(quarantine)
        return specs.QuarantineSpec(**fields) if fields else None

    def history(self, history: declarations.History) -> specs.HistorySpec | None:
        if any(isinstance(earlier, declarations.History) for earlier, _ in self.read):
            self._mistakes.add(history, None, "there is a History already; keep one")
        fields = self._read_fields(history)
        return specs.HistorySpec(**fields) if fields else None

    def step(self, step: declarations.Step) -> specs.StepSpec | None:
        fields = self._read_fields(step)
        return specs.StepSpec(origin=step._origin, **fields) if fields else None

    def allow(self, allow: declarations.Allow) -> specs.AllowSpec | None:
        fields = self._read_fields(allow)
        return specs.AllowSpec(**fields) if fields else None


def _told_apart(part: specs.PartSpec, parts: list[specs.PartSpec]) -> specs.PartSpec:
    """Add a digest to an unnamed command's name, if a different command has got the same name."""
    assert isinstance(part, specs.CommandSpec)
    commands = (other for other in parts if isinstance(other, specs.CommandSpec))
    if not any(other.name == part.name and other != part for other in commands):
        return part
    differences = part.run, part.cwd, sorted(part.env.items())
    return dataclasses.replace(part, name=f"{part.name}~{digest(differences)[:8]}")
