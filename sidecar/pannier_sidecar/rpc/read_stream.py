"""GetStream: many Gets on one call, each answered as soon as it can be.

Plain hits are answered inside the socket callback, many to a message. Any other read is a Get
whose responder leaves its answer in a queue, which the call's task sends as the client reads.
"""

import asyncio
import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from contextvars import Context
from functools import lru_cache
from math import inf
from time import monotonic
from typing import Final

from google.protobuf.message import DecodeError

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cache.model import STOPPING, CacheError, Code
from pannier_sidecar.config.settings import LimitSettings
from pannier_sidecar.rpc import replies, requests
from pannier_sidecar.rpc.handlers import fail
from pannier_sidecar.rpc.reads import ONE_BYTE_LENGTH, Reads
from pannier_sidecar.rpc.transport import (
    PREFIX_BYTES,
    SHED_CAUSES,
    DeadlineTimer,
    Options,
    Server,
    StatusError,
    Stream,
    frame,
)

ID_FIELD: Final = struct.Struct("<BI")
# How protobuf begins a read in its message, and a read's fields. An answer's id is as its read's.
_READ_TAG: Final = 0x0A
ID_TAG: Final = 0x0D
_REQUEST_TAG: Final = 0x12
_TIMEOUT_TAG: Final = 0x18
_ID_BYTES: Final = 5
_READ_HEAD_BYTES: Final = 2 + _ID_BYTES + 2
_MOST_TIMEOUT_BYTES: Final = 5
# The most that an answer takes beyond a Get's reply with its prefix: two headers and the id.
_ANSWER_BYTES: Final = 12
_MALFORMED: Final = Code.INTERNAL, "the request is not a valid GetStreamRequest"
_CANCELLED: Final = Code.CANCELLED, "the read was cancelled"

PATH: Final = "/pannier.v1.CacheService/GetStream"
# One piece of work ends after this long, or with this much in answers.
_WORK_SECONDS: Final = 0.001
_BATCH_BYTES: Final = 256 << 10
# While memory is short it ends sooner, and a larger hit waits where the budget counts it.
_SHORT_BATCH_BYTES: Final = 16 << 10
# Each read counts for this much beyond its reply, so a piece has at most 256 of them.
_READ_BYTES: Final = 1024
# About what a message that waits takes beyond its bytes, alone and where it has joined others.
_MESSAGE_BYTES: Final = 256
_JOINED_MESSAGE_BYTES: Final = 48
# About what a read takes beyond its bytes, once it is parsed.
_PARSED_READ_BYTES: Final = 128
# A message joins those before it only while they have fewer reads than one piece of work takes.
_JOINED_READS: Final = 256
_MESSAGES_PER_TURN: Final = 500
# A longer value is not copied on its way into a message.
_COPIED_BYTES: Final = 2048
_NOT_BEGUN: Final = frame(replies.failed_result(STOPPING))
_TOO_LATE: Final = frame(
    replies.failed_result(CacheError(Code.RESOURCE_EXHAUSTED, SHED_CAUSES["late_read"]))
)

_parse: Final = pb.GetStreamRequest.FromString
_pack_id: Final = ID_FIELD.pack
_BODY: Final = slice(PREFIX_BYTES, None)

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

    def __init__(self, stream: "_ReadStream", read_id: int) -> None:
        self.id = read_id
        self._stream = stream
        stream.unanswered[read_id] = self

    def send(self, reply: bytes) -> None:
        if self.reply:
            return
        stream = self._stream
        try:
            self.reply = stream.account.budget.admit_reply(reply)
        except StatusError as error:
            self.cancel(Code(error.code), error.details)
            return
        stream.account.hold_reply(self.reply)
        if self.end_span:
            self.end_span()
        if not stream.ready:
            stream.has_work.set()
        stream.ready[self.id] = self

    def fail(self, code: int, message: str) -> None:
        self.send(frame(replies.failed_result(CacheError(Code(code), message))))

    def cancel(self, code: Code, message: str) -> None:
        """Stops the read, or takes back its answer, and answers with this failure."""
        self._stream.account.release_reply(self.reply)
        self.reply = b""
        self.fail(code, message)
        on_cancel, self.on_cancel = self.on_cancel, None
        if on_cancel:
            on_cancel()


async def serve_stream(
    server: Server, reads: Reads, limits: LimitSettings, request: bytes, now: float, call: Stream
) -> None:
    """The handler of GetStream. At a stop, it ends once it has answered the reads that it began."""
    stream = _ReadStream(reads, limits, call, server.options)
    server.on_stop.append(stream.drain)
    if server.stopping.is_set():
        stream.drain()
    try:
        await stream.run()
    except CacheError as error:
        call.fail(error.code, error.message)
    finally:
        server.on_stop.remove(stream.drain)


def plain_requests(message: bytes) -> list[int]:
    """Recognises the usual message: each read is an id, a short request and perhaps a timeout.

    Returns where each request begins, or nothing if protobuf has to read the message.
    """
    places, start, size = [], 0, len(message)
    while (at := start + _READ_HEAD_BYTES) <= size:
        length, request_end = message[start + 1], at + message[at - 1]
        end = start + 2 + length
        if (
            message[start] != _READ_TAG
            or message[start + 2] != ID_TAG
            or message[at - 2] != _REQUEST_TAG
            or length > ONE_BYTE_LENGTH
            or end > size
            or (request_end != end and not _is_timeout(message, request_end, end))
        ):
            break
        places.append(at)
        start = end
    return places if start == size else []


def _is_timeout(message: bytes, start: int, end: int) -> bool:
    """Whether the bytes are that one field. Each byte of a number but its last is 0x80 or more."""
    at = start + 1
    while at < end and message[at] >= 0x80:
        at += 1
    return at + 1 == end <= start + 1 + _MOST_TIMEOUT_BYTES and message[start] == _TIMEOUT_TAG


class _Waiting:
    """Reads that arrived together and have not begun.

    They stay as bytes, which are far smaller than what protobuf makes of them, until their turn.
    Messages that are joined are one message with all of their reads.
    """

    def __init__(self, message: bytes, count: int, arrived_at: float) -> None:
        self.messages = [message]
        self.count = count
        self.arrived_at = arrived_at
        self.size = len(message) + _MESSAGE_BYTES
        self.reads: Iterator[pb.StreamRead] | None = None
        self.cancelled_ids: Sequence[int] = ()

    @property
    def has_room(self) -> bool:
        return self.reads is None and self.count < _JOINED_READS


class _ReadStream:
    def __init__(self, reads: Reads, limits: LimitSettings, call: Stream, options: Options) -> None:
        self.unanswered: dict[int, PendingRead] = {}
        self.ready: dict[int, PendingRead] = {}
        """Those of the unanswered reads whose answer waits for a message."""
        self._sending: list[PendingRead] = []
        """The reads of the message that has not left yet."""
        self._call = call
        self.account = call.account
        self._budget = call.account.budget
        self._reads = reads
        self._max_reads = limits.max_keys_per_call
        self._limits = limits
        # A message ends with the answer that takes it past this, and a larger answer goes alone.
        self._batch_bytes = min(_BATCH_BYTES, limits.max_message_bytes // 2)
        self._around = options.around_calls
        self._timer = DeadlineTimer(self._expire)
        self._backlog: deque[_Waiting] = deque()
        self._backlog_bytes = 0
        self._full_since = inf
        """From then on reads have waited in the client too, perhaps for all of that time."""
        self._hits: Parts = []  # a message that waits to be sent
        self.has_work = asyncio.Event()
        self._has_room = asyncio.Event()
        self._is_draining = False
        self._error: BaseException | None = None
        """Ends the call once the answers that are ready have been sent. No read begins after it."""

    async def run(self) -> None:
        await self._call.send_headers()
        self._call.shortcut = self._shortcut
        receiving = asyncio.create_task(self._receive())
        try:
            while True:
                if self._is_draining and len(self.unanswered) == len(self.ready):
                    self._end_with(CacheError(STOPPING.code, STOPPING.message))
                if self._hits:
                    hits, self._hits = self._hits, []
                    await self._call.write(hits)
                    hits.clear()
                elif self.ready:
                    await self._send_ready()
                elif self._error:
                    raise self._error
                elif receiving.done() and not (self._backlog or self.unanswered):
                    return
                else:
                    if self._backlog:
                        self.account.wait_for_room(self, self._work)
                    self.has_work.clear()
                    await self.has_work.wait()
        finally:
            receiving.cancel()
            self._timer.close()
            self._end_with(CacheError(STOPPING.code, STOPPING.message))
            # The reads that wait go first, or a lease that is given back would pass to one of them.
            reads = [*self.unanswered.values(), *self._sending]
            for read in sorted(reads, key=lambda read: bool(read.reply)):
                read.cancel(*_CANCELLED)
            for table in (self.unanswered, self.ready, self._sending):
                table.clear()

    def drain(self) -> None:
        self._is_draining = True
        self.has_work.set()

    async def _send_ready(self) -> None:
        """Sends the oldest answers that fit. One that is larger than the room goes alone.

        They leave one message at a time, so it is known which of them a client never got.
        """
        parts: Parts = []
        room = self._batch_bytes
        for read in self.ready.values():
            if (room := room - (size := len(read.reply)) - _ANSWER_BYTES) < 0 and parts:
                break
            parts += (answer_header(size), memoryview(read.reply)[_BODY], _pack_id(ID_TAG, read.id))
            self._sending.append(read)
        for read in self._sending:
            del self.ready[read.id], self.unanswered[read.id]
        await self._call.write(parts)
        for read in self._sending:
            self.account.release_reply(read.reply)
            read.on_cancel = None  # It refers to the read, which must not wait for the collector.
        self._sending.clear()

    def _cancel(self, ids: Sequence[int]) -> list[int]:
        """Cancels reads. Returns the ids whose reads have been answered, or have not begun."""
        for read_id in ids:
            if read := self.unanswered.get(read_id):
                read.cancel(*_CANCELLED)
        return [read_id for read_id in ids if read_id not in self.unanswered]

    def _room(self) -> int:
        is_short = self._budget.is_short
        return min(self._batch_bytes, _SHORT_BATCH_BYTES) if is_short else self._batch_bytes

    def _backlog_limit(self) -> int:
        """Past this much in reads that have not begun, flow control keeps the rest in the client.

        It holds thousands, since only here can it be seen how long they wait.
        """
        return max(self._budget.allowance_bytes // 2, 0)

    def _shortcut(self, message: bytes, now: float) -> bytes | None:
        if self._error:
            return None
        # Hits must not go on overtaking answers that wait for a slow reader.
        if self._backlog or (self._sending and self.ready):
            return b"" if self._put_off_plain(message, now) else None
        parts: Parts = []
        room, places = self._room(), [] if self._is_draining else plain_requests(message)
        if not 0 < len(places) <= self._max_reads:
            return self._parse_and_begin(message, now, parts, room)
        for at in places:
            id_field = message[at - 2 - _ID_BYTES : at - 2]
            is_repeated = self.unanswered and ID_FIELD.unpack(id_field)[1] in self.unanswered
            may_hit = room >= 0 and not is_repeated
            reply = self._reads.hit_in(message, at, at + message[at - 1], now) if may_hit else None
            if reply is None:
                # What follows is a message too, and protobuf reads it.
                return self._parse_and_begin(message[at - _READ_HEAD_BYTES :], now, parts, room)
            self._answer_now(reply, id_field, parts)
            room -= len(reply) + _READ_BYTES
        return b"".join(parts)

    def _parse_and_begin(self, message: bytes, now: float, parts: Parts, room: int) -> bytes | None:
        try:
            request = _parse(message)
        except DecodeError:
            return None
        reads = request.reads[:]
        if request.cancelled_ids or len(reads) > self._max_reads:
            return None
        rest = iter(reads)
        if room < 0 or self._begin(rest, now, now, parts, room) < 0:
            self._put_off_parsed(message, len(reads), rest, (), now)
        return b"".join(parts)

    def _answer_now(self, reply: bytes, id_field: bytes, parts: Parts) -> None:
        """Adds an answer to the message that is being made, or leaves a large one for later."""
        size = len(reply)
        if size >= _COPIED_BYTES and size > self._room() and (parts or self._budget.is_short):
            PendingRead(self, ID_FIELD.unpack(id_field)[1]).send(reply)
            return
        parts.append(answer_header(size))
        parts.append(reply[PREFIX_BYTES:] if size < _COPIED_BYTES else memoryview(reply)[_BODY])
        parts.append(id_field)

    def _begin(
        self,
        reads: Iterator[pb.StreamRead],
        arrived_at: float,
        now: float,
        parts: Parts,
        room: int,
    ) -> int:
        """Adds the hits' answers to `parts`. Returns the room left: below 0, reads may remain."""
        unanswered = self.unanswered
        for read in reads:
            read_id, request = read.id, read.request
            if unanswered and read_id in unanswered:
                self._end_with(requests.invalid(f"two unanswered reads have the id {read_id}"))
                return -1
            # A sidecar that is stopping may not hear of its successor's writes, so it has no hits.
            hit = None if self._is_draining else self._reads.hit_for(request, now)
            if (reply := hit or self._refusal(read, arrived_at, now)) is None:
                room -= len(self._begin_get(read, request, arrived_at, now).reply) + _READ_BYTES
            else:
                room -= len(reply) + _READ_BYTES
                self._answer_now(reply, _pack_id(ID_TAG, read_id), parts)
            if room < 0:
                break
        return room

    def _refusal(self, read: pb.StreamRead, arrived_at: float, now: float) -> bytes | None:
        if now == arrived_at or not (timeout_ms := read.timeout_ms) or self._is_draining:
            return None
        waited = now - min(arrived_at, self._full_since)
        is_late = self._budget.sheds_late_read(waited, timeout_ms / 1000, now)
        return _TOO_LATE if is_late else None

    def _begin_get(
        self, asked: pb.StreamRead, request: pb.GetRequest, arrived_at: float, now: float
    ) -> PendingRead:
        read = PendingRead(self, asked.id)
        if self._is_draining:
            read.send(_NOT_BEGUN)
            return read
        if timeout_ms := asked.timeout_ms:
            read.deadline = arrived_at + timeout_ms / 1000
        try:
            if self._around is None:
                self._reads.get(request, now, read)
            else:
                # Each read has a span of its own, as a Get has.
                context, stack = Context(), ExitStack()
                parent = asked.traceparent
                headers = {"traceparent": parent} if parent else self._call.trace_headers()
                context.run(stack.enter_context, self._around(PATH, headers))
                read.end_span = stack.close
                context.run(self._reads.get, request, now, read)
        except Exception as error:
            fail(read, error)
        if not read.reply:
            self._timer.watch(read.deadline)
        return read

    def _expire(self, now: float) -> float:
        for read in [read for read in self.unanswered.values() if read.deadline <= now]:
            if not read.reply:
                read.cancel(Code.DEADLINE_EXCEEDED, "Deadline Exceeded")
        return min([read.deadline for read in self.unanswered.values() if not read.reply] or [inf])

    async def _receive(self) -> None:
        """Takes the messages that the shortcut has left."""
        count = 0
        try:
            async for message in self._call:
                request = _parse(message)
                requests.check_count(len(request.reads), self._limits)
                requests.check_count(len(request.cancelled_ids), self._limits)
                reads, not_begun = request.reads, self._cancel(request.cancelled_ids)
                self._put_off_parsed(message, len(reads), iter(reads), not_begun, monotonic())
                if (count := count + 1) % _MESSAGES_PER_TURN == 0:
                    await asyncio.sleep(0)
                while self._backlog_bytes > self._backlog_limit() or self._error:
                    self._full_since = min(self._full_since, monotonic())
                    self._has_room.clear()
                    await self._has_room.wait()
        except DecodeError:
            self._end_with(CacheError(*_MALFORMED))
        except Exception as error:
            self._end_with(error)
        self.has_work.set()

    def _put_off_plain(self, message: bytes, now: float) -> bool:
        """Adds a usual message to the backlog, unparsed. False if it is not one, or must wait."""
        count, backlog = len(plain_requests(message)), self._backlog
        if not 0 < count <= self._max_reads or self._backlog_bytes > self._backlog_limit():
            return False
        last = backlog[-1] if backlog else None
        if last is None or last.arrived_at != now or not last.has_room:
            self._put_off(_Waiting(message, count, now))
        elif self._hold(size := len(message) + _JOINED_MESSAGE_BYTES):
            last.messages.append(message)
            last.count += count
            last.size += size
        return True

    def _put_off_parsed(
        self,
        message: bytes,
        count: int,
        reads: Iterator[pb.StreamRead],
        cancelled_ids: Sequence[int],
        now: float,
    ) -> None:
        waiting = _Waiting(b"", count, now)
        waiting.reads, waiting.cancelled_ids = reads, cancelled_ids
        waiting.size += len(message) + _MESSAGE_BYTES + count * _PARSED_READ_BYTES
        self._put_off(waiting)

    def _put_off(self, waiting: _Waiting) -> None:
        if not self._error and self._hold(waiting.size):
            self._backlog.append(waiting)
            self.has_work.set()

    def _hold(self, size: int) -> bool:
        """Counts more bytes in the backlog. If there is no room for them, it ends the call."""
        try:
            self.account.hold_request(size)
        except StatusError as error:
            self._end_with(error)
            return False
        self._backlog_bytes += size
        return True

    def _work(self) -> None:
        """Begins some of the backlog's reads."""
        backlog, now, room = self._backlog, monotonic(), self._room()
        parts: Parts = []
        while backlog:
            waiting = backlog[0]
            if waiting.reads is None:
                try:
                    waiting.reads = iter(_parse(b"".join(waiting.messages)).reads[:])
                except DecodeError:
                    self._end_with(CacheError(*_MALFORMED))
                    break
            if (room := self._begin(waiting.reads, waiting.arrived_at, now, parts, room)) < 0:
                break
            backlog.popleft()
            self._backlog_bytes -= waiting.size
            self.account.hold_request(-waiting.size)
            self._cancel(waiting.cancelled_ids)
            if monotonic() > now + _WORK_SECONDS:
                break
        if self._backlog_bytes < self._backlog_limit() / 2:
            self._full_since = inf
        self._hits = parts
        self._has_room.set()
        self.has_work.set()

    def _end_with(self, error: BaseException) -> None:
        self._error = self._error or error
        self._backlog.clear()
        self.account.waiting.pop(self, None)
        self.account.hold_request(-self._backlog_bytes)
        self._backlog_bytes = 0
        self.has_work.set()
