"""A body counts only if it is whole, however it is framed, compressed or ended."""

import asyncio
import gzip
import random
import socket
import struct
import zlib

import pytest

from pannier_sidecar.cache.model import CacheError, Code, Record
from tests.origins.checks import failure_of, listing, load, load_all

KEYS = [f"key{number}" for number in range(12)]
BODY = "\n".join(KEYS).encode()
FIRST_MEMBER = gzip.compress(BODY[:20])
ENCODED = {
    "identity": ("identity", BODY),
    "gzip": ("gzip", gzip.compress(BODY)),
    "members": ("X-Gzip", FIRST_MEMBER + gzip.compress(BODY[20:])),
    "zlib": ("deflate", zlib.compress(BODY)),
    "raw": ("deflate", zlib.compress(BODY, wbits=-15)),
}


def reply_of(framing, encoding, body):
    head = f"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Encoding: {encoding}\r\n".encode()
    if framing == "length":
        return head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
    if framing == "chunks":
        chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body)
        return head + b"Transfer-Encoding: chunked\r\n\r\n" + chunks + b"0\r\n\r\n"
    return head + b"\r\n" + body


@pytest.fixture
async def outcomes(stack, gateway_to):
    """What a load, a listing and a write make of a reply. None stands for an error."""
    replies = []

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(replies[-1])
        writer.close()

    server = await stack.enter_async_context(await asyncio.start_server(answer, "127.0.0.1"))
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    gateway = gateway_to(
        type="http", url=url + "/{key}", keys_url=url, writable=True, breaker={"failures": 1000}
    )

    async def outcomes(reply):
        replies.append(reply)
        calls = load(gateway, "k"), listing(gateway), gateway.write("k", Record(b""))
        results = await asyncio.gather(*calls, return_exceptions=True)
        return [None if isinstance(result, CacheError) else result for result in results]

    return outcomes


@pytest.mark.parametrize("form", ENCODED)
@pytest.mark.parametrize("framing", ["length", "chunks", "close"])
async def test_a_body_is_read_whole_or_not_at_all(outcomes, framing, form):
    encoding, body = ENCODED[form]
    whole = reply_of(framing, encoding, body)
    listed = None if framing == "close" else KEYS
    assert await outcomes(whole) == [Record(BODY), listed, (0, None)]

    rng, damaged = random.Random(1), []
    if framing != "close":
        damaged += [whole[:size] for size in (-1, -2, *rng.sample(range(len(whole)), 6))]
    if form != "identity":
        sizes = {0, 1, len(body) - 1, *rng.sample(range(len(body)), 5)} - {len(FIRST_MEMBER)}
        if framing != "close":
            sizes.remove(0)
        bodies = [*(body[:size] for size in sizes), body + b"more"]
        damaged += [reply_of(framing, encoding, each) for each in bodies]
    for reply in damaged:
        assert await outcomes(reply) == [None] * 3, reply


@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
@pytest.mark.parametrize("framing", ["length", "chunks"])
async def test_a_body_that_is_known_to_be_empty_needs_no_decoding(outcomes, framing, encoding):
    assert await outcomes(reply_of(framing, encoding, b"")) == [Record(b""), [], (0, None)]


async def test_a_203_counts_as_a_200(outcomes):
    reply = reply_of("length", *ENCODED["gzip"]).replace(b"200 OK", b"203 Transformed")
    assert await outcomes(reply) == [Record(BODY), KEYS, (0, None)]


@pytest.mark.parametrize("size", [32 * 1024 - 1, 32 * 1024, 96 * 1024, 100_000])
async def test_members_of_any_size_follow_each_other(outcomes, size):
    member = gzip.compress(b"\n" * size)
    record, _, _ = await outcomes(reply_of("length", "gzip", member * 2))
    assert record.value == b"\n" * size * 2


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        b"Content-Length: 1\r\n\r\nab",
        b"Content-Length: 1\r\n\r\naHTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nb",
        b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
        b"Transfer-Encoding: gzip, chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
        b"Content-Encoding: gzip, gzip\r\nContent-Length: 1\r\n\r\na",
        b"Filler: " + b"a" * 4_000_000 + b"\r\nContent-Length: 1\r\n\r\na",
    ],
    ids=lambda rest: rest[:50],
)
async def test_a_reply_whose_end_is_in_doubt_is_an_error(outcomes, rest):
    assert await outcomes(b"HTTP/1.1 200 OK\r\n" + rest) == [None] * 3


async def test_interim_replies_and_trailers_say_nothing_of_the_record(outcomes):
    interim = b"HTTP/1.1 103 Early Hints\r\nPannier-Version: 1\r\n\r\n"
    head = b"HTTP/1.1 200 OK\r\nCache-Tag:\r\nPannier-Version: 2 \r\nTransfer-Encoding: chunked\r\n"
    reply = interim + head + b"\r\n1\r\na\r\n0\r\nPannier-Version: 3\r\n\r\n"
    assert await outcomes(reply) == [Record(b"a", 2), ["a"], (2, ())]


async def test_a_body_that_ends_in_a_reset_is_an_error(stack, gateway_to):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nhalf")
        await asyncio.sleep(0.05)
        no_linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        writer.transport.abort()

    server = await stack.enter_async_context(await asyncio.start_server(answer, "127.0.0.1"))
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/{{key}}"
    error = await failure_of(load(gateway_to(type="http", url=url), "k"))
    assert (error.code, "cut short" in error.message) == (Code.UNAVAILABLE, True)


async def test_a_reply_that_nobody_asked_for_is_not_the_next_keys(stack, gateway_to):
    writers, hung_up = [], asyncio.Event()

    async def answer(reader, writer):
        writers.append(writer)
        stack.callback(writer.close)
        key = (await reader.readuntil(b"\r\n\r\n"))[5:6]
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n" + key)
        await reader.read()
        hung_up.set()

    server = await stack.enter_async_context(await asyncio.start_server(answer, "127.0.0.1"))
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/{{key}}"
    gateway = gateway_to(type="http", url=url)
    assert await load_all(gateway, "a") == [Record(b"a")]
    writers[0].write(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nx")
    await hung_up.wait()
    assert await load_all(gateway, "b") == [Record(b"b")]
