"""GetStream: many Gets on one call, each answered as soon as it can be.

Plain hits are answered inside the socket callback, many to a message. Any other read is a Get
whose responder leaves its answer in a queue, which the call's task sends as the client reads.
"""

import asyncio
import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import Context
from functools import lru_cache
from math import inf
from time import monotonic

from google.protobuf.message import DecodeError

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cache.model import STOPPING, CacheError, Code
from pannier_sidecar.config.settings import LimitSettings
from pannier_sidecar.rpc import replies, requests
from pannier_sidecar.rpc.handlers import fail
from pannier_sidecar.rpc.reads import Reads
from pannier_sidecar.rpc.transport import (
    PREFIX_BYTES,
    SHED_CAUSES,
    Options,
    StatusError,
    Stream,
    frame,
)

ID_FIELD = struct.Struct("<BI")
ID_TAG = pb.StreamAnswer.ID_FIELD_NUMBER << 3 | 5  # 5 stands for fixed32.
# The most that an answer takes beyond a Get's reply with its prefix: two headers and the id.
_ANSWER_BYTES = 12
_CANCELLED = Code.CANCELLED, "the read was cancelled"

Parts = list[bytes | memoryview]


@lru_cache(maxsize=4096)
def answer_header(reply_bytes: int) -> bytes:
    """What comes before a Get's reply of this size, in place of its prefix. The id follows it."""
    size = reply_bytes - PREFIX_BYTES
    header = replies.field_header(pb.StreamAnswer.RESPONSE_FIELD_NUMBER, size)
    size += len(header) + ID_FIELD.size
    return replies.field_header(pb.GetStreamResponse.ANSWERS_FIELD_NUMBER, size) + header


class PendingRead:
    """The `Responder` of a read that was not answered in the socket callback."""

    deadline = inf
    on_cancel: Callable[[], object] | None = None
    """It still works after `send`, until the answer has left: it then gives a lease back."""
    reply = b""
    end_span: Callable[[], object] | None = None
    timer: asyncio.TimerHandle | None = None

    def __init__(self, answers: "PendingAnswers", read_id: int) -> None:
        self.id = read_id
        self._answers = answers
        answers.unanswered[read_id] = self

    def send(self, reply: bytes) -> None:
        if self.reply:
            return
        answers = self._answers
        try:
            self.reply = answers.call.hold_reply(id(self), reply)
        except StatusError as error:
            self.cancel(Code(error.code.value[0]), error.details)
            return
        if self.timer:
            self.timer.cancel()
            self.timer = None
        if self.end_span:
            self.end_span()
        answers.ready[self.id] = self
        answers.on_ready()

    def fail(self, code: int, message: str) -> None:
        self.send(frame(replies.failed_result(CacheError(Code(code), message))))

    def cancel(self, code: Code, message: str) -> None:
        """Stops the read, or takes back its answer, and answers with this failure."""
        self._answers.call.release_reply(id(self))
        self.reply = b""
        self.fail(code, message)
        on_cancel, self.on_cancel = self.on_cancel, None
        if on_cancel:
            on_cancel()


class PendingAnswers:
    """They leave one message at a time, so it is known which of them a client never got."""

    def __init__(self, call: Stream, on_ready: Callable[[], object]) -> None:
        self.call = call
        self.on_ready = on_ready
        self.unanswered: dict[int, PendingRead] = {}
        self.ready: dict[int, PendingRead] = {}
        """Those of the unanswered reads whose answer waits for a message."""
        self.sending: list[PendingRead] = []
        """The reads of the message that has not left yet."""

    def take_message(self, room: int) -> Parts:
        """The oldest answers that fit. One that is larger than the room goes alone."""
        parts: Parts = []
        for read in self.ready.values():
            if (room := room - (size := len(read.reply)) - _ANSWER_BYTES) < 0 and parts:
                break
            body = memoryview(read.reply)[PREFIX_BYTES:]
            parts += (answer_header(size), body, ID_FIELD.pack(ID_TAG, read.id))
            self.sending.append(read)
        for read in self.sending:
            del self.ready[read.id], self.unanswered[read.id]
        return parts

    def note_sent(self) -> None:
        for read in self.sending:
            self.call.release_reply(id(read))
            read.on_cancel = None  # It refers to the read, which must not wait for the collector.
        self.sending.clear()

    def cancel(self, ids: Sequence[int]) -> list[int]:
        """Returns the ids whose reads have been answered, or have not begun."""
        for read_id in ids:
            if read := self.unanswered.get(read_id):
                read.cancel(*_CANCELLED)
        return [read_id for read_id in ids if read_id not in self.unanswered]

    def close(self) -> None:
        """Cancels every read.

        The reads that wait go first, or a lease that is given back would pass to one of them.
        """
        reads = [*self.unanswered.values(), *self.sending]
        for read in sorted(reads, key=lambda read: bool(read.reply)):
            read.cancel(*_CANCELLED)
        for table in (self.unanswered, self.ready, self.sending):
            table.clear()


PATH = "/pannier.v1.CacheService/GetStream"
# One piece of work ends after this long, or with this much in answers.
_WORK_SECONDS = 0.001
_BATCH_BYTES = 256 << 10
# While memory is short it ends sooner, and a larger hit waits where the budget counts it.
_SHORT_BATCH_BYTES = 16 << 10
# Each read counts for this much beyond its reply, so a piece has at most 256 of them.
_READ_BYTES = 1024
# Past this much in reads that have not begun, flow control keeps the rest in the client. It holds
# thousands, since only here can it be seen how long they wait. The second is for short memory.
_BACKLOG_BYTES, _SHORT_BACKLOG_BYTES = 4 << 20, 64 << 10
# About what a parsed message, and each read in it, take beyond their bytes.
_MESSAGE_BYTES, _PARSED_READ_BYTES = 384, 128
_MESSAGES_PER_TURN = 500
# A longer value is not copied on its way into a message.
_COPIED_BYTES = 2048
_NOT_BEGUN = frame(replies.failed_result(STOPPING))
_TOO_LATE = frame(
    replies.failed_result(CacheError(Code.RESOURCE_EXHAUSTED, SHED_CAUSES["late_read"]))
)

_parse = pb.GetStreamRequest.FromString
_pack_id = ID_FIELD.pack
_BODY = slice(PREFIX_BYTES, None)


class ReadStreams:
    """The handler of GetStream, and the streams that are open."""

    def __init__(self, reads: Reads, limits: LimitSettings, options: Options) -> None:
        self._reads = reads
        self._limits = limits
        self._options = options
        self._open: set[_ReadStream] = set()
        self._is_closed = False

    async def serve(self, request: bytes, now: float, call: Stream) -> None:
        around = self._options.around_calls

        def trace(parent: str) -> AbstractContextManager[None]:
            assert around is not None
            return around(PATH, {"traceparent": parent} if parent else call.trace_headers())

        stream = _ReadStream(self._reads, self._limits, call, trace if around else None)
        self._open.add(stream)
        if self._is_closed:
            stream.drain()
        try:
            await stream.run()
        except CacheError as error:
            call.fail(error.code, error.message)
        finally:
            self._open.remove(stream)

    def close(self) -> None:
        """Drains the streams. Each stream ends once it has answered the reads that it has begun."""
        self._is_closed = True
        for stream in self._open:
            stream.drain()


def _no_hit(request: pb.GetRequest, now: float) -> bytes | None:
    """Finds no hit.

    A sidecar that is stopping may not hear of its successor's writes, so it begins no read.
    """
    return None


def _size_of(message: bytes, reads: int) -> int:
    return len(message) + _MESSAGE_BYTES + reads * _PARSED_READ_BYTES


class _ReadStream:
    def __init__(
        self,
        reads: Reads,
        limits: LimitSettings,
        call: Stream,
        trace: Callable[[str], AbstractContextManager[None]] | None,
    ) -> None:
        self._call = call
        self._hit, self._get = reads.hit_for, reads.get
        self._limits = limits
        # A message ends with the answer that takes it past this, and a larger answer goes alone.
        self._batch_bytes = min(_BATCH_BYTES, limits.max_message_bytes // 2)
        self._trace = trace
        self._loop = asyncio.get_running_loop()
        # Of each message that waits: its reads, its cancelled ids, its arrival and its size.
        self._backlog: deque[tuple[Iterator[pb.StreamRead], Sequence[int], float, int]] = deque()
        self._backlog_bytes = 0
        self._full_since = inf
        """From then on reads have waited in the client too, perhaps for all of that time."""
        self._hits: Parts = []  # a message that waits to be sent
        self._has_work = asyncio.Event()
        self._has_room = asyncio.Event()
        self._pending = PendingAnswers(call, self._has_work.set)
        self._is_scheduled = False
        self._is_draining = False
        self._error: BaseException | None = None
        """Ends the call once the answers that are ready have been sent. No read begins after it."""

    async def run(self) -> None:
        await self._call.send_headers()
        self._call.set_shortcut(self._shortcut)
        receiving, pending = asyncio.create_task(self._receive()), self._pending
        try:
            while True:
                if self._is_draining and len(pending.unanswered) == len(pending.ready):
                    self._end_with(CacheError(STOPPING.code, STOPPING.message))
                if self._hits:
                    hits, self._hits = self._hits, []
                    await self._call.write(hits)
                    hits.clear()
                elif pending.ready:
                    await self._call.write(pending.take_message(self._batch_bytes))
                    pending.note_sent()
                elif self._error:
                    raise self._error
                elif receiving.done() and not (self._backlog or pending.unanswered):
                    return
                else:
                    self._schedule()
                    self._has_work.clear()
                    await self._has_work.wait()
        finally:
            receiving.cancel()
            self._end_with(CacheError(STOPPING.code, STOPPING.message))
            pending.close()

    def drain(self) -> None:
        self._is_draining = True
        self._has_work.set()

    def _room(self) -> int:
        is_short = self._call.is_short_of_memory()
        return min(self._batch_bytes, _SHORT_BATCH_BYTES) if is_short else self._batch_bytes

    def _backlog_limit(self) -> int:
        return _SHORT_BACKLOG_BYTES if self._call.is_short_of_memory() else _BACKLOG_BYTES

    def _shortcut(self, message: bytes, now: float) -> bytes | None:
        # Hits must not go on overtaking answers that wait for a slow reader.
        if self._backlog or self._error or (self._pending.sending and self._pending.ready):
            return None
        try:
            request = _parse(message)
        except DecodeError:
            return None
        reads = request.reads[:]
        if request.cancelled_ids or len(reads) > self._limits.max_keys_per_call:
            return None
        parts: Parts = []
        rest = iter(reads)
        if self._begin(rest, now, now, parts, self._room()) < 0:
            self._put_off(rest, (), now, _size_of(message, len(reads)))
        return b"".join(parts)

    def _begin(
        self,
        reads: Iterator[pb.StreamRead],
        arrived_at: float,
        now: float,
        parts: Parts,
        room: int,
    ) -> int:
        """Adds the hits' answers to `parts`. Returns the room left: below 0, reads may remain."""
        hit = _no_hit if self._is_draining else self._hit
        unanswered = self._pending.unanswered
        for read in reads:
            if unanswered and read.id in unanswered:
                self._end_with(requests.invalid(f"two unanswered reads have the id {read.id}"))
                return -1
            if (reply := hit(read.request, now) or self._refusal(read, arrived_at, now)) is None:
                room -= len(self._begin_get(read, arrived_at, now).reply) + _READ_BYTES
            elif (size := len(reply)) < _COPIED_BYTES:
                room -= size + _READ_BYTES
                parts += (answer_header(size), reply[_BODY], _pack_id(ID_TAG, read.id))
            else:
                room -= size + _READ_BYTES
                if size > self._room() and (parts or self._call.is_short_of_memory()):
                    PendingRead(self._pending, read.id).send(reply)
                else:
                    parts += (
                        answer_header(size),
                        memoryview(reply)[_BODY],
                        _pack_id(ID_TAG, read.id),
                    )
            if room < 0:
                break
        return room

    def _refusal(self, read: pb.StreamRead, arrived_at: float, now: float) -> bytes | None:
        if now == arrived_at or not read.timeout_ms or self._is_draining:
            return None
        waited = now - min(arrived_at, self._full_since)
        return _TOO_LATE if self._call.sheds(waited, read.timeout_ms / 1000, now) else None

    def _begin_get(self, asked: pb.StreamRead, arrived_at: float, now: float) -> PendingRead:
        read = PendingRead(self._pending, asked.id)
        if self._is_draining:
            read.send(_NOT_BEGUN)
            return read
        if asked.timeout_ms:
            read.deadline = arrived_at + asked.timeout_ms / 1000
        try:
            if self._trace is None:
                self._get(asked.request, now, read)
            else:
                # Each read has a span of its own, as a Get has.
                context, stack = Context(), ExitStack()
                context.run(stack.enter_context, self._trace(asked.traceparent))
                read.end_span = stack.close
                context.run(self._get, asked.request, now, read)
        except Exception as error:
            fail(read, error)
        if asked.timeout_ms and not read.reply:
            read.timer = self._loop.call_later(
                read.deadline - now, read.cancel, Code.DEADLINE_EXCEEDED, "Deadline Exceeded"
            )
        return read

    async def _receive(self) -> None:
        """Takes the messages that the shortcut has left."""
        count = 0
        try:
            async for message in self._call.requests():
                request = _parse(message)
                requests.check_count(len(request.reads), self._limits)
                requests.check_count(len(request.cancelled_ids), self._limits)
                size = _size_of(message, len(request.reads))
                not_begun = self._pending.cancel(request.cancelled_ids)
                self._put_off(iter(request.reads), not_begun, monotonic(), size)
                if (count := count + 1) % _MESSAGES_PER_TURN == 0:
                    await asyncio.sleep(0)
                while self._backlog_bytes > self._backlog_limit() or self._error:
                    self._full_since = min(self._full_since, monotonic())
                    self._has_room.clear()
                    await self._has_room.wait()
        except DecodeError:
            self._end_with(CacheError(Code.INTERNAL, "the request is not a valid GetStreamRequest"))
        except Exception as error:
            self._end_with(error)
        self._has_work.set()

    def _put_off(
        self, reads: Iterator[pb.StreamRead], cancelled_ids: Sequence[int], now: float, size: int
    ) -> None:
        if self._error:
            return
        try:
            self._call.hold_requests(size)
        except StatusError as error:
            self._end_with(error)
            return
        self._backlog.append((reads, cancelled_ids, now, size))
        self._backlog_bytes += size
        self._has_work.set()

    def _schedule(self) -> None:
        if self._backlog and not self._is_scheduled:
            self._is_scheduled = True
            self._call.schedule(self._work)

    def _work(self) -> None:
        """Begins some of the backlog's reads."""
        backlog, now, room = self._backlog, monotonic(), self._room()
        parts: Parts = []
        while backlog:
            reads, cancelled_ids, arrived_at, size = backlog[0]
            if (room := self._begin(reads, arrived_at, now, parts, room)) < 0:
                break
            backlog.popleft()
            self._backlog_bytes -= size
            self._call.hold_requests(-size)
            self._pending.cancel(cancelled_ids)
            if monotonic() > now + _WORK_SECONDS:
                break
        if self._backlog_bytes < self._backlog_limit() / 2:
            self._full_since = inf
        self._hits, self._is_scheduled = parts, False
        self._has_room.set()
        self._has_work.set()

    def _end_with(self, error: BaseException) -> None:
        self._error = self._error or error
        self._backlog.clear()
        self._call.hold_requests(-self._backlog_bytes)
        self._backlog_bytes = 0
        self._has_work.set()
