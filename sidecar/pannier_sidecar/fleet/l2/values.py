"""Reads one namespace's values from Redis: a pipeline of HMGETs and one TIME, with no script."""

import asyncio
from collections.abc import Sequence
from functools import partial

from pannier_sidecar.cache.context import Context
from pannier_sidecar.cache.fleet import OnRead, Unavailable
from pannier_sidecar.cache.model import NEVER, Entry
from pannier_sidecar.fleet.l2.records import CODEC, MUST_REVALIDATE, Layout
from pannier_sidecar.fleet.log.follower import Follower
from pannier_sidecar.fleet.redis.connection import Connection, Reply, Row
from pannier_sidecar.fleet.redis.manager import ConnectionManager
from pannier_sidecar.fleet.redis.replicas import Replica
from pannier_sidecar.tasks import TaskGroup

Rows = asyncio.Future[list[Row | Unavailable]]
Results = list[Entry | Unavailable | None]


class Values:
    def __init__(
        self,
        layout: Layout,
        l1_ttl: float,
        context: Context,
        connections: ConnectionManager,
        follower: Follower,
        replica: Replica,
    ) -> None:
        self._layout = layout
        self._l1_ttl = l1_ttl
        self._context = context
        self._connections = connections
        self._follower = follower
        self._replica = replica
        self._tasks = TaskGroup()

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
        """Its hits count only if it has the newest log entry that this sidecar knows."""
        now, epoch = self._context.clock(), self._follower.epoch
        position, nonce = self._follower.newest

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
        recheck_by, decode, followed = sent_at + self._l1_ttl, CODEC.decode, epoch.encode()
        trust = self._context.trust
        results: Results = []
        for key, row in zip(keys, rows.result(), strict=True):
            if not isinstance(row, tuple):
                # Something that is not a hash is in the way, and the next lease removes it.
                results.append(None if "WRONGTYPE" in row.message else row)
                continue
            (meta, data), trust.read_at = row
            if not (meta and data and (decoded := decode(data, (prefix + key).encode()))):
                results.append(self._why_unread(meta, followed))
                continue
            (_, state, version, load_id, position, load_seconds, _), tags, value = decoded
            now_ms = trust.read_at // 1000
            try:
                its_epoch, _, _, loaded_ms, fresh_ms, keep_ms = meta.split()
                is_usable = its_epoch == followed and now_ms < int(keep_ms)
                if now_ms < int(loaded_ms) - 1:
                    # Another server's clock timed it, so its age is unknown. That ends a copy.
                    is_usable = is_usable and state == MUST_REVALIDATE and not load_seconds
                fresh_until = sent_at + (int(fresh_ms) - now_ms - 1) / 1000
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
                fresh_until if fresh_until < recheck_by else recheck_by,
                state == MUST_REVALIDATE,
            )
            results.append(entry)
        return results

    def _why_unread(self, meta: bytes | None, epoch: bytes) -> Unavailable | None:
        """None if a value that does not decode is a miss. One from a later epoch is not."""
        its_epoch, position, *_ = [*(meta or b"").split(), b"", b""]
        is_later = position.isdigit() and int(position[:20]) > self._context.trust.position
        if its_epoch == epoch or not is_later:
            return None
        self._follower.must_beat.set()
        return Unavailable("this sidecar has yet to hear of the value's epoch")
