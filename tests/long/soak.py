"""A mixed load on three sidecars, which must end holding no more than they did after warming up."""

import argparse
import asyncio
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import uvloop

from tests.long.origins import serve_origin
from tests.long.traffic import ASIDE, WEIGHTS, Traffic, answer
from tests.long.vitals import MIB, PROBED, memory, take_census, unfinished
from tests.support.sidecar import NAMESPACE
from tests.support.world import World

PODS = 3
ROUNDS = 4
"""The first is the warm-up. After each the traffic rests, and the sidecars are examined."""
REST = 5
BLIP_EVERY = 45
MOST_GROWTH_MIB = 2
MOST_NEW_OBJECTS = 1000
# The notes for `pannier inspect` have a bound, tested in tests/ops, that this load does not reach.
NOTES, NOTE_BYTES = ("Invalidated", "RefusalNote"), 300
# Short times, so that everything that expires has reached its level when the warm-up ends.
TIMES = {"ttl": 60, "l1_ttl": 30, "lease_ttl": 1, "min_version_ttl": 30}


async def start_pods(world, leaks):
    redis = await world.redis("maxmemory 256mb", "maxmemory-policy volatile-lru")
    proxy = await world.proxy(redis)
    origin = await serve_origin(world, answer)
    settings = {
        "l1": {"max_bytes": "2MiB"},
        "warm_start": {},
        "namespaces": {
            NAMESPACE: {**TIMES, "origin": origin, "stale_while_revalidate": 5},
            ASIDE: TIMES,
        },
        "launch": {**PROBED, "env": {"PLANT_LEAKS": "1" * leaks}},
    }
    pods = [
        await world.sidecar_process({"url": proxy.url, "timeout": 1}, **settings)
        for _ in range(PODS)
    ]
    return pods, redis, proxy


async def trouble_redis(traffic, blips, proxy, seconds):
    """Ends with Redis healthy, well before `seconds` have passed."""
    for _ in range(int(seconds // BLIP_EVERY)):
        await asyncio.sleep(BLIP_EVERY - 20)
        traffic.is_redis_troubled = True
        if begun := next(blips)():
            await begun
        await asyncio.sleep(3)
        proxy.restore()
        await asyncio.sleep(7)
        traffic.is_redis_troubled = False
        traffic.done["Redis blips"] += 1
        await asyncio.sleep(10)


async def leases_in(redis):
    """Those that have not run out. Redis expires the others with their keys."""
    seconds, microseconds = await redis.client.time()
    now = seconds * 1000 + microseconds // 1000
    keys = [key async for key in redis.client.scan_iter("pannier:@*", count=1000)]
    async with redis.client.pipeline(transaction=False) as pipeline:
        for key in keys:
            pipeline.hgetall(key).pttl(key)
        replies = await pipeline.execute()
    held = [it for fields in replies[::2] for name, it in fields.items() if name[:2] == b"1l"]
    leases = sum(int(lease.split()[-1]) > now for lease in held)
    return {"leases": leases, "keys that never expire": replies[1::2].count(-1)}


async def examine(pod):
    """The lesser of two counts, since a heartbeat's task may be under way during one."""
    first = await take_census(pod)
    await asyncio.sleep(0.13)
    census = await take_census(pod)
    census.tasks &= first.tasks
    census.descriptors = min(census.descriptors, first.descriptors)
    return memory(pod), census


def growth(warm, last):
    (warm_rss, before), (last_rss, after) = warm, last
    objects = after.objects - before.objects
    notes_mib = sum(objects.pop(name, 0) for name in NOTES) * NOTE_BYTES / MIB
    if last_rss - warm_rss - notes_mib > MOST_GROWTH_MIB:
        yield f"RSS grew from {warm_rss:.1f} to {last_rss:.1f} MiB"
    if after.descriptors > before.descriptors:
        yield f"descriptors grew from {before.descriptors} to {after.descriptors}"
    # A chore may have moved to this sidecar, with one task of its own.
    if (tasks := after.tasks - before.tasks).total() > 1:
        yield f"more tasks: {dict(tasks)}"
    if objects.total() > MOST_NEW_OBJECTS:
        yield f"more objects: {objects.most_common(5)}"


async def soak(world, minutes, rate, leaks):
    """Returns what is wrong."""
    pods, redis, proxy = await start_pods(world, leaks)
    traffic, seconds = Traffic(pods, seed=1), minutes * 60 / ROUNDS
    blips = cycle([proxy.cut, proxy.silence, redis.client.flushall, redis.restart])
    problems, rounds = [], []
    for number in range(1, ROUNDS + 1):
        await asyncio.gather(
            traffic.run(seconds, rate), trouble_redis(traffic, blips, proxy, seconds)
        )
        await asyncio.sleep(REST)
        for pod in pods:
            problems += [f"{n} {name} at rest" for name, n in (await unfinished(pod)).items()]
        problems += [f"{n} {name} in Redis" for name, n in (await leases_in(redis)).items() if n]
        rounds.append(await asyncio.gather(*map(examine, pods)))
        for index, (rss, census) in enumerate(rounds[-1]):
            print(
                f"minute {number * seconds / 60:4.1f}, sidecar {index}: {rss:.1f} MiB,",
                f"{census.tasks.total()} tasks, {census.descriptors} descriptors,",
                f"{census.objects.total()} objects",
                flush=True,
            )
    for warm, last in zip(rounds[0], rounds[-1], strict=True):
        problems += growth(warm, last)
    for name in ("l1_hit", "l2_hit", "origin_request", "l1_eviction"):
        traffic.done[name] = int(sum([await pod.metric(f"cache_{name}_total") for pod in pods]))
    print(dict(traffic.done))
    wanted = {*traffic.done, *(act.__name__ for act in WEIGHTS), "Redis blips"}
    problems += [f"the run was too short for {name}" for name in wanted if not traffic.done[name]]
    problems += [f"{count} times {failure}" for failure, count in traffic.failed.items()]
    errors = [line for pod in pods for line in pod.logs() if line.get("level") == "error"]
    return problems + [f"logged: {line}" for line in errors[:10]]


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=int, default=100, help="actions a second")
    parser.add_argument("--plant-leaks", action="store_true", help="to see the run fail")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        async with asyncio.timeout(args.minutes * 60 + 180), World(Path(folder)) as world:
            problems = await soak(world, args.minutes, args.rate, args.plant_leaks)
    print(*(f"FAILED: {problem}" for problem in problems), sep="\n")
    print("failed" if problems else "passed")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(uvloop.run(main()))
