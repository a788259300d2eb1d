"""All use of xdist's and execnet's private parts.

xdist still configures each worker and carries its reports to the controller's plugins. It does not
start the process, since a keeper must, and it does not hand out tests.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any

import execnet
import pytest
from execnet import gateway_base
from xdist import plugin as xdist_plugin
from xdist.workermanage import NodeManager

from nox_tiers.records.messages import MOST_TEXT
from nox_tiers.records.wording import shorten

_EXECMODEL = "main_thread_only"

NodeEvent = tuple[str, dict[str, Any]]


class _Pipes(gateway_base.Popen2IO):
    def __init__(self, files: Sequence[int]) -> None:
        reader, writer = files
        model = gateway_base.get_execmodel(_EXECMODEL)
        super().__init__(os.fdopen(writer, "wb"), os.fdopen(reader, "rb"), model)

    def wait(self) -> None:
        """The process is its keeper's business."""

    kill = wait


class _Group(execnet.Group):
    next_files: Sequence[int] = ()

    def makegateway(self, spec: Any = None) -> execnet.Gateway:
        gateway = execnet.Gateway(_Pipes(self.next_files), spec)
        self._register(gateway)
        return gateway


class Nodes:
    """The controller's workers, as xdist's hooks know them."""

    def __init__(self, config: pytest.Config, most: int, put: Callable[[NodeEvent], None]) -> None:
        xdist_plugin._sys_path[:] = _path_at_start
        self._config, self._put = config, put
        self._manager = NodeManager(config, specs=["popen"] * most)
        self._manager.group = self._group = _Group(execmodel=_EXECMODEL)
        self._running: dict[object, tuple[str, Any] | None] = {}
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            terminal.showfspath = False  # as under xdist: else a line for each change of worker
        config.hook.pytest_xdist_setupnodes(config=config, specs=self._manager.specs)

    def __len__(self) -> int:
        return len(self._running)

    def attach(self, name: str, files: Sequence[int]) -> None:
        self._group.next_files = files
        spec = execnet.XSpec(f"execmodel={_EXECMODEL}//popen//id={name}")
        try:
            self._running[self._manager.setup_node(spec, self._put)] = None
        except (EOFError, OSError) as error:
            # These are execnet's words for a worker that died, which its keeper reports.
            if isinstance(error, OSError) and "cannot send" not in str(error):
                raise

    def handle(self, event: NodeEvent) -> None:
        """Pass a worker's event on to the controller's plugins, as xdist's own loop does."""
        name, fields = event
        hook, node = self._config.hook, fields.get("node")
        if name == "testreport":
            fields["rep"].node = node
            hook.pytest_runtest_logreport(report=fields["rep"])
        elif name == "logstart":
            self._running[node] = fields["nodeid"], fields["location"]
            hook.pytest_runtest_logstart(nodeid=fields["nodeid"], location=fields["location"])
        elif name == "logfinish":
            self._running[node] = None
            hook.pytest_runtest_logfinish(nodeid=fields["nodeid"], location=fields["location"])
        elif name == "warning_recorded":
            hook.pytest_warning_recorded.call_historic(kwargs=fields)
        elif name == "workerready":
            self._ready(node, fields["workerinfo"])
        elif name == "collectionfinish":
            hook.pytest_xdist_node_collection_finished(node=node, ids=fields["ids"])
        elif name in ("workerfinished", "errordown") and node in self._running:
            self._down(node, fields.get("error"))

    def _ready(self, node: Any, info: dict[str, Any]) -> None:
        node.workerinfo = info | {"id": node.gateway.id, "spec": node.gateway.spec}
        self._config.hook.pytest_testnodeready(node=node)

    def _down(self, node: Any, error: object) -> None:
        self._config.hook.pytest_testnodedown(node=node, error=error)
        if test := self._running.pop(node):
            text = f"worker {node.gateway.id} ended during this test"
            report = pytest.TestReport(*test, {}, "failed", text, "call", node=node)
            self._config.hook.pytest_runtest_logreport(report=report)
        with suppress(OSError):
            node.ensure_teardown()


_path_at_start: list[str] = []


def remember_path() -> None:
    """Workers start with the controller's sys.path, as it was before any conftest ran."""
    _path_at_start[:] = sys.path


def serve(name: str, files: Sequence[int]) -> None:
    """Be an xdist worker, until the controller lets go."""
    gateway_base.serve(_Pipes(files), f"{name}-worker")


class Reporting:
    """A worker's plugin: keeps xdist's reporting working under our test loop."""

    def __init__(self) -> None:
        self._interactor: Any = None
        self._positions: dict[pytest.Item, int] = {}

    def pytest_plugin_registered(self, plugin: object) -> None:
        if type(plugin).__name__ == "WorkerInteractor":
            self._interactor = plugin

    def announce(self, item: pytest.Item) -> None:
        """xdist names the running test by its place among the session's items."""
        items = item.session.items
        self._positions |= {items[at]: at for at in range(len(self._positions), len(items))}
        if item not in self._positions:
            self._positions[item] = len(items)
            items.append(item)
        if self._interactor:
            self._interactor.item_index = self._positions[item]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_report_to_serializable(self, report: Any) -> Generator[None, object, object]:
        data = yield
        plain = report.passed and not report.sections and not getattr(report, "user_properties", 0)
        return data if plain and not hasattr(report, "context") else _sendable(data)


def _sendable(value: object) -> object:
    """execnet refuses lone surrogates and all but the plainest types, and the worker dies of it."""
    if isinstance(value, str):
        return shorten(value, MOST_TEXT).encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_sendable(key): _sendable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_sendable, value))
    return value if value is None or type(value) in (bool, int, float, bytes) else repr(value)
