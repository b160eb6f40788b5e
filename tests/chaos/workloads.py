"""The traffic: one workload for each way of using a namespace.

To add one, give it `settings`, `terms` and `change`, and list it in `trial.WORKLOADS`.
"""

from contextlib import suppress
from time import monotonic

import grpc

from pannier.v1 import cache_pb2 as pb
from tests.chaos.history import EVERYTHING, Change, Purge, Read, Result, Value
from tests.chaos.judge import Terms
from tests.chaos.source import dawdle

GROUPS = 8
KEYS = [f"g{number % GROUPS}/k{number}" for number in range(64)]
COLOURS = [f"colour:{number}" for number in range(8)]
# Longer than any lease and fault together, so that a call that meets it was left hanging.
DEADLINE = 20
OUTCOMES = {value: name.removeprefix("OUTCOME_").lower() for name, value in pb.Outcome.items()}
STATUSES = {status.value[0]: status.name for status in grpc.StatusCode}
WILL_BE_RETRIED = "holds on this sidecar"


def group_tag(key):
    return f"group:{key.partition('/')[0]}"


class ReadThrough:
    """Keys, tags from the settings, tags that only a load reveals, `all`, purges and tokens."""

    name = "read-through"
    weight = 3
    ttl = 60
    deadline = DEADLINE
    terms = Terms(failing_keys=frozenset(KEYS[5:6]))

    def __init__(self, trial):
        self.trial, self.history, self.random = trial, trial.history, trial.random
        self._latest = None

    async def start(self):
        pass

    def settings(self):
        return self.common_settings() | {"origin": self.trial.source.settings()}

    def settings_for(self, user):
        return self.settings()

    async def recovered(self):
        """Returns once every pod has reached the servers that only this workload uses."""

    async def is_settled(self):
        """Whether everything that it has changed has reached the fleet."""
        return True

    def common_settings(self):
        return {"ttl": self.ttl, "lease_ttl": 1, "key": "{group}/{id}", "tags": ["group:{group}"]}

    def load(self, key):
        """Every load returns new bytes, so that a reply shows when it was read from the source."""
        return self.new_record(key, monotonic())

    async def linger(self, stage, keys):
        """The source's pause after a "load", before a "write", or before that write's "answer"."""
        await dawdle(self.random)

    def new_record(self, key, as_of, version=0):
        colour = self.random.choice(COLOURS)
        value = Value(
            self.name, key, as_of, (group_tag(key), colour), ttl=self.ttl, version=version
        )
        return pb.CacheRecord(value=self.history.new_value(value), tags=[colour], version=version)

    def hot_key(self):
        """A few keys change all the time. The rest last long enough to show a late fault."""
        return KEYS[int(len(KEYS) * self.random.random() ** 3)]

    async def read(self, pod, **fields):
        random, after = self.random, None
        keys = [self.hot_key()] if random.random() < 0.3 else KEYS
        if self._latest is not None and random.random() < 0.15:
            after = self._latest
            fields["consistency_token"] = after.token
            keys = [name for kind, name in after.subjects if kind == "key"] or keys
        if random.random() < 0.02:
            with suppress(grpc.RpcError):
                await pod.sidecar.get_many(keys, namespace=self.name, timeout=0.002)
        return keys, await self.read_keys(pod, keys, after, **fields)

    async def read_keys(self, pod, keys, after=None, *, into=None, **fields):
        """Records the read in the history, or else `into` a list."""
        sidecar, began = pod.sidecar, monotonic()
        fields |= {"namespace": self.name, "timeout": self.deadline}
        try:
            if len(keys) == 1:
                replies = [await sidecar.get(keys[0], **fields)]
            else:
                replies = await sidecar.get_many(keys, **fields)
            results = [result_of(key, reply) for key, reply in zip(keys, replies, strict=True)]
        except grpc.RpcError as error:
            replies = []
            results = [Result(key, error.code().name, message=error.details()) for key in keys]
        record = self.history.add_read if into is None else into.append
        record(Read(self.name, pod.name, began, monotonic(), results, after))
        self.history.counts["keys read with a token"] += len(keys) * (after is not None)
        return replies

    async def change(self, pod):
        await self.invalidate(pod)

    async def invalidate(self, pod):
        draw, fields = self.random.random(), {"wait_for_fleet": self.random.random() < 0.05}
        if draw < 0.01:
            fields["all"], subjects = True, [EVERYTHING]
        elif draw < 0.12:
            tag = self.random.choice([group_tag(self.hot_key()), self.random.choice(COLOURS)])
            fields["tags"], subjects = [tag], [("tag", tag)]
        else:
            fields["keys"] = list({self.hot_key() for _ in range(self.random.randint(1, 3))})
            subjects = [("key", key) for key in fields["keys"]]
        await self.send(
            pod, Change(self.name, subjects, pod.name, monotonic()), "Invalidate", fields
        )

    async def invalidate_one(self, pod, kind, name):
        change = Change(self.name, [(kind, name)], pod.name, monotonic())
        await self.send(pod, change, "Invalidate", {f"{kind}s": [name]})

    async def send(self, pod, change, method, fields):
        """Records the change, unless the call failed in a way that promises nothing."""
        unrecorded = pod.unrecorded
        self.history.counts["changes"] += 1
        try:
            reply = await pod.sidecar.call(method, self.deadline, namespace=self.name, **fields)
        except grpc.RpcError as error:
            if WILL_BE_RETRIED in (error.details() or ""):
                change.returned = monotonic()
                unrecorded.append(change)
                self.history.add_change(change)
                self.history.counts["changes retried"] += 1
            return None
        change.returned = change.recorded = monotonic()
        change.token, self._latest = reply.consistency_token, change
        if fields.get("wait_for_fleet"):
            members = self.trial.pods_of([*reply.confirmed, *reply.trust_expired])
            change.purge = Purge(self.trial.pods_of(reply.confirmed), members)
            self.history.counts["purges"] += 1
        self.history.add_change(change)
        self.history.counts[f"recorded in {self.name}"] += 1
        return reply


def result_of(key, reply):
    is_failed = reply.outcome == pb.OUTCOME_FAILED
    outcome = STATUSES[reply.failure.code] if is_failed else OUTCOMES[reply.outcome]
    return Result(key, outcome, reply.value, reply.stale, reply.failure.message)


class ShortLived(ReadThrough):
    name = "short-lived"
    weight = 1
    ttl = 0.7


class Lenient(ShortLived):
    name = "lenient"
    terms = ReadThrough.terms._replace(stale_for=2)

    def settings(self):
        allowed = "stale_while_revalidate", "stale_if_error", "stale_if_disconnected"
        return super().settings() | dict.fromkeys(allowed, self.terms.stale_for)


class CacheAside(ReadThrough):
    """The reader loads under its leases. Some loaders die without a word."""

    name = "cache-aside"
    weight = 2
    terms = Terms(may_miss=True)

    def settings(self):
        return self.common_settings()

    async def read(self, pod):
        sidecar = pod.sidecar
        keys, replies = await super().read(pod, want_lease=True)
        fills = [
            pb.FillRequest(key=key, lease=reply.lease, **self.load_result(pod, key))
            for key, reply in zip(keys, replies, strict=False)
            if reply.lease
        ]
        if not fills or self.random.random() < 0.01:
            return
        await dawdle(self.random)
        for fill in fills:
            if fill.HasField("record"):
                self.history.values[fill.record.value].loaded_until = monotonic()
        if sidecar is pod.sidecar and pod.is_up.is_set():
            with suppress(grpc.RpcError):
                await sidecar.call("FillMany", DEADLINE, namespace=self.name, fills=fills)

    def load_result(self, pod, key):
        return {"record": self.load(key)}
