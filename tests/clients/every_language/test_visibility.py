"""The application can see what its cache does: in counts, in its log, and in its traces."""

import asyncio
from contextlib import closing

from tests.clients.every_language.application import Application, fails, hold_near
from tests.support.waiting import eventually

NOTHING = {
    "near_hits": 0,
    "sidecar_hits": 0,
    "loads": 0,
    "fallbacks": 0,
    "errors": 0,
    "too_large": 0,
    "kept_invalidations": 0,
    "lost_invalidations": 0,
}


async def counted(app, *calls):
    """The counts that these calls change, and by how much."""
    before = await app.stats()
    for call in calls:
        await asyncio.gather(call(), return_exceptions=True)
    after = await app.stats()
    return {name: after[name] - before[name] for name in NOTHING if after[name] != before[name]}


async def test_each_way_of_answering_is_counted_by_key(pod, app):
    assert (await app.stats()).items() >= NOTHING.items()
    for key in "abc":
        await pod.call("Set", key=key, record={"value": b"value"})
    assert await counted(app, lambda: app.get_many(["a", "b", "absent"])) == {"sidecar_hits": 2}
    assert await counted(app, lambda: app.get("c")) == {"sidecar_hits": 1}
    await hold_near(app, pod, "a")
    reads = lambda: app.get("a"), lambda: app.get_or_load("a"), lambda: app.get_many(["a"])
    assert await counted(app, *reads) == {"near_hits": 3}
    loads = (
        lambda: app.get_or_load("d").finish(b""),
        lambda: app.get_or_load_many(["e", "f"]).finish({}),
    )
    assert await counted(app, *loads) == {"loads": 3}
    assert await counted(app, lambda: app.get("a", namespace="unknown")) == {"errors": 1}
    assert (await app.stats())["connected"]


async def test_an_outage_is_counted(start, socket, app):
    await app.connect(socket, connect_wait=0.01)
    load = await counted(app, lambda: app.get_or_load("a").finish(b""))
    assert load == {"loads": 1, "fallbacks": 1, "errors": 1}
    change = await counted(app, lambda: app.invalidate("a", tags=["tag"]))
    assert change == {"kept_invalidations": 2, "errors": 1}
    assert not (await app.stats())["connected"]
    await start(listen=[socket])

    async def is_all_sent():
        return not (await app.stats())["kept_invalidations"]

    await eventually(is_all_sent)
    assert (await app.stats())["lost_invalidations"] == 0


async def test_a_load_that_the_sidecar_never_gets_is_an_error(start, socket, app):
    sidecar = await start(listen=[socket], own_process=True)
    await app.connect(sidecar, connect_wait=0.2)
    call = await app.get_or_load("a").loading()
    sidecar.kill()
    assert await counted(app, lambda: call.finish(b"loaded")) == {"errors": 1}
    assert await call == b"loaded"
    assert await app.logs("not cached", "things")


async def test_a_kept_invalidation_that_is_refused_is_logged_and_counted(start, socket, app):
    await app.connect(socket, connect_wait=0.01)
    for key, namespace in ("k" * 2000, "things"), ("good", "things"), ("key", "misspelled"):
        with fails("unreachable"):
            await app.invalidate(key, namespace=namespace)
    sidecar = await start(listen=[socket])
    assert await app.logs("lost", "things")
    assert await app.logs("lost", "misspelled")

    async def are_counted():
        return (await app.stats())["lost_invalidations"] == 2

    await eventually(are_counted)
    assert not (await sidecar.call("Set", key="good", record={"value": b"held off"})).applied


async def test_an_invalidation_that_is_lost_as_the_process_ends_is_logged(command, socket):
    with closing(Application(command)) as job:
        await job.connect(socket, connect_wait=0.01)
        with fails("unreachable"):
            await job.invalidate("key", namespace="prices")
        await job.exit()
        assert await job.logs("lost", "prices")


async def test_each_miss_joins_its_own_callers_trace(start, redis, echo, collector, app):
    tracing = {"target": collector.target, "sample_ratio": 0}
    namespaces = {"things": {"origin": echo}, "aside": {}}
    # A miss with no origin has a span only if it asks Redis.
    sidecar = await start(redis, own_process=True, tracing=tracing, namespaces=namespaces)
    await sidecar.joined()
    await app.connect(sidecar)
    traces = [f"{number:032x}" for number in range(1, 6)]
    parents = [f"00-{trace}-00000000000000aa-01" for trace in traces]
    # The origin's values are the traceparent that it was sent.
    values = await asyncio.gather(*(app.get(f"key{n}", traceparent=parents[n]) for n in range(3)))
    values += (await app.get_many(["many"], traceparent=parents[3]))[0].values()
    assert [value.decode().split("-")[1] for value in values] == traces[:4]
    untraced = (await app.get("untraced")).decode()
    assert not any(trace in untraced for trace in traces)
    await app.get_or_load("a", namespace="aside", traceparent=parents[4]).finish(b"")
    await sidecar.terminate()
    assert {span.trace_id.hex() for span in collector.spans} == set(traces)
