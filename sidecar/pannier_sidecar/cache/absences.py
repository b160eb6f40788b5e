"""What lately kept keys out of the cache, so that `pannier inspect` can say why one is absent.

Nothing that the cache decides depends on these notes. All namespaces share a fixed number of them,
and each is filed under the hash of its key or tag, so that a long name takes no more room.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Final, Generic, Literal, NamedTuple, TypeVar

from pannier_sidecar.cache.model import ANY_TAG, NEVER, Record
from pannier_sidecar.cache.ports import Invalidation

# Each table keeps at least this many of its newest notes, and at most twice as many.
KEY_NOTES: Final = 5_000
OTHER_NOTES: Final = 2_000
MAX_TEXT_CHARACTERS: Final = 120
# Only these notes hold their keys, so that `pannier top` can name them.
TOO_LARGE_NOTES: Final = 100

Refusal = Literal[
    "max_value_bytes",
    "max_tags_per_record",
    "max_key_bytes",
    "no_store",
    "zero_ttl",
    "below_min_version",
    "invalidated",
    "held_off",
    "deleted_since_miss",
    "load_failed",
    "redis_full",
]


class Invalidated(NamedTuple):
    at: float
    position: int
    source: str
    member: str
    tag: str | None = None
    """In a key's note: the tag through which the invalidation reached it."""


class RefusalNote(NamedTuple):
    at: float
    reason: Refusal
    detail: str


Note = TypeVar("Note")


class _NoteTable(Generic[Note]):
    """Forgets its older half at once, so that a note costs no more than a dict's insert."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._newer: dict[int, Note] = {}
        self._older: dict[int, Note] = {}

    def get(self, code: int) -> Note | None:
        return self._newer.get(code) or self._older.get(code)

    def put(self, salt: int, names: Iterable[str], note: Note) -> None:
        for name in names:
            self.set(hash(name) ^ salt, note)

    def set(self, code: int, note: Note) -> None:
        if len(self._newer) >= self._most:
            self._older, self._newer = self._newer, {}
        self._newer[code] = note

    def discard(self, code: int) -> None:
        self._newer.pop(code, None)
        self._older.pop(code, None)


class Notes:
    """Each kind has its own table, so that a flood of one does not push out the others."""

    def __init__(self) -> None:
        self.keys = _NoteTable[Invalidated](KEY_NOTES)
        self.tags = _NoteTable[Invalidated](OTHER_NOTES)
        self.sets = _NoteTable[Invalidated](OTHER_NOTES)
        self.refusals = _NoteTable[RefusalNote](OTHER_NOTES)
        self.stored_at = _NoteTable[float](OTHER_NOTES)


class Absences:
    """One namespace's notes."""

    def __init__(self, namespace: str, notes: Notes) -> None:
        self.everything: Invalidated | None = None
        self.too_large: deque[tuple[str, int, float]] = deque(maxlen=TOO_LARGE_NOTES)
        """Keys, with their values' bytes and the time."""
        self._notes = notes
        self._salt = hash((namespace,))
        self._last_of_any_tag: Invalidated | None = None

    def note_invalidation(self, change: Invalidation, position: int, at: float) -> None:
        notes, note = self._notes, Invalidated(at, position, change.source, change.member)
        (notes.keys if change.holds_off_sets else notes.sets).put(self._salt, change.keys, note)
        if change.tags:
            notes.tags.put(self._salt, change.tags, note)
            self._last_of_any_tag = note._replace(tag=change.tags[-1])
        if change.all:
            self.everything = note

    def note_tags(self, key: str, tags: Sequence[str], position: int) -> None:
        """Notes which tag ended a value, as the value goes and its tags are forgotten with it."""
        if tags and (note := self.of_tags(tags, position)):
            known = self.of_key(key)
            if known is None or known.at < note.at:
                tag = (note.tag or "")[:MAX_TEXT_CHARACTERS]
                self._notes.keys.put(self._salt, (key,), note._replace(tag=tag))

    def note_refusal(self, key: str, reason: Refusal, detail: str, now: float) -> None:
        note = RefusalNote(now, reason, detail[:MAX_TEXT_CHARACTERS])
        self._notes.refusals.put(self._salt, (key,), note)

    def note_record(self, key: str, reason: Refusal, record: Record, now: float) -> None:
        """Like `note_refusal`, with what it was about the record that counted."""
        if reason == "max_value_bytes":
            self.note_too_large(key, len(record.value or b""), now)
            return
        detail = ""
        if reason == "max_tags_per_record":
            detail = f"{len(record.tags):,} tags"
        elif reason == "no_store":
            detail = record.no_store_cause
        elif reason == "below_min_version":
            detail = f"version {record.version}" if record.version else "no version"
        self.note_refusal(key, reason, detail, now)

    def note_too_large(self, key: str, size: int, now: float) -> None:
        """The size is 0 if a client kept that back along with the value."""
        self.too_large.append((key, size, now))
        detail = f"{size:,} bytes" if size else "its client did not send it"
        self.note_refusal(key, "max_value_bytes", detail, now)

    def note_stored(self, key: str, now: float) -> None:
        """What came before no longer explains anything."""
        notes, code = self._notes, hash(key) ^ self._salt
        notes.keys.discard(code)
        notes.sets.discard(code)
        notes.refusals.discard(code)
        notes.stored_at.set(code, now)

    def stored_at(self, key: str) -> float:
        """When this sidecar last stored the key, or NEVER."""
        return self._notes.stored_at.get(hash(key) ^ self._salt) or NEVER

    def of_key(self, key: str) -> Invalidated | None:
        return self._notes.keys.get(hash(key) ^ self._salt)

    def of_set(self, key: str) -> Invalidated | None:
        return self._notes.sets.get(hash(key) ^ self._salt)

    def refusal_of(self, key: str) -> RefusalNote | None:
        return self._notes.refusals.get(hash(key) ^ self._salt)

    def of_tags(self, tags: Iterable[str], position: int) -> Invalidated | None:
        """The last invalidation of any of the tags, if it came after that position."""
        last = None
        for tag in tags:
            is_any = tag == ANY_TAG
            note = self._last_of_any_tag if is_any else self._notes.tags.get(hash(tag) ^ self._salt)
            if note and note.position > position:
                last, position = note if is_any else note._replace(tag=tag), note.position
        return last
