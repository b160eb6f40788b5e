"""An outbox that 0.1.0 set up and drained, through a deploy that adds tags to its table."""

import subprocess
import sys

import pytest

from tests.postgres.test_outbox import DRAINING, FOREVER, QUERY, is_empty
from tests.support.postgres import postgres, postgres_server
from tests.support.waiting import eventually

__all__ = ["postgres", "postgres_server"]

TAGGED = QUERY.replace("AS value", "AS value, ARRAY['shelf:' || shelf] AS tags")
BEFORE = {"tables": {"things": "id"}, "poll_interval": 0.1}
AFTER = BEFORE | {"tables": {"things": {"keys": ["{id}"], "tags": ["shelf:{shelf}"]}}}


@pytest.mark.parametrize("adds_tags", [False, True])
async def test_no_change_is_lost_before_during_or_after_the_deploy(
    world, postgres, redis, first_release, adds_tags
):
    await postgres.execute(
        "CREATE TABLE things (id text PRIMARY KEY, body text, shelf int);"
        "INSERT INTO things VALUES ('a', 'old', 1), ('b', 'old', 1)"
    )
    origin, env = postgres.settings(TAGGED), first_release.environment()

    async def start_released():
        namespace = {"outbox": BEFORE, **FOREVER}
        return await world.sidecar_process(redis, origin, namespace, launch={"env": env})

    async def change(body, pods):
        await postgres.execute("UPDATE things SET body = $1 WHERE id = 'a'", body)
        for pod in pods:
            await pod.serves("a", body.encode())

    old = await start_released()
    setup = [sys.executable, "-m", "pannier_sidecar", "postgres", "setup", "-c", old.config_file]
    released_sql = subprocess.check_output(setup, env=env, text=True)
    await postgres.execute(released_sql)
    await old.reaches(DRAINING, 1)
    await change("drained", [old])

    old.freeze()
    await change("waiting", [])
    waiting = await postgres.fetch("SELECT * FROM pannier_outbox.changes")
    if adds_tags:
        await postgres.set_up_outbox(AFTER)
    assert waiting == await postgres.fetch("SELECT * FROM pannier_outbox.changes") != []
    new = await world.sidecar(redis, origin, {"outbox": AFTER if adds_tags else BEFORE, **FOREVER})
    await new.serves("a", b"waiting")
    if adds_tags:
        # A new feed begins by invalidating everything, which would cover the next change's tag.
        await new.reaches(DRAINING, 1)

    old.thaw()
    await change("mixed", [old, new])
    await eventually(lambda: is_empty(postgres))
    await old.joined()
    assert await old.value("b") == b"old"
    await change("mixed again", [old, new])
    if adds_tags:
        await new.reaches("cache_outbox_tags_total", 2)

    # A rollback runs the released SQL again.
    await new.stop()
    await postgres.execute(released_sql)
    await change("rolled back", [old])
