"""A session with a Redis Cluster, whose shards must keep up with the log."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from pannier_sidecar.cache.ports import Token, Unavailable
from pannier_sidecar.fleet.log.entries import ENTRIES_PER_READ, Cursor, LogEntry, Page
from pannier_sidecar.fleet.log.follower import Follower
from pannier_sidecar.fleet.log.members import ROLL_CALL_GRACE
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.connection import (
    Address,
    Argument,
    Backoff,
    Connection,
    Redirected,
    Reply,
    Row,
    Unsent,
)
from pannier_sidecar.fleet.redis.fitness import read_info
from pannier_sidecar.fleet.redis.keys import Keys
from pannier_sidecar.fleet.redis.scripts import Script
from pannier_sidecar.fleet.redis.session import Session
from pannier_sidecar.fleet.redis.topology import Cluster, SlotMap
from pannier_sidecar.tasks import TaskGroup, Wakeup

# Makes sure that a Cluster shard has run every delete in the log.
#
# Values and the log are on different servers, so a shard can fail over or restart, undoing deletes,
# while the log loses nothing. Each shard therefore keeps a watermark: the log entry up to which it
# has run every delete. It goes back in time along with the shard's data. Before the shard serves
# values again, the deletes after it are replayed. If neither the log nor any sidecar's memory
# reaches back that far, a new epoch begins.
#
# A replay also deletes copies that were stored since, so it runs in full only where something can
# have been lost: once for each incarnation of a shard, which is one unbroken time of one process as
# primary. Later ones run only the deletes that an entry says could not reach the shard.


# Enough to find a tag in any one of the 16,384 slots.
MAX_HASH_TAGS = 200_000

OwnsKey = Callable[[str, str], bool]
"""Whether a shard holds a namespace's key."""


class LastWrite(NamedTuple):
    """When and where this sidecar last wrote a watermark."""

    epoch: str
    address: Address


class Watermarks:
    """It outlives the sessions."""

    def __init__(self, keys: Keys, follower: Follower) -> None:
        self._keys = keys
        self.follower = follower
        self._written: dict[str, LastWrite] = {}
        """By the watermark's key."""
        self._gap_seen_at: dict[tuple[str, Cursor], float] = {}
        """By the shard's name and its watermark."""
        self._restored: dict[Address, str] = {}
        """The incarnation that this sidecar last found to have run every delete."""

    async def write(
        self, shard: Connection, address: Address, key: str, token: Token, *incarnation: str
    ) -> None:
        """Moves the shard's watermark forward, on a connection that `restore` was called on."""
        await shard.run(scripts.WATERMARK, (key,), shard.name, str(token), *incarnation)
        self._written[key] = LastWrite(token.epoch, address)

    async def restore(
        self, shard: Connection, address: Address, slots: SlotMap, log: Connection
    ) -> str:
        """Replays the deletes that a shard may have lost, and returns its watermark's key."""

        def owns(namespace: str, key: str) -> bool:
            return slots.owner(self._keys.values(namespace) + key) == address

        key, (stored, inherited, replayed) = await self._read(shard, address, slots)
        incarnation = await _incarnation(shard)
        epoch, before = self.follower.applied.epoch, self._written.get(key)
        # This sidecar may have sent deletes to the deposed server after the others' replay.
        has_moved = before is not None and before.address != address
        known = self._restored.get(address), None if has_moved else replayed
        is_intact = bool(incarnation) and incarnation in known
        cursor, must_continue = Cursor(0, ""), False
        if (mark := Token.match(stored)) and mark.epoch == epoch:
            cursor, must_continue = Cursor(mark.position, mark.nonce), True
        elif before is not None and before.epoch == epoch:
            # The watermark is gone. Any data that is left is older than the first one.
            must_continue = await shard.call("DBSIZE") > 0
        head = await self._replay(shard, log, owns, epoch, cursor, must_continue, is_intact)
        await self.write(shard, address, key, Token(epoch, *head), incarnation)
        self._restored[address] = incarnation
        if has_moved:
            mark = Token.match(inherited)
            self.follower.revisit(mark.position if mark and mark.epoch == epoch else 0, owns)
        return key

    async def _read(
        self, shard: Connection, address: Address, slots: SlotMap
    ) -> tuple[str, list[str]]:
        """The watermark is under the first hash tag that the shard owns."""
        for key in map(self._keys.watermark, range(MAX_HASH_TAGS)):
            if slots.owner(key) == address:
                try:
                    fields = await shard.run(scripts.WATERMARK, (key,), shard.name)
                    return key, [field.decode("latin-1") for field in fields]
                except Redirected as redirect:
                    if redirect.is_permanent:
                        raise
        raise Unavailable(f"Redis at {shard.name} is handing over its last slot")

    async def _replay(
        self,
        shard: Connection,
        log: Connection,
        owns: OwnsKey,
        epoch: str,
        cursor: Cursor,
        must_continue: bool,
        is_intact: bool,
    ) -> Cursor:
        """Deletes the keys that were missed after the cursor, and returns the log's head."""
        while True:
            raw = await log.run(
                scripts.READ_LOG, self._keys.log_keys, cursor.position, ENTRIES_PER_READ
            )
            if raw is None or (page := Page.parse(raw)).epoch != epoch:
                raise Unavailable("the epoch has changed")
            has_gap = cursor.position < page.first_position and not page.continues(cursor)
            entries = page.entries
            if must_continue and has_gap and not is_intact:
                entries = self._bridge_gap(shard, epoch, cursor) + entries
            # By key: the position from which its original is spared, as one that was written since.
            keys: dict[str, int] = {}
            for entry in entries:
                if (change := entry.change()) and (again := change.repetition(entry.position)):
                    for key in change.undeleted if is_intact else change.keys:
                        if owns(change.namespace, key):
                            name = self._keys.values(change.namespace) + key
                            keys[name] = max(keys.get(name, 0), again.spared_from)
            await _delete(shard, keys)
            if not page.entries or (cursor := page.entries[-1].cursor) == page.head:
                return page.head
            must_continue = True

    def _bridge_gap(self, shard: Connection, epoch: str, cursor: Cursor) -> list[LogEntry]:
        """Returns the invalidations that the log no longer has, and ends the copies for its writes.

        A sidecar that does not remember them leaves the others time, and then ends the epoch.
        """
        if (remembered := self.follower.invalidations_after(cursor.position)) is not None:
            self.follower.end_copies()
            return remembered
        now = asyncio.get_running_loop().time()
        if now - self._gap_seen_at.setdefault((shard.name, cursor), now) > ROLL_CALL_GRACE:
            self.follower.end_epoch(epoch)
        raise Unavailable("a shard lost more than the log remembers")


async def _incarnation(shard: Connection) -> str:
    """Names the server process, in its present role.

    A restart changes the run ID, and a promotion the replication ID. Empty without INFO.
    """
    info = await read_info(shard, "default")
    ids = info.get("run_id", ""), info.get("master_replid", "")
    return " ".join(ids) if all(ids) and info.get("role") == "master" else ""


async def _delete(shard: Connection, keys: dict[str, int]) -> None:
    deletes = [
        shard.run(scripts.DELETE, (key,), "", 0, 0, 0, spared) for key, spared in keys.items()
    ]
    for outcome in await asyncio.gather(*deletes, return_exceptions=True):
        # ASK means that this server has no copy of the key.
        is_ask = isinstance(outcome, Redirected) and not outcome.is_permanent
        if isinstance(outcome, BaseException) and not is_ask:
            raise outcome


# A session with a Cluster: sends each key to its shard, and keeps a connection to every shard.
#
# A shard serves values only once its watermark has been checked (see `Watermarks`). A connection
# outlives its server's demotion and a later promotion, so the check is repeated after a MOVED.


# While a slot changes hands, its two nodes can each name the other.
MAX_REDIRECTS = 5
# The share of the timeout for which keys wait for the first connection to a new shard.
CONNECT_PATIENCE = 1 / 4

Send = Callable[[Connection, list[int]], Reply]
"""Sends a batch's keys with these indexes, and gives a result or an Unavailable for each."""


@dataclass(slots=True)
class Shard:
    address: Address
    connect_by: float
    """Until when keys wait for the first connection."""
    connection: Connection | None = None
    watermark: str | None = None
    """The watermark's key, from its check until the shard answers MOVED."""
    attempted: asyncio.Event = field(default_factory=asyncio.Event)
    """Clear while keys wait for the first connection, or for a check."""
    wakeup: Wakeup = field(default_factory=Wakeup)

    def away(self) -> Unsent:
        return Unsent(f"Redis at {self.address[0]}:{self.address[1]} is away")


Redirect = tuple[Shard, Redirected]


class ShardWatch:
    """The connections on which scripts have run for some keys."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = set(keys)
        self._used: dict[Connection, set[str]] = {}

    def note(self, connection: Connection, keys: Sequence[str]) -> None:
        if watched := self._keys.intersection(keys):
            self._used.setdefault(connection, set()).update(watched)

    async def failed_keys(self) -> set[str]:
        """The keys whose shards have failed since.

        A connection that still answers has spoken to one server process all along.
        """
        failed: set[str] = set()
        for pong, keys in [(each.call("PING"), keys) for each, keys in self._used.items()]:
            try:
                await pong
            except Unavailable:
                failed |= keys
        return failed


class ClusterSession(Session):
    is_cluster = True

    def __init__(
        self, cluster: Cluster, address: Address, watermarks: Watermarks, interval: float
    ) -> None:
        super().__init__(cluster, address)
        self._cluster = cluster
        self._watermarks = watermarks
        self._interval = interval
        """How often each watermark is advanced, which also checks its connection."""
        self._shards: dict[Address, Shard] = {}
        self._is_map_stale = asyncio.Event()
        self._slow_keys = TaskGroup(self._task_failed)
        self._watches: WeakSet[ShardWatch] = WeakSet()

    async def start(self) -> None:
        self.spawn(self._keep_map())
        for shard in [self._shard(address) for address in self._cluster.primaries]:
            await shard.attempted.wait()

    def primaries(self) -> list[Connection]:
        connections = []
        for shard in map(self._shard, sorted(self._cluster.primaries)):
            if shard.connection is None or shard.watermark is None:
                raise shard.away()
            connections.append(shard.connection)
        return connections

    def shards_in_use(self) -> str:
        return hashlib.sha256(repr(sorted(self._cluster.primaries)).encode()).hexdigest()[:16]

    def recheck_shards(self) -> None:
        self._is_map_stale.set()

    def read_hashes(
        self, keys: Sequence[str], fields: Sequence[str]
    ) -> asyncio.Future[list[Row | Unavailable]]:
        def send(connection: Connection, indexes: list[int]) -> Reply:
            return connection.read_hashes([keys[index] for index in indexes], fields)

        return self._scatter(keys, send)

    def run_on_keys(
        self,
        script: Script,
        keys: Sequence[str],
        common: Sequence[Argument],
        each: Sequence[Sequence[Argument]],
    ) -> asyncio.Future[list[Any]]:
        def send(connection: Connection, indexes: list[int]) -> Reply:
            some, own = [keys[index] for index in indexes], [each[index] for index in indexes]
            for watch in self._watches:
                watch.note(connection, some)
            return connection.run_on_keys(script, some, common, own, one_by_one=True)

        return self._scatter(keys, send)

    def watch_shards(self, keys: Sequence[str]) -> Callable[[], Awaitable[set[str]]]:
        watch = ShardWatch(keys)
        self._watches.add(watch)
        return watch.failed_keys

    async def flush(self) -> None:
        await self._slow_keys.wait()
        connections = [shard.connection for shard in self._shards.values() if shard.connection]
        await asyncio.gather(*(each.call("PING") for each in connections), return_exceptions=True)

    def close(self, failure: Unavailable | None = None) -> None:
        super().close(failure)
        for shard in self._shards.values():
            shard.attempted.set()

    def _scatter(self, keys: Sequence[str], send: Send) -> asyncio.Future[list[Any]]:
        """Sends each shard its keys in one pipeline, and puts the results back in order."""
        done = asyncio.get_running_loop().create_future()
        results: list[Any] = [None] * len(keys)
        missing = len(keys)

        def settle(indexes: list[int], values: list[Any]) -> None:
            nonlocal missing
            for index, value in zip(indexes, values, strict=True):
                results[index] = value
            missing -= len(indexes)
            if not missing and not done.done():
                done.set_result(results)

        async def chase(index: int, redirect: Redirect | None) -> None:
            settle([index], [await self._chase(keys[index], index, send, redirect)])

        def receive(shard: Shard, indexes: list[int], reply: Reply) -> None:
            answered, values = [], []
            for index, value in zip(indexes, reply.result(), strict=True):
                if type(value) is Redirected:
                    self._slow_keys.spawn(chase(index, (shard, value)))
                else:
                    answered.append(index)
                    values.append(value)
            settle(answered, values)

        by_owner: dict[Address | None, list[int]] = {}
        for index, address in enumerate(map(self._cluster.slots.owner, keys)):
            by_owner.setdefault(address, []).append(index)
        for address, indexes in by_owner.items():
            shard = self._shard(address) if address else None
            if shard and shard.connection and shard.watermark:
                send(shard.connection, indexes).add_done_callback(partial(receive, shard, indexes))
            elif shard and not shard.connection and shard.attempted.is_set():
                settle(indexes, [shard.away()] * len(indexes))
            else:
                for index in indexes:
                    self._slow_keys.spawn(chase(index, None))
        settle([], [])  # An empty batch is done at once.
        return done

    async def _chase(self, key: str, index: int, send: Send, redirect: Redirect | None) -> Any:
        """The slow path, for a key that was redirected or whose shard is not ready yet."""
        address, is_asked = self._cluster.slots.owner(key), False
        for _ in range(MAX_REDIRECTS):
            if redirect is not None:
                source, error = redirect
                # A node that does not know the other's host sends none.
                address = error.address[0] or source.address[0], error.address[1]
                is_asked = not error.is_permanent
                if error.is_permanent:
                    source.watermark = None
                    self._cluster.slots.move(key, address)
                    self._is_map_stale.set()
            if address is None:
                break
            shard = self._shard(address)
            if (connection := await self._connection_to(shard, must_own=not is_asked)) is None:
                return shard.away()
            if is_asked:
                connection.follow_ask()
            [result] = await send(connection, [index])
            if not isinstance(result, Redirected):
                return result
            redirect = shard, result
        self._is_map_stale.set()
        return Unavailable("no Cluster node serves the key's slot")

    async def _connection_to(self, shard: Shard, *, must_own: bool) -> Connection | None:
        if must_own and shard.connection and shard.watermark is None and self.failure is None:
            shard.attempted.clear()
            shard.wakeup.set()
        if self.failure is None:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(None if shard.connection else shard.connect_by):
                    await shard.attempted.wait()
        return shard.connection if self.failure is None else None

    def _shard(self, address: Address) -> Shard:
        if address not in self._shards:
            patience = self._cluster.settings.timeout * CONNECT_PATIENCE
            self._shards[address] = Shard(address, asyncio.get_running_loop().time() + patience)
            self.spawn(self._keep_shard(self._shards[address]))
        return self._shards[address]

    async def _keep_map(self) -> None:
        while await self._is_map_stale.wait():
            self._is_map_stale.clear()
            with suppress(Unavailable):
                await self._cluster.refresh()
            if self._cluster.slots.owner(self.keys.log) != self.address:
                raise Unavailable("another Cluster node serves the log's slot")
            for address in self._cluster.primaries:
                self._shard(address)
            await asyncio.sleep(Backoff().pause())

    async def _keep_shard(self, shard: Shard) -> None:
        backoff = Backoff()
        while not shard.attempted.is_set() or shard.address in self._cluster.primaries:
            try:
                with closing(await self._cluster.connect(shard.address)) as connection:
                    connection.on_close = lambda _: shard.wakeup.set()
                    await self._check(connection, shard)
                    backoff.reset()
                    await self._keep_connection(connection, shard)
            except Unavailable:
                self._is_map_stale.set()
            finally:
                shard.connection = shard.watermark = None
                shard.attempted.set()
            await asyncio.sleep(backoff.pause())
        del self._shards[shard.address]

    async def _keep_connection(self, connection: Connection, shard: Shard) -> None:
        while True:
            shard.connection = connection
            shard.attempted.set()
            shard.wakeup.clear()
            while shard.attempted.is_set():
                await shard.wakeup.sleep(self._interval)
                if shard.watermark is not None:
                    await self._advance(connection, shard, shard.watermark)
                elif shard.address in self._cluster.primaries:
                    shard.attempted.clear()
                else:
                    await connection.call("PING")
            await self._check(connection, shard)

    async def _advance(self, connection: Connection, shard: Shard, key: str) -> None:
        try:
            applied = self._watermarks.follower.applied
            await self._watermarks.write(connection, shard.address, key, applied)
        except Redirected as redirect:
            if redirect.is_permanent:
                shard.watermark = None
                self._is_map_stale.set()

    async def _check(self, connection: Connection, shard: Shard) -> None:
        # The server's own view, because this sidecar's may show only some of its slots.
        slots = SlotMap(await connection.call("CLUSTER", "SLOTS"), shard.address[0])
        if shard.address not in slots.primaries:
            self._is_map_stale.set()
            return  # It has no values to serve, and redirects whoever asks.
        self._cluster.slots = slots
        shard.watermark = await self._watermarks.restore(
            connection, shard.address, slots, self.main
        )
