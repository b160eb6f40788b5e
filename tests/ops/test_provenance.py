"""`inspect` says when a value was stored, on which pod and by which kind of call."""

from pannier.v1 import admin_pb2 as pb
from pannier.v1.cache_pb2 import CacheRecord
from pannier_sidecar.cache import provenance
from pannier_sidecar.cli.key_commands import _STORED_BY
from pannier_sidecar.cli.stubs import facts_of
from pannier_sidecar.fleet import roster
from pannier_sidecar.rpc.finding import MAX_KEYS
from tests.cli.shell import call
from tests.ops.support import admin, inspect
from tests.support.redis_server import ROSTER
from tests.support.sidecar import NAMESPACE
from tests.support.waiting import eventually

ONE = CacheRecord(value=b"1")


async def storer_of(sidecar, key, tier="l1"):
    async def copy():
        return facts_of(await inspect(sidecar, key))[tier]

    facts = await eventually(copy)
    return facts["stored_by"], facts["stored_on"]


async def find(sidecar, suffix):
    return await admin(sidecar, "FindKeys", namespace=NAMESPACE, suffix=suffix)


def test_each_kind_has_its_number_in_the_api_and_its_words():
    for name, number in pb.StoredBy.items():
        name = name.removeprefix("STORED_BY_")
        assert getattr(provenance, name.replace("UNSPECIFIED", "UNKNOWN")) == number
        assert name.lower() in _STORED_BY


async def test_each_kind_of_write_is_named_with_its_pod(world, maybe_redis):
    writer = await world.sidecar(maybe_redis)
    reader = await world.sidecar(maybe_redis) if maybe_redis else writer
    await writer.call("Set", key="set", record=ONE)
    await writer.call("Set", key="set_as_of", record=ONE, as_of=(await writer.get("x")).as_of)
    await writer.call("Set", key="set_authoritative", record=ONE, authoritative=True)
    await writer.call("Add", key="add", record=ONE)
    token = (await writer.call("Touch", key="add", ttl_ms=900_000)).consistency_token
    await writer.fill("fill", (await writer.get("fill", want_lease=True)).lease, b"1")
    for kind in ("set", "set_as_of", "set_authoritative", "add", "fill"):
        await reader.serves(kind, b"1", consistency_token=token)
        for tier in ("l1", "l2") if maybe_redis else ("l1",):
            assert await storer_of(reader, kind, tier) == (kind, [writer.member])
        assert 0 < (await inspect(reader, kind)).l1.stored_seconds < 60

    token = (await writer.call("Increment", key="add", delta=1)).consistency_token
    await reader.serves("add", b"2", consistency_token=token)
    assert await storer_of(reader, "add") == ("increment", [] if maybe_redis else [writer.member])
    assert not (await inspect(reader, "add")).l1.HasField("stored_seconds")


async def test_each_kind_of_load_is_named(world, maybe_redis, origin):
    settings = {"origin": origin.settings(writable=True), "write_mode": "through"}
    sidecar = await world.sidecar(maybe_redis, None, settings)
    origin.put("load", b"1")
    origin.put("background_load", b"1")
    await sidecar.get("load")
    await sidecar.prewarm(["background_load"])
    await sidecar.call("Set", key="set_through", record=ONE)
    tier = "l2" if maybe_redis else "l1"
    for kind in ("load", "background_load", "set_through"):
        assert await storer_of(sidecar, kind, tier) == (kind, [sidecar.member])


async def test_a_shared_lease_names_the_pod_that_filled_it(world, redis):
    settings = {"lease_ttl": 1, "lease_takeover": 1}
    hung, other = [await world.sidecar(redis, None, settings) for _ in "12"]
    first = (await hung.get("a", want_lease=True)).lease

    async def shared_lease():
        await hung.call("RenewLeases", leases={"a": first})
        reply = await other.get("a", want_lease=True, when_loading="WHEN_LOADING_RETURN")
        return reply.lease

    assert await eventually(shared_lease) == first
    await other.fill("a", first, b"1")
    reply = await inspect(other, "a")
    assert reply.l1.stored_on == reply.l2.stored_on == [other.member]
    assert reply.l2.HasField("stored_seconds")


async def test_a_copy_keeps_its_story_when_redis_has_lost_the_value(world, redis):
    writer, reader = await world.sidecar(redis), await world.sidecar(redis)
    token = (await writer.call("Set", key="a", record=ONE)).consistency_token
    assert await reader.value("a", consistency_token=token) == b"1"
    before = await inspect(reader, "a")
    await redis.client.delete(f"pannier:@{NAMESPACE}:a")
    after = await inspect(reader, "a")
    assert not after.HasField("l2")
    assert (after.l1.stored_by, after.l1.stored_on) == (pb.STORED_BY_SET, [writer.member])
    assert before.l1.stored_seconds < after.l1.stored_seconds < 60


async def test_a_pod_is_named_after_it_has_gone_and_the_roster_is_bounded(world, redis):
    await redis.client.zadd(ROSTER, {f"old-{n}": n for n in range(roster.MAX_NAMES)})
    gone, asked = await world.sidecar(redis), await world.sidecar(redis)
    await gone.call("Set", key="a", record=ONE)
    await redis.has_on_roster(gone)
    await gone.stop()
    assert await redis.client.zcard(ROSTER) == roster.MAX_NAMES
    text = (await call(asked, "inspect", "a")).stdout.decode()
    assert f" UTC\n         by a plain Set, on {gone.member}\n" in text

    await redis.client.delete(ROSTER)
    assert await storer_of(asked, "a", "l2") == ("set", [])


async def test_a_key_that_is_not_there_gets_those_that_end_with_it(world, maybe_redis):
    sidecar = await world.sidecar(maybe_redis, namespaces={NAMESPACE: {}, "others": {}})
    for key in (":1:price:1", "shop:2:price:1", ":1:price:12", "\x1b[2Jprice:1"):
        await sidecar.call("Set", key=key, record=ONE)
    await sidecar.call("Set", namespace="others", key=":3:price:1", record=ONE)
    result = await call(sidecar, "inspect", "price:1")
    assert result.returncode == 1
    offered = result.stdout.decode().partition("inspect one of them:")[2].split()
    assert offered[:4] == [":1:price:1", r"\x1b[2Jprice:1", "shop:2:price:1", "why"]


async def test_a_session_is_offered_only_for_its_whole_id(world, maybe_redis):
    sidecar = await world.sidecar(maybe_redis)
    sessions = [f":1:django.contrib.sessions.cache{n:030}x7" for n in range(2 * MAX_KEYS)]
    sets = [{"key": key, "record": ONE} for key in (*sessions, ":1:7")]
    await sidecar.call("SetMany", sets=sets)
    reply = await find(sidecar, "7")
    assert (reply.keys, reply.is_partial) == ([":1:7"], False)
    assert (await find(sidecar, sessions[3][-32:])).keys == [sessions[3]]


async def test_a_random_id_is_offered_whole_only_if_it_was_typed(world, maybe_redis):
    sidecar, secret = await world.sidecar(maybe_redis), "Xk3v9QpL_a7TzR2mW-e8YhN4cB6uJ0st"
    keys = [f"sessions:{secret}", f"sessions:{secret}:cart"]
    await sidecar.call("SetMany", sets=[{"key": key, "record": ONE} for key in keys])
    assert (await find(sidecar, "t")).keys == ["sessions:Xk3v9QpL...:cart"]
    assert (await find(sidecar, secret)).keys == keys[:1]
    assert (await find(sidecar, f"{secret}:cart")).keys == keys[1:]


async def test_what_was_typed_is_no_pattern(world, maybe_redis):
    sidecar = await world.sidecar(maybe_redis)
    endings = ["a*", "a?", "[ab]", "a\\", "ab", "\\b", "[", "é"]
    for ending in endings:
        await sidecar.call("Set", key=f":1:{ending}", record=ONE)
    for ending in endings:
        reply = await find(sidecar, ending)
        assert (reply.keys, reply.is_partial) == ([f":1:{ending}"], False)


async def test_a_search_ends_after_a_few_keys(world, redis):
    sidecar = await world.sidecar(redis, job=True)  # A job never sweeps, which would SCAN too.
    await redis.client.mset({f"pannier:@{NAMESPACE}:{n}:x": "" for n in range(20_000)})
    before = await redis.calls("scan")
    reply = await find(sidecar, ":x")
    assert (len(reply.keys), reply.is_partial) == (MAX_KEYS, True)
    assert await redis.calls("scan") == before + 1


async def test_a_redis_that_refuses_scan_leaves_l1s_keys(world):
    sidecar = await world.sidecar(await world.redis("user default on nopass ~* &* +@all -scan"))
    await sidecar.call("Set", key=":1:a", record=ONE)
    await sidecar.serves(":1:a", b"1")
    reply = await find(sidecar, "a")
    assert (reply.keys, reply.is_partial) == ([":1:a"], True)
    assert "NOPERM" in reply.redis_error
