"""Pods that run the Redis port, in front of a Redis that is also written to directly."""

import asyncio
import itertools
import time
from contextlib import closing, suppress
from math import inf
from time import monotonic

import hiredis

from benchmarks.support.versions import WORKING_TREE
from tests.chaos import faults, port_judge
from tests.chaos.history import Read, Result, Value, Write
from tests.chaos.trial import RandomRig
from tests.support.resp import Connection
from tests.support.topologies import PASSWORD
from tests.support.waiting import free_port

PREFIX = "k:"
KEYS = [f"{PREFIX}{number}" for number in range(60)]
# The first keys are fought over. The last are so seldom written that an old copy would stay.
WRITE_WEIGHTS = [1 / rank**2 for rank in range(3, 3 + len(KEYS))]
READ_WEIGHTS = [1 / rank for rank in range(3, 3 + len(KEYS))]
# These have no TTL and no writer on a port. Their reader seldom misses, and so is not stuck on a
# silent link while D passes.
REMOTE_KEYS = [f"{PREFIX}remote:{number}" for number in range(3)]
ALL_KEYS = KEYS + REMOTE_KEYS
READ_PAUSE, WRITE_PAUSE, REMOTE_WRITE_PAUSE = 0.008, 0.04, 0.1
WRITES = "SET", "SET with a TTL", "DEL", "MSET", "MULTI", "EVAL"
# It declares no key, so only Redis can tell what it wrote.
SCRIPT = "return redis.call(unpack(ARGV))"
LEAST_L1_SHARE = 0.3
_WALL_CLOCK_AHEAD = time.time() - monotonic()


class Failed(Exception):
    """The connection broke, or a reply was an error."""


class Caller:
    """One connection, to a pod's port or with no pod to Redis. After a failure it opens anew."""

    def __init__(self, trial, pod):
        self.name = pod.name if pod else None
        self._trial = trial
        self._connection = None

    async def call(self, *commands):
        """Sends one pipeline, and returns its replies."""
        try:
            if self._connection is None:
                await self._connect()
            return await self._exchange(commands)
        except (ConnectionError, asyncio.IncompleteReadError, Failed) as error:
            self.close()
            raise Failed from error

    def close(self):
        if self._connection is not None:
            self._connection.writer.transport.abort()
            self._connection = None

    async def _connect(self):
        trial = self._trial
        port = trial.ports[self.name] if self.name else trial.redis.primary().port
        self._connection = await Connection.open(port)
        if self.name:
            protocol = trial.random.choice("23")
            await self._exchange([("HELLO", protocol, "AUTH", self.name, PASSWORD)])

    async def _exchange(self, commands):
        if self._connection.writer.is_closing():
            raise Failed
        reader = hiredis.Reader()
        reader.feed(b"".join(await self._connection.pipeline(*commands)))
        replies = [reader.gets() for _ in commands]
        if errors := [reply for reply in replies if isinstance(reply, hiredis.ReplyError)]:
            raise Failed(*errors)
        return replies


class PortTrial(RandomRig):
    acl = "allkeys +@all"

    def __init__(self, world, kind, seed):
        super().__init__(world, kind, seed)
        self.ports = {}
        self._calm_pods = []
        self._failed_writes = []
        self._counted = {}
        in_order = self._plan.sample(faults.ON_A_PORT, len(faults.ON_A_PORT))
        self._pod_faults = itertools.cycle(in_order)

    async def play_round(self, on_redis, on_pods=None):
        """One fault in Redis, or none, while two pods get the next two faults each."""
        pods = self._plan.sample(self.pods, len(self.pods))
        self._calm_pods = pods[2:]
        async with asyncio.TaskGroup() as group:
            if on_redis:
                group.create_task(self._inflict_on_redis(on_redis))
            for pod in pods[:2]:
                chosen = on_pods or list(itertools.islice(self._pod_faults, 2))
                group.create_task(self._inflict(chosen, pod))
        await self._recovered()
        self._judge()

    def redis_faults(self):
        """Every kind in turn, and a round with none."""
        return itertools.cycle([*faults.BEHIND_A_PORT[self.kind], None])

    async def finish(self):
        """Lets the last writes come due. A run that L1 took little part in has shown nothing."""
        await self._stop_traffic(only="writer")
        await asyncio.sleep(1.5 * self.delay)
        await self._recovered()
        await self._stop_traffic()
        self._judge()
        counts = self.history.counts
        assert counts["keys read from L1"] >= LEAST_L1_SHARE * counts["keys read"] > 0, counts

    async def swap_databases(self):
        """Every key gets a new value at once, through a port that has no other trouble."""
        values = {key: self._new_value(key) for key in ALL_KEYS}
        with closing(Caller(self, None)) as caller:
            await caller.call(("SELECT", 1), ("MSET", *itertools.chain(*values.items())))
        with closing(Caller(self, self._calm_pods[0])) as caller:
            await self._send(caller, values, [("SWAPDB", 0, 1)], is_announced=False)
            await self._read(caller, ALL_KEYS, "GET")

    async def _start(self, without="", pods=3):
        await self._start_servers()
        await self._start_pods([WORKING_TREE] * pods, without)
        await self._recovered()
        await self._look_in_redis()
        self.world.push_async_callback(self._stop_traffic)
        for pod in self.pods:
            for act in self._read_some, self._read_some, self._read_some, self._read_remote:
                self._repeat("reader", pod, act, READ_PAUSE)
        for pod in [*self.pods, None] * 2:
            self._repeat("writer", pod, self._write_some, WRITE_PAUSE)
        self._repeat("writer", None, self._write_remote, REMOTE_WRITE_PAUSE)

    def _settings(self, user):
        """The timeout outlasts a silence, so that it cannot do the work of D."""
        self.ports[user] = port = free_port()
        proxy = {"listen": [f"127.0.0.1:{port}"], "cache": [PREFIX], "timeout": 4 * self.delay}
        return {"redis_proxy": self.redis.settings(user, **proxy), "shutdown_grace": 3}

    async def _inflict_on_redis(self, fault):
        """A loss ends as soon as Redis is whole again, whatever the pods know of that."""
        losses = len(self.history.losses)
        await super()._inflict_on_redis(fault)
        await self.redis.settled()
        self._end_trouble()
        if len(self.history.losses) > losses:
            await self._look_in_redis()

    async def _look_in_redis(self):
        """Records what Redis holds as if it had just been written."""
        self.history.add_write(look := Write(dict.fromkeys(ALL_KEYS), None, monotonic()))
        found = await self.redis.primary().ask("MGET", *ALL_KEYS)
        look.values = dict(zip(ALL_KEYS, found, strict=True))
        look.returned = look.done = monotonic()

    async def _recovered(self):
        while self._failed_writes:
            # No link holds it any more, so at worst it is about to arrive.
            self._failed_writes.pop().done = monotonic() + self.delay
        for sidecar in [pod.sidecar for pod in self.pods]:
            await sidecar.reaches("cache_proxy_trusted", 1)
            await self._count_hits(sidecar)

    async def _count_hits(self, sidecar):
        """It counts too few, since a restart or a reload begins the sidecar's counts anew."""
        reads = await sidecar.metric("cache_proxy_read_total", cached="true")
        hits = int(reads - await sidecar.metric("cache_proxy_miss_total", cached="true"))
        old_reads, old_hits = self._counted.get(sidecar.member, (0, 0))
        self.history.counts["keys read from L1"] += hits - old_hits if reads >= old_reads else hits
        self._counted[sidecar.member] = reads, hits

    def _judge(self):
        self._check_traffic()
        self.violations += port_judge.judge(self.history, self.delay)

    def _repeat(self, role, pod, act, pause):
        async def repeat():
            with closing(Caller(self, pod)) as caller:
                while True:
                    await asyncio.sleep(self.random.uniform(0, 2 * pause))
                    with suppress(Failed):
                        await act(caller)

        self._traffic.append(asyncio.create_task(repeat(), name=role))

    async def _read_some(self, caller):
        keys = self.random.choices(KEYS, READ_WEIGHTS, k=self.random.choice([1, 4, 16]))
        await self._read(caller, keys, self.random.choice(["GET", "MGET"]))

    async def _read_remote(self, caller):
        await self._read(caller, [self.random.choice(REMOTE_KEYS)], "GET")

    async def _read(self, caller, keys, command):
        began = monotonic()
        if command == "MGET":
            [found] = await caller.call(("MGET", *keys))
        else:
            found = await caller.call(*[("GET", key) for key in keys])
        self._note_read(caller, began, keys, found)

    async def _write_some(self, caller):
        """On a port, it then reads what it wrote: in the same pipeline, or right after it."""
        kind = self.random.choice(WRITES)
        values, commands = self._compose(kind)
        keys = list(values)
        if caller.name and self.random.random() < 0.3:
            write, replies = await self._send(caller, values, [*commands, ("MGET", *keys)])
            self._note_read(caller, write.began, keys, replies[-1], after=write)
        else:
            await self._send(caller, values, commands)
            if caller.name:
                await self._read(caller, keys, "GET")
        self.history.counts[f"{kind} {'through a port' if caller.name else 'on Redis'}"] += 1

    async def _write_remote(self, caller):
        value = self._new_value(key := self.random.choice(REMOTE_KEYS))
        await self._send(caller, {key: value}, [("SET", key, value)])

    def _compose(self, kind):
        """Returns what a write of this kind leaves in each key, and its commands."""
        count = 3 if kind in ("MSET", "MULTI") else 1
        values, commands = {}, []
        for key in dict.fromkeys(self.random.choices(KEYS, WRITE_WEIGHTS, k=count)):
            step = self.random.choice(WRITES[:3]) if kind in ("MULTI", "EVAL") else kind
            ttl = self.random.uniform(0.02, 0.4) if step == "SET with a TTL" else inf
            values[key] = data = None if step == "DEL" else self._new_value(key, ttl)
            commands.append(("DEL", key) if data is None else self._set(key, data))
        if kind == "MSET":
            return values, [("MSET", *itertools.chain(*values.items()))]
        if kind == "MULTI":
            return values, [("MULTI",), *commands, ("EXEC",)]
        return values, [("EVAL", SCRIPT, 0, *commands[0])] if kind == "EVAL" else commands

    def _new_value(self, key, ttl=inf):
        return self.history.new_value(Value("", key, monotonic(), ttl=ttl))

    def _set(self, key, data):
        """An expiry is given as a time, so that the judge knows it however late it arrives."""
        value = self.history.values[data]
        if value.ttl == inf:
            return "SET", key, data
        return "SET", key, data, "PXAT", int((value.as_of + value.ttl + _WALL_CLOCK_AHEAD) * 1000)

    async def _send(self, caller, values, commands, **facts):
        self.history.add_write(write := Write(values, caller.name, monotonic(), **facts))
        try:
            replies = await caller.call(*commands)
        except Failed:
            self._failed_writes.append(write)
            raise
        write.returned = write.done = monotonic()
        self.history.counts["changes"] += 1
        return write, replies

    def _note_read(self, caller, began, keys, found, after=None):
        results = [
            Result(key, "not_found") if data is None else Result(key, "found", data)
            for key, data in zip(keys, found, strict=True)
        ]
        self.history.add_read(Read("", caller.name, began, monotonic(), results, after))
