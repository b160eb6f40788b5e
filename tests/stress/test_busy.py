"""A sidecar with more calls than it can serve still follows the log, and says what it sheds."""

import asyncio
import tracemalloc

import pytest

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.rpc.read_stream import PATH
from pannier_sidecar.rpc.transport import PREFIX_BYTES, budget
from tests.stress.calls import connected, expect, flood_stream, request
from tests.support.read_stream import answers_in, encode, read
from tests.support.sidecar import NAMESPACE
from tests.support.waiting import eventually, growth_by_turn

CONNECTIONS, STREAMS = 20, 1000


def causes_logged(pod):
    return [line["cause"] for line in pod.logs() if "cause" in line]


async def test_the_log_comes_before_a_flood_of_hits(world, redis):
    """The flood and then an invalidation arrive while the sidecar is stopped."""
    patient = {"max_invalidation_delay": 60}
    busy = await world.sidecar_process(redis, **patient)
    other = await world.sidecar(redis, **patient)
    await busy.call("Set", key="k", record={"value": b"old"})
    await busy.serves("k", b"old")
    get = request("Get", key="k")

    def count_hits(client, streams):
        replies = (bytes(client.wait(stream_id).body[PREFIX_BYTES:]) for stream_id in streams)
        return sum(pb.GetResponse.FromString(reply).tier == pb.TIER_L1 for reply in replies)

    with connected(busy, CONNECTIONS) as clients:
        for client in clients:
            assert count_hits(client, [client.begin(**get)]) == 1
        busy.freeze()
        floods = {client: [client.begin(**get) for _ in range(STREAMS)] for client in clients}
        for client in clients:
            client.flush()
        await other.invalidate("k")
        busy.thaw()
        hits = await asyncio.to_thread(lambda: sum(map(count_hits, floods, floods.values())))
    assert hits < CONNECTIONS * STREAMS / 2


async def test_dropped_clients_are_counted_and_their_cause_is_logged(world):
    pod, value = await world.sidecar_process(), bytes(1_000_000)
    count = budget.SHORT_BYTES // len(value) + 20
    await pod.call("Set", key="k", record={"value": value})
    for n in range(count):  # Equal replies would share one copy.
        await pod.call("Set", key=str(n), record={"value": value[n:]})
    with connected(pod, count, window=0) as clients:
        for n, client in enumerate(clients):
            client.begin(**request("Get", key=str(n)))
            client.flush()

        async def many_are_dropped():
            return await pod.metric("cache_transport_shed_total", cause="stalled_client") > 10

        await eventually(many_are_dropped)
    assert causes_logged(pod) == ["stalled_client"]
    assert await pod.value("k") == value


@pytest.mark.parametrize("calls_per_write", [1, 400], ids=["call by call", "headers first"])
async def test_only_misses_that_waited_half_their_deadline_are_refused(world, calls_per_write):
    pod = await world.sidecar_process()
    await pod.call("Set", key="hit", record={"value": b"v"})
    await pod.serves("hit", b"v")
    hurried = {"headers": {"grpc-timeout": "10m"}}
    calls = {
        "miss": request("Get", key="miss") | hurried,
        "batch": request("GetMany", keys=["miss"]) | hurried,
        "hit": request("Get", key="hit") | hurried,
        "patient": request("Get", key="miss") | {"headers": {"grpc-timeout": "1H"}},
        "invalidation": request("Invalidate", keys=["other"]) | hurried,
    }

    def find_refused(client, rounds):
        kinds, data = {}, []
        for kind in [*calls] * rounds:
            kinds[client.begin(**calls[kind])] = kind
            if len(kinds) % calls_per_write == 0:
                data.append(client.h2.data_to_send())
        client.socket.sendall(b"".join(data))
        codes = {stream_id: client.wait(stream_id).code.name for stream_id in kinds}
        return {kinds[each] for each, code in codes.items() if code == "RESOURCE_EXHAUSTED"}

    with connected(pod, 1) as (client,):
        assert await asyncio.to_thread(find_refused, client, 1900) == {"miss", "batch"}
        assert await asyncio.to_thread(find_refused, client, 1) == set()
    assert await pod.metric("cache_transport_shed_total", cause="late_read")
    assert causes_logged(pod) == ["late_read"]


async def test_reads_that_waited_half_their_deadline_on_a_stream_are_refused(world):
    """Thousands are held up, here by two answers that the client does not read yet."""
    pod, count = await world.sidecar(), 5000
    with connected(pod, 1, window=1) as (client,):
        stream_id = client.begin(encode(read(count, "miss")), path=PATH, end=False)
        # One answer must be half sent before the other is ready, or both leave in one message.
        while not client.responses[stream_id].body:
            await asyncio.to_thread(client.exchange)
        client.h2.set_local_window_size(0, stream_id=stream_id)
        client.h2.send_data(stream_id, encode(read(count + 1, "miss")))
        client.flush()
        await pod.reaches("cache_read_duration_seconds_count", 2, tier="miss")
        for n in range(count):
            timeout_ms = 400 if n % 2 else 3_600_000
            client.h2.send_data(stream_id, encode(read(n, "miss", timeout_ms)))
        client.h2.end_stream(stream_id)

        async def has_sent_all():
            await asyncio.to_thread(client.upload)
            return not client.h2.queued_body_size()

        await eventually(has_sent_all)
        await asyncio.sleep(0.25)  # Half of the deadline, and a little more.
        client.h2.set_local_window_size(1 << 30, stream_id=stream_id)
        response = await asyncio.to_thread(client.wait, stream_id)
    answers = answers_in(memoryview(response.body))
    refused = [each.id for each in answers if each.response.outcome == pb.OUTCOME_FAILED]
    assert len(answers) == count + 2
    assert sorted(refused) == list(range(1, count, 2))
    assert await pod.metric("cache_transport_shed_total", cause="late_read") == count / 2


@pytest.mark.parametrize("at_a_time", [1, 10_000])
async def test_a_flood_on_one_stream_lets_the_loop_turn(world, at_a_time):
    pod = await world.sidecar()
    await pod.call("Set", key="k", record={"value": b"v"})
    await pod.serves("k", b"v")
    table = pod.daemon.cache.namespaces[NAMESPACE].store.table
    with growth_by_turn(lambda: table.hits) as hits:
        await flood_stream(pod, [read(n, "k") for n in range(20_000)], at_a_time)
    assert sum(hits) == 20_000
    assert max(hits) <= 4000


@pytest.mark.parametrize("kind", ["keys", "tags"])
async def test_a_large_invalidate_lets_the_loop_turn(world, redis, kind):
    a, b = [await world.sidecar(redis) for _ in range(2)]
    sent, heard = (pod.daemon.cache.namespaces[NAMESPACE].store.stats for pod in (a, b))
    call = request("Invalidate", **{kind: [f"n{number}" for number in range(10_000)]})
    with (
        growth_by_turn(sent.invalidations.total) as here,
        growth_by_turn(heard.invalidations.total) as there,
    ):
        await expect(a, "OK", [call])
        await eventually(lambda: sum(there) == 10_000)
    assert max(here + there) <= 4000


async def test_streams_that_are_not_read_hold_no_copies_of_a_large_value(world, monkeypatch):
    monkeypatch.setattr(budget, "SHORT_BYTES", 2 << 20)
    pod, streams = await world.sidecar(), 30
    await pod.call("Set", key="k", record={"value": bytes(1_000_000)})
    await pod.get("k")
    with connected(pod, streams, window=0) as clients:
        tracemalloc.start()
        world.callback(tracemalloc.stop)
        for client in clients:
            client.begin(encode(read(1, "k")), path=PATH, end=False)
            client.flush()
        await eventually(lambda: pod.metric("cache_transport_shed_total"))
        assert tracemalloc.get_traced_memory()[1] < streams * 1_000_000 / 2
