"""The outgoing half of a connection: it queues responses in libnghttp2, and writes them.

Each call of libnghttp2 raises NGH2Error once the stream or the connection has gone. That is never
news, because an event says so too.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

import ngh2
from ngh2 import NGH2Error

from pannier_sidecar.rpc.transport.budget import SMALL_REPLY_BYTES, Account
from pannier_sidecar.rpc.transport.scheduler import TURN_SECONDS, Scheduler
from pannier_sidecar.rpc.transport.wire import (
    OK_TRAILERS,
    RESPONSE_HEADERS,
    Headers,
    StatusError,
)

# Replies are copied out this much at a time, and only while the socket takes them. It is the
# largest value that is cached by default, with its frames, so that one write can send it.
_WRITE_BYTES = (1 << 20) + (64 << 10)
# What the socket does not take is a second copy, so less is risked while memory is short.
_SHORT_WRITE_BYTES = 128 << 10
# Large hits are written once this much is queued, while they are still in the processor's cache.
EAGER_WRITE_BYTES = 250 << 10


class Sender:
    transport: asyncio.Transport

    def __init__(self, h2: ngh2.Connection, account: Account, scheduler: Scheduler) -> None:
        """Sends for one connection. `account.wake` must lead to a flush."""
        self.account = account
        self.is_paused = False
        """The socket takes no more, for now or for good."""
        self.unfinished: set[int] = set()
        """The streams whose request has not ended."""
        self._h2 = h2
        self._scheduler = scheduler
        self._flush_soon = account.wake
        self._answered_early: set[int] = set()
        self._uncounted: list[tuple[int, bytes]] = []
        self._writers: dict[int, asyncio.Future[None]] = {}  # by stream
        self._held_bytes = 0  # in replies that still wait in their handlers
        self._waiting_for_room: list[Callable[[], None]] = []

    def finish(
        self,
        stream_id: int,
        reply: bytes,
        trailers: Headers = OK_TRAILERS,
        headers: Headers | None = RESPONSE_HEADERS,
    ) -> None:
        """Ends a response. `headers` is None if it has begun, and `reply` may be empty."""
        h2 = self._h2
        if is_large := len(reply) > SMALL_REPLY_BYTES:
            try:
                reply = self.account.budget.admit_reply(reply)
                self.account.hold_reply(stream_id, reply)
            except StatusError as error:
                reply, trailers = b"", error.trailers()
        try:
            if headers and not reply:
                h2.send_response(stream_id, [*headers, *trailers], end_stream=True)
            else:
                if headers:
                    h2.send_response(stream_id, headers)
                h2.send_data(stream_id, reply)
                h2.send_trailers(stream_id, trailers)
        except NGH2Error:
            self.account.release_reply(stream_id)
            return
        if is_large:
            self.count_unread()
        if stream_id in self.unfinished:
            self._answered_early.add(stream_id)
        self._flush_soon()

    def send_large_hit(self, stream_id: int, reply: bytes, began: float) -> None:
        """Queues a large hit's reply.

        A flush must follow. Most hits leave with it, and only the others are then counted.
        """
        h2, account = self._h2, self.account
        is_late = monotonic() > began + TURN_SECONDS
        if is_late or account.unread_bytes or not account.budget.has_room:
            self.finish(stream_id, reply)
            return
        h2.send_response(stream_id, RESPONSE_HEADERS)
        h2.send_data(stream_id, reply)
        h2.send_trailers(stream_id, OK_TRAILERS)
        self._uncounted.append((stream_id, reply))
        if h2.queued_body_size() > EAGER_WRITE_BYTES:
            self.flush()

    def begin(self, stream_id: int, headers: Headers) -> None:
        with suppress(NGH2Error):
            self._h2.send_response(stream_id, headers)
        self._flush_soon()

    async def write(self, stream_id: int, message: bytes) -> None:
        """Returns once the message has left, so a slow reader slows its handler down."""
        with suppress(NGH2Error):
            self._h2.send_data(stream_id, message)
        self.count_unread()
        self._flush_soon()
        sent = self._writers[stream_id] = asyncio.get_running_loop().create_future()
        try:
            await sent
        finally:
            del self._writers[stream_id]

    def count_held(self, more_bytes: int) -> None:
        self._held_bytes += more_bytes
        self.count_unread()
        self._flush_soon()

    def when_there_is_room(self, work: Callable[[], None]) -> None:
        """Runs `work` in the scheduler's queue, once the connection may start calls."""

        def run() -> None:
            if self.account.may_start_calls():
                work()
            else:
                self._waiting_for_room.append(run)

        self._scheduler.enqueue(run)

    def reset_if_blocked(self, stream_id: int) -> None:
        """Resets a stream whose trailers would wait behind bytes that the client is not taking."""
        h2 = self._h2
        with suppress(NGH2Error):
            if h2.queued_body_size(stream_id) and h2.stream_remote_window_size(stream_id) <= 0:
                h2.reset_stream(stream_id, ngh2.ErrorCode.CANCEL)

    def set_window(self, stream_id: int, size: int) -> None:
        """Sets how far the client may send ahead. At 0 it stops after what it was allowed."""
        with suppress(NGH2Error):
            self._h2.set_local_window_size(size, stream_id=stream_id)
        self._flush_soon()

    def flush(self) -> None:
        h2, data = self._h2, b""
        if not self.is_paused:
            # With no limit, the binding copies a reply twice and not three times.
            limit = self._write_limit() if h2.queued_body_size() > _SHORT_WRITE_BYTES else None
            if data := h2.data_to_send(limit):
                self._scheduler.write(self.transport, data)
            if limit and len(data) == limit:
                self._flush_soon()
            elif self._answered_early:
                self._stop_needless_requests()
        while self._uncounted:
            stream_id, reply = self._uncounted.pop()
            if h2.queued_body_size(stream_id) and self.account.is_open:
                self.account.hold_reply(stream_id, reply)
        if self.account.unread_bytes or self.is_paused or h2.queued_body_size():
            self.account.progress.moved_bytes += len(data)
            self.count_unread()
            for stream_id, sent in self._writers.items():
                if not sent.done() and not h2.queued_body_size(stream_id):
                    sent.set_result(None)
        while self._waiting_for_room and self.account.may_start_calls():
            self._scheduler.enqueue(self._waiting_for_room.pop(0))

    def _write_limit(self) -> int | None:
        limit = _SHORT_WRITE_BYTES if self.account.budget.is_short() else _WRITE_BYTES
        return limit if self._h2.queued_body_size() > limit else None

    def count_unread(self) -> None:
        if self.account.is_open:
            buffered_bytes = self.transport.get_write_buffer_size() if self.is_paused else 0
            self.account.set_unread(self._h2.queued_body_size() + buffered_bytes + self._held_bytes)

    def _stop_needless_requests(self) -> None:
        """Resets streams only once their response is out, since a reset would overtake it."""
        for stream_id in [s for s in self._answered_early if not self._h2.queued_body_size(s)]:
            self._answered_early.remove(stream_id)
            if stream_id in self.unfinished:
                with suppress(NGH2Error):
                    self._h2.reset_stream(stream_id, ngh2.ErrorCode.NO_ERROR)
                self._flush_soon()
