"""Read requests: how they are put, and how their replies fill the near cache."""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from pannier.errors import PannierError, error_of
from pannier.health import NEEDS_ANSWER, Caller
from pannier.io.runtime import Undo
from pannier.link import SidecarLink, split_names
from pannier.near import Copy
from pannier.v1 import cache_pb2 as pb
from pannier.values import Miss, Outcome, Reply, Tier, WhenLoading, checked_name

Replies = dict[str, pb.GetResponse]

FOUND, FAILED = pb.OUTCOME_FOUND, pb.OUTCOME_FAILED
ANSWERED = FOUND, pb.OUTCOME_NOT_FOUND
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


class Reader:
    """Asks the sidecar for one namespace's keys, and keeps the replies in the near cache."""

    def __init__(self, link: SidecarLink, name: str) -> None:
        self.copies = link.near.copies_of(name)
        self._link = link
        self._name = name
        self._named = pb.GetRequest(namespace=name).SerializeToString()

    def take_near(self, keys: list[str], found: dict[str, Any]) -> list[str]:
        """Puts the near cache's values into `found`, and returns the keys that it cannot answer."""
        if not self.copies.by_key:
            return keys
        missing, near_hit = [], self.copies.hit
        for key in keys:
            if (copy := near_hit(key)) is None:
                missing.append(key)
            elif copy.value is not None:
                found[key] = copy.value
        return missing

    async def ask_one(
        self,
        key: str,
        options: bytes,
        timeout: float | None,
        caller: Caller = NEEDS_ANSWER,
        undo: Undo = None,
    ) -> pb.GetResponse:
        link, near = self._link, self._link.near
        if len(encoded := str.encode(checked_name(key))) < len(_KEY_HEADERS):
            request = self._named + _KEY_HEADERS[len(encoded)] + encoded + options
        else:
            request = self._named + pb.GetRequest(key=key).SerializeToString() + options
        if link.description is None and near.max_bytes:
            await link.describe(timeout if timeout is None else min(timeout, link.timeout), caller)
        if not near.is_on:
            reply = await link.call("Get", request, timeout, caller, undo)
        else:
            request += _WANT_REUSE
            if (hits := self.copies.take_hits(key)) or self.copies.dropped_hits:
                others = self.copies.take_dropped_hits()
                request += pb.GetRequest(near_hits=hits, other_near_hits=others).SerializeToString()
            sent_at = monotonic()
            reply = await link.call("Get", request, timeout, caller, undo)
            near.keep(self.copies, key, reply, sent_at)
        if reply.outcome in ANSWERED:
            link.counts.sidecar_hits += 1
        return reply

    async def ask_many(
        self,
        keys: Sequence[str],
        options: bytes,
        timeout: float | None,
        caller: Caller = NEEDS_ANSWER,
        undo: Undo = None,
    ) -> Sequence[pb.GetResponse]:
        """Asks for keys that fit one request. The caller counts the hits."""
        link, near = self._link, self._link.near
        request = pb.GetManyRequest(namespace=self._name, keys=keys)
        if near.is_on:
            request.want_reuse = True
            request.near_hits.extend(map(self.copies.take_hits, keys))
            request.other_near_hits = self.copies.take_dropped_hits()
        sent_at = monotonic()
        message = request.SerializeToString() + options
        replies = await link.call("GetMany", message, timeout, caller, undo)
        if near.is_on:
            for key, reply in zip(keys, replies, strict=True):
                near.keep(self.copies, key, reply, sent_at)
        return replies

    async def ask_all(
        self,
        keys: Sequence[str],
        options: bytes,
        timeout: float | None,
        take: Callable[[Sequence[str], Sequence[pb.GetResponse]], Replies],
        caller: Caller = NEEDS_ANSWER,
    ) -> dict[str, PannierError]:
        """Asks for any number of keys, and returns the failures.

        `take` gets each request's keys and replies, and returns the replies that have no value.
        """
        failures: dict[str, PannierError] = {}
        for batch in split_names(keys, await self._link.describe(timeout, caller)) if keys else ():
            while batch:
                rest = take(batch, await self.ask_many(batch, options, timeout, caller))
                hits = len(batch) - sum(reply.outcome not in ANSWERED for reply in rest.values())
                self._link.counts.sidecar_hits += hits
                failed = {key: reply for key, reply in rest.items() if reply.outcome == FAILED}
                batch = sort_failures(failed, len(batch), failures)
        if failures:
            self._link.counts.errors += 1
        return failures


def reply_of(reply: pb.GetResponse) -> Reply[bytes]:
    if reply.outcome == pb.OUTCOME_MISS:
        return Miss(None, "miss", None, False, 0).at(reply.as_of, unsure=reply.unsure)
    value = reply.value if reply.outcome == FOUND else None
    return Reply(
        value, _OUTCOMES[reply.outcome], _TIERS.get(reply.tier), reply.stale, reply.version
    )


def reply_of_copy(copy: Copy) -> Reply[bytes]:
    outcome: Outcome = "not_found" if copy.value is None else "found"
    return Reply(copy.value, outcome, "near", False, copy.version)
