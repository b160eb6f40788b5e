"""The ops port: a read-only HTTP/1.1 server for /metrics and /healthz.

httptools parses the requests. A web framework would take several MiB more in every pod.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import formatdate
from http import HTTPStatus
from itertools import islice
from typing import Final, NamedTuple

import structlog
from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, parse_url

from pannier_sidecar.config.fields import split_host_port
from pannier_sidecar.tasks import TaskGroup

log = structlog.get_logger()

# A scrape writes this many lines in one turn of the loop, which takes about a millisecond.
LINES_PER_TURN: Final = 1000
# About the most that a client may send without ending a request's head.
MAX_HEAD_BYTES: Final = 32 * 1024
READ_BYTES: Final = 4096
# How long a client may take to send its next request, or to read a part of a response. It is longer
# than the usual scrape intervals, so that a scraper keeps its connection.
PATIENCE = 150.0

_TEXT: Final = "Content-Type: text/plain; charset=utf-8"
_METRICS: Final = "Content-Type: text/plain; version=0.0.4; charset=utf-8"


class OpsServer:
    def __init__(self, metric_lines: Callable[[], Iterator[str]]) -> None:
        self._metric_lines = metric_lines
        self._turn = asyncio.Lock()
        self._listener: asyncio.Server | None = None
        self._connections = TaskGroup()

    async def start(self, address: str) -> str:
        """Starts to listen, and returns the address that it is bound to."""
        host, port = split_host_port(address)
        self._listener = await asyncio.start_server(self._accept, host, port, limit=READ_BYTES)
        return f"{address.rpartition(':')[0]}:{self._listener.sockets[0].getsockname()[1]}"

    async def stop(self) -> None:
        if self._listener is not None:
            self._listener.close()
        self._connections.close()
        await self._connections.wait()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        serving = self._connections.start(self._serve(_Connection(reader, writer)))
        # A `finally` would not run in a task that is cancelled before its first step.
        serving.add_done_callback(lambda _: writer.transport.abort())

    async def _serve(self, connection: "_Connection") -> None:
        try:
            with suppress(OSError):  # The client has gone, or has outlasted our patience.
                while (request := await connection.next_request()) is not None:
                    await self._answer(request, connection)
                    if not request.keeps_alive:
                        break
                    await asyncio.sleep(0)  # Pipelined requests must not hold up hits.
                await connection.close()
        except Exception:
            log.exception("a request to the ops port failed")

    async def _answer(self, request: "_Request", connection: "_Connection") -> None:
        if request.path not in (b"/healthz", b"/metrics"):
            await connection.refuse(request, HTTPStatus.NOT_FOUND)
        elif request.method not in (b"GET", b"HEAD"):
            await connection.refuse(request, HTTPStatus.METHOD_NOT_ALLOWED, "Allow: GET, HEAD")
        elif request.path == b"/healthz":
            # Asking Redis or an origin here would let their outage take every pod out of service.
            await connection.respond(request, HTTPStatus.OK, "ok\n")
        else:
            await self._scrape(request, connection)

    async def _scrape(self, request: "_Request", connection: "_Connection") -> None:
        """Sends the metrics in chunks. HTTP/1.0 has none, so there the close ends the body."""
        framing = ["Transfer-Encoding: chunked"] if request.takes_chunks else []
        await connection.send(_head(request, HTTPStatus.OK, _METRICS, *framing))
        if request.method == b"HEAD":
            return
        lines = self._metric_lines()
        while data := await self._take_slice(lines):
            await connection.send(_chunk(data) if request.takes_chunks else data)
        if request.takes_chunks:
            await connection.send(_chunk(b""))

    async def _take_slice(self, lines: Iterator[str]) -> bytes:
        """Renders the next lines: one slice in a turn of the loop, however many scrapes run."""
        async with self._turn:
            await asyncio.sleep(0)
            return "".join(islice(lines, LINES_PER_TURN)).encode()


class _Request(NamedTuple):
    method: bytes
    path: bytes | None
    takes_chunks: bool
    keeps_alive: bool


_UNREADABLE: Final = _Request(b"GET", None, takes_chunks=False, keeps_alive=False)


class _Parser:
    """Turns one client's bytes into requests. It ignores their bodies."""

    def __init__(self) -> None:
        self.requests: list[_Request] = []
        self.refusal: HTTPStatus | None = None
        """The answer to what follows `requests`, if that cannot be read."""
        self._llhttp = HttpRequestParser(self)
        self._url = b""
        self._head_bytes = 0

    def feed(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            self._llhttp.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self.refusal = HTTPStatus.BAD_REQUEST
        if self._head_bytes > MAX_HEAD_BYTES:
            self.refusal = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_body(self, part: bytes) -> None:
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        llhttp = self._llhttp
        is_1_1 = llhttp.get_http_version() == "1.1"
        # A plain answer declines an offer to upgrade, but llhttp reads nothing after the offer.
        keeps_alive = is_1_1 and llhttp.should_keep_alive() and not llhttp.should_upgrade()
        path = parse_url(self._url).path
        self.requests.append(_Request(llhttp.get_method(), path, is_1_1, keeps_alive))
        self._url, self._head_bytes = b"", 0


class _Connection:
    """One client. Nothing more is parsed until its earlier requests have their answers."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._parser = _Parser()

    async def next_request(self) -> _Request | None:
        """Returns None once the client has sent its last request, or has been refused."""
        parser = self._parser
        async with asyncio.timeout(PATIENCE):
            while not parser.requests:
                if parser.refusal is not None:
                    await self.refuse(_UNREADABLE, parser.refusal)
                    return None
                if not (data := await self._reader.read(READ_BYTES)):
                    return None
                parser.feed(data)
        return parser.requests.pop(0)

    async def refuse(self, request: _Request, status: HTTPStatus, *headers: str) -> None:
        await self.respond(request, status, f"{status.value}: {status.phrase}\n", *headers)

    async def respond(self, request: _Request, status: HTTPStatus, text: str, *more: str) -> None:
        body = text.encode()
        head = _head(request, status, _TEXT, f"Content-Length: {len(body)}", *more)
        await self.send(head if request.method == b"HEAD" else head + body)

    async def send(self, data: bytes) -> None:
        if self._writer.is_closing():  # uvloop would raise a RuntimeError.
            raise ConnectionResetError
        self._writer.write(data)
        async with asyncio.timeout(PATIENCE):
            await self._writer.drain()

    async def close(self) -> None:
        """Closes once the client has taken all that was sent."""
        self._writer.close()
        async with asyncio.timeout(PATIENCE):
            await self._writer.wait_closed()


def _head(request: _Request, status: HTTPStatus, *headers: str) -> bytes:
    lines = [f"HTTP/1.1 {status.value} {status.phrase}", f"Date: {formatdate(usegmt=True)}"]
    if not request.keeps_alive:
        lines.append("Connection: close")
    return "\r\n".join([*lines, *headers, "", ""]).encode()


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)
