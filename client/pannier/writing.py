"""The calls of one namespace that write to it, warm it or follow it."""

import math
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress
from datetime import timedelta
from typing import TypeVar

from pannier.commits import Deferred
from pannier.errors import CodecError, PannierError, Unavailable, error_of
from pannier.invalidating import Invalidating
from pannier.link import split_names
from pannier.transactions import View
from pannier.v1 import cache_pb2 as pb
from pannier.values import FOREVER, Change, Progress, Record, SetResult, Ttl, checked_name, names_of

T = TypeVar("T")

REWATCH_SECONDS = 0.05
# The API's `ttl_ms` has 64 bits.
_MAX_TTL_SECONDS = 2**63 // 1000


class Writing(Invalidating[T]):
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
        record = self._encode(Record(value, names_of(tags), ttl, version))
        record.exact_ttl = exact_ttl
        request = pb.SetRequest(
            namespace=self.name,
            key=checked_name(key),
            record=record,
            as_of=as_of,
            authoritative=authoritative,
        )
        if authoritative:
            reply = pb.SetResponse.FromString(await self._change("Set", request, timeout))
            return SetResult(reply.applied, reply.consistency_token)
        view = View()
        request.record.no_store = is_dirty = view.is_dirty
        request.as_of = min(filter(None, (as_of, view.as_of(self._link.address))), default=0)
        # A transaction gives its moment to readers and writers alike.
        request.from_writer = is_dirty or not as_of
        reply = pb.SetResponse.FromString(await self._change("Set", request, timeout))
        if is_dirty:
            # Until the commit, another reader can cache the value that this one was to replace.
            view.defer(Deferred(self, (key,), copies_only=True))
        return SetResult(reply.applied and not is_dirty, reply.consistency_token)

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


def expiry_of(ttl: Ttl) -> tuple[int, bool]:
    """A TTL as the API's `ttl_ms` and `no_expiry`."""
    if ttl is None or ttl == FOREVER:
        return 0, ttl is not None
    seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
    if not hasattr(seconds, "__float__"):
        raise TypeError(f"ttl is a number of seconds or a timedelta, not {type(ttl).__qualname__}")
    if not 0 < seconds < _MAX_TTL_SECONDS:
        raise ValueError(f"ttl is a positive number of seconds, or FOREVER, not {ttl!r}")
    return math.ceil(seconds * 1000), False
