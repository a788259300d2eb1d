"""Wraps the private parts of xdist and execnet, so that no other module needs them.

xdist still configures each worker and carries its reports to the controller's plugins. It does not
start the process, since a keeper must do that, and it does not hand out tests.
"""

from __future__ import annotations

import _thread
import os
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from pickle import dumps, loads  # These are bound now, so that a test's mocks cannot replace them.
from time import monotonic, sleep
from typing import Any

import execnet
import pytest
from execnet import gateway_base
from xdist import plugin as xdist_plugin
from xdist.workermanage import NodeManager, unserialize_warning_message

from nox_tiers.host.processes.link import BULK_SECONDS, STREAM_SECONDS
from nox_tiers.run.messages import MOST_TEXT
from nox_tiers.wording import shorten

_EXECMODEL = "main_thread_only"
_BATCH = "nox-tiers batch"

NodeEvent = tuple[str, dict[str, Any]]


class _Pipes(gateway_base.Popen2IO):
    """An execnet connection over pipes that nox has made."""

    def __init__(self, files: Sequence[int]) -> None:
        reader, writer = files
        model = gateway_base.get_execmodel(_EXECMODEL)
        super().__init__(os.fdopen(writer, "wb"), os.fdopen(reader, "rb"), model)

    def wait(self) -> None:
        """Do nothing, since the keeper waits for the process and ends it."""

    kill = wait


class _Group(execnet.Group):
    """An execnet group that connects to a running worker, instead of starting one."""

    _next_files: Sequence[int] = ()

    def connect_next_to(self, files: Sequence[int]) -> None:
        self._next_files = files

    def makegateway(self, spec: Any = None) -> execnet.Gateway:
        gateway = execnet.Gateway(_Pipes(self._next_files), spec)
        self._register(gateway)
        return gateway


class _Unbatching:
    """A controller's plugin that hands the events of a worker's batch to xdist one by one."""

    def pytest_configure_node(self, node: Any) -> None:
        process, last, rested = node.process_from_remote, 0.0, 0.0

        def process_each(event: Any) -> None:
            nonlocal last, rested
            is_batch = isinstance(event, tuple) and event[0] == _BATCH
            for single in loads(event[1]["events"]) if is_batch else [event]:
                if isinstance(single, tuple) and single[0] == "warning_recorded":
                    _make_warning_readable(single[1]["warning_message_data"])
                process(single)
            # While short tests stream in, pause so that the next events are read in bulk, as nox
            # does.
            if is_batch and (now := monotonic()) - last < STREAM_SECONDS and now > rested:
                sleep(BULK_SECONDS)
                rested = monotonic() + BULK_SECONDS
            last = monotonic()

        node.process_from_remote = process_each


def _make_warning_readable(data: dict[str, Any]) -> None:
    """Turn a worker's warning into a plain one if its class cannot be imported here.

    That is so for a class that a test defines in its body, and xdist would shut the worker down.
    """
    try:
        unserialize_warning_message(data)
    except Exception:
        data.update(message_module=None, category_module="builtins", category_class_name="Warning")


class Nodes:
    """Represents the controller's workers as the nodes that xdist's hooks expect."""

    def __init__(self, config: pytest.Config, most: int, put: Callable[[NodeEvent], None]) -> None:
        if getattr(_thread.start_new_thread, "__module__", "").startswith("gevent"):
            raise pytest.UsageError(
                "gevent has patched Python's threads, and workers need real ones; give --serial"
            )
        xdist_plugin._sys_path[:] = _path_at_start
        self._config, self._put = config, put
        self._manager = NodeManager(config, specs=["popen"] * most)
        self._manager.group = self._group = _Group(execmodel=_EXECMODEL)
        self._began_a_test: dict[object, bool] = {}  # This has a key for each live node.
        self.finished = 0
        # This is set if a worker died, and so lost what its plugins had gathered.
        self.lost = False
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            # xdist does the same, or each change of worker would start a line.
            terminal.showfspath = False
        config.pluginmanager.register(_Unbatching())
        config.hook.pytest_xdist_setupnodes(config=config, specs=self._manager.specs)
        self._hooks_at_start = self._count_set_up_hooks()

    def _count_set_up_hooks(self) -> int:
        hooks = self._config.hook.pytest_xdist_setupnodes, self._config.hook.pytest_configure_node
        return sum(len(hook.get_hookimpls()) for hook in hooks)

    def has_new_hooks(self) -> bool:
        """Return whether a hook that sets up workers was registered too late for the early ones."""
        return self._count_set_up_hooks() > self._hooks_at_start

    def __len__(self) -> int:
        return len(self._began_a_test)

    def attach(self, name: str, files: Sequence[int]) -> None:
        """Connect to a new worker, through the two pipes in `files`."""
        self._group.connect_next_to(files)
        spec = execnet.XSpec(f"execmodel={_EXECMODEL}//popen//id={name}")
        # xdist takes the worker count from the specs, and projects expect each worker's number to
        # be below it.
        specs = self._manager.specs
        specs += [spec] * (int(name.removeprefix("gw")) + 1 - len(specs))
        try:
            self._began_a_test[self._manager.setup_node(spec, self._put)] = False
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
            self._began_a_test[node] = True
            hook.pytest_runtest_logstart(nodeid=fields["nodeid"], location=fields["location"])
        elif name == "logfinish":
            hook.pytest_runtest_logfinish(nodeid=fields["nodeid"], location=fields["location"])
        elif name == "warning_recorded":
            hook.pytest_warning_recorded.call_historic(kwargs=fields)
        elif name == "workerready":
            self._ready(node, fields["workerinfo"])
        elif name == "collectionfinish":
            hook.pytest_xdist_node_collection_finished(node=node, ids=fields["ids"])
        elif name in ("workerfinished", "errordown") and node in self._began_a_test:
            self._down(node, fields.get("error"))

    def _ready(self, node: Any, info: dict[str, Any]) -> None:
        node.workerinfo = info | {"id": node.gateway.id, "spec": node.gateway.spec}
        self._config.hook.pytest_testnodeready(node=node)

    def _down(self, node: Any, error: object) -> None:
        self._config.hook.pytest_testnodedown(node=node, error=error)
        began_a_test = self._began_a_test.pop(node)
        self.finished += error is None
        self.lost |= began_a_test and error is not None
        with suppress(OSError):
            node.ensure_teardown()


_path_at_start: list[str] = []


def remember_path() -> None:
    """Save sys.path before any conftest changes it, since workers are to start with it."""
    _path_at_start[:] = sys.path


class _PatientGateway(gateway_base.WorkerGateway):
    """A worker's end of the connection, which lets pytest finish after the controller hangs up.

    execnet would interrupt it after five seconds, as a plugin's upload may well take. nox has time
    limits of its own.
    """

    def _terminate_execution(self) -> None:
        self._execpool.trigger_shutdown()


def serve(name: str, files: Sequence[int]) -> None:
    """Act as an xdist worker until the controller closes the connection."""
    _PatientGateway(_Pipes(files), f"{name}-worker", _startcount=2).serve()


class Reporting:
    """A worker's plugin that keeps xdist's reporting working under our test loop."""

    def __init__(self) -> None:
        self._interactor: Any = None
        self._positions: dict[pytest.Item, int] = {}
        self._buffered: list[NodeEvent] | None = None
        self._may_be_dropped = False

    def pytest_plugin_registered(self, plugin: Any) -> None:
        if type(plugin).__name__ == "WorkerInteractor":
            self._interactor, self._send = plugin, plugin.sendevent
            plugin.sendevent = self._send_or_buffer

    def _send_or_buffer(self, name: str, **fields: Any) -> None:
        if self._buffered is None:
            self._send(name, **fields)
        elif name == "logstart" and not self._buffered and not self._may_be_dropped:
            # This is sent at once, since plugins time a test from it.
            self._send_batch([(name, fields)])
        else:
            self._buffered.append((name, fields))

    def _send_batch(self, events: list[NodeEvent]) -> None:
        """Send the events as one pickle, which costs far less than execnet spends on each event."""
        try:
            batch = dumps(events)
        except Exception:  # A hook has attached an object to a report that cannot be pickled.
            batch = dumps(_sendable(events))
        self._send(_BATCH, events=batch)

    def buffer(self, *, may_be_dropped: bool) -> None:
        """Keep a test's reports from the controller until it is known whether they count."""
        self._buffered, self._may_be_dropped = [], may_be_dropped

    def release(self, *, counts: bool) -> None:
        """Send the buffered reports to the controller if they count, or else drop them."""
        events, self._buffered = self._buffered, None
        if events and counts:
            self._send_batch(events)

    def announce(self, item: pytest.Item) -> None:
        """Tell xdist which test is running, which it knows by its index in session.items."""
        items = item.session.items
        if not self._positions:
            self._positions = {known: index for index, known in enumerate(items)}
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
    """Return a copy that execnet can send, without lone surrogates or unusual types.

    execnet refuses those, which would end the worker.
    """
    if isinstance(value, str):
        return shorten(value, MOST_TEXT).encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_sendable(key): _sendable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_sendable, value))
    return value if value is None or type(value) in (bool, int, float, bytes) else repr(value)
