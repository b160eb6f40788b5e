"""With no prefixes, the port says what caching them would give."""

import asyncio
import json
import re
from itertools import accumulate
from random import Random
from uuid import UUID

import pytest

from pannier_sidecar.cache.prefixes import Prefixes
from pannier_sidecar.redis_proxy.forecast import BUSIEST
from tests.cli.shell import call
from tests.support.resp import start_proxy

# For each prefix: its keys, and the share of its uses that are another pod's writes, and its own.
MIXES = {"products:": (3000, 0.02, 0), "sessions:": (400, 0.2, 0.1), "pages:": (20_000, 0, 0.01)}
BATCH = 40


async def play(sidecar, redis, connect, seed):
    random, client, other = (
        Random(seed),
        await connect(sidecar),
        await connect(redis, ("FLUSHALL",)),
    )
    for prefix, (count, theirs, ours) in MIXES.items():
        await other.pipeline(*[("SET", f"{prefix}{n}", bytes(200)) for n in range(count)])
        weights = list(accumulate(1 / (rank + 1) ** 0.8 for rank in range(count)))
        for _ in range(500):
            keys = [
                f"{prefix}{n}" for n in random.choices(range(count), cum_weights=weights, k=BATCH)
            ]
            await client.call("MGET", *keys[: BATCH // 2])
            await client.pipeline(*[("GET", key) for key in keys[BATCH // 2 :]])
            for writer, share in (other, theirs), (client, ours):
                written = [key for key in keys if random.random() < share]
                await writer.pipeline(*[("SET", key, bytes(200)) for key in written])


async def test_the_forecast_is_what_caching_then_gives(world, redis, connect):
    """There are more keys than the sample can hold."""
    shares, memory = [], []
    for cache in [], list(MIXES):
        sidecar = await start_proxy(world, redis, cache)
        await redis.client.config_resetstat()
        await play(sidecar, redis, connect, seed=1)
        shares.append([await sidecar.metric("cache_proxy_hit_ratio", prefix=p) for p in MIXES])
        memory.append(await sidecar.metric("cache_proxy_memory_bytes"))
    assert shares[0] == pytest.approx(shares[1], abs=0.03)
    assert 1 - await redis.calls("get") / (3 * 500 * BATCH) == pytest.approx(
        sum(shares[1]) / 3, abs=0.001
    )
    assert memory[0] == pytest.approx(await sidecar.metric("cache_l1_memory_bytes"), rel=0.25)


async def test_top_shows_the_busiest_prefixes(world, redis, connect):
    sidecar = await start_proxy(world, redis, ["users:"])
    client = await connect(sidecar)
    for prefix in "users:", "products:", "\x1b[2J:":
        for _ in range(4):
            await client.pipeline(*[("GET", f"{prefix}{n}") for n in range(50)])
    top = sidecar, "top", "--interval", "100ms", "--count", "1"
    text, facts = await asyncio.gather(call(*top), call(*top, "--json"))
    rows = {line.split()[0]: line.split()[3:] for line in text.stdout.decode().splitlines() if line}
    assert rows["users:"] == ["75.0%", "0.0", "cached"]
    assert rows["products:"] == ["75.0%", "0.0", "forecast"]
    assert b"\x1b" not in text.stdout
    assert json.loads(facts.stdout)["redis_proxy"]["prefixes"]["products:"]["hit_share"] == 0.75


async def test_labels_and_tracked_keys_are_bounded(world, redis, connect, monkeypatch):
    monkeypatch.setattr("pannier_sidecar.redis_proxy.forecast.MAX_SAMPLED_KEYS", 100)
    sidecar, random = await start_proxy(world, redis, []), Random(1)
    client = await connect(sidecar)
    for _ in range(40):
        words = [bytes(random.choices(b'abcdefgh"\\\n\xff', k=3)) for _ in range(500)]
        await client.call("MGET", *[b"%b:%d" % (word, random.randrange(99)) for word in words])
    lines = (await sidecar.ops("/metrics"))[1].split("\n")
    assert 0 < sum(line.startswith("cache_proxy_read_total") for line in lines) <= BUSIEST
    assert await sidecar.metric("cache_proxy_read_total") <= 20_000
    assert 0 < (await redis.client.info("stats"))["tracking_total_keys"] < 1000


async def test_no_id_stays_in_a_label(world, redis, connect):
    sidecar = await start_proxy(world, redis, [])
    client = await connect(sidecar)
    await client.call("MGET", "ada@example.com", "ada.lovelace@example.com")
    for user in range(30):
        for part in f"session:{UUID(int=user)}", f"user:{user}":
            await client.call("MGET", *[f"{part}:field{n}" for n in range(20)])
    labels = re.findall('prefix="(.*?)"', (await sidecar.ops("/metrics"))[1])
    assert set(labels) - {""} == {"session:", "user:"}
    assert await sidecar.metric("cache_proxy_read_total", prefix="user:") == 600


async def test_no_name_after_a_small_number_gets_into_a_label(world, redis, connect):
    sidecar = await start_proxy(world, redis, [])
    client = await connect(sidecar)
    await client.call("MGET", *[f"tenant:1:{name}:cart" for name in WORDS])
    labels = re.findall('prefix="(.*?)"', (await sidecar.ops("/metrics"))[1])
    assert set(labels) <= {"", "tenant:", "tenant:1:"}


# More kinds of key than may follow any other part than Django's version.
WORDS = [letter * 3 for letter in "abcdefghijklmnopqrstuvwxyz"]


@pytest.mark.parametrize(
    ("form", "prefixes"),
    [
        ("products:{n}", {"products:"}),
        ("products:{n}:price", {"products:"}),
        (
            ":1:views.decorators.cache.cache_page.{uuid}.en",
            {":1:views.decorators.cache.cache_page."},
        ),
        (":1:{word}:{n}", {f":1:{word}:" for word in WORDS}),
        ("shop:2:{word}:{n}", {f"shop:2:{word}:" for word in WORDS}),
        ("shop:2:user_{n}:{kind}", {"shop:2:"}),
        ("app:{kind}:{uuid}", {"app:users:", "app:orders:"}),
        ("views/{kind}/{n}-{uuid}", {"views/users/", "views/orders/"}),
        ("mail:ada{n}@example.com", {"mail:"}),
        ("{uuid}", {""}),
        ("{n}:name", {""}),
    ],
)
def test_a_prefix_ends_before_the_first_part_that_varies_widely(form, prefixes):
    random, learner = Random(1), Prefixes()
    found = [
        learner.of(
            form.format(
                n=random.randrange(10_000),
                uuid=UUID(int=random.getrandbits(128)),
                kind=random.choice(["users", "orders"]),
                word=random.choice(WORDS),
            )
        )
        for _ in range(2000)
    ]
    assert set(found[500:]) == prefixes
