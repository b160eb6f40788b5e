"""Limits how long one turn of the loop serves clients, and groups the writes of that turn.

A heartbeat needs about ten turns, and L1 is trusted only while heartbeats come back in time. So a
turn must stay short however much the clients have sent. What does not fit waits in a queue, where
the connections take turns.
"""

import asyncio
import fcntl
import sys
import termios
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Final

import ngh2
from ngh2 import NGH2Error

TURN_SECONDS: Final = 0.002
# A larger write gains nothing by waiting, and its connection must learn at once if it is stuck.
_MAX_DELAYED_BYTES: Final = 16 << 10
PING: Final = b"how late"
_SECONDS_BETWEEN_PINGS: Final = 0.1


class Scheduler:
    def __init__(self) -> None:
        self.turn_ends_at = 0.0
        """Until then a socket callback serves its requests itself. Later it joins the queue."""
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Callable[[], None]] = deque()
        self._writes: list[tuple[asyncio.Transport, bytes]] = []
        self._lone_writer: asyncio.Transport | None = None
        self._is_due = False

    def begin_turn(self, now: float) -> bool:
        """Lets the first request after a quiet spell be served at once. False if others wait."""
        if self._is_due:
            return False
        self.turn_ends_at = now + TURN_SECONDS
        self._run_soon()
        return True

    def enqueue(self, serve: Callable[[], None]) -> None:
        """Queues `serve` for its turn.

        `serve` does a small piece of work, and queues again if there is more.
        """
        self._queue.append(serve)
        self._run_soon()

    def write(self, transport: asyncio.Transport, data: bytes) -> None:
        """Delays a write to the end of the turn, unless only one client is busy.

        A write wakes the client, which costs the kernel as much as a whole hit costs us. Of
        several writes in a row, most find it awake already.
        """
        is_small = len(data) <= _MAX_DELAYED_BYTES
        if self._writes and is_small:
            self._writes.append((transport, data))
        elif transport is not self._lone_writer and is_small:
            self._lone_writer = transport
            self._writes.append((transport, data))
            self._run_soon()
        else:
            if self._writes:
                self._write_all()
            if not transport.is_closing():
                transport.write(data)

    def _run_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._run)

    def _run(self) -> None:
        queue, until = self._queue, monotonic() + TURN_SECONDS
        try:
            while queue and monotonic() < until:
                queue.popleft()()
        finally:
            self._is_due = False
            self._write_all()
            # While some connections still wait, new requests go behind them.
            self.turn_ends_at = 0.0 if queue else monotonic() + TURN_SECONDS
            if queue:
                self._run_soon()

    def _write_all(self) -> None:
        writes, self._writes = self._writes, []
        if len(writes) > 1:
            self._lone_writer = None
        for transport, data in writes:
            if not transport.is_closing():
                transport.write(data)


class Lag:
    """Measures how long a connection's requests wait in its sockets, while the sidecar is behind.

    A socket is a first-in, first-out queue of megabytes, and a deadline counts only from when its
    call is read. A sidecar that is short of CPU would therefore work only for callers who have
    left. The client's answer to a PING comes through the same queue, so its round trip tells the
    wait.
    """

    def __init__(self, h2: ngh2.Connection) -> None:
        self._h2 = h2
        self._is_behind = False
        self._awaits_answer = False
        self._timed_from = 0.0
        self._round_trip = 0.0

    def seconds(self, now: float) -> float:
        """About how long the requests that are read now have waited. A flush must follow."""
        if not self._is_behind:
            return 0
        if not self._awaits_answer and now >= self._timed_from + _SECONDS_BETWEEN_PINGS:
            self._timed_from, self._awaits_answer = now, True
            with suppress(NGH2Error):
                self._h2.ping(PING)
        return max(self._round_trip, now - self._timed_from)

    def note_behind(self) -> None:
        if not self._is_behind:
            # An idle client may answer a PING long after the backlog that it was sent for.
            self._is_behind, self._timed_from, self._round_trip = True, monotonic(), 0.0

    def note_answer(self) -> None:
        self._awaits_answer, self._round_trip = False, monotonic() - self._timed_from

    def note_all_served(self, transport: asyncio.Transport, negligible_bytes: int) -> None:
        """Ends the lag if the socket is nearly empty.

        All that was read has been served, so only the socket may hold more.
        """
        if self._is_behind and not transport.is_closing():
            socket = transport.get_extra_info("socket")
            count = fcntl.ioctl(socket.fileno(), termios.FIONREAD, bytes(4))
            if int.from_bytes(count, sys.byteorder) <= negligible_bytes:
                self._is_behind = False
