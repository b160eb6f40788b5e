"""The tracking connection. Redis sends its replies and its invalidations in the order of events."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Final, cast

import hiredis

from pannier_sidecar.fleet.redis.connection import Argument, pack_command
from pannier_sidecar.redis_proxy.framer import INCOMPLETE, PUSH, Framer

OnReply = Callable[[bytes], object]
"""Takes a reply as Redis sent it. It is never called once the link has closed."""
TOO_LARGE: Final = b"-too large\r\n"
# Room for a value's head, and for the replies that are no values.
_SPARE_BYTES: Final = 64 << 10


class Link(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, max_value_bytes: int) -> None:
        self.closed = asyncio.Event()
        self.heard_at = monotonic()
        self.on_invalidated: Callable[[list[bytes] | None], object] = lambda _: None
        """Takes keys, or None for all of them."""
        self.on_close: Callable[[], object] = lambda: None
        self._max_bytes = max_value_bytes + _SPARE_BYTES
        self._loop = asyncio.get_running_loop()
        self._framer = Framer()
        self._reader = hiredis.Reader()
        self._rest = b""
        self._pieces: list[bytes] = []
        self._size = 0
        self._unsent: list[bytes] = []
        self._awaited: deque[OnReply] = deque()
        self._answered = 0
        self._waiters: deque[tuple[int, Callable[[], object]]] = deque()

    @property
    def unanswered(self) -> int:
        return len(self._awaited)

    def ask(self, command: tuple[Argument, ...], on_reply: OnReply) -> None:
        """Sends the command as this turn of the loop ends, with the turn's others."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(pack_command(command))
        self._awaited.append(on_reply)

    def after_replies(self, then: Callable[[], object]) -> None:
        """Calls `then` once all that was asked so far is answered, or the link has closed."""
        self._waiters.append((self._answered + self.unanswered, then))

    def close(self) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self._transport.abort()
            self._awaited.clear()
            self.on_close()
            while self._waiters:
                self._waiters.popleft()[1]()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        data, at, self.heard_at = self._rest + data, 0, monotonic()
        try:
            while (end := self._framer.end_of(data, at)) != INCOMPLETE:
                self._keep(data[at:end])
                self._take_message()
                at = end
        except hiredis.ProtocolError:
            self.close()
            return
        if (stop := self._framer.resume_at) > at:
            self._keep(data[at:stop])
        self._rest = data[stop:]

    def _keep(self, piece: bytes) -> None:
        self._size += len(piece)
        if self._size <= self._max_bytes or not self._pieces:
            self._pieces.append(piece)

    def _take_message(self) -> None:
        is_whole, is_push = self._size <= self._max_bytes, self._pieces[0][0] == PUSH
        message = b"".join(self._pieces) if is_whole else TOO_LARGE
        self._pieces, self._size = [], 0
        if is_push and not is_whole:
            self.on_invalidated(None)
        elif is_push:
            self._reader.feed(message)
            if len(push := self._reader.gets()) == 2 and push[0] == b"invalidate":
                self.on_invalidated(push[1])
        elif not self._awaited:
            self.close()
        else:
            self._answered += 1
            self._awaited.popleft()(message)
            while self._waiters and self._waiters[0][0] <= self._answered:
                self._waiters.popleft()[1]()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if not self._transport.is_closing():
            self._transport.write(b"".join(unsent))
