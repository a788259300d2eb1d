"""Gets the models that one part's tests need, with any --swap-model applied."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from nox_tiers.errors import UserError
from nox_tiers.models.choosing import ModelLimits, choose_model
from nox_tiers.models.specs import LocalModel, ModelRequest
from nox_tiers.plan.job import Job, Part
from nox_tiers.plan.routing import RoutedTest
from nox_tiers.results.result import Fault
from nox_tiers.run.messages import Fetched, ModelReply
from nox_tiers.run.shared import Shared
from nox_tiers.run.supplies import Supplies
from nox_tiers.run.tasks import Steps


class PartModels:
    """Remembers which model answers each request of a part, and where its files are."""

    def __init__(
        self, shared: Shared, supplies: Supplies, job: Job, part: Part, env: Mapping[str, str]
    ) -> None:
        self._out, self._supplies, self._job, self._env = shared.out, supplies, job, env
        self._declared, self._swaps = shared.plan.project.models, shared.plan.request.swaps
        self._hard_coded = (*job.suite.models, *(part.command.models if part.command else ()))
        self._ready: dict[str, LocalModel] = {}
        self._answers: dict[ModelRequest, str] = {}
        self._hub_faults: set[str] = set()

    def _swapped(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(self._swaps.get(name, name) for name in names)

    def needed_by(self, test: RoutedTest) -> tuple[str, ...]:
        """Return the models that must be ready before this test begins."""
        return () if test.test.skipped else (*self._swapped(test.models), *self._hard_coded)

    def fetch(self, names: Iterable[str]) -> Steps[dict[str, Fetched]]:
        """Fetch these models, and return the answers for those that could not be fetched."""
        wanted = dict.fromkeys(sorted(names), self._job.environment)
        answers = yield from self._supplies.fetch(wanted, self._env)
        failures = {}
        for name, fetched in answers.items():
            if fetched.path:
                self._ready[name] = LocalModel(name, fetched.path, self._declared[name].max_len)
                continue
            failures[name] = fetched
            # A download that we ended ourselves, as the run stopped, is no fault of the hub.
            if fetched.retry and not self._supplies.is_stopped:
                self._hub_faults.add(fetched.problem.partition("\n")[0])
                self._out.fault(Fault(fetched.problem, retry=True))
        return failures

    def of_marks(self, test: RoutedTest) -> tuple[LocalModel, ...]:
        """Return the model for each of the test's `model` marks."""
        return tuple(self._ready[name] for name in self._swapped(test.models))

    def answer(self, request: ModelRequest, devices: int) -> Steps[ModelReply]:
        """Choose and fetch the model for a call of `models.get` in a worker."""
        try:
            model = choose_model(request, self._declared, ModelLimits.of(self._job, devices))
        except UserError as error:
            return ModelReply(None, str(error))
        self._answers[request] = model.id
        [name] = self._swapped([model.id])
        failures = yield from self.fetch([name])
        return ModelReply(self._ready.get(name), failures[name].problem if failures else "")

    def used_by(
        self, test: RoutedTest, asked_for: Iterable[ModelRequest]
    ) -> tuple[tuple[str, ...], bool]:
        """Return the models that a test's marks and fixtures got, and whether any was swapped."""
        answers = (self._answers[request] for request in asked_for if request in self._answers)
        chosen = (*test.models, *answers)
        return tuple(dict.fromkeys(self._swapped(chosen))), self._swapped(chosen) != chosen

    def explains(self, failure: str) -> bool:
        """Return whether this failure of a test quotes a fault of the model hub."""
        return any(problem in failure for problem in self._hub_faults)
