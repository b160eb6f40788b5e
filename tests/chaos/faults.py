"""The trouble. Each fault is a coroutine that does its harm, and ends once that is undone.

The matrix shares those that take a `rig`. Such a fault calls `lead_up` once, just before it
strikes, and `meanwhile` while it lasts. It also declares what Redis may lose by it, since the judge
excuses nothing else.
"""

import asyncio
from contextlib import asynccontextmanager, suppress
from time import monotonic

from redis import ConnectionError as Disconnected

from tests.chaos.history import Span
from tests.support.topologies import LOG_KEY, MARKS_KEY
from tests.support.waiting import eventually


def redis_key(namespace, key):
    return f"pannier:@{namespace}:{key}"


async def a_while(trial):
    """From a blink to several times D."""
    await asyncio.sleep(trial.delay * trial.random.uniform(0.1, 2.5))


async def delay(trial, pod):
    with trial.redis.network.delay(pod.name, trial.delay * trial.random.uniform(0.02, 0.5)):
        await a_while(trial)


async def cut(trial, pod):
    with trial.redis.network.cut(pod.name):
        await a_while(trial)


async def silence(trial, pod):
    with trial.redis.network.silence(pod.name):
        await a_while(trial)


async def cut_from_one_server(trial, pod):
    with trial.redis.network.cut(pod.name, trial.random.choice(trial.redis.nodes).public_port):
        await a_while(trial)


async def freeze(trial, pod):
    pod.sidecar.freeze()
    await a_while(trial)
    pod.sidecar.thaw()


async def deliver_late(trial, pod):
    """Its requests time out, and arrive after those of its next connections."""
    hold = trial.redis.network.hold(pod.name)
    await asyncio.sleep(2 * trial.delay)
    await a_while(trial)
    await hold.deliver()


async def kill(trial, pod):
    await pod.restart()


async def stop(trial, pod):
    await pod.restart(gracefully=True)


async def step_clock(trial, pod):
    pod.step_clock()


async def reload(trial, pod):
    """Its port caches other keys for a while, and then its own again."""
    await pod.reload(redis_proxy={"cache": ["other:"]})
    await a_while(trial)
    await pod.reload()


async def kill_tracking(trial, pod):
    """Its port's clients keep their connections."""
    node, client = await eventually(lambda: _tracking_client(trial, pod))
    with suppress(Disconnected):
        await node.ask("CLIENT", "KILL", "ID", client["id"])


async def silence_tracking(trial, pod):
    """Its port's writes return, and Redis's reports of them come late."""
    _, client = await eventually(lambda: _tracking_client(trial, pod))
    sockets = [end.other.transport for end in trial.redis.network.ends if end.other.transport]
    sockets = [each for each in sockets if _address_of(each) == client["addr"]]
    for each in sockets:
        each.pause_reading()
    await a_while(trial)
    for each in sockets:
        if not each.is_closing():
            each.resume_reading()


async def swap_databases(trial):
    await trial.lead_up()
    await trial.swap_databases()


async def evict_the_log(rig):
    await _evict_for_all(rig, LOG_KEY)


async def evict_the_marks(rig):
    await _evict_for_all(rig, MARKS_KEY)


async def evict_keys(rig):
    await rig.lead_up()
    await evict(rig)


async def evict(rig):
    chosen = rig.keys_to_evict()
    rig.begin_wipe(frozenset(key for _, key in chosen))
    for name in [redis_key(*each) for each in chosen]:
        await rig.redis.primary(name).ask("DEL", name)


async def flush_scripts(rig):
    await rig.lead_up()
    await rig.a_primary().ask("SCRIPT", "FLUSH")


async def flush(rig):
    await rig.lead_up()
    rig.begin_wipe()
    await rig.a_primary().ask("FLUSHALL")


async def freeze_redis(trial):
    """If it lasts, the primary is replaced, and wakes up believing that it has not been."""
    shard = trial.redis.shard_of(node := trial.a_primary())
    if len(shard) > 1:
        await trial.begin_loss()
    node.freeze()
    await asyncio.sleep(trial.detection * trial.random.uniform(0.3, 3))
    node.thaw()
    thawed_at = monotonic()
    if len(shard) > 1 and await shard[1].is_primary():
        await _until_demoted(trial, node, thawed_at)


async def restart_cleanly(rig):
    await rig.lead_up()
    async with shut_down(rig.a_primary()):
        await rig.meanwhile()


async def restart_empty(rig):
    node = rig.a_primary()
    await rig.begin_loss()
    await rig.lead_up()
    rig.begin_wipe()
    node.kill()
    (node.folder / "dump.rdb").unlink(missing_ok=True)
    await rig.meanwhile()
    await node.start()


async def restart_from_snapshot(rig):
    async with lost_in_a_restart(rig):
        await rig.lead_up()


async def fail_over_to_a_lagging_replica(rig):
    async with lost_in_a_failover(rig):
        await rig.lead_up()


async def fail_over_as_planned(rig):
    """A Cluster pauses its writes for that. Under Sentinel, the old primary loses its last ones."""
    node = rig.a_primary()
    await rig.lead_up()
    if rig.kind == "sentinel":
        await rig.begin_loss()
    began = monotonic()
    await asyncio.gather(rig.redis.promote_replica(node, gracefully=True), rig.meanwhile())
    await _until_demoted(rig, node, began)


async def lag(trial):
    with trial.a_primary().lagging():
        await a_while(trial)


async def migrate_slots(trial):
    """The log's slot, or those of a few hot keys."""
    redis, values = trial.redis, [redis_key(*each) for each in trial.hot_keys(5)]
    for key in trial.random.choice([[LOG_KEY], values, values]):
        target = trial.random.choice([s[0] for s in redis.shards if s[0] is not redis.primary(key)])
        await redis.begin_migration(key, target)
        await asyncio.sleep(trial.random.uniform(0, 0.1))
        await redis.end_migration(key, target)


@asynccontextmanager
async def shut_down(node):
    """The server is down for the block. It saves as it stops, and so loses nothing."""
    with suppress(Disconnected):
        await node.ask("SHUTDOWN", "SAVE")
    node.kill()
    yield
    await node.start()


@asynccontextmanager
async def lost_in_a_restart(rig):
    """After the block, the server restarts from a snapshot that was taken before it."""
    node = rig.a_primary()
    await rig.begin_loss()
    await node.ask("SAVE")
    yield
    node.kill()
    await rig.meanwhile()
    await node.start()


@asynccontextmanager
async def lost_in_a_failover(rig):
    """After the block, a replica that heard nothing during it takes over."""
    node = rig.a_primary()
    await rig.begin_loss()
    with node.lagging():
        yield
        node.kill()
    await rig.meanwhile()
    await rig.replace_primary(node)
    await node.start()


async def _evict_for_all(rig, name):
    await rig.lead_up()
    rig.begin_wipe()
    await rig.redis.primary(name).ask("DEL", name)


async def _tracking_client(trial, pod):
    """The primary, and its line of CLIENT LIST for the pod's tracking connection, if it has one."""
    node = trial.redis.primary()
    with suppress(Disconnected):
        for line in (await node.ask("CLIENT", "LIST")).decode().splitlines():
            client = dict(field.split("=", 1) for field in line.split())
            if client["user"] == pod.name and "t" in client["flags"]:
                return node, client
    return None


def _address_of(transport):
    return None if transport.is_closing() else "{}:{}".format(*transport.get_extra_info("sockname"))


async def _until_demoted(rig, node, since):
    async def is_demoted():
        return not await node.is_primary()

    await eventually(is_demoted, within=30)
    rig.history.depositions.append(Span(since, monotonic()))


ON_A_RELEASE = [delay, cut, silence, cut_from_one_server, freeze, kill, stop, step_clock]
"""0.2.0 never hears of its own write that arrives late."""
ON_A_POD = [*ON_A_RELEASE, deliver_late]
EVICTIONS = [evict_the_log, evict_the_marks, evict_keys, flush_scripts, flush]
FAILOVERS = [fail_over_to_a_lagging_replica, fail_over_as_planned]
_ON_ANY_REDIS = [restart_from_snapshot, *EVICTIONS, restart_empty, freeze_redis]
ON_REDIS = {
    "standalone": [*_ON_ANY_REDIS, restart_cleanly],
    "sentinel": [*FAILOVERS, *_ON_ANY_REDIS, lag, fail_over_to_a_lagging_replica],
    "cluster": [*FAILOVERS, migrate_slots, *_ON_ANY_REDIS, fail_over_to_a_lagging_replica],
}
ON_A_PORT = [
    silence,
    kill_tracking,
    freeze,
    silence_tracking,
    cut,
    reload,
    kill,
    stop,
    delay,
    deliver_late,
]
BEHIND_A_PORT = {
    "standalone": [
        restart_from_snapshot,
        flush,
        swap_databases,
        restart_empty,
        freeze_redis,
        restart_cleanly,
    ],
    "sentinel": [*FAILOVERS, flush, swap_databases, lag],
}
