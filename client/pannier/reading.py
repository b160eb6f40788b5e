"""Reads of one namespace: the near cache, then the sidecar."""

from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any, Generic, TypeVar

from pannier.codecs import BYTES, Codec
from pannier.errors import CodecError, PannierError, PartialResult, error_of
from pannier.io.runtime import Undo
from pannier.link import SidecarLink, split_names
from pannier.near import Copy
from pannier.v1 import cache_pb2 as pb
from pannier.values import Miss, Outcome, Reply, Tier, WhenLoading, checked_name, names_of

T = TypeVar("T")
Replies = dict[str, pb.GetResponse]

FOUND, FAILED = pb.OUTCOME_FOUND, pb.OUTCOME_FAILED
_OUTCOMES: dict[int, Outcome] = {
    pb.OUTCOME_FOUND: "found",
    pb.OUTCOME_NOT_FOUND: "not_found",
    pb.OUTCOME_MISS: "miss",
    pb.OUTCOME_LOADING: "loading",
}
_TIERS: dict[int, Tier] = {pb.TIER_L1: "l1", pb.TIER_L2: "l2", pb.TIER_ORIGIN: "origin"}
_WHEN_LOADING = {
    None: pb.WHEN_LOADING_UNSPECIFIED,
    "wait": pb.WHEN_LOADING_WAIT,
    "stale": pb.WHEN_LOADING_STALE,
    "return": pb.WHEN_LOADING_RETURN,
}
# Joined protobuf messages merge. A short key's field is its tag, its length and its text.
_KEY_HEADERS = [bytes([pb.GetRequest.KEY_FIELD_NUMBER << 3 | 2, size]) for size in range(128)]
_WANT_REUSE = pb.GetRequest(want_reuse=True).SerializeToString()


def options_of(
    *,
    want_lease: bool = False,
    consistency_token: str = "",
    no_admit: bool = False,
    when_loading: WhenLoading | None = None,
) -> bytes:
    """Fields to append to a GetRequest or a GetManyRequest, which number them alike."""
    if when_loading not in _WHEN_LOADING:
        raise ValueError(f'when_loading is "wait", "stale" or "return", not {when_loading!r}')
    return pb.GetRequest(
        want_lease=want_lease,
        consistency_token=consistency_token,
        no_admit=no_admit,
        when_loading=_WHEN_LOADING[when_loading],
    ).SerializeToString()


def sort_failures(failed: Replies, asked: int, failures: dict[str, PannierError]) -> list[str]:
    """Returns the keys that only did not fit among the others, and notes the rest as failures."""
    again = [key for key, reply in failed.items() if reply.failure.did_not_fit]
    if len(again) == asked:
        again = []
    for key in failed.keys() - again:
        failures[key] = error_of(failed[key].failure.code, failed[key].failure.message)
    return again


class Reading(Generic[T]):
    def __init__(self, link: SidecarLink, name: str, codec: Codec[T]) -> None:
        self.name = name
        self.codec = codec
        self._link = link
        self._named = pb.GetRequest(namespace=name).SerializeToString()
        self._copies = link.near.copies_of(name)
        self._near_hit = self._copies.hit
        self._is_raw = codec is BYTES

    async def _get(self, key: str, timeout: float | None) -> T | None:
        """A plain read that the near cache could not answer."""
        reply = await self._ask_one(key, b"", timeout)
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
            return self._decode_reply(_reply_of_copy(copy))
        return self._decode_reply(_reply_of(await self._ask_one(key, options, timeout)))

    async def _get_many(
        self, keys: Iterable[str], *, consistency_token: str = "", timeout: float | None = None
    ) -> dict[str, T]:
        """The keys that were found. If any key fails, PartialResult has the rest."""
        found: dict[str, Any] = {}
        if consistency_token:
            missing, options = names_of(keys), options_of(consistency_token=consistency_token)
        else:
            missing, options = self._take_near(names_of(keys), found), b""

        def take(keys: Sequence[str], replies: Sequence[pb.GetResponse]) -> Replies:
            failed = {}
            for key, reply in zip(keys, replies, strict=True):
                if (value := reply.value) or reply.outcome == FOUND:
                    found[key] = value
                elif reply.outcome == FAILED:
                    failed[key] = reply
            return failed

        return self._decode_all(found, await self._ask_all(missing, options, timeout, take))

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
            raw = {key: _reply_of_copy(copy) for key in keys if (copy := self._near_hit(key))}

        def take(keys: Sequence[str], replies: Sequence[pb.GetResponse]) -> Replies:
            answers = dict(zip(keys, replies, strict=True))
            failed = {key: reply for key, reply in answers.items() if reply.outcome == FAILED}
            raw.update((key, _reply_of(answers[key])) for key in keys if key not in failed)
            return failed

        failures = await self._ask_all([k for k in keys if k not in raw], options, timeout, take)
        return _decode_each(raw, self._decode_reply, failures)

    def _take_near(self, keys: list[str], found: dict[str, bytes]) -> list[str]:
        """Returns the keys that the near cache cannot answer."""
        if not self._copies.by_key:
            return keys
        missing = []
        for key in keys:
            if (copy := self._near_hit(key)) is None:
                missing.append(key)
            elif copy.value is not None:
                found[key] = copy.value
        return missing

    async def _ask_one(
        self, key: str, options: bytes, timeout: float | None, undo: Undo = None
    ) -> pb.GetResponse:
        link, near = self._link, self._link.near
        if len(encoded := str.encode(checked_name(key))) < len(_KEY_HEADERS):
            request = self._named + _KEY_HEADERS[len(encoded)] + encoded + options
        else:
            request = self._named + pb.GetRequest(key=key).SerializeToString() + options
        if link.description is None and near.max_bytes:
            await link.describe(timeout if timeout is None else min(timeout, link.timeout))
        if not near.is_on:
            return await link.call("Get", request, timeout, undo)
        request += _WANT_REUSE
        if (hits := self._copies.take_hits(key)) or self._copies.dropped_hits:
            others = self._copies.take_dropped_hits()
            request += pb.GetRequest(near_hits=hits, other_near_hits=others).SerializeToString()
        sent_at = monotonic()
        reply = await link.call("Get", request, timeout, undo)
        near.keep(self._copies, key, reply, sent_at)
        return reply

    async def _ask_many(
        self, keys: Sequence[str], options: bytes, timeout: float | None, undo: Undo = None
    ) -> Sequence[pb.GetResponse]:
        """One request, for keys that fit one."""
        link, near = self._link, self._link.near
        request = pb.GetManyRequest(namespace=self.name, keys=keys)
        if near.is_on:
            request.want_reuse = True
            request.near_hits.extend(map(self._copies.take_hits, keys))
            request.other_near_hits = self._copies.take_dropped_hits()
        sent_at = monotonic()
        asking = link.call("GetMany", request.SerializeToString() + options, timeout, undo)
        replies = pb.GetManyResponse.FromString(await asking).results[:]
        if near.is_on:
            for key, reply in zip(keys, replies, strict=True):
                near.keep(self._copies, key, reply, sent_at)
        return replies

    async def _ask_all(
        self,
        keys: Sequence[str],
        options: bytes,
        timeout: float | None,
        take: Callable[[Sequence[str], Sequence[pb.GetResponse]], Replies],
    ) -> dict[str, PannierError]:
        """`take` gets each request's keys and replies, and returns the replies that failed."""
        failures: dict[str, PannierError] = {}
        for batch in split_names(keys, await self._link.describe(timeout)) if keys else ():
            while batch:
                failed = take(batch, await self._ask_many(batch, options, timeout))
                batch = sort_failures(failed, len(batch), failures)
        return failures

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


def _reply_of(reply: pb.GetResponse) -> Reply[bytes]:
    if reply.outcome == pb.OUTCOME_MISS:
        return Miss(None, "miss", None, False, 0).at(reply.as_of, unsure=reply.unsure)
    value = reply.value if reply.outcome == FOUND else None
    return Reply(
        value, _OUTCOMES[reply.outcome], _TIERS.get(reply.tier), reply.stale, reply.version
    )


def _reply_of_copy(copy: Copy) -> Reply[bytes]:
    outcome: Outcome = "not_found" if copy.value is None else "found"
    return Reply(copy.value, outcome, "near", False, copy.version)
