"""Sends this sidecar's invalidations and writes to Redis, a batch at a time, until each has landed.

A change holds locally from the start. Until it is logged it is pending: reads of its keys wait for
it, or go around Redis if it is failing. A Set that fails is tried again only as an invalidation
of the key's copy, so an original keeps its old value or its new one. An atomic operation that fails
is only logged, in case it was carried out.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import ceil
from typing import Final

from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import (
    COPIES_ONLY,
    Invalidation,
    LogWriter,
    Mode,
    OnLogged,
    Token,
    Unavailable,
    Write,
)
from pannier_sidecar.cache.write import ROUNDS, LateWrites
from pannier_sidecar.fleet.log.appender import Appended, Appender, Failures
from pannier_sidecar.fleet.log.batch import Backlog, Needs, Submission, parts_of
from pannier_sidecar.fleet.log.entries import MAX_NAMES_PER_ENTRY
from pannier_sidecar.fleet.log.follower import Follower
from pannier_sidecar.fleet.log.marks import read_tag_marks
from pannier_sidecar.fleet.redis.connection import Backoff
from pannier_sidecar.fleet.redis.manager import ConnectionManager
from pannier_sidecar.fleet.redis.session import Session
from pannier_sidecar.tasks import PromptTask, wait_at_most

# A batch is packed in one turn of the loop, which this keeps to a few milliseconds.
MAX_NAMES_PER_BATCH: Final = 4 * MAX_NAMES_PER_ENTRY
# Fewer changes are not worth a script of their own.
MIN_HALF: Final = 24
# Redis sends a write back once, or twice if its key changes meanwhile. This limit is a safeguard.
MAX_TIMES_SENT_BACK: Final = 8
# A write that a shard has not answered may reach it for this many seconds more.
LATE_WRITE_SECONDS: Final = 30.0
_EVERY_KEY: Final = ""
_KEPT: Final = (
    "the invalidation holds on this sidecar, but has not reached the others and is being retried"
)
_NOT_KEPT: Final = (
    "too many invalidations await Redis (limits.max_pending_invalidations), so the namespace's "
    "copies will be invalidated in place of this one, which then reaches no original"
)


class Writer(LogWriter):
    def __init__(
        self, cache: Cache, appender: Appender, connections: ConnectionManager, follower: Follower
    ) -> None:
        self._cache = cache
        self._appender = appender
        self._connections = connections
        self._follower = follower
        self._clock = cache.context.clock
        self._queue: list[Submission] = []
        self._sending: list[Submission] = []
        self._last_change: dict[tuple[str, str], Submission] = {}
        """Of each key that is queued or being sent, by namespace and key."""
        self._backlog = Backlog(cache.context.limits.max_pending_invalidations)
        self._is_sharded = False
        pause = cache.context.trust.delay / 2
        rounds = range(1, ceil(LATE_WRITE_SECONDS / pause) + 2)
        self._late_originals = LateWrites(
            rounds, lambda: pause, partial(self._repeat_late, "entry")
        )
        # Each delete ends a load too, so they grow rare. No pod serves a late copy in between.
        unit = LATE_WRITE_SECONDS / (max(ROUNDS) - 1)
        self._late_copies = LateWrites(ROUNDS, lambda: unit, partial(self._repeat_late, "both"))
        self._sender = PromptTask()
        self._last_count = 0
        """How many changes the last batch had. Their callers are likely to be back."""
        self._has_failed = asyncio.Event()
        self._backoff = Backoff()

    @property
    def pending(self) -> int:
        under_way = sum(each.invalidation.name_count for each in (*self._sending, *self._queue))
        return self._backlog.name_count + under_way

    def pending_by_namespace(self) -> dict[str, int]:
        counts = Counter[str]()
        for group, merged in self._backlog.groups.items():
            counts[group.namespace] += len(merged)
        for each in (*self._sending, *self._queue):
            counts[each.invalidation.namespace] += each.invalidation.name_count
        return dict(counts)

    @property
    def is_repairing(self) -> bool:
        pending = (*self._sending, *self._queue)
        return any(each.is_repair for each in pending) or any(
            group.is_repair for group in self._backlog.groups
        )

    def submit(
        self, invalidation: Invalidation, write: Write | None = None, on_end: OnLogged | None = None
    ) -> asyncio.Future[Token]:
        if write is None or not write.is_conditional:
            self._cache.begin(invalidation)
        if write is not None:
            write.schema = self._appender.layouts[invalidation.namespace].schema
            if self._backlog.groups and write.is_authoritative:
                # An earlier invalidation that landed later would undo it.
                self._enqueue_retries((invalidation.namespace, write.key))
        submission = Submission(invalidation, self._clock(), write)
        submission.on_end = on_end
        self._enqueue(submission)
        # A lone caller has no others to wait for.
        if on_end is not None and self._last_count <= 1 and not self._sending:
            self._sender.hurry()
        return submission.logged

    def repair(self, lost: Invalidation) -> None:
        self._cache.begin(lost)
        self._enqueue(Submission(lost, self._clock(), is_repair=True))

    def pending_writes(
        self, namespace: str, keys: Sequence[str]
    ) -> dict[str, asyncio.Future[Token]]:
        """For each key that Redis may not be asked for yet, what must be logged first."""
        pending = {}
        if self._last_change:
            everything = self._last_change.get((namespace, _EVERY_KEY))
            for key in keys:
                if submission := self._last_change.get((namespace, key), everything):
                    pending[key] = submission.logged
        if self._backlog.groups:
            failed = asyncio.Future[Token]()
            _fail(failed, "an invalidation of the key has not reached Redis yet")
            pending |= {key: failed for key in keys if self._backlog.holds(namespace, key)}
        return pending

    async def drain(self) -> None:
        """Gives what is pending one more attempt. Raises Unavailable unless the log has it all."""
        while self._backlog.has_unlogged:
            self._enqueue_retries()
        waiting = [submission.logged for submission in (*self._sending, *self._queue)]
        if waiting:
            await asyncio.wait(waiting)
        if self._backlog.has_unlogged:
            raise Unavailable("some invalidations have not reached Redis")

    async def run(self) -> None:
        try:
            await self._sender.crashed
        finally:
            self._sender.close()
            self._late_originals.close()
            self._late_copies.close()
            for submission in (*self._sending, *self._queue):
                _fail(submission.logged, "the sidecar is stopping")
                submission.tell()

    async def retry(self) -> None:
        """Sends the backlog again after each failure: after a pause, or once Redis is back."""
        connections = self._connections
        while await self._has_failed.wait():
            self._has_failed.clear()
            if connections.is_connected:
                # A new session ends the pause, since reads of the backlog's keys go around Redis.
                rejoined = connections.next_session(after=await connections.next_session())
                with suppress(TimeoutError):
                    await wait_at_most(rejoined, self._backoff.pause())
            # Retries alone do not hurry a reconnect, which is spread over the fleet on purpose.
            await connections.next_session()
            self._enqueue_retries()

    def _repeat_late(self, needs: Needs, namespace: str, keys: list[str]) -> None:
        """Logs the keys of writes that may yet land, so that every pod reads them again.

        An original needs only that entry. A copy may be old when it lands, so it is deleted too.
        On one server, a late write reads the log and logs itself. A shard can do neither.
        """
        if self._connections.is_connected:
            change = Invalidation(namespace, keys, source="set", spared_from=COPIES_ONLY)
            change.set_may_land = needs == "both"
            self._cache.begin(change)
            self._enqueue(Submission(change, self._clock(), needs=needs))

    def _enqueue(self, submission: Submission) -> None:
        change = submission.invalidation
        self._queue.append(submission)
        if submission.write is None or not submission.write.is_conditional:
            for key in (*change.keys, _EVERY_KEY) if change.all else change.keys:
                self._last_change[change.namespace, key] = submission
        if self._sender.is_idle:
            self._sender.start(self._send_all())

    def _take_batch(self) -> list[Submission]:
        """Takes what is queued, or half of a crowd, so that Redis and this sidecar work at once."""
        names, most = 0, max((len(self._queue) + self._last_count + 1) // 2, MIN_HALF)
        for count, submission in enumerate(self._queue, 1):
            names += submission.invalidation.name_count
            # A retry ends its batch, or its tag and namespace marks would kill the later writes.
            if count == most or names >= MAX_NAMES_PER_BATCH or submission.is_retry:
                batch, self._queue = self._queue[:count], self._queue[count:]
                return batch
        batch, self._queue = self._queue, []
        return batch

    async def _send_all(self) -> None:
        await self._attempt()
        while self._queue:
            # The replies leave first, so that their callers can go on while Redis is busy.
            await asyncio.sleep(0)
            await self._attempt()

    async def _attempt(self) -> None:
        self._sending = batch = self._take_batch()
        try:
            token, failures = await self._write(batch)
        except Unavailable as failure:
            # What is queued would meet the same fate, each batch after its own timeout.
            batch, self._queue = batch + self._queue, []
            for submission in batch:
                self._retry_later(submission, submission.invalidation, failure, submission.needs)
        else:
            for submission in batch:
                self._end(submission, token, failures)
        self._sending = []
        self._follower.begun.clear()
        batch = [submission for submission in batch if submission.logged.done()]
        for submission in batch:
            change = submission.invalidation
            for key in (*change.keys, _EVERY_KEY) if change.all else change.keys:
                if self._last_change.get((change.namespace, key)) is submission:
                    del self._last_change[change.namespace, key]
        if self._backlog.groups:
            landed = [each for each in batch if not each.logged.exception()]
            has_unlogged = self._backlog.has_unlogged
            self._plan_retry(at_once=any(has_unlogged or e.needs == "deletes" for e in landed))
        else:
            self._backoff.reset()
        for submission in batch:
            submission.tell()
        self._last_count = len(batch)

    async def _write(self, batch: list[Submission]) -> tuple[Token, Failures]:
        follower, now, synced_at = self._follower, self._clock(), None
        session = self._session() or await self._connections.sync()
        session.writer.after_replies = self._sender.hurry
        parts = parts_of(batch)
        writes = [write for part in parts for write in part.writes]
        if any(self._must_sync(write, session, now) for write in writes):
            session, synced_at = await self._connections.sync(), now
        for part in parts:
            if tagged := [write for write in part.writes if write.known_tags]:
                await self._read_forgotten_marks(session, part.invalidation.namespace, tagged)
        epoch, restarts, self._is_sharded = follower.epoch, follower.restarts, session.is_cluster
        follower.begun = {part.nonce for part in parts if part.has_begun}
        appended, failures = await self._appender.run(session, parts, synced_at)
        if follower.restarts != restarts or any(each.epoch != epoch for each in appended):
            # The positions belong to a log that this sidecar does not follow, or no longer does.
            if any(write.is_authoritative and _may_have_run(write) for write in writes):
                raise Unavailable("the log began anew meanwhile")
            await self._connections.sync()
            return await self._write(batch)
        last = None
        # A script that Redis had forgotten has run after the others.
        for each in sorted(appended, key=_position_of):
            follower.apply_own(session, last := each.entry, each.invalidation)
        return Token(epoch, last.position, last.nonce) if last else follower.applied, failures

    def _session(self) -> Session | None:
        try:
            return self._connections.session()
        except Unavailable:
            return None

    async def _read_forgotten_marks(self, session: Session, name: str, tagged: list[Write]) -> None:
        """Asks Redis about the tags that atomic calls have found on their keys' values."""
        if (namespace := self._cache.namespaces.get(name)) and namespace.store.marks.tag_floor:
            tags = [write.known_tags for write in tagged]
            marks = await read_tag_marks(session, self._follower.epoch, name, tags)
            for write, alive_from in zip(tagged, marks, strict=True):
                write.tags_alive_from = alive_from

    def _must_sync(self, write: Write, session: Session, now: float) -> bool:
        """Whether this sidecar must catch up with the log before it can judge the write."""
        if write.times_sent_back > 0:
            return True
        if write.mode is Mode.PLAIN or write.mode is Mode.THROUGH:
            return False
        trust = self._cache.context.trust
        is_behind = now >= trust.until or write.as_of > trust.as_of
        return session.is_cluster or is_behind

    def _end(self, submission: Submission, token: Token, failures: Failures) -> None:
        change, write = submission.invalidation, submission.write
        if write is not None and write.outcome == "retry":
            write.times_sent_back += 1
            if write.times_sent_back < MAX_TIMES_SENT_BACK:
                self._enqueue(submission)
            else:
                self._retry_later(submission, change, Unavailable("the key keeps changing"), "both")
            return
        if change.tags or change.all:
            self._cache.settle(change, submission.begun_by)
        failed = failures and [key for key in change.keys if (change.namespace, key) in failures]
        if failed and submission.needs != "entry":
            failure = failures[change.namespace, failed[0]]
            self._retry_later(submission, change.part(failed), failure, "deletes")
        else:
            submission.logged.set_result(token)

    def _retry_later(
        self, submission: Submission, rest: Invalidation, failure: Unavailable, needs: Needs
    ) -> None:
        """Fails the submission, and keeps what is left to do of it."""
        write, message = submission.write, _KEPT
        if write is not None:
            rest = rest.copy()
            rest.source, rest.spared_from = "set", COPIES_ONLY
            # A write under a lease cannot land after its retry, which ends the lease.
            if write.outcome == "unknown" and write.lease is None:
                rest.set_may_land = not write.is_authoritative
                if self._is_sharded:
                    late = self._late_copies if rest.set_may_land else self._late_originals
                    late.add(rest.namespace, write.key)
            verdict = "may have been" if _may_have_run(write) else "was not"
            if write.is_conditional or write.is_authoritative:
                _fail(submission.logged, f"the call {verdict} carried out: {failure.message}")
            message = f"the value {verdict} stored, and for the old one {_KEPT}"
            if write.is_conditional:
                if not _may_have_run(write):
                    return
                self._cache.begin(rest)
                needs = "entry" if write.is_atomic else needs
            self._cache.recall(rest, self._cache.context.trust.position + 1, 0)
        if submission.is_retry or submission.is_repair or self._backlog.has_room_for(rest, needs):
            self._backlog.add(rest, needs, submission.is_repair)
        else:
            self._trade_for_copies(rest, submission.begun_by)
            message = message if rest.spared_from == COPIES_ONLY or rest.all else _NOT_KEPT
        _fail(submission.logged, f"{message}: {failure.message}")

    def _trade_for_copies(self, change: Invalidation, begun_by: float) -> None:
        """Keeps an invalidation of the namespace's copies, in place of names that find no room."""
        everything = change.part(all=True)
        everything.spared_from = change.spared_from if change.all else COPIES_ONLY
        self._cache.note_shed(change.namespace, "pending_invalidations")
        self._backlog.add(everything, "both")
        if change.tags:
            # Its keys have left L1 already, but its tags' entries are only marked.
            self._cache.begin(everything)
            self._cache.settle(change.part(tags=change.tags), begun_by)

    def _plan_retry(self, *, at_once: bool) -> None:
        if at_once:
            self._enqueue_retries()
        else:
            self._has_failed.set()

    def _enqueue_retries(self, concerning: tuple[str, str] | None = None) -> None:
        for change, group in self._backlog.take(MAX_NAMES_PER_BATCH, concerning):
            self._enqueue(
                Submission(change, self._clock(), None, group.needs, True, group.is_repair)
            )


def _position_of(appended: Appended) -> int:
    return appended.entry.position


def _may_have_run(write: Write) -> bool:
    return write.outcome in ("unknown", "stored", "invalidated")


def _fail(future: asyncio.Future[Token], message: str) -> None:
    if not future.done():
        future.set_exception(Unavailable(message))
        future.exception()  # Marks it as seen, since not every submission is awaited.
