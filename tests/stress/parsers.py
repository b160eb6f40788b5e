"""What must hold for any input to each parser that we wrote. Each takes the fuzzer's bytes."""

import asyncio
import json
import math
import re
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import hiredis
from google.protobuf.message import DecodeError

from pannier.stamps import MAGIC
from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cache.model import Record
from pannier_sidecar.cache.ports import Token, Unavailable
from pannier_sidecar.config.fields import parse_duration, parse_size
from pannier_sidecar.config.templates import KeyTemplate, fill
from pannier_sidecar.fleet.log import entries as log
from pannier_sidecar.fleet.records import CODEC
from pannier_sidecar.fleet.redis.connection import Connection
from pannier_sidecar.fleet.write_queue import format as queued
from pannier_sidecar.origins.http_headers import limit_lifetime, read_record, retry_after
from pannier_sidecar.origins.source import SourceError
from pannier_sidecar.rpc.read_stream import plain_requests
from pannier_sidecar.rpc.reads import plain_key_at
from pannier_sidecar.rpc.replies import encode_hit
from pannier_sidecar.rpc.reuse import StampFile
from pannier_sidecar.rpc.transport import wire

PARSERS = {}
"""Each with the valid inputs that the fuzzer starts from."""


def seeded(*seeds):
    def register(check):
        PARSERS[check.__name__] = check, seeds
        return check

    return register


def text_of(data):
    return data.decode(errors="replace")


def record_of(data):
    value, *tags = data.split(b"\0")
    return Record(value, len(data), tuple(map(text_of, tags)))


def damaged(encoded, data):
    at = zlib.crc32(data) % len(encoded)
    return encoded[:at] + bytes([encoded[at] ^ 1]) + encoded[at + 1 :]


@seeded(wire.frame(b"one") + wire.frame(b""), b"\1" + wire.frame(zlib.compress(bytes(90)))[1:])
def framing(data):
    """The same messages come out wherever the frames end, and none is past the limit."""

    def read(step):
        reader, messages = wire.MessageReader(b"deflate", 100), []
        try:
            for at in range(0, len(data), step):
                reader.feed(data[at : at + step])
                while reader.has_message():
                    messages.append(reader.take())
        except wire.StatusError as error:
            return messages, error.details
        return messages, None

    whole = read(len(data) + 1)
    assert whole == read(3)
    assert all(len(message) <= 100 for message in whole[0])


@seeded(b"100m", b"99999999H")
def timeouts(data):
    try:
        seconds = wire.parse_timeout(data)
    except wire.StatusError:
        seconds = None
    assert (seconds is not None) == bool(re.fullmatch(rb"[0-9]{1,8}[HMSmun]", data))


@seeded(b"value\0tag", CODEC.encode((1, 1, 2, 3, 0.5), ("t",), b"v", b"name"))
def stored_records(data):
    CODEC.decode(data, b"name")
    record, fields = record_of(data), (1, len(data), 2, 3, 0.5)
    encoded = CODEC.encode(fields, record.tags, record.value, b"name")
    header = (1, *fields, len(record.tags))
    assert CODEC.decode(encoded, b"name") == (header, record.tags, record.value)
    assert CODEC.decode(damaged(encoded, data), b"name") is None


@seeded(b"\x0a\x02ns\x12\x03key", b"\x0a\x01n\x12\x01k\x28\x01", b"\x0a\x01n\x12\x03k\xc3\xa9")
def get_requests(data):
    """A request that is recognised without protobuf is one that protobuf reads the same way."""
    if key_at := plain_key_at(b"before" + data + b"after", 6, 6 + len(data)):
        with suppress(UnicodeDecodeError):
            name, key = data[2 : key_at - 8].decode(), data[key_at - 6 :].decode()
            assert key and pb.GetRequest.FromString(data) == pb.GetRequest(namespace=name, key=key)


def stream_of(**more):
    read = pb.StreamRead(id=7, request=pb.GetRequest(namespace="ns", key="key"), **more)
    return pb.GetStreamRequest(reads=[read, read]).SerializeToString()


@seeded(stream_of(), stream_of(timeout_ms=70_000), stream_of(timeout_ms=1, traceparent="t"))
def stream_reads(data):
    """So is a stream's message, of which nothing but the timeouts is passed over."""
    if places := plain_requests(data):
        try:
            requests = [pb.GetRequest.FromString(data[at : at + data[at - 1]]) for at in places]
        except DecodeError:
            return
        message = pb.GetStreamRequest.FromString(data)
        for read in message.reads:
            read.timeout_ms = 0
        ids = [int.from_bytes(data[at - 6 : at - 2], "little") for at in places]
        reads = [pb.StreamRead(id=i, request=r) for i, r in zip(ids, requests, strict=True)]
        assert message == pb.GetStreamRequest(reads=reads)


@seeded(
    b"*2\r\n$1\r\na\r\n:7\r\n+OK\r\n", b"-MOVED 1 a:2\r\n", b"*-1\r\n*0\r\n", b"%1\r\n_\r\n,1.5\r\n"
)
def redis_replies(data):
    """Whatever Redis sends, each call ends with a reply or as Unavailable."""

    async def receive():
        connection = Connection("redis", 1)
        connection.connection_made(Mock(is_closing=lambda: False))
        connection.on_message = lambda *_: None
        calls = [connection.call("GET", "k"), connection.read_hashes(["k"], ["a", "b"])]
        connection.data_received(data)
        connection.close()
        for result in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(result, Unavailable) or not isinstance(result, Exception)

    asyncio.run(receive())


@seeded(b"value\0", b"\xff\0\r\n")
def redis_commands(data):
    sent, arguments = [], (data, text_of(data), -len(data), 2**64)

    async def send():
        connection = Connection("redis", 1)
        connection.connection_made(Mock(is_closing=lambda: False, write=sent.append))
        connection.call("SET", *arguments)
        connection.close()

    asyncio.run(send())
    assert sent == [hiredis.pack_command(("SET", *arguments))]


@seeded(b"", b"value")
def hit_replies(data):
    """A hit's reply is put together by hand, and must be what protobuf would read as it."""
    version = int.from_bytes(data[:8])
    reply = encode_hit(data * 40, version)
    expected = pb.GetResponse(outcome="OUTCOME_FOUND", value=data * 40, tier=1, version=version)
    assert wire.frame(reply[wire.PREFIX_BYTES :]) == reply
    assert pb.GetResponse.FromString(reply[wire.PREFIX_BYTES :]) == expected


@seeded(b"value\0tag", queued.encode(Record(b"v", 1, ("t",))))
def queued_writes(data):
    def decode(encoded):
        with suppress(queued.Unreadable):
            return queued.decode(encoded)

    decode(data)
    encoded = queued.encode(record_of(data))
    assert decode(encoded) == record_of(data)
    assert decode(damaged(encoded, data)) is None


@seeded(log.encode("a", namespace="n", keys=["k"], tags=["t"], min_versions={"k": 1}, all=True))
def log_entries(data):
    def change_in(entry):
        return log.LogEntry.parse(
            [b"1-0", [b"e", b"", b"n", data[:8], b"p", b"", b"d", entry]]
        ).change()

    if change := change_in(data):
        assert change.member == json.loads(data)["member"]
    keys = text_of(data).split(",")
    assert list(change_in(log.encode("a", keys=keys)).invalidation.keys) == keys


@seeded(b"ab12.345.cd67")
def tokens(data):
    if token := Token.match(text_of(data)):
        assert Token.match(str(token)) == token
        assert token.position < 2**63


@seeded(b"1h30m", b"1.5e3 ms", b"256MiB")
def units(data):
    for parse in (parse_duration, parse_size):
        try:
            amount = parse(text_of(data))
        except ValueError as error:
            assert str(error).startswith("must be")
        else:
            assert 0 <= amount < math.inf


@seeded(b"{tenant}/{sku}\0a/b/c", b"x{a}--{b}x\0x1--2x")
def key_templates(data):
    """A key's parts put the key together again."""
    text, _, key = text_of(data).partition("\0")
    try:
        template = KeyTemplate(text)
    except ValueError:
        return
    if parts := template.parts(key):
        assert fill(template.template, parts) == key
        assert all(parts.values())


@seeded(
    b'max-age=60, s-maxage="5"\n1\na, b\n7',
    b'private="x\\"y", no-store',
    b"\n\n\n1" + b"\nSun, 06 Nov 1994 08:49:37 GMT" * 4,
)
def cache_control(data):
    names = b"cache-control age cache-tag pannier-version expires date vary retry-after".split()
    headers = dict(zip(names, data.split(b"\n"), strict=False))
    assert retry_after(headers) >= 0
    with suppress(SourceError):
        record = read_record(b"", headers)
        limit_lifetime(record, headers, 0)
        assert 0 <= record.version < 2**64
        assert all(record.tags)
        assert record.max_ttl is None or record.max_ttl > 0


@seeded(MAGIC + bytes(72), MAGIC + b"\xff" * 72, MAGIC)
def stamp_files(data):
    """A sidecar uses what is in the file's place, or turns it down."""

    async def open_at(path):
        path.write_bytes(data)
        try:
            stamps = StampFile(path)
        except OSError:
            assert path.read_bytes() == data
            return
        assert path.read_bytes() == stamps.words.tobytes()
        stamps.close()

    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(open_at(Path(folder, "stamps")))
