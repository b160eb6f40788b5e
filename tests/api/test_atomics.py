"""Atomic operations, and Sets that say what they are: with no Redis, one server and a Cluster."""

import asyncio
import random
from contextlib import contextmanager

import pytest

from pannier.v1 import cache_pb2 as pb
from tests.support.statuses import fails_with
from tests.support.topologies import Cluster
from tests.support.waiting import outlast
from tests.support.world import World

# Heartbeats are so rare that a sidecar hears of others' changes only through the log's tail.
SLOW_HEARTBEATS = {"max_invalidation_delay": 60}
SETTINGS = {"set_hold_off": 600, "ttl_jitter": 0.9, "stale_while_revalidate": 600}
INT64_MAX = 2**63 - 1
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


@contextmanager
def not_hearing(sidecar):
    """Holds back the log's tail, as if each change had been made a moment ago."""
    if sidecar.daemon.redis is None:
        yield
        return
    transport = sidecar.daemon.redis.connections.session().tail._transport
    transport.pause_reading()
    yield
    transport.resume_reading()


async def put(sidecar, key, value, **record):
    return await sidecar.call("Set", key=key, record={"value": value, **record}, authoritative=True)


async def add(sidecar, key, value=b"added", **record):
    return (await sidecar.call("Add", key=key, record={"value": value, **record})).added


async def count(sidecar, key, delta=1, **fields):
    return (await sidecar.call("Increment", key=key, delta=delta, create=True, **fields)).value


async def set_as_of(sidecar, key, value, as_of, **fields):
    reply = await sidecar.call("Set", key=key, record={"value": value}, as_of=as_of, **fields)
    return reply.applied


async def settled(sidecar, key):
    """The key's value, once the sidecar has heard all that was logged."""
    if sidecar.daemon.redis is not None:
        await sidecar.daemon.redis.sync()
    return await sidecar.value(key)


@scenario
async def increments_from_two_pods_each_count_once(a, b):
    await put(a, "tagged", b"0", tags=["owner", "é"])
    for key in ("new", "tagged"):
        counts = await asyncio.gather(*(count(pod, key) for pod in (a, b) * 150))
        assert sorted(counts) == list(range(1, 301))
        assert await settled(a, key) == await settled(b, key) == b"300"
    await b.invalidate(tags=["é"])
    assert await b.value("tagged") is None


@scenario
async def only_a_delete_since_the_miss_refuses_the_write_that_answers_it(a, b):
    async def write(method, key, miss):
        fields = {"authoritative": True} if method == "Set" else {}
        record = {"value": b"mine", "tags": [f"of {key}"]}
        reply = await a.call(method, key=key, record=record, missed_at=miss.missed_at, **fields)
        return reply.applied if method == "Set" else reply.added

    deletes = {
        "delete": lambda key: b.call("Delete", key=key),
        "key": lambda key: b.invalidate(key),
        "tag": lambda key: b.invalidate(tags=[f"of {key}"]),
        "all": lambda key: b.invalidate(all=True),
    }
    others = {
        "copies": lambda key: b.invalidate(key, all=True, copies_only=True),
        "another key": lambda key: b.invalidate("another", tags=["another"]),
        "no value": lambda key: put(b, key, b"", no_store=True),
    }
    for method in ("Set", "Add"):
        for name, change in (deletes | others).items():
            with not_hearing(a):
                miss = await a.get(key := f"{method} after {name}")
                await change(key)
                assert await write(method, key, miss) == (name in others), key
                assert await settled(b, key) == (b"mine" if name in others else None), key
                await change(key := f"{method} before {name}")
                assert await write(method, key, await a.get(key)), key
    assert await a.metric("cache_not_cached_total", reason="deleted_since_miss") == 8

    miss = await a.get("later")
    await put(b, "later", b"theirs")
    assert await write("Set", "later", miss)
    await b.call("Delete", key="later")
    await put(b, "later", b"theirs")
    assert not await write("Add", "later", miss)
    assert await settled(a, "later") == b"theirs"
    assert not await write("Set", "later", miss)
    assert await settled(b, "later") is None


@scenario
async def one_of_many_adds_wins_and_one_of_many_deletes(a, b):
    for tags in ([], ["owner"]):
        values = [b"%d" % number for number in range(40)]
        pods = zip((a, b) * 20, values, strict=True)
        won = await asyncio.gather(*(add(pod, "lock", value, tags=tags) for pod, value in pods))
        assert won.count(True) == 1
        assert await settled(a, "lock") == await settled(b, "lock") == values[won.index(True)]
        deletes = await asyncio.gather(*(pod.call("Delete", key="lock") for pod in (a, b) * 10))
        assert sum(reply.existed for reply in deletes) == 1
        assert await settled(a, "lock") is await settled(b, "lock") is None
    assert not (await a.call("Set", key="lock", record={"value": b"held off"})).applied


@scenario
async def a_counter_is_a_signed_64_bit_integer_in_decimal(a, b):
    draw, total = random.Random(1), 0
    for _ in range(10):
        delta = draw.randint(-(2**59), 2**59)
        total += delta
        assert await count(draw.choice((a, b)), "sum", delta) == total
    assert await settled(a, "sum") == b"%d" % total
    for start, delta in ((INT64_MAX, 1), (-INT64_MAX - 1, -1)):
        await put(a, "edge", b"%d" % (start - delta))
        assert await count(b, "edge", delta) == start
        with fails_with("FAILED_PRECONDITION", "overflow"):
            await count(b, "edge", delta)
        assert await settled(a, "edge") == b"%d" % start
    for text in (b"", b"1.5", b" 1", b"+1", b"01", b"-0", b"1\n", b"%d" % 2**63, b"1" * 999):
        await put(a, "text", text)
        with fails_with("FAILED_PRECONDITION", "not a 64-bit integer"):
            await count(b, "text")
        assert await settled(b, "text") == text


@scenario
async def what_finds_nothing_to_do_leaves_every_copy_alone(a, b):
    await put(a, "there", b"1")
    await settled(b, "there")
    before = (await b.get("absent")).as_of
    replies = await asyncio.gather(
        a.call("Increment", key="absent", delta=5),
        a.call("Touch", key="absent"),
        a.call("Add", key="there", record={"value": b"2"}),
        a.call("Add", key='new/"é"', record={"value": b"3"}),
    )
    assert replies[:3] == [pb.IncrementResponse(), pb.TouchResponse(), pb.AddResponse()]
    assert await b.value('new/"é"', consistency_token=replies[3].consistency_token) == b"3"
    assert (await b.get("there")).tier == pb.TIER_L1
    assert await set_as_of(b, "absent", b"read", before)


@scenario
async def a_value_that_another_pod_has_just_invalidated_is_absent(a, b):
    async def existed(method, **fields):
        return (await b.call(method, key="k", **fields)).existed

    async def was_not_added():
        return not await add(b, "k")

    finders = (
        lambda: existed("Touch"),
        lambda: existed("Delete"),
        lambda: existed("Increment", delta=1),
        was_not_added,
    )
    with not_hearing(b):
        for finds in finders:
            for what in ({"tags": ["owner"]}, {"all": True}, {"tags": ["unrelated"]}):
                await put(b, "k", b"7", tags=["owner"] if "tags" in what else [])
                await a.invalidate(**what)
                assert await finds() == (what == {"tags": ["unrelated"]})


@scenario
async def the_truth_outlives_an_invalidation_that_came_just_before(a, b):
    with not_hearing(b):
        for what in ({"keys": ["k"]}, {"tags": ["owner"]}, {"all": True}):
            await a.call("Invalidate", **what)
            assert (await put(b, "k", b"session", tags=["owner"])).applied
            assert await settled(a, "k") == await settled(b, "k") == b"session"
            await a.call("Invalidate", **what)
            assert await add(b, "k", tags=["owner"])
            assert await settled(a, "k") == await settled(b, "k") == b"added"
        await a.invalidate(all=True)
        assert [await count(b, "n"), await count(a, "n")] == [1, 2]


@scenario
async def an_exact_ttl_ends_neither_early_nor_late(a, b):
    keys, loop = ["set", "exact", "add", "count", "touched", "filled"], asyncio.get_running_loop()
    await put(a, "touched", b"1", no_expiry=True)
    await put(a, "forever", b"1", ttl_ms=1500)
    lease, began = (await a.get("filled", want_lease=True)).lease, loop.time()
    await asyncio.gather(
        put(a, "set", b"1", ttl_ms=1500),
        a.call("Set", key="exact", record={"value": b"1", "ttl_ms": 1500, "exact_ttl": True}),
        add(a, "add", b"1", ttl_ms=1500),
        count(a, "count", 0, ttl_ms=1500),
        a.call("Touch", key="touched", ttl_ms=1500),
        a.call("Touch", key="forever", no_expiry=True),
        a.fill("filled", lease, b"1", ttl_ms=1500, exact_ttl=True),
    )
    written = loop.time()
    await asyncio.sleep(0.9)
    await count(b, "count", ttl_ms=600_000)
    results = await b.get_many(keys, want_lease=True)
    if loop.time() < began + 1.49:
        assert all(r.value == b"1" and not r.lease for r in results)
    else:
        keys.remove("count")  # After a pause, it may have expired and been made anew.
    await outlast(written + 1.5 - loop.time())
    for pod in (a, b):
        assert {result.outcome for result in await pod.get_many(keys)} == {pb.OUTCOME_MISS}
    assert await b.value("forever") == b"1"
    assert await add(b, "add")


@scenario
async def a_not_found_is_absent_and_a_load_cannot_undo_an_operation(a, b):
    await a.call("Fill", key="k", lease=(await a.get("k", want_lease=True)).lease, not_found=True)
    assert await add(b, "k")
    lease = (await a.get("n", want_lease=True)).lease
    with not_hearing(a):
        assert await count(b, "n") == 1
        assert not await a.fill("n", lease, b"0")
    assert await settled(a, "n") == b"1"


@scenario
async def readers_who_missed_together_leave_the_key_cached(a, b):
    await a.invalidate("page")
    await settled(b, "page")
    misses = [(pod, (await pod.get("page")).as_of) for pod in (a, b) * 10]
    applied = await asyncio.gather(*(set_as_of(pod, "page", b"p", at) for pod, at in misses[:10]))
    applied += [await set_as_of(pod, "page", b"late", at) for pod, at in misses[10:]]
    assert applied.count(True) == 1
    assert await settled(a, "page") == await settled(b, "page") == b"p"


@scenario
async def a_slow_reader_replaces_nothing_and_counts_as_no_change(a, b):
    with not_hearing(b):
        slow = (await b.get("set")).as_of
        await a.call("Set", key="set", record={"value": b"new"})
        assert not await set_as_of(b, "set", b"old", slow)
        assert await settled(b, "set") == b"new"

        slow = (await b.get("gone")).as_of
        await a.invalidate("gone")
        fresh = (await a.get("gone")).as_of
        assert not await set_as_of(b, "gone", b"old", slow)
        assert await a.value("gone") is None
        assert await set_as_of(b, "gone", b"new", fresh)


@scenario
async def a_writer_that_is_refused_still_removes_the_old_value(a, b):
    before = (await a.get("k")).as_of
    assert await set_as_of(b, "k", b"old", (await b.get("k")).as_of)
    assert not await set_as_of(a, "k", b"new", before, from_writer=True)
    assert await settled(b, "k") is None


@scenario
async def a_moment_outlives_the_memory_of_other_keys_changes(a, b):
    before = (await b.get("page")).as_of
    await a.invalidate("changed", *map(str, range(2000)))
    await settled(b, "page")
    recent = b.daemon.cache.namespaces["things"].store.recent
    while recent.prune(b.daemon.cache.context.clock() + 3600):
        pass
    assert await set_as_of(b, "page", b"rendered", before)
    assert not await set_as_of(b, "changed", b"old", before)


@pytest.mark.parametrize("run", SCENARIOS)
async def test_on_one_server_or_none(world, maybe_redis, run):
    a = b = await world.sidecar(maybe_redis, None, SETTINGS, **SLOW_HEARTBEATS)
    if maybe_redis is not None:
        b = await world.sidecar(maybe_redis, None, SETTINGS, **SLOW_HEARTBEATS)
    await run(a, b)


async def test_in_a_cluster(world):
    """One Cluster serves every scenario, since it is slow to start."""
    cluster = await Cluster(world).start(replicas=0)
    for number, run in enumerate(SCENARIOS):
        async with World(world.folder) as own:
            settings = [cluster.settings(user, key_prefix=f"pannier:{number}") for user in "ab"]
            await run(*[await own.sidecar(s, None, SETTINGS, **SLOW_HEARTBEATS) for s in settings])


@pytest.mark.uncompiled
async def test_in_a_cluster_a_change_that_is_not_logged_yet_stops_a_reader(world):
    cluster = await Cluster(world).start(replicas=0)
    a, b = [
        await world.sidecar(cluster.settings(user), None, SETTINGS, **SLOW_HEARTBEATS)
        for user in "ab"
    ]
    appender = a.daemon.redis.appender
    append, has_changed, may_log = appender._append, asyncio.Event(), asyncio.Event()

    async def held(*arguments):
        has_changed.set()
        await may_log.wait()
        return await append(*arguments)

    appender._append = held
    changes = {
        "set": (lambda: put(a, "set", b"new"), b"new"),
        "bulk": (lambda: a.invalidate("bulk", *map(str, range(200))), None),
    }
    for key, (change, value) in changes.items():
        has_changed.clear()
        may_log.clear()
        before, changing = (await b.get(key)).as_of, asyncio.ensure_future(change())
        await has_changed.wait()
        assert not await set_as_of(b, key, b"old", before)
        may_log.set()
        await changing
        assert await settled(b, key) == value


async def test_requests_that_make_no_sense_are_refused(world, origin):
    pod, with_origin = await world.sidecar(), await world.sidecar(None, origin)
    for method, fields, text in (
        ("Add", {}, "needs a record"),
        ("Add", {"record": {"version": 1}}, "no version"),
        ("Touch", {"ttl_ms": 1, "no_expiry": True}, "either"),
        ("Set", {"record": {}, "authoritative": True, "as_of": 1}, "no as_of"),
        ("Set", {"record": {}, "missed_at": 1}, "authoritative"),
        ("Delete", {"key": ""}, "empty"),
    ):
        with fails_with("INVALID_ARGUMENT", text):
            await pod.call(method, **{"key": "k", **fields})
    for call in (add(with_origin, "k"), count(with_origin, "k"), put(with_origin, "k", b"")):
        with fails_with("FAILED_PRECONDITION", "has an origin"):
            await call
