"""What real clients rarely send: odd splits, damage and wrong headers."""

import gzip
import itertools
import random
import socket
import struct
import zlib
from contextlib import suppress

import pytest
from google.protobuf.message import DecodeError
from grpc import StatusCode

from pannier_sidecar.rpc.transport import frame
from tests.transport.interop import HIT, MAX_MESSAGE_BYTES, UNARY, pb
from tests.transport.raw_client import RawClient, encode

UPLOAD = "/interop.Interop/Upload"
GZIP = {"grpc-encoding": "gzip"}
INTERNAL, EXHAUSTED = StatusCode.INTERNAL, StatusCode.RESOURCE_EXHAUSTED


@pytest.fixture
def client(ours):
    with RawClient(ours) as client:
        yield client


def compressed(message):
    return b"\x01" + frame(message)[1:]


def random_body(rng, count):
    body = b""
    for _ in range(count):
        payload = rng.randbytes(rng.choice([0, 1, 5, 60, 400, 20_000]))
        message = pb.Request(payload=payload).SerializeToString()
        body += (
            compressed(gzip.compress(message, mtime=0)) if rng.random() < 0.4 else frame(message)
        )
    return body


def damage(rng, body):
    at = rng.randrange(min(len(body), rng.choice([5, 30, len(body)])))
    return rng.choice(
        [
            body[:at],
            body[:at] + body[at + 1 :],
            body[:at] + rng.randbytes(rng.randint(1, 6)) + body[at:],
            body[:at] + bytes([body[at] ^ 1 << rng.randrange(8)]) + body[at + 1 :],
        ]
    )


def requests_in(body):
    """An independent reading of a whole body. None if anything about it is wrong."""
    requests = []
    try:
        while body:
            flag, length = struct.unpack(">BI", body[:5])
            message, body = body[5 : 5 + length], body[5 + length :]
            if flag > 1 or len(message) < length or (flag and not message):
                return None
            if flag:
                zlib.decompress(message, wbits=31)  # gzip alone lets reserved flags pass
                message = gzip.decompress(message)
            requests.append(pb.Request.FromString(message))
    except (struct.error, OSError, EOFError, zlib.error, DecodeError):
        return None
    return requests


def send_in_pieces(rng, client, path, body):
    """Splits the body into DATA frames, and those into writes, at random."""
    stream_id = client.begin(path=path, end=False, headers=GZIP)
    cuts = sorted(rng.randint(0, min(len(body), rng.choice([8, len(body)]))) for _ in range(4))
    pieces = [body[a:b] for a, b in itertools.pairwise([0, *cuts[: rng.randint(0, 4)], len(body)])]
    pieces += [b""] * rng.randint(0, 1)
    for number, piece in enumerate(pieces, 1):
        if client.responses[stream_id].closed:
            break
        client.h2.send_data(stream_id, piece, end_stream=number == len(pieces))
        data = client.h2.data_to_send()
        cut = rng.randint(0, len(data))
        client.socket.sendall(data[:cut])
        client.socket.sendall(data[cut:])
        if rng.random() < 0.3:
            client.sync()
    return client.wait(stream_id)


@pytest.mark.parametrize("seed", range(4))
def test_any_split_gives_the_oracles_answer(servers, seed):
    rng = random.Random(seed)
    with (
        RawClient(servers["nghttp2"]["tcp"]) as ours,
        RawClient(servers["grpcio"]["tcp"]) as oracle,
    ):
        for _ in range(100):
            path, count = rng.choice([(UNARY, 1), (UPLOAD, rng.randrange(4))])
            body = random_body(rng, count)
            expected = oracle.call(body, path=path, headers=GZIP).reply
            assert send_in_pieces(rng, ours, path, body).reply == expected


@pytest.mark.parametrize("seed", range(4))
def test_damage_fails_its_own_call_with_a_cause_and_no_other(client, seed):
    rng = random.Random(seed)
    bystander = client.begin(encode(payload=b"12"), path=UPLOAD, end=False)
    refused = 0
    for _ in range(400):
        path, count = rng.choice([(UNARY, 1), (UPLOAD, rng.randint(1, 3))])
        body = damage(rng, random_body(rng, count))
        requests = requests_in(body)
        response = send_in_pieces(rng, client, path, body)
        if requests is None or (path == UNARY and len(requests) != 1):
            assert response.code in (INTERNAL, EXHAUSTED)
            assert response.details
            refused += 1
        else:
            assert response.reply.received_crc == zlib.crc32(b"".join(r.payload for r in requests))
    assert 200 < refused < 400
    client.h2.send_data(bystander, encode(payload=b"345"), end_stream=True)
    assert client.wait(bystander).reply.received_bytes == 5


@pytest.mark.parametrize("seed", range(2))
def test_damaged_http2_harms_no_other_connection(ours, client, seed):
    rng = random.Random(seed)
    for _ in range(150):
        with RawClient(ours) as victim, suppress(ConnectionError):
            victim.begin(encode(payload=HIT))
            victim.begin(encode(payload=b"miss"), path=rng.choice([UNARY, UPLOAD]))
            victim.socket.sendall(damage(rng, victim.h2.data_to_send()))
            victim.socket.shutdown(socket.SHUT_WR)
            while victim.socket.recv(65536):
                pass
    assert client.call(encode(payload=HIT)).reply.from_shortcut


@pytest.mark.parametrize(
    ("body", "headers", "code", "cause"),
    [
        (b"", {}, INTERNAL, "got none"),
        (encode(payload=HIT) * 2, {}, INTERNAL, "got more"),
        (encode(payload=HIT)[:-1], {}, INTERNAL, "middle of a message"),
        (b"\x02" + encode(payload=HIT)[1:], {}, INTERNAL, "flag is 2"),
        (b"\x00\xff\xff\xff\xff", {}, EXHAUSTED, f"limit of {MAX_MESSAGE_BYTES}"),
        (compressed(gzip.compress(b"")), {}, INTERNAL, "needs a grpc-encoding"),
        (compressed(b"plain"), GZIP, INTERNAL, "damaged"),
        (compressed(gzip.compress(b"")[:-1]), GZIP, INTERNAL, "wrong length"),
        (compressed(gzip.compress(bytes(30 << 20))), GZIP, EXHAUSTED, "decompressed"),
        (encode(), {"grpc-timeout": "soon"}, INTERNAL, "'soon' is malformed"),
        (encode(), {"grpc-timeout": "123456789S"}, INTERNAL, "malformed"),
        (encode(payload=HIT), {"grpc-encoding": "br"}, StatusCode.UNIMPLEMENTED, "'br'"),
        (encode(payload=HIT), {":method": "PUT"}, INTERNAL, "POST"),
        (encode(payload=HIT), {"content-type": "text/plain"}, INTERNAL, "application/grpc"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(client, body, headers, code, cause):
    assert client.call(encode(payload=HIT)).reply.from_shortcut
    response = client.call(body, headers=headers)
    assert response.code == code
    assert cause in response.details
    assert client.call(encode(payload=HIT)).reply.from_shortcut


def test_refusals_say_what_would_be_accepted(client):
    unknown = client.call(encode(), headers={"grpc-encoding": "br"})
    assert b"gzip" in unknown.headers[b"grpc-accept-encoding"]
    assert client.call(b"", headers={"content-type": "text/plain"}).headers[b":status"] == b"415"


def test_a_message_past_the_limit_is_refused_before_it_is_sent(client):
    assert client.call(struct.pack(">BI", 0, MAX_MESSAGE_BYTES + 1), end=False).code == EXHAUSTED


@pytest.mark.parametrize("timeout", ["1H", "60M", "3600S", "3600000m"])
def test_timeout_units(client, timeout):
    assert (
        3500 < client.call(encode(), headers={"grpc-timeout": timeout}).reply.seconds_left <= 3600
    )


@pytest.mark.parametrize("timeout", ["20m", "20000u", "20000000n"])
@pytest.mark.parametrize("end", [True, False])
def test_the_server_keeps_a_deadline_that_the_client_forgets(client, gate, timeout, end):
    response = client.call(encode(gate=gate), end=end, headers={"grpc-timeout": timeout})
    assert response.code == StatusCode.DEADLINE_EXCEEDED
    ask = frame(pb.Gate(name=gate).SerializeToString())
    seen = pb.Gate.FromString(bytes(client.call(ask, path="/interop.Interop/Observe").body[5:]))
    assert seen.cancelled == seen.arrived


def test_a_long_status_message_is_cut_between_characters(client):
    response = client.call(encode(status_code=3, status_message="☺" * 100_000))
    assert (response.code, set(response.details)) == (StatusCode.INVALID_ARGUMENT, {"☺"})
    assert len(response.headers[b"grpc-message"]) < 8000


def test_a_hit_takes_the_shortcut_however_it_arrives(client):
    rng = random.Random(0)
    message = pb.Request(payload=HIT).SerializeToString()
    for body in [frame(message), compressed(gzip.compress(message))] * 20:
        assert send_in_pieces(rng, client, UNARY, body).reply.from_shortcut


def test_a_connection_may_mix_methods_and_headers(client):
    rng = random.Random(0)
    for _ in range(300):
        path = rng.choice([UNARY, UNARY, UPLOAD])
        names = rng.sample(["grpc-timeout", "traceparent", "user-agent"], rng.randrange(4))
        headers = {name: f"{rng.randint(100, 999)}S" for name in names}
        reply = client.call(encode(payload=HIT), path=path, headers=headers).reply
        assert reply.from_shortcut == (path == UNARY)


@pytest.mark.parametrize("seed", range(2))
def test_a_stream_may_mix_small_and_large_messages(client, seed):
    rng = random.Random(seed)
    payloads = [rng.randbytes(rng.choice([1, 30_000, 65_530, 70_000, 900_000])) for _ in range(40)]
    reply = client.call(b"".join(encode(payload=each) for each in payloads), path=UPLOAD).reply
    assert reply.received_crc == zlib.crc32(b"".join(payloads))
