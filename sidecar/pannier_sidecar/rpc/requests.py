"""Checks requests against the limits, and turns them into the cache's own terms."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Final, Literal

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cache.freshness import MAX_TTL
from pannier_sidecar.cache.lending import Fill
from pannier_sidecar.cache.model import ANY_TAG, CacheError, Code, ReadOptions, Record
from pannier_sidecar.cache.ports import COPIES_ONLY, Invalidation, Token
from pannier_sidecar.config.settings import LimitSettings

MAX_BYTES_PER_CHARACTER: Final = 4
WHEN_LOADING: dict[int, Literal["wait", "stale", "return"] | None] = {
    pb.WHEN_LOADING_UNSPECIFIED: None,
    pb.WHEN_LOADING_WAIT: "wait",
    pb.WHEN_LOADING_STALE: "stale",
    pb.WHEN_LOADING_RETURN: "return",
}


def invalid(message: str) -> CacheError:
    return CacheError(Code.INVALID_ARGUMENT, message)


def past_limit(what: str, name: str, limits: LimitSettings) -> CacheError:
    message = f"{what} is past the limit of {getattr(limits, name)} (limits.{name})"
    if name != "max_value_bytes":
        return invalid(message)
    return CacheError(Code.RESOURCE_EXHAUSTED, f"{message}, which a namespace's {name} replaces")


def check_name(kind: str, name: str, limits: LimitSettings) -> None:
    if not name:
        raise invalid(f"a {kind} is empty")
    most = limits.max_key_bytes
    if len(name) * MAX_BYTES_PER_CHARACTER > most and (size := len(name.encode())) > most:
        raise past_limit(f"a {kind} of {size} bytes", "max_key_bytes", limits)


def check_names(kind: str, names: Iterable[str], limits: LimitSettings) -> None:
    for name in names:
        check_name(kind, name, limits)


def memory_of(request: pb.GetManyRequest | pb.PrewarmRequest) -> int:
    """About what its keys take while it waits: as bytes, as a message and as strings."""
    return 3 * request.ByteSize() + 100 * len(request.keys)


def check_count(count: int, limits: LimitSettings) -> None:
    if count > limits.max_keys_per_call:
        raise past_limit(f"a call with {count} keys", "max_keys_per_call", limits)


def check_keys(keys: Collection[str], limits: LimitSettings) -> None:
    check_count(len(keys), limits)
    check_names("key", keys, limits)


def token_of(text: str) -> Token:
    if (token := Token.match(text)) is None:
        raise invalid("consistency_token is not one that Invalidate or Set returned")
    return token


def options_of(request: pb.GetRequest | pb.GetManyRequest) -> ReadOptions:
    return _options(request.want_lease, request.no_admit, request.when_loading)


@lru_cache
def _options(want_lease: bool, no_admit: bool, when_loading: int) -> ReadOptions:
    if when_loading not in WHEN_LOADING:
        raise invalid(f"when_loading has no value {when_loading}")
    return ReadOptions(want_lease, not no_admit, WHEN_LOADING[when_loading])


def near_hits_of(request: pb.GetManyRequest, keys: Sequence[str]) -> dict[str, int]:
    """Each key's near hits; empty unless the caller wants to reuse the results."""
    if not request.want_reuse or request.no_admit:
        return {}
    if len(request.near_hits) not in (0, len(keys)):
        raise invalid("near_hits must be empty, or have one number for each key")
    return dict(zip_longest(keys, request.near_hits[:], fillvalue=0))  # type: ignore[arg-type]


def record_of(record: pb.CacheRecord, *, is_original: bool = False) -> Record:
    ttl, is_exact = ttl_of(record), is_original or record.exact_ttl
    tags, no_store = tuple(record.tags[:]), record.no_store
    return Record(
        record.value,
        record.version,
        tags,
        ttl,
        None,
        no_store,
        False,
        is_exact,
        is_exact,
        is_original,
    )


def ttl_of(message: pb.CacheRecord | pb.IncrementRequest | pb.TouchRequest) -> float | None:
    if not message.no_expiry:
        return message.ttl_ms / 1000 or None
    if message.ttl_ms:
        raise invalid("give either ttl_ms or no_expiry")
    return MAX_TTL


def fill_of(fill: pb.FillRequest, limits: LimitSettings) -> Fill:
    check_name("key", fill.key, limits)
    if not fill.lease and fill.failure.code != Code.RESOURCE_EXHAUSTED:
        raise invalid("a fill needs the lease that Get returned")
    record: Record | None
    if fill.HasField("record"):
        record = record_of(fill.record)
    elif fill.HasField("absent"):
        record = Record(None, tags=tuple(fill.absent.tags), no_store=fill.absent.no_store)
    elif fill.not_found:
        record = Record(None, tags=(ANY_TAG,))
    elif fill.HasField("failure"):
        record = None
    else:
        raise invalid("a fill needs one of record, absent, not_found and failure")
    return Fill(fill.key, fill.lease, record, fill.as_of, fill.as_of_age_ms / 1000)


def take_out_invalid(request: pb.InvalidateRequest, limits: LimitSettings) -> list[str]:
    """Removes the keys and tags that `check_name` would refuse, and returns them."""
    check_count(len(request.keys) + len(request.tags), limits)
    taken = []
    for names in request.keys, request.tags:
        bad = {name for name in names if not 0 < len(name.encode()) <= limits.max_key_bytes}
        names[:] = [name for name in names if name not in bad]
        taken += sorted(bad)
    for name in taken:
        request.min_versions.pop(name, None)
    return taken


def invalidation_of(request: pb.InvalidateRequest, limits: LimitSettings) -> Invalidation:
    check_count(len(request.keys) + len(request.tags), limits)
    keys, tags = request.keys[:], request.tags[:]
    check_names("key", keys, limits)
    check_names("tag", tags, limits)
    if not (keys or tags or request.all):
        raise invalid("nothing to invalidate: give keys, tags or all")
    min_versions = dict(request.min_versions) if request.min_versions else {}
    if min_versions and not min_versions.keys() <= set(keys):
        raise invalid("min_versions names a key that is not in keys")
    source = "purge" if request.wait_for_fleet else "api"
    invalidation = Invalidation(request.namespace, keys, tags, request.all, source=source)
    invalidation.min_versions = min_versions
    if request.copies_only:
        if tags:
            raise invalid("copies_only goes with keys and all, but not with tags")
        invalidation.spared_from = COPIES_ONLY
    return invalidation
