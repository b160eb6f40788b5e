"""A namespace that a page can render without: its failures are logged, and its waits are short.

An invalidation that fails is kept, and sent later. Its caller goes on as if it had been sent, so
the call raises if there is no room to keep it, and the process fails if it ends with one unsent.
"""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from django.utils.autoreload import DJANGO_AUTORELOAD_ENV

from pannier.backlog import Entry
from pannier.codecs import BYTES
from pannier.errors import (
    DeadlineExceeded,
    InvalidRequest,
    PannierError,
    Unreachable,
)
from pannier.health import CAN_FALL_BACK, HOUSEKEEPING, Caller
from pannier.link import SidecarLink
from pannier.namespace import BaseNamespace
from pannier.v1 import cache_pb2 as pb

log = logging.getLogger("pannier")

# A page makes many calls, and must not wait for a frozen sidecar in each. So after a call has
# timed out, the next ones are this impatient, for this long or until a read is answered.
IMPATIENT_TIMEOUT_SECONDS = 0.05
IMPATIENT_SECONDS = 5
WARN_EVERY_SECONDS = 10
# The fleet confirms within milliseconds. A silent member would hold a request up for seconds.
FLEET_WAIT_SECONDS = 0.25
# The log is applied in order, so a purge of any key confirms the changes before it.
_BARRIER_KEY = "pannier.django.barrier"


class Tolerant(BaseNamespace[bytes]):
    def __init__(self, link: SidecarLink, name: str, wait_for_fleet: bool | None) -> None:
        super().__init__(link, name, BYTES)
        self._wait_for_fleet = wait_for_fleet
        """None waits only for sessions and `clear`."""
        self._impatient_until = 0.0
        self._warn_again_at: dict[type, float] = {}

    async def invalidate_or_keep(
        self, keys: Sequence[str], *, all: bool = False, copies_only: bool = False
    ) -> bool:
        """Returns whether it was sent. It raises if it could be neither sent nor kept."""
        request = pb.InvalidateRequest(
            namespace=self.name, keys=keys, all=all, copies_only=copies_only
        )
        try:
            await self._send_or_keep(request, self._timeout(), CAN_FALL_BACK)
        except PannierError as error:
            if error.was_not_kept:
                raise
            self._survive(error)
            return False
        return True

    async def confirm(self, is_urgent: bool) -> None:
        """Waits briefly for the other pods, since a user's next request may go to one of them."""
        if is_urgent if self._wait_for_fleet is None else self._wait_for_fleet:
            purge = pb.InvalidateRequest(
                namespace=self.name, keys=[_BARRIER_KEY], wait_for_fleet=True
            )
            with suppress(PannierError):
                await self._link.call(
                    "Invalidate", purge.SerializeToString(), FLEET_WAIT_SECONDS, HOUSEKEEPING
                )

    def warn(self, error: PannierError) -> None:
        if (now := monotonic()) >= self._warn_again_at.get(type(error), 0):
            self._warn_again_at[type(error)] = now + WARN_EVERY_SECONDS
            log.warning("a call to the cache %r failed: %s", self.name, error)

    async def _max_value_bytes(self, caller: Caller) -> int:
        """Asking first saves sending megabytes that would be refused."""
        return self._writer.too_large.limit(await self._link.describe(self._timeout(), caller))

    def _keep(self, request: pb.InvalidateRequest) -> tuple[list[Entry], bool]:
        resender = self._link.resender
        # `runserver` restarts its child by an exit status, which must stay as it is.
        if DJANGO_AUTORELOAD_ENV not in os.environ:
            resender.fails_exit_for.add(self.name)
        return resender.keep(self._link, request, may_drop_copies=False)

    def _timeout(self) -> float | None:
        if self._impatient_until and monotonic() < self._impatient_until:
            return IMPATIENT_TIMEOUT_SECONDS
        return None

    def _miss_after(self, error: PannierError, keys: int) -> None:
        """Survives the failure of a read, whose keys are then taken for misses."""
        self._survive(error)
        if isinstance(error, Unreachable | DeadlineExceeded):
            self._link.counts.fallbacks += keys

    def _survive(self, error: PannierError) -> None:
        """Logs a failure. A mistake of the caller's, or in the settings, is raised."""
        if isinstance(error, InvalidRequest):
            raise error
        if isinstance(error, DeadlineExceeded) and self._timeout() is None:
            self._impatient_until = monotonic() + IMPATIENT_SECONDS
        self.warn(error)
