"""One fleet on one deployment, in rounds: faults under traffic, recovery, then judgement.

The seed fixes the draws. The machine's timing still varies, so a run is not an exact replay.
"""

import asyncio
import itertools
import json
import sys
from collections import Counter
from pathlib import Path
from random import Random
from time import monotonic

from benchmarks.support.versions import WORKING_TREE
from pannier_sidecar.fleet.redis.connection import LONGEST_PAUSE
from tests.chaos import absences, atomics, faults, probes, workloads, writes
from tests.chaos.history import Read, Result, Span
from tests.chaos.rig import Rig
from tests.support.waiting import eventually

WORKLOADS = [
    workloads.ReadThrough,
    workloads.ShortLived,
    workloads.Lenient,
    workloads.CacheAside,
    absences.ComingAndGoing,
    absences.ComingAndGoingAside,
    writes.NoOrigin,
    writes.Versioned,
    writes.GetQuerySet,
    atomics.Atomics,
    atomics.Sessions,
    writes.WriteAround,
    writes.WriteThrough,
    writes.WriteBehind,
    writes.Commits,
]
READERS_PER_POD, READ_PAUSE = 3, 0.01
WRITERS_PER_POD, WRITE_PAUSE = 2, 0.04
NEAR_READER = str(Path(__file__).with_name("near_reader.py"))


class RandomRig(Rig):
    """Its traffic never stops, and its faults strike at random moments."""

    delay = 0.5
    detection = 0.8

    def __init__(self, world, kind, seed):
        super().__init__(world, kind, seed)
        self.faults = Counter()
        self._plan = Random(f"{seed} {kind} faults")
        self._traffic = []

    def a_primary(self):
        """The log's, at least half of the time."""
        return self.random.choice([self.redis.primary(), self.random.choice(self.redis.shards)[0]])

    async def lead_up(self):
        await faults.a_while(self)

    async def meanwhile(self):
        await faults.a_while(self)

    async def begin_loss(self):
        await super().begin_loss()
        await self.redis.allow_failovers(True)

    async def replace_primary(self, node):
        await self.redis.replaced(node)

    async def _inflict(self, chosen, *where):
        for fault in chosen:
            await asyncio.sleep(self.random.uniform(0, self.delay))
            await fault(self, *where)
            self.faults[fault.__name__] += 1

    async def _inflict_on_redis(self, fault):
        await self._inflict([fault])
        await self.redis.allow_failovers(False)

    async def _stop_traffic(self, only=None):
        tasks = [task for task in self._traffic if only in (None, task.get_name())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _check_traffic(self):
        """Raises what has ended a reader or a writer."""
        for task in self._traffic:
            if task.done() and not task.cancelled():
                task.result()


class Trial(RandomRig):
    """The traffic is gRPC's."""

    async def play_round(self, on_redis, on_pods=None):
        """One fault in Redis, or none, while pods get faults of their own."""
        on_pods = on_pods or (faults.ON_A_RELEASE if self.has_releases else faults.ON_A_POD)
        pods = self._plan.sample(self.pods, self._plan.randint(1, 2))
        self.begin_outage(pods, is_their_own=True)
        if on_redis:
            self.begin_outage(self.pods)
        async with self._held.across_the_block():
            async with asyncio.TaskGroup() as group:
                if on_redis:
                    group.create_task(self._inflict_on_redis(on_redis))
                for pod in pods:
                    group.create_task(self._inflict(self._plan.choices(on_pods, k=2), pod))
            await self.redis.settled()
            await self._recovered()
        self._judge()

    async def restart_under_a_client(self, *, then_reads):
        pod = self._plan.choice(self.pods)
        self.begin_outage([pod], is_their_own=True)
        await self._kept.run(pod, then_reads=then_reads)
        self._end_trouble()
        self.faults["kill_under_a_client"] += 1
        self._judge()

    async def replace(self, pods, version):
        """One step of a rolling deploy."""
        self.begin_outage(pods, is_their_own=True)
        await asyncio.gather(*(pod.replace(version) for pod in pods))
        await self._recovered()
        self._judge()

    def redis_faults(self):
        """Every kind in turn, and a round with none."""
        return itertools.cycle([*faults.ON_REDIS[self.kind], None])

    async def finish(self):
        """Lets the last changes come due while the reads go on."""
        await self._stop_traffic(only="writer")
        for workload in self.workloads:
            await eventually(workload.is_settled)
        await eventually(lambda: not any(pod.unrecorded for pod in self.pods))
        await asyncio.sleep(2 * self.delay)
        await self._stop_traffic()
        self._judge()

    def hot_keys(self, count):
        chosen = self.random.choices(self.workloads, k=count)
        return [(workload.name, workload.hot_key()) for workload in chosen]

    def keys_to_evict(self):
        """Pairs of a namespace and a key."""
        return self.hot_keys(50) + [(self._held.name, key) for key in self._held.keys[::2]]

    async def begin_loss(self):
        if self.has_releases:  # 0.2.0 ends sessions and counters with the copies.
            self.begin_wipe()
        await super().begin_loss()

    async def _start(self, kinds=WORKLOADS, without="", near=True, versions=(WORKING_TREE,) * 3):
        """Each of `versions` is one pod's at the start, and for good that of its client."""
        self.has_releases = any(version != WORKING_TREE for version in versions)
        await self._start_servers()
        self.workloads = [kind(self) for kind in kinds]
        self._kept, self._held = probes.KeptInvalidation(self), probes.HeldLoads(self)
        self._probes = [probes.Cold(self), probes.Overwritten(self)]
        everything = *self.workloads, *self._probes, self._kept, self._held
        self.source.workloads = {each.name: each for each in everything}
        for workload in self.workloads:
            await workload.start()
        await self._start_pods(versions, without)
        await self._recovered()
        self.world.push_async_callback(self._stop_traffic)
        self._start_traffic(near)

    def _settings(self, user):
        """Pod c leans on Redis, through a replica where there is one. The others lean on L1."""
        redis = self.redis.settings(user, timeout=self.delay, replica_wait=0.01)
        if user == "c" and self.kind == "sentinel":
            redis["read_from"] = "replicas"
        namespaces = {
            name: workload.settings_for(user) | {"l1_ttl": 0.1 if user == "c" else 60}
            for name, workload in self.source.workloads.items()
        }
        return {"redis": redis, "namespaces": namespaces, "shutdown_grace": 3}

    async def _recovered(self):
        await self._joined()
        for workload in self.workloads:
            await workload.recovered()
        for probe in self._probes:
            await probe.run()
        self._end_trouble()

    def _judge(self):
        self._check_traffic()
        super()._judge()

    async def _note_stalls(self):
        """The proxies run on this loop, so a long pause of it, as for judging, cuts pods off."""
        while True:
            began = monotonic()
            await asyncio.sleep(self.delay / 10)
            if (ended := monotonic()) - began > self.delay:
                self.history.counts["stalls of the checker"] += 1
                # A pod that timed out pauses before it connects again.
                for pod in self.pods:
                    self.history.outages[pod.name].append(Span(began, ended + LONGEST_PAUSE))

    def _start_traffic(self, near):
        self._traffic.append(asyncio.create_task(self._note_stalls()))
        for pod in self.pods:
            self._traffic.append(asyncio.create_task(pod.follow_retries()))
            roles = [("reader", "read", READ_PAUSE)] * READERS_PER_POD
            for role, act, pause in roles + [("writer", "change", WRITE_PAUSE)] * WRITERS_PER_POD:
                self._traffic.append(asyncio.create_task(self._repeat(pod, act, pause), name=role))
        if near:
            self._traffic += [asyncio.create_task(self._read_near(pod)) for pod in self.pods[:2]]

    async def _repeat(self, pod, act, pause):
        weights = [workload.weight for workload in self.workloads]
        while True:
            await asyncio.sleep(self.random.uniform(0, 2 * pause))
            await pod.is_up.wait()
            [workload] = self.random.choices(self.workloads, weights)
            await getattr(workload, act)(pod)

    async def _read_near(self, pod):
        names = [each.name for each in self.workloads]
        failing = {key for each in self.workloads for key in each.terms.failing_keys}
        keys = ",".join(key for key in workloads.KEYS[:24] if key not in failing)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", NEAR_READER, pod.address, str(self.random.random()), keys),
            *names,
            stdout=asyncio.subprocess.PIPE,
            env=pod.version.environment(),
        )
        try:
            async for line in process.stdout:
                name, began, ended, near, rows = json.loads(line)
                results = [Result(k, outcome, v.encode(), stale) for k, outcome, v, stale in rows]
                self.history.add_read(Read(name, pod.name, began, ended, results))
                self.history.counts["keys read from a near cache"] += near
            raise AssertionError("a near reader has died")
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()
