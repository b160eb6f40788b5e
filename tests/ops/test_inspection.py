import grpc
import pytest

from pannier.v1 import admin_pb2 as pb
from tests.ops.support import admin, held_get, inspect
from tests.support.waiting import eventually


async def test_a_copy_from_redis_has_the_age_of_its_load(world, redis, origin):
    origin.put("a", b"12345", version=7, tags=["t", "u"])
    loader, copier = await world.sidecar(redis, origin), await world.sidecar(redis, origin)
    await loader.get("a")
    before = await inspect(copier, "a")
    await copier.get("a")
    here, there = await inspect(loader, "a"), await inspect(copier, "a")

    assert not before.HasField("l1")
    assert (here.l1.loaded_here, there.l1.loaded_here) == (True, False)
    for copy in (here.l1, here.l2, there.l1, there.l2):
        assert (copy.state, copy.value_bytes, copy.version) == (pb.COPY_STATE_FRESH, 5, 7)
        assert (copy.tags, copy.load_id) == (["t", "u"], here.l1.load_id)
        assert copy.HasField("age_seconds")
        assert 269 < copy.age_seconds + copy.fresh_seconds < 301


async def test_inspecting_loads_leases_and_counts_nothing(world, redis, origin):
    sidecar = await world.sidecar(redis, origin)
    reply = await inspect(sidecar, "a")
    assert not any(map(reply.HasField, ("l1", "l2", "lease")))
    assert not origin.loads
    assert not await redis.client.keys("*@things*")
    assert await sidecar.metric("cache_l1_miss_total") == 0


async def test_copies_that_are_not_served_say_why(world, redis, origin):
    origin.put("tagged", b"1", tags=["t"])
    origin.put("old", b"1", cache_control="max-age=1")
    origin.put("plain", b"1")
    settings = {"stale_if_error": 600, "l1_ttl": 0.01}
    sidecar = await world.sidecar(redis, origin, settings)
    await redis.has_swept()
    await sidecar.get_many(["tagged", "old", "plain"])
    await sidecar.invalidate("floored", tags=["t"], min_versions={"floored": 9})

    async def has_expired():
        return (await inspect(sidecar, "old")).l2.state == pb.COPY_STATE_EXPIRED

    await eventually(has_expired)
    tagged = await inspect(sidecar, "tagged")
    assert tagged.l1.state == tagged.l2.state == pb.COPY_STATE_INVALIDATED
    assert (await inspect(sidecar, "floored")).min_version == 9
    assert (await inspect(sidecar, "plain")).l1.state == pb.COPY_STATE_DUE_FOR_RECHECK

    redis.kill()

    async def is_unconfirmed():
        reply = await inspect(sidecar, "plain")
        return reply.l1.state == pb.COPY_STATE_UNCONFIRMED and reply

    reply = await eventually(is_unconfirmed)
    assert reply.redis_error
    assert not reply.trusted


async def test_a_lease_names_its_holder_and_those_who_wait(world, redis, origin):
    holder, other = await world.sidecar(redis, origin), await world.sidecar(redis, origin)
    call, gate = await held_get(holder, origin, "a")
    here, there = await inspect(holder, "a"), await inspect(other, "a")
    gate.open()
    await call
    assert (here.lease.held_here, here.waiting_calls) == (True, 1)
    assert (there.lease.held_here, there.lease.load_id) == (False, here.lease.load_id)
    assert 0 < there.lease.remaining_seconds < 5.1


async def test_a_lent_lease_is_shown_but_not_given_away(world, maybe_redis):
    sidecar = await world.sidecar(maybe_redis)
    token = (await sidecar.get("a", want_lease=True)).lease
    lease = (await inspect(sidecar, "a")).lease
    assert lease.lent
    assert token.hex() not in str(lease)
    await sidecar.fill("a", token, b"1")


async def test_the_roll_call_measures_each_members_lag(world, redis):
    proxy = await world.proxy(redis)
    asked = await world.sidecar(redis)
    slow = await world.sidecar({"url": f"redis://127.0.0.1:{proxy.port}"})
    proxy.delay = 0.2
    members = {member.name: member for member in (await admin(asked, "ListMembers")).members}
    proxy.delay = 0
    assert members.keys() == {asked.member, slow.member}
    assert members[asked.member].lag_seconds < members[slow.member].lag_seconds
    assert members[slow.member].lag_seconds >= 0.19


@pytest.mark.parametrize(
    ("method", "fields", "complaint"),
    [
        ("Inspect", {"namespace": "nope", "key": "a"}, "unknown namespace"),
        ("Inspect", {"namespace": "things"}, "a key is empty"),
        ("GetStats", {"hot_keys": 101}, "limit of 100"),
    ],
)
async def test_a_bad_request_is_explained(world, method, fields, complaint):
    with pytest.raises(grpc.RpcError, match=complaint):
        await admin(await world.sidecar(), method, **fields)
