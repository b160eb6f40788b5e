"""`pannier top` explains a fall in the hit rate."""

import asyncio
import json
import random
import uuid
from base64 import urlsafe_b64encode

import pytest

from pannier_sidecar.rpc import key_stats
from tests.cli.shell import call
from tests.support.sidecar import NAMESPACE

HOSTILE = "page\x1b[2J"
TOO_LARGE = {"code": 8}


async def top(sidecar, *options):
    result = await call(sidecar, "top", "--interval", "10ms", *options)
    assert result.returncode == 0, result.stderr
    return result.stdout.decode()


async def traffic(sidecar, *options):
    return json.loads(await top(sidecar, "--json", *options))["namespaces"][NAMESPACE]


async def prefixes(sidecar, *options):
    return {row["prefix"]: row for row in (await traffic(sidecar, *options))["prefixes"]}


async def test_misses_loads_and_memory_are_shown_by_prefix(world, redis):
    sidecar = await world.sidecar(redis)
    for number in range(40):
        key = f":1:price:{number}"
        lease = (await sidecar.get(key, want_lease=True)).lease
        await sidecar.call("Fill", key=key, lease=lease, record={"value": bytes(1000)})
        await sidecar.get(f":1:banner:{HOSTILE}")
        await sidecar.get(f":1:banner:{HOSTILE}")
        await sidecar.call("Set", key=f":1:stock:{number}", record={"value": b"1"})
        for _ in ("from Redis", "from L1"):
            await sidecar.get(f":1:stock:{number}")

    rows = await prefixes(sidecar)
    assert list(rows) == [":1:banner:", ":1:price:", ":1:stock:"]
    banner, price, stock = rows.values()
    assert banner["misses_per_second"] == pytest.approx(2 * price["misses_per_second"])
    assert [row["misses_per_key"] for row in rows.values()] == [80, 1, 0]
    assert [row["loads_per_second"] > 0 for row in rows.values()] == [False, True, False]
    assert [row["sets_per_second"] > 0 for row in rows.values()] == [False, False, True]
    assert [row["entries"] for row in rows.values()] == [0, 40, 40]
    assert price["missed_keys"] == [":1:price:39", ":1:price:38"]
    l1_bytes = json.loads(await top(sidecar, "--json"))["l1_bytes"]
    assert price["memory_bytes"] + stock["memory_bytes"] == l1_bytes
    assert price["memory_bytes"] > 40_000 > stock["memory_bytes"]

    screen = await top(sidecar)
    assert r":1:banner:page\x1b[2J" in screen
    assert HOSTILE not in screen
    assert list(await prefixes(sidecar, "--prefixes", "1")) == [":1:banner:", ":1:price:"]
    assert await prefixes(sidecar, "--prefixes", "0") == {}


async def test_a_large_l1_is_sampled_and_only_the_latest_misses_count(world):
    sidecar = await world.sidecar()
    await sidecar.get("forgotten:1")
    for thousand in range(6):
        keys = [f"{'rare' if n % 4 == 0 else 'usual'}:{thousand}-{n}" for n in range(1000)]
        await sidecar.get_many(keys)
        await sidecar.call("SetMany", sets=[{"key": k, "record": {"value": b"1"}} for k in keys])
    rows = await prefixes(sidecar)
    assert list(rows) == ["usual:", "rare:"]
    # The margin is over six standard deviations.
    assert [row["entries"] for row in rows.values()] == pytest.approx([4500, 1500], abs=400)


async def test_slow_grouping_is_not_repeated_for_each_screen(world, monkeypatch):
    sidecar, by_prefix, calls = await world.sidecar(), key_stats.by_prefix, []
    await sidecar.get("price:1")

    async def slowly(*arguments):
        calls.append(await asyncio.sleep(0.3))
        return await by_prefix(*arguments)

    monkeypatch.setattr(key_stats, "by_prefix", slowly)
    assert (await top(sidecar, "--count", "3")).count("  price:1\n") == 3
    assert len(calls) == 1


async def test_values_that_are_too_large_are_named_whoever_found_them(world, origin):
    origin.put("loaded", bytes(101))
    sidecar = await world.sidecar(None, origin, limits={"max_value_bytes": 100})
    assert "too large" not in await top(sidecar)
    await sidecar.get("loaded")
    for _ in range(3):
        await sidecar.call("Fill", key=HOSTILE, failure=TOO_LARGE, value_bytes=5000)
    await sidecar.call("Fill", key="unsized", failure=TOO_LARGE)

    values = (await traffic(sidecar))["too_large_values"]
    sizes = [(value["key"], value["value_bytes"]) for value in values]
    assert sizes == [("unsized", 0), (HOSTILE, 5000), ("loaded", 101)]
    screen = await top(sidecar)
    assert "max_value_bytes is 100" in screen
    assert "5,000 bytes" in screen
    assert HOSTILE not in screen
    assert await sidecar.metric("cache_not_cached_total", reason="max_value_bytes") == 5


@pytest.mark.parametrize("engine", ["cache", "cached_db"])
async def test_no_session_id_is_shown(world, engine):
    sidecar, start = await world.sidecar(), f":1:django.contrib.sessions.{engine}"
    await sidecar.get(key := f"{start}k3y0fas3ss10n")
    await sidecar.call("Fill", key=key, failure=TOO_LARGE)
    await sidecar.call("Set", key=key, record={"value": b"1"})
    await sidecar.get(key)
    its = await traffic(sidecar)
    too_large = [value["key"] for value in its["too_large_values"]]
    assert its["hot_keys"] == its["prefixes"][0]["missed_keys"] == too_large == [f"{start}..."]
    assert "k3y" not in await top(sidecar)


@pytest.mark.parametrize(
    ("key", "shown"),
    [
        ("sessions:Xk3v9QpL_a7TzR2mW-e8YhN4cB6uJ0sD", "sessions:Xk3v9QpL..."),
        ("sessions::3f2b8c1e-7a4d-4e9b-b5c6-0d1e2f3a4b5c", "sessions::3f2b8c1e..."),
        ("api_key_9f86d081884c7d659a2feaa0c55ad015:plan", "api_key_9f86d081...:plan"),
        ("a:9f86d081884c7d659a2f:b:1b4f0e9851971998e732", "a:9f86d081...:b:1b4f0e98..."),
        ("sess:Xk3v9QpL+a7TzR2mW/e8YhN4cB6uJ0sD", "sess:Xk3v9QpL..."),
        ("/orders/3f2b8c1e-7a4d-4e9b-b5c6-0d1e2f3a4b5c", "/orders/3f2b8c1e..."),
        ("product_details_12345678_page_2", None),
        ("recommendedProductsForUser:12345678901234567890123", None),
        ("/blog/10-things-to-know-about-http2-in-2027", None),
    ],
)
async def test_a_random_id_is_cut_short_and_words_and_numbers_are_not(world, key, shown):
    sidecar = await world.sidecar()
    await sidecar.get(key)
    await sidecar.call("Set", key=key, record={"value": b"1"})
    await sidecar.get(key)
    its = await traffic(sidecar)
    assert its["hot_keys"] == its["prefixes"][0]["missed_keys"] == [shown or key]


def test_the_usual_kinds_of_random_id_are_cut_short():
    rng = random.Random(1)
    for _ in range(300):
        raw = rng.randbytes(24)
        for each in (urlsafe_b64encode(raw).decode(), raw[:16].hex(), uuid.UUID(bytes=raw[:16])):
            assert str(each)[-12:] not in key_stats.shown(f"sess:{each}")
