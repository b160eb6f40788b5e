"""The calls of one namespace, which take and give the caller's own values.

Each is written once, as a coroutine. Namespace and AsyncNamespace give them their public names,
and Django's Store builds on them. Their requests are in reading.py and writing.py, and leases in
loading.py.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any, Generic, TypeAlias, TypeVar

from google.protobuf.message import Message

from pannier.backlog import NOT_KEPT, Entry
from pannier.codecs import BYTES, Codec
from pannier.commits import Deferred
from pannier.errors import (
    CodecError,
    InvalidRequest,
    LimitExceeded,
    PannierError,
    PartialResult,
    Unavailable,
    error_of,
)
from pannier.health import NEEDS_ANSWER, Caller
from pannier.link import SidecarLink, split_names
from pannier.loading import CacheAside, Fills, Load, Lookup, without
from pannier.reading import FAILED, FOUND, Reader, Replies, options_of, reply_of, reply_of_copy
from pannier.transactions import View, joined, marked_among
from pannier.v1 import cache_pb2 as pb
from pannier.values import (
    CallKey,
    Change,
    Progress,
    Receipt,
    Record,
    Reply,
    SetResult,
    Ttl,
    WhenLoading,
    checked_name,
    expiry_of,
    names_of,
)
from pannier.writing import SetResults, Writer

T = TypeVar("T")
Loaded: TypeAlias = T | Record[T] | None
Loader: TypeAlias = Callable[[str], Loaded[T]] | Callable[[str], Awaitable[Loaded[T]]]
BatchLoader: TypeAlias = Callable[
    [list[str]], Mapping[str, Loaded[T]] | Awaitable[Mapping[str, Loaded[T]]]
]

REWATCH_SECONDS = 0.05
# After these, a Set has surely been carried out, or surely not.
_SETTLED = pb.SetResponse, InvalidRequest, LimitExceeded
# Bound once, since a near hit calls it.
_joined = joined.get


class BaseNamespace(Generic[T]):
    def __init__(self, link: SidecarLink, name: str, codec: Codec[T]) -> None:
        self.name = name
        self.codec = codec
        self._link = link
        self._reader = Reader(link, name)
        self._writer = Writer(link, name)
        self._cache_aside = CacheAside(link, name, self._reader)
        self._near_hit = self._reader.copies.hit
        self._is_raw = codec is BYTES

    # Reads: the near cache, then the sidecar.

    async def _get(self, key: str, timeout: float | None) -> T | None:
        """A plain read that the near cache could not answer."""
        reply = await self._reader.ask_one(key, b"", timeout)
        if (value := reply.value) or reply.outcome == FOUND:
            return value if self._is_raw else self._decode(value)  # type: ignore[return-value]
        return None

    async def _read(
        self,
        key: str,
        *,
        consistency_token: str = "",
        no_admit: bool = False,
        when_loading: WhenLoading | None = None,
        timeout: float | None = None,
    ) -> Reply[T]:
        """Like `get`, with the full reply and all of a read's options."""
        options = options_of(
            consistency_token=consistency_token, no_admit=no_admit, when_loading=when_loading
        )
        if not (consistency_token or no_admit) and (copy := self._near_hit(key)):
            return self._decode_reply(reply_of_copy(copy))
        return self._decode_reply(reply_of(await self._reader.ask_one(key, options, timeout)))

    async def _get_many(
        self, keys: Iterable[str], *, consistency_token: str = "", timeout: float | None = None
    ) -> dict[str, T]:
        """The keys that were found. If any key fails, PartialResult has the rest."""
        found: dict[str, Any] = {}
        if consistency_token:
            missing, options = names_of(keys), options_of(consistency_token=consistency_token)
        else:
            missing, options = self._reader.take_near(names_of(keys), found), b""

        def take(keys: Sequence[str], replies: Sequence[pb.GetResponse]) -> Replies:
            rest = {}
            for key, reply in zip(keys, replies, strict=True):
                if (value := reply.value) or reply.outcome == FOUND:
                    found[key] = value
                else:
                    rest[key] = reply
            return rest

        return self._decode_all(found, await self._reader.ask_all(missing, options, timeout, take))

    async def _read_many(
        self,
        keys: Iterable[str],
        *,
        consistency_token: str = "",
        no_admit: bool = False,
        when_loading: WhenLoading | None = None,
        timeout: float | None = None,
    ) -> dict[str, Reply[T]]:
        """Every key's full reply. If any key fails, PartialResult has the rest."""
        options = options_of(
            consistency_token=consistency_token, no_admit=no_admit, when_loading=when_loading
        )
        keys = names_of(keys)
        raw: dict[str, Reply[bytes]] = {}
        if not (consistency_token or no_admit):
            raw = {key: reply_of_copy(copy) for key in keys if (copy := self._near_hit(key))}

        def take(keys: Sequence[str], replies: Sequence[pb.GetResponse]) -> Replies:
            answers = dict(zip(keys, replies, strict=True))
            raw.update((key, reply_of(r)) for key, r in answers.items() if r.outcome != FAILED)
            return {key: reply for key, reply in answers.items() if reply.outcome != FOUND}

        failures = await self._reader.ask_all(
            [k for k in keys if k not in raw], options, timeout, take
        )
        return _decode_each(raw, self._decode_reply, failures)

    # Cache-aside.

    async def _get_or_load(
        self,
        key: str,
        load: Loader[T],
        *,
        tags: Iterable[str] = (),
        ttl: Ttl = None,
        timeout: float | None = None,
    ) -> T | None:
        """The key's value. On a miss `load(key)` runs once across the fleet; None is not found."""
        copy = None if _joined() and marked_among(self.name, [key]) else self._near_hit(key)
        if copy:
            try:
                return copy.value if self._is_raw else self._decode(copy.value)  # type: ignore[return-value]
            except CodecError:
                pass  # It is replaced below.
        expiry_of(ttl)  # A wrong ttl is refused before the loader runs.
        lookup = Lookup(self._load_of(key, load, names_of(tags), ttl), self._decode, timeout)
        if copy:
            lookup.values[key] = copy.value
        await self._cache_aside.complete(lookup, [] if copy else [key])
        if lookup.failures:
            raise lookup.failures[key]
        return lookup.found.get(key)

    async def _get_or_load_many(
        self,
        keys: Iterable[str],
        load: BatchLoader[T],
        *,
        tags: Iterable[str] = (),
        ttl: Ttl = None,
        timeout: float | None = None,
    ) -> dict[str, T]:
        """The keys that were found. `load(keys)` gets the misses, and leaves out what is not."""
        expiry_of(ttl)  # A wrong ttl is refused before the loader runs.
        keys = names_of(keys)
        lookup = Lookup(self._batch_load_of(load, names_of(tags), ttl), self._decode, timeout)
        marked = marked_among(self.name, keys) if _joined() else []
        missing = marked + self._reader.take_near(without(keys, marked), lookup.values)
        await self._cache_aside.complete(lookup, missing)
        if lookup.failures:
            raise PartialResult(lookup.found, lookup.failures)
        return lookup.found

    def _load_of(self, key: str, load: Loader[T], tags: list[str], ttl: Ttl) -> Load:
        """Wraps a caller's loader of one key, so that its result is encoded."""

        async def load_one(keys: list[str]) -> Fills:
            return {key: self._fill_of(await self._link.runtime.resolve(load(key)), tags, ttl)}

        return load_one

    def _batch_load_of(self, load: BatchLoader[T], tags: list[str], ttl: Ttl) -> Load:
        """Wraps a caller's batch loader, so that its results are checked and encoded."""

        async def load_many(keys: list[str]) -> Fills:
            loaded: Any = await self._link.runtime.resolve(load(list(keys)))
            # Keys of another type would all be cached as "not found".
            if not isinstance(loaded, Mapping) or not all(isinstance(k, str) for k in loaded):
                raise TypeError("a batch loader returns a mapping whose keys are strings")
            return {key: self._fill_of(loaded.get(key), tags, ttl) for key in keys}

        return load_many

    # Writes.

    async def _set(
        self,
        key: str,
        value: T,
        *,
        tags: Iterable[str] = (),
        ttl: Ttl = None,
        version: int = 0,
        as_of: int = 0,
        authoritative: bool = False,
        exact_ttl: bool = False,
        timeout: float | None = None,
    ) -> SetResult:
        """Writes a key, as the namespace's write mode says. `ttl` is seconds or a timedelta.

        as_of: for a reader, the moment of its miss or a `moment` from before it read the value.
        If the key, its tags or its namespace have changed since, the call changes nothing.
        authoritative: the value is the truth itself, as a session is. No invalidation refuses it,
        and it does not wait for a transaction.
        exact_ttl: no jitter, early refresh or stale reply. `authoritative` implies it.
        """
        records = {checked_name(key): self._encode(Record(value, names_of(tags), ttl, version))}
        result = (await self._write(records, as_of, authoritative, exact_ttl, timeout))[key]
        if isinstance(result, PannierError):
            raise result
        return result

    async def _set_many(
        self,
        values: Mapping[str, T | Record[T]],
        *,
        tags: Iterable[str] = (),
        ttl: Ttl = None,
        as_of: int = 0,
        authoritative: bool = False,
        exact_ttl: bool = False,
        timeout: float | None = None,
    ) -> dict[str, SetResult]:
        """Writes keys in one call, each as `set` would. If any fails, PartialResult has the rest.

        A Record gives its key more tags, or its own `ttl` or `version`.
        """
        tags, records = names_of(tags), {}
        failures: dict[str, PannierError] = {}
        for key, value in values.items():
            try:
                records[checked_name(key)] = self._encode(_record_of(value, tags, ttl))
            except CodecError as error:
                failures[key] = error
        written = {}
        for key, result in (
            await self._write(records, as_of, authoritative, exact_ttl, timeout)
        ).items():
            if isinstance(result, PannierError):
                failures[key] = result
            else:
                written[key] = result
        if failures:
            raise PartialResult(written, failures)
        return written

    async def _write(
        self,
        records: dict[str, pb.CacheRecord],
        as_of: int,
        authoritative: bool,
        exact_ttl: bool,
        timeout: float | None,
    ) -> dict[str, SetResult | PannierError]:
        """Sets records, as the caller's transaction allows."""
        view, is_dirty, from_writer = View(), False, False
        if not authoritative:
            is_dirty = view.is_dirty
            # A transaction gives its moment to readers and writers alike.
            from_writer = is_dirty or not as_of
            as_of = min(filter(None, (as_of, view.as_of(self._link.address))), default=0)
        for record in records.values():
            record.exact_ttl = exact_ttl
            record.no_store |= is_dirty
        sets = [
            pb.SetRequest(
                key=key,
                record=record,
                as_of=as_of,
                authoritative=authoritative,
                from_writer=from_writer,
            )
            for key, record in records.items()
        ]
        replies: SetResults = {}
        try:
            await self._writer.send_sets(sets, replies, timeout, NEEDS_ANSWER)
        except (InvalidRequest, LimitExceeded) as refusal:
            replies = dict.fromkeys(records, refusal) | replies
            raise
        finally:
            # A writer's Set that may not have been carried out can leave an old copy.
            in_doubt = [key for key in records if not isinstance(replies.get(key), _SETTLED)]
            if in_doubt and (from_writer or not as_of):
                self._invalidate_later(in_doubt, copies_only=True)
            if is_dirty and (
                sent := [k for k, r in replies.items() if isinstance(r, pb.SetResponse)]
            ):
                # Until the commit, another reader can cache the value that this one was to replace.
                view.defer(Deferred(self, tuple(sent), copies_only=True))
        return {
            key: reply
            if isinstance(reply, PannierError)
            else SetResult(reply.applied and not is_dirty, reply.consistency_token)
            for key, reply in replies.items()
        }

    # Atomic calls, for a namespace with no origin.

    async def _add(
        self,
        key: str,
        value: T,
        *,
        tags: Iterable[str] = (),
        ttl: Ttl = None,
        timeout: float | None = None,
    ) -> bool:
        """Stores the value only if the key is absent, and says whether it did."""
        record = self._encode(Record(value, names_of(tags), ttl))
        request = pb.AddRequest(namespace=self.name, key=checked_name(key), record=record)
        try:
            return pb.AddResponse.FromString(await self._once("Add", request, timeout)).added
        except LimitExceeded as error:
            raise await self._writer.too_large.explain(error, request, timeout) from None

    async def _increment(
        self,
        key: str,
        delta: int = 1,
        *,
        create: bool = True,
        ttl: Ttl = None,
        timeout: float | None = None,
    ) -> int | None:
        """Adds to a counter, which is stored as decimal text, and returns its new value.

        An absent key is created with `ttl`, or with `create=False` gives None.
        A key that exists keeps its time of expiry.
        """
        request = pb.IncrementRequest(
            namespace=self.name, key=checked_name(key), delta=delta, create=create
        )
        request.ttl_ms, request.no_expiry = expiry_of(ttl)
        reply = pb.IncrementResponse.FromString(await self._once("Increment", request, timeout))
        return reply.value if reply.existed or create else None

    async def _touch(self, key: str, *, ttl: Ttl = None, timeout: float | None = None) -> bool:
        """Makes the key expire `ttl` from now, and says whether it had a value."""
        request = pb.TouchRequest(namespace=self.name, key=checked_name(key))
        request.ttl_ms, request.no_expiry = expiry_of(ttl)
        return pb.TouchResponse.FromString(await self._once("Touch", request, timeout)).existed

    async def _delete(self, key: str, *, timeout: float | None = None) -> bool:
        """Invalidates the key, and says whether it had a value.

        If it raises, nothing sends it later, unlike `invalidate`.
        """
        request = pb.DeleteRequest(namespace=self.name, key=checked_name(key))
        return pb.DeleteResponse.FromString(await self._once("Delete", request, timeout)).existed

    async def _once(
        self, method: str, request: Message, timeout: float | None, caller: Caller = NEEDS_ANSWER
    ) -> bytes:
        """Sends a call that changes one key atomically across the fleet.

        It takes effect at once, also inside a database transaction. It is never sent twice:
        after Unavailable or DeadlineExceeded, it was carried out once or not at all.
        """
        self._link.local_loads.forget()
        return await self._link.call(method, request.SerializeToString(), timeout, caller)

    # Invalidations. The link's Resender keeps one that does not get through.

    async def _invalidate(
        self,
        *keys: str | Iterable[str],
        tags: Iterable[str] = (),
        all: bool = False,
        wait_for_fleet: bool = False,
        min_versions: Mapping[str, int] | None = None,
        timeout: float | None = None,
    ) -> Receipt:
        """Removes keys, tags or everything. If it returns, every part was recorded.

        If it raises for want of a sidecar or Redis, the client keeps it and sends it later,
        unless the error says that it was not kept.
        """
        key_list = names_of(key for group in keys for key in names_of(group))
        tag_list, versions = names_of(tags), min_versions or {}
        if call_names := [key.call_name for key in key_list if type(key) is CallKey]:
            key_list, tag_list = names_of(key_list + call_names), names_of(tag_list + call_names)
        if not versions.keys() <= set(key_list):
            raise InvalidRequest("min_versions names a key that is not in keys")
        if not (key_list or tag_list or all):
            if keys:
                return Receipt("")  # an empty list of changed keys is no mistake
            raise InvalidRequest("nothing to invalidate: give keys, tags or all")
        request = pb.InvalidateRequest(
            namespace=self.name,
            keys=key_list,
            tags=tag_list,
            all=all,
            wait_for_fleet=wait_for_fleet,
            min_versions=versions,
        )
        return await self._send_or_keep(request, timeout)

    async def _invalidate_copies(
        self, keys: Iterable[str], *, all: bool = False, timeout: float | None = None
    ) -> None:
        """Invalidates what may be old, and spares originals. It is for a doubt of our own."""
        request = pb.InvalidateRequest(namespace=self.name, keys=keys, all=all, copies_only=True)
        await self._send_or_keep(request, timeout)

    async def _send_or_keep(
        self, request: pb.InvalidateRequest, timeout: float | None, caller: Caller = NEEDS_ANSWER
    ) -> Receipt:
        self._link.local_loads.forget()
        resender = self._link.resender
        reconnects = resender.backlog.reconnects
        try:
            answer = await self._writer.send_invalidation(request, timeout, caller)
        except InvalidRequest:
            raise
        except BaseException as error:
            entries, found_room = self._keep(request)
            if type(error) is Unavailable:
                resender.backlog.hold(entries, reconnects)
            if not found_room and isinstance(error, PannierError):
                error.args = (f"{error}; {NOT_KEPT % self.name}",)
                error.was_not_kept = True
            raise
        reply = pb.InvalidateResponse.FromString(answer)
        return Receipt(
            reply.consistency_token,
            tuple(reply.confirmed),
            tuple(reply.trust_expired),
            tuple(reply.unconfirmed_regions),
        )

    def _invalidate_later(self, keys: list[str], *, copies_only: bool) -> None:
        self._keep(pb.InvalidateRequest(namespace=self.name, keys=keys, copies_only=copies_only))

    def _keep(self, request: pb.InvalidateRequest) -> tuple[list[Entry], bool]:
        return self._link.resender.keep(self._link, request)

    # Streams.

    async def _prewarm(
        self,
        keys: Iterable[str],
        *,
        fleet: bool = False,
        on_progress: Callable[[Progress], object] | None = None,
        timeout: float = 600,
    ) -> Progress:
        """Loads keys ahead of their traffic, and returns the totals."""
        keys = names_of(keys)
        failures: dict[str, PannierError] = {}
        progress = Progress(len(keys), 0, 0, failures)
        for batch in split_names(keys, await self._link.describe(None)):
            before = progress
            request = pb.PrewarmRequest(namespace=self.name, keys=batch, fleet=fleet)
            stream = self._link.stream("Prewarm", request.SerializeToString(), timeout)
            async with aclosing(stream):
                async for message in stream:
                    report = pb.PrewarmResponse.FromString(message)
                    for key, failure in report.failures.items():
                        failures[key] = error_of(failure.code, failure.message)
                    progress = before._replace(
                        loaded=before.loaded + report.loaded,
                        not_found=before.not_found + report.not_found,
                    )
                    if on_progress is not None:
                        on_progress(progress)
        return progress

    async def _watch(self) -> AsyncGenerator[Change]:
        """Yields invalidations for good. It begins with `missed`, as it does after any break."""
        request = pb.WatchRequest(namespace=self.name).SerializeToString()
        while True:
            is_live = False
            with suppress(Unavailable):
                async with aclosing(self._link.stream("Watch", request, None)) as stream:
                    async for message in stream:
                        is_live, news = True, pb.WatchResponse.FromString(message)
                        yield Change(tuple(news.keys), tuple(news.tags), news.all, news.missed)
            if is_live:
                yield Change((), (), all=False, missed=True)
            await self._link.runtime.sleep(REWATCH_SECONDS)

    # Values, to and from bytes.

    def _encode(self, record: Record[T]) -> pb.CacheRecord:
        ttl_ms, no_expiry = expiry_of(record.ttl)
        try:
            value = self.codec.encode(record.value)
        except CodecError as error:
            raise CodecError(f"the codec of {self.name} refuses a write: {error}") from None
        except Exception as error:
            kind = type(record.value).__name__
            raise CodecError(f"the codec of {self.name} cannot encode this {kind}") from error
        return pb.CacheRecord(
            value=value,
            version=record.version,
            tags=names_of(record.tags),
            ttl_ms=ttl_ms,
            no_store=record.no_store,
            no_expiry=no_expiry,
        )

    def _fill_of(self, loaded: Any, tags: Iterable[str], ttl: Ttl) -> pb.FillRequest:
        record = _record_of(loaded, tags, ttl)
        if record.value is not None:
            return pb.FillRequest(record=self._encode(record))
        if loaded is None and not record.tags:
            # Nobody has said which tags concern the key, so any tag must end its "not found".
            return pb.FillRequest(not_found=True)
        return pb.FillRequest(absent=pb.Absence(tags=record.tags, no_store=record.no_store))

    def _decode_reply(self, reply: Reply[bytes]) -> Reply[T]:
        if reply.value is None:
            return reply  # type: ignore[return-value]
        return Reply(self._decode(reply.value), *reply[1:])

    def _decode(self, value: bytes | None) -> T | None:
        if self._is_raw or value is None:
            return value  # type: ignore[return-value]
        try:
            return self.codec.decode(value)
        except CodecError as error:
            raise CodecError(f"a value in {self.name} does not decode: {error}") from None
        except Exception as error:
            kind = type(error).__name__
            raise CodecError(f"a value in {self.name} does not decode: {kind}") from error

    def _decode_all(self, found: dict[str, Any], failures: dict[str, PannierError]) -> dict[str, T]:
        if self._is_raw and not failures:
            return found
        return _decode_each(found, self._decode, failures)


def _record_of(value: Any, tags: Iterable[str], ttl: Ttl) -> Record[Any]:
    """A value or a Record, with the call's tags, and the call's `ttl` unless it has its own."""
    if not isinstance(value, Record):
        return Record(value, names_of(tags), ttl)
    all_tags = names_of([*tags, *names_of(value.tags)])
    return value._replace(tags=all_tags, ttl=ttl if value.ttl is None else value.ttl)


def _decode_each(
    raw: dict[str, Any], decode: Callable[[Any], Any], failures: dict[str, PannierError]
) -> dict[str, Any]:
    decoded = {}
    for key, value in raw.items():
        try:
            decoded[key] = decode(value)
        except CodecError as error:
            failures[key] = error
    if failures:
        raise PartialResult(decoded, failures)
    return decoded
