"""Show this machine's devices, who is using them, and which hardware groups it can serve."""

from __future__ import annotations

import os
import time
from typing import Any

from nox_tiers.cli.arguments import Call, Parser, cluster_named
from nox_tiers.host.inventory import find_machine, memory_in_use_slowly
from nox_tiers.host.ledger import Ledger, LedgerEntry
from nox_tiers.host.machine import Device, Machine, MemoryUse
from nox_tiers.plan import fit
from nox_tiers.project.specs import HardwareSpec
from nox_tiers.storage import to_json
from nox_tiers.terminal_text import one_line, show, table
from nox_tiers.units import show_duration, show_size


def main(call: Call) -> int:
    parser = Parser(call, __doc__)
    parser.add_json()
    parser.add_argument(
        "--check",
        action="store_true",
        help="test that device masks, memory readings and leases work on the free devices, and "
        "print a report that you can attach to a bug ticket",
    )
    parser.add_cluster()
    options = parser.parse_args(call.arguments)
    if options.on:
        if options.json:
            parser.error("--on does not go with --json; leave one out")
        from nox_tiers.ci.cluster.surveying import ask_each_group

        arguments = ["-s", call.session, "--"]
        if options.check:
            arguments.append("--check")
        return ask_each_group(call.project, cluster_named(call.project, options.on), arguments)
    if options.check:
        return _check(as_json=options.json)
    machine = find_machine(os.environ)
    ledger = Ledger(os.environ)
    with ledger.locked() as by_name:
        entries = sorted(by_name.values(), key=lambda entry: entry.since)
    uses = memory_in_use_slowly(machine)
    devices = [_device_facts(device, uses.get(device.uuid), entries) for device in machine.devices]
    facts: dict[str, Any] = {
        "declared": machine.declared,
        "devices": devices[: len(machine.gpus)],
        "cores": devices[len(machine.gpus) :],
        "waiting": [entry.holder for entry in entries if entry.turn is not None],
        "hardware": {
            name: _describe_fit(group, machine) for name, group in call.project.hardware.items()
        },
        "notes": list(dict.fromkeys(filter(None, [*machine.notes, machine.unreadable]))),
        "lock_dir": str(ledger.folder),
    }
    show(to_json(facts, indent=1) if options.json else _text(machine, facts))
    return 0


def _check(*, as_json: bool) -> int:
    from nox_tiers.host.selfcheck import report  # asyncio is slow to import

    findings = report.check_host()
    show(to_json(findings, indent=1) if as_json else report.as_text(findings))
    return int(findings.status == "failed")


def _device_facts(
    device: Device, use: MemoryUse | None, entries: list[LedgerEntry]
) -> dict[str, Any]:
    """Return what `--json` prints for one device."""
    leases = [
        {
            "holder": entry.holder,
            "memory": entry.memory.get(device.uuid, device.memory),
            "since": entry.since,
        }
        for entry in entries
        if entry.turn is None and entry.covers(device.uuid)
    ]
    return vars(device) | {
        "used": use and use.used,
        "processes": use.holders if use else (),
        "leases": leases,
    }


def _describe_fit(group: HardwareSpec, machine: Machine) -> str:
    """Say whether this machine can run the tests of a hardware group."""
    if not fit.shortfall(group, machine):
        return "matches"
    pool = fit.closest_devices(group, machine)[1]
    return f"no match; {fit.describe(pool)} can stand in" if pool else "unavailable"


def _text(machine: Machine, facts: dict[str, Any]) -> str:
    source = "declared by NOX_TIERS_DEVICES" if machine.declared else "detected"
    ram = f"{show_size(machine.memory)} of RAM"
    lines = [f"{fit.describe(machine.gpus)} ({source}), {fit.describe(machine.cores)}, {ram}", ""]
    rows = [["device", "name", "memory", "in use", "used by"]]
    # Beside GPUs, a core is worth a line only while it is leased.
    cores = [core for core in facts["cores"] if core["leases"] or not machine.gpus]
    for device in facts["devices"] + cores:
        holders = [_describe_lease(**lease) for lease in device["leases"]]
        first, *others = holders or device["processes"] or ["free"]
        used = "" if device["used"] is None else show_size(device["used"])
        rows.append([device["label"], device["name"], show_size(device["memory"]), used, first])
        rows += [["", "", "", "", holder] for holder in others]
    lines.append(table(rows, right=(2, 3)))
    lines += [f"waiting: {one_line(holder)}" for holder in facts["waiting"]]
    if facts["hardware"]:
        lines += ["", table([["group", "on this machine"], *facts["hardware"].items()])]
    lines += [
        "",
        *(f"note: {note}" for note in facts["notes"]),
        f"Leases are in {facts['lock_dir']}",
    ]
    return "\n".join(lines)


def _describe_lease(holder: str, memory: int, since: float) -> str:
    return f"{holder}: {show_size(memory)} for {show_duration(max(0, time.time() - since))}"
