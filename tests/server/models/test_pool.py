"""The pool, with models that only keep accounts."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import pytest

from trunkline.errors import EngineError, ModelLoadError, NoRoomError, StartupError
from trunkline.server.models.pool import ModelPool
from trunkline.settings import Settings


class Machine:
    def __init__(self, memory=100, max_loaded=9, seed=0):
        self.memory, self.max_loaded = memory, max_loaded
        self.random = random.Random(seed)
        self.now, self.events, self.in_memory, self.changing = 0.0, [], set(), None
        self.first = FakeModel(self, "first")
        self.first.is_running = True
        self.in_memory.add(self.first)
        self.pool = ModelPool(self.first, max_loaded, self.free_bytes, self.tick)

    def tick(self):
        self.now += 1e-6
        return self.now

    def free_bytes(self):
        return self.memory - sum(model.size - model.promised for model in self.in_memory)

    async def pause(self):
        for _ in range(self.random.randrange(6)):
            await asyncio.sleep(0)

    async def use(self, *models):
        for model in models:
            (await self.pool.hold(model))()


class FakeModel:
    """`promised` is the part of its size that looks free, and `estimate` what it says that it needs."""

    def __init__(self, machine, name, size=30, promised=0, estimate=None):
        self.machine, self.name, self.settings = machine, name, Settings(model=name)
        self.size, self.promised, self.estimate = size, promised, estimate or size
        self.is_running, self.users, self.fails_at = False, 0, None
        self.download = asyncio.Event()
        self.download.set()

    async def fetch(self):
        await self.download.wait()
        if self.fails_at == "fetch":
            raise StartupError("no such repository")
        return self.estimate

    async def start(self, share):
        machine = self.machine
        assert self not in machine.in_memory
        assert len(machine.in_memory) < machine.max_loaded
        assert share.is_crowded == bool(machine.in_memory)
        await self._change("start")
        if self.fails_at == "start":
            raise StartupError("its weights are damaged")
        if self.size > machine.free_bytes() - share.promised_bytes:
            raise NoRoomError("it does not fit")
        machine.in_memory.add(self)
        self.is_running, self.users = True, 0
        assert sum(model.size for model in machine.in_memory) <= machine.memory

    async def stop(self):
        assert not (self.is_running and self.users)
        self.is_running = False
        await self._change("stop")
        self.machine.in_memory.remove(self)

    def promised_bytes(self):
        return self.promised

    async def _change(self, verb):
        assert self.machine.changing is None
        self.machine.changing = self
        self.machine.events.append(f"{verb} {self.name}")
        await self.machine.pause()
        self.machine.changing = None


async def settle():
    for _ in range(100):
        await asyncio.sleep(0)


def run(test):
    def wrapper():
        asyncio.run(test())

    return wrapper


@run
async def test_models_stay_while_they_fit_and_the_least_recently_used_makes_room():
    machine = Machine()
    a, b, c = (FakeModel(machine, name) for name in "abc")
    await machine.use(a, b, machine.first, a, c, a)
    assert machine.events == ["start a", "start b", "stop b", "start c"]


@run
async def test_a_cache_that_has_yet_to_fill_counts_as_taken():
    machine = Machine()
    await machine.use(FakeModel(machine, "a", 60, promised=50), FakeModel(machine, "b"))
    assert machine.events == ["start a", "stop first", "start b"]


@run
async def test_a_model_that_needs_more_than_it_said_is_tried_again_with_more_room():
    machine = Machine()
    await machine.use(FakeModel(machine, "a", 90, estimate=10))
    assert machine.events == ["start a", "stop first", "start a"]
    with pytest.raises(ModelLoadError, match="'b' could not be loaded: it does not fit"):
        await machine.use(FakeModel(machine, "b", 101))


@run
async def test_an_idle_model_goes_before_a_busy_one_that_is_older():
    machine = Machine(max_loaded=2)
    await machine.pool.hold(machine.first)
    await machine.use(FakeModel(machine, "a"), FakeModel(machine, "b"))
    assert machine.events == ["start a", "stop a", "start b"]


@run
async def test_a_busy_model_finishes_its_requests_and_its_new_ones_wait_their_turn():
    machine = Machine(max_loaded=1)
    release = await machine.pool.hold(machine.first)
    waiting = asyncio.create_task(machine.pool.hold(FakeModel(machine, "a")))
    await settle()
    later = asyncio.create_task(machine.use(machine.first))
    await settle()
    assert (machine.events, later.done()) == ([], False)
    release()
    await settle()
    assert (machine.events, later.done()) == (["stop first", "start a"], False)
    waiting.result()()
    await later
    assert machine.events[2:] == ["stop a", "start first"]


@run
async def test_a_download_and_its_failure_disturb_no_other_model():
    machine = Machine(max_loaded=2)
    slow = FakeModel(machine, "slow")
    slow.download.clear()
    waiting = asyncio.create_task(machine.use(slow))
    await settle()
    await machine.use(FakeModel(machine, "a"))
    slow.fails_at = "fetch"
    slow.download.set()
    with pytest.raises(ModelLoadError, match="no such repository"):
        await waiting
    assert machine.events == ["start a"]


@run
async def test_a_broken_model_is_tried_ever_more_rarely():
    machine = Machine(max_loaded=1)
    broken, tried_at = FakeModel(machine, "broken"), []
    broken.fails_at = "start"
    for second in range(40):
        machine.now, machine.events = second * 1.001, []
        with pytest.raises(ModelLoadError, match="damaged"):
            await machine.use(broken)
        await machine.use(machine.first)
        tried_at += [second] if machine.events else []
    assert tried_at == [0, 5, 15, 35]
    machine.now, broken.fails_at = 100, None
    await machine.use(broken)


@run
async def test_closing_fails_those_who_wait():
    machine = Machine(max_loaded=1)
    await machine.pool.hold(machine.first)
    waiting = asyncio.create_task(machine.use(FakeModel(machine, "a")))
    await settle()
    machine.pool.close("it is late")
    for refused in (waiting, machine.use(machine.first)):
        with pytest.raises(EngineError, match="it is late"):
            await refused
    assert machine.events == []


async def simulate(seed):
    """Clients that give up, models that fail or die, and flushes. The fakes check the limits as it runs."""
    machine = Machine(max_loaded=1 + seed % 4, seed=seed)
    draw, counts = machine.random, Counter()
    models = [machine.first]
    for name in "abcd":
        size = draw.choice([20, 45, 90])
        models.append(FakeModel(machine, name, size, draw.randrange(size), draw.choice([size, 10])))

    async def request(model):
        try:
            release = await machine.pool.hold(model)
        except ModelLoadError as error:
            counts["unexpected" if "Error(" in str(error) else "refused"] += 1  # a fake's own assertion
            return
        uses_it = model.is_running  # unless it has died since
        model.users += uses_it
        try:
            await machine.pause()
        finally:
            model.users = max(0, model.users - uses_it)
            release()
        counts["served"] += 1

    async def client():
        for _ in range(30):
            model, luck = draw.choice(models), draw.random()
            machine.now += 2
            model.fails_at = draw.choice(["fetch", "start"]) if luck < 0.05 else None
            if luck > 0.97:
                model.is_running = False
            elif luck > 0.9:
                async with machine.pool.standing_still():
                    before = len(machine.events)
                    await machine.pause()
                    assert (machine.changing, len(machine.events)) == (None, before)
            task = asyncio.create_task(request(model))
            if draw.random() < 0.2:
                await machine.pause()
                task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    clients = asyncio.gather(*(client() for _ in range(5)))
    for _ in range(100_000):
        if clients.done():
            break
        await asyncio.sleep(0)
    clients.result()  # raises if somebody waits for ever
    await settle()
    machine.now += 1000
    await asyncio.wait_for(machine.use(FakeModel(machine, "whole machine", 100)), 60)  # so no hold has leaked
    return counts


@pytest.mark.parametrize("first_seed", [0, 20])
def test_whatever_happens_the_limits_hold_and_nobody_starves(first_seed):
    counts = sum((asyncio.run(simulate(seed)) for seed in range(first_seed, first_seed + 20)), Counter())
    assert counts["unexpected"] == 0
    assert counts["served"] > counts["refused"] > 0
