"""A write-behind queue that 0.1.0 filled, opened by this version."""

import json

from tests.cli.shell import PANNIER, run
from tests.write_behind.conftest import ledger, redis
from tests.write_behind.support import behind, drained, put

__all__ = ["ledger", "redis"]


async def test_waiting_claimed_and_dead_writes_all_reach_the_origin(
    world, redis, ledger, first_release
):
    origin, namespace = ledger.settings(timeout=60), behind(claim_ttl=0.5)
    old = await world.sidecar_process(
        redis, origin, namespace, launch={"env": first_release.environment()}
    )
    ledger.refused_values.add(b"refused")
    await put(old, "dead", b"refused", version=3, tags=["é"])
    await old.reaches("cache_write_behind_dead_letters", 1)
    gate = ledger.hold("claimed")
    await put(old, "claimed", b"under way")
    await gate.reached.wait()
    ledger.status = 503
    waiting = {f"k/{n} é": bytes([n]) * n * 100 for n in range(50)}
    for key, value in waiting.items():
        await put(old, key, b"replaced")
        await put(old, key, value)
    old.kill()

    new = await world.sidecar_process(redis, origin | {"keeps_encoded_slashes": True}, namespace)
    assert {key: await new.value(key) for key in waiting} == waiting
    dead_letters = *PANNIER, "dead-letters"
    shown = json.loads((await run(*dead_letters, "show", "-c", new.config_file, "dead")).stdout)
    assert (shown["version"], shown["tags"]) == (3, ["é"])

    ledger.status = None
    ledger.refused_values.clear()
    await run(*dead_letters, "retry", "-c", new.config_file, "--all")
    await drained(redis)
    everything = waiting | {"claimed": b"under way", "dead": b"refused"}
    assert {key: ledger.value(key) for key in everything} == everything
