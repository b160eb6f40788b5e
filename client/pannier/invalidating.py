"""The invalidations of one namespace. One that does not get through is kept: see link.py."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from pannier.backlog import NOT_KEPT, Entry
from pannier.errors import InvalidRequest, LimitExceeded, PannierError, Unavailable, Unreachable
from pannier.link import split_names
from pannier.reading import Reading
from pannier.v1 import cache_pb2 as pb
from pannier.values import CallKey, Receipt, names_of

T = TypeVar("T")


class Invalidating(Reading[T]):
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

    async def _send_or_keep(self, request: pb.InvalidateRequest, timeout: float | None) -> Receipt:
        self._link.local_loads.forget()
        resender = self._link.resender
        reconnects = resender.backlog.reconnects
        try:
            answer = await self._send_in_parts(request, timeout)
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

    async def _change(self, method: str, request: pb.SetRequest, timeout: float | None) -> bytes:
        """Sends a Set. If a writer's gets no answer, its key may hold an old copy."""
        self._link.local_loads.forget()
        try:
            return await self._link.call(method, request.SerializeToString(), timeout)
        except (InvalidRequest, LimitExceeded):
            raise
        except BaseException:
            if request.from_writer or not request.as_of:
                self._invalidate_later(request.key, copies_only=True)
            raise

    def _invalidate_later(self, key: str, *, copies_only: bool) -> None:
        self._keep(pb.InvalidateRequest(namespace=self.name, keys=[key], copies_only=copies_only))

    def _keep(self, request: pb.InvalidateRequest) -> tuple[list[Entry], bool]:
        return self._link.resender.keep(self._link, request)

    async def _send_in_parts(self, whole: pb.InvalidateRequest, timeout: float | None) -> bytes:
        parts, unrecorded = [whole], None
        if len(whole.keys) + len(whole.tags) > 1:
            parts = _split(whole, await self._link.describe(timeout))
        for part in parts:
            try:
                answer = await self._link.call("Invalidate", part.SerializeToString(), timeout)
            except Unreachable:
                raise
            except Unavailable as error:
                # Without Redis each part still holds on this pod and is retried, so send them all.
                unrecorded = error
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
