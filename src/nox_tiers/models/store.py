"""The entry point of the model cache: gets a model from the hub, a recipe or a local folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nox_tiers.errors import UserError
from nox_tiers.models.faults import storage_fault
from nox_tiers.models.fetched import HubModel
from nox_tiers.models.specs import ModelSpec, OnProgress

if TYPE_CHECKING:
    from nox_tiers.models.built import BuiltModel


class Asker(NamedTuple):
    """The checkout and environment that want a model. Only a built model depends on them."""

    root: Path = Path()  # the folder that contains sessions/
    environment: str = ""  # its name, or empty for a Python that we did not install


_HERE = Asker()


def ensure(model: ModelSpec, progress: OnProgress, asker: Asker = _HERE) -> Path:
    """Return the folder that contains the complete model, after fetching or building it if needed.

    Raises MachineFault where a retry later or elsewhere can help, and UserError otherwise.
    """
    with _explained(model):
        return _source(model, asker).ensure(progress)


def cached(model: ModelSpec, asker: Asker = _HERE) -> Path | None:
    """Return the model's folder if it is complete here. This makes no request or change."""
    with _explained(model):
        return _source(model, asker).cached()


def verify(model: ModelSpec, asker: Asker = _HERE) -> list[str]:
    """Return what is missing or damaged, judged by every file's hash. This makes no request."""
    with _explained(model):
        return _source(model, asker).verify()


def repair(model: ModelSpec, progress: OnProgress, asker: Asker = _HERE) -> None:
    """Set aside what `verify` finds damaged, so that `ensure` gets it again."""
    with _explained(model):
        _source(model, asker).repair(progress)


class _LocalFolder:
    """A model that is declared with `path=`. We only check that its folder exists."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        self._folder = folder

    def ensure(self, progress: OnProgress) -> Path:
        if problems := self.verify():
            raise UserError(
                f"model {self._name}: {problems[0]}. Put the model there, or correct path=."
            )
        return self._folder

    def cached(self) -> Path | None:
        return None if self.verify() else self._folder

    def verify(self) -> list[str]:
        return [] if self._folder.is_dir() else [f"there is no folder {self._folder}"]

    def repair(self, progress: OnProgress) -> None:
        pass


def _source(model: ModelSpec, asker: Asker) -> _LocalFolder | BuiltModel | HubModel:
    if model.path is not None:
        return _LocalFolder(model.id, model.path)
    if model.build is not None:
        from nox_tiers.models.built import BuiltModel

        return BuiltModel(model, asker.root.resolve(), asker.environment)
    return HubModel(model)


@contextmanager
def _explained(model: ModelSpec) -> Iterator[None]:
    """Turn an OSError into a message that names the cache and a remedy."""
    try:
        yield
    except OSError as error:
        raise storage_fault(model.id, error) from error
