"""The plugin that every pytest loads, with or without nox. It adds our marks and fixtures.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import pytest

from nox_tiers.nox_python import has_left_its_environment

if TYPE_CHECKING:
    from nox_tiers.models.specs import LocalModel, ModelRequest

# A worker stores a function here that asks the nox process for a model.
MODEL_SOURCE: pytest.StashKey[Callable[[ModelRequest], LocalModel]] = pytest.StashKey()


def pytest_configure(config: pytest.Config) -> None:
    if has_left_its_environment():
        raise pytest.UsageError(
            "this pytest runs on the Python that runs nox, and not in the suite's environment; "
            "add the program that started it, such as coverage, to that environment's packages"
        )
    for line in (
        "devices(count, memory=None, cpu=True): how many devices the test needs, and how much "
        "memory on each. Without memory= it has them to itself.",
        "model(id=None, needs=(), min_len=None): a model that the test needs, by name or by its "
        "abilities. Repeat it for more.",
    ):
        config.addinivalue_line("markers", line)
    # pytest-shard is installed with nox-tiers, and would print "in this shard" in unsharded runs.
    unsharded = (config.getoption("shard_id", 0), config.getoption("num_shards", 1)) == (0, 1)
    if unsharded and (shard := config.pluginmanager.get_plugin("pytest-shard")):
        config.pluginmanager.unregister(shard)


class Models:
    """The value of the `models` fixture, through which a test gets any declared model."""

    def __init__(self, source: Callable[[ModelRequest], LocalModel]) -> None:
        self._source = source

    def get(
        self, id: str | None = None, *, needs: Iterable[str] = (), min_len: int | None = None
    ) -> LocalModel:
        """Return the model with this id, or the smallest with these abilities, ready on disk."""
        __tracebackhide__ = True
        from nox_tiers.errors import MachineFault, UserError
        from nox_tiers.plugin.marks import model_request

        try:
            return self._source(model_request(id, needs=needs, min_len=min_len))
        except (UserError, MachineFault, ValueError) as error:
            problem = str(error)
        pytest.fail(problem, pytrace=False)


@pytest.fixture(scope="session")
def models(pytestconfig: pytest.Config) -> Models:
    """Get any declared model: ``models.get(needs={"tools"})`` or ``models.get("org/name")``."""
    return _models_of(pytestconfig)


@pytest.fixture
def model(request: pytest.FixtureRequest) -> LocalModel:
    """Get the model of the test's first `model` mark, with its `id`, `path` and `max_len`."""
    from nox_tiers.plugin.marks import model_requests

    try:
        wanted = model_requests(request.node)
    except ValueError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    if not wanted:
        remedy = 'add @pytest.mark.model("org/name") or @pytest.mark.model(needs={...})'
        pytest.fail(f"the model fixture needs a mark: {remedy}", pytrace=False)
    first = wanted[0]
    # The `models` fixture is not used here, since a project may have its own of that name.
    return _models_of(request.config).get(first.id, needs=first.needs, min_len=first.min_len)


def _models_of(config: pytest.Config) -> Models:
    if MODEL_SOURCE not in config.stash:
        from nox_tiers.plugin.plain_models import PlainModels

        config.stash[MODEL_SOURCE] = PlainModels(config.rootpath).get
    return Models(config.stash[MODEL_SOURCE])
