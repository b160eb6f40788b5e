"""Puts this sidecar's view of the log right when the two have parted, and ends epochs.

Each entry names the nonce of the one before, so a rewound log and a gap both break the chain.

If Redis has lost entries, the sidecar goes back to the last one that they share, issues the lost
ones again, and follows on from there. Nothing is emptied. If it cannot tell how much was lost, it
ends the epoch, which ends every value in Redis.

If it is the sidecar that has missed entries, it empties L1 and starts over from a snapshot.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Protocol

import structlog

from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import (
    COPIES_ONLY,
    EVERY_NAMESPACE,
    Invalidation,
    Unavailable,
)
from pannier_sidecar.cache.validity import MarksSnapshot
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.fleet.log.entries import (
    MICROSECONDS,
    Cursor,
    LogEntry,
    RecentEntries,
)
from pannier_sidecar.fleet.log.marks import read_marks, read_tag_marks
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.session import Session

log = structlog.get_logger()

# Each new epoch is told of this many earlier ones, since a flush loses what Redis knew of them.
MAX_PAST_EPOCHS = 16
# The longest that work on the log keeps the event loop, in seconds.
TIME_SLICE = 0.004


class RepairWriter(Protocol):
    @property
    def is_repairing(self) -> bool: ...

    def repair(self, lost: Invalidation) -> None:
        """Issues the invalidation again, until it has landed."""


class Repairer:
    writer: RepairWriter

    def __init__(self, cache: Cache, recent: RecentEntries, member: str) -> None:
        self.epoch = ""
        self.epoch_seen_at = 0.0
        self.epoch_to_end = ""
        self.past_epochs: deque[tuple[str, int]] = deque(maxlen=MAX_PAST_EPOCHS)
        """The epochs that this sidecar has left, each with the newest position that it knew."""
        self.is_sound = False
        """False from when the view is found wrong until a heartbeat finds it right."""
        self.restarts = 0
        """How often the chain has broken."""
        self.lost_until = 0
        """The last position that this epoch's log is known to have lost."""
        self.must_beat = asyncio.Event()
        self._cache = cache
        self._recent = recent
        self._member = member
        self._clock = cache.context.clock
        self._known_namespaces: set[str] = set()

    @property
    def knows_every_namespace(self) -> bool:
        return self._cache.namespaces.keys() <= self._known_namespaces

    def has_restored_all(self) -> bool:
        """Whether everything that this sidecar found lost is in the log again."""
        return self.is_sound and not self.writer.is_repairing

    def end_epoch(self, epoch: str) -> None:
        log.warning("Redis lost more invalidations than are remembered; ending the epoch")
        self.epoch_to_end, self.is_sound = epoch, False
        self.must_beat.set()

    def end_copies(self) -> None:
        log.warning("Redis may have lost writes that are not remembered; ending every copy")
        self.writer.repair(Invalidation(EVERY_NAMESPACE, all=True, spared_from=COPIES_ONLY))

    def repeat_keys(self, position: int, concerns: Callable[[str, str], bool]) -> None:
        """Repeats the key invalidations after `position`, around a shard that has been deposed.

        This sidecar's own deletes may have gone to that shard, so they are issued again. For the
        others it is enough to drop what L1 may have read from there.
        """
        for entry in self._recent.after(position):
            if (whole := entry.repetition()) is None:
                continue
            if keys := [key for key in whole.keys if concerns(whole.namespace, key)]:
                is_own = whole.member == self._member
                repeat = self.writer.repair if is_own else self._cache.begin
                whole.keys = keys
                repeat(whole)

    def repeat_reused(self, entry: LogEntry) -> None:
        """Repeats an entry whose position the lost part of the log had reached too.

        1. A deposed primary's log reaches position 9, and a load begins there.
        2. The new primary logs an invalidation at position 8, which does not end that load.
        """
        if (invalidation := entry.invalidation()) is None:
            return
        if invalidation.keys:
            # Their values are gone, but a Set's `as_of` is compared with this position.
            invalidation = Invalidation(invalidation.namespace, invalidation.keys, source="set")
            invalidation.spared_from = COPIES_ONLY
        elif invalidation.all:
            invalidation.spared_from = invalidation.spared_from or self.lost_until + 1
        self.writer.repair(invalidation)

    async def enter_epoch(self, session: Session, epoch: str, age: float, sent_at: float) -> None:
        self.is_sound = False
        if self.epoch and not 0 <= age <= self._clock() - self.epoch_seen_at:
            # It began before the one that was followed: an old snapshot, or a primary long cut off.
            self.end_epoch(epoch)
            return
        await self._restart(session, epoch, sent_at, epoch_began_at=sent_at - age)

    async def repair(self, session: Session, *, has_moved: bool) -> None:
        """Mends a broken chain. With `has_moved`, it was last whole on another server."""
        self.is_sound = False
        recent, sent_at = self._recent, self._clock()
        newest_first = [entry.cursor for entry in reversed(recent.applied.values())]
        unread = [entry.cursor for entry in recent.unread.values()]
        lost_count, *are_lost = await asyncio.gather(
            _count_lost(session, newest_first), *(_count_lost(session, [own]) for own in unread)
        )
        lost_own = [own.nonce for own, is_lost in zip(unread, are_lost, strict=True) if is_lost]
        if lost_count == len(newest_first):
            self.end_epoch(self.epoch)
        elif lost := recent.rewind(lost_count, lost_own):
            log.warning("Redis lost the log's last entries; issuing them again", count=len(lost))
            self.restarts += 1
            self.lost_until = max(self.lost_until, *(entry.position for entry in lost))
            self._restore_entries(lost)
        else:
            if has_moved:
                await self._repeat_unchecked(session, newest_first[-1].position)
            await self._restart(session, self.epoch, sent_at)

    async def _repeat_unchecked(self, session: Session, after: int) -> None:
        """Repeats the invalidations that the log was trimmed of before they could be looked for.

        A repeated tag would also end later originals, so it is left out if Redis has its mark.
        """
        for entry in self._recent.invalidations.after(after - 1):
            if (again := entry.repetition()) and again.tags:
                each = [[tag] for tag in again.tags]
                marks = await read_tag_marks(session, self.epoch, again.namespace, each)
                again.tags = [
                    t for t, m in zip(again.tags, marks, strict=True) if m < entry.position
                ]
            if again and (again.keys or again.tags or again.all):
                self.writer.repair(again)

    async def prepare_for(
        self, added: Mapping[str, NamespaceSettings], session: Callable[[], Session]
    ) -> Callable[[], None]:
        """Reads what new namespaces have missed. Add them and call the result, with no `await`."""
        restarts, snapshot = self.restarts, None
        with suppress(Unavailable):
            snapshot = await take_snapshot(session(), added, self._clock)
        return partial(self._admit, added, snapshot, restarts)

    def _admit(self, names: Collection[str], snapshot: "Snapshot | None", restarts: int) -> None:
        cache = self._cache
        if (
            snapshot is None
            or not self.is_sound
            or (snapshot.epoch, restarts) != (self.epoch, self.restarts)
            or not self._recent.reach_back_to(snapshot.head.position)
        ):
            # Redis is not read again until a heartbeat has restarted the whole view.
            self._known_namespaces.difference_update(names)
            self.is_sound = False
            self.must_beat.set()
            return
        self._known_namespaces.update(names)
        for name in names:
            # A namespace that was just added gets the marks from before.
            cache.namespaces[name].restart(snapshot.marks[name])
        for _ in snapshot.recall(cache):
            pass
        # These were applied while the snapshot was read, when the namespaces were not there yet.
        for entry in self._recent.after(snapshot.head.position):
            invalidation = entry.invalidation()
            if invalidation and invalidation.namespace in (*names, EVERY_NAMESPACE):
                cache.apply(invalidation, entry.position, has_begun=False)

    async def _restart(
        self, session: Session, epoch: str, seen_at: float, epoch_began_at: float = inf
    ) -> None:
        cache, recent = self._cache, self._recent
        namespaces = {
            name: namespace.store.settings for name, namespace in cache.namespaces.items()
        }
        snapshot = await take_snapshot(session, namespaces, self._clock)
        if snapshot is None or snapshot.epoch != epoch:
            return
        if self.epoch == epoch:
            log.warning("the invalidation log broke off; emptying L1")
            if self.lost_until > recent.cursor.position:
                # The entries that were missed may have reused positions, and cannot be repeated.
                self.end_copies()
        elif self.epoch:
            log.warning("the log began anew, which ends every value, originals too")
            self.past_epochs.append((self.epoch, recent.newest.position))
            self.lost_until = 0
        # A deposed primary may have gone on taking invalidations after this epoch began.
        known = *recent.applied.values(), *recent.unread.values()
        lost = [entry for entry in known if entry.learned_at >= epoch_began_at]
        self.restarts += bool(self.epoch)
        self.epoch, self.epoch_seen_at, self._known_namespaces = epoch, seen_at, set(namespaces)
        for entry in snapshot.last_stretch:
            entry.learned_at = snapshot.time_of(entry)
        recent.restart(snapshot.head, snapshot.last_stretch, self._clock())
        cache.restart(snapshot.head.position, snapshot.marks)
        self._restore_entries(lost)

        pause_at = self._clock()
        for _ in snapshot.recall(cache):
            if self._clock() >= pause_at:
                await asyncio.sleep(0)
                pause_at = self._clock() + TIME_SLICE

    def _restore_entries(self, lost: list[LogEntry]) -> None:
        for entry in lost:
            if invalidation := entry.repetition():
                self.writer.repair(invalidation)


def _count_lost(session: Session, newest_first: list[Cursor]) -> asyncio.Future[int]:
    fields = [field for position, nonce in newest_first for field in (str(position), nonce)]
    return session.main.run(scripts.COUNT_LOST, session.keys.log_keys, *fields)


# What a sidecar must learn before it serves a namespace whose invalidations it has not heard.
#
# That is the marks, and the log's last stretch. Minimum versions and hold-offs are also kept beside
# each key's value, but Redis may evict those, so the log is their lasting record.
#
# Both are read in pages, up to the head that the log had at the start. Whatever changes meanwhile
# has a later position, and so arrives by following the log from that head.


# Even with no hold-off, a write may say that its value was read up to this long ago.
MIN_REPLAY = 10.0


@dataclass(slots=True)
class Snapshot:
    epoch: str
    head: Cursor
    redis_time: int
    taken_at: float
    """The same moment as `redis_time`, on this sidecar's clock."""
    complete_after: int
    """`entries` has every entry after this position, and only those with versions before it."""
    entries: list[LogEntry] = field(default_factory=list)
    last_stretch: list[LogEntry] = field(default_factory=list)
    """Every namespace's entries after `complete_after`."""
    marks: dict[str, MarksSnapshot] = field(default_factory=dict)

    def time_of(self, entry: LogEntry) -> float:
        """When the entry was logged, on this sidecar's clock."""
        return self.taken_at - max(self.redis_time - entry.position, 0) / MICROSECONDS

    def recall(self, cache: Cache) -> Iterator[None]:
        """Replays the entries, oldest first. The caller may pause after each."""
        for entry in self.entries:
            if invalidation := entry.invalidation():
                age = cache.context.clock() - self.time_of(entry)
                cache.recall(invalidation, entry.position, age)
            yield
        cache.context.trust.remembers_from = self.complete_after


async def take_snapshot(
    session: Session, namespaces: Mapping[str, NamespaceSettings], clock: Callable[[], float]
) -> Snapshot | None:
    """Reads the marks and the log's latest entries. None if the epoch ended meanwhile."""
    all_for = max(MIN_REPLAY, *(settings.hold_off for settings in namespaces.values()))
    versions_for = max(all_for, *(settings.min_version_ttl for settings in namespaces.values()))
    reply = await session.main.run(
        scripts.SNAPSHOT, session.keys.log_keys, int(all_for * MICROSECONDS)
    )
    if reply is None:
        return None
    epoch, position, nonce, redis_time, older = reply
    head = Cursor(position, nonce.decode("latin-1"))
    snapshot = Snapshot(epoch.decode("latin-1"), head, redis_time, clock(), older)
    since = max(redis_time - int(versions_for * MICROSECONDS), 0)
    await _read_entries(session, snapshot, since, namespaces)
    marks = await read_marks(session, snapshot.epoch, 0, head.position)
    if marks is None:
        return None
    if older == snapshot.complete_after > 0 and snapshot.last_stretch:
        # The entry before the stretch, so that a loss of the whole stretch has an end.
        before = LogEntry(older, snapshot.last_stretch[0].previous, "", b"")
        snapshot.last_stretch.insert(0, before)
    snapshot.marks = {name: marks.of(name) for name in namespaces}
    return snapshot


async def _read_entries(
    session: Session, snapshot: Snapshot, since: int, names: Collection[str]
) -> None:
    after, last = b"%d-0" % since, snapshot.head.position
    while after and (
        reply := await session.main.run(
            scripts.REPLAY, session.keys.log_keys, after, last, snapshot.complete_after
        )
    ):
        first_position = reply[0]
        if first_position > int(after.partition(b"-")[0]):
            # Whatever came before the log's first entry has been trimmed.
            snapshot.complete_after = max(snapshot.complete_after, min(first_position - 1, last))
        after = reply[1]
        # They are kept unparsed, which takes a fraction of the memory.
        for entry in map(LogEntry.parse, reply[2]):
            if (change := entry.change()) and change.namespace in names:
                snapshot.entries.append(entry)
            if entry.position > snapshot.complete_after:
                snapshot.last_stretch.append(entry)
