"""Values that are too large to cache. Each is counted, and its key is named here and in `top`."""

import logging
from contextlib import suppress
from time import monotonic

from pannier.errors import LimitExceeded, PannierError
from pannier.health import HOUSEKEEPING
from pannier.link import SidecarLink
from pannier.v1 import cache_pb2 as pb

log = logging.getLogger("pannier")

WARN_EVERY_SECONDS = 10
_FAILURE = pb.Failure(code=8, message="the value is too large to send")


def report_of(key: str, size: int, lease: bytes = b"") -> pb.FillRequest:
    """Tells the sidecar of a value that it never sees."""
    return pb.FillRequest(key=key, lease=lease, failure=_FAILURE, value_bytes=size)


class TooLarge:
    """One namespace's values that are too large."""

    def __init__(self, link: SidecarLink, namespace: str) -> None:
        self._link = link
        self._namespace = namespace

    def limit(self, limits: pb.DescribeResponse) -> int:
        return limits.max_value_bytes.get(self._namespace) or limits.max_message_bytes

    async def renew_limit(self, timeout: float | None) -> None:
        """Asks for the limit again. A reload may have raised it, and leaves the connection open."""
        with suppress(PannierError):
            await self._link.describe(timeout, HOUSEKEEPING, anew=True)

    def count(self, key: str, size: int, limit: int) -> LimitExceeded:
        """Counts one, and returns an error that names it."""
        self._link.counts.too_large += 1
        return LimitExceeded(
            f"the value of {key!r} in {self._namespace!r} is too large: "
            f"it has {size} bytes, and max_value_bytes is {limit}"
        )

    def warn(self, error: LimitExceeded) -> None:
        """For a call that raises nothing."""
        warn_at = self._link.warn_of_size_at
        if (now := monotonic()) >= warn_at.get(self._namespace, 0):
            warn_at[self._namespace] = now + WARN_EVERY_SECONDS
            log.warning("not cached: %s", error)

    async def report(self, key: str, size: int, timeout: float | None) -> None:
        report = report_of(key, size)
        report.namespace = self._namespace
        with suppress(PannierError):
            await self._link.call("Fill", report.SerializeToString(), timeout, HOUSEKEEPING)

    async def explain(
        self, error: PannierError, request: pb.SetRequest | pb.AddRequest, timeout: float | None
    ) -> PannierError:
        """The error for a write that has failed. If that was for its size, it names the key."""
        if not isinstance(error, LimitExceeded):
            return error
        try:
            limits = await self._link.describe(timeout, HOUSEKEEPING)
        except PannierError:
            return error
        if (size := len(request.record.value)) <= (limit := self.limit(limits)):
            return error
        if request.ByteSize() > limits.max_message_bytes:
            await self.report(request.key, size, timeout)  # It was refused unread.
        named = self.count(request.key, size, limit)
        await self.renew_limit(timeout)
        named.status = error.status
        return named
