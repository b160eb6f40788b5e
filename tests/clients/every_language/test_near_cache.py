import os
import shutil
from pathlib import Path

import pytest

from tests.clients.every_language.application import hold_near

NO_HOLD_OFF = {"set_hold_off": 0}


async def test_a_write_by_another_process_on_the_pod_is_read_at_once(pod, app, other_app):
    for value in (b"first", b"second"):
        await other_app.set("a", value)
        assert await app.get("a") == value
        assert await hold_near(app, pod, "a") == value


async def test_each_kind_of_invalidation_by_another_process_ends_a_copy(pod, app, other_app):
    for keys, options in [(["a"], {}), ([], {"tags": ["t"]}), ([], {"all": True})]:
        assert await app.get_or_load("a", tags=["t"]).finish(b"value") == b"value"
        assert await hold_near(app, pod, "a") == b"value"
        await other_app.invalidate(*keys, **options)
        assert await app.get_many(["a"]) == ({}, {})
        assert await app.get("a") is None


async def test_a_purge_from_another_pod_ends_a_copy(start, redis, app, other_app):
    # A purge on a new Redis lasts this long, since the list of members may be short.
    here, there = [await start(redis, max_invalidation_delay=1) for _ in range(2)]
    await app.connect(here)
    await other_app.connect(there)
    await app.get_or_load("a").finish(b"old")
    assert await hold_near(app, here, "a") == b"old"
    await other_app.invalidate("a", wait_for_fleet=True)
    assert await app.get_or_load("a").finish(b"new") == b"new"


async def test_near_hits_reach_the_sidecars_metrics(pod, app):
    async def hits():
        return sum([await pod.metric(f"cache_{tier}_hit_total") for tier in ("near", "l1")])

    await app.set("a", b"value")
    await app.set("b", b"value")
    for key in "ab" * 30:
        await app.get(key)
    await app.invalidate("a")
    await app.get("a")
    assert await pod.metric("cache_near_hit_total") >= 20
    # Closing the client reports the hits that no later read did.
    await app.connect(pod)
    assert await hits() == 60


def replace_with_a_copy(path):
    Path(shutil.copy(path, f"{path}.new")).replace(path)


def delete_with_its_socket(path):
    for each in path.parent.glob(f"{path.name}*"):
        each.unlink()


DAMAGE = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut short": lambda path: os.truncate(path, 5000),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "replaced": replace_with_a_copy,
    "deleted": delete_with_its_socket,
}


@pytest.fixture
def stamp_file(socket):
    return Path(socket.removeprefix("unix://") + ".stamps")


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_stamp_file_ends_no_process_and_keeps_no_old_value(
    start, socket, stamp_file, app, other_app, damage
):
    sidecar = await start(namespace=NO_HOLD_OFF, listen=[socket], own_process=True)
    await app.connect(sidecar)
    await app.set("a", b"old")
    assert await hold_near(app, sidecar, "a") == b"old"

    DAMAGE[damage](stamp_file)
    assert await app.get("a") == b"old"
    await sidecar.invalidate("a")
    assert await app.get("a") is None

    await other_app.connect(sidecar)
    for value in (b"new", b"newer"):
        await other_app.set("a", value)
        for each in (app, other_app):
            assert await each.get("a") == value
            assert await hold_near(each, sidecar, "a") == value


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_killed_sidecars_copies_end_whatever_became_of_its_file(
    start, socket, stamp_file, app, damage
):
    sidecar = await start(namespace=NO_HOLD_OFF, listen=[socket], own_process=True)
    await app.connect(sidecar)
    await app.set("a", b"old")
    assert await hold_near(app, sidecar, "a") == b"old"

    sidecar.kill()
    DAMAGE[damage](stamp_file)
    successor = await start(namespace=NO_HOLD_OFF, listen=[socket])
    await successor.invalidate("a")
    assert await app.get("a") is None
    await app.set("a", b"new")
    assert await hold_near(app, successor, "a") == b"new"
