"""Sets and invalidations as requests: how they are split to fit the sidecar's limits."""

from typing import TypeAlias

from pannier.errors import (
    NOT_FOUND,
    UNAUTHENTICATED,
    UNIMPLEMENTED,
    PannierError,
    Unavailable,
    Unreachable,
    error_of,
)
from pannier.health import Caller
from pannier.link import SidecarLink, split_names, split_sizes
from pannier.too_large import TooLarge
from pannier.v1 import cache_pb2 as pb

SetResults: TypeAlias = dict[str, pb.SetResponse | PannierError]


class Writer:
    """Sends one namespace's changes. What to do about one that fails is its caller's to say."""

    def __init__(self, link: SidecarLink, name: str) -> None:
        self._link = link
        self._name = name
        self.too_large = TooLarge(link, name)

    async def send_sets(
        self, sets: list[pb.SetRequest], replies: SetResults, timeout: float | None, caller: Caller
    ) -> None:
        """Sends Sets in as few requests as fit. If it raises, `replies` has those that ended."""
        link, caller = self._link, caller.uncounted
        link.local_loads.forget()
        try:
            if len(sets) == 1:
                await self._send_set(sets[0], replies, timeout, caller)
            elif sets:
                limits = await link.describe(timeout, caller)
                for part in split_sizes([each.ByteSize() for each in sets], limits):
                    await self._send_set_many(sets[part], replies, timeout, caller)
        except PannierError:
            link.counts.errors += 1
            raise
        for reply in replies.values():
            if isinstance(reply, PannierError):
                link.counts.errors += 1
                break

    async def _send_set_many(
        self, sets: list[pb.SetRequest], replies: SetResults, timeout: float | None, caller: Caller
    ) -> None:
        """Takes Sets that fit one request, or a single one that may fit none."""
        if len(sets) > 1:
            request = pb.SetManyRequest(namespace=self._name, sets=sets).SerializeToString()
            try:
                answer = await self._link.call("SetMany", request, timeout, caller)
            except PannierError as error:
                if error.status != UNIMPLEMENTED:  # A 0.2.0 sidecar takes them one at a time.
                    raise
            else:
                results = pb.SetManyResponse.FromString(answer).results
                for each, reply in zip(sets, results, strict=True):
                    replies[each.key] = reply
                    if reply.failure.code:
                        failure = error_of(reply.failure.code, reply.failure.message)
                        replies[each.key] = await self.too_large.explain(failure, each, timeout)
                return
        for each in sets:
            await self._send_set(each, replies, timeout, caller)

    async def _send_set(
        self, request: pb.SetRequest, replies: SetResults, timeout: float | None, caller: Caller
    ) -> None:
        request.namespace = self._name
        try:
            answer = await self._link.call("Set", request.SerializeToString(), timeout, caller)
        except PannierError as error:
            # With no answer, or a wrong namespace or token, the other keys would fare no better.
            if error.status in (None, NOT_FOUND, UNAUTHENTICATED):
                raise
            replies[request.key] = await self.too_large.explain(error, request, timeout)
        else:
            replies[request.key] = pb.SetResponse.FromString(answer)

    async def send_invalidation(
        self, whole: pb.InvalidateRequest, timeout: float | None, caller: Caller
    ) -> bytes:
        """Sends it in parts that fit, and returns the last part's reply."""
        parts, unrecorded = [whole], None
        if len(whole.keys) + len(whole.tags) > 1:
            parts = _split(whole, await self._link.describe(timeout, caller))
        for part in parts:
            try:
                answer = await self._link.call(
                    "Invalidate", part.SerializeToString(), timeout, caller
                )
            except Unreachable:
                raise
            except Unavailable as error:
                # Without Redis each part still holds on this pod and is retried, so send them all.
                unrecorded, caller = error, caller.uncounted
        if unrecorded is not None:
            raise unrecorded
        return answer


def _split(whole: pb.InvalidateRequest, limits: pb.DescribeResponse) -> list[pb.InvalidateRequest]:
    keys_left, versions, parts = len(whole.keys), whole.min_versions, []
    for names in split_names([*whole.keys, *whole.tags], limits, copies=2 if versions else 1):
        keys, tags = names[:keys_left], names[keys_left:]
        keys_left -= len(keys)
        part = pb.InvalidateRequest(
            namespace=whole.namespace, keys=keys, tags=tags, copies_only=whole.copies_only
        )
        if versions:
            part.min_versions.update({key: versions[key] for key in keys if key in versions})
        parts.append(part)
    # The log is applied in order, so confirming the last part confirms them all.
    parts[-1].all, parts[-1].wait_for_fleet = whole.all, whole.wait_for_fleet
    return parts
