"""A cell is one key's story: something is under way on it, it changes, and a fault meets it.

What is under way is stopped at a gate: in the source, in the application between two of its calls,
or on the wire between a sidecar and Redis. The cell's key spells out its place in the matrix.
"""

import asyncio
from contextlib import suppress
from itertools import product
from math import inf
from time import monotonic
from typing import NamedTuple

import grpc

from pannier.v1 import cache_pb2 as pb
from tests.chaos.atomics import DEFAULT, Originals, unused_bits
from tests.chaos.history import EVERYTHING, Change, Value
from tests.chaos.judge import Terms
from tests.chaos.workloads import ReadThrough
from tests.support.origin import Gate

CHANGES = "nothing", "key", "tag", "all", "all-copies", "version", "another-tag"
BEFORE = "changed-before-the-fault"
AFTER = "changed-after-the-fault"
BEGUN_WITHIN = "begun-and-changed-within-the-fault"
ENDED_WITHIN = "ended-within-the-fault"
"""And changed after it."""
TIMINGS = BEFORE, AFTER, BEGUN_WITHIN, ENDED_WITHIN
# Longer than any round, so that only a gate ends a wait.
PATIENCE = 120
OLD_VERSION, WRITERS_VERSION, NEW_VERSION = 1, 2, 3


class Space(ReadThrough):
    """A namespace of copies, whose source is its cells."""

    terms = Terms(may_miss=True)
    deadline = PATIENCE

    def __init__(self, rig, name, write_mode):
        super().__init__(rig)
        self.name, self.cells = name, {}
        self._write_mode = write_mode

    def settings(self):
        if self._write_mode is None:
            return {"ttl": 3600, "lease_ttl": PATIENCE, "set_hold_off": PATIENCE}
        origin = self.trial.source.settings(writable=True, timeout=PATIENCE, max_concurrency=1000)
        return {"ttl": 3600, "lease_ttl": 3, "origin": origin, "write_mode": self._write_mode}

    def load(self, key):
        return self.cells[key].read_source()

    def store(self, key, record):
        self.cells[key].write_source(record)
        return record.tags

    async def linger(self, stage, keys):
        gates = [gate for key in keys if (gate := self.cells[key].gates.pop(stage, None))]
        for gate in gates:
            gate.reached.set()
        for gate in gates:
            await gate.opened.wait()


class SpaceOfOriginals(Originals):
    deadline = PATIENCE

    def __init__(self, rig, name, write_mode):
        super().__init__(rig)
        self.name, self.cells = name, {}


class Place(NamedTuple):
    activity: str
    change: str
    timing: str
    changer: str
    """Whether the change comes from the pod on which the activity is under way."""

    def __str__(self):
        return "/".join(self)

    @property
    def is_on_the_wire(self):
        return self.activity.endswith("-on-the-wire") and self.timing in (BEFORE, AFTER)


class Cell:
    """A round calls `prime`, `begin` and `end` in this order, and `change` at the cell's timing."""

    space_type = Space
    write_mode = None
    """None for a namespace with no origin."""
    is_cached = True
    """Whether every pod holds a value of the key when the activity begins."""

    def __init__(self, place, space, key):
        self.place, self.space, self.key = place, space, key
        self.history = space.history
        self.pod = None
        """Where the activity is under way."""
        self._token, self._after = "", None

    async def prime(self, pod):
        """Gives the key its first value."""

    async def begin(self):
        """Returns once the activity is at its gate. One on the wire gets ready for its call."""

    async def end(self):
        """Lets the activity go on, or makes its call, and waits for its end."""

    async def change(self, pod):
        """The change that overtakes the activity. It is a purge if it comes before the fault."""

    async def probe(self, pod):
        """A last look at what Redis itself holds."""

    async def read_back(self, pod):
        """Reads what the activity has written, with its token if it got one."""
        fields = {"consistency_token": self._token, "when_loading": pb.WHEN_LOADING_RETURN}
        await self.space.read_keys(pod, [self.key], self._after, **fields)

    def _keep_token(self, reply, after):
        if reply is not None and reply.consistency_token:
            self._token, self._after = reply.consistency_token, after

    async def _try(self, method, pod, **fields):
        """Makes a call that promises nothing, and so is not recorded."""
        with suppress(grpc.RpcError):
            await pod.sidecar.call(method, PATIENCE, namespace=self.space.name, **fields)


class Copy(Cell):
    """The source has a new value at each read, so a reply shows when it was read."""

    def __init__(self, place, space, key):
        super().__init__(place, space, key)
        self.gates = {}
        """By the stage of the source's work at which they stop it, once."""
        self.version = OLD_VERSION if place.change == "version" else 0

    def read_source(self):
        value = Value(self.space.name, self.key, monotonic(), (self.key,), version=self.version)
        data = self.history.new_value(value)
        return pb.CacheRecord(value=data, tags=value.tags, version=value.version)

    async def prime(self, pod):
        if self.is_cached and self.write_mode is None:
            record = self.read_source()
            await pod.sidecar.call("Set", namespace=self.space.name, key=self.key, record=record)

    async def change(self, pod):
        key, kind = self.key, self.place.change
        if kind == "nothing":
            return
        if kind == "version" and self.write_mode is None:
            change, record = self._commit(pod, NEW_VERSION)
            await self.space.send(pod, change, "Set", {"key": key, "record": record})
            return
        subject, fields = {
            "key": (("key", key), {"keys": [key]}),
            "tag": (("tag", key), {"tags": [key]}),
            "all": (EVERYTHING, {"all": True}),
            "all-copies": (EVERYTHING, {"all": True, "copies_only": True}),
            "version": (("key", key), {"keys": [key], "min_versions": {key: NEW_VERSION}}),
            "another-tag": (("tag", f"not {key}"), {"tags": [f"not {key}"]}),
        }[kind]
        change = Change(self.space.name, [subject], pod.name, monotonic())
        if kind == "version":
            self.version = change.version = NEW_VERSION
        fields["wait_for_fleet"] = self.place.timing == BEFORE
        await self.space.send(pod, change, "Invalidate", fields)

    def _commit(self, pod, version):
        """Changes the source. Returns that change, and the record for the Set that tells of it."""
        change = Change(self.space.name, [("key", self.key)], pod.name, monotonic())
        if self.version:
            self.version = change.version = version
            change.is_versioned_set = True
        return change, self.read_source()

    def _note_end_of_load(self, record):
        self.history.values[record.value].loaded_until = monotonic()


class AtTheSource(Copy):
    write_mode = "around"
    stage: str

    async def begin(self):
        self._gate = self.gates[self.stage] = Gate()
        self._call = asyncio.create_task(self.call())
        reached = asyncio.create_task(self._gate.reached.wait())
        await asyncio.wait([self._call, reached], return_when=asyncio.FIRST_COMPLETED)
        reached.cancel()

    async def end(self):
        self._gate.open()
        await self._call


class Load(AtTheSource):
    stage, is_cached = "load", False

    async def call(self):
        await self.space.read_keys(self.pod, [self.key])


class WriteAround(AtTheSource):
    """The source is changed only when the write gets past its gate."""

    stage = "write"

    async def call(self):
        self._change, record = self._commit(self.pod, OLD_VERSION)
        if self.version:
            self._change.version = record.version = WRITERS_VERSION
            self.history.values[record.value].version = WRITERS_VERSION
        fields = {"key": self.key, "record": record}
        self._keep_token(await self.space.send(self.pod, self._change, "Set", fields), self._change)

    def write_source(self, record):
        self.version = max(self.version, record.version)
        self._change.began = self.history.values[record.value].as_of = monotonic()


class WrittenAround(WriteAround):
    stage = "answer"


class WriteThrough(WriteAround):
    write_mode = "through"


class WrittenThrough(WriteThrough):
    stage = "answer"


class Lease(Copy):
    is_cached = False

    async def begin(self):
        replies = await self.space.read_keys(self.pod, [self.key], want_lease=True)
        self._lease, self._record = replies and replies[0].lease, self.read_source()

    async def end(self):
        if self._lease:
            self._note_end_of_load(self._record)
            await self._try("Fill", self.pod, key=self.key, lease=self._lease, record=self._record)


class SetAsOf(Copy):
    is_cached = False

    async def begin(self):
        replies = await self.space.read_keys(self.pod, [self.key])
        self._as_of, self._record = replies and replies[0].as_of, self.read_source()

    async def end(self):
        if self._as_of:
            self._note_end_of_load(self._record)
            await self._try("Set", self.pod, key=self.key, record=self._record, as_of=self._as_of)


class PlainSet(Copy):
    """The hold-off protects it from an Invalidate, and only its version from another Set."""

    async def begin(self):
        self._write()
        if self.version:
            self.history.values[self._fields["record"].value].as_of = inf

    async def end(self):
        reply = await self.space.send(self.pod, self._change, "Set", self._fields)
        self._keep_token(reply, self._change)

    def _write(self):
        self._change, record = self._commit(self.pod, WRITERS_VERSION)
        self._fields = {"key": self.key, "record": record}


class SetFromWriter(PlainSet):
    async def begin(self):
        moment = await self.pod.sidecar.stub.Describe(pb.DescribeRequest())
        self._write()
        self._fields |= {"as_of": moment.as_of, "from_writer": True}


class Purge(Copy):
    write_mode = "around"

    async def end(self):
        change = Change(self.space.name, [("key", self.key)], self.pod.name, monotonic())
        fields = {"keys": [self.key], "wait_for_fleet": True}
        self._keep_token(await self.space.send(self.pod, change, "Invalidate", fields), change)


class Original(Cell):
    """A counter. It has a tag only where that matters, since a tag costs more round trips."""

    space_type = SpaceOfOriginals
    kind: str

    def __init__(self, place, space, key):
        super().__init__(place, space, key)
        self._bits = unused_bits()

    async def prime(self, pod):
        await self._perform(pod, "Set")
        await self._perform(pod, "Increment")

    async def end(self):
        self._keep_token(*await self._perform(self.pod, self.kind))

    async def change(self, pod):
        kind = self.place.change
        if kind == "version":
            await self._perform(pod, "Set")
        elif kind == "another-tag":
            call = self.space.new_call(pod, "tag", f"not {self.key}", [])
            await self.space.perform(pod, call)
        elif kind == "all-copies":
            await self._try("Invalidate", pod, all=True, copies_only=True)
        elif kind != "nothing":
            await self._perform(pod, kind, wait_for_fleet=self.place.timing == BEFORE)

    async def probe(self, pod):
        await self._perform(pod, "Increment")

    async def _perform(self, pod, kind, **more):
        is_tagged = self.place.change.endswith("tag")
        call = self.space.new_call(pod, kind, self.key, self._bits, is_tagged=is_tagged)
        return await self.space.perform(pod, call, **more), call


class Add(Original):
    kind, is_cached = "Add", False

    async def prime(self, pod):
        await self._perform(pod, "Delete")


class Increment(Original):
    kind = "Increment"


class Touch(Original):
    kind = "Touch"


class Delete(Original):
    kind = "Delete"


class AuthoritativeSet(Original):
    kind = "Set"


class PurgeOfAnOriginal(Original):
    async def end(self):
        self._keep_token(*await self._perform(self.pod, "key", wait_for_fleet=True))


class Default(Original):
    """`get_or_load` with a default, on a counter that only Redis holds."""

    is_cached = False

    async def begin(self):
        replies = await self.space.read_keys(self.pod, [self.key], want_lease=True)
        self._lease = replies and replies[0].lease

    async def end(self):
        if self._lease:
            await self._try(
                "Fill", self.pod, key=self.key, lease=self._lease, record={"value": DEFAULT}
            )


ACTIVITIES = {
    "load": Load,
    "lease": Lease,
    "default": Default,
    "plain-set": PlainSet,
    "set-as-of": SetAsOf,
    "set-from-writer": SetFromWriter,
    "write-around": WriteAround,
    "written-around": WrittenAround,
    "write-through": WriteThrough,
    "written-through": WrittenThrough,
    # These leave in one batch, in this order. The changes teach Redis the Sets' script again, so
    # after a flush of the scripts it knows the last of the batch and not those before.
    "purge-on-the-wire": Purge,
    "purge-of-an-original-on-the-wire": PurgeOfAnOriginal,
    "add-on-the-wire": Add,
    "increment-on-the-wire": Increment,
    "touch-on-the-wire": Touch,
    "delete-on-the-wire": Delete,
    "authoritative-set-on-the-wire": AuthoritativeSet,
    "plain-set-on-the-wire": PlainSet,
    "set-as-of-on-the-wire": SetAsOf,
    "set-from-writer-on-the-wire": SetFromWriter,
}


def places():
    """Every cell's place. Some of the product's cannot be played."""
    for fields in product(ACTIVITIES, CHANGES, TIMINGS, ("by-another-pod", "by-the-same-pod")):
        place = Place(*fields)
        # A pod's later writes queue behind one that is held, and no request is held in a fault.
        if place.changer == "by-the-same-pod" and (
            place.is_on_the_wire or place.change == "nothing" or place.timing not in (BEFORE, AFTER)
        ):
            continue
        if place.timing != BEGUN_WITHIN or not place.activity.endswith("-on-the-wire"):
            yield place


def cells_at(chosen, rig, prefix):
    """Returns a cell for each place, and their namespaces by name. Each key has the prefix."""
    spaces, cells = {}, []
    for place in chosen:
        kind = ACTIVITIES[place.activity]
        # Cells share a namespace only if its `all` and its tags reach them at the same moments.
        words = [kind.space_type.__name__, kind.write_mode or "aside", place.change]
        if place.change.startswith("all"):
            words += TIMINGS.index(place.timing), place.changer
        name = "-".join(map(str, words)).lower()
        if name not in spaces:
            spaces[name] = kind.space_type(rig, name, kind.write_mode)
        cell = kind(place, spaces[name], f"{prefix}{place}")
        cell.space.cells[cell.key] = cell
        cells.append(cell)
    return cells, spaces
