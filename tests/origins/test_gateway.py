"""The gateway's rules, around a source whose replies each test releases."""

import asyncio
import random
import time
from dataclasses import dataclass

import pytest

from pannier_sidecar.cache.model import CacheError, Code, Record
from pannier_sidecar.config.origin_settings import BatchingOriginSettings
from pannier_sidecar.config.templates import KeyTemplate
from pannier_sidecar.origins.gateway import Gateway
from pannier_sidecar.origins.source import Source, SourceError
from tests.origins.checks import failure_of, load, load_all, load_once_it_works

DOWN = SourceError(Code.UNAVAILABLE, "it is down", is_outage=True)


@dataclass
class Request:
    keys: list[str]
    gate: asyncio.Future

    def answer(self):
        self.gate.set_result(None)


class GatedSource(Source):
    def __init__(self, batch_keys):
        self.batch_keys = batch_keys
        self.arrivals = asyncio.Queue()
        self.asked = []
        self.holds = True
        self.error_for = lambda keys: None

    async def fetch(self, keys):
        self.asked.append(list(keys))
        if self.holds:
            request = Request(list(keys), asyncio.Future())
            self.arrivals.put_nowait(request)
            await request.gate
        if error := self.error_for(keys):
            raise error
        return {key: Record(key.encode()) for key in keys}

    async def close(self):
        pass


class Tokens:
    """A fleet budget that the test pays into."""

    def __init__(self):
        self.left = 0
        self.was_refused = asyncio.Event()

    async def take(self):
        if self.left:
            self.left -= 1
            return 0
        self.was_refused.set()
        return 0.001


@pytest.fixture
def gated(stack):
    def gated(batch_keys=1, budget=None, holds=True, key=None, **settings):
        source = GatedSource(batch_keys)
        source.holds = holds
        settings = BatchingOriginSettings(**{"timeout": 60} | settings)
        gateway = Gateway("links", source, settings, KeyTemplate(key), budget)
        stack.push_async_callback(gateway.close)
        return gateway, source

    return gated


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def keys(count, prefix="k"):
    return [f"{prefix}{number}" for number in range(count)]


async def test_a_lone_miss_leaves_at_once_and_later_ones_gather(gated):
    gateway, source = gated(batch_keys=3, batch_window=60)
    loads = [load(gateway, "a")]
    await settle()
    assert source.asked == [["a"]]
    for key in "bcde":
        loads.append(load(gateway, key))
        await settle()
    assert source.asked == [["a"], ["b", "c", "d"]]
    source.holds = False
    for _ in range(2):
        source.arrivals.get_nowait().answer()
    assert b"".join(record.value for record in await asyncio.gather(*loads)) == b"abcde"


async def test_a_miss_waits_only_a_window_for_a_slow_request(gated):
    gateway, source = gated(batch_keys=10, batch_window=0.02)
    slow = load(gateway, "slow")
    await source.arrivals.get()
    source.holds = False
    assert (await load(gateway, "quick")).value == b"quick"
    slow.cancel()


async def test_a_load_never_joins_a_request_that_has_left(gated):
    gateway, source = gated(batch_keys=10)
    early = load_all(gateway, "aa")
    first = await source.arrivals.get()
    late = load(gateway, "a")
    first.answer()
    assert await early == [Record(b"a")] * 2
    assert not late.done()
    (await source.arrivals.get()).answer()
    await late
    assert source.asked == [["a"], ["a"]]


async def test_by_default_the_largest_get_many_fits(gated):
    gateway, source = gated()
    loads = load_all(gateway, keys(10_000))
    await settle()
    assert (gateway.in_flight, gateway.queued) == (32, 9968)
    source.holds = False
    while not source.arrivals.empty():
        source.arrivals.get_nowait().answer()
    assert await loads == [Record(key.encode()) for key in keys(10_000)]
    assert (gateway.requests, gateway.refused) == (10_000, 0)


async def test_a_full_queue_refuses_and_background_loads_cannot_fill_it(gated):
    gateway, _ = gated(max_queued=2, holds=False)
    background = [load(gateway, key, background=True) for key in "xy"]
    *fitted, refused = await load_all(gateway, "abc")
    assert fitted == [Record(b"a"), Record(b"b")]
    assert (refused.code, gateway.refused) == (Code.RESOURCE_EXHAUSTED, 1)
    assert "max_queued" in refused.message
    await asyncio.gather(*background)


@pytest.mark.parametrize("background", [False, True])
async def test_nothing_waits_in_the_queue_for_ever(gated, background):
    gateway, source = gated(budget=Tokens(), queue_timeout=0.01)
    error = await failure_of(load(gateway, "a", background=background))
    assert (error.code, source.asked) == (Code.RESOURCE_EXHAUSTED, [])
    assert "queue_timeout" in error.message


async def test_a_key_that_does_not_fit_the_template_goes_nowhere(gated):
    gateway, source = gated(key="{tenant}/{sku}")
    error = await failure_of(load(gateway, "plain"))
    assert (error.code, source.asked) == (Code.INVALID_ARGUMENT, [])
    assert "{tenant}/{sku}" in error.message


async def test_background_loads_leave_room_for_live_ones_and_go_last(gated):
    gateway, source = gated(max_concurrency=4)
    loads = [load(gateway, key, background=True) for key in "uvwxy"]
    await settle()
    assert source.asked == [["u"], ["v"], ["w"]]
    loads += [load(gateway, key) for key in "ab"]
    gateway.promote(loads[4].load)
    for _ in loads:
        await settle()
        source.arrivals.get_nowait().answer()
    assert [key for (key,) in source.asked] == list("uvwabyx")


async def test_only_a_load_that_has_not_begun_can_be_withdrawn(gated):
    gateway, source = gated(max_concurrency=1)
    begun, queued = (load(gateway, key) for key in "ab")
    request = await source.arrivals.get()
    assert (begun.load.has_begun, queued.load.has_begun) == (True, False)
    assert (gateway.withdraw(begun.load), gateway.withdraw(queued.load)) == (False, True)
    request.answer()
    assert await begun == Record(b"a")
    await settle()
    assert not queued.done()
    assert (gateway.in_flight, gateway.queued, gateway.requests) == (0, 0, 1)


async def test_a_load_whose_lease_lapsed_starts_only_with_the_caches_consent(gated):
    gateway, source = gated(batch_keys=3, holds=False)
    asked = asyncio.Barrier(2)

    async def answer(consent):
        await asked.wait()
        return consent

    dropped = load(gateway, "a", before_start=lambda: answer(False))
    await asyncio.gather(load(gateway, "b", before_start=lambda: answer(True)), load(gateway, "c"))
    assert (source.asked, dropped.done()) == ([["b", "c"]], False)


async def test_the_timeout_cancels_the_request(gated):
    gateway, source = gated(timeout=0.01)
    assert (await failure_of(load(gateway, "a"))).code == Code.DEADLINE_EXCEEDED
    assert source.arrivals.get_nowait().gate.cancelled()
    assert gateway.failures == 1


async def test_the_rate_limit_spaces_requests(gated):
    gateway, _ = gated(max_rate=100, holds=False)
    began_at = time.monotonic()
    assert all(isinstance(result, Record) for result in await load_all(gateway, keys(21)))
    assert time.monotonic() - began_at > 0.17


async def test_each_request_takes_one_from_the_fleets_budget(gated):
    budget = Tokens()
    gateway, source = gated(budget=budget, holds=False, batch_keys=2)
    budget.left = 2
    loads = load_all(gateway, "abcde")
    await budget.was_refused.wait()
    assert source.asked == [["a", "b"], ["c", "d"]]
    budget.left = 5
    await loads
    assert budget.left == 4


async def test_a_source_that_crashes_fails_the_load_without_its_message(gated):
    gateway, source = gated(holds=False)
    source.error_for = lambda keys: ValueError("hunter2")
    error = await failure_of(load(gateway, "a"))
    assert error.code == Code.INTERNAL
    assert "hunter2" not in error.message


async def test_closing_ends_every_load(gated):
    gateway, source = gated(max_concurrency=1)
    loads = load_all(gateway, "ab")
    request = await source.arrivals.get()
    await gateway.close()
    errors = [*await loads, await failure_of(load(gateway, "c"))]
    assert [error.code for error in errors] == [Code.UNAVAILABLE] * 3
    assert request.gate.cancelled()


async def test_the_breaker_spares_an_origin_that_is_down(gated):
    gateway, source = gated(holds=False, max_concurrency=4, breaker={"probe_interval": 60})
    source.error_for = lambda keys: DOWN
    errors = await load_all(gateway, keys(1000))
    errors += [await failure_of(load(gateway, key)) for key in keys(100, "more")]
    assert gateway.breaker_open
    assert gateway.requests <= 20 + 4
    assert gateway.requests + gateway.refused == len(errors)
    assert errors[-1].message == "the origin's breaker is open, because it is down"


async def test_loads_wait_for_a_probe_and_follow_its_success(gated):
    gateway, source = gated(holds=False, breaker={"failures": 2, "probe_interval": 60})
    source.error_for = lambda keys: DOWN
    await load_all(gateway, "xy")
    assert gateway.breaker_open
    source.error_for = lambda keys: None
    assert await load_all(gateway, keys(50)) == [Record(key.encode()) for key in keys(50)]
    assert not gateway.breaker_open


async def test_loads_do_not_wait_for_a_probe_that_hangs(gated):
    gateway, source = gated(holds=False, breaker={"failures": 1, "probe_interval": 0.02})
    source.error_for = lambda keys: DOWN
    await load_all(gateway, "x")
    source.holds, source.error_for = True, lambda keys: None
    probe, other = load(gateway, "a"), load(gateway, "b")
    assert "breaker" in (await failure_of(other)).message
    source.holds = False
    assert (await load_once_it_works(gateway, "x")).value == b"x"
    probe.cancel()


@pytest.mark.parametrize("broken_keys", [5, 200])
async def test_keys_that_always_fail_do_not_cut_off_the_others(gated, broken_keys):
    gateway, source = gated(holds=False, max_concurrency=256, breaker={"probe_interval": 60})
    source.error_for = lambda keys: DOWN if keys[0].startswith("broken") else None
    for healthy in keys(3):
        for _ in range(30):
            await load_all(gateway, keys(broken_keys, "broken"))
        assert gateway.breaker_open == (broken_keys >= 20)
        assert await load(gateway, healthy) == Record(healthy.encode())


@pytest.mark.parametrize("seed", range(10))
async def test_every_load_ends_with_its_own_result_within_the_limit(gated, seed):
    rng = random.Random(seed)
    gateway, source = gated(batch_keys=rng.choice([1, 7]), max_concurrency=3, batch_window=0)
    poisoned = SourceError(Code.INTERNAL, "poisoned", may_split=True)
    source.error_for = lambda keys: poisoned if "k0" in keys else None
    loads, held = {}, []
    for step in range(2000):
        while not source.arrivals.empty():
            held.append(source.arrivals.get_nowait())
        held = [request for request in held if not request.gate.done()]
        assert len(held) <= 3
        action = rng.choice(["load", "load", "cancel", "promote", "answer", "turn", "turn"])
        if action == "load" or not step:
            key = f"k{rng.randrange(20)}"
            loads[load(gateway, key, background=rng.random() < 0.5)] = key
        elif action == "turn":
            await asyncio.sleep(0)
        elif action == "answer" and held:
            rng.choice(held).answer()
        elif action == "promote":
            gateway.promote(rng.choice(list(loads)[-20:]).load)
        elif action == "cancel":
            future = rng.choice(list(loads)[-20:])
            if gateway.withdraw(future.load):
                future.cancel()
    source.holds = False
    while not source.arrivals.empty():
        held.append(source.arrivals.get_nowait())
    for request in held:
        if not request.gate.done():
            request.answer()
    results = await asyncio.gather(*loads, return_exceptions=True)
    for (future, key), result in zip(loads.items(), results, strict=True):
        if not future.cancelled():
            assert isinstance(result, CacheError) if key == "k0" else result.value == key.encode()
    await settle()
    assert (gateway.in_flight, gateway.queued) == (0, 0)
