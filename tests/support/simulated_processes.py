"""Stand-ins for a run's processes, which keep to the protocol of the real ones.

Each is a generator of messages. It yields None while it waits, and returns its exit status.
"""

from collections import deque
from pathlib import Path

from nox_tiers.plan.manifest import Manifest
from nox_tiers.run import messages as m


class Process:
    def __init__(self, world, launch):
        self.world, self.launch, self.inbox = world, launch, deque()
        self.name, self.env = launch.process, dict(launch.spawn.env)
        self.role = (launch.spawn.entry or "script:").partition(":")[0].rpartition(".")[2]
        self.steps = getattr(self, self.role)()
        self.dying = None  # This is the status with which it will soon exit.

    @property
    def devices(self):
        return [int(device) for device in self.env["CUDA_VISIBLE_DEVICES"].split(",") if device]

    def receive(self):
        while not self.inbox:
            yield None
        return self.inbox.popleft()

    def script(self):
        yield None
        if self.launch.spawn.linger:
            return 0
        test = f"{self.world.suite_of[self.launch.process]}::command"
        self.world.began(test, self)
        return int(not self.world.ended(test, self.world.deeds[test] == "passes"))

    def fetcher(self):
        yield from self.receive()
        broken = self.world.disturbs(0.2)
        yield m.Fetched(None, "the hub is down", retry=True) if broken else m.Fetched(Path("/tiny"))
        return 0

    def controller(self):
        order = yield from self.receive()
        tests = self.world.tests[order.run.paths[0]]
        files = list(dict.fromkeys(test.file for test in tests if test.file not in order.crashed))
        wanted = [file for file in files if order.only_files is None or file in order.only_files]
        if order.waits_for_workers:
            yield m.Configured({}, uncaptured=False)
            assert isinstance((yield from self.receive()), m.Proceed)
        for file in wanted:
            yield m.Collecting(file, 0)
        yield m.Collecting(None, 0)
        manifest = Manifest(
            tuple(test for test in tests if test.file in wanted),
            files=() if wanted else tuple(files),
            maxfail=int("-x" in order.run.args),
        )
        seen = None
        if order.workers and order.only_files is None:
            seen = self.world.dice.choice([None, m.Seen(), m.Seen({"CUDA_VISIBLE_DEVICES"}, True)])
        yield m.Collected(manifest, bool(order.workers), seen)
        answer = (yield from self.receive()) if order.workers else m.Finish(0)
        if isinstance(answer, m.Work):
            assert all(self.env[name] == answer.env[name] for name in seen.variables)
            self.env |= answer.env
            self.world.happened["controllers that became workers"] += 1
            return (yield from self.run_tasks(answer))
        yield m.Done(int(bool(answer.failures)), len(tests))
        return 0

    def worker(self):
        work = yield from self.receive()
        tests = self.world.tests[work.run.paths[0]]
        yield m.Collecting(tests[0].file, 0)
        yield m.Collecting(None, 0)
        if work.is_early:
            self.world.happened["early workers"] += 1
            unknown = ["a/test_0.py::unknown"] if self.world.dice.random() < 0.25 else []
            yield m.Found(frozenset([*unknown, *(test.id for test in tests)]), frozenset())
            work = yield from self.receive()
            assert not work.is_early
        return (yield from self.run_tasks(work))

    def run_tasks(self, work):
        self.work = work
        yield m.Ready()
        self.tasks, self.finish, self.orders = deque(), None, [m.RunTasks((), None)]
        promised = None
        while True:
            while self.inbox or not (self.finish or self.tasks):
                yield from self.take_order()
            if self.finish:
                break
            task = self.tasks.popleft()
            assert promised in (None, task.identity)
            yield m.Started(0)
            finished = yield from self.test(task.identity)
            yield from self.settle_next_task()
            yield finished
            while finished.awaits_answer and not self.finish:
                if isinstance((yield from self.take_order()), m.Proceed):
                    break
            promised = None
            if self.orders[-1].ends_chunk and not self.tasks and not self.finish:
                following = self.orders[-1].following
                promised = following.identity if following else "no test"
                yield m.ChunkDone((1,) if self.world.dice.random() < 0.05 else ())
        yield m.TornDown("")
        yield m.Done(int(bool(self.finish.failures)), 1)
        return 0

    def settle_next_task(self):
        def is_sure():
            return self.tasks or self.orders[-1].is_sure or self.finish

        if not is_sure():
            yield m.WhatNext(len(self.orders) - 1)
        while not is_sure():
            yield from self.take_order()

    def take_order(self):
        order = yield from self.receive()
        if isinstance(order, m.RunTasks):
            self.tasks += order.tasks
            self.orders.append(order)
        elif isinstance(order, m.Finish):
            self.finish = order
        return order

    def test(self, test):
        world, deed = self.world, self.world.deeds[test]
        world.began(test, self)
        if deed == "asks":
            yield m.ModelWanted(world.model)
            while not isinstance(reply := (yield from self.take_order()), m.ModelReply):
                pass
            if reply.model is None:
                return m.Finished("failed", reply.problem)
        if deed in ("crashes", "hangs", "poisons") and world.dice.random() < 0.6:
            self.dying = -11 if deed == "crashes" else self.dying
            while deed != "poisons":
                yield None
            return m.Finished("failed", trouble="needs_new_process", spoils_worker=True)
        if deed == "fills the device" and self.env["NOX_TIERS_MEMORY_FRACTION"] == "0.375":
            return m.Finished("failed", trouble="out_of_memory", spoils_worker=True)
        expected = self.work.expected.get(test)
        if deed == "skips with few" and expected and not expected.marked:
            return m.Finished("skipped", trouble="unconfirmed")
        return m.Finished("passed" if world.ended(test, deed != "fails") else "failed", seconds=0.1)
