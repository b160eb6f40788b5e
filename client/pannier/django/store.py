"""Django's cache calls on a namespace, for finished keys and encoded values.

Django has one `set` for two jobs, and the caller's last read of the key tells them apart:

1. After a miss, the value is a copy of what the caller has read since. It is refused if the key
   changed after the miss. In a transaction that has written, it waits for the commit.
2. Otherwise the value is the truth itself, as a session is. It applies at once.

The logic is written once, as coroutines that the blocking backend runs with `finish`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pannier.django import misses
from pannier.django.misses import Miss
from pannier.django.tolerant import SESSION, Tolerant
from pannier.django.transactions import joined_transactions, open_transactions
from pannier.errors import InvalidRequest, LimitExceeded, PannierError
from pannier.io.runtime import finish
from pannier.link import SidecarLink
from pannier.reading import FAILED, FOUND, Replies, options_of
from pannier.transactions import View, joined
from pannier.v1 import cache_pb2 as pb
from pannier.values import Record

FAILED_PRECONDITION = 9

# Django's own keys.
PAGE_HEADERS = "views.decorators.cache.cache_header."
PAGE = "views.decorators.cache.cache_page."
# What Django sets under these after a miss is only ever a copy, and changes nothing.
_COPIES = (PAGE_HEADERS, PAGE, "template.cache.", "django.contrib.sessions.cached_db")
_NO_WAIT = options_of(when_loading="return")
_joined = joined.get


class _Copy(NamedTuple):
    value: bytes
    ttl: float


@dataclass
class _AtCommit:
    """A value that waits for a commit, or a delete that the commit repeats, or both."""

    store: "Store"
    key: str
    is_deleted: bool = False
    copy: _Copy | None = None
    as_of: int = 0
    is_in_doubt: bool = False

    def undo(self) -> None:
        """The copy may have been meant to replace one that a reader caches meanwhile."""
        self.copy, self.is_in_doubt = None, True

    def send(self) -> None:
        # The commit has happened, so nothing may be raised.
        try:
            if self.is_deleted:
                finish(self.store.remove([self.key]))
            elif self.is_in_doubt:
                finish(self.store.remove_copy(self.key))
            elif self.copy is not None:
                finish(self.store.fill(self.key, self.copy, self.as_of, has_written=True))
        except InvalidRequest as error:
            self.store.warn(error)


class Store(Tolerant):
    def __init__(
        self, link: SidecarLink, name: str, wait_for_fleet: bool | None, blocking: "Store | None"
    ) -> None:
        super().__init__(link, name, wait_for_fleet)
        self.scope = f"{link.address} {name}"
        # The keys that a caller has added are remembered beside its misses.
        self._added_scope = f"{self.scope} added"
        # Django commits in plain code, also what an async caller has left pending.
        self._blocking = blocking or self

    def get_near(self, key: str) -> bytes | None:
        """The value, if this process can tell it with no call."""
        if _joined() and (held := self._held(key)):
            return held.value
        if (near := self._near_hit(key)) is None:
            return None
        if misses.remembered():
            misses.take((self.scope, key))
        return near.value

    async def get(self, key: str) -> bytes | None:
        """For a key that `get_near` could not answer."""
        try:
            reply = await self._ask_one(key, _NO_WAIT, self._timeout())
            self._impatient_until = 0
            if (value := reply.value) or reply.outcome == FOUND:
                misses.take((self.scope, key))
                return value
            as_of = reply.as_of
        except PannierError as error:
            self._survive(error)
            as_of = 0
        misses.remember({(self.scope, key): as_of})
        return None

    async def has(self, key: str) -> bool:
        return self.get_near(key) is not None or await self.get(key) is not None

    async def get_many(self, keys: Sequence[str]) -> dict[str, bytes]:
        found = {key: value for key in keys if (value := self.get_near(key)) is not None}
        if not (keys := [key for key in keys if key not in found]):
            return found
        moments: dict[str, int] = {}

        def take(keys: Sequence[str], replies: Sequence[pb.GetResponse]) -> Replies:
            failed = {}
            for key, reply in zip(keys, replies, strict=True):
                if (value := reply.value) or reply.outcome == FOUND:
                    found[key] = value
                elif reply.outcome == FAILED:
                    failed[key] = reply
                else:
                    moments[key] = reply.as_of
            return failed

        try:
            failures = await self._ask_all(keys, _NO_WAIT, self._timeout(), take)
        except PannierError as error:
            failures = {"": error}
        for failure in failures.values():
            self._survive(failure)
        for key in found if misses.remembered() else ():
            misses.take((self.scope, key))
        if missed := {(self.scope, key): moments.get(key, 0) for key in keys if key not in found}:
            misses.remember(missed)
        return found

    async def get_or_set(self, key: str, load: Callable[[], Any], ttl: float) -> bytes:
        """`load` gives the bytes. An AsyncClient's store also takes an awaitable of them."""
        if (value := await self.get(key)) is not None:
            return value
        miss, has_loaded = misses.take((self.scope, key)), False

        def load_once(_: str) -> Any:
            nonlocal has_loaded
            has_loaded = True
            return load()

        open_transactions()
        try:
            if ttl:
                value = await self._get_or_load(key, load_once, ttl=ttl, timeout=self._timeout())
        except PannierError as error:
            if has_loaded:
                raise
            self._survive(error)
        if value is None:
            value = await self._link.runtime.resolve(load())
        elif has_loaded and miss and View().is_dirty:
            await self._fill_after(miss, key, _Copy(value, ttl))
        return value

    async def set(self, key: str, value: bytes, ttl: float) -> bool:
        """False if it failed. A refusal is no failure: a later change has won."""
        if not ttl:
            await self.delete_many([key])
            return True
        copy, miss = _Copy(value, ttl), self._take_miss(key)
        if (pending := self._pending(key)) and pending.copy:
            pending.copy = copy
            return True
        if miss:
            return await self._fill_after(miss, key, copy)
        self._drop_pending(key)
        try:
            await self._check_size(key, value)
            await self._set(key, value, ttl=ttl, authoritative=True, timeout=self._timeout())
        except PannierError as error:
            self._survive(error)
            # The client keeps an invalidation by itself, unless the sidecar refused the value.
            if isinstance(error, LimitExceeded):
                await self.remove_copy(key)
            return False
        await self._confirm(key)
        return True

    async def fill(self, key: str, copy: _Copy, as_of: int, has_written: bool) -> bool:
        """Caches a copy of what was read after `as_of`."""
        open_transactions()
        as_of = min(as_of, View().as_of(self._link.address) or as_of)
        if dirty := next((each for each in joined_transactions() if each.is_dirty), None):
            earlier = self._pending(key) or _AtCommit(self._blocking, key)
            self._drop_pending(key)
            dirty.pending[self.scope, key] = replace(earlier, copy=copy, as_of=as_of)
            return True
        # Any other set may be meant to replace a value that an outage hid from the caller's read.
        may_replace = has_written or not any(name in key for name in _COPIES)
        try:
            if as_of:
                await self._set_copy(key, copy, as_of, has_written)
                return True
        except PannierError as error:
            self._survive(error)
            if isinstance(error, LimitExceeded):
                may_replace = has_written
        except BaseException:
            if has_written:
                self._invalidate_later(key, copies_only=True)
            raise
        if may_replace:
            await self.remove_copy(key)
        return False

    async def add(self, key: str, value: bytes, ttl: float) -> bool:
        if self._held(key):
            return False
        if not ttl:
            return not await self.has(key)
        misses.take((self.scope, key))
        try:
            await self._check_size(key, value)
            added = await self._add(key, value, ttl=ttl, timeout=self._timeout())
        except PannierError as error:
            self._survive(error)
            # Django would try 10,000 more session keys. This is as if it was evicted at once.
            return SESSION in key
        if added:
            self._drop_pending(key)
            misses.remember({(self._added_scope, key): 0})
        return added

    async def increment(self, key: str, delta: int) -> int | None:
        """None if there is no such key."""
        if held := self._held(key):
            self._drop_pending(key)
            await self.add(key, held.value, held.ttl)
        misses.take((self.scope, key))
        try:
            value = await self._increment(key, delta, create=False, timeout=self._timeout())
        except PannierError as error:
            if error.status == FAILED_PRECONDITION:
                raise TypeError(f"cannot increment: {error}") from None
            self._survive(error)
            return None
        if value is not None:
            await self._confirm(key)
        return value

    async def touch(self, key: str, ttl: float) -> bool:
        if not ttl:
            return await self.delete(key)
        if (pending := self._pending(key)) and pending.copy:
            pending.copy = pending.copy._replace(ttl=ttl)
            return True
        try:
            return await self._touch(key, ttl=ttl, timeout=self._timeout())
        except PannierError as error:
            self._survive(error)
            return False

    async def delete(self, key: str) -> bool:
        was_held = bool(self._held(key))
        self._repeat_at_commit([key])
        try:
            existed = await self._delete(key, timeout=self._timeout())
        except PannierError as error:
            self._survive(error)
            await self._invalidate_or_keep([key])
            return was_held
        except BaseException:
            # It was cancelled, perhaps before it was sent.
            self._invalidate_later(key, copies_only=False)
            raise
        await self._confirm(key)
        return existed or was_held

    async def delete_many(self, keys: Sequence[str]) -> None:
        self._repeat_at_commit(keys)
        await self.remove(keys)

    async def clear(self) -> None:
        misses.forget(self.scope, self._added_scope)
        for transaction in joined_transactions():
            for (scope, _), pending in transaction.pending.items():
                if scope == self.scope:
                    pending.undo()
        if await self._invalidate_or_keep([], all=True) and self._wait_for_fleet is not False:
            await self._wait_for_others()

    def _take_miss(self, key: str) -> Miss | None:
        """Django looks up no page whose headers it missed, and then sets the headers first."""
        page = self.scope, PAGE
        if PAGE_HEADERS in key:
            return misses.take((self.scope, key), pass_to=page)
        of_headers = misses.take(page) if PAGE in key else None
        return misses.take((self.scope, key)) or of_headers

    async def _fill_after(self, miss: Miss, key: str, copy: _Copy) -> bool:
        if miss.has_rolled_back_since:
            earlier = self._pending(key) or _AtCommit(self._blocking, key)
            earlier.undo()
            for transaction in open_transactions():
                transaction.pending[self.scope, key] = earlier
            await self.remove_copy(key)
            return True
        return await self.fill(key, copy, miss.as_of, misses.has_written())

    async def _set_copy(self, key: str, copy: _Copy, as_of: int, has_written: bool) -> None:
        await self._check_size(key, copy.value)
        applied, _ = await self._set(
            key, copy.value, ttl=copy.ttl, as_of=as_of, exact_ttl=True, timeout=self._timeout()
        )
        # What a reader has cached meanwhile may be older than this caller's write.
        if has_written and not applied:
            cached = (await self._ask_one(key, _NO_WAIT, self._timeout())).value
            if cached and cached != copy.value:
                await self.remove_copy(key)

    def _repeat_at_commit(self, keys: Sequence[str]) -> None:
        """Until the commit, another reader can cache the old rows again."""
        transactions = open_transactions()
        for key in keys:
            name = self.scope, key
            misses.take(name)
            self._drop_pending(key)
            # A key that this caller added is a lock, which may have a new holder by then.
            if not misses.take((self._added_scope, key)):
                for transaction in transactions:
                    transaction.pending[name] = _AtCommit(self._blocking, key, is_deleted=True)

    def _pending(self, key: str) -> _AtCommit | None:
        for transaction in joined_transactions():
            if isinstance(pending := transaction.pending.get((self.scope, key)), _AtCommit):
                return pending
        return None

    def _held(self, key: str) -> _Copy | None:
        return pending.copy if (pending := self._pending(key)) else None

    def _drop_pending(self, key: str) -> None:
        for transaction in joined_transactions():
            transaction.pending.pop((self.scope, key), None)

    def _encode(self, record: Record[bytes]) -> pb.CacheRecord:
        """Django's timeouts are contracts: a value of `get_or_set` may be a rate limit's count."""
        encoded = super()._encode(record)
        encoded.exact_ttl = True
        return encoded
