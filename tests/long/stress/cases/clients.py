"""Clients that send too much, or too slowly, or never read."""

import asyncio
import time
from collections import Counter
from contextlib import suppress

import grpc

from pannier_sidecar.rpc.read_stream import PATH
from pannier_sidecar.rpc.transport import frame
from tests.long.origins import SIZES, compressed_zeros
from tests.long.stress.stage import case
from tests.long.vitals import stalling_no_hit
from tests.stress.calls import ASIDE, WRITTEN, connected, expect, flood_stream, gets, request
from tests.support.read_stream import encode, read
from tests.support.sidecar import NAMESPACE
from tests.transport.raw_client import LARGEST_WINDOW

# Long enough for the sidecar to have taken all that it will, and to have dropped whom it will.
STALL = 4


async def never_read(pod, connections, calls, window):
    def run():
        with connected(pod, connections, window=window) as clients:
            for client in clients:
                for call in calls:
                    client.begin(**call)
                with suppress(ConnectionError):
                    client.flush()
            time.sleep(STALL)
            return Counter(stalled=connections)

    return await asyncio.to_thread(run)


async def never_finish(pod, connections, streams, size):
    call = request("Set", namespace=ASIDE, key="k", record={"value": bytes(size)})
    return await keep_sending(pod, connections, [call | {"body": call["body"][:-1]}] * streams)


async def keep_sending(pod, connections, calls, **options):
    def run():
        with connected(pod, connections, **options) as clients:
            for client in clients:
                for call in calls:
                    client.begin(**call, end=False)
            sending, until = set(clients), time.monotonic() + STALL
            while time.monotonic() < until:
                for client in list(sending):
                    try:
                        client.sync()
                    except ConnectionError:
                        sending.remove(client)
                time.sleep(0.005)
            return Counter(stalled=connections)

    return await asyncio.to_thread(run)


async def cache_distinct_values(pod, count):
    for number in range(count):
        record = {"value": bytes([number]) * SIZES["large"]}
        await pod.call("Set", namespace=ASIDE, key=str(number), record=record)
        await pod.get(str(number), namespace=ASIDE)


@case
async def connections_2000(pod):
    await pod.get("small")
    return await expect(pod, "OK", [request("Get", key="small")] * 20_000, 2000)


@case
async def cancel_100_000(pod):
    """Each waits for a key of its own, which the origin never answers."""

    def run():
        with connected(pod, 1) as (client,):
            for batch in range(100):
                streams = [client.begin(**call) for call in gets(f"hang-{batch}", 1000)]
                client.sync()
                for stream_id in streams:
                    if not client.responses[stream_id].closed:
                        client.h2.reset_stream(stream_id)
                client.sync()
                client.responses.clear()
            last = client.call(**request("Get", namespace=ASIDE, key="k"))
            assert last.code == grpc.StatusCode.OK, last.details
        return Counter(cancelled=100_000)

    return await asyncio.to_thread(run)


@case
async def never_read_200_clients(pod):
    await pod.get("large")
    return await never_read(pod, 200, [request("Get", key="large")] * 10, LARGEST_WINDOW)


@case
async def never_read_2000_closed_windows(pod):
    await pod.get("large")
    return await never_read(pod, 2000, [request("Get", key="large")], 0)


@case
async def never_read_small_replies(pod):
    await pod.get("medium")
    return await never_read(pod, 20, [request("Get", key="medium")] * 10_000, 0)


@case
async def never_finish_200_clients(pod):
    return await never_finish(pod, 200, 1, 2_000_000)


@case
async def never_finish_one_client(pod):
    return await never_finish(pod, 1, 300, 1_000_000)


@case
async def large_hits(pod):
    await pod.get("large")
    return await expect(pod, "OK", [request("Get", key="large")] * 1000, 200)


@case
async def never_read_distinct_large_values(pod):
    """No two replies are equal, so the sidecar cannot keep one copy for all."""
    await cache_distinct_values(pod, 20)
    calls = [request("Get", namespace=ASIDE, key=str(number)) for number in range(20)]
    return await never_read(pod, 500, calls, 0)


@case
async def get_many_distinct_large_values(pod):
    await cache_distinct_values(pod, 20)
    keys = [str(number % 20) for number in range(203)]
    calls = [request("GetMany", namespace=ASIDE, keys=keys[at : at + 4]) for at in range(200)]
    return await expect(pod, "OK", calls, 100)


@case
async def large_sets(pod):
    call = request("Set", namespace=ASIDE, key="k", record={"value": bytes(SIZES["large"])})
    return await expect(pod, "OK", [call] * 400, 200)


@case
async def large_stampede(pod):
    return await expect(pod, "OK", [request("Get", key="late")] * 1000, 10)


@case
async def large_misses(pod):
    return await expect(pod, "OK", gets("large", 500), 10)


@case
async def get_many_large_values(pod):
    keys = [f"large-{number}" for number in range(4)]
    await pod.get_many(keys)
    return await expect(pod, "OK", [request("GetMany", keys=keys)] * 200, 100)


@case
async def get_many_10_000_hits(pod):
    keys = [f"small-{number}" for number in range(100)]
    await pod.get_many(keys)
    return await expect(pod, "OK", [request("GetMany", keys=keys * 100)] * 200, 50)


@case
async def get_many_10_000_misses(pod):
    calls = [
        request("GetMany", keys=[f"hang-{call}-{number}" for number in range(10_000)])
        for call in range(30)
    ]
    return await expect(pod, "OK", calls, 10)


@case
async def get_many_large_hits_and_a_miss(pod):
    keys = [f"large-{number}" for number in range(3)]
    await pod.get_many(keys)
    return await expect(pod, "OK", [request("GetMany", keys=[*keys, "hang"])] * 200, 20)


@case
async def sets_while_the_origin_hangs(pod):
    call = request("Set", namespace=WRITTEN, key="hang", record={"value": bytes(60_000)})
    statuses = "DEADLINE_EXCEEDED RESOURCE_EXHAUSTED"
    return await expect(pod, statuses, [call] * 5000, 10)


@case
async def compressed_requests(pod):
    """Each is 1 GiB of zeros."""
    packed = compressed_zeros(1024)
    call = request("Get") | {
        "body": b"\1" + frame(packed)[1:],
        "headers": {"grpc-encoding": "gzip"},
    }
    return await expect(pod, "RESOURCE_EXHAUSTED", [call] * 100, 20)


@case
async def stream_read_slowly(pod):
    """One GetStream asks for 10 GB, and reads 64 KiB of it every 10 ms."""
    await cache_distinct_values(pod, 20)
    message = encode(*(read(n, str(n % 20), namespace=ASIDE) for n in range(10_000)))

    def run():
        with connected(pod, 1, window=64 << 10) as (client,):
            stream_id = client.begin(message, path=PATH, end=False)
            response, until = client.responses[stream_id], time.monotonic() + STALL
            while time.monotonic() < until:
                client.exchange()
                time.sleep(0.01)
            assert not response.closed, response.headers
            return Counter(megabytes=len(response.body) // 1_000_000)

    return await asyncio.to_thread(run)


@case
async def streams_never_read(pod):
    await cache_distinct_values(pod, 20)
    reads = (read(n, str(n % 20), namespace=ASIDE) for n in range(1000))
    return await never_read(pod, 200, [{"body": encode(*reads), "path": PATH, "end": False}], 0)


@case
async def streams_flooded_and_never_read(pod):
    """Each sends as many small reads as flow control allows."""
    await pod.get("small")
    body = encode(*(read(n, "small") for n in range(1000))) * 100
    return await keep_sending(pod, 100, [{"body": body, "path": PATH}], window=0)


@case
async def stream_flooded_with_hits(pod):
    await pod.get("small")
    async with stalling_no_hit(pod) as figures:
        endings = await flood_stream(pod, [read(n, "small") for n in range(200_000)])
    assert await pod.metric("cache_l1_hit_total", namespace=NAMESPACE) == 200_000
    return endings + figures


@case
async def stream_flooded_with_misses(pod):
    """The origin hangs."""
    return await flood_stream(pod, [read(n, f"hang-{n}", timeout_ms=2000) for n in range(100_000)])
