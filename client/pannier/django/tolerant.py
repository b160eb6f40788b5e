"""A namespace that a page can render without: its failures are logged, and its waits are short.

Only a mistake of the caller's, or in the settings, is raised.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from pannier.codecs import BYTES
from pannier.errors import DeadlineExceeded, InvalidRequest, LimitExceeded, PannierError
from pannier.link import SidecarLink
from pannier.loading import TOO_LARGE, Loading
from pannier.v1 import cache_pb2 as pb

log = logging.getLogger("pannier")

# A page makes many calls, and must not wait for a frozen sidecar in each. So after a call has
# timed out, the next ones are this impatient, for this long or until a read is answered.
IMPATIENT_TIMEOUT_SECONDS = 0.05
IMPATIENT_SECONDS = 5
WARN_EVERY_SECONDS = 10
# The fleet confirms within milliseconds. A silent member would hold a request up for seconds.
FLEET_WAIT_SECONDS = 0.25
# It is in the keys of both of Django's session engines that use the cache.
SESSION = "django.contrib.sessions.cache"
# The log is applied in order, so a purge of any key confirms the changes before it.
_BARRIER_KEY = "pannier.django.barrier"


class Tolerant(Loading[bytes]):
    def __init__(self, link: SidecarLink, name: str, wait_for_fleet: bool | None) -> None:
        super().__init__(link, name, BYTES)
        self._wait_for_fleet = wait_for_fleet
        """None waits only for sessions and `clear`."""
        self._impatient_until = 0.0
        self._warn_again_at: dict[type, float] = {}

    async def remove(self, keys: Sequence[str]) -> None:
        if await self._invalidate_or_keep(keys):
            await self._confirm(*keys)

    async def remove_copy(self, key: str) -> None:
        """For a key that is only in doubt. If it holds an original, that stays."""
        try:
            await self._invalidate_copies([key], timeout=self._timeout())
        except PannierError as error:
            self._survive(error)
        else:
            await self._confirm(key)

    def warn(self, error: PannierError) -> None:
        if (now := monotonic()) >= self._warn_again_at.get(type(error), 0):
            self._warn_again_at[type(error)] = now + WARN_EVERY_SECONDS
            log.warning("a call to the cache %r failed: %s", self.name, error)

    async def _invalidate_or_keep(self, keys: Sequence[str], all: bool = False) -> bool:
        try:
            await self._invalidate(keys, all=all, timeout=self._timeout())
        except PannierError as error:
            self._survive(error)
            return False
        return True

    async def _confirm(self, *keys: str) -> None:
        """A user's next request may go to another pod, and must find the session as it is."""
        if self._wait_for_fleet or (
            self._wait_for_fleet is None and any(SESSION in key for key in keys)
        ):
            await self._wait_for_others()

    async def _wait_for_others(self) -> None:
        purge = pb.InvalidateRequest(namespace=self.name, keys=[_BARRIER_KEY], wait_for_fleet=True)
        with suppress(PannierError):
            await self._link.call("Invalidate", purge.SerializeToString(), FLEET_WAIT_SECONDS)

    async def _check_size(self, key: str, value: bytes) -> None:
        """Saves sending megabytes that would be refused. The sidecar is told, for `inspect`."""
        description = self._link.description
        most = description.max_value_bytes.get(self.name) if description else None
        if most and len(value) > most:
            report = pb.FillRequest(namespace=self.name, key=key, failure=TOO_LARGE)
            with suppress(PannierError):
                await self._link.call("Fill", report.SerializeToString(), IMPATIENT_TIMEOUT_SECONDS)
            raise LimitExceeded(f"a value of {len(value)} bytes is past max_value_bytes, {most}")

    def _timeout(self) -> float | None:
        if self._impatient_until and monotonic() < self._impatient_until:
            return IMPATIENT_TIMEOUT_SECONDS
        return None

    def _survive(self, error: PannierError) -> None:
        if isinstance(error, InvalidRequest):
            raise error
        if isinstance(error, DeadlineExceeded) and self._timeout() is None:
            self._impatient_until = monotonic() + IMPATIENT_SECONDS
        self.warn(error)
