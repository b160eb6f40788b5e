"""A Set lands after it has timed out, on a key that no longer shows the change that overtook it."""

import asyncio

import pytest

from pannier.v1 import cache_pb2 as pb
from tests.support.statuses import fails_with
from tests.support.topologies import LOG_KEY
from tests.support.waiting import eventually
from tests.topologies.fleets import stored_as

OLD = b"123456789"
"""A number, so that Increment could count in it."""


class Race:
    """Pod a's Set is held on its way, and pod b makes the changes."""

    async def start(self, deploy, kind, **redis):
        self.fleet = fleet = await deploy(kind)
        fleet.origin, log = None, fleet.redis.primary()
        self.node = next((shard[0] for shard in fleet.redis.shards if shard[0] is not log), log)
        [self.key] = fleet.keys_on(self.node, 1)
        self.a, self.b = (
            await fleet.sidecar("a", **{"timeout": 2} | redis),
            await fleet.sidecar("b"),
        )
        # So that Redis knows the script.
        await self.a.call("Set", key=self.key, record={"value": b"first"})
        return self

    async def begin(self, method, version=0, **fields):
        self.hold = self.fleet.redis.network.hold("a", OLD, self.node.public_port)
        record = {"value": OLD, "version": version}
        self.call = asyncio.create_task(self.a.call(method, key=self.key, record=record, **fields))
        await self.hold.caught.wait()

    async def time_out(self):
        with fails_with("UNAVAILABLE"):
            await self.call
        await self.a.reaches("cache_pending_invalidations", 0)
        await self.fleet.working(self.a, self.b)

    async def move_the_log(self):
        """By as many entries as a script reads."""
        for _ in range(1000):
            await self.b.invalidate("other")

    async def evict(self):
        await self.node.ask("DEL", stored_as(self.key))

    async def land(self):
        await self.hold.deliver()
        assert [await pod.value(self.key) for pod in (self.a, self.b)] == [None, None]
        # A pod that joins long after must not find it either.
        await eventually(self._is_gone_from_redis)

    async def _is_gone_from_redis(self):
        return OLD not in b"".join(await self.node.ask("HVALS", stored_as(self.key)))


@pytest.mark.parametrize("kind", ["standalone", "cluster"])
async def test_a_lower_version_stays_out_of_an_evicted_key(deploy, kind):
    """The retry gives the key the Set's own version, so it no longer looks evicted."""
    race = await Race().start(deploy, kind)
    await race.begin("Set", version=2)
    await race.b.call("Set", key=race.key, record={"value": b"new", "version": 3})
    await race.evict()
    await race.time_out()
    await race.land()


@pytest.mark.parametrize(
    ("base", "key"),
    [
        *[(base, "key") for base in (0, 2**53 - 3, 2**53 - 2, 2**63, 2**64 - 4)],
        *[(2**63, key) for key in (":1", 'a":1,"b', 'é/\\":1\\')],
    ],
)
async def test_a_slow_set_is_told_from_the_next_version_however_large(deploy, base, key):
    """Lua's numbers cannot tell neighbours apart above 2^53."""
    race = await Race().start(deploy, "standalone", timeout=60, delay=240)
    race.key = key
    await race.begin("Set", version=base + 2)
    await race.b.call("Set", key=race.key, record={"value": b"new", "version": base + 3})
    await race.evict()
    await race.b.call("Set", key=race.key, record={"value": b"older", "version": base + 2})
    await race.hold.deliver()
    assert not (await race.call).applied
    assert [await pod.value(race.key) for pod in (race.a, race.b)] == [None, None]


@pytest.mark.parametrize("rival", [2**63, 2**63 + 1])
async def test_a_rival_with_a_large_version_does_not_send_a_set_back(deploy, rival):
    """A Set that is sent back too often fails."""
    race = await Race().start(deploy, "standalone", timeout=60, delay=240)
    await race.begin("Set", version=2**63 + 1)
    await race.b.call("Set", key=race.key, record={"value": b"rival", "version": rival})
    race.hold.step()
    await eventually(lambda: race.call.done() or race.hold.caught.is_set())
    assert race.call.done()
    assert race.call.result().applied


async def test_an_original_of_a_lower_version_stays_out_however_far_the_log_has_moved(deploy):
    race = await Race().start(deploy, "standalone", timeout=60, delay=240)
    await race.begin("Set", version=2, authoritative=True)
    await race.move_the_log()
    race.hold.step()
    await race.hold.caught.wait()  # Its sidecar has caught up with the log, and sends it again.
    await race.move_the_log()
    await race.b.call(
        "Set", key=race.key, record={"value": b"new", "version": 3}, authoritative=True
    )
    await race.evict()
    await race.hold.deliver()
    assert not (await race.call).applied
    assert await race.b.value(race.key) is None


@pytest.mark.parametrize("from_writer", [False, True])
async def test_an_invalidated_value_stays_out_of_a_key_that_its_shard_evicted(deploy, from_writer):
    race = await Race().start(deploy, "cluster")
    moment = await race.a.stub.Describe(pb.DescribeRequest())
    await race.begin("Set", **{"as_of": moment.as_of, "from_writer": True} if from_writer else {})
    await race.b.invalidate(race.key)
    await race.time_out()
    await race.evict()
    await race.land()


async def test_an_invalidated_value_stays_out_however_far_the_log_has_moved(deploy):
    """A script reads only so many entries, and a bulk invalidation leaves nothing in its keys."""
    race = await Race().start(deploy, "standalone")
    await race.begin("Set")
    await race.move_the_log()
    await race.b.invalidate(race.key, *map(str, range(200)))
    await race.time_out()
    await race.land()


async def test_an_invalidated_value_stays_out_though_the_log_was_trimmed(deploy):
    race = await Race().start(deploy, "standalone")
    await race.begin("Set")
    await race.b.invalidate(race.key, *map(str, range(200)))
    await race.time_out()
    await race.node.ask("XTRIM", LOG_KEY, "MAXLEN", 1)
    await race.land()


async def test_a_set_that_has_failed_does_not_replace_a_later_one(deploy):
    race = await Race().start(deploy, "standalone")
    await race.begin("Set")
    await race.time_out()
    await race.b.call("Set", key=race.key, record={"value": b"new"})
    await race.hold.deliver()
    assert [await pod.value(race.key) for pod in (race.a, race.b)] == [b"new"] * 2


async def test_increment_does_not_count_in_a_late_copy(deploy):
    race = await Race().start(deploy, "cluster")
    await race.begin("Set")
    await race.b.invalidate(race.key)
    await race.time_out()
    await race.evict()
    await race.hold.deliver()
    assert (await race.b.call("Increment", key=race.key, delta=1, create=True)).value == 1


async def test_a_set_that_is_only_slow_is_stored(deploy):
    race = await Race().start(deploy, "standalone", timeout=60, delay=240)
    await race.begin("Set")
    await race.move_the_log()
    await race.hold.deliver()
    assert (await race.call).applied
    await race.b.serves(race.key, OLD)


@pytest.mark.parametrize("kind", ["standalone", "cluster"])
async def test_an_add_that_fails_hides_no_copy(deploy, kind):
    race = await Race().start(deploy, kind)
    await race.begin("Add")
    await race.time_out()
    assert [await pod.value(race.key) for pod in (race.a, race.b)] == [b"first"] * 2
