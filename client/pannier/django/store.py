"""Django's cache calls on a namespace, for finished keys and encoded values.

A caller sees only what RedisCache could have shown it, had Redis evicted a key.

- `set` and `add` store *originals*, at once. They carry the caller's miss, if there was one, and
  the sidecar leaves the key absent if someone has deleted it since.
- `get_or_set`, and the `set` that answers Django's miss of a page, a fragment or a `cached_db`
  session, store *copies*. A copy is refused if its key changed while it was made, and waits for
  the commit of a transaction that has written.

The logic is written once, as coroutines that the blocking backend runs with `finish`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

from pannier.django.misses import LIFETIME_SECONDS, Load, Miss, added, missed, take_for_write
from pannier.django.tolerant import Tolerant
from pannier.django.transactions import joined_transactions, open_transactions
from pannier.errors import InvalidRequest, PannierError, Unavailable
from pannier.health import CAN_FALL_BACK, HOUSEKEEPING, NEEDS_ANSWER
from pannier.io.runtime import finish
from pannier.link import SidecarLink, time_until
from pannier.reading import FAILED, FOUND, Replies, options_of
from pannier.transactions import View, joined
from pannier.v1 import cache_pb2 as pb
from pannier.values import FOREVER, Record, expiry_of
from pannier.writing import SetResults

FAILED_PRECONDITION = 9
# Django takes any failure to read a `cache` session for a logout, so that read waits out a stall.
SESSION_WAIT_SECONDS = 5
SESSION_RETRY_SECONDS = 0.05

# How Django's own keys begin.
PAGE_HEADERS = "views.decorators.cache.cache_header."
PAGE = "views.decorators.cache.cache_page."
FRAGMENT = "template.cache."
ANY_SESSION = "django.contrib.sessions.cache"
DATABASE_SESSION = "django.contrib.sessions.cached_db"

_NO_WAIT = options_of(when_loading="return")
_UNSURE = pb.GetResponse(outcome=pb.OUTCOME_MISS, unsure=True)
_joined = joined.get
_misses = missed.table


class Key(NamedTuple):
    name: str
    """As the sidecar knows it."""
    given: str
    """As the caller gave it, before KEY_FUNCTION."""

    @property
    def is_filled_by_django(self) -> bool:
        return self.given.startswith((PAGE_HEADERS, PAGE, FRAGMENT, DATABASE_SESSION))

    @property
    def is_session(self) -> bool:
        return self.given.startswith(ANY_SESSION)

    @property
    def is_cache_session(self) -> bool:
        """Whether it is a session that no database holds."""
        return self.is_session and not self.given.startswith(DATABASE_SESSION)

    @property
    def for_log(self) -> str:
        """Whoever reads a session's key could log in with it."""
        return f"{ANY_SESSION}..." if self.is_session else self.name


class _Original(NamedTuple):
    key: Key
    value: bytes
    miss: Miss | None
    """The one that it answers."""


class _Copy(NamedTuple):
    value: bytes
    expires_at: float
    """Its timeout runs also while it waits for a commit."""
    load: Load

    @property
    def has_expired(self) -> bool:
        return monotonic() >= self.expires_at

    @property
    def ttl(self) -> float:
        """The time that is left. The API takes no less than a millisecond."""
        return max(self.expires_at - monotonic(), 0.001)


@dataclass
class _AtCommit:
    """A copy that waits for a commit, or a delete that the commit repeats, or both."""

    store: "Store"
    key: Key
    is_deleted: bool = False
    copy: _Copy | None = None

    def undo(self) -> None:
        self.copy = None

    def send(self) -> None:
        # The commit has happened, so nothing may be raised.
        try:
            if self.is_deleted:
                finish(self.store.remove([self.key]))
            elif self.copy and not self.copy.has_expired:
                finish(self.store.fill(self.key, self.copy, is_writer=True))
            else:
                # The copy that is gone would have replaced any that was made of the old rows.
                finish(self.store.remove([self.key], copies_only=True))
        except PannierError as error:
            self.store.warn(error)


class Store(Tolerant):
    def __init__(
        self, link: SidecarLink, name: str, wait_for_fleet: bool | None, blocking: "Store | None"
    ) -> None:
        super().__init__(link, name, wait_for_fleet)
        self.scope = f"{link.address} {name}"
        # Django commits in plain code, also what an async caller has left pending.
        self._blocking = blocking or self

    def get_near(self, name: str) -> bytes | None:
        """The value, if this process can tell it with no call."""
        if _joined() and (held := self._held(name)):
            return held.value
        if (near := self._near_hit(name)) is None:
            return None
        if (self.scope, name) in _misses():
            missed.take((self.scope, name))
        return near.value

    async def get(self, key: Key) -> bytes | None:
        """For a key that `get_near` could not answer."""
        reply = await self._look_up(key)
        if (value := reply.value) or reply.outcome == FOUND:
            missed.take((self.scope, key.name))
            return value
        self._remember([(key, reply)])
        return None

    async def has(self, key: Key) -> bool:
        return self.get_near(key.name) is not None or await self.get(key) is not None

    async def get_many(self, keys: Sequence[Key]) -> dict[str, bytes]:
        """The values by name, of keys that `get_near` could not answer."""
        names = [key.name for key in keys]
        found: dict[str, bytes] = {}
        misses: Replies = {}

        def take(names: Sequence[str], replies: Sequence[pb.GetResponse]) -> Replies:
            rest: Replies = {}
            for name, reply in zip(names, replies, strict=True):
                if (value := reply.value) or reply.outcome == FOUND:
                    found[name] = value
                    missed.take((self.scope, name))
                else:
                    rest[name] = reply
            misses.update(item for item in rest.items() if item[1].outcome != FAILED)
            return rest

        try:
            failures = await self._reader.ask_all(
                names, _NO_WAIT, self._timeout(), take, CAN_FALL_BACK
            )
        except PannierError as error:
            failures = {}
            self._miss_after(error, len(names) - len(found) - len(misses))
        for failure in failures.values():
            self._survive(failure)
        self._remember(
            (key, misses.get(key.name, _UNSURE)) for key in keys if key.name not in found
        )
        return found

    async def get_or_set(self, key: Key, default: Callable[[], Any], ttl: float) -> bytes:
        """`default` gives the bytes. An AsyncClient's store also takes an awaitable of them."""
        missed.take((self.scope, key.name))
        reply = await self._look_up(key, is_last=not ttl)
        if reply.outcome == FOUND:
            return reply.value
        load, has_loaded = _load_after(reply, FOREVER), False
        value: bytes | None = None

        def load_once(_: str) -> Any:
            nonlocal has_loaded
            has_loaded = True
            return default()

        try:
            if ttl:
                timeout = self._timeout()
                value = await self._get_or_load(key.name, load_once, ttl=ttl, timeout=timeout)
        except PannierError as error:
            if has_loaded:
                raise
            self._survive(error)
        finally:
            load.view.stop()
        if value is None:
            self._link.counts.loads += 1
            value = await self._link.runtime.resolve(default())
        elif has_loaded and load.view.is_dirty:
            await self.fill(key, _Copy(value, monotonic() + ttl, load))
        return value

    async def set(self, key: Key, value: bytes, ttl: float) -> bool:
        """False if it failed. A refusal is no failure: a later change has won."""
        if not ttl:
            await self.delete_many([key])
            return True
        miss = self._take_miss(key)
        if miss and miss.load:
            if not miss.is_recent and View().is_dirty:
                return True  # Its load no longer records transactions, so it cannot wait for this.
            return await self.fill(key, _Copy(value, monotonic() + ttl, miss.load))
        return not await self._set_originals([_Original(key, value, miss)], ttl)

    async def set_many(self, values: Mapping[Key, bytes], ttl: float) -> list[Key]:
        """Returns the keys that failed. All but Django's own keys go in one call."""
        if not ttl:
            await self.delete_many(list(values))
            return []
        failed, originals = [], []
        for key, value in values.items():
            if not (key.is_filled_by_django or key.is_session):
                originals.append(_Original(key, value, self._take_miss(key)))
            elif not await self.set(key, value, ttl):
                failed.append(key)
        return failed + await self._set_originals(originals, ttl) if originals else failed

    async def fill(self, key: Key, copy: _Copy, *, is_writer: bool = False) -> bool:
        """Caches a copy, now or at a commit. False if it failed."""
        transactions, view = open_transactions(), copy.load.view
        view.stop()
        if view.is_dirty:
            if dirty := next((each for each in transactions if each.is_dirty), None):
                pending = self._pending(key.name) or _AtCommit(self._blocking, key)
                if not pending.is_deleted:
                    self._drop_pending(key.name)
                pending.copy, dirty.pending[self.scope, key.name] = copy, pending
            else:
                # It was made of rows that were rolled back, or that another library will commit.
                await self.remove([key], copies_only=True)
            return True
        as_of = min(copy.load.as_of, view.as_of(self._link.address) or copy.load.as_of)
        try:
            if as_of and await self._set_copy(key, copy, as_of, is_writer):
                return True
        except PannierError as error:
            self._survive(error)
        if is_writer:
            await self.remove([key], copies_only=True)
        return False

    async def add(self, key: Key, value: bytes, ttl: float) -> bool:
        miss = take_for_write((self.scope, key.name))
        if self._held(key.name):
            return False
        most = await self._max_value_bytes(NEEDS_ANSWER)
        if not (fits := len(value) <= most):
            await self._report_too_large(key, value, most)
        if not (ttl and fits):
            # It is as if the value had expired, or been evicted, at once.
            return (await self._ask_surely(key.name, None)).outcome != FOUND
        request = pb.AddRequest(
            namespace=self.name,
            key=key.name,
            record=self._encode(Record(value, ttl=ttl)),
            missed_at=miss.missed_at if miss else 0,
        )
        if not pb.AddResponse.FromString(await self._once("Add", request, None)).added:
            return False
        self._drop_pending(key.name)
        added.remember({(self.scope, key.name): True})
        await self.confirm(key.is_session)
        return True

    async def increment(self, key: Key, delta: int) -> int | None:
        """None if there is no such key."""
        if held := self._held(key.name):
            self._drop_held(key.name)
            record = self._encode(Record(held.value, ttl=held.ttl))
            request = pb.AddRequest(
                namespace=self.name, key=key.name, record=record, missed_at=held.load.as_of
            )
            await self._once("Add", request, None)
        try:
            value = await self._increment(key.name, delta, create=False)
        except InvalidRequest as error:
            if error.status == FAILED_PRECONDITION:
                raise TypeError(f"cannot increment: {error}") from None
            raise
        if value is not None:
            missed.take((self.scope, key.name))
            self._drop_pending(key.name)
            await self.confirm(key.is_session)
        return value

    async def touch(self, key: Key, ttl: float) -> bool:
        pending = self._pending(key.name)
        if not ttl:
            was_held = bool(self._held(key.name))
            self._drop_held(key.name)
            missed.take((self.scope, key.name))
            existed = await self._delete(key.name) or was_held
        elif pending and (held := self._held(key.name)):
            pending.copy = held._replace(expires_at=monotonic() + ttl)
            return True
        else:
            request = pb.TouchRequest(namespace=self.name, key=key.name)
            request.ttl_ms, request.no_expiry = expiry_of(ttl)
            reply = pb.TouchResponse.FromString(await self._once("Touch", request, None))
            # Redis's PERSIST answers whether it has removed a timeout.
            existed = reply.existed and not (request.no_expiry and reply.had_no_expiry)
        await self.confirm(key.is_session)
        return existed

    async def delete(self, key: Key) -> bool:
        was_held = bool(self._held(key.name))
        self._repeat_at_commit([key])
        missed.take((self.scope, key.name))
        request = pb.DeleteRequest(namespace=self.name, key=key.name)
        try:
            reply = await self._once("Delete", request, self._timeout(), CAN_FALL_BACK)
        except BaseException as error:
            await self._remove_after(error, [key])
            return was_held
        await self.confirm(key.is_session)
        return pb.DeleteResponse.FromString(reply).existed or was_held

    async def delete_many(self, keys: Sequence[Key]) -> None:
        if keys:
            self._repeat_at_commit(keys)
            await self.remove(keys)

    async def clear(self) -> bool:
        missed.forget(self.scope)
        for transaction in joined_transactions():
            for (scope, _), pending in transaction.pending.items():
                if scope == self.scope:
                    pending.undo()
        if is_sent := await self.invalidate_or_keep([], all=True):
            await self.confirm(is_urgent=True)
        return is_sent

    async def remove(self, keys: Sequence[Key], *, copies_only: bool = False) -> None:
        names = list(dict.fromkeys(key.name for key in keys))
        # The caller's own delete must not count against its next write.
        for name in () if copies_only else names:
            missed.take((self.scope, name))
        if await self.invalidate_or_keep(names, copies_only=copies_only):
            await self.confirm(any(key.is_session for key in keys))

    async def _look_up(self, key: Key, *, is_last: bool = True) -> pb.GetResponse:
        """A read that fails is an unsure miss, but that of a `cache` session waits or raises.

        is_last: no other read follows a miss, so a failure is this one's to count.
        """
        if key.is_cache_session:
            return await self._wait_for_session(key.name)
        try:
            caller = CAN_FALL_BACK if is_last else HOUSEKEEPING
            reply = await self._reader.ask_one(key.name, _NO_WAIT, self._timeout(), caller)
        except PannierError as error:
            self._miss_after(error, keys=1 if is_last else 0)
            return _UNSURE
        self._impatient_until = 0
        return reply

    async def _wait_for_session(self, name: str) -> pb.GetResponse:
        deadline = monotonic() + SESSION_WAIT_SECONDS
        while True:
            try:
                return await self._ask_surely(name, time_until(deadline))
            except PannierError as error:
                self._survive(error)
                if monotonic() + SESSION_RETRY_SECONDS >= deadline:
                    raise
            await self._link.runtime.sleep(SESSION_RETRY_SECONDS)

    async def _ask_surely(self, name: str, timeout: float | None) -> pb.GetResponse:
        reply = await self._reader.ask_one(name, _NO_WAIT, timeout)
        if reply.unsure:
            raise Unavailable("the sidecar cannot reach Redis")
        self._impatient_until = 0
        return reply

    def _remember(self, replies: Iterable[tuple[Key, pb.GetResponse]]) -> None:
        """An unsure miss says nothing of an original. It still makes Django's `set` a copy."""
        misses = {
            (self.scope, key.name): Miss(
                reply.missed_at,
                _load_after(reply, LIFETIME_SECONDS) if key.is_filled_by_django else None,
                monotonic(),
            )
            for key, reply in replies
            if reply.missed_at or key.is_filled_by_django
        }
        if misses:
            missed.remember(misses)

    def _take_miss(self, key: Key) -> Miss | None:
        """The miss that this write answers, if any."""
        name, next_page = (self.scope, key.name), (f"{self.scope} next page", "")
        miss = take_for_write(name)
        # Django looks up no page whose headers it missed. It sets the headers, then the page.
        if miss and key.given.startswith(PAGE_HEADERS):
            missed.remember({next_page: miss})
        elif key.given.startswith(PAGE):
            of_headers = take_for_write(next_page)
            miss = miss or of_headers
        if miss and miss.load and key.given.startswith((PAGE_HEADERS, PAGE)):
            # The site-wide cache sets the same keys after `cache_page`, with all that the page
            # varies by. That write must replace this one, unless the key was deleted or unread.
            missed.remember({name: miss._replace(load=None) if miss.missed_at else miss})
        return miss

    async def _set_originals(self, originals: list[_Original], ttl: float) -> list[Key]:
        """Returns the keys that failed. A value that is too large still removes the old one.

        A session comes alone. The failure of a `cache` session is raised.
        """
        first = originals[0].key
        raises = first.is_cache_session
        timeout, caller = (None, NEEDS_ANSWER) if raises else (self._timeout(), CAN_FALL_BACK)
        replies: SetResults = {}
        error: BaseException | None = None
        for key, _, _ in originals:
            self._drop_held(key.name)
        try:
            most = await self._max_value_bytes(caller)
            if raises and len(originals[0].value) > most:
                await self._report_too_large(first, originals[0].value, most)
            sets = [_set_of(each, ttl, fits=len(each.value) <= most) for each in originals]
            await self._writer.send_sets(sets, replies, timeout, caller)
        except BaseException as failure:
            error = failure
        in_doubt, too_large = [], []
        for each in originals:
            if not isinstance(reply := replies.get(each.key.name), pb.SetResponse):
                in_doubt.append(each.key)
                error = error or reply
                continue
            if reply.applied:
                self._drop_pending(each.key.name)
            if len(each.value) > most:
                too_large.append(each)
        if error is not None:
            if raises:
                raise error
            await self._remove_after(error, in_doubt)
        for key, value, _ in too_large:
            await self._report_too_large(key, value, most)
        if len(in_doubt) < len(originals):
            await self.confirm(first.is_session)
        return in_doubt + [each.key for each in too_large]

    async def _set_copy(self, key: Key, copy: _Copy, as_of: int, is_writer: bool) -> bool:
        """Returns whether the value fitted."""
        if len(copy.value) > (most := await self._max_value_bytes(CAN_FALL_BACK)):
            await self._report_too_large(key, copy.value, most)
            return False
        record = self._encode(Record(copy.value, ttl=copy.ttl))
        request = pb.SetRequest(namespace=self.name, key=key.name, record=record, as_of=as_of)
        reply = pb.SetResponse.FromString(
            await self._once("Set", request, self._timeout(), CAN_FALL_BACK)
        )
        # What a reader has cached meanwhile may be older than this caller's commit.
        if is_writer and not reply.applied:
            cached = (
                await self._reader.ask_one(key.name, _NO_WAIT, self._timeout(), CAN_FALL_BACK)
            ).value
            if cached and cached != copy.value:
                await self.remove([key], copies_only=True)
        return True

    async def _report_too_large(self, key: Key, value: bytes, most: int) -> None:
        """Tells the sidecar, and then warns. For a `cache` session, it raises instead."""
        too_large = self._writer.too_large
        await too_large.report(key.name, len(value), self._timeout())
        error = too_large.count(key.for_log, len(value), most)
        await too_large.renew_limit(self._timeout())
        if key.is_cache_session:
            raise error
        too_large.warn(error)

    async def _remove_after(self, error: BaseException, keys: list[Key]) -> None:
        """Ends the old values that a failed or cancelled write may have left."""
        if not isinstance(error, Exception):
            self._invalidate_later([key.name for key in keys], copies_only=False)
        if not isinstance(error, PannierError):
            raise error
        self._survive(error)
        await self.remove(keys)

    def _repeat_at_commit(self, keys: Sequence[Key]) -> None:
        """Until the commit, another reader can cache the old rows again."""
        transactions = open_transactions()
        for key in keys:
            name = self.scope, key.name
            self._drop_held(key.name)
            # A key that this caller added is a lock, which may have a new holder by then.
            if not added.take(name):
                for transaction in transactions:
                    transaction.pending[name] = _AtCommit(self._blocking, key, is_deleted=True)

    def _pending(self, name: str) -> _AtCommit | None:
        for transaction in joined_transactions():
            if isinstance(pending := transaction.pending.get((self.scope, name)), _AtCommit):
                return pending
        return None

    def _held(self, name: str) -> _Copy | None:
        copy = pending.copy if (pending := self._pending(name)) else None
        return None if copy is None or copy.has_expired else copy

    def _drop_held(self, name: str) -> None:
        if pending := self._pending(name):
            pending.undo()

    def _drop_pending(self, name: str) -> None:
        for transaction in joined_transactions():
            transaction.pending.pop((self.scope, name), None)

    def _encode(self, record: Record[bytes]) -> pb.CacheRecord:
        """Django's timeouts are contracts: a value of `get_or_set` may be a rate limit's count."""
        encoded = super()._encode(record)
        encoded.exact_ttl = True
        return encoded


def _set_of(original: _Original, ttl: float, *, fits: bool) -> pb.SetRequest:
    request = pb.SetRequest(key=original.key.name, authoritative=True)
    record = request.record
    record.ttl_ms, record.no_expiry = expiry_of(ttl)
    if fits:
        record.value = original.value
    else:
        record.no_store = True
    if original.miss:
        request.missed_at = original.miss.missed_at
    return request


def _load_after(miss: pb.GetResponse, seconds: float) -> Load:
    open_transactions()  # So that the load knows of those that have run no statement yet.
    return Load(0 if miss.unsure else miss.as_of, seconds)
