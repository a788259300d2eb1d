"""Random declarations, and what their tests will do, for the simulated world."""

from support.coordinating import plan_of

from nox_tiers.models.specs import ModelRequest, ModelSpec
from nox_tiers.plan.manifest import Demand, Reruns, Test
from nox_tiers.plan.timings.format import FileTimings, HardwareTimings, Timings
from nox_tiers.project.specs import (
    CommandSpec,
    EnvironmentSpec,
    HardwareSpec,
    PytestSpec,
    SuiteSpec,
)
from nox_tiers.units import GIB

MISHAPS = ("fails", "crashes", "hangs", "poisons", "skips with few", "fills the device", "asks")


def random_project(dice):
    """Returns a plan, the tests by suite, and what each test does."""

    def sometimes(chance):
        return dice.random() < chance

    gpus, reruns, mishaps = (
        dice.choice([1, 2, 4]),
        dice.choice([0, 0, 1, 2]),
        dice.choice([0, 0.15]),
    )
    demands = [None, None, Demand(0), Demand(1), Demand(gpus), Demand(1, 30 * GIB)]
    suites, tests, deeds, files = [], {}, {}, {}
    for name in "abc"[: dice.randint(1, 3)]:
        parts = [PytestSpec((name,))]
        if sometimes(0.3):
            parts.insert(dice.randrange(2), CommandSpec("true", "command", devices=1))
            deeds[f"{name}::command"] = "fails" if sometimes(mishaps) else "passes"
        suites.append(
            SuiteSpec(
                name,
                parts=tuple(parts),
                after=(suites[0].name,) if suites and sometimes(0.2) else (),
                includes=(suites[0].name,) if suites and sometimes(0.1) else (),
                ordered=sometimes(0.15),
                exclusive=sometimes(0.1),
                parallel=1 if sometimes(0.1) else None,
                isolate="file" if sometimes(0.25) else None,
                setup=("true",) if sometimes(0.15) else (),
                timeout=dice.uniform(1, 30) if sometimes(0.05) else None,
                devices=dice.choice([None, 1, 1]),
            )
        )
        tests[name] = []
        for file in (f"{name}/test_{number}.py" for number in range(dice.randint(1, 4))):
            demand, group = dice.choice(demands), file if sometimes(0.15) else None
            models = (ModelRequest("tiny"),) if sometimes(0.1) else ()
            files[file] = FileTimings(tests={f"t{n}": 2.0 for n in range(dice.randint(1, 6))})
            if earlier := demand if sometimes(0.7) else dice.choice(demands):
                files[file].devices, files[file].memory = earlier.devices, earlier.memory or 0
            for test in (f"{file}::{each}" for each in files[file].tests):
                tests[name].append(Test(test, file, demand, models, group, reruns=Reruns(reruns)))
                deeds[test] = dice.choice(MISHAPS) if sometimes(mishaps) else "passes"
    group = HardwareSpec("gpu", "H100", gpus, start_gap=0.5 if sometimes(0.2) else 0)
    known = HardwareTimings(dict.fromkeys("abc", 0.5), files, dict.fromkeys("abc", 0.4))
    plan = plan_of(
        suites,
        gpus=gpus,
        tier={"test_timeout": 5, "reruns": reruns},
        request={"serial": sometimes(0.1), "pytest_args": ("-x",) if sometimes(0.1) else ()},
        declared={
            "hardware": {"gpu": group},
            "models": {"tiny": ModelSpec("tiny")},
            "environments": {"default": EnvironmentSpec("default")} if sometimes(0.2) else {},
        },
        learned=Timings(hardware={"gpu": known} if sometimes(0.5) else {}),
    )
    return plan, tests, deeds
