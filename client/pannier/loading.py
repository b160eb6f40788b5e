"""Cache-aside: the caller that is given a key's lease loads it, and the others wait.

The first request never waits for a load, so its short timeout tells a sidecar that is away from
a load that is slow. A load has no lease if the sidecar is away, or if its value is private: one
that only its caller may see, because of a transaction or because a loader asked for its own key.

A value that does not decode is a miss. The caller names it to the sidecar, which gives one caller
the lease to replace it.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple, TypeAlias
from zlib import crc32

from pannier.errors import (
    INVALID_ARGUMENT,
    CodecError,
    DeadlineExceeded,
    LimitExceeded,
    PannierError,
    Unavailable,
    Unreachable,
)
from pannier.fallback import Values, time_left
from pannier.health import CAN_FALL_BACK, WAITS_FOR_LOAD
from pannier.link import ENVELOPE_BYTES, SidecarLink, split_names, split_sizes
from pannier.reading import ANSWERED, FAILED, FOUND, Reader, Replies, options_of, sort_failures
from pannier.reentry import RunningLoad, reentered_among
from pannier.too_large import TooLarge, report_of
from pannier.transactions import View, joined, marked_among
from pannier.v1 import cache_pb2 as pb
from pannier.values import TaggedKey, names_of

Fills: TypeAlias = dict[str, pb.FillRequest]
"""What a loader found for each key. They have no key or lease yet."""
Load: TypeAlias = Callable[[list[str]], Awaitable[Fills]]

log = logging.getLogger("pannier")

# One renewal may be lost before the lease runs out.
RENEWALS_PER_LEASE = 3
# How often a caller asks again for a value that decodes, before its loader runs uncached.
REPLACING_ROUNDS = 3
_ASK = options_of(want_lease=True, when_loading="return")
_AS_CONFIGURED = options_of(want_lease=True)
_WAIT = options_of(want_lease=True, when_loading="wait")
# A call counts as one error, however many of its requests fail.
_ASKER, _WAITER = CAN_FALL_BACK.uncounted, WAITS_FOR_LOAD.uncounted
_GAVE_UP = pb.Failure(code=2, message="the loader gave its lease back")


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


class Lookup:
    """One call that has a loader, and what has come of its keys so far."""

    def __init__(self, load: Load, decode: Callable[[bytes], Any], timeout: float | None) -> None:
        self.load = load
        self.timeout = timeout
        self._decode = decode
        self.values: Values = {}
        """Those that are still to be decoded."""
        self.found: dict[str, Any] = {}
        self.failures: dict[str, PannierError] = {}
        self.loaded: set[str] = set()
        """The keys whose values came from this call's own loader."""
        self.fallen_back: set[str] = set()
        self.undecodable: dict[str, list[int]] = {}
        """For each key, the CRC-32s of its values that did not decode."""
        self.invalidated: set[str] = set()
        self.has_error = False
        """Whether the sidecar has failed any of its requests or keys."""

    def decode_values(self) -> list[str]:
        """Turns the values into results and failures. Returns the keys that a load may mend."""
        values, self.values, again = self.values, {}, []
        for key, value in values.items():
            self.failures.pop(key, None)
            try:
                if value is not None:
                    self.found[key] = self._decode(value)
            except CodecError as error:
                self.failures[key] = error
                if key not in self.loaded:
                    self.undecodable.setdefault(key, []).append(crc32(value or b""))
                    again.append(key)
        return again

    def fail(self, failures: dict[str, PannierError]) -> None:
        if failures:
            self.failures |= failures
            self.has_error = True


class CacheAside:
    """Gets the values of one namespace's keys, and loads those that the cache lacks."""

    def __init__(self, link: SidecarLink, name: str, reader: Reader) -> None:
        self._link = link
        self._name = name
        self._reader = reader

    async def complete(self, lookup: Lookup, missing: list[str]) -> None:
        """Obtains the keys that the near cache could not answer, and decodes every value."""
        try:
            if missing:
                await self._obtain(lookup, await self._load_private(lookup, missing))
            if undecodable := lookup.decode_values():
                await self._replace(lookup, undecodable)
        finally:
            self._link.counts.errors += lookup.has_error

    async def _replace(self, lookup: Lookup, keys: list[str]) -> None:
        """Finds or loads other values for keys whose values do not decode."""
        if self._name not in self._link.undecodable_in:
            self._link.undecodable_in.add(self._name)
            log.warning("values in %r do not decode, so loaders are to replace them", self._name)
        self._reader.copies.discard(keys)
        keys = await self._load_private(lookup, keys)
        for _ in range(REPLACING_ROUNDS):
            await self._obtain(lookup, keys)
            if not (keys := lookup.decode_values()):
                return
        lookup.values |= (await self._run(lookup, keys)).values()
        lookup.decode_values()

    async def _load_private(self, lookup: Lookup, keys: list[str]) -> list[str]:
        """Loads the keys that the cache must not answer for this caller, and returns the rest."""
        if private := names_of(marked_among(self._name, keys) + reentered_among(self._name, keys)):
            lookup.values |= (await self._run(lookup, private)).values()
        return without(keys, private)

    async def _obtain(self, lookup: Lookup, keys: list[str]) -> None:
        """Gives each key a value or a failure. Once the sidecar is away, it is asked no more."""
        batches: list[Sequence[str]] = [keys] if keys else []
        if len(keys) > 1 and not lookup.fallen_back:
            try:
                limits = await self._link.describe(lookup.timeout, _ASKER)
            except (Unreachable, DeadlineExceeded):
                return await self._load_alone(lookup, keys)
            except PannierError:
                lookup.has_error = True
                raise
            batches = list(split_names(keys, limits))
        for batch in batches:
            await (self._load_alone if lookup.fallen_back else self._obtain_batch)(lookup, batch)
        return None

    async def _obtain_batch(self, lookup: Lookup, keys: Sequence[str]) -> None:
        """For keys that fit one request."""
        # A caller that can fill nothing takes no lease, or such callers would load one at a time.
        is_dirty = bool(joined.get()) and View().is_surely_dirty
        options, deadline = b"" if is_dirty else _ASK, None
        while keys:
            try:
                replies = await self._ask(lookup, keys, options, deadline)
            except (Unreachable, DeadlineExceeded) as error:
                if deadline is not None and isinstance(error, DeadlineExceeded):
                    late = DeadlineExceeded("another caller's load outlasted load_timeout")
                    return lookup.fail(dict.fromkeys(keys, late))
                return await self._load_alone(lookup, keys)
            except (LimitExceeded, Unavailable) as error:
                return lookup.fail(dict.fromkeys(keys, error))
            except PannierError as error:
                if lookup.undecodable and error.status == INVALID_ARGUMENT:
                    return (
                        None  # No loader replaces an origin's values, so the codec's errors stand.
                    )
                lookup.has_error = True
                raise
            self._link.local_loads.forget()
            if leased := {key: reply for key, reply in replies.items() if reply.lease}:
                lookup.values |= await self._load_leased(lookup, leased)
            failed, waiting = {}, []
            for key, reply in replies.items():
                if key in leased:
                    continue
                if (outcome := reply.outcome) in ANSWERED:
                    lookup.values[key] = reply.value if outcome == FOUND else None
                elif outcome == FAILED and not reply.failure.is_stopping:
                    failed[key] = reply
                else:
                    waiting.append(key)
            if lookup.undecodable:
                await self._invalidate_repeats(lookup, [k for k in replies if k not in leased])
            if waiting and is_dirty:
                lookup.values |= (await self._run(lookup, waiting)).values()
                waiting = []
            if waiting:
                options = _AS_CONFIGURED if deadline is None else _WAIT
                deadline = deadline or monotonic() + self._link.load_timeout
            failures: dict[str, PannierError] = {}
            keys = waiting + sort_failures(failed, len(keys), failures)
            lookup.fail(failures)
        return None

    async def _ask(
        self, lookup: Lookup, keys: Sequence[str], options: bytes, deadline: float | None
    ) -> Replies:
        """With a deadline, the request waits for other callers' loads."""

        async def give_back(answer: pb.GetResponse | list[pb.GetResponse]) -> None:
            replies = answer if isinstance(answer, list) else [answer]
            if leases := {k: r.lease for k, r in zip(keys, replies, strict=True) if r.lease}:
                await self._fill(lookup, leases, {})

        timeout, caller = (
            (lookup.timeout, _ASKER) if deadline is None else (time_left(deadline), _WAITER)
        )
        # A waiter's reply may be far off, and must not hold its cancellation up.
        undo = give_back if options is _ASK else None
        if type(key := keys[0]) is TaggedKey:
            options += pb.GetRequest(required_tag=key.required_tag).SerializeToString()
        if lookup.undecodable:
            checksums = {checksum for key in keys for checksum in lookup.undecodable[key]}
            options += pb.GetRequest(undecodable=checksums).SerializeToString()
        if len(keys) == 1:
            return {keys[0]: await self._reader.ask_one(keys[0], options, timeout, caller, undo)}
        replies = await self._reader.ask_many(keys, options, timeout, caller, undo)
        hits = sum(reply.outcome in ANSWERED for reply in replies)
        self._link.counts.sidecar_hits += hits
        return dict(zip(keys, replies, strict=True))

    async def _invalidate_repeats(self, lookup: Lookup, keys: list[str]) -> None:
        """Invalidates, once, the values that came back although they were named, as from 0.2.0."""
        repeats = [
            key
            for key in keys
            if (value := lookup.values.get(key)) is not None
            and crc32(value) in lookup.undecodable[key]
            and key not in lookup.invalidated
        ]
        if repeats:
            lookup.invalidated.update(repeats)
            request = pb.InvalidateRequest(namespace=self._name, keys=repeats).SerializeToString()
            # If it fails, the values come back again, and in the end the loader runs uncached.
            with suppress(PannierError):
                await self._link.call("Invalidate", request, lookup.timeout, _ASKER)

    async def _load_alone(self, lookup: Lookup, keys: Sequence[str]) -> None:
        """Loads keys while the sidecar is away, once for all the callers in this process.

        With no sidecar to check a moment, what an older transaction reads is private too.
        """

        async def load_values(keys: list[str]) -> Values:
            result = await self._run(lookup, keys)
            if result.is_dirty or result.as_of:
                raise _NotSharedError(result.values())
            return result.values()

        count = len(set(keys) - lookup.fallen_back)
        self._link.counts.fallbacks += count
        lookup.fallen_back.update(keys)
        lookup.has_error = True
        values: Values = {}
        if not ((view := View()).is_dirty or view.as_of(self._link.address)):
            deadline = monotonic() + self._link.load_timeout
            try:
                values = await self._link.local_loads.load(self._name, keys, load_values, deadline)
            except _NotSharedError as private:
                values = private.values
        if rest := [key for key in keys if key not in values]:
            values |= (await self._run(lookup, rest)).values()
        lookup.values |= values

    async def _load_leased(self, lookup: Lookup, leased: Replies) -> Values:
        runtime = self._link.runtime
        leases = {key: reply.lease for key, reply in leased.items()}

        async def renew() -> None:
            request = pb.RenewLeasesRequest(namespace=self._name, leases=leases)
            with suppress(PannierError):
                await self._link.call("RenewLeases", request.SerializeToString(), None, _ASKER)

        self._link.clock.note(max(reply.as_of for reply in leased.values()))
        lease_ttl = min(reply.lease_ttl_ms for reply in leased.values()) / 1000
        stop_renewing = runtime.repeat(renew, lease_ttl / RENEWALS_PER_LEASE)
        fills: Fills = {}
        try:
            result = await self._run(lookup, list(leases))
            fills = {} if result.is_dirty else result.fills
        except Exception:
            if any(reply.outcome != FOUND for reply in leased.values()):
                raise
            log.warning("a refresh in %r failed; serving what is cached", self._name, exc_info=True)
            return {key: reply.value for key, reply in leased.items()}
        finally:
            stop_renewing()
            await runtime.shield(self._fill(lookup, leases, fills))
        return result.values()

    async def _run(self, lookup: Lookup, keys: list[str]) -> _LoadResult:
        """Runs a loader, and notes the transactions that it reads. Every load comes here."""
        view, running, count = View(), RunningLoad(self._name, keys), len(keys)
        with view.recording(), running.entered():
            self._link.counts.loads += count
            fills = await lookup.load(keys)
        lookup.loaded.update(keys)
        running.share_terms(fills)
        if as_of := view.as_of(self._link.address):
            age_ms = int(view.age() * 1000) + 1
            for fill in fills.values():
                fill.as_of, fill.as_of_age_ms = as_of, age_ms
        return _LoadResult(fills, view.is_dirty, as_of)

    async def _fill(self, lookup: Lookup, leases: dict[str, bytes], loaded: Fills) -> None:
        """Caches what was loaded, and gives back the leases of keys with no result.

        A failure is only logged and counted, since the caller has its values either way.
        """
        try:
            limits = await self._link.describe(None, _ASKER)
            fills = [pb.FillRequest(key=key, lease=lease) for key, lease in leases.items()]
            too_large, named = TooLarge(self._link, self._name), set()
            for fill in fills:
                fill.MergeFrom(loaded.get(fill.key) or pb.FillRequest(failure=_GAVE_UP))
                size, limit = len(fill.record.value), too_large.limit(limits)
                fits = fill.ByteSize() <= limits.max_message_bytes - ENVELOPE_BYTES
                if size > limit or not fits:
                    too_large.warn(too_large.count(fill.key, size, limit))
                    named.add(fill.key)
                # One that fits is still sent, for the callers that wait for it.
                if not fits:
                    fill.CopyFrom(report_of(fill.key, size, fill.lease))
            if named:
                await too_large.renew_limit(None)
            for part in split_sizes([fill.ByteSize() for fill in fills], limits):
                request = pb.FillManyRequest(namespace=self._name, fills=fills[part])
                reply = await self._link.call("FillMany", request.SerializeToString(), None, _ASKER)
                results = pb.FillManyResponse.FromString(reply).results
                for fill, result in zip(fills[part], results, strict=False):
                    if result.failure.code and fill.key not in named:
                        refusal = result.failure.message
                        log.warning("a load in %r was not cached: %s", self._name, refusal)
                        break
        except PannierError as error:
            lookup.has_error = True
            log.warning("a load in %r was not cached: %s", self._name, error)


def without(keys: list[str], others: list[str]) -> list[str]:
    if not others:
        return keys
    left_out = set(others)
    return [key for key in keys if key not in left_out]
