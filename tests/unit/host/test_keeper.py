"""How a keeper obeys nox's orders to end its child."""

import os
import signal
from contextlib import closing
from types import SimpleNamespace

from nox_tiers.host.processes import keeper
from nox_tiers.host.processes.link import Link, link_pair
from nox_tiers.host.processes.orders import End


def test_a_child_is_interrupted_only_once_and_can_still_be_killed(monkeypatch):
    signals = []
    monkeypatch.setattr(keeper, "GRACE_SECONDS", 600)
    monkeypatch.setattr(os, "kill", lambda _, number: signals.append(number))
    monkeypatch.setattr(keeper.family, "reap", lambda: {7: -9} if signal.SIGKILL in signals else {})
    ours, theirs = link_pair()
    with closing(Link(ours)) as nox, closing(Link(theirs)) as link:
        for how in ("interrupt", "interrupt", "kill"):
            nox.send(End(how))
        no_alarm, log = nox.socket.fileno(), SimpleNamespace(copy_some=bool)
        assert keeper._watch(7, link, no_alarm, log) == -9
    assert signals == [signal.SIGINT, signal.SIGKILL]
