"""A sidecar that is stopped for 75 ms of every 100, as under a CPU limit."""

import asyncio
import select
import time
from collections import Counter
from functools import partial

from benchmarks.support.data import make_key
from pannier.io.messages import MessageReader
from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.rpc.read_stream import PATH
from tests.long.stress.stage import case
from tests.long.vitals import cpu_seconds
from tests.stress.calls import ASIDE, connected, load
from tests.support.read_stream import encode, read

KEYS = 10_000


async def on_a_quarter_core(pod, work):
    running = asyncio.ensure_future(work)
    while not running.done():
        pod.freeze()
        await asyncio.sleep(0.075)
        pod.thaw()
        await asyncio.sleep(0.025)
    return running.result()


@case
async def hits_on_a_quarter_core(pod):
    """20,000 streams of hits. A reply that is not from L1 ends the load."""
    await load(pod, keys=100, method="Set", calls=100)
    await load(pod, keys=100, tiers="l1,l2", calls=100)
    flood = partial(load, pod, keys=100, connections=20, streams=1000)
    before = cpu_seconds(pod)
    share = (await flood(seconds=2)).calls / (cpu_seconds(pod) - before) / 4
    report = await on_a_quarter_core(pod, flood(seconds=10))
    percent = round(100 * report.calls / (share * report.seconds))
    assert percent >= 80, f"it served {percent}% of what its share of the core can"
    return Counter(OK=report.calls, percent_of_its_share=percent)


async def look_ups_on_a_quarter_core(stage, offer, floor):
    """Twice the L2 look-ups that it can make arrive, then ten times as many, and then a third.

    They have 2 s deadlines. `offer` returns how many replies were in time, and how many calls there
    were. At twice, the replies must be `floor` percent of what its CPU time can serve.
    """
    pod = await stage.start(max_entries=100)
    await load(pod, keys=KEYS, method="Set", calls=KEYS, streams=500)

    async def measure(work):
        before = cpu_seconds(pod)
        return await on_a_quarter_core(pod, work), cpu_seconds(pod) - before

    steady, seconds = await measure(load(pod, keys=KEYS, tiers="l1,l2", streams=400, seconds=3))
    capacity, counts = steady.calls / seconds, Counter()
    for overload in 2, 10:
        (in_time, _), seconds = await measure(offer(pod, overload * capacity / 4, 20 / overload))
        counts["OK"] += in_time
        counts[f"percent_at_{overload}x"] = round(100 * in_time / seconds / capacity)
    assert counts["percent_at_2x"] >= floor, f"too few replies were in time: {counts}"
    (afterwards, offered), _ = await measure(offer(pod, capacity / 12, 2))
    assert afterwards == offered
    assert not await pod.metric("cache_trust_lost_total")
    refused = await pod.metric("cache_transport_shed_total", cause="late_read")
    return Counter(counts, RESOURCE_EXHAUSTED=int(refused))


@case
async def l2_gets_on_a_quarter_core(stage):
    async def offer(pod, rate, seconds):
        calls = {"keys": KEYS, "tiers": "l1,l2", "connections": 4, "deadline": "2s"}
        report = await load(pod, **calls, rate=rate, seconds=seconds, may_fail=True)
        return report.calls, report.calls + sum(report.failures.values())

    # To read a call and refuse it costs about a quarter of a look-up, which leaves less for those.
    return await look_ups_on_a_quarter_core(stage, offer, floor=55)


@case
async def l2_stream_on_a_quarter_core(stage):
    """As in the client packages, the reads that flow control holds back wait in order."""

    def offer(pod, rate, seconds):
        count, reader = int(rate * seconds), MessageReader()
        keys = (make_key(200, n % KEYS) for n in range(count))
        messages = [encode(read(n, key, 2000, namespace=ASIDE)) for n, key in enumerate(keys)]
        sent = answered = in_time = 0
        with connected(pod, 1) as (client,):
            stream_id, began = client.begin(path=PATH, end=False), time.monotonic()
            body = client.responses[stream_id].body
            while answered < count:
                due = min(int((elapsed := time.monotonic() - began) * rate), count)
                client.h2.send_data(stream_id, b"".join(messages[sent:due]))
                sent = due
                client.flush()
                if select.select([client.socket], [], [], 0.002)[0]:
                    client.receive()
                for message in reader.feed(bytes(body)):
                    for answer in pb.GetStreamResponse.FromString(message).answers:
                        answered += 1
                        in_time += bool(answer.response.value) and elapsed < answer.id / rate + 2
                body.clear()
        return in_time, count

    return await look_ups_on_a_quarter_core(stage, partial(asyncio.to_thread, offer), floor=90)
