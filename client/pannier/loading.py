"""Cache-aside: the caller that is given a key's lease loads it, and the others wait.

The first request never waits for a load, so its short timeout tells a sidecar that is away from
a load that is slow. A load has no lease if the sidecar is away, or if its value is private: one
that only its caller may see, because of a transaction or because a loader asked for its own key.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple, TypeAlias

from pannier.errors import (
    DeadlineExceeded,
    LimitExceeded,
    PannierError,
    Unavailable,
    Unreachable,
)
from pannier.fallback import Values, time_left
from pannier.link import ENVELOPE_BYTES, SidecarLink, split_names, split_sizes
from pannier.reading import FAILED, FOUND, Reader, Replies, options_of, sort_failures
from pannier.reentry import RunningLoad, reentered_among
from pannier.transactions import View, joined, marked_among
from pannier.v1 import cache_pb2 as pb
from pannier.values import TaggedKey, names_of

Fills: TypeAlias = dict[str, pb.FillRequest]
"""What a loader found for each key. They have no key or lease yet."""
Load: TypeAlias = Callable[[list[str]], Awaitable[Fills]]

log = logging.getLogger("pannier")

# One renewal may be lost before the lease runs out.
RENEWALS_PER_LEASE = 3
_ASK = options_of(want_lease=True, when_loading="return")
_AS_CONFIGURED = options_of(want_lease=True)
_WAIT = options_of(want_lease=True, when_loading="wait")
_GAVE_UP = pb.Failure(code=2, message="the loader gave its lease back")
TOO_LARGE = pb.Failure(code=8, message="the value is too large to send")


class _LoadResult(NamedTuple):
    fills: Fills
    is_dirty: bool
    """It was read through a transaction whose writes may never be committed."""
    as_of: int
    """When that transaction began, or 0 if it began no sooner than the load."""

    def values(self) -> Values:
        return {
            key: fill.record.value if fill.HasField("record") else None
            for key, fill in self.fills.items()
        }


class _NotSharedError(Exception):
    """Carries a load's values past the callers in this process that wait for them."""

    def __init__(self, values: Values) -> None:
        self.values = values


class CacheAside:
    """Gets the encoded values of one namespace's keys, and loads those that the cache lacks."""

    def __init__(self, link: SidecarLink, name: str, reader: Reader) -> None:
        self._link = link
        self._name = name
        self._reader = reader

    async def load_one(self, key: str, load: Load, timeout: float | None) -> bytes | None:
        """Returns the key's value, or None if it is not found."""
        values: Values = {}
        if await self._load_private([key], load, values) and (
            failures := await self._obtain([key], load, values, timeout)
        ):
            raise failures[key]
        return values[key]

    async def load_many(
        self, keys: list[str], load: Load, values: Values, timeout: float | None
    ) -> dict[str, PannierError]:
        """Puts the keys' values into `values`, and returns the failures."""
        failures: dict[str, PannierError] = {}
        if keys := await self._load_private(keys, load, values):
            try:
                limits = await self._link.describe(timeout)
            except (Unreachable, DeadlineExceeded):
                values |= await self._load_alone(keys, load)
                return failures
            for batch in split_names(keys, limits):
                failures |= await self._obtain(batch, load, values, timeout)
        return failures

    async def _load_private(self, keys: list[str], load: Load, values: Values) -> list[str]:
        """Loads the keys that the cache must not answer for this caller, and returns the rest."""
        if private := names_of(marked_among(self._name, keys) + reentered_among(self._name, keys)):
            values |= (await self._run(private, load)).values()
        return without(keys, private)

    async def _obtain(
        self, keys: Sequence[str], load: Load, values: Values, timeout: float | None
    ) -> dict[str, PannierError]:
        """Puts the values of keys that fit one request into `values`, and returns the failures."""
        failures: dict[str, PannierError] = {}
        # A caller that can fill nothing takes no lease, or such callers would load one at a time.
        is_dirty = bool(joined.get()) and View().is_surely_dirty
        options, deadline = b"" if is_dirty else _ASK, None
        while keys:
            try:
                patience = timeout if deadline is None else time_left(deadline)
                replies = await self._ask(keys, options, patience)
            except (Unreachable, DeadlineExceeded) as error:
                if deadline is not None and isinstance(error, DeadlineExceeded):
                    late = DeadlineExceeded("another caller's load outlasted load_timeout")
                    return failures | dict.fromkeys(keys, late)
                values |= await self._load_alone(keys, load)
                break
            except (LimitExceeded, Unavailable) as error:
                return failures | dict.fromkeys(keys, error)
            self._link.local_loads.forget()
            if leased := {key: reply for key, reply in replies.items() if reply.lease}:
                values |= await self._load_leased(leased, load)
            failed, waiting = {}, []
            for key, reply in replies.items():
                if key in leased:
                    continue
                if reply.outcome in (FOUND, pb.OUTCOME_NOT_FOUND):
                    values[key] = reply.value if reply.outcome == FOUND else None
                elif reply.outcome == FAILED and not reply.failure.is_stopping:
                    failed[key] = reply
                else:
                    waiting.append(key)
            if waiting and is_dirty:
                values |= (await self._run(waiting, load)).values()
                waiting = []
            if waiting:
                options = _AS_CONFIGURED if deadline is None else _WAIT
                deadline = deadline or monotonic() + self._link.load_timeout
            keys = waiting + sort_failures(failed, len(keys), failures)
        return failures

    async def _ask(self, keys: Sequence[str], options: bytes, timeout: float | None) -> Replies:
        async def give_back(message: pb.GetResponse | bytes) -> None:
            if isinstance(message, pb.GetResponse):
                replies = [message]
            else:
                replies = pb.GetManyResponse.FromString(message).results[:]
            if leases := {k: r.lease for k, r in zip(keys, replies, strict=True) if r.lease}:
                await self._fill(leases, {})

        # A waiter's reply may be far off, and must not hold its cancellation up.
        undo = give_back if options is _ASK else None
        if type(key := keys[0]) is TaggedKey:
            options += pb.GetRequest(required_tag=key.required_tag).SerializeToString()
        if len(keys) == 1:
            return {keys[0]: await self._reader.ask_one(keys[0], options, timeout, undo)}
        return dict(
            zip(keys, await self._reader.ask_many(keys, options, timeout, undo), strict=True)
        )

    async def _load_alone(self, keys: Sequence[str], load: Load) -> Values:
        """Loads keys while the sidecar is away, once for all the callers in this process.

        With no sidecar to check a moment, what an older transaction reads is private too.
        """

        async def load_values(keys: list[str]) -> Values:
            result = await self._run(keys, load)
            if result.is_dirty or result.as_of:
                raise _NotSharedError(result.values())
            return result.values()

        values: Values = {}
        if not ((view := View()).is_dirty or view.as_of(self._link.address)):
            deadline = monotonic() + self._link.load_timeout
            try:
                return await self._link.local_loads.load(self._name, keys, load_values, deadline)
            except _NotSharedError as private:
                values = private.values
        if rest := [key for key in keys if key not in values]:
            values |= (await self._run(rest, load)).values()
        return values

    async def _load_leased(self, leased: Replies, load: Load) -> Values:
        runtime = self._link.runtime
        leases = {key: reply.lease for key, reply in leased.items()}

        async def renew() -> None:
            request = pb.RenewLeasesRequest(namespace=self._name, leases=leases)
            with suppress(PannierError):
                await self._link.call("RenewLeases", request.SerializeToString(), None)

        self._link.clock.note(max(reply.as_of for reply in leased.values()))
        lease_ttl = min(reply.lease_ttl_ms for reply in leased.values()) / 1000
        stop_renewing = runtime.repeat(renew, lease_ttl / RENEWALS_PER_LEASE)
        fills: Fills = {}
        try:
            result = await self._run(list(leases), load)
            fills = {} if result.is_dirty else result.fills
        except Exception:
            if any(reply.outcome != FOUND for reply in leased.values()):
                raise
            log.warning("a refresh in %r failed; serving what is cached", self._name, exc_info=True)
            return {key: reply.value for key, reply in leased.items()}
        finally:
            stop_renewing()
            await runtime.shield(self._fill(leases, fills))
        return result.values()

    async def _run(self, keys: list[str], load: Load) -> _LoadResult:
        """Runs a loader, and notes the transactions that it reads. Every load comes here."""
        view, running = View(), RunningLoad(self._name, keys)
        with view.recording(), running.entered():
            fills = await load(keys)
        running.share_terms(fills)
        if as_of := view.as_of(self._link.address):
            age_ms = int(view.age() * 1000) + 1
            for fill in fills.values():
                fill.as_of, fill.as_of_age_ms = as_of, age_ms
        return _LoadResult(fills, view.is_dirty, as_of)

    async def _fill(self, leases: dict[str, bytes], loaded: Fills) -> None:
        """Caches what was loaded, and gives back the leases of keys with no result.

        A failure is only logged, since the caller has its values either way.
        """
        try:
            limits = await self._link.describe(None)
            fills = [pb.FillRequest(key=key, lease=lease) for key, lease in leases.items()]
            for fill in fills:
                fill.MergeFrom(loaded.get(fill.key) or pb.FillRequest(failure=_GAVE_UP))
                if fill.ByteSize() > limits.max_message_bytes - ENVELOPE_BYTES:
                    log.warning("a value in %r is past limits.max_message_bytes", self._name)
                    fill.failure.CopyFrom(TOO_LARGE)
            for part in split_sizes([fill.ByteSize() for fill in fills], limits):
                request = pb.FillManyRequest(namespace=self._name, fills=fills[part])
                reply = await self._link.call("FillMany", request.SerializeToString(), None)
                results = pb.FillManyResponse.FromString(reply).results
                if refusal := next((r.failure.message for r in results if r.failure.code), None):
                    log.warning("a load in %r was not cached: %s", self._name, refusal)
        except PannierError as error:
            log.warning("a load in %r was not cached: %s", self._name, error)


def without(keys: list[str], others: list[str]) -> list[str]:
    if not others:
        return keys
    left_out = set(others)
    return [key for key in keys if key not in left_out]
