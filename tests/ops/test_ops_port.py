"""The ops port's HTTP, with clients that behave and clients that do not."""

import asyncio
import re
import socket
from contextlib import closing, suppress
from itertools import repeat

import aiohttp
import pytest
from structlog.testing import capture_logs

from pannier_sidecar.ops import server
from pannier_sidecar.ops.server import LINES_PER_TURN, MAX_HEAD_BYTES, OpsServer

LINES = [f'metric{{name="é{number}"}} 1.0\n' for number in range(3 * LINES_PER_TURN + 1)]
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"
SCRAPE = b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n"


class Port:
    def __init__(self):
        self.lines = lambda: iter(LINES)
        self.server = OpsServer(lambda: self.lines())

    def connect(self):
        host, port = self.address.split(":")
        return asyncio.open_connection(host, int(port))

    async def exchange(self, *parts, then_ending=True):
        """Sends the parts, and returns all that arrives until the server closes."""
        reader, writer = await self.connect()
        with closing(writer):
            for part in parts:
                writer.write(part)
                await asyncio.sleep(0)
            if then_ending:
                writer.write_eof()
            return await reader.read()

    def make_scrapes_endless(self):
        """Returns an event that is set once a scrape has been given up."""
        given_up = asyncio.Event()

        def lines():
            try:
                yield from repeat("#" * 200 + "\n")
            finally:
                given_up.set()

        self.lines = lines
        return given_up


@pytest.fixture
async def port():
    port = Port()
    port.address = await port.server.start("127.0.0.1:0")
    yield port
    await port.server.stop()


def statuses(received):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+) ", received)]


async def test_a_client_keeps_its_connection_through_every_kind_of_answer(port):
    connects, tracing = [], aiohttp.TraceConfig()

    async def note(*_):
        connects.append(1)

    async def ask(method, path, **options):
        async with client.request(method, path, **options) as response:
            return response.status, await response.text(), response.headers

    tracing.on_connection_create_end.append(note)
    async with aiohttp.ClientSession(f"http://{port.address}", trace_configs=[tracing]) as client:
        status, text, headers = await ask("GET", "/metrics?from=prometheus")
        assert (status, text) == (200, "".join(LINES))
        assert headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
        assert (await ask("HEAD", "/metrics"))[:2] == (200, "")
        assert (await ask("HEAD", "/healthz"))[:2] == (200, "")
        assert (await ask("HEAD", "/other"))[:2] == (404, "")
        assert (await ask("GET", "/metrics/"))[0] == 404
        status, _, headers = await ask("POST", "/metrics", data=HEALTH)
        assert (status, headers["Allow"]) == (405, "GET, HEAD")
        assert (await ask("GET", "/healthz"))[:2] == (200, "ok\n")
    assert len(connects) == 1


async def test_requests_are_answered_in_order_however_they_are_cut(port):
    sent = SCRAPE + b"GET /other HTTP/1.1\r\n\r\n" + b"GET http://a/healthz HTTP/1.1\r\n\r\n"
    assert statuses(await port.exchange(sent)) == [200, 404, 200]
    assert statuses(await port.exchange(*(bytes([byte]) for byte in sent))) == [200, 404, 200]
    assert statuses(await port.exchange(HEALTH * 2000)) == [200] * 2000


async def test_http_1_0_gets_no_chunks(port):
    received = await port.exchange(b"GET /metrics HTTP/1.0\r\n\r\n", then_ending=False)
    assert received.partition(b"\r\n\r\n")[2].decode() == "".join(LINES)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (b"GET /healthz HTTP/1.1\r\nConnection: close\r\n\r\n", [200]),
        (b"GET /healthz HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n", [200]),
        (
            b"GET /healthz HTTP/1.1\r\nContent-Length: 50000\r\n\r\n%bGET /healthz HTTP/1.0\r\n\r\n"
            % bytes(50_000),
            [200, 200],
        ),
        (b"\x16\x03\x01\x02\x00", [400]),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", [400]),
        (b"GET http:// HTTP/1.1\r\n\r\n", [400]),
        (HEALTH + b"GET /healthz HTTP/1.1\r\nno colon\r\n\r\n", [200, 400]),
        (b"GET /".ljust(MAX_HEAD_BYTES + 1, b"a"), [431]),
        (b"GET / HTTP/1.1\r\nName: ".ljust(MAX_HEAD_BYTES + 1, b"a"), [431]),
    ],
    ids=[
        "close",
        "upgrade",
        "body",
        "tls",
        "http2",
        "bad url",
        "bad header",
        "long url",
        "long header",
    ],
)
async def test_the_last_answer_closes_the_connection(port, sent, expected):
    with capture_logs() as logs:
        received = await port.exchange(sent, then_ending=False)
    assert statuses(received) == expected
    assert received.count(b"\r\nConnection: close\r\n") == 1
    assert logs == []


@pytest.mark.parametrize("sent", [b"", HEALTH[:-2]], ids=["nothing", "half a head"])
async def test_a_silent_client_is_dropped(port, monkeypatch, sent):
    monkeypatch.setattr(server, "PATIENCE", 0.05)
    assert await port.exchange(sent, then_ending=False) == b""


async def test_a_scraper_that_stops_reading_holds_up_nobody_and_is_dropped(port, monkeypatch):
    given_up = port.make_scrapes_endless()
    reader, writer = await port.connect()
    with closing(writer):
        writer.write(SCRAPE)
        await reader.readuntil(b"#")
        port.lines = lambda: iter(LINES)
        assert (await port.exchange(SCRAPE)).endswith(b"\r\n0\r\n\r\n")
        assert not given_up.is_set()

        monkeypatch.setattr(server, "PATIENCE", 0.05)
        with suppress(asyncio.IncompleteReadError):
            await reader.readexactly(2**24)  # More than the buffers hold, so it waits anew.
        await given_up.wait()


@pytest.mark.parametrize("read_bytes", [1, 1_000_000])
async def test_a_scraper_that_vanishes_ends_its_scrape_quietly(port, read_bytes):
    given_up = port.make_scrapes_endless()
    reader, writer = await port.connect()
    writer.get_extra_info("socket").setsockopt(
        socket.SOL_SOCKET, socket.SO_LINGER, b"\1" + bytes(7)
    )
    with capture_logs() as logs:
        writer.write(SCRAPE)
        await reader.readuntil(b"#")
        await reader.readexactly(read_bytes)
        writer.transport.abort()
        await given_up.wait()
        assert statuses(await port.exchange(HEALTH)) == [200]
    assert logs == []


async def test_a_scrape_that_fails_is_logged_and_does_not_look_whole(port):
    port.lines = lambda: (LINES[number] for number in range(len(LINES) + 1))
    with capture_logs() as logs, pytest.raises(aiohttp.ClientPayloadError):
        async with aiohttp.request("GET", f"http://{port.address}/metrics") as response:
            await response.read()
    assert [line["event"] for line in logs] == ["a request to the ops port failed"]


async def test_a_stop_waits_for_no_client(port):
    port.make_scrapes_endless()
    reader, writer = await port.connect()
    with closing(writer):
        writer.write(SCRAPE)
        await reader.readuntil(b"#")
        await port.server.stop()
        assert not (await reader.read()).endswith(b"\r\n0\r\n\r\n")
    with pytest.raises(ConnectionRefusedError):
        await port.connect()
