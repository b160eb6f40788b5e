"""One namespace holds pages of 5 MB, with one setting."""

import asyncio
import random

import pytest

import pannier
from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.config.settings import Settings

LIMIT = 5_000_000
PAGE = random.Random(1).randbytes(LIMIT)
LARGE = {"max_value_bytes": LIMIT}


async def test_a_page_is_set_filled_and_read_on_any_pod(world, redis, connect):
    namespaces = {"things": LARGE, "small": {}}
    pods = [await world.sidecar(redis, namespaces=namespaces) for _ in range(2)]
    pages, elsewhere = map(connect, pods)
    assert (await pages.set("set", PAGE, tags=[f"{n:01000}" for n in range(64)])).applied
    assert await pages.get_or_load("filled", lambda key: PAGE) == PAGE
    await pages.get_or_load_many(["one", "two"], lambda keys: dict.fromkeys(keys, PAGE))
    keys = ["set", "filled", "one", "two"]
    assert await elsewhere.get_many(keys) == dict.fromkeys(keys, PAGE)
    assert await elsewhere.get("set") == PAGE

    with pytest.raises(pannier.LimitExceeded, match=str(LIMIT)):
        await pages.set("set", PAGE + b"!")
    with pytest.raises(pannier.LimitExceeded, match="max_value_bytes"):
        await connect(pods[0], name="small").set("set", PAGE)
    description = await pods[0].stub.Describe(pb.DescribeRequest())
    assert description.max_value_bytes == {"things": LIMIT, "small": 1 << 20}


async def test_many_workers_set_and_read_pages_at_once(world, redis, connect):
    pod = await world.sidecar_process(redis, None, LARGE)
    workers = {str(number): connect(pod) for number in range(16)}
    results = await asyncio.gather(*(pages.set(key, PAGE) for key, pages in workers.items()))
    assert all(result.applied for result in results)
    assert set(await asyncio.gather(*(pages.get(key) for key, pages in workers.items()))) == {PAGE}


async def test_a_page_from_an_origin_is_cached(world, origin, connect):
    origin.put("page", PAGE)
    pages = connect(await world.sidecar(None, origin, LARGE), near_cache_bytes=0)
    replies = [await pages.read("page"), await pages.read("page")]
    assert [(reply.value == PAGE, reply.tier) for reply in replies] == [
        (True, "origin"),
        (True, "l1"),
    ]


def test_a_message_limit_that_was_given_does_not_grow():
    with pytest.raises(ValueError, match=r"namespaces\.pages\.max_value_bytes: does not fit"):
        Settings(limits={"max_message_bytes": "4MiB"}, namespaces={"pages": LARGE})
