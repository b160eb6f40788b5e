"""The workloads of originals. See atomic_judge.py for how their writes are told apart."""

import asyncio
from contextlib import suppress
from itertools import count
from time import monotonic

import grpc

from pannier.v1 import cache_pb2 as pb
from tests.chaos.history import ALL_KEYS, Call
from tests.chaos.judge import Terms
from tests.chaos.workloads import WILL_BE_RETRIED, ReadThrough

WRITES_PER_KEY = 31
NOT_CARRIED_OUT = "was not carried out", "nothing was done"
DEFAULT = b"0"
"""What a loader fills in for an absent counter. It has none of the writes' bits."""


def unused_bits():
    return [4**number for number in range(WRITES_PER_KEY)]


class Originals(ReadThrough):
    """A namespace with no origin, whose calls are recorded for the atomic judge."""

    terms = Terms(may_miss=True)

    def settings(self):
        return {"ttl": 3600}

    def new_call(self, pod, kind, key, bits, *, is_tagged=False):
        """A write takes its bit from `bits`."""
        call = Call(kind, ALL_KEYS if kind == "all" else key, pod.name, monotonic())
        call.space = self.name
        if kind in ("Increment", "Add", "Set"):
            call.bit, call.is_tagged = bits.pop(), is_tagged and kind != "Increment"
        return call

    async def perform(self, pod, call, **more):
        """Makes the call and records it. Returns the reply, unless it failed."""
        method, fields = _request(call)
        self.history.calls[call.key].append(call)
        self.history.counts["changes"] += 1
        unrecorded, is_release = pod.unrecorded, pod.is_release
        try:
            reply = await pod.sidecar.call(
                method, self.deadline, namespace=self.name, **fields, **more
            )
        except grpc.RpcError as error:
            details = error.details() or ""
            if any(words in details for words in NOT_CARRIED_OUT):
                self.history.calls[call.key].remove(call)
            elif method == "Invalidate" and WILL_BE_RETRIED in details:
                unrecorded.append(call)
            if is_release:  # 0.2.0 follows a failed write with an invalidation of its key.
                repair = Call("key", call.key, pod.name, call.began, space=self.name)
                self.history.calls[call.key].append(repair)
            return None
        call.ended = call.recorded = monotonic()
        if method == "Invalidate":
            call.confirmed = frozenset(self.trial.pods_of(reply.confirmed))
        _note(call, reply)
        self.history.unjudged_calls.append(call)
        self.history.counts[f"recorded in {self.name}"] += 1
        return reply

    async def read_keys(self, pod, keys, after=None, *, must_be_sure=False, **fields):
        """Records each answer. With `must_be_sure`, Redis is healthy, so `unsure` is no excuse."""
        began, replies = monotonic(), []
        says_if_unsure = not pod.is_release
        fields |= {"namespace": self.name, "timeout": self.deadline}
        with suppress(grpc.RpcError):
            if len(keys) == 1:
                replies = [await pod.sidecar.get(keys[0], **fields)]
            else:
                replies = await pod.sidecar.get_many(keys, **fields)
        for key, reply in zip(keys, replies, strict=False):
            call = Call("Get", key, pod.name, began, monotonic(), space=self.name, after=after)
            is_sure = says_if_unsure and not reply.unsure
            if reply.outcome == pb.OUTCOME_FOUND:
                call.is_default = reply.value == DEFAULT
                call.value, call.existed = int(reply.value) or None, not call.is_default
            elif reply.outcome == pb.OUTCOME_MISS and (must_be_sure or is_sure):
                call.existed = False
            else:
                continue
            self.history.add_get(call)
            self.history.counts["originals read"] += 1
        return replies


class Atomics(Originals):
    """Every pod makes a call on the same key at once. A key is left when its bits are used up."""

    name = "atomics"
    weight = 1
    keys_in_use = 1
    kinds = (
        ("Increment", 10),
        ("Add", 4),
        ("Set", 1),
        ("Touch", 1),
        ("Delete", 2),
        ("tag", 2),
        ("all", 0.1),
    )

    async def start(self):
        self._keys = (f"{self.name}-{number}" for number in count())
        self._bits = {next(self._keys): unused_bits() for _ in range(self.keys_in_use)}

    def hot_key(self):
        return self.random.choice(list(self._bits))

    async def read(self, pod):
        await self.read_keys(pod, [self.hot_key()])

    async def change(self, pod):
        [kind] = self.random.choices(*zip(*self.kinds, strict=True))
        await asyncio.gather(*(self._call(each, kind) for each in self.callers(pod, kind)))

    def callers(self, pod, kind):
        return [pod] if kind in ("tag", "all") else self.trial.pods

    async def _call(self, pod, kind):
        if not pod.is_up.is_set():
            return
        key = self.hot_key()
        call = self.new_call(pod, kind, key, self._bits[key], is_tagged=self.random.random() < 0.6)
        if not self._bits[key]:
            del self._bits[key]
            self._bits[next(self._keys)] = unused_bits()
        more = {"create": self.random.random() < 0.7} if kind == "Increment" else {}
        await self.perform(pod, call, **more)


class Sessions(Atomics):
    """Keys that are seldom removed, and so live through many faults."""

    name = "sessions"
    weight = 2
    keys_in_use = 16
    kinds = (
        ("Increment", 4),
        ("Add", 3),
        ("Set", 4),
        ("Touch", 6),
        ("Delete", 0.5),
        ("key", 0.5),
        ("tag", 0.5),
    )

    def callers(self, pod, kind):
        return [pod]


def _request(call):
    key = call.key
    record = {"value": b"%d" % call.bit, "tags": [key] * call.is_tagged}
    return {
        "Increment": ("Increment", {"key": key, "delta": call.bit}),
        "Add": ("Add", {"key": key, "record": record}),
        "Set": ("Set", {"key": key, "record": record, "authoritative": True}),
        "Touch": ("Touch", {"key": key}),
        "Delete": ("Delete", {"key": key}),
        "key": ("Invalidate", {"keys": [key]}),
        "tag": ("Invalidate", {"tags": [key]}),
        "all": ("Invalidate", {"all": True}),
    }[call.kind]


def _note(call, reply):
    """A call that wrote nothing gives up its bit, which must then be seen nowhere."""
    if call.kind == "Add":
        call.existed = not reply.added
    elif call.kind in ("Increment", "Touch", "Delete"):
        call.existed = reply.existed
    if call.kind == "Increment":
        call.value = reply.value or None
    elif call.kind == "Set" or (call.kind == "Add" and reply.added):
        call.value = call.bit
    if call.value is None:
        call.bit = 0
