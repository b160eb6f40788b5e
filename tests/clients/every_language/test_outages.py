import asyncio
from pathlib import Path

from tests.clients.every_language.application import fails, has_waiter, hold_near
from tests.support.waiting import eventually


async def share_one_load(app, key, error):
    """With no sidecar to answer, a read of the key fails, and ten callers load it once."""
    calls = [app.get_or_load(key) for _ in range(10)]
    # This read gives up on the sidecar no sooner than the callers do.
    with fails(error):
        await app.get(key)
    await eventually(lambda: any(call.has_loaded for call in calls))
    assert sum(call.has_loaded for call in calls) == 1
    assert await asyncio.gather(*(call.finish(b"shared") for call in calls)) == [b"shared"] * 10


async def test_calls_wait_for_a_sidecar_that_is_starting(start, socket, origin, app):
    origin.put("a", b"value")
    await app.connect(socket)
    early = app.get("a")
    await start(origin=origin, listen=[socket])
    assert await early == b"value"


async def test_a_restart_fails_no_call_and_ends_every_copy(start, socket, origin, app):
    sidecar = await start(origin=origin, listen=[socket])
    await app.connect(sidecar)
    origin.put("a", b"old")
    assert await hold_near(app, sidecar, "a") == b"old"
    await sidecar.stop()
    origin.put("a", b"new")
    meanwhile = app.get("a")
    sidecar = await start(origin=origin, listen=[socket])
    assert await meanwhile == await hold_near(app, sidecar, "a") == b"new"


async def test_with_no_sidecar_loads_go_on_and_nothing_is_cached(socket, app):
    await app.connect(socket, connect_wait=0.05)
    await share_one_load(app, "a", "unreachable")
    assert await app.get_or_load("a").finish(b"again") == b"again"
    with fails("loader"):
        await (await app.get_or_load("a").loading()).fail()


async def test_with_no_sidecar_a_call_after_an_invalidation_loads_anew(start, socket, app):
    await app.connect(socket, connect_wait=0.05)
    slow = await app.get_or_load("a").loading()
    with fails("unreachable"):
        await app.invalidate("a")
    assert await app.get_or_load("a").finish(b"new") == b"new"
    assert await slow.finish(b"old") == b"old"
    sidecar = await start(listen=[socket])
    await eventually(lambda: sidecar.metric("cache_invalidation_total"))


async def test_a_killed_sidecars_successor_gets_the_invalidations(
    start, socket, redis, app, other_app
):
    sidecar = await start(redis, listen=[socket], own_process=True)
    neighbour = await start(redis)
    await app.connect(sidecar, connect_wait=0.05)
    await other_app.connect(sidecar, connect_wait=0.05)
    for key in ("by key", "by tag", "by set", "untouched"):
        await app.get_or_load(key, tags=[key]).finish(b"old")
        await neighbour.serves(key, b"old")
    assert await hold_near(app, sidecar, "by key") == b"old"
    assert await hold_near(other_app, sidecar, "by tag") == b"old"
    under_way = await app.get_or_load("under way").loading()

    sidecar.kill()
    assert await under_way.finish(b"loaded") == b"loaded"
    changes = (
        app.invalidate("by key"),
        app.set("by set", b""),
        other_app.invalidate(tags=["by tag"]),
    )
    for call in changes:
        with fails("unreachable"):
            await call
    for call in (app.get("by key"), other_app.get("by tag")):
        with fails("unreachable"):
            await call

    await start(redis, listen=[socket])
    # Neither application makes another call until the fleet has heard.
    for key in ("by key", "by tag", "by set"):
        await neighbour.serves(key, None)
    assert await app.get("untouched") == b"old"


async def test_what_a_sidecar_could_not_record_in_redis_outlives_it(
    start, world, socket, redis, app
):
    proxy = await world.proxy(redis)
    sidecar = await start(proxy, listen=[socket], own_process=True)
    neighbour = await start(redis)
    await app.connect(sidecar)
    await app.get_or_load("a").finish(b"old")
    await neighbour.serves("a", b"old")

    proxy.cut()
    with fails("unavailable"):
        await app.invalidate("a")
    assert await app.get("a") is None

    sidecar.kill()
    await start(redis, listen=[socket])
    assert await app.get("a") is None
    await neighbour.serves("a", None)


async def test_a_stopping_sidecar_ends_its_reads_and_new_ones_reach_its_successor(
    start, socket, origin, app
):
    origin.put("slow", b"slow")
    origin.put("new", b"new")
    sidecar = await start(origin=origin, listen=[socket])
    await app.connect(sidecar)
    gate, slow = origin.hold("slow"), app.get("slow")
    await gate.reached.wait()
    sidecar.daemon.stop()
    await eventually(lambda: not Path(socket.removeprefix("unix://")).exists())
    new = app.get("new")
    gate.open()
    assert await slow == b"slow"
    await sidecar.stop()
    await start(origin=origin, listen=[socket])
    assert await new == b"new"


async def test_a_stop_sends_a_leases_waiters_on_to_load_for_themselves(
    start, socket, app, other_app
):
    sidecar = await start(listen=[socket], shutdown_grace=600)
    await app.connect(sidecar, connect_wait=0.05)
    await other_app.connect(sidecar, connect_wait=0.05)
    holder = await app.get_or_load("a").loading()
    waiter = other_app.get_or_load("a").finish(b"second")
    await has_waiter(sidecar)
    sidecar.daemon.stop()
    assert await waiter == b"second"
    await sidecar.stop()
    assert await holder.finish(b"first") == b"first"


async def test_a_frozen_sidecar_costs_a_call_its_timeout_and_loses_nothing(start, socket, app):
    sidecar = await start(listen=[socket], own_process=True)
    await app.connect(sidecar, timeout=1)
    await app.get_or_load("a").finish(b"old")
    assert await hold_near(app, sidecar, "a") == b"old"

    sidecar.freeze()
    with fails("deadline_exceeded"):
        await app.invalidate("a")
    # No stamp has been raised, so only the client itself can have ended its copy.
    await share_one_load(app, "a", "(deadline_exceeded|unreachable)")
    sidecar.thaw()

    async def has_answered_a_probe():
        return (await app.stats())["connected"]

    await eventually(has_answered_a_probe)
    assert await app.get("a") is None
