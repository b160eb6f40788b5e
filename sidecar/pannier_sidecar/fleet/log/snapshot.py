"""What a sidecar must learn before it serves a namespace whose invalidations it has not heard.

That is the marks, and the log's last stretch. Minimum versions and hold-offs are also kept beside
each key's value, but Redis may evict those, so the log is their lasting record.

Both are read in pages, up to the head that the log had at the start. Whatever changes meanwhile has
a later position, and so arrives by following the log from that head.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from pannier_sidecar.cache.cache import Cache
from pannier_sidecar.cache.validity.marks import MarksSnapshot
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.fleet.log.entries import MICROSECONDS, Cursor, LogEntry
from pannier_sidecar.fleet.log.marks import read_marks
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.session import Session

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
        cache.remembers_from(self.complete_after)


async def take_snapshot(
    session: Session, namespaces: Mapping[str, NamespaceSettings], clock: Callable[[], float]
) -> Snapshot | None:
    """None if the epoch ended meanwhile."""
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
