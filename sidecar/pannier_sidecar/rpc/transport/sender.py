"""The outgoing half of a connection: it queues responses in libnghttp2, and writes them.

Each call of libnghttp2 raises NGH2Error once the stream or the connection has gone. That is never
news, because an event says so too.
"""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Final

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
_WRITE_BYTES: Final = (1 << 20) + (64 << 10)
# What the socket does not take is a second copy, so less is risked while memory is short.
_SHORT_WRITE_BYTES: Final = 128 << 10
# Large hits are written once this much is queued, while they are still in the processor's cache.
EAGER_WRITE_BYTES: Final = 250 << 10


class Sender:
    transport: asyncio.Transport

    def __init__(self, h2: ngh2.Connection, account: Account, scheduler: Scheduler) -> None:
        """Sends for one connection. `account.wake` must lead to a flush."""
        self.account = account
        self.is_paused = False
        """The socket takes no more, for now or for good."""
        self.unfinished: set[int] = set()
        """The streams whose request has not ended."""
        self.large_replies: dict[int, bytes] = {}
        """The account has each of these until its stream closes. By stream."""
        self.h2 = h2
        self._scheduler = scheduler
        self._flush_soon = account.wake
        self._answered_early: set[int] = set()
        self._uncounted: list[tuple[int, bytes]] = []
        self._writers: dict[int, asyncio.Future[None]] = {}  # by stream
        self._written_bytes = 0  # in the last write
        self._large_bytes = 0
        self._buffered_bytes = 0  # all else that waits to be sent

    def finish(
        self,
        stream_id: int,
        reply: bytes,
        trailers: Headers = OK_TRAILERS,
        headers: Headers | None = RESPONSE_HEADERS,
    ) -> None:
        """Ends a response. `headers` is None if it has begun, and `reply` may be empty."""
        h2 = self.h2
        if len(reply) > SMALL_REPLY_BYTES:
            try:
                self._hold(stream_id, reply := self.account.budget.admit_reply(reply))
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
            self.release(stream_id)
            return
        if stream_id in self.unfinished:
            self._answered_early.add(stream_id)
        self._flush_soon()

    def send_large_hit(self, stream_id: int, reply: bytes, began: float) -> None:
        """Queues a large hit's reply.

        A flush must follow. Most hits leave with it, and only the others are then counted.
        """
        h2, account = self.h2, self.account
        is_late = monotonic() > began + TURN_SECONDS
        if is_late or account.unread_bytes or account.budget.is_short:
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
            self.h2.send_response(stream_id, headers)
        self._flush_soon()

    async def write(self, stream_id: int, message: bytes) -> None:
        """Returns once the message has left, so a slow reader slows its handler down."""
        with suppress(NGH2Error):
            self.h2.send_data(stream_id, message)
        self.count_unread()
        self._flush_soon()
        sent = self._writers[stream_id] = asyncio.get_running_loop().create_future()
        try:
            await sent
        finally:
            del self._writers[stream_id]

    def release(self, stream_id: int) -> None:
        """Forgets a stream that has closed."""
        self.unfinished.discard(stream_id)
        if reply := self.large_replies.pop(stream_id, None):
            self._large_bytes -= len(reply)
            self.account.release_reply(reply)

    def close(self) -> None:
        self.is_paused = True
        self.account.budget.accounts.discard(self.account)
        self._uncounted.clear()
        for stream_id in list(self.large_replies):
            self.release(stream_id)
        self.count_unread()
        # These refer to the connection, whose unsent replies must not wait for the collector.
        self.account.wake = self._flush_soon = lambda: None
        self.account.drop = None
        self.account.waiting.clear()

    def reset_if_blocked(self, stream_id: int) -> None:
        """Resets a stream whose trailers would wait behind bytes that the client is not taking."""
        h2 = self.h2
        with suppress(NGH2Error):
            if h2.queued_body_size(stream_id) and h2.stream_remote_window_size(stream_id) <= 0:
                h2.reset_stream(stream_id, ngh2.ErrorCode.CANCEL)

    def set_window(self, stream_id: int, size: int) -> None:
        """Sets how far the client may send ahead. At 0 it stops after what it was allowed."""
        with suppress(NGH2Error):
            self.h2.set_local_window_size(size, stream_id=stream_id)
        self._flush_soon()

    def flush(self) -> None:
        h2, data = self.h2, b""
        if not self.is_paused:
            # With no limit, the binding copies a reply twice and not three times.
            limit = self._write_limit() if h2.queued_body_size() > _SHORT_WRITE_BYTES else None
            if data := h2.data_to_send(limit):
                self._written_bytes = len(data)
                self._scheduler.write(self.transport, data)
            if limit and len(data) == limit:
                self._flush_soon()
            elif self._answered_early:
                self._stop_needless_requests()
        while self._uncounted:
            stream_id, reply = self._uncounted.pop()
            if h2.queued_body_size(stream_id):
                self._hold(stream_id, reply)
        if self.account.unread_bytes or self.is_paused or self._writers or h2.queued_body_size():
            self.account.progress.moved_bytes += len(data)
            self.count_unread()
            for stream_id, sent in self._writers.items():
                if not sent.done() and not h2.queued_body_size(stream_id):
                    sent.set_result(None)

    def count_unread(self) -> None:
        """Charges for what libnghttp2 and the socket's buffer hold, beyond the large replies."""
        account, size = self.account, 0
        if account in account.budget.accounts:
            size = max(self.h2.queued_body_size() - self._large_bytes, 0)
            if self.is_paused:
                # The buffer keeps all of a write until the socket has taken the last of it.
                size += max(self.transport.get_write_buffer_size(), self._written_bytes)
        more_bytes, self._buffered_bytes = size - self._buffered_bytes, size
        account.hold_buffers(more_bytes)

    def _hold(self, stream_id: int, reply: bytes) -> None:
        self.large_replies[stream_id] = reply
        self._large_bytes += len(reply)
        self.account.hold_reply(reply)

    def _write_limit(self) -> int | None:
        limit = _SHORT_WRITE_BYTES if self.account.budget.is_short else _WRITE_BYTES
        # What needs several writes anyway goes in small ones, so that the client can begin on it.
        return min(limit, EAGER_WRITE_BYTES) if self.h2.queued_body_size() > limit else None

    def _stop_needless_requests(self) -> None:
        """Resets streams only once their response is out, since a reset would overtake it."""
        for stream_id in [s for s in self._answered_early if not self.h2.queued_body_size(s)]:
            self._answered_early.remove(stream_id)
            if stream_id in self.unfinished:
                with suppress(NGH2Error):
                    self.h2.reset_stream(stream_id, ngh2.ErrorCode.NO_ERROR)
                self._flush_soon()
