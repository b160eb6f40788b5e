"""One fault, on a fleet of its own, against every cell at once.

Pod a has the activities that wait in the source or in the application. Pod b has those on the wire,
as one batch. Pod c makes the changes.

1. Each key gets its first value, which every pod reads.
2. The activities begin, and stop at their gates. Some keys change.
3. The fault strikes. While it lasts, more activities begin, and some of those end.
4. The fleet recovers, and the other keys change. Every pod reads again.
5. The gates open. Each write is read back at once, with its token.
6. After D, every pod reads every key, and the judge decides.
"""

import asyncio
import re
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from itertools import count
from time import monotonic

import grpc

from benchmarks.support.versions import WORKING_TREE
from pannier.v1 import cache_pb2 as pb
from tests.chaos import faults
from tests.chaos.history import Span
from tests.chaos.matrix.cells import (
    AFTER,
    BEFORE,
    BEGUN_WITHIN,
    ENDED_WITHIN,
    SpaceOfOriginals,
    cells_at,
    places,
)
from tests.chaos.rig import Rig
from tests.support.topologies import NEVER_MS
from tests.support.waiting import eventually

SITES = {
    "standalone": "standalone",
    "sentinel": "sentinel",
    "cluster-log": "cluster",
    "cluster-values": "cluster",
}
"""With their topologies. A Cluster has the log on one shard and the keys on another, so faults and
held requests go to each in turn."""
IDLE = "idle"
"""A namespace that no cell uses."""
MARKER = "-on-the-wire"


class Round(Rig):
    delay = 1
    detection = NEVER_MS / 1000
    redis_timeout = 2

    def __init__(self, world, kind, seed):
        super().__init__(world, kind, seed)
        self.cells = []
        """Those that have been played. Some need a fault that lasts."""
        self._at_gates = []
        self._wire_calls, self._read_backs = {}, []
        self._late_holds = []

    @classmethod
    async def play(cls, site, fault, *, only="", without="", version=WORKING_TREE):
        """Returns the finished round. `only` is a pattern that the cells' places must match."""
        chosen = [place for place in places() if re.search(only, str(place))]
        options = {"site": site, "chosen": chosen, "without": without, "version": version}
        async with cls.running(SITES[site], 0, **options) as played:
            await played._play(fault)
        return played

    def a_primary(self):
        if self._site == "cluster-values":
            return self.redis.primary(self._prefix)
        return self.redis.primary()

    def keys_to_evict(self):
        return [(cell.space.name, cell.key) for cell in self.cells]

    async def lead_up(self):
        a, b, _ = self.pods
        waiting = self._timed(BEFORE, AFTER)
        await _each(self._begin(cell, b if cell.place.is_on_the_wire else a) for cell in waiting)
        await self._send_and_hold([cell for cell in waiting if cell.place.is_on_the_wire])
        await _each(map(self._change, self._timed(BEFORE)))
        self.begin_outage(self.pods)

    async def meanwhile(self):
        # One after the other, or a load that is to end could share its batch with one that waits.
        for timing, step in (ENDED_WITHIN, self._end), (BEGUN_WITHIN, self._change):
            cells = [cell for cell in self._all_cells if cell.place.timing == timing]
            await _each(self._begin(cell, self._living()[0]) for cell in cells)
            await _each(map(step, cells))
            self.cells += cells

    async def replace_primary(self, node):
        await self.redis.promote_replica(node)

    async def time_out_wire(self):
        """Returns once pod b has given up on its held requests."""
        await asyncio.gather(*self._wire_calls.values())

    async def end_into_a_hold(self):
        """Opens pod a's gates early, and holds what it then sends to Redis past its timeout."""
        a, port = self.pods[0], self.a_primary().public_port
        self._late_holds.append(self.redis.network.hold(a.name, b"/changed-", port))
        await self._open_gates()

    async def step_wire(self):
        """Delivers one round trip of the held requests, while pod c hears nothing from Redis.

        So the tokens of the calls that return reach a pod that has the log only up to just before.
        """
        a, b, c = self.pods
        await self.reach_fleet(a)
        # A purge cannot return while a member is deaf.
        calls = [call for cell, call in self._wire_calls.items() if "purge" not in cell.key]
        with self.redis.network.silence(c.name):
            self._hold.step()
            await eventually(lambda: self._hold.caught.is_set() or all(c.done() for c in calls))
            await _after_earlier_calls(b)
            await _after_earlier_calls(c)

    async def read(self, pods, cells, *, is_redis_healthy=False, **fields):
        keys = defaultdict(list)
        for cell in cells:
            keys[cell.space].append(cell.key)
        reads = []
        for pod in pods:
            for space, names in keys.items():
                strict = {"must_be_sure": is_redis_healthy} if _has_originals(space) else {}
                reads.append(space.read_keys(pod, names, **strict, **fields))
        return [reply for replies in await asyncio.gather(*reads) for reply in replies]

    async def _start(self, site, chosen, without, version):
        await self._start_servers()
        self._site, self._prefix = site, ""
        if self.kind == "cluster":
            hash_tags = map("{{{}}}".format, count())
            log = self.redis.primary()
            self._prefix = next(tag for tag in hash_tags if self.redis.primary(tag) is not log)
        self._all_cells, self.source.workloads = cells_at(chosen, self, self._prefix)
        self.cells = [cell for cell in self._all_cells if cell.place.timing in (BEFORE, AFTER)]
        await self._start_pods([version] * 3, without)
        for pod in self.pods:
            self.world.callback(asyncio.create_task(pod.follow_retries()).cancel)
        await self._joined()

    def _settings(self, user):
        namespaces = {name: space.settings() for name, space in self.source.workloads.items()}
        return {
            "redis": self.redis.settings(user, timeout=self.redis_timeout, replica_wait=0.01),
            "namespaces": namespaces | {IDLE: {}},
            "shutdown_grace": 1,
        }

    async def _play(self, fault):
        await self._prime()
        await fault(self)
        await self._recover()
        await _each(map(self._change, self._timed(AFTER, ENDED_WITHIN)))
        await self._read_before_the_gates_open()
        await self._release_wire()
        await self._open_gates()
        await eventually(lambda: not any(pod.unrecorded for pod in self.pods))
        # Twice, since a write that failed shows on one pod first, and the others then have D.
        for _ in range(2):
            await self.read(self.pods, self.cells)
            await asyncio.sleep(self.delay)
        await self.read(self.pods, self.cells, is_redis_healthy=True)
        await _each(cell.probe(self.pods[2]) for cell in self.cells)
        self._judge()

    async def _prime(self):
        # On pod b, whose connection so learns the scripts that Redis may later forget.
        await _each(cell.prime(self.pods[1]) for cell in self._all_cells)
        await self.reach_fleet(self.pods[1])
        replies = await self.read(self.pods, [cell for cell in self._all_cells if cell.is_cached])
        assert all(reply.outcome == pb.OUTCOME_FOUND for reply in replies), "a key has no value"

    async def _begin(self, cell, pod):
        cell.pod = pod
        if not cell.place.is_on_the_wire:
            self._at_gates.append(cell)
        await cell.begin()

    async def _change(self, cell):
        is_own = cell.place.changer == "by-the-same-pod"
        await cell.change(cell.pod if is_own else self._living()[-1])

    async def _open_gates(self):
        await _each(map(self._end, list(self._at_gates)))

    async def _end(self, cell):
        self._at_gates.remove(cell)
        await cell.end()
        await self._read_back(cell)

    async def _read_back(self, cell):
        living = self._living()
        await _each(cell.read_back(pod) for pod in {cell.pod, living[-1]} if pod in living)

    async def _send_and_hold(self, cells):
        """A first write is held while the calls queue up behind it, so they leave as one batch."""
        b, network = self.pods[1], self.redis.network
        self._hold = network.hold(b.name, MARKER.encode(), self.a_primary().public_port)
        self._wire_outage = Span(monotonic())
        self.history.outages[b.name].append(self._wire_outage)
        if not cells:
            return
        first = asyncio.create_task(b.sidecar.invalidate(self._prefix + MARKER, namespace=IDLE))
        await self._hold.caught.wait()
        for cell in cells:
            self._wire_calls[cell] = call = asyncio.create_task(cell.end())
            self._read_backs.append(asyncio.create_task(self._read_back_after(call, cell)))
        await _after_earlier_calls(b)
        # A batch is the first half of a crowd, so as many calls again stand behind these.
        padding = [b.sidecar.invalidate("padding", namespace=IDLE) for _ in cells]
        self._read_backs.append(asyncio.gather(*padding, return_exceptions=True))
        await _after_earlier_calls(b)
        self._hold.step()
        await first
        # A Cluster's log is told only of the keys that their shard has changed in this round trip.
        enough = any if self._site == "cluster-log" else all
        await eventually(lambda: enough(cell.key.encode() in self._hold.requests for cell in cells))

    async def _read_back_after(self, call, cell):
        await call
        await self._read_back(cell)

    async def _recover(self):
        await self.redis.settled()
        for pod in self._free_pods():
            await self.reach_fleet(pod)
        await self._joined()
        self._end_trouble()

    async def _read_before_the_gates_open(self):
        """So that each pod holds a value that the activity's end must replace."""
        cached = [cell for cell in self.cells if cell.is_cached]
        await self.read(self._free_pods(), cached, when_loading=pb.WHEN_LOADING_RETURN)

    async def _release_wire(self):
        while self._is_wire_held() and self._hold.caught.is_set():
            await self.step_wire()
        for hold in self._hold, *self._late_holds:
            await hold.deliver()
        await asyncio.gather(*self._read_backs)
        await self.reach_fleet(self.pods[1])
        self._wire_outage.ended = monotonic()

    async def reach_fleet(self, pod):
        """Returns once the pod has logged all its changes, and every member has applied them."""

        async def purge():
            with suppress(grpc.RpcError):
                key = f"{self._prefix}none"
                return await pod.sidecar.invalidate(key, namespace=IDLE, wait_for_fleet=True)

        await eventually(purge, within=30)

    def _timed(self, *timings):
        return [cell for cell in self.cells if cell.place.timing in timings]

    def _living(self):
        return [pod for pod in self.pods if pod.is_up.is_set()]

    def _is_wire_held(self):
        return not all(call.done() for call in self._wire_calls.values())

    def _free_pods(self):
        return [pod for pod in self.pods if not (pod.name == "b" and self._is_wire_held())]


def _has_originals(space):
    return isinstance(space, SpaceOfOriginals)


async def _each(coroutines):
    await asyncio.gather(*coroutines)


async def _after_earlier_calls(pod):
    """Returns once the pod has read the calls that were begun before, as they share a socket."""
    for _ in range(2):  # The first may overtake calls whose tasks have yet to run.
        await pod.sidecar.stub.Describe(pb.DescribeRequest())


async def no_fault(rig):
    await rig.lead_up()


async def deliver_late(rig):
    """The held requests time out, and reach Redis after the pod's next ones."""
    await rig.lead_up()
    await rig.time_out_wire()


async def deliver_the_second_trip_late(rig):
    """A call on a value with tags changes it only in a later round trip."""
    await rig.lead_up()
    await rig.step_wire()
    await rig.time_out_wire()


async def deliver_the_fills_late(rig):
    """The same for the requests that end pod a's loads, leases and writes."""
    await rig.lead_up()
    await rig.end_into_a_hold()
    await rig.time_out_wire()


async def evict_and_deliver_late(rig):
    """The pod's next requests write to the evicted keys, which then look as if nothing was lost."""
    await faults.evict_keys(rig)
    await rig.time_out_wire()


async def deliver_late_to_evicted_keys(rig):
    """The keys have lost even what the pod's next requests left in them."""
    await deliver_late(rig)
    await rig.reach_fleet(rig.pods[1])
    await faults.evict(rig)


async def stall_redis(rig):
    node = rig.a_primary()
    await rig.lead_up()
    node.freeze()
    await rig.meanwhile()
    node.thaw()


async def pause_a_pod(rig):
    """Reads wait in its socket while its trust runs out. Redis is healthy, so it must ask there."""
    pod = rig.pods[0]
    await rig.lead_up()
    rig.begin_outage([pod], is_their_own=True)
    pod.sidecar.freeze()
    originals = [cell for cell in rig.cells if _has_originals(cell.space) and cell.is_cached]
    reading = asyncio.create_task(rig.read([pod], originals, is_redis_healthy=True))
    await asyncio.sleep(rig.delay)
    pod.sidecar.thaw()
    await reading


async def stop_the_busy_pods(rig):
    await _take_down(rig, rig.pods[:2], gracefully=True)


async def kill_the_busy_pods(rig):
    await _take_down(rig, rig.pods[:2], gracefully=False)


async def stop_a_pod_in_a_clean_restart(rig):
    """It cannot leave the fleet, and so misses the roll call."""
    await rig.lead_up()
    async with faults.shut_down(rig.a_primary()):
        await _replace(rig, rig.pods[2], gracefully=True)


async def kill_a_pod_before_a_loss(rig):
    """It misses the roll call, and its successor remembers nothing from before the lost writes."""
    lost = faults.lost_in_a_restart if rig.kind == "standalone" else faults.lost_in_a_failover
    async with lost(rig):
        await rig.lead_up()
        await _replace(rig, rig.pods[2], gracefully=False)


async def _take_down(rig, pods, *, gracefully):
    await rig.lead_up()
    async with AsyncExitStack() as stack:
        await _each(stack.enter_async_context(pod.down(gracefully=gracefully)) for pod in pods)
        await rig.meanwhile()


async def _replace(rig, pod, *, gracefully):
    rig.begin_outage([pod], is_their_own=True)
    await pod.restart(gracefully=gracefully)


_ANYWHERE = [
    no_fault,
    *faults.EVICTIONS,
    deliver_late,
    deliver_the_second_trip_late,
    deliver_the_fills_late,
    evict_and_deliver_late,
    deliver_late_to_evicted_keys,
    stall_redis,
    faults.restart_cleanly,
    faults.restart_from_snapshot,
    faults.restart_empty,
    pause_a_pod,
    stop_the_busy_pods,
    kill_the_busy_pods,
    stop_a_pod_in_a_clean_restart,
    kill_a_pod_before_a_loss,
]
FAULTS = {
    site: _ANYWHERE if site == "standalone" else [*_ANYWHERE, *faults.FAILOVERS] for site in SITES
}
