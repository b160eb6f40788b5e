"""Sends this sidecar's invalidations and writes to Redis, a batch at a time, until each has landed.

A change holds locally from the start. Until it is logged it is pending: reads of its keys wait for
it, or go around Redis if it is failing. A Set that fails is tried again only as an invalidation
of the key's copy, so an original keeps its old value or its new one. An atomic operation that fails
is only logged, in case it was carried out.
"""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import COPIES_ONLY, Invalidation, Token, Unavailable, Write
from pannier_sidecar.fleet.log.appender import Appender, Failures
from pannier_sidecar.fleet.log.batch import Needs, Submission, parts_of
from pannier_sidecar.fleet.log.entries import MAX_NAMES_PER_ENTRY
from pannier_sidecar.fleet.log.follower import Follower
from pannier_sidecar.fleet.log.marks import read_tag_marks
from pannier_sidecar.fleet.records import Layout
from pannier_sidecar.fleet.redis.connection import Backoff
from pannier_sidecar.fleet.redis.manager import ConnectionManager
from pannier_sidecar.fleet.redis.session import Session

# A batch is packed in one turn of the loop, which this keeps to a few milliseconds.
MAX_NAMES_PER_BATCH = 4 * MAX_NAMES_PER_ENTRY
# Redis sends a write back once, or twice if its key changes meanwhile. This limit is a safeguard.
MAX_TIMES_SENT_BACK = 8
# A write that a shard has not answered may reach it for this many seconds more.
LATE_WRITE_SECONDS = 30.0
_EVERY_KEY = ""
_NOT_KEPT = (
    "too many invalidations await Redis (limits.max_pending_invalidations), so the namespace's "
    "copies will be invalidated in place of this one, which then reaches no original"
)


class Writer:
    def __init__(
        self,
        cache: Cache,
        appender: Appender,
        connections: ConnectionManager,
        follower: Follower,
        layouts: Mapping[str, Layout],
    ) -> None:
        self._cache = cache
        self._appender = appender
        self._connections = connections
        self._follower = follower
        self._layouts = layouts
        self._loop = asyncio.get_running_loop()
        self._queue: list[Submission] = []
        self._sending: list[Submission] = []
        self._last_change: dict[tuple[str, str], Submission] = {}
        """Of each key that is queued or being sent, by namespace and key."""
        self._backlog = Backlog(cache.context.limits.max_pending_invalidations)
        self._is_sharded = False
        self._may_yet_land: dict[tuple[str, str], float] = {}
        """By namespace and key: until when a write may reach a shard, with no entry to say so."""
        self._has_work = asyncio.Event()
        self._has_failed = asyncio.Event()
        self._backoff = Backoff()

    @property
    def pending(self) -> int:
        changes = [submission.invalidation for submission in (*self._sending, *self._queue)]
        return len(self._backlog) + sum(map(_count_names, changes))

    def submit(
        self, invalidation: Invalidation, write: Write | None = None
    ) -> asyncio.Future[Token]:
        """Queues a change. The future is its first attempt's, and is shared, so shield it."""
        if write is None or not write.mode.is_conditional:
            self._cache.begin(invalidation)
        if write is not None and self._backlog and write.mode.is_authoritative:
            # An earlier invalidation that landed later would undo it.
            self._enqueue_retries((invalidation.namespace, write.key))
        layout = None if write is None else self._layouts.get(invalidation.namespace)
        logged, now = self._loop.create_future(), self._cache.context.clock()
        return self._enqueue(Submission(invalidation, logged, now, write, layout))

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
        if self._backlog:
            failed = self._loop.create_future()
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

    async def announce(self, session: Session, nonce: str, **fields: object) -> None:
        """Logs something that is not an invalidation, and so is not retried."""
        await self._appender.announce(session, nonce, **fields)

    async def run(self) -> None:
        try:
            while await self._has_work.wait():
                self._has_work.clear()
                while self._queue:
                    await self._attempt()
        finally:
            for submission in (*self._sending, *self._queue):
                _fail(submission.logged, "the sidecar is stopping")

    async def retry(self) -> None:
        """Sends the backlog again after each failure: after a pause, or once Redis is back."""
        connections = self._connections
        while await self._has_failed.wait():
            self._has_failed.clear()
            if connections.is_connected:
                # A new session ends the pause, since reads of the backlog's keys go around Redis.
                rejoined = connections.next_session(after=await connections.next_session())
                with suppress(TimeoutError):
                    await asyncio.wait_for(rejoined, self._backoff.pause())
            # Retries alone do not hurry a reconnect, which is spread over the fleet on purpose.
            await connections.next_session()
            self._enqueue_retries()

    async def announce_late_writes(self) -> None:
        """Keeps logging the keys of writes that may yet land, so that every pod reads them again.

        On one server, a late write logs itself. A shard cannot do that.
        """
        context = self._cache.context
        while True:
            await asyncio.sleep(context.trust.delay / 2)
            for name, until in list(self._may_yet_land.items()):
                if context.clock() > until:
                    del self._may_yet_land[name]
                if self._connections.is_connected:
                    change = Invalidation(name[0], name[1:], source="set", spared_from=COPIES_ONLY)
                    self._cache.begin(change)
                    logged, now = self._loop.create_future(), context.clock()
                    self._enqueue(Submission(change, logged, now, needs="entry"))

    def _enqueue(self, submission: Submission) -> asyncio.Future[Token]:
        change = submission.invalidation
        self._queue.append(submission)
        if submission.write is None or not submission.write.mode.is_conditional:
            for key in (*change.keys, _EVERY_KEY) if change.all else change.keys:
                self._last_change[change.namespace, key] = submission
        self._has_work.set()
        return submission.logged

    def _take_batch(self) -> list[Submission]:
        names = 0
        for count, submission in enumerate(self._queue, 1):
            names += _count_names(submission.invalidation)
            # A retry ends its batch, or its tag and namespace marks would kill the later writes.
            if names >= MAX_NAMES_PER_BATCH or submission.is_retry:
                batch, self._queue = self._queue[:count], self._queue[count:]
                return batch
        batch, self._queue = self._queue, []
        return batch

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
        if self._backlog:
            landed = [each for each in batch if not each.logged.exception()]
            has_unlogged = self._backlog.has_unlogged
            self._plan_retry(at_once=any(has_unlogged or e.needs == "deletes" for e in landed))
        else:
            self._backoff.reset()

    async def _write(self, batch: list[Submission]) -> tuple[Token, Failures]:
        follower, now, synced_at = self._follower, self._cache.context.clock(), None
        try:
            session = self._connections.session()
        except Unavailable:
            session = await self._connections.sync()
        dated = [e for e in batch if e.write and (e.write.as_of or e.write.mode.is_authoritative)]
        if any(self._must_sync(submission, session, now) for submission in dated):
            session, synced_at = await self._connections.sync(), now
        if tagged := [submission for submission in dated if submission.known_tags]:
            await self._read_forgotten_marks(session, tagged)
        epoch, restarts, self._is_sharded = follower.epoch, follower.restarts, session.is_cluster
        parts = parts_of(batch)
        follower.begun = {part.nonce for part in parts if part.has_begun}
        appended, failures = await self._appender.run(session, parts, synced_at)
        if follower.restarts != restarts or any(each.epoch != epoch for each in appended):
            # The positions belong to a log that this sidecar does not follow, or no longer does.
            if any(
                e.write and e.write.mode.is_authoritative and _may_have_run(e.write) for e in batch
            ):
                raise Unavailable("the log began anew meanwhile")
            await self._connections.sync()
            return await self._write(batch)
        token = follower.applied
        # A script that Redis had forgotten has run after the others.
        for invalidation, _, entry in sorted(appended, key=lambda each: each.entry.position):
            follower.apply_own(session, entry, invalidation)
            token = Token(epoch, entry.position, entry.nonce)
        return token, failures

    async def _read_forgotten_marks(self, session: Session, tagged: list[Submission]) -> None:
        """Asks Redis about the tags that atomic calls have found on their keys' values."""
        for name, namespace in list(self._cache.namespaces.items()):
            if namespace.store.marks.tag_floor:
                some = [each for each in tagged if each.invalidation.namespace == name]
                tags = [each.known_tags for each in some]
                marks = await read_tag_marks(session, self._follower.epoch, name, tags)
                for submission, alive_from in zip(some, marks, strict=True):
                    submission.tags_alive_from = alive_from

    def _must_sync(self, submission: Submission, session: Session, now: float) -> bool:
        """Whether this sidecar must catch up with the log before it can judge the write."""
        write, trust = submission.write, self._cache.context.trust
        if write is None or write.lease:
            return False
        is_behind = now >= trust.until or write.as_of > trust.as_of
        return session.is_cluster or is_behind or submission.times_sent_back > 0

    def _end(self, submission: Submission, token: Token, failures: Failures) -> None:
        change, write = submission.invalidation, submission.write
        if write is not None and write.outcome == "retry":
            submission.times_sent_back += 1
            if submission.times_sent_back < MAX_TIMES_SENT_BACK:
                self._enqueue(submission)
            else:
                self._retry_later(submission, change, Unavailable("the key keeps changing"), "both")
            return
        if change.tags or change.all:
            self._cache.settle(change, submission.begun_by)
        failed = failures and [key for key in change.keys if (change.namespace, key) in failures]
        if failed and submission.needs != "entry":
            rest = replace(change, keys=failed, tags=(), all=False)
            self._retry_later(submission, rest, failures[change.namespace, failed[0]], "deletes")
        else:
            submission.logged.set_result(token)

    def _retry_later(
        self, submission: Submission, rest: Invalidation, failure: Unavailable, needs: Needs
    ) -> None:
        """Fails the submission, and keeps what is left to do of it."""
        write, message = submission.write, ""
        if write is not None:
            rest = replace(rest, source="set", spared_from=COPIES_ONLY)
            if write.mode.is_authoritative and write.outcome == "unknown" and self._is_sharded:
                until = self._cache.context.clock() + LATE_WRITE_SECONDS
                self._may_yet_land[rest.namespace, write.key] = until
            if write.mode.is_conditional or write.mode.is_authoritative:
                verdict = "may have been" if _may_have_run(write) else "was not"
                _fail(submission.logged, f"the call {verdict} carried out: {failure.message}")
            if write.mode.is_conditional:
                if not _may_have_run(write):
                    return
                self._cache.begin(rest)
                needs = "entry" if write.mode.is_atomic else needs
            self._cache.recall(rest, self._cache.context.trust.position + 1, 0)
        if submission.is_retry or self._backlog.has_room_for(rest, needs):
            self._backlog.add(rest, needs)
        else:
            self._trade_for_copies(rest, submission.begun_by)
            message = "" if rest.spared_from == COPIES_ONLY or rest.all else _NOT_KEPT
        message = message or (
            "the invalidation holds on this sidecar, but has not reached the others and "
            "is being retried"
        )
        _fail(submission.logged, f"{message}: {failure.message}")

    def _trade_for_copies(self, change: Invalidation, begun_by: float) -> None:
        """Keeps an invalidation of the namespace's copies, in place of names that find no room."""
        spared_from = change.spared_from if change.all else COPIES_ONLY
        everything = Invalidation(change.namespace, all=True, spared_from=spared_from)
        everything.source, everything.relayed = change.source, change.relayed
        self._cache.note_shed(change.namespace, "pending_invalidations")
        self._backlog.add(everything, "both")
        if change.tags:
            # Its keys have left L1 already, but its tags' entries are only marked.
            self._cache.begin(everything)
            self._cache.settle(replace(change, all=False), begun_by)

    def _plan_retry(self, *, at_once: bool) -> None:
        if at_once:
            self._enqueue_retries()
        else:
            self._has_failed.set()

    def _enqueue_retries(self, concerning: tuple[str, str] | None = None) -> None:
        for invalidation, needs in self._backlog.take(MAX_NAMES_PER_BATCH, concerning):
            logged, now = self._loop.create_future(), self._cache.context.clock()
            self._enqueue(Submission(invalidation, logged, now, needs=needs, is_retry=True))


def _count_names(change: Invalidation) -> int:
    return len(change.keys) + len(change.tags) + change.all


def _may_have_run(write: Write) -> bool:
    return write.outcome in ("unknown", "stored", "invalidated")


def _fail(future: asyncio.Future[Token], message: str) -> None:
    if not future.done():
        future.set_exception(Unavailable(message))
        future.exception()  # Marks it as seen, since not every submission is awaited.


# The invalidations that did not reach Redis, merged and bounded, until they are tried again.


class _Group(NamedTuple):
    namespace: str
    source: str
    relayed: bool
    spared_from: int
    needs: Needs


@dataclass(slots=True)
class _Names:
    keys: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Each with its `min_version` and its version."""
    tags: dict[str, None] = field(default_factory=dict)
    all: bool = False

    def __len__(self) -> int:
        return len(self.keys) + len(self.tags) + self.all


class Backlog:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._groups: dict[_Group, _Names] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __bool__(self) -> bool:
        return bool(self._groups)

    @property
    def has_unlogged(self) -> bool:
        return any(group.needs != "deletes" for group in self._groups)

    def holds(self, namespace: str, key: str) -> bool:
        """Whether Redis may still have a value of the key that is to go."""
        return any(
            group.namespace == namespace and (names.all or key in names.keys)
            for group, names in self._groups.items()
            if group.needs != "entry"
        )

    def has_room_for(self, new: Invalidation, needs: Needs) -> bool:
        """Invalidations of copies get half of it, since `all` can stand in for them at no loss."""
        names = self._groups.get(_group_of(new, needs)) or _Names()
        count = sum(key not in names.keys for key in new.keys)
        count += sum(tag not in names.tags for tag in new.tags)
        limit = self._limit // 2 if new.spared_from == COPIES_ONLY else self._limit
        return not count or self._count + count <= limit

    def add(self, new: Invalidation, needs: Needs) -> None:
        names = self._groups.setdefault(_group_of(new, needs), _Names())
        self._count -= len(names)
        names.all |= new.all
        names.tags.update(dict.fromkeys(new.tags))
        if names.all:
            names.tags.clear()
        for key in new.keys:
            least, version = names.keys.get(key, (0, 0))
            least = max(least, new.min_versions.get(key, 0))
            names.keys[key] = least, max(version, new.versions.get(key, 0))
        self._count += len(names)

    def take(
        self, most: int, concerning: tuple[str, str] | None = None
    ) -> Iterator[tuple[Invalidation, Needs]]:
        """The oldest names of each group; or only those that may concern a namespace's key."""
        for group, names in list(self._groups.items()):
            if concerning is None:
                chosen = list(islice(names.keys, most))
            else:
                namespace, key = concerning
                chosen = [key] if key in names.keys else []
                if group.namespace != namespace or not (chosen or names.tags or names.all):
                    continue
            keys = {key: names.keys.pop(key) for key in chosen}
            tags = list(islice(names.tags, most))
            for tag in tags:
                del names.tags[tag]
            part = Invalidation(group.namespace, list(keys), tags, names.all)
            part.source, part.relayed, names.all = group.source, group.relayed, False
            part.spared_from = group.spared_from
            self._count -= len(keys) + len(tags) + part.all
            part.min_versions = {key: least for key, (least, _) in keys.items() if least}
            part.versions = {key: version for key, (_, version) in keys.items() if version}
            if not names:
                del self._groups[group]
            yield part, group.needs


def _group_of(change: Invalidation, needs: Needs) -> _Group:
    return _Group(change.namespace, change.source, change.relayed, change.spared_from, needs)
