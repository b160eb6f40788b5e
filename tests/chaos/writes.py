"""Workloads that write: Set in each mode, and commits that a namespace follows."""

import asyncio
from collections import Counter
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from uuid import uuid4

import grpc

from pannier.v1 import cache_pb2 as pb
from tests.chaos.history import Change, Value
from tests.chaos.judge import Terms
from tests.chaos.source import dawdle
from tests.chaos.workloads import DEADLINE, KEYS, ReadThrough
from tests.support.postgres import PostgresServer
from tests.support.topologies import Standalone
from tests.support.waiting import eventually

OUTBOX = {"tables": {"things": "id"}, "poll_interval": 0.2}


class Setting(ReadThrough):
    weight = 1
    terms = Terms()

    async def change(self, pod):
        if self.random.random() < 0.2:
            return await self.invalidate(pod)
        key = self.hot_key()
        change = Change(self.name, [("key", key)], pod.name, monotonic())
        return await self.set(pod, change, {"key": key, "record": self.new_record(key, inf)})

    async def set(self, pod, change, fields):
        """Sets that overlap may take effect in either order, and one that failed at any time."""
        if await self.send(pod, change, "Set", fields):
            self.history.values[fields["record"].value].as_of = change.returned


class NoOrigin(Setting):
    name = "no-origin"
    terms = Terms(may_miss=True)

    def settings(self):
        return self.common_settings() | {"set_hold_off": 0.05}


class Versioned(NoOrigin):
    """Writers take a version from the source, and some are then overtaken by later ones."""

    name = "versioned"
    weight = 2

    async def start(self):
        self._versions = Counter()

    async def change(self, pod):
        key, draw = self.hot_key(), self.random.random()
        if draw < 0.2:
            return await self.invalidate(pod)
        self._versions[key] += 1
        version = self._versions[key]
        await dawdle(self.random)
        change = Change(self.name, [("key", key)], pod.name, monotonic(), version=version)
        if draw < 0.3:
            fields = {"keys": [key], "min_versions": {key: version}}
            return await self.send(pod, change, "Invalidate", fields)
        # Some writers are so late that what they bring is several versions behind.
        if draw < 0.6:
            change.version = self.random.randint(max(version - 3, 1), version)
        change.is_versioned_set = True
        record = self.new_record(key, inf, change.version)
        return await self.set(pod, change, {"key": key, "record": record})


class GetQuerySet(ReadThrough):
    """A reader that misses queries the source and sets what it read, with no lease.

    Most such Sets pass the miss's `as_of`. Only the hold-off protects the others, with a version
    or without, so it is longer than any of them can take.
    """

    name = "get-query-set"
    weight = 2
    terms = Terms(may_miss=True)

    def settings(self):
        return self.common_settings() | {"set_hold_off": 2 * DEADLINE}

    async def read(self, pod):
        sidecar = pod.sidecar
        keys, replies = await super().read(pod)
        misses = [
            (k, r) for k, r in zip(keys, replies, strict=False) if r.outcome == pb.OUTCOME_MISS
        ]
        if not misses:
            return
        key, miss = self.random.choice(misses[:8])
        as_of = miss.as_of if self.random.random() < 0.8 else 0
        version = self.random.randint(0, 1)
        record = self.new_record(key, monotonic(), version)
        await dawdle(self.random)
        self.history.values[record.value].loaded_until = monotonic()
        # A moment is for the sidecar that gave it, or for any other of its fleet.
        sidecar = (
            sidecar if self.random.random() < 0.8 else self.random.choice(self.trial.pods).sidecar
        )
        with suppress(grpc.RpcError):
            fields = {"namespace": self.name, "key": key, "record": record, "as_of": as_of}
            reply = await sidecar.call("Set", DEADLINE, **fields)
            self.history.counts["Sets applied as of a miss"] += reply.applied and as_of > 0


class WriteAround(Setting):
    """The origin sees the order of the writes, so each change dates from its arrival there."""

    name = "write-around"

    def __init__(self, trial):
        super().__init__(trial)
        self._sent = {}

    def settings(self):
        origin = self.trial.source.settings(writable=True)
        return super().settings() | {"origin": origin, "write_mode": self.name.partition("-")[2]}

    async def set(self, pod, change, fields):
        self._sent[fields["record"].value] = change
        await self.send(pod, change, "Set", fields)
        del self._sent[fields["record"].value]

    def store(self, key, record):
        self.history.values[record.value].as_of = now = monotonic()
        if change := self._sent.get(record.value):
            change.began = now


class WriteThrough(WriteAround):
    name = "write-through"


class WriteBehind(Setting):
    """The queue has its own Redis, which the pods' network faults reach too."""

    name = "write-behind"
    terms = Terms(needs_redis=True)
    # A reload returns the same bytes, so their age says nothing about a TTL.
    ttl = 3600

    async def start(self):
        self._queue = Standalone(self.trial.world)
        self._queue.network = self.trial.redis.network
        # Redis stalls behind a slow fsync, which would be an outage that the history lacks.
        durable = "appendonly", "yes", "appendfsync", "no"
        await (await self._queue.start()).primary().ask("CONFIG", "SET", *durable)
        self._records = {key: self.new_record(key, -inf) for key in KEYS}

    def settings_for(self, user):
        return self.common_settings() | {
            "origin": self.trial.source.settings(writable=True),
            "write_mode": "behind",
            "write_behind": {"redis": self._queue.settings(user), "claim_ttl": 1},
        }

    async def recovered(self):
        """A pod's connection to the queue has its own backoff, which may outlast the fleet's."""
        for pod in self.trial.pods:
            await eventually(partial(self._reaches_queue, pod))

    async def _reaches_queue(self, pod):
        with suppress(grpc.RpcError):
            return await pod.sidecar.get(f"never-read/{uuid4()}", namespace=self.name)

    async def invalidate(self, pod):
        """It changes nothing at the source, so it must bring no earlier write back."""
        change = Change(self.name, [], pod.name, monotonic())
        await self.send(pod, change, "Invalidate", {"keys": [self.hot_key()]})

    def load(self, key):
        return self._records.get(key)

    def store(self, key, record):
        self._records[key] = pb.CacheRecord(value=record.value, tags=record.tags)


class Commits(ReadThrough):
    """UPDATEs that tell no sidecar. Each counts as recorded once a drainer has moved past it."""

    name = "commits"
    weight = 1
    terms = Terms()
    PASSED = """
        SELECT xid FROM unnest($1::text[]) AS xid WHERE EXISTS (
          SELECT FROM pannier_outbox.followers WHERE pg_visible_in_snapshot(xid::xid8, position))
    """

    async def start(self):
        self._database = await self.trial.world.enter_context(PostgresServer()).database()
        self._connection, self._is_free = await self._database.connect(), asyncio.Lock()
        self.trial.world.callback(self._connection.terminate)
        self._undrained = {}
        await self._connection.execute("CREATE TABLE things (id text PRIMARY KEY, body bytea)")
        rows = [(key, self.history.new_value(Value(self.name, key, -inf))) for key in KEYS]
        await self._connection.executemany("INSERT INTO things VALUES ($1, $2)", rows)
        await self._database.set_up_outbox(OUTBOX)

    def settings(self):
        query = "SELECT id AS key, body AS value FROM things WHERE id = ANY($1)"
        return {"ttl": 3600, "origin": self._database.settings(query), "outbox": OUTBOX}

    async def change(self, pod):
        key = self.hot_key()
        async with self._is_free:
            change = Change(self.name, [("key", key)], None, monotonic())
            value = Value(self.name, key, inf)
            xid = await self._connection.fetchval(
                "UPDATE things SET body = $2 WHERE id = $1 RETURNING pg_current_xact_id()::text",
                key,
                self.history.new_value(value),
            )
            value.as_of = change.returned = monotonic()
            self._undrained[xid] = change
            self.history.add_change(change)
            self.history.counts["changes"] += 1
        await self.is_settled()

    async def is_settled(self):
        async with self._is_free:
            for (xid,) in await self._connection.fetch(self.PASSED, list(self._undrained)):
                self._undrained.pop(xid).recorded = monotonic()
                self.history.counts[f"recorded in {self.name}"] += 1
        return not self._undrained
