"""Keeps one session with Redis open, and opens another whenever it ends.

It is also the circuit breaker: while there is no session, asking for it fails at once.
"""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Generic, TypeVar

import structlog

from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.fleet.redis.connection import Backoff
from pannier_sidecar.fleet.redis.session import Session
from pannier_sidecar.fleet.redis.topology import Topology

log = structlog.get_logger()

AnySession = TypeVar("AnySession", bound=Session)


class Reconnector(ABC, Generic[AnySession]):
    """A subclass says what a session is for: following the log, or holding a write queue."""

    def __init__(self, topology: Topology, outage_message: str) -> None:
        self.attempted = asyncio.Event()
        """The first attempt to connect has ended, one way or the other."""
        self._topology = topology
        self._outage_message = outage_message
        self._session: AnySession | None = None
        self._failure = Unavailable("Redis has not been reached yet")
        self._is_away = False
        """An attempt to connect has failed since the last session."""
        self._changed = asyncio.Event()

    @property
    def is_connected(self) -> bool:
        return self._session is not None and self._session.failure is None

    def session(self) -> AnySession:
        session = self._session
        if session is None or session.failure is not None:
            raise Unavailable(((session and session.failure) or self._failure).message)
        return session

    async def next_session(self, after: AnySession | None = None) -> AnySession:
        """Waits for a session other than `after`, for as long as it takes."""
        while True:
            with suppress(Unavailable):
                if (session := self.session()) is not after:
                    return session
            await self._changed.wait()

    async def run(self) -> None:
        backoff, reported = Backoff(), ""
        while True:
            try:
                await self._attempt()
            except Unavailable as failure:
                self._failure = failure
            except Exception as error:
                log.exception("a session with Redis failed")
                self._failure = Unavailable(f"a session with Redis failed: {type(error).__name__}")
            self._is_away, self._session = self._session is None, None
            if not self._is_away:
                reported = ""
                backoff.reset()
            if reported != self._failure.message:
                reported = self._failure.message
                log.warning(self._outage_message, reason=reported)
            self._announce()
            await self._back_off(backoff.pause())

    @abstractmethod
    async def _attempt(self) -> None:
        """Opens a session, offers it to callers, and goes on checking it until that fails."""

    def _offer(self, session: AnySession) -> None:
        self._session, self._is_away = session, False
        self._announce()

    def _announce(self) -> None:
        """Wakes those who wait for a session."""
        self.attempted.set()
        self._changed.set()
        self._changed.clear()

    async def _back_off(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
