"""Overload, on a clock that jumps from one timer to the next, so that minutes take moments."""

import asyncio
import random
import selectors
from dataclasses import dataclass
from math import inf

import pytest
from structlog.testing import capture_logs

from pannier_sidecar.cache.model import CacheError, Code, Record
from pannier_sidecar.cache.ports import Load
from pannier_sidecar.config.origin_settings import BatchingOriginSettings
from pannier_sidecar.config.templates import KeyTemplate
from pannier_sidecar.origins.gateway import Gateway
from pannier_sidecar.origins.source import DirectSource


class JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout):
        self.now += timeout
        return []


def simulate(scenario):
    selector = JumpingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    try:
        return loop.run_until_complete(scenario())
    finally:
        loop.close()


class Workers(DirectSource):
    """An origin that queues what its workers cannot take, and finishes what was given up."""

    def __init__(self, count, seconds):
        self.seconds = seconds
        self._free_at = [0.0] * count
        self._random = random.Random(1)

    def start(self, key, on_end):
        loop, worker = asyncio.get_running_loop(), self._free_at.index(min(self._free_at))
        seconds = self.seconds * self._random.uniform(0.9, 1.1)
        self._free_at[worker] = max(self._free_at[worker], loop.time()) + seconds
        timer = loop.call_at(self._free_at[worker], on_end, Record(b"v"))
        return lambda error: (timer.cancel(), error and on_end(error))

    async def fetch(self, keys):
        raise AssertionError("a load with no trace needs no task")

    async def close(self):
        pass


@dataclass
class Read:
    began_at: float
    ended_at: float = inf
    outcome: str = "left"

    @property
    def seconds(self):
        return self.ended_at - self.began_at


class Callers:
    def __init__(self, origin, **settings):
        settings = BatchingOriginSettings(**settings)
        self.gateway = Gateway("links", origin, settings, KeyTemplate(None), None)
        self.reads = []
        self.most_queued = 0
        self._loop = asyncio.get_running_loop()
        self._random = random.Random(2)

    def call(self, keys=1, patience=5, then=lambda: None):
        now = self._loop.time()

        def load_for(read):
            def on_end(load, result):
                if self._loop.time() <= load.deadline:
                    read.ended_at = self._loop.time()
                    read.outcome = result.code if isinstance(result, CacheError) else "served"
                then()

            self.reads.append(read)
            return Load(str(len(self.reads)), on_end, deadline=now + patience)

        loads = [load_for(Read(now)) for _ in range(keys)]
        self.gateway.submit(loads)
        self.most_queued = max(self.most_queued, self.gateway.queued)
        if patience < inf:
            self._loop.call_later(patience, lambda: list(map(self.gateway.withdraw, loads)))

    async def offer(self, rate, seconds, **call):
        ends_at = self._loop.time() + seconds
        while self._loop.time() < ends_at:
            self.call(**call)
            await asyncio.sleep(self._random.expovariate(rate))

    def goodput(self, start, end):
        served = [read for read in self.reads if read.outcome == "served"]
        return sum(start <= read.ended_at < end for read in served) / (end - start)

    def failed(self):
        return [read for read in self.reads if read.outcome != "served"]


def quantile(values, share):
    return sorted(values)[int(share * (len(values) - 1))]


@pytest.mark.parametrize(("times", "patience"), [(2, 0.5), (2, 5), (2, inf), (10, 5)])
def test_an_overloaded_origin_serves_at_capacity_and_the_rest_is_refused_quickly(times, patience):
    async def scenario():
        callers = Callers(Workers(10, 0.05))
        await callers.offer(200 * times, 15, patience=patience)
        await callers.offer(100, 5, patience=patience)
        await asyncio.sleep(30)
        return callers

    with capture_logs() as lines:
        callers = simulate(scenario)
    failed = callers.failed()
    refused = [read for read in failed if read.outcome == Code.RESOURCE_EXHAUSTED]
    assert callers.goodput(0, 15) > 0.9 * 200
    assert len(refused) > 0.9 * len(failed)
    assert quantile([read.seconds for read in refused], 0.9) < 0.1
    assert max(read.seconds for read in refused) < 1.5
    assert max(read.began_at for read in failed) < 15 + 1
    assert sorted(line["cause"] for line in lines) == sorted(callers.gateway.shed)
    assert callers.gateway.shed.total() >= len(refused)


def test_an_overload_leaves_no_standing_queue():
    async def scenario():
        callers = Callers(Workers(10, 0.05))
        await callers.offer(400, 15)
        await asyncio.sleep(5)
        return [read for read in callers.reads if read.outcome == "served" and read.began_at > 5]

    assert max(read.seconds for read in simulate(scenario)) < 0.6


@pytest.mark.parametrize(("calls", "keys"), [(220, 1), (4, 100)])
def test_a_slight_overload_and_one_of_batches_do_not_collapse(calls, keys):
    async def scenario():
        callers = Callers(Workers(10, 0.05))
        await callers.offer(calls, 60, keys=keys)
        await asyncio.sleep(5)
        return callers

    callers = simulate(scenario)
    assert callers.goodput(40, 60) > 0.95 * 200
    assert {read.outcome for read in callers.failed()} == {Code.RESOURCE_EXHAUSTED}


@pytest.mark.parametrize("patience", [12, inf])
def test_a_burst_that_fits_its_deadline_is_not_shed_and_holds_up_no_hurried_caller(patience):
    async def scenario():
        callers = Callers(Workers(10, 0.01))
        for _ in range(20):
            callers.call(500, patience)
            await asyncio.sleep(0.05)
        await callers.offer(50, 12, patience=1)
        await asyncio.sleep(5)
        return callers

    assert simulate(scenario).failed() == []


def test_callers_who_each_wait_for_their_reply_are_all_served():
    async def scenario():
        callers = Callers(Workers(10, 0.05))

        def again():
            if len(callers.reads) < 4000:
                callers.call(then=again)

        for _ in range(500):
            again()
        await asyncio.sleep(30)
        return callers

    assert simulate(scenario).failed() == []


@pytest.mark.parametrize(
    ("workers", "seconds", "max_concurrency", "patience"),
    [(1, 0.2, 32, 5), (1, 0.5, 32, 5), (10, 0.05, 2000, 5), (10, 0.05, 256, 0.5)],
)
def test_concurrency_adapts_to_an_origin_that_queues(workers, seconds, max_concurrency, patience):
    capacity = workers / seconds
    duration = max(30, 300 / capacity)

    async def scenario():
        origin = Workers(workers, seconds)
        callers = Callers(origin, max_concurrency=max_concurrency)
        await callers.offer(2 * capacity, duration, patience=patience)
        assert callers.gateway.concurrency_limit < max_concurrency
        origin.seconds /= 100
        await asyncio.sleep(10)
        callers.call(keys=3000)
        await asyncio.sleep(10)
        return callers

    callers = simulate(scenario)
    assert callers.goodput(duration / 3, duration) > 0.9 * capacity
    assert callers.gateway.concurrency_limit >= min(max_concurrency, 1000)


@pytest.mark.parametrize("patience", [5, inf])
@pytest.mark.parametrize("was_fast", [False, True])
def test_a_slow_origin_is_kept_busy_and_nobody_piles_up_behind_it(patience, was_fast):
    async def scenario():
        origin = Workers(1000, 0.01)
        callers = Callers(origin)
        await callers.offer(100, 2 * was_fast)
        began_at, origin.seconds = asyncio.get_running_loop().time(), 4
        await callers.offer(50, 40, patience=patience)
        await asyncio.sleep(35)
        return callers, began_at

    callers, began_at = simulate(scenario)
    assert callers.goodput(began_at + 2, began_at + 42) > 0.9 * 32 / 4
    assert callers.most_queued < 200
    waits = [read.seconds for read in callers.failed()]
    assert quantile(waits, 0.8) < 0.1
    assert quantile(waits, 0.98) < 1.5


def test_a_load_that_outlasts_every_deadline_still_lands():
    async def scenario():
        callers = Callers(Workers(1000, 3))
        await callers.offer(100, 30, patience=1)
        await asyncio.sleep(5)
        return callers.gateway

    gateway = simulate(scenario)
    assert gateway.requests > 0.9 * 30 * 32 / 3
    assert gateway.failures == 0
