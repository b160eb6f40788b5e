"""Checks that random traffic seldom makes. They run between the rounds, or across one."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager, suppress
from math import inf
from time import monotonic

import grpc

import pannier
from tests.chaos.history import EVERYTHING, Change, Read, Result
from tests.chaos.judge import Terms, Violation
from tests.chaos.workloads import DEADLINE, ReadThrough, group_tag
from tests.support.origin import Gate
from tests.support.waiting import eventually


class Probe(ReadThrough):
    terms = Terms()

    async def is_fleet_healthy(self, key="none"):
        """A pod that can invalidate the key has noticed the last fault, and reaches its shard."""
        with suppress(grpc.RpcError):
            for pod in self.trial.pods:
                await pod.sidecar.invalidate(key, namespace=self.name)
            return True
        return False


class Cold(Probe):
    """P5: keys that nobody has read yet, asked of every pod at once."""

    name = "cold"

    def __init__(self, trial):
        super().__init__(trial)
        self._loads = Counter()

    def load(self, key):
        self._loads[key] += 1
        return super().load(key)

    def settings(self):
        return super().settings() | {"lease_ttl": DEADLINE, "early_refresh_beta": 0}

    async def run(self):
        """It counts only while Redis is healthy: quick, and answering every pod for every key."""
        # Pods of different versions do not share values, so each version loads for itself.
        pods = [pod for pod in self.trial.pods if pod.version == self.trial.pods[0].version]
        before = await self._answers_from_redis()
        keys = [f"g0/k{len(self._loads) + number}" for number in range(8)]
        if not await self.is_fleet_healthy():
            return
        began = monotonic()
        await asyncio.gather(*(self.read_keys(pod, keys) for pod in pods))
        if (
            monotonic() - began > self.trial.delay / 2
            or not all([await pod.sidecar.metric("cache_trusted") for pod in pods])
            or await self._answers_from_redis() - before < len(pods) * len(keys)
        ):
            return
        self.history.counts["stampedes"] += 1
        for key in keys:
            if self._loads[key] > 1:
                self.trial.violations.append(Violation("P5", f"{key} was loaded more than once"))

    async def _answers_from_redis(self):
        return sum(
            [
                await pod.sidecar.metric(f"cache_l2_{kind}_total", namespace=self.name)
                for pod in self.trial.pods
                for kind in ("hit", "miss")
            ]
        )


class Overwritten(Probe):
    """A key that one pod only ever overwrites is never a miss on the others."""

    name = "overwritten"
    sets = 30

    def settings(self):
        return self.common_settings() | {"set_hold_off": 0, "early_refresh_beta": 0}

    async def run(self):
        writer, *readers = self.random.sample(self.trial.pods, len(self.trial.pods))
        key, reads, pauses = f"g0/k{len(self.history.values)}", [], []

        async def overwrite():
            change = Change(self.name, [("key", key)], writer.name, monotonic())
            record = self.new_record(key, inf)
            reply = await self.send(writer, change, "Set", {"key": key, "record": record})
            self.history.values[record.value].as_of = change.returned
            pauses.append(change.returned - change.began)
            return reply and reply.applied

        async def keep_overwriting():
            for _ in range(self.sets):
                await overwrite()

        async def keep_reading(pod, want_lease):
            while not writing.done():
                await self.read_keys(pod, [key], into=reads, want_lease=want_lease)

        if not (await self.is_fleet_healthy(key) and await overwrite()):
            return
        writing = asyncio.create_task(keep_overwriting())
        await asyncio.gather(
            writing, *(keep_reading(pod, lease) for pod in readers for lease in (False, True))
        )
        # On a busy machine Redis can seem to be away, which is a fault like any other.
        if max(*pauses, *(read.ended - read.began for read in reads)) < self.trial.delay / 2:
            for read in reads:
                self.history.add_read(read)
            self.history.counts["keys read while overwritten"] += len(reads)


class HeldLoads(Probe):
    """P2: loads that begin before a round's faults, are overtaken in it, and end after it."""

    name = "held-loads"
    keys_per_pod = 4
    longest_hold = DEADLINE / 2

    def __init__(self, trial):
        super().__init__(trial)
        self.keys = []
        self._gates = {}

    def settings(self):
        origin = self.trial.source.settings(max_batch_keys=1)
        return super().settings() | {"origin": origin}

    async def linger(self, stage, keys):
        if gate := self._gates.pop(keys[0], None):
            gate.reached.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(gate.opened.wait(), self.longest_hold)

    @asynccontextmanager
    async def across_the_block(self):
        # In 0.2.0 a slow load can survive the loss of the log.
        pods = [pod for pod in self.trial.pods if not pod.is_release] * self.keys_per_pod
        self.keys = [f"g{len(self.history.values)}-{number}/k" for number in range(len(pods))]
        gates = {key: Gate() for key in self.keys}
        self._gates |= gates
        async with asyncio.TaskGroup() as group:
            for pod, key in zip(pods, self.keys, strict=True):
                group.create_task(self.read_keys(pod, [key]))
            await eventually(lambda: all(gate.reached.is_set() for gate in gates.values()))
            for key in self.keys:
                group.create_task(self._overtake(key))
            yield
            for gate in gates.values():
                gate.open()
        await asyncio.sleep(self.trial.delay)
        for pod in self.trial.pods if self.keys else ():
            await self.read_keys(pod, self.keys)
        self.history.counts["loads held across a round"] += len(self.keys)

    async def _overtake(self, key):
        await asyncio.sleep(self.random.uniform(0, 3 * self.trial.delay))
        pod = self.random.choice(self.trial.pods)
        await pod.is_up.wait()
        kind, name = self.random.choice([("key", key), ("tag", group_tag(key))])
        await self.invalidate_one(pod, kind, name)


class KeptInvalidation(Probe):
    """The source changes while a client's sidecar is dead, and the client's `invalidate` fails."""

    name = "kept-invalidation"
    keys = ("g0/k0", "g1/k1")
    resend_seconds = 1
    """How long the client may take to notice that its sidecar is back."""

    async def run(self, pod, *, then_reads):
        """Unless it `then_reads`, the application makes no further call."""
        client = pannier.Client(pod.address, timeout=DEADLINE, connect_wait=0)
        self.trial.world.callback(client.close)
        namespace, key = client.namespace(self.name), self.keys[0]
        invalidate, subject = self.random.choice(
            [
                (lambda: namespace.invalidate(key), ("key", key)),
                (lambda: namespace.invalidate(tags=[group_tag(key)]), ("tag", group_tag(key))),
                (lambda: namespace.invalidate(all=True), EVERYTHING),
            ]
        )
        await self._read_everywhere()
        await self._read_as_client(pod, namespace)
        async with pod.down():
            change = Change(self.name, [subject], None, monotonic(), kept_by=pod.address)
            with suppress(pannier.Unavailable):
                await asyncio.to_thread(invalidate)
                raise AssertionError("an invalidation succeeded with no sidecar")
            change.returned = monotonic()
        if then_reads:
            await self._read_as_client(pod, namespace)
        await pod.sidecar.joined()
        change.recorded = monotonic() + self.resend_seconds
        self.history.add_change(change)
        await asyncio.sleep(self.resend_seconds + self.trial.delay)
        await self._read_everywhere()
        self.history.counts["invalidations kept by a client"] += 1

    async def _read_everywhere(self):
        for pod in self.trial.pods:
            await self.read_keys(pod, self.keys)

    async def _read_as_client(self, pod, namespace):
        began = monotonic()
        replies = await asyncio.to_thread(namespace.read_many, self.keys)
        results = [Result(key, r.outcome, r.value, r.stale) for key, r in replies.items()]
        read = Read(self.name, pod.name, began, monotonic(), results, client=pod.address)
        self.history.add_read(read)
