import asyncio
import random

from tests.clients.every_language.application import fails, hold_near
from tests.ops.support import inspect

MAX_VALUE_BYTES = 1 << 20
ODD_KEYS = [
    *[" ", "a b", "a/b?c#d%2F", "{tag}", "a\r\nb", "nul\0", '"\\', "__proto__", "constructor"],
    *["\u00e9", "e\u0301", "\u65e5\u672c", "\U0001f6b2", "\u2028", "k" * 1024, "\u00e9" * 512],
]


async def test_odd_keys_stay_apart(pod, app, other_app):
    values = {key: str(index).encode() for index, key in enumerate(ODD_KEYS)}
    await asyncio.gather(*(app.set(key, value) for key, value in values.items()))
    assert await other_app.get_many([*values, "absent", " "]) == (values, {})
    assert await asyncio.gather(*map(app.get, values)) == list(values.values())
    await other_app.invalidate(*values)
    assert await app.get_many(ODD_KEYS) == ({}, {})


async def test_an_empty_value_is_not_a_miss(pod, app):
    assert await app.get("a") is None
    await app.set("a", b"")
    assert await hold_near(app, pod, "a") == b""
    assert await app.get_many(["a", "b"]) == ({"a": b""}, {})
    assert await app.get_or_load("b").finish(b"") == b""
    assert await app.get_or_load("b").finish(b"again") == b""


async def test_large_values_come_back_whole_even_if_one_reply_cannot_hold_them(pod, app, other_app):
    values = {str(n): random.Random(n).randbytes(MAX_VALUE_BYTES) for n in range(5)}
    for key, value in values.items():
        await app.set(key, value)
    assert await app.get("0") == values["0"]
    assert await other_app.get_many(list(values)) == (values, {})


async def test_a_namespace_may_allow_larger_values_than_grpc_does(start, app, other_app):
    sidecar = await start(namespace={"max_value_bytes": "5MiB"})
    await app.connect(sidecar)
    await other_app.connect(sidecar)
    value = random.Random(0).randbytes(5 << 20)
    await app.set("set", value)
    assert await app.get_or_load("loaded").finish(value) == value
    assert await other_app.get("loaded") == value
    assert await app.get_many(["set", "loaded"]) == ({"set": value, "loaded": value}, {})
    with fails("limit_exceeded"):
        await app.set("set", value + b"!")


async def test_a_load_that_is_too_large_to_send_is_returned_and_reported(pod, app):
    value = bytes(5 << 20)
    assert await app.get_or_load("a").finish(value) == value
    assert "CAUSE_TOO_LARGE" in str(await inspect(pod, "a"))
    assert await app.get_or_load("a").finish(b"small") == b"small"


async def test_the_address_off_caches_nothing_and_fails_no_call(app):
    await app.connect("off")
    await app.set("a", b"value")
    assert await app.get("a") is None
    assert await app.get_many(["a"]) == ({}, {})
    for value in (b"first", b"second"):
        assert await app.get_or_load("a").finish(value) == value
    await app.invalidate("a", tags=["t"], wait_for_fleet=True)
    assert await app.prewarm(["a"]) == (0, 0, 0)


async def test_a_value_past_the_limit_is_refused_by_set_and_returned_by_a_load(start, app):
    await app.connect(await start(limits={"max_value_bytes": 100}))
    with fails("limit_exceeded"):
        await app.set("a", bytes(101))
    assert await app.get_or_load("a").finish(bytes(101)) == bytes(101)
    assert await app.get_or_load("a").finish(b"small") == b"small"


async def test_long_lists_are_split_to_fit_the_sidecars_limits(start, origin, app):
    await app.connect(await start(origin=origin, limits={"max_keys_per_call": 4}))
    keys = [str(n) for n in range(10)]
    for key in keys[1:]:
        origin.put(key, b"old")
    assert await app.prewarm(keys) == (9, 1, 0)
    for key in keys:
        origin.put(key, b"new")
    assert await app.get_many(keys) == (dict.fromkeys(keys[1:], b"old"), {})
    await app.invalidate(*keys, tags=["a", "b", "c"])
    assert await app.get_many(keys) == (dict.fromkeys(keys, b"new"), {})


async def test_a_bad_request_is_invalid_and_harms_no_other(pod, app):
    bad = [
        app.get(""),
        app.get("k" * 1025),
        app.get("a", namespace="unknown"),
        app.get_or_load("a", namespace="unknown").finish(b"loaded"),
        app.set("", b"value"),
        app.invalidate("k" * 1025),
    ]
    assert await app.get("a") is None
    for call in bad:
        with fails("invalid_request"):
            await call
    assert await app.get("a") is None


async def test_an_origins_failure_is_unavailable_and_fails_only_its_keys(start, origin, app):
    await app.connect(await start(origin=origin))
    origin.put("a", b"cached")
    assert await app.get("a") == b"cached"
    origin.status = 503
    with fails("unavailable"):
        await app.get("b")
    assert await app.get_many(["a", "c"]) == ({"a": b"cached"}, {"c": "unavailable"})
    assert await app.prewarm(["d"]) == (0, 0, 1)


async def test_a_slow_miss_delays_no_other_read_and_can_be_cancelled(start, origin, app):
    await app.connect(await start(origin=origin))
    origin.put("slow", b"slow")
    origin.put("quick", b"quick")
    gate = origin.hold("slow")
    cancelled, patient = app.get("slow"), app.get("slow")
    await gate.reached.wait()
    assert await app.get("quick") == b"quick"
    with fails("cancelled"):
        await cancelled.cancel()
    gate.open()
    assert await patient == b"slow"
    assert origin.loads["slow"] == 1
