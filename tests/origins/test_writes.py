import asyncio
import contextvars
from contextlib import contextmanager

import grpc
import pytest
from aiohttp import web

from pannier.v1.cache_pb2 import CacheRecord, Failure
from pannier.v1.origin_pb2 import LoadResponse, StoreResponse
from pannier_sidecar.cache import spans
from pannier_sidecar.cache.model import Code, Record
from tests.origins.checks import failure_of, load
from tests.support.waiting import eventually

Status = grpc.StatusCode


def records(count, size=1):
    return {f"k{number}": Record(b"v" * size) for number in range(count)}


@pytest.fixture
def over_http(gateway_to, serve_http):
    async def over_http(handler, **more):
        url = await serve_http(handler) + "/{key}"
        return gateway_to(**{"type": "http", "url": url, "writable": True, **more})

    return over_http


@pytest.fixture
def over_grpc(gateway_to, serve_grpc):
    async def over_grpc(store, load=None, **more):
        target = await serve_grpc(load, store=store)
        return gateway_to(type="grpc", target=target, writable=True, **more)

    return over_grpc


async def test_a_put_carries_the_record_and_returns_the_origins_version(over_http):
    seen = []

    async def handler(request):
        seen.append((request.method, request.raw_path, await request.read(), request.headers))
        return web.Response(status=201, text="made", headers={"Pannier-Version": "8"})

    gateway = await over_http(
        handler, keeps_encoded_slashes=True, headers={"Content-Type": "application/json"}
    )
    assert await gateway.write("a/b?", Record(b"{}", 7, ("red", "grün"))) == (8, None)
    ((method, path, body, headers),) = seen
    assert (method, path, body) == ("PUT", "/a%2Fb%3F", b"{}")
    assert (headers["Pannier-Version"], headers["Cache-Tag"]) == ("7", "red,grün")
    assert headers.getall("Content-Type") == ["application/json"]


async def test_a_refusal_is_told_from_an_unknown_outcome(over_http):
    async def handler(request):
        return web.Response(status=int(request.path[1:]))

    expected = {
        "204": (0, None),
        "400": Code.INVALID_ARGUMENT,
        "413": Code.INVALID_ARGUMENT,
        "405": Code.FAILED_PRECONDITION,
        "409": Code.FAILED_PRECONDITION,
        "429": Code.RESOURCE_EXHAUSTED,
        "401": Code.PERMISSION_DENIED,
        "403": Code.FAILED_PRECONDITION,
        **dict.fromkeys(("202", "307", "500", "503"), Code.UNAVAILABLE),
    }
    results = await (await over_http(handler)).write_many(dict.fromkeys(expected, Record(b"")))
    assert {key: getattr(result, "code", result) for key, result in results.items()} == expected


async def test_what_cannot_be_written_never_reaches_the_origin(over_http):
    async def handler(request):
        pytest.fail("reached")

    gateway = await over_http(handler, key="{tenant}/{sku}", keeps_encoded_slashes=True)
    for tag in ("a,b", "a\r\nX: 1", " a"):
        error = await failure_of(gateway.write("t/s", Record(b"", tags=(tag,))))
        assert (error.code, "Cache-Tag" in error.message) == (Code.INVALID_ARGUMENT, True)
    assert "template" in (await failure_of(gateway.write("ts", Record(b"")))).message
    read_only = await over_http(handler, writable=False)
    assert (await failure_of(read_only.write("k", Record(b"")))).code is Code.FAILED_PRECONDITION


async def test_writes_keep_the_limit_and_leave_room_for_a_read(over_http):
    arrived, release = [], asyncio.Event()

    async def handler(request):
        if request.method == "PUT":
            arrived.append(request.path)
            await release.wait()
        return web.Response(body=b"v")

    gateway = await over_http(handler, max_concurrency=4, timeout=60)
    writes = [asyncio.create_task(gateway.write(f"k{n}", Record(b""))) for n in range(10)]
    await eventually(lambda: len(arrived) == 3)
    assert (await load(gateway, "k")).value == b"v"
    assert (len(arrived), gateway.queued) == (3, 7)
    for given_up in (writes.pop(), writes.pop(0)):
        given_up.cancel()
    release.set()
    assert await asyncio.gather(*writes) == [(0, None)] * 8
    assert "/k9" not in arrived


async def test_a_write_that_finds_no_room_is_refused(over_http):
    async def handler(request):
        await asyncio.Event().wait()

    gateway = await over_http(handler, max_concurrency=1, max_queued=1, queue_timeout=0.05)
    held = load(gateway, "held")
    await eventually(lambda: gateway.in_flight)
    late, full = await asyncio.gather(*(failure_of(gateway.write(k, Record(b""))) for k in "ab"))
    assert late.code is full.code is Code.RESOURCE_EXHAUSTED
    assert "queue_timeout" in late.message
    assert "max_queued" in full.message
    held.cancel()


async def test_a_silent_origin_is_not_sent_a_whole_backlog(over_http):
    async def handler(request):
        await asyncio.Event().wait()

    gateway = await over_http(handler, timeout=0.05)
    results = await gateway.write_many(records(1000))
    assert len(results) == 1000
    assert {error.code for error in results.values()} == {Code.DEADLINE_EXCEEDED, Code.UNAVAILABLE}
    assert gateway.requests < 100


async def test_a_backlog_neither_overflows_the_queue_nor_holds_a_read_back(over_http):
    methods, release = [], asyncio.Event()

    async def handler(request):
        methods.append(request.method)
        await release.wait()
        return web.Response()

    gateway = await over_http(handler, max_concurrency=1, max_queued=2)
    writing = asyncio.create_task(gateway.write_many(records(20)))
    await eventually(lambda: methods)
    read = load(gateway, "k")
    # The loop's clock counts milliseconds, and a write goes first in a tie.
    await eventually(lambda: asyncio.get_running_loop().time() > read.load.queued_at)
    release.set()
    await read
    assert await writing == dict.fromkeys(records(20), (0, None))
    assert methods.index("GET") == 1


async def test_a_write_that_is_given_up_ends_at_the_origin_and_alone(over_grpc):
    arrived, ended, release = [], [], asyncio.Event()

    async def store(request, context):
        arrived.append(list(request.records))
        context.add_done_callback(lambda _: ended.extend(request.records))
        await release.wait()
        return StoreResponse(versions=dict.fromkeys(request.records, 1))

    gateway = await over_grpc(store, timeout=60)
    given_up, kept = (asyncio.create_task(gateway.write(key, Record(b""))) for key in "ab")
    await eventually(lambda: sorted(arrived) == [["a"], ["b"]])
    given_up.cancel()
    await eventually(lambda: ended == ["a"])
    assert gateway.in_flight == 1
    release.set()
    assert await kept == (1, None)


async def test_failing_writes_do_not_stop_reads(over_http):
    async def handler(request):
        return web.Response(status=503 if request.method == "PUT" else 200)

    gateway = await over_http(handler)
    await gateway.write_many(records(50))
    assert (gateway.failures, gateway.breaker_open) == (50, False)


async def test_grpc_writes_are_batched_by_count_and_size(over_grpc):
    batches = []

    async def store(request, context):
        batches.append(request)
        return StoreResponse(versions=dict.fromkeys(request.records, 3))

    gateway = await over_grpc(store)
    assert await gateway.write_many(records(250)) == dict.fromkeys(records(250), (3, None))
    assert sorted(len(batch.records) for batch in batches) == [50, 100, 100]
    assert set((await gateway.write_many(records(20, 400_000))).values()) == {(3, None)}
    assert len(batches) == 3 + 10
    await gateway.write("k", Record(b"v", 2, ("t",), ttl=1.5))
    assert batches[-1].namespace == "links"
    assert batches[-1].records["k"] == CacheRecord(value=b"v", version=2, tags=["t"], ttl_ms=1500)


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (Status.INVALID_ARGUMENT, Code.INVALID_ARGUMENT),
        (Status.ALREADY_EXISTS, Code.FAILED_PRECONDITION),
        (Status.UNKNOWN, Code.UNAVAILABLE),
    ],
)
async def test_a_record_that_fails_a_whole_call_fails_alone(over_grpc, status, code):
    async def store(request, context):
        if "k13" in request.records:
            await context.abort(status, "secret")
        return StoreResponse(versions=dict.fromkeys(request.records, 0))

    results = await (await over_grpc(store)).write_many(records(40))
    error = results.pop("k13")
    assert (error.code, "secret" in error.message) == (code, False)
    assert list(results.values()) == [(0, None)] * 39


async def test_a_key_is_written_only_if_the_reply_says_so(over_grpc):
    async def store(request, context):
        failures = {"k1": Failure(code=9, message="locked")}
        return StoreResponse(versions={"k0": 1}, failures=failures, tags={"k0": {"names": ["red"]}})

    results = await (await over_grpc(store)).write_many(records(3))
    assert results["k0"] == (1, ("red",))
    assert (results["k1"].code, results["k2"].code) == (Code.FAILED_PRECONDITION, Code.UNAVAILABLE)
    missing = await failure_of((await over_grpc(None)).write("k", Record(b"")))
    assert "does not implement Store" in missing.message


async def test_requests_carry_the_trace_of_the_call_that_caused_them(
    over_http, over_grpc, monkeypatch
):
    trace, seen = contextvars.ContextVar("trace"), []

    class Tracer(spans.Tracer):
        @contextmanager
        def span(self, name, namespace):
            token = trace.set(f"{trace.get()}/{name}/{namespace}")
            yield
            trace.reset(token)

        def headers(self):
            return {"traceparent": trace.get()}

    async def over_either(request, context=None):
        headers = dict(context.invocation_metadata()) if context else request.headers
        seen.append(headers["traceparent"])
        return LoadResponse(not_found=["k"]) if context else web.Response()

    monkeypatch.setattr(spans, "tracer", Tracer())
    http, rpc = await over_http(over_either), await over_grpc(None, over_either)
    loads = []
    for name, gateway in (("a", http), ("b", http), ("c", rpc)):
        trace.set(name)
        loads.append(load(gateway, "k", trace=contextvars.copy_context()))
    trace.set("d")
    await asyncio.gather(*loads, http.write("k", Record(b"")))
    assert sorted(seen) == [f"{name}/origin/links" for name in "abcd"]


async def test_a_callers_own_writes_do_not_use_up_its_queue_timeout(over_grpc):
    async def store(request, context):
        await asyncio.sleep(0.15)
        return StoreResponse(versions=dict.fromkeys(request.records, 1))

    gateway = await over_grpc(store, max_concurrency=2, queue_timeout=0.5)
    results = await gateway.write_many(records(8, 600_000))
    assert [result.version for result in results.values()] == [1] * 8
