"""The format of timings.json, which says how long tests took and what they used."""

from __future__ import annotations

from dataclasses import dataclass, field

ANY_HARDWARE = "*"  # Times imported from other tools are kept under this name.


def is_seconds(number: float) -> bool:
    """Return whether a number can be a duration, which NaN and infinity cannot."""
    return 0 <= number < 1e9


@dataclass(frozen=True, slots=True)
class DeviceUse:
    """What one test used when it had all devices to itself, under devices="auto"."""

    # The number of devices up to the last that the test touched: 3 if it used only the third.
    devices: int
    memory: int  # This is the test's peak on any one device.
    of_devices: int  # The test could see this many devices.
    of_memory: int  # Each of those devices had this much memory.
    code: int  # This is a digest of the test's function.
    # If the test ran out of memory on a shared card although it had not grown, `memory` is set to a
    # whole card, and this counts the runs until it is measured again. Otherwise this is 0.
    is_valid_for: int = 0
    conditions: str = ""  # The measurement is valid only under conditions with this digest.


@dataclass
class FileTimings:
    """What is known of one test file on one hardware group.

    A test's name here is what follows the file and "::" in its id.
    """

    setup: float = 0.0  # Module and class fixtures take this long, in each worker of the file.
    tests: dict[str, float] = field(default_factory=dict)  # This has each test's seconds.
    devices: int | None = None  # This is the most devices that any of its tests took.
    memory: int = 0  # This is the most that any test claimed of each device. 0 means all of it.
    tiers: dict[str, list[str]] = field(default_factory=dict)  # Each tier ran these tests.
    # These tests need all devices: with fewer, they skip or have other parameters.
    all_devices: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # These tests have only ever skipped.
    cores: float | None = None  # The file's worker keeps this many cores busy on an idle host.
    ram: int | None = None  # This is the peak RAM of the file's worker.
    device_use: dict[str, DeviceUse] = field(default_factory=dict)


@dataclass
class HardwareTimings:
    """What is known of one hardware group."""

    # For each suite, this is how long a new worker takes to import and set up session fixtures.
    starts: dict[str, float] = field(default_factory=dict)
    files: dict[str, FileTimings] = field(default_factory=dict)
    # For each suite, this is how many of the seconds in `starts` come before any fixture.
    imports: dict[str, float] = field(default_factory=dict)
    # These suites start no workers while they are still collecting (see run/early_start.py),
    # because doing so once forced a run to collect a second time.
    collected_alone: list[str] = field(default_factory=list)
    # The imports of these suites count devices, so the process that collects with all of them
    # cannot go on to run a test that gets fewer.
    counting_devices: list[str] = field(default_factory=list)


@dataclass
class Timings:
    """A whole timings file."""

    format: int = 1
    hardware: dict[str, HardwareTimings] = field(default_factory=dict)
