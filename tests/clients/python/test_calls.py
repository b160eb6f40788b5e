import asyncio
import pickle
import random
import ssl
import subprocess
from contextlib import AsyncExitStack, aclosing

import pydantic
import pytest

import pannier
from pannier import codecs
from pannier.v1 import cache_pb2 as pb
from tests.clients.python.support import LONG_REUSE, hold_near
from tests.support.waiting import free_port


@pytest.mark.parametrize("transport", ["nghttp2", "grpcio"])
@pytest.mark.parametrize("socket", ["tcp", "unix"])
async def test_values_go_in_and_out(world, connect, transport, socket):
    listen = f"unix://{world.folder}/s" if socket == "unix" else f"127.0.0.1:{free_port()}"
    things = connect(await world.sidecar(listen=[listen], transport=transport))
    values = {"empty": b"", "é /\n": b"small", "large": random.Random(1).randbytes(1 << 20)}
    for key, value in values.items():
        assert (await things.set(key, value)).applied
        assert await things.get(key) == value
    assert await things.get_many([*values, "absent", "empty"]) == values
    assert (await things.invalidate("empty", "large")).consistency_token
    assert await things.get_many(values) == {"é /\n": b"small"}
    assert await things.get("large") is None


@pytest.mark.parametrize("transport", ["nghttp2", "grpcio"])
async def test_tls_and_a_token(world, connect, transport):
    cert, key, token = world.folder / "cert", world.folder / "key", "t" * 32
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    files = {"cert_file": cert, "key_file": key}
    sidecar = await world.sidecar(tls=files, token=token, transport=transport)
    tls, value = ssl.create_default_context(cafile=cert), random.Random(1).randbytes(1 << 20)
    things = connect(sidecar, token=token, tls=tls)
    await things.set("a", value)
    assert await things.get("a") == value
    with pytest.raises(pannier.InvalidRequest, match="token"):
        await connect(sidecar, tls=tls).get("a")
    with pytest.raises(pannier.Unreachable, match="CERTIFICATE_VERIFY_FAILED"):
        await connect(sidecar, tls=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), connect_wait=0).get("a")


async def test_the_full_reply(world, origin, redis, connect):
    origin.put("a", b"one", version=7)
    first, second = [connect(await world.sidecar(redis, origin, **LONG_REUSE)) for _ in "ab"]
    assert await first.read("a") == pannier.Reply(b"one", "found", "origin", False, 7)
    assert await first.read("a") == pannier.Reply(b"one", "found", "near", False, 7)
    assert (await first.read("a", no_admit=True)).tier == "l1"
    replies = await first.read_many(["a", "b"])
    assert [(r.outcome, r.tier) for r in replies.values()] == [
        ("found", "near"),
        ("not_found", "origin"),
    ]
    await hold_near(second, "a")
    origin.put("a", b"two")
    token = (await first.invalidate("a")).consistency_token
    assert await second.get("a", consistency_token=token) == b"two"


async def test_statuses_become_a_few_exceptions(world, origin, connect):
    sidecar = await world.sidecar(origin=origin)
    things = connect(sidecar)
    with pytest.raises(pannier.InvalidRequest, match="unknown namespace 'nö'; known: things"):
        await connect(sidecar, name="nö").get("a")
    with pytest.raises(pannier.InvalidRequest, match="max_key_bytes"):
        await things.get("k" * 2000)
    with pytest.raises(pannier.InvalidRequest, match="nothing to invalidate"):
        await things.invalidate()
    for size in (2 << 20, 8 << 20):
        with pytest.raises(pannier.LimitExceeded, match=r"'a'.*too large"):
            await things.set("a", bytes(size))
    gate = origin.hold("slow")
    with pytest.raises(pannier.DeadlineExceeded):
        await things.get("slow", timeout=0.5)
    gate.open()
    assert await things.get("slow") is None


async def test_a_failed_key_raises_with_the_partial_result(world, origin, connect):
    things = connect(await world.sidecar(origin=origin))
    origin.put("good", b"value")
    await things.get("good")
    origin.status = 500
    with pytest.raises(pannier.PartialResult, match="'bad'") as raised:
        await things.get_many(["good", "bad"])
    error = pickle.loads(pickle.dumps(raised.value))
    assert error.found == {"good": b"value"}
    assert type(error.failures["bad"]) is pannier.Unavailable


@pytest.mark.parametrize("seed", range(3))
async def test_long_lists_are_split_to_fit_the_limits(world, connect, seed):
    rng = random.Random(seed)
    limits = {"max_keys_per_call": rng.randint(5, 40), "max_message_bytes": 8192}
    things = connect(await world.sidecar(limits=limits), near_cache_bytes=seed << 20)
    values = {
        f"{n}{'é' * rng.randrange(400)}": rng.randbytes(rng.randrange(3000)) for n in range(90)
    }
    loaded = []

    def load(keys):
        loaded.extend(keys)
        return {key: values[key] for key in keys}

    assert await things.get_or_load_many(values, load) == values
    assert await things.get_or_load_many(values, load) == values
    assert sorted(loaded) == sorted(values)
    assert await things.get_many(values) == values
    assert (await things.prewarm(values)).loaded == len(values)
    await things.invalidate(values, tags=["a", "b"], min_versions=dict.fromkeys(values, 2**60))
    assert await things.get_many(values) == {}


@pytest.mark.parametrize("want_reuse", [False, True])
async def test_a_full_reply_stays_within_the_limit_and_keeps_what_fits(world, want_reuse):
    sidecar, rng = await world.sidecar(limits={"max_message_bytes": 8192}), random.Random(4)
    values = {str(n): rng.randbytes(rng.choice([0, 100, 3000])) for n in range(12)}
    for key, value in values.items():
        await sidecar.call("Set", key=key, record=pb.CacheRecord(value=value))
    repeats = [max(values, key=lambda key: len(values[key]))] * 6 + ["missing"]
    for keys in [repeats, *(rng.choices([*values, "missing"], k=n) for n in range(1, 50))]:
        reply = await sidecar.call("GetMany", keys=keys, want_reuse=want_reuse)
        assert reply.ByteSize() <= 8192
        assert reply.results[0].outcome != pb.OUTCOME_FAILED
        for key, result in zip(keys, reply.results, strict=True):
            assert result.value == values.get(key, b"") or result.failure.did_not_fit


@pytest.mark.parametrize("greeting", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"])
async def test_something_else_at_the_address_is_no_sidecar(connect, greeting):
    def hang_up(reader, writer):
        writer.write(greeting)
        writer.close()

    async with await asyncio.start_server(hang_up, "127.0.0.1", 0) as server:
        things = connect(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", connect_wait=0.05)
        with pytest.raises(pannier.Unreachable):
            await things.invalidate("a")
        assert await things.get_or_load("a", lambda key: b"loaded") == b"loaded"


async def test_prewarm_reports_progress(world, origin, connect):
    origin.put("a", b"one")
    reports = []
    things = connect(await world.sidecar(origin=origin))
    totals = await things.prewarm(["a", "b"], on_progress=reports.append)
    assert totals == reports[-1] == pannier.Progress(2, 1, 1, {})


async def test_an_invalidation_never_pretends(world, redis, connect):
    with pytest.raises(pannier.Unreachable, match="no sidecar answers at 127"):
        await connect(f"127.0.0.1:{free_port()}", connect_wait=0.02).invalidate("a")
    things = connect(await world.sidecar({"url": redis.url, "timeout": 0.5}))
    await redis.close()
    with pytest.raises(pannier.Unavailable):
        await things.invalidate("a")


class User(pydantic.BaseModel):
    names: list[str] = pydantic.Field(alias="Names")


@pytest.mark.parametrize(
    ("codec", "make", "spoil"),
    [
        (codecs.TEXT, lambda: "é", lambda value: None),
        (codecs.JSON, lambda: {"a": [1]}, lambda value: value["a"].clear()),
        (codecs.pydantic(User), lambda: User(Names=["a"]), lambda value: value.names.clear()),
        (codecs.protobuf(pb.Failure), lambda: pb.Failure(code=3), lambda value: value.Clear()),
    ],
)
async def test_callers_never_share_an_object(world, connect, codec, make, spoil):
    things = connect(await world.sidecar(**LONG_REUSE), codec)
    for _ in range(4):
        value = await things.get_or_load("a", lambda key: make())
        assert value == make()
        spoil(value)
    assert await hold_near(things, "a") == make()
    with pytest.raises(pannier.CodecError):
        await things.set("a", object())


async def test_a_value_of_another_codec_fails_only_its_key(world, connect):
    sidecar = await world.sidecar()
    raw, things = connect(sidecar), connect(sidecar, codecs.JSON)
    await raw.set("good", b"1")
    await raw.set("bad", b"{")
    with pytest.raises(pannier.CodecError):
        await raw.set("number", 3)
    with pytest.raises(pannier.PartialResult) as raised:
        await things.get_many(["good", "bad"])
    assert (raised.value.found, list(raised.value.failures)) == ({"good": 1}, ["bad"])


# So that one turn's invalidations can outgrow a watcher's backlog.
LONG_KEYS = {"max_key_bytes": 10_000}


async def test_watch_says_what_it_missed_across_a_restart(world, connect):
    listen = [f"unix://{world.folder}/s"]
    sidecar = await world.sidecar(listen=listen, shutdown_grace=100, limits=LONG_KEYS)
    async with aclosing(connect(sidecar).watch()) as changes:
        assert (await anext(changes)).missed
        await sidecar.invalidate("a", tags=["t"])
        assert await anext(changes) == pannier.Change(("a",), ("t",), False, False)
        await sidecar.invalidate(*(f"{n:010000}" for n in range(200)))
        assert await anext(changes) == pannier.Change((), (), False, True)
        await asyncio.wait_for(sidecar.stop(), 30)
        assert (await anext(changes)).missed
        sidecar = await world.sidecar(listen=listen)
        assert (await anext(changes)).missed
        await sidecar.invalidate(all=True)
        assert (await anext(changes)).all


@pytest.mark.parametrize(("watchers", "is_missed"), [(1, False), (20, True)])
async def test_watchers_share_one_bound_on_their_backlogs(world, connect, watchers, is_missed):
    sidecar = await world.sidecar(limits=LONG_KEYS)
    things = connect(sidecar)
    async with AsyncExitStack() as stack:
        for _ in range(watchers):
            changes = await stack.enter_async_context(aclosing(things.watch()))
            assert (await anext(changes)).missed
        await sidecar.invalidate(*(f"{n:010000}" for n in range(90)))
        assert (await anext(changes)).missed == is_missed
    assert bool(await sidecar.metric("cache_shed_total", cause="watch_backlog")) == is_missed


@pytest.mark.parametrize("address", ["7420", "http://127.0.0.1:7420", "unix://", "host:99999"])
def test_a_bad_address_is_named(address):
    with pytest.raises(ValueError, match="host:port or unix"):
        pannier.Client(address)


async def test_set_many_takes_records_and_fails_only_its_bad_keys(world, connect):
    sidecar = await world.sidecar(limits={"max_message_bytes": 8192, "max_value_bytes": 4000})
    things = connect(sidecar, pannier.codecs.TEXT)
    good = {"a": "a" * 3000, "b": "b" * 3000, "c": pannier.Record("c" * 3000, ["c"], version=7)}
    bad = {"": "no key", "huge": "h" * 9000, "number": 1}
    with pytest.raises(pannier.PartialResult) as partial:
        await things.set_many(bad | good, tags=["all"])
    assert {key: result.applied for key, result in partial.value.found.items()} == dict.fromkeys(
        good, True
    )
    assert {key: type(error) for key, error in partial.value.failures.items()} == {
        "": pannier.InvalidRequest,
        "huge": pannier.LimitExceeded,
        "number": pannier.CodecError,
    }
    stats = things.client.stats()
    assert (stats.errors, stats.kept_invalidations, (await things.read("c")).version) == (1, 0, 7)
    await things.invalidate(tags=["c"])
    assert list(await things.get_many(good)) == ["a", "b"]
    with pytest.raises(pannier.InvalidRequest):
        await connect(sidecar, name="unknown").set_many({"a": b"", "b": b""})
