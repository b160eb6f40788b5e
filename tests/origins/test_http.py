import asyncio
import base64
import gzip
import random
import re
import tracemalloc
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from aiohttp import web
from pydantic import ValidationError

from pannier_sidecar.cache.model import Code, Record
from pannier_sidecar.config.origin_settings import HttpOriginSettings
from pannier_sidecar.origins import http_client
from tests.origins.checks import failure_of, listing, load, load_all, load_once_it_works
from tests.support.waiting import eventually, free_port

LIMITS = {"max_message_bytes": 100_256}
LARGEST = 100_000
AWKWARD = [".", "..", "/", "%2F", "%2e", "?", "#", "&a=", "+", " ", "\r\n", "\0", "é", "{key}"]
AWKWARD += ["\\", ";", ",", '"', "@", "a", "\t", "%"]


@pytest.fixture
def gateway_for(serve_http, gateway_to):
    async def gateway_for(handler, **settings):
        url = await serve_http(handler)
        return gateway_to(type="http", url=f"{url}/{{key}}", keys_url=url, **settings)

    return gateway_for


def answering(body=b"v", **reply):
    async def handler(request):
        return web.Response(body=body, **reply)

    return handler


def streaming(chunks, headers=None, pause=0):
    async def handler(request):
        reply = web.StreamResponse(headers=headers)
        await reply.prepare(request)
        for chunk in chunks:
            await reply.write(chunk)
            await asyncio.sleep(pause)
        return reply

    return handler


@pytest.mark.parametrize(
    ("status", "body", "value"),
    [
        (200, b"\xff\0", b"\xff\0"),
        (200, b"", b""),
        (203, b"v", b"v"),
        (204, None, b""),
        (404, b"no", None),
        (410, b"no", None),
    ],
)
async def test_the_status_says_whether_the_key_exists(gateway_for, status, body, value):
    headers = [("Cache-Tag", "a, b é,,"), ("Cache-Tag", "a,c"), ("Pannier-Version", "7")]
    gateway = await gateway_for(answering(body, status=status, headers=headers))
    assert await load(gateway, "k") == Record(value, 7, ("a", "b é", "c"))


@pytest.mark.parametrize(
    ("status", "code"),
    [
        *((status, Code.INVALID_ARGUMENT) for status in (400, 414, 422)),
        *((status, Code.PERMISSION_DENIED) for status in (401, 403)),
        *((status, Code.FAILED_PRECONDITION) for status in (201, 302, 304, 405, 409)),
        *((status, Code.UNAVAILABLE) for status in (202, 206, 408, 500)),
        (429, Code.RESOURCE_EXHAUSTED),
    ],
)
async def test_any_other_status_is_an_error_with_no_secret(serve_http, gateway_to, status, code):
    seen = []

    async def handler(request):
        seen.append(request.headers["Authorization"])
        return web.Response(status=status, text="hunter2", headers={"Location": "/elsewhere"})

    url = (await serve_http(handler)).replace("//", "//me:hunter2%40@")
    gateway = gateway_to(type="http", url=f"{url}/{{key}}?token=hunter2", breaker={"failures": 1})
    error = await failure_of(load(gateway, "k"))
    assert (error.code, f"HTTP {status}" in error.message) == (code, True)
    assert "hunter2" not in error.message
    assert seen == [f"Basic {base64.b64encode(b'me:hunter2@').decode()}"]
    assert gateway.breaker_open == (status in (408, 429, 500))
    assert (await failure_of(load(gateway, "k"))).code is code


async def test_the_most_and_longest_tags_fit_one_header(gateway_for):
    tags = tuple(f"{number:01024}" for number in range(64))
    gateway = await gateway_for(answering(headers={"Cache-Tag": ", ".join(tags)}))
    assert (await load(gateway, "k")).tags == tags


async def test_a_part_stays_one_segment_and_one_value(serve_http, gateway_to):
    async def echo(request):
        target = urlsplit(request.raw_path)
        _, start, segment, end = target.path.split("/")
        assert (start, end) == ("caf%C3%A9", "end")
        (query,) = parse_qsl(target.query, strict_parsing=True)
        (header,) = request.headers.getall("X-Part")
        assert not set(header) & set(',;"')
        assert unquote(segment)[1:-1] == query[1] == unquote(header)
        return web.Response(text=query[1])

    url = await serve_http(echo)
    gateway = gateway_to(
        type="http",
        key="t:{id}",
        url=url + "/café/<{id}>/end?q={id}",
        headers={"X-Part": "{id}"},
        keeps_encoded_slashes=True,
    )
    rng = random.Random(1)
    parts = AWKWARD + ["".join(rng.choices(AWKWARD, k=rng.randint(2, 5))) for _ in range(300)]
    parts = [part for part in parts if not re.search(r"[/\\]\.\.?[/\\]", part)]
    records = await load_all(gateway, [f"t:{part}" for part in parts])
    assert records == [Record(part.encode()) for part in parts]


async def test_no_cookie_is_kept_and_no_proxy_is_used(serve_http, gateway_to, monkeypatch):
    async def handler(request):
        sent = [request.headers.getall(name, []) for name in ("Cookie", "User-Agent")]
        return web.Response(text=str(sent), headers={"Set-Cookie": "session=1"})

    monkeypatch.setenv("http_proxy", await serve_http(answering(b"from the proxy")))
    monkeypatch.setenv("no_proxy", "")
    url = (await serve_http(handler)).replace("127.0.0.1", "localhost")
    gateway = gateway_to(type="http", url=url + "/{key}", headers={"user-agent": "mine"})
    assert [(await load(gateway, key)).value for key in "ab"] == [b"[[], ['mine']]"] * 2


@pytest.mark.parametrize("form", ["whole", "chunked", "gzip"])
@pytest.mark.parametrize("size", [LARGEST, LARGEST + 1])
async def test_a_value_must_fit_the_message_limit(gateway_for, form, size):
    value = b"x" * size
    handler = {
        "whole": answering(value),
        "chunked": streaming([value[:70_000], value[70_000:]]),
        "gzip": answering(gzip.compress(value), headers={"Content-Encoding": "gzip"}),
    }[form]
    (result,) = await load_all(await gateway_for(handler, limits=LIMITS), "k")
    if size == LARGEST:
        assert result == Record(value)
    else:
        assert result.code == Code.RESOURCE_EXHAUSTED
        assert "max_message_bytes" in result.message


@pytest.mark.parametrize("form", ["endless", "compressed"])
async def test_a_huge_body_is_not_held_in_memory(gateway_for, form):
    if form == "endless":
        handler = streaming(iter(lambda: b"x" * 4096, None))
    else:
        handler = answering(gzip.compress(bytes(50_000_000)), headers={"Content-Encoding": "gzip"})
    gateway = await gateway_for(handler, limits=LIMITS)
    tracemalloc.start()
    try:
        error = await failure_of(load(gateway, "k"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert error.code == Code.RESOURCE_EXHAUSTED
    assert peak < 5_000_000


async def test_the_timeout_hangs_up_on_a_dripping_body(gateway_for):
    hung_up = asyncio.Event()

    async def drip(request):
        try:
            return await streaming(iter(lambda: b"x", None), pause=0.01)(request)
        finally:
            hung_up.set()

    gateway = await gateway_for(drip, timeout=0.5, listing_timeout=0.1)
    assert (await failure_of(load(gateway, "k"))).code == Code.DEADLINE_EXCEEDED
    await hung_up.wait()
    assert "listing_timeout" in (await failure_of(listing(gateway))).message


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"", "closed the connection"),
        (b"hunter2\r\n\r\n", "malformed"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nhunter2", "cut short"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n7\r\nhunter2\r\n", "cut short"),
        (b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\nhunter2", "malformed"),
        (b"HTTP/1.1 200 OK\r\nContent-Encoding: compress\r\n\r\nv", "Content-Encoding"),
        (b"HTTP/1.1 200 OK\r\nPannier-Version: -1\r\n\r\nv", "Pannier-Version"),
        (b"HTTP/1.1 200 OK\r\nPannier-Version: 18446744073709551616\r\n\r\nv", "Pannier-Version"),
        (b"HTTP/1.1 200 OK\r\nCache-Tag: \xff\r\n\r\nv", "Cache-Tag"),
    ],
)
async def test_a_broken_reply_is_an_error_that_names_its_cause(
    serve_bytes, gateway_to, reply, cause
):
    gateway = gateway_to(type="http", url=await serve_bytes(reply) + "/{key}?hunter2")
    error = await failure_of(load(gateway, "k"))
    assert error.code == Code.UNAVAILABLE
    assert cause in error.message
    assert "hunter2" not in error.message


async def test_an_origin_may_start_after_the_sidecar(serve_http, gateway_to):
    port = free_port()
    gateway = gateway_to(type="http", url=f"http://127.0.0.1:{port}/{{key}}")
    errors = await load_all(gateway, map(str, range(100)))
    assert gateway.breaker_open
    assert all("Connection refused" in error.message for error in errors)
    await serve_http(answering(), port=port)
    assert await load_once_it_works(gateway, "0") == Record(b"v")


async def test_a_listing_survives_any_split(gateway_for):
    body = "\ufeffa\r\n\r\nb%0Ac\né\n%C3%A8+ \nlast".encode()
    gateway = await gateway_for(streaming([bytes([byte]) for byte in body], pause=0.001))
    assert await listing(gateway) == ["a", "b\nc", "é", "è+ ", "last"]


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 404 No\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\na\nb\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\na\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\na\nb\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n" + b"a" * 100_000,
    ],
    ids=["missing", "short", "no last chunk", "no framing", "no lines"],
)
async def test_a_listing_that_may_not_be_whole_fails(serve_bytes, gateway_to, reply):
    url = await serve_bytes(reply)
    gateway = gateway_to(type="http", url=url + "/{key}", keys_url=url)
    await failure_of(listing(gateway))
    assert gateway.failures == 1


async def test_idle_connections_that_close_as_they_are_reused_fail_no_load(gateway_for):
    used, together = set(), asyncio.Barrier(3)

    async def once_per_connection(request):
        if request.transport in used:
            request.transport.abort()
        elif len(used) < together.parties:
            used.add(request.transport)
            await together.wait()
        return web.Response(body=b"v")

    gateway = await gateway_for(once_per_connection)
    await asyncio.gather(*(load(gateway, key) for key in "abc"))
    assert (await load(gateway, "d")).value == b"v"


@pytest.mark.parametrize("status", [408, 421])
async def test_a_request_that_a_used_connection_turns_away_is_sent_once_more(gateway_for, status):
    used, seen = set(), []

    async def once_per_connection(request):
        seen.append((request.path, await request.read()))
        if request.transport in used or request.path == "/never":
            return web.Response(status=status, headers={"Cache-Tag": "of the refusal"})
        used.add(request.transport)
        return web.Response(body=b"v")

    gateway = await gateway_for(once_per_connection, writable=True)
    assert [await load(gateway, key) for key in "ab"] == [Record(b"v")] * 2
    assert await listing(gateway) == ["v"]
    assert await gateway.write("c", Record(b"w")) == (0, None)
    assert f"HTTP {status}" in (await failure_of(load(gateway, "never"))).message
    assert seen[-4:] == [("/c", b"w")] * 2 + [("/never", b"")] * 2


async def test_bodies_too_large_to_cache_take_turns_and_all_arrive(gateway_for):
    body = random.Random(1).randbytes(4_000_000)
    gateway = await gateway_for(answering(body))
    records = await asyncio.gather(*(load(gateway, str(key)) for key in range(12)))
    assert {record.value for record in records} == {body}


async def test_namespaces_share_connections_and_idle_ones_close(
    serve_http, gateway_to, monkeypatch
):
    monkeypatch.setattr(http_client, "IDLE_SECONDS", 0.5)
    transports = set()

    async def handler(request):
        transports.add(request.transport)
        return web.Response(text=request.headers["X-Name"])

    url = await serve_http(handler)
    for name in map(str, range(50)):
        gateway = gateway_to(type="http", url=f"{url}/{name}/{{key}}", headers={"X-Name": name})
        assert await load_all(gateway, "abc") == [Record(name.encode())] * 3
    assert len(transports) <= 6
    await eventually(lambda: all(transport.is_closing() for transport in transports))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        *((f"http://h/p?{query}", "?id={key}") for query in ("{key}", "a=1&{key}", "x{key}=1")),
        ("http://h/p?a=1?b={key}", "second ?"),
        ("http://h/100%/{key}", "%25"),
        ("http://h/%2{key}", "%25"),
        ("http://h/%7Bid%7D/{key}", "escaped braces"),
        ("http://h/a/../{key}", ".. segment"),
        ("http://h/{key}/.", ".. segment"),
        ("http://h/a\\{key}", "backslash"),
        ("http://h/\N{ZERO WIDTH SPACE}{key}", "no space"),
        ("http://user:123/hunter2@h/{key}", "password"),
        ("http://user:?hunter2@h:80/{key}", "password"),
        *((f"http://{host}/{{key}}", "the host") for host in ("127.1", "010.0.0.1", "h:", "a,b")),
        ("http://http://h/{key}", "the host"),
    ],
)
def test_a_url_that_would_be_misread_is_refused(url, cause):
    with pytest.raises(ValidationError) as raised:
        HttpOriginSettings(type="http", url=url)
    (message,) = (error["msg"] for error in raised.value.errors())
    assert cause in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    "url",
    [
        "http://u:p@ss@my_host.:80/@scope/{key}.json?a=b=c&id=x:{key}&flag",
        "https://[::1]:8443/..a/{key}?mail=a@b.c",
        "http://bücher.example?q={key}",
    ],
)
async def test_an_unusual_url_that_means_what_it_says_is_taken(gateway_to, url):
    assert gateway_to(type="http", url=url).requests == 0
