import asyncio
import random

import pytest

from tests.support.statuses import fails_with
from tests.support.waiting import eventually
from tests.write_behind.support import drained, holds, put, queue_key


async def test_a_set_is_acknowledged_before_the_origin_has_it(start, ledger, redis):
    sidecar, gate = await start(), ledger.hold("a é")
    assert await put(sidecar, "a é", b"")
    await gate.reached.wait()
    await sidecar.reaches("cache_write_behind_queued", 1)
    await eventually(lambda: sidecar.metric("cache_write_behind_oldest_seconds"))
    gate.open()
    await drained(redis)
    assert ledger.history["a é"] == [b""]
    await sidecar.reaches("cache_write_behind_delivered_total", 1)
    for gauge in ("queued", "oldest_seconds", "bytes"):
        await sidecar.reaches(f"cache_write_behind_{gauge}", 0)
    assert await redis.client.keys(queue_key("*")) == [queue_key("totals").encode()]


async def test_writes_merge_behind_one_in_delivery_and_never_overlap_it(start, ledger, redis):
    a, b, gate = await start(), await start(), ledger.hold("k")
    await put(a, "k", b"1")
    await gate.reached.wait()
    for sidecar, value in (b, b"2"), (a, b"3"), (b, b"4"):
        await put(sidecar, "k", value)
    await put(b, "later", b"x")
    await holds(ledger, "later", b"x")
    assert ledger.attempts["k"] == 1
    gate.open()
    await drained(redis)
    assert ledger.history["k"] == [b"1", b"4"]


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_an_origin_that_is_down_makes_no_dead_letters(start, ledger, redis, status):
    sidecar, ledger.status = await start(), status
    await put(sidecar, "k", b"1")
    await eventually(lambda: ledger.attempts["k"] > 2)
    ledger.status = None
    await drained(redis)
    assert ledger.history["k"] == [b"1"]
    assert await sidecar.metric("cache_write_behind_failed_total") > 2


async def test_a_slow_delivery_keeps_its_claim(start, ledger, redis):
    a, gate = await start(claim_ttl=1.5), ledger.hold("k")
    await start()
    await put(a, "k", b"1")
    await gate.reached.wait()
    first_end = await redis.client.zscore(queue_key("due"), "k")

    async def has_outlived_its_first_claim():
        return (await redis.client.time())[0] * 1000 > first_end

    await eventually(has_outlived_its_first_claim)
    gate.open()
    await drained(redis)
    assert ledger.history["k"] == [b"1"]


async def test_another_sidecar_takes_over_from_one_that_died(start, ledger):
    doomed, gate = await start(process=True, claim_ttl=0.5), ledger.hold("k")
    await put(doomed, "k", b"1")
    await gate.reached.wait()
    doomed.kill()
    await start()
    await holds(ledger, "k", b"1")


async def test_a_request_that_lands_after_its_timeout_is_overwritten(start, ledger, redis):
    sidecar = await start(origin={"timeout": 0.3}, claim_ttl=0.5, settle_time=3)
    gate = ledger.hold("k")
    await put(sidecar, "k", b"old")
    await gate.reached.wait()
    await put(sidecar, "k", b"new")
    await holds(ledger, "k", b"new")
    gate.open()
    await holds(ledger, "k", b"old")
    await sidecar.invalidate("k")
    assert await sidecar.value("k") == b"new"
    await drained(redis)
    assert ledger.value("k") == b"new"


async def test_a_frozen_sidecars_late_write_is_overwritten_when_it_thaws(start, ledger, redis):
    frozen, gate = await start(process=True, claim_ttl=0.5, settle_time=0.1), ledger.hold("k")
    await put(frozen, "k", b"old")
    await gate.reached.wait()
    frozen.freeze()
    other = await start(settle_time=0.1)
    await put(other, "k", b"new")
    await drained(redis)
    gate.open()
    await holds(ledger, "k", b"old")
    await other.serves("k", b"old")
    frozen.thaw()
    await holds(ledger, "k", b"new")
    await other.serves("k", b"new")


async def test_a_version_below_the_pending_one_is_not_applied(start, ledger, redis):
    sidecar, gate = await start(), ledger.hold("k")
    assert await put(sidecar, "k", b"high", version=2**64 - 1)
    assert not await put(sidecar, "k", b"low", version=2**64 - 2)
    assert await put(sidecar, "k", b"unversioned")
    assert not await put(sidecar, "k", b"low", version=9)
    gate.open()
    await drained(redis)
    assert b"low" not in ledger.history["k"]
    assert ledger.value("k") == b"unversioned"


async def test_a_full_queue_refuses_the_write_and_keeps_the_rest(start, ledger, redis):
    sidecar, gate = await start(max_keys=2, max_bytes=1000), ledger.hold("a")
    await put(sidecar, "a", b"1")
    await gate.reached.wait()
    await put(sidecar, "b", b"1")
    with fails_with("RESOURCE_EXHAUSTED", "max_keys"):
        await put(sidecar, "c", b"1")
    with fails_with("RESOURCE_EXHAUSTED", "max_bytes"):
        await put(sidecar, "b", bytes(1000))
    assert await sidecar.metric("cache_shed_total", cause="write_behind_full") == 2
    assert await sidecar.value("b") == b"1"
    assert await put(sidecar, "b", b"2")
    gate.open()
    await drained(redis)
    assert [ledger.value(key) for key in "abc"] == [b"1", b"2", None]
    assert await put(sidecar, "c", bytes(900))


@pytest.mark.parametrize("seed", range(3))
async def test_each_key_is_read_at_once_and_delivered_in_order(start, ledger, redis, seed):
    sidecars, rng = (
        [await start(batch_keys=3, settle_time=0.2) for _ in range(3)],
        random.Random(seed),
    )

    async def count_up(key):
        for number in range(20):
            ledger.status = rng.choice([None, None, None, 503])
            await put(sidecar := rng.choice(sidecars), key, b"%02d" % number)
            assert await sidecar.value(key) == b"%02d" % number

    await asyncio.gather(*map(count_up, "abcdefgh"))
    ledger.status = None
    await drained(redis)
    for key in "abcdefgh":
        assert ledger.history[key] == sorted(ledger.history[key])
        assert ledger.value(key) == b"19"
    assert await redis.client.hget(queue_key("totals"), "bytes") == b"0"
