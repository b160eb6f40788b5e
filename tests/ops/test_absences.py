import asyncio
import tracemalloc
from contextlib import suppress

import grpc
import pytest

import pannier
from pannier.v1 import admin_pb2 as pb
from pannier.v1.cache_pb2 import CacheRecord
from pannier_sidecar.cache.absences import Absences, Notes
from pannier_sidecar.cache.ports import Invalidation
from pannier_sidecar.cli.key_commands import _CAUSES
from pannier_sidecar.cli.stubs import facts_of
from tests.cli.shell import call
from tests.ops.support import held_get, inspect
from tests.support.sidecar import NAMESPACE
from tests.support.waiting import eventually

LIMITS = {"max_value_bytes": 1000, "max_tags_per_record": 3}


async def why(sidecar, key):
    """The reasons by cause, in their order."""
    return {each["cause"]: each for each in facts_of(await inspect(sidecar, key))["reasons"]}


async def put(sidecar, key, value=b"1", as_of=0, **record):
    with suppress(grpc.RpcError):
        await sidecar.call("Set", key=key, record=CacheRecord(value=value, **record), as_of=as_of)


@pytest.mark.parametrize("has_origin", [True, False])
async def test_an_invalidation_is_named_on_every_pod(world, redis, origin, has_origin):
    here, there = [await world.sidecar(redis, origin if has_origin else None) for _ in "12"]
    for key in ("a", "b", "c"):
        origin.put(key, b"1", tags=["kept", f"of-{key}"])
        await (here.get(key) if has_origin else put(here, key, tags=["kept", f"of-{key}"]))
        await there.serves(key, b"1")
        assert not await why(there, key)

    await here.invalidate("a", tags=["of-b"], wait_for_fleet=True)
    for sidecar in (here, there):
        by_key = (await why(sidecar, "a"))["key_invalidated"]
        assert (by_key["source"], by_key["member"]) == ("purge", here.member)
        assert 0 < by_key["age_seconds"] < 30
        assert (await why(sidecar, "b"))["tag_invalidated"]["tag"] == "of-b"
        assert ("held_off" in await why(sidecar, "b")) == (not has_origin)
        assert not await why(sidecar, "c")
        assert not await why(sidecar, "never read")

    await there.invalidate(all=True)
    await eventually(lambda: why(here, "c"))
    assert (await why(here, "c"))["all_invalidated"]["member"] == there.member


async def test_a_tag_is_remembered_after_a_miss_has_dropped_the_entry(world):
    sidecar = await world.sidecar()
    await put(sidecar, "a", tags=["t", "u"])
    await sidecar.invalidate(tags=["u"])
    await sidecar.get("a")
    assert (await why(sidecar, "a"))["tag_invalidated"]["tag"] == "u"


async def test_a_pod_that_starts_later_knows_of_a_hold_off(world, redis):
    first = await world.sidecar(redis, None, {"set_hold_off": 600})
    await first.invalidate("a")
    reasons = await why(await world.sidecar(redis, None, {"set_hold_off": 600}), "a")
    assert 500 < reasons["held_off"]["remaining_seconds"] <= 600
    assert reasons["key_invalidated"]["member"] == first.member


async def test_a_refused_set_says_why(world, maybe_redis):
    sidecar = await world.sidecar(maybe_redis, None, {"set_hold_off": 600}, limits=LIMITS)
    as_of = (await sidecar.get("late")).as_of
    await sidecar.invalidate("held", "late", "old", tags=["t"], min_versions={"old": 9})
    await put(sidecar, "held")
    await put(sidecar, "tagged", tags=["t"])
    await put(sidecar, "late", as_of=as_of)
    await put(sidecar, "old", version=8)
    await put(sidecar, "large", b"x" * 1001)
    await put(sidecar, "many", tags=list("abcd"))
    await put(sidecar, "unwanted", no_store=True)

    assert list(await why(sidecar, "held")) == ["held_off", "set_held_off", "key_invalidated"]
    assert list(await why(sidecar, "tagged")) == ["held_off", "set_held_off", "tag_invalidated"]
    assert "changed_since_read" in await why(sidecar, "late")
    assert (await why(sidecar, "old"))["below_min_version"]["detail"] == "version 8"
    assert (await why(sidecar, "large"))["too_large"]["detail"] == "1,001 bytes"
    assert (await why(sidecar, "many"))["too_many_tags"]["detail"] == "4 tags"
    assert list(await why(sidecar, "unwanted")) == ["no_store"]


async def test_a_reason_is_forgotten_once_a_value_is_cached(world, origin):
    sidecar = await world.sidecar(None, origin, {"min_reload_interval": 0}, l1={"max_entries": 1})
    origin.put("a", b"1", cache_control="no-store")
    await sidecar.invalidate("a")
    await sidecar.get("a")
    origin.put("a", b"1")
    await sidecar.get("a")
    sidecar.daemon.cache.namespaces[NAMESPACE].store.table.drop("a")
    assert not await why(sidecar, "a")


async def test_a_load_that_is_not_cached_says_why(world, maybe_redis, origin):
    sidecar = await world.sidecar(maybe_redis, origin, {"key_pattern": "[a-z]+"}, limits=LIMITS)
    origin.put("large", b"x" * 1001)
    origin.put("many", b"1", tags=list("abcd"))
    origin.put("old", b"1", version=8)
    await sidecar.invalidate("old", min_versions={"old": 9})
    await sidecar.get_many(["large", "many", "old"])
    reading, gate = await held_get(sidecar, origin, "raced")
    await sidecar.invalidate("raced")
    gate.open()
    await reading
    origin.status = 500
    await sidecar.get_many(["failing"])

    assert list(await why(sidecar, "large")) == ["too_large"]
    assert list(await why(sidecar, "many")) == ["too_many_tags"]
    assert list(await why(sidecar, "old")) == ["below_min_version", "key_invalidated"]
    assert list(await why(sidecar, "raced")) == ["changed_since_read", "key_invalidated"]
    assert "500" in (await why(sidecar, "failing"))["load_failed"]["detail"]
    assert list(await why(sidecar, "123")) == ["ruled_out"]
    assert await sidecar.metric("cache_refused_key_total") == 0


async def test_the_header_that_refuses_is_named(world, origin):
    sidecar = await world.sidecar(None, origin)
    cases = {
        "Cache-Control: private": {"Cache-Control": "max-age=60, Private"},
        "Cache-Control gives it no time": {"Cache-Control": "max-age=0"},
        "Expires gives it no time": {"Expires": "0"},
        "Vary: *": {"Vary": "Accept, *"},
        "Cache-Control gives it 5s, and its Age or Date uses that up": {
            "Cache-Control": "max-age=5",
            "Age": "6",
        },
    }
    for number, (cause, headers) in enumerate(cases.items()):
        origin.put(str(number), b"1", headers=headers)
        await sidecar.get(str(number))
        assert (await why(sidecar, str(number)))["no_store"]["detail"] == cause


@pytest.mark.parametrize("size", [1001, 200_000])
async def test_an_applications_load_that_is_too_large_says_so(world, size):
    sidecar = await world.sidecar(limits=LIMITS | {"max_message_bytes": 100_000})
    async with pannier.AsyncClient(sidecar.address) as client:
        await client.namespace(NAMESPACE).get_or_load("a", lambda key: b"x" * size)
    assert list(await why(sidecar, "a")) == ["too_large"]


async def test_the_command_tells_it_in_words(world):
    sidecar = await world.sidecar(None, None, {"set_hold_off": 600})
    await sidecar.invalidate(tags=["t\x1b[2J"])
    await put(sidecar, "a", tags=["t\x1b[2J"])
    told, unknown = await asyncio.gather(*(call(sidecar, "inspect", key) for key in "ab"))
    assert b"why      held off: a plain Set is refused for " in told.stdout
    assert rb"ago by the tag t\x1b[2J; source: api" in told.stdout
    assert b"nothing recent is known" in unknown.stdout
    assert told.returncode == 1
    assert {f"CAUSE_{cause.upper()}" for cause in _CAUSES} == set(pb.Cause.keys()[1:])


def test_the_notes_stay_small_whatever_happens():
    tracemalloc.start()
    try:
        notes = Notes()
        for number in range(20_000):
            absences, name = Absences(str(number % 300), notes), f"{number:01000}"
            for source in ("api", "set"):
                change = Invalidation("", [name], [name], source=source, member=f"{number:030}")
                absences.note_invalidation(change, 10**15 + number, number / 3)
            absences.note_refusal(name, "load_failed", name, number / 3)
        _, most_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert absences.of_key(name)
    assert most_bytes < 8 << 20
