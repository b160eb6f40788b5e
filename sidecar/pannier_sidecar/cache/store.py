"""One namespace's state: its settings, its L1 entries, what invalidates them, and what lies behind.

The read path and the write path both work on it. It knows neither of them.
"""

from dataclasses import replace
from typing import Final

from pannier_sidecar.cache.absences import Absences, Refusal
from pannier_sidecar.cache.context import Context, Share
from pannier_sidecar.cache.freshness import Freshness
from pannier_sidecar.cache.history import ExpiringMap
from pannier_sidecar.cache.model import (
    NEVER,
    Answer,
    CacheError,
    Code,
    Entry,
    ReadOptions,
    Record,
    Served,
    failure,
)
from pannier_sidecar.cache.ports import L2, Origin, Sink
from pannier_sidecar.cache.stats import Stats
from pannier_sidecar.cache.validity import KnownKeys, Marks, RecentChanges, Versions
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.config.templates import KeyTemplate, fill

REFUSALS: Final = {
    "max_flights": "{} keys are already being fetched",
    "max_waiting_calls": "{} calls are already waiting for loads",
    "max_waiting_bytes": "the calls that wait would hold over {} bytes",
}


class Store:
    def __init__(
        self, name: str, settings: NamespaceSettings, context: Context, l2: L2 | None
    ) -> None:
        self.name = name
        self.context = context
        self.trust = context.trust
        self.marks = Marks(context.limits.max_tag_marks, context.history)
        self.table = context.l1.table(self.marks.kills)
        self.recent = RecentChanges(name, settings.hold_off, context.older_changes, context.history)
        self._remembers_from = self.trust.position if l2 is None else 0
        """`recent` has no changes up to this position, unless the log is there to recall them."""
        self.versions = Versions(settings.min_version_ttl, context.history)
        self.known_keys: KnownKeys | None = None
        self.next_loads = ExpiringMap[float](settings.min_reload_interval, context.history)
        """When each key may be loaded again with no lease."""
        self.stats = Stats(name)
        self.absences = Absences(name, context.absence_notes)
        self.waiting_calls = Share(context.waiting_calls)
        self.waiting_bytes = Share(context.waiting_bytes)
        self.owns_originals = False
        """With no Redis: L1 has been given an original, and is its only home."""
        self.origin: Origin | None = None
        self.sink: Sink | None = None
        self.settings = settings
        self.configure(settings, l2)

    def configure(self, settings: NamespaceSettings, l2: L2 | None) -> None:
        """Entries keep the times that they were given."""
        old, self.settings, self.l2 = self.settings, settings, l2
        if old.origin is not None and settings.origin is None:
            self._remembers_from = self.trust.position  # Behind an origin, no changes were noted.
        self.limits = self.context.limits.within(settings)
        self.freshness = Freshness(settings, self.context.random, has_l2=l2 is not None)
        self.template = KeyTemplate(settings.key)
        self.screens_keys = bool(settings.key or settings.key_pattern or settings.bloom)
        self.next_loads.ttl = settings.min_reload_interval
        self.recent.hold_off = settings.hold_off
        self.versions.resize(settings.min_version_ttl)
        if self.known_keys is None or settings.bloom != old.bloom:
            self.known_keys = KnownKeys(settings.bloom) if settings.bloom else None

    def connect(self, origin: Origin | None, sink: Sink | None) -> None:
        """Loads and writes that are under way end where they began."""
        self.origin, self.sink = origin, sink

    def get(self, key: str, is_read: bool = False) -> Entry | None:
        """The key's L1 entry, however old, unless it is known to be invalidated."""
        entry = self.table.touch(key) if is_read else self.table.peek(key)
        if entry is not None and self.marks.kills(entry):
            self.table.drop(key)
            self.absences.note_tags(key, entry.tags, entry.position)
            return None
        return entry

    def keep(self, key: str, entry: Entry) -> None:
        """Puts an entry in L1. The caller has just checked it against the marks."""
        freshness = self.freshness
        self.table.put(
            key,
            entry,
            serve_until=freshness.serve_until(entry),
            keep_until=freshness.keep_in_l1_until(entry),
        )

    def keep_displaced(self, key: str, old: Entry, new: Entry) -> None:
        """Keeps an entry that was replaced with no invalidation, for as long as its successor.

        It is found only by the successor's load, so whatever ends that ends this too. A change of
        the key ends it even if the successor is newer, since Redis can be ahead of the log.
        """
        until = self.freshness.keep_in_l1_until(old)
        old = replace(old, load_id=new.load_id)
        self.context.displaced.put(f"{self.name} {key}", old, serve_until=until, keep_until=until)

    def displaced_by(self, key: str, entry: Entry) -> Entry | None:
        old = self.context.displaced.touch(f"{self.name} {key}")
        return old if old is not None and old.load_id == entry.load_id else None

    def drop_displaced(self, key: str) -> None:
        self.context.displaced.drop(f"{self.name} {key}")

    def drop_invalidated(self) -> None:
        """Drops the entries that the marks have ended, and dates the originals that are left.

        With no Redis, an original that is dated now needs none of the marks so far.
        """
        for key, outline, _ in filter(None, self.table.scan("")):
            if self.marks.kills(outline):
                self.table.drop(key)
            elif outline.is_original and outline.tags and (entry := self.table.peek(key)):
                entry.position = max(entry.position, self.marks.latest_tag)
                self.keep(key, entry)

    def entry_of(
        self, record: Record, load_id: int, position: int, began_at: float, now: float
    ) -> Entry:
        """The entry for a record that this sidecar has just loaded, or been given."""
        ttl = self.freshness.ttl(record)
        self.freshness.note_ttl(ttl)
        return Entry(
            self.context.encode(record.value, record.version),
            record.value is not None,
            record.tags,
            load_id,
            position,
            began_at,
            record.load_seconds(now - began_at),
            now + ttl,
            now + min(ttl, self.freshness.l1_ttl),
            record.must_revalidate,
        )

    def tags_of(self, key: str) -> tuple[str, ...]:
        """The tags that the settings give this key."""
        if not self.settings.tags:
            return ()
        parts = self.template.parts(key) or {}
        return tuple(fill(tag, parts) for tag in self.settings.tags)

    def with_own_tags(self, key: str, record: Record) -> Record:
        if not self.settings.tags:
            return record
        return replace(record, tags=tuple(dict.fromkeys(self.tags_of(key) + record.tags)))

    def has_changed_since(self, as_of: int, key: str, tags: tuple[str, ...]) -> bool:
        """Whether a value that was read after that moment may be old, by all that was heard."""
        trust = self.trust
        oldest = max(trust.remembers_from, self._remembers_from, self.recent.last_change(key))
        return not oldest <= as_of <= trust.as_of or self.marks.kills_load(tags, as_of, NEVER)

    def is_below_min_version(self, key: str, entry: Entry, now: float) -> bool:
        """For a value from Redis, which a sidecar that had yet to hear of the minimum may store."""
        if not self.versions.required.items or not (
            least := self.versions.required.get(key, 0, now)
        ):
            return False
        version = self.context.version_of(entry.reply)
        # With no origin, a value with no version may be a Set's, which the hold-off has let by.
        return version < least and (version > 0 or self.origin is not None)

    def refuse(self, limit: str) -> CacheError:
        """Counts a read or write that is turned away at one of the `limits`."""
        self.stats.note_refused(limit, self.context.clock())
        reason = REFUSALS[limit].format(getattr(self.context.limits, limit))
        return CacheError(Code.RESOURCE_EXHAUSTED, f"{reason} (limits.{limit})")

    def broken_limit(self, record: Record) -> Refusal | None:
        """The name of the limit that keeps the record out of the cache."""
        limits = self.limits
        if record.value is not None and len(record.value) > limits.max_value_bytes:
            return "max_value_bytes"
        if len(record.tags) > limits.max_tags_per_record:
            return "max_tags_per_record"
        for tag in record.tags:
            if len(tag.encode()) > limits.max_key_bytes:
                return "max_key_bytes"
        return None


# Answers keys that cannot exist, so that made-up ones cost Redis and the origin nothing.


def screen(store: Store, key: str, options: ReadOptions, now: float) -> Answer | None:
    """Answers a read of a key that cannot exist. None if the key may exist."""
    if _breaks_pattern(store, key) or _is_unlisted(store, key, options, now):
        store.stats.refused_keys += 1
        not_found = Entry(store.context.encode(None, 0), False, (), 0, 0, NEVER, 0, now, now)
        return Answer(Served.L1, not_found)
    return failure(_misfit(store)) if store.template.parts(key) is None else None


def is_ruled_out(store: Store, key: str, now: float) -> bool:
    """Whether `screen` would answer a plain read. It counts nothing."""
    is_misfit = _breaks_pattern(store, key) or store.template.parts(key) is None
    return is_misfit or _is_unlisted(store, key, ReadOptions(), now)


def check_writable(store: Store, key: str) -> None:
    if (pattern := store.settings.key_pattern) and _breaks_pattern(store, key):
        message = f"the key does not match the namespace's key_pattern {pattern.pattern!r}"
        raise CacheError(Code.INVALID_ARGUMENT, message)
    if store.template.parts(key) is None:
        raise _misfit(store)


def _breaks_pattern(store: Store, key: str) -> bool:
    pattern = store.settings.key_pattern
    return pattern is not None and not pattern.fullmatch(key)


def _misfit(store: Store) -> CacheError:
    message = f"the key does not fit the namespace's template {store.settings.key!r}"
    return CacheError(Code.INVALID_ARGUMENT, message)


def _is_unlisted(store: Store, key: str, options: ReadOptions, now: float) -> bool:
    known = store.known_keys
    if known is None or not known.lacks(key):
        return False
    if now >= store.trust.until or options.not_before > NEVER or store.template.parts(key) is None:
        return False
    return not store.marks.kills_load(store.tags_of(key), known.position, known.listed_at)
