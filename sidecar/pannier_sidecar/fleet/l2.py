"""One namespace's values and leases in Redis.

Values are read with a pipeline of HMGETs and one TIME, and no script. One script takes all the
leases of a turn, and one ends them.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final

from pannier_sidecar.cache.context import Context
from pannier_sidecar.cache.model import NEVER, CacheError, Code, Entry, Record
from pannier_sidecar.cache.ports import (
    L2,
    Denial,
    Ending,
    Lease,
    LeaseRequest,
    Lost,
    OnLeased,
    OnRead,
    Unavailable,
)
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.fleet.log.follower import Follower
from pannier_sidecar.fleet.log.marks import read_tag_marks
from pannier_sidecar.fleet.log.writer import Writer
from pannier_sidecar.fleet.records import CODEC, MUST_REVALIDATE, Layout
from pannier_sidecar.fleet.redis.connection import Argument, Connection, Refused, Reply, Row
from pannier_sidecar.fleet.redis.manager import ConnectionManager
from pannier_sidecar.fleet.redis.scripts import Script
from pannier_sidecar.fleet.redis.topology import Replica
from pannier_sidecar.tasks import TaskGroup, wait_at_most

Rows = asyncio.Future[list[Row | Unavailable]]
Results = list[Entry | Unavailable | None]


LEASE: Final = Script("value", "lease")
END_LEASE: Final = Script("value", "end_lease")
PREEMPT: Final = Script("value", "writing", "preempt")
GRANTED: Final = 1
LOADING: Final = 2
NEW_VALUE: Final = 4

# A waiter is notified, but asks again after this long in case that was lost or Redis has gone.
LONGEST_WAIT: Final = 1.0
# One script must not hold Redis up for more than a few milliseconds.
MAX_ENDINGS: Final = 256
MAX_ENDING_BYTES: Final = 1 << 20
# An origin can outrun Redis, and each value is copied several times on its way there.
MAX_FILLING_BYTES: Final = 4 << 20
_NO_VALUE: Final = 0, 0, b"", 0


@dataclass(slots=True)
class _Endings:
    lost: Lost
    names: list[str] = field(default_factory=list)
    arguments: list[tuple[Argument, ...]] = field(default_factory=list)
    """For each name: the load's ID, the action, and what a fill needs."""
    size: int = 0


class RedisL2(L2):
    def __init__(
        self,
        namespace: str,
        settings: NamespaceSettings,
        layout: Layout,
        replica: Replica,
        context: Context,
        inbox: str,
        parts: tuple[ConnectionManager, Follower, Writer],
    ) -> None:
        self._namespace = namespace
        self._layout = layout
        self._l1_ttl = settings.l1_ttl
        self._replica = replica
        self._context = context
        self._inbox = inbox
        self._clock = context.clock
        self._trust = context.trust
        self._connections, self._follower, self._writer = parts
        # A load of the origin ends by its timeout, so only an application's is ever taken over.
        takeover = max(settings.lease_takeover, settings.lease_ttl) if not settings.origin else 0
        interval_ms, takeover_ms = int(settings.min_reload_interval * 1000), int(takeover * 1000)
        self._times = layout.lease_ms, interval_ms, layout.version_ms, takeover_ms
        self._loop = asyncio.get_running_loop()
        self._endings: _Endings | None = None
        self._filling_bytes = 0
        self._pending_releases: list[tuple[str, Argument]] = []
        self._tasks = TaskGroup()

    @property
    def is_congested(self) -> bool:
        return self._filling_bytes > MAX_FILLING_BYTES

    def pending_writes(self, keys: Sequence[str]) -> Mapping[str, asyncio.Future[Any]]:
        return self._writer.pending_writes(self._namespace, keys)

    def read(
        self, keys: Sequence[str], on_read: OnRead, *, may_use_replica: bool, may_wait: bool = True
    ) -> None:
        """Reads the keys' values. A sidecar that is behind the log first tries to catch up."""
        now, layout = self._context.clock(), self._layout
        try:
            session = self._connections.session()
            if now >= self._context.trust.until:
                raise Unavailable("this sidecar is behind the invalidation log")
        except Unavailable as failure:
            if may_wait and self._connections.may_catch_up():
                again = partial(self.read, keys, on_read, may_use_replica=False, may_wait=False)
                self._tasks.start(self._connections.catch_up()).add_done_callback(lambda _: again())
            else:
                asyncio.get_running_loop().call_soon(on_read, [failure] * len(keys))
            return
        names, epoch = [layout.prefix + key for key in keys], self._follower.epoch
        if may_use_replica and (replica := self._replica.connection) and not session.is_cluster:
            self._read_replica(replica, session.keys.log, keys, names, on_read)
            return
        rows = session.read_hashes(names, layout.fields)
        rows.add_done_callback(lambda _: on_read(self._decode(keys, rows, epoch, now)))

    def _read_replica(
        self, replica: Connection, log: str, keys: Sequence[str], names: list[str], on_read: OnRead
    ) -> None:
        """Reads from the replica, and asks the primary for the rest.

        Its hits count only if it has the newest log entry that this sidecar knows.
        """
        now, epoch = self._context.clock(), self._follower.epoch
        position, nonce = self._follower.recent.newest

        def check(newest: Reply, rows: Rows) -> None:
            entries = [] if newest.exception() else newest.result()
            results: Results = [None] * len(keys)
            if entries and entries[0][1][3:4] == [nonce.encode()]:
                results = self._decode(keys, rows, epoch, now)
            misses = [
                index
                for index, result in enumerate(results)
                if not (isinstance(result, Entry) and now < result.fresh_until)
            ]
            if misses:
                rest = [keys[index] for index in misses]
                self.read(rest, partial(merge, results, misses), may_use_replica=False)
            else:
                on_read(results)

        def merge(
            results: Results, misses: list[int], rest: Sequence[Entry | Unavailable | None]
        ) -> None:
            for index, result in zip(misses, rest, strict=True):
                results[index] = result
            on_read(results)

        with replica.pipeline():
            newest = replica.call("XRANGE", log, f"{position}-0", f"{position}-0")
            replica.read_hashes(names, self._layout.fields).add_done_callback(
                partial(check, newest)
            )

    def _decode(self, keys: Sequence[str], rows: Rows, epoch: str, sent_at: float) -> Results:
        prefix, encode = self._layout.checksum_prefix(epoch), self._context.encode
        recheck_by, followed = sent_at + self._l1_ttl, epoch.encode()
        trust = self._context.trust
        results: Results = []
        for key, row in zip(keys, rows.result(), strict=True):
            if not isinstance(row, tuple):
                # Something that is not a hash is in the way, and the next lease removes it.
                results.append(None if "WRONGTYPE" in row.message else row)
                continue
            (meta, data), trust.read_at = row
            if not (meta and data and (decoded := CODEC.decode(data, (prefix + key).encode()))):
                results.append(self._why_unread(meta, followed))
                continue
            (_, state, version, load_id, position, load_seconds, _), tags, value = decoded
            now_ms = trust.read_at // 1000
            try:
                its_epoch, _, _, loaded_ms, fresh_ms, keep_ms = meta.split()
                is_usable = its_epoch == followed and now_ms < int(keep_ms)
                began_ms = int(loaded_ms)
                if now_ms < began_ms - 1:
                    # Another server's clock timed it, so its age is unknown. That ends a copy.
                    is_usable = is_usable and state == MUST_REVALIDATE and not load_seconds
                fresh_until = sent_at + (int(fresh_ms) - now_ms - 1) / 1000
                # A counter has no date.
                dated_at = sent_at - (now_ms - began_ms) / 1000 if began_ms else NEVER
            except (ValueError, OverflowError):
                is_usable = False
            if not is_usable:
                results.append(None)
                continue
            entry = Entry(
                encode(value if state else None, version),
                state > 0,
                tags,
                load_id,
                position,
                NEVER,
                load_seconds,
                fresh_until,
                min(fresh_until, recheck_by),
                state == MUST_REVALIDATE,
                dated_at,
            )
            results.append(entry)
        return results

    def _why_unread(self, meta: bytes | None, epoch: bytes) -> Unavailable | None:
        """Says what a value that does not decode amounts to.

        None if a value that does not decode is a miss. One from a later epoch is not.
        """
        its_epoch, position, *_ = [*(meta or b"").split(), b"", b""]
        is_later = position.isdigit() and int(position[:20]) > self._context.trust.position
        if its_epoch == epoch or not is_later:
            return None
        self._follower.must_beat.set()
        return Unavailable("this sidecar has yet to hear of the value's epoch")

    def read_marks(self, tags: Sequence[str]) -> asyncio.Future[int]:
        async def read() -> int:
            session, epoch = self._connections.session(), self._follower.epoch
            return (await read_tag_marks(session, epoch, self._namespace, [tags]))[0]

        return self._tasks.start(read())

    def lease(self, requests: Sequence[LeaseRequest], oldest: int, on_leased: OnLeased) -> None:
        layout, epoch = self._layout, self._follower.epoch
        replies = self._run(
            LEASE,
            [layout.prefix + request.key for request in requests],
            (layout.schema, epoch, self._trust.position, self._inbox, oldest, *self._times),
            [(each.load_id, each.rejected_load, int(each.is_live)) for each in requests],
        )
        replies.add_done_callback(
            lambda _: on_leased(self._grants(requests, epoch, replies.result()))
        )

    async def preempt(self, key: str, load_id: int, version: int) -> Lease | None:
        layout = self._layout
        if pending := self.pending_writes((key,)):
            await asyncio.shield(pending[key])
        epoch = self._follower.epoch
        known = layout.schema, epoch, self._trust.position
        is_granted = await self._connections.session().run_on_key(
            PREEMPT,
            layout.prefix + key,
            *known,
            layout.lease_ms,
            layout.version_ms,
            load_id,
            version,
        )
        return Lease(self, key, load_id, epoch, self._clock()) if is_granted else None

    def renew(self, lease: Lease) -> Lost:
        return self._end(lease.key, (lease.load_id, "renew", *_NO_VALUE), 0)

    def release(self, lease: Lease, ending: Ending) -> Lost:
        return self._end(lease.key, (lease.load_id, ending, *_NO_VALUE), 0)

    def fill(self, lease: Lease, record: Record, entry: Entry, keep_until: float) -> Lost:
        key, load_id, position = lease.key, entry.load_id, entry.position
        data = self._layout.encode(lease.epoch, key, record, load_id, position, entry.load_seconds)
        fresh_ms = int((entry.fresh_until - lease.granted_at) * 1000)
        keep_ms = int((keep_until - lease.granted_at) * 1000)
        action = "fill" if load_id == lease.load_id else f"fill as {load_id}"
        arguments = lease.load_id, action, fresh_ms, keep_ms, data, record.version
        return self._end(key, arguments, len(data))

    def _grants(
        self, requests: Sequence[LeaseRequest], epoch: str, replies: list[Any]
    ) -> list[Lease | Denial | Unavailable]:
        now, results = self._clock(), list[Lease | Denial | Unavailable]()
        for request, reply in zip(requests, replies, strict=True):
            key, load_id = request.key, request.load_id
            if reply == GRANTED:
                results.append(Lease(self, key, load_id, epoch, now))
            elif isinstance(reply, Unavailable):
                if load_id and not isinstance(reply, Refused):
                    # The reply that was lost may have been a grant.
                    self._release_later(self._layout.prefix + key, load_id)
                results.append(reply)
            else:
                state, milliseconds, holder, min_version, last_version, held_until = reply
                seconds, versions = milliseconds / 1000, (int(min_version), int(last_version))
                if state == GRANTED:
                    deleted_at = max(held_until - self._layout.hold_off_ms, 0) * 1000
                    lease = Lease(
                        self, key, int(holder), epoch, now - seconds, *versions, deleted_at
                    )
                    results.append(lease)
                else:
                    wait = min(seconds, LONGEST_WAIT)
                    results.append(Denial(state == NEW_VALUE, state == LOADING, wait, *versions))
        return results

    def _end(self, key: str, arguments: tuple[Argument, ...], size: int) -> Lost:
        endings = self._endings
        if endings is None or len(endings.names) == MAX_ENDINGS or endings.size > MAX_ENDING_BYTES:
            self._endings = endings = _Endings(self._loop.create_future())
            self._loop.call_soon(self._send_endings, endings)
        endings.names.append(self._layout.prefix + key)
        endings.arguments.append(arguments)
        endings.size += size
        self._filling_bytes += size
        return endings.lost

    def _send_endings(self, endings: _Endings) -> None:
        if self._endings is endings:
            self._endings = None
        common = self._layout.schema, self._layout.lease_ms
        replies = self._run(END_LEASE, endings.names, common, endings.arguments)
        replies.add_done_callback(partial(self._on_ended, endings))

    def _on_ended(self, endings: _Endings, replies: Reply) -> None:
        self._filling_bytes -= endings.size
        lost = set()
        for name, own, reply in zip(
            endings.names, endings.arguments, replies.result(), strict=True
        ):
            if reply == 0:
                lost.add(int(own[0]))
            elif reply != 1 and own[1] != "renew":
                self._release_later(name, own[0])
        endings.lost.set_result(lost)

    def _run(
        self,
        script: Script,
        names: Sequence[str],
        common: Sequence[Argument],
        each: Sequence[Sequence[Argument]],
    ) -> Reply:
        try:
            return self._connections.session().run_on_keys(script, names, common, each)
        except Unavailable as failure:
            failed = self._loop.create_future()
            failed.set_result([failure] * len(names))
            return failed

    def _release_later(self, name: str, load_id: Argument) -> None:
        """The lease would run out, but until then the fleet would wait for a load that is over."""
        if not self._pending_releases:
            self._tasks.spawn(self._release_once_connected())
        self._pending_releases.append((name, load_id))

    async def _release_once_connected(self) -> None:
        with suppress(TimeoutError):
            await wait_at_most(self._connections.next_session(), self._layout.lease_ms / 1000)
        releases, self._pending_releases = self._pending_releases, []
        for start in range(0, len(releases), MAX_ENDINGS):
            names, load_ids = zip(*releases[start : start + MAX_ENDINGS], strict=True)
            each = [(load_id, "ended", *_NO_VALUE) for load_id in load_ids]
            self._run(END_LEASE, names, (self._layout.schema, self._layout.lease_ms), each)


# Reads the strings that another program keeps in the fleet's Redis.


READ_FOREIGN: Final = Script("read_foreign")
_MISSING: Final = -2
_NO_EXPIRY: Final = -1
_OUR_FAULTS: Final = {
    "WRONGTYPE": "origin.key names a Redis key that is not a string",
    "permissions": "the Redis user may not read origin.key: add ~PATTERN +get +strlen +pttl",
}


class ForeignKeys:
    def __init__(self, connections: ConnectionManager) -> None:
        self._connections = connections

    async def read(self, key: str, max_bytes: int) -> Record | None:
        """Reads the string as a record.

        None if the value is longer. Raises Unavailable while Redis is away.
        """
        try:
            left_ms, *value = await self._connections.session().run_on_key(
                READ_FOREIGN, key, max_bytes
            )
        except Refused as refusal:
            for sign, message in _OUR_FAULTS.items():
                if sign in refusal.message:
                    raise CacheError(Code.FAILED_PRECONDITION, message) from None
            raise
        if left_ms == _MISSING:
            return Record(None, is_in_redis=True)
        # Nobody announces an expiry, so no copy may outlive the key.
        max_ttl = None if left_ms == _NO_EXPIRY else left_ms / 1000
        return Record(value[0], max_ttl=max_ttl, is_in_redis=True) if value else None
