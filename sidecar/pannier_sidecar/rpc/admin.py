"""AdminService: what `pannier inspect`, `keys`, `fleet` and `top` ask. No answer holds a value."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import blake2s
from typing import cast

from pannier.v1 import admin_pb2 as pb
from pannier.v1 import cache_pb2
from pannier_sidecar.cache import provenance
from pannier_sidecar.cache.absences import Invalidated, Refusal
from pannier_sidecar.cache.flight import Stage
from pannier_sidecar.cache.model import ANY_TAG, NEVER, CacheError, Code, Entry
from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.cache.read import Reader
from pannier_sidecar.cache.stats import DURATION_BOUNDS
from pannier_sidecar.cache.store import Store, is_ruled_out
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.inspection import KeyFacts, inspect_key, measure_members
from pannier_sidecar.fleet.server_stats import ServerFacts, ServerStats
from pannier_sidecar.redis_proxy.copies import Copies
from pannier_sidecar.rpc import key_stats, requests
from pannier_sidecar.rpc.finding import Search
from pannier_sidecar.rpc.servicer import servicer_methods
from pannier_sidecar.rpc.transport import PREFIX_BYTES, Server
from pannier_sidecar.workers.runtime import NamespaceRuntime

MAX_HOT_KEYS = 100
MAX_PREFIXES = 100
# A listing works for this long, and then hits get their turn.
LISTING_SECONDS_PER_TURN = 0.001
LISTING_PAGE_BYTES = 32 << 10
# An older note would more often mislead than explain: the key may have been cached since.
MAX_AGE_SECONDS = 3600
_CAUSES: dict[Refusal, "pb.Cause.ValueType"] = {
    "max_value_bytes": pb.CAUSE_TOO_LARGE,
    "max_tags_per_record": pb.CAUSE_TOO_MANY_TAGS,
    "max_key_bytes": pb.CAUSE_TAG_TOO_LONG,
    "no_store": pb.CAUSE_NO_STORE,
    "zero_ttl": pb.CAUSE_ZERO_TTL,
    "below_min_version": pb.CAUSE_BELOW_MIN_VERSION,
    "invalidated": pb.CAUSE_CHANGED_SINCE_READ,
    "held_off": pb.CAUSE_SET_HELD_OFF,
    "deleted_since_miss": pb.CAUSE_DELETED_SINCE_MISS,
    "load_failed": pb.CAUSE_LOAD_FAILED,
    "redis_full": pb.CAUSE_REFUSED_BY_FULL_REDIS,
}


class AdminServicer:
    def __init__(
        self,
        cache: Cache,
        runtimes: Mapping[str, NamespaceRuntime],
        redis: RedisFleet | None,
        server_stats: ServerStats | None,
        member: str,
        proxy: Copies | None,
    ) -> None:
        self._cache = cache
        self._context = cache.context
        self._runtimes = runtimes
        self._redis = redis
        self._member = member
        self._proxy = proxy
        self._server_stats = server_stats
        self._searching = asyncio.Lock()

    def add_to(self, server: Server) -> None:
        service = pb.DESCRIPTOR.services_by_name["AdminService"]
        server.add_service(service.full_name, servicer_methods(service, self))

    async def Inspect(self, request: pb.InspectRequest) -> pb.InspectResponse:
        key = request.key
        namespace = self._cache.namespace(request.namespace)
        requests.check_names("key", (key,), self._context.limits)
        reply = pb.InspectResponse(member=self._member, has_redis=self._redis is not None)
        facts, server = KeyFacts(), None
        if self._redis is not None:
            try:
                facts = await inspect_key(self._redis, namespace.store, key)
            except Unavailable as failure:
                reply.redis_error = failure.message
            if facts.entry is None and self._server_stats is not None:
                name = self._redis.topology.keys.values(namespace.store.name) + key
                with suppress(Unavailable):
                    server = await self._server_stats.read_holder(name)
        facts.names_by_tag.setdefault(provenance.tag_of_member(self._member), [self._member])
        store, now = namespace.store, self._context.clock()
        reply.trusted = now < self._context.trust.until
        reply.min_version = max(facts.min_version, store.versions.required.get(key, 0, now))
        _describe_copies(reply, store, key, facts, now)
        _describe_lease(reply, namespace.reader, key, facts, now)
        # A copy that is due for a recheck is served only if Redis still has it.
        if reply.l1.state != pb.COPY_STATE_FRESH and reply.l2.state != pb.COPY_STATE_FRESH:
            copies = [copy for copy in (store.table.peek(key), facts.entry) if copy is not None]
            reply.reasons.extend(reasons_for(store, key, copies, server, now))
        elif server is not None:
            reply.reasons.extend(_shortages(server, now))
        for reason in reply.reasons:
            if reason.source and not reason.member:
                reason.member = self._member
        return reply

    async def FindKeys(self, request: pb.FindKeysRequest) -> pb.FindKeysResponse:
        store = self._cache.namespace(request.namespace).store
        requests.check_names("suffix", (request.suffix,), self._context.limits)
        # Searches take turns, and the wait counts against their time, so many cost as one.
        search = Search(store, request.suffix)
        async with self._searching:
            return await search.run(self._redis)

    async def ListCachedKeys(
        self, request: pb.ListCachedKeysRequest
    ) -> AsyncIterator[pb.ListCachedKeysResponse]:
        tag, clock = request.tag, self._context.clock
        store = self._cache.namespace(request.namespace).store
        requests.check_names("tag", [tag] * request.HasField("tag"), self._context.limits)
        page, page_bytes = pb.ListCachedKeysResponse(), 0
        pause_at = clock() + LISTING_SECONDS_PER_TURN
        for row in store.table.scan(request.prefix):
            now = clock()
            if row and (not tag or tag in row[1].tags) and not store.marks.kills(row[1]):
                key, entry, weight = row
                page_bytes += page.keys.add(
                    key=key,
                    found=entry.found,
                    memory_bytes=weight,
                    tags=[each for each in entry.tags if each != ANY_TAG],
                    fresh_seconds=entry.fresh_until - now,
                ).ByteSize()
            if now >= pause_at or page_bytes >= LISTING_PAGE_BYTES:
                if page_bytes:
                    yield page
                    page, page_bytes = pb.ListCachedKeysResponse(), 0
                await asyncio.sleep(0)
                pause_at = clock() + LISTING_SECONDS_PER_TURN
        if page_bytes:
            yield page

    async def ListMembers(self, request: pb.ListMembersRequest) -> pb.ListMembersResponse:
        reply = pb.ListMembersResponse(member=self._member, has_redis=self._redis is not None)
        if self._redis is None:
            reply.members.add(name=self._member, lag_seconds=0)
            return reply
        reply.region = self._redis.settings.region or ""
        try:
            for name, lag, trust_left in await measure_members(self._redis):
                reply.members.add(name=name, lag_seconds=lag, trust_seconds=trust_left)
        except Unavailable as failure:
            raise CacheError(Code.UNAVAILABLE, failure.message) from None
        return reply

    async def GetStats(self, request: pb.GetStatsRequest) -> pb.GetStatsResponse:
        if request.hot_keys > MAX_HOT_KEYS:
            raise requests.invalid(f"hot_keys is past the limit of {MAX_HOT_KEYS}")
        if request.prefixes > MAX_PREFIXES:
            raise requests.invalid(f"prefixes is past the limit of {MAX_PREFIXES}")
        context, now = self._context, self._context.clock()
        reply = pb.GetStatsResponse(
            member=self._member,
            clock_seconds=now,
            trusted=now < context.trust.until,
            l1_bytes=context.l1.used_bytes,
            l1_max_bytes=context.l1.max_bytes,
            bound_seconds=DURATION_BOUNDS,
            redis_proxy=_proxy_stats(self._proxy, now) if self._proxy else None,
            namespaces={
                name: _stats(its, request.hot_keys) for name, its in self._runtimes.items()
            },
        )
        if request.prefixes:
            # A reload may change the namespaces meanwhile.
            for name, runtime in list(self._runtimes.items()):
                rows = await key_stats.by_prefix(runtime.namespace.store, request.prefixes)
                reply.namespaces[name].prefixes.extend(rows)
        return reply


def _proxy_stats(copies: Copies, now: float) -> pb.RedisProxyStats:
    return pb.RedisProxyStats(
        trusted=now < copies.trusted_until,
        is_upper_bound=copies.forecast.is_upper_bound,
        prefixes=[pb.PrefixStats(**row._asdict()) for row in copies.forecast.busiest()],
    )


def _stats(runtime: NamespaceRuntime, hot_keys: int) -> pb.NamespaceStats:
    store = runtime.namespace.store
    return pb.NamespaceStats(
        reads={
            tier: pb.ReadTimes(counts=its.counts)
            for tier, its in runtime.namespace.durations().items()
        },
        invalidations=store.stats.invalidations.total(),
        near_hits=store.stats.near_hits,
        entries=len(store.table),
        hot_keys=map(key_stats.shown, store.table.hottest(hot_keys) if hot_keys else ()),
        mismatched_keys=map(key_stats.shown, runtime.audit.recent_keys),
        too_large=store.stats.not_cached["max_value_bytes"],
        too_large_values=key_stats.too_large(store),
        max_value_bytes=store.limits.max_value_bytes,
    )


def _describe_copies(
    reply: pb.InspectResponse, store: Store, key: str, facts: KeyFacts, now: float
) -> None:
    trust, in_redis = store.trust, facts.entry
    if in_redis is not None:
        reply.l2.CopyFrom(_copy(store, in_redis, facts, now))
    if (entry := store.table.peek(key)) is None:
        return
    if in_redis is not None and in_redis.load_id == entry.load_id:
        reply.l2.loaded_here = entry.loaded_at > NEVER
    reply.l1.CopyFrom(_copy(store, entry, facts, now))
    if reply.l1.state == pb.COPY_STATE_FRESH and now >= trust.confirmed_until(entry):
        reply.l1.state = pb.COPY_STATE_UNCONFIRMED
    elif reply.l1.state == pb.COPY_STATE_FRESH and now >= entry.recheck_at:
        reply.l1.state = pb.COPY_STATE_DUE_FOR_RECHECK


def _copy(store: Store, entry: Entry, facts: KeyFacts, now: float) -> pb.CachedCopy:
    hit = cache_pb2.GetResponse.FromString(entry.reply[PREFIX_BYTES:])
    state = pb.COPY_STATE_FRESH if now < entry.fresh_until else pb.COPY_STATE_EXPIRED
    kind, tag = provenance.kind_of(entry.load_id), provenance.tag_of(entry.load_id)
    began_at = max(entry.loaded_at, entry.dated_at)
    age = max(now - began_at, 0) if began_at > NEVER else None
    # A counter keeps the age of its first value, if any.
    stored = None if age is None or kind == provenance.INCREMENT else age - entry.load_seconds
    return pb.CachedCopy(
        state=pb.COPY_STATE_INVALIDATED if store.marks.kills(entry) else state,
        found=entry.found,
        value_bytes=len(hit.value),
        version=hit.version,
        tags=entry.tags,
        load_id=_name_of(entry.load_id),
        age_seconds=age,
        fresh_seconds=entry.fresh_until - now,
        load_seconds=entry.load_seconds,
        loaded_here=entry.loaded_at > NEVER,
        stored_by=cast("pb.StoredBy.ValueType", kind if kind in pb.StoredBy.values() else 0),
        stored_on=() if tag is None else facts.names_by_tag.get(tag, ()),
        stored_seconds=None if stored is None else max(stored, 0),
    )


def _describe_lease(
    reply: pb.InspectResponse, reader: Reader, key: str, facts: KeyFacts, now: float
) -> None:
    flight, lease = reader.current.get(key), reply.lease
    if facts.lease is not None:
        load_id, lease.age_seconds, lease.remaining_seconds, lease.waiting_sidecars = facts.lease
        lease.load_id = _name_of(load_id)
    if flight is None:
        return
    reply.waiting_calls = len(flight.calls)
    if (attempt := flight.attempt) is None:
        return
    if facts.lease is None:
        lease.load_id, lease.age_seconds = _name_of(attempt.load_id), now - attempt.began_at
    if lease.load_id == _name_of(attempt.load_id):
        lease.held_here, lease.lent = True, flight.stage is Stage.LENT


def _name_of(load_id: int) -> str:
    """Tells loads apart. The whole ID is the lease, with which a reader could fill the key."""
    return blake2s(str(load_id).encode(), digest_size=4).hexdigest()


def reasons_for(
    store: Store, key: str, copies: Sequence[Entry], server: ServerFacts | None, now: float
) -> list[pb.Reason]:
    """Says why a key is absent, from the notes, the hold-offs and any copy that has ended.

    What holds at present, and then what has happened, newest first.
    """
    # What happened before the key was last stored is not why it has gone.
    max_age = min(MAX_AGE_SECONDS, now - store.absences.stored_at(key))
    past = [each for each in _past(store, key, copies, now) if each.age_seconds <= max_age]
    if server is not None:
        past += _shortages(server, now)
    # That Redis refused this very key says more than what it did to others.
    past.sort(key=lambda each: (each.cause != pb.CAUSE_REFUSED_BY_FULL_REDIS, each.age_seconds))
    tags = [*store.tags_of(key), *(reason.tag for reason in past if reason.tag)]
    present = []
    if store.screens_keys and is_ruled_out(store, key, now):
        present.append(pb.Reason(cause=pb.CAUSE_RULED_OUT))
    if (until := store.recent.held_until(key, tags, now)) > now:
        present.append(pb.Reason(cause=pb.CAUSE_HELD_OFF, remaining_seconds=until - now))
    return present + past


def _shortages(server: ServerFacts, now: float) -> Iterator[pb.Reason]:
    """What the key's server has done for want of memory, lately or while it is still full."""
    memory = server.memory
    detail = f"{memory.server} {memory.describe()}"
    for cause, count, seen_at in (
        (pb.CAUSE_REDIS_EVICTS, memory.evicted, server.evicted_at),
        (pb.CAUSE_REDIS_REFUSES, memory.refused or memory.takes_no_writes, server.refused_at),
    ):
        if now - seen_at < MAX_AGE_SECONDS:
            yield pb.Reason(cause=cause, age_seconds=now - seen_at, detail=detail)
        elif count and memory.is_full:
            yield pb.Reason(cause=cause, detail=detail)


def _past(store: Store, key: str, copies: Sequence[Entry], now: float) -> Iterator[pb.Reason]:
    absences = store.absences
    # An invalidation from before a copy was loaded is not why that copy has ended.
    since = max((copy.position for copy in copies), default=0)
    tags = [*store.tags_of(key), *(tag for copy in copies for tag in copy.tags)]

    def reason(cause: "pb.Cause.ValueType", note: Invalidated | None) -> Iterator[pb.Reason]:
        if note is not None and note.position > since:
            yield pb.Reason(
                cause=cause,
                age_seconds=now - note.at,
                tag=note.tag or "",
                source=note.source,
                member=note.member,
            )

    of_key, of_tags = absences.of_key(key), absences.of_tags(tags, since)
    if of_key is not None and of_key.tag is not None:
        of_key, of_tags = None, max(of_key, of_tags or of_key, key=lambda note: note.at)
    yield from reason(pb.CAUSE_KEY_INVALIDATED, of_key)
    yield from reason(pb.CAUSE_TAG_INVALIDATED, of_tags)
    yield from reason(pb.CAUSE_ALL_INVALIDATED, absences.everything)
    if (refusal := absences.refusal_of(key)) is not None:
        age = now - refusal.at
        yield pb.Reason(cause=_CAUSES[refusal.reason], age_seconds=age, detail=refusal.detail)
    # A Set that was refused here is already explained.
    if (of_set := absences.of_set(key)) and not (refusal and refusal.at >= of_set.at):
        yield from reason(pb.CAUSE_WRITTEN, of_set)
