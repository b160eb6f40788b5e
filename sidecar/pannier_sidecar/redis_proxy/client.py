"""One client's connection to the proxy, with its own connection to Redis.

Commands are taken in order. A read is answered from L1 only while nothing before it is unanswered,
and while it waits for a fill, nothing after it is sent. So a pipeline means what it does on Redis.
"""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Final, cast

import hiredis

from pannier_sidecar.fleet.redis.connection import Address
from pannier_sidecar.redis_proxy.commands import Command, Kind
from pannier_sidecar.redis_proxy.conversation import Conversation
from pannier_sidecar.redis_proxy.copies import ABSENT, UNCACHEABLE, Copies
from pannier_sidecar.redis_proxy.framer import INCOMPLETE, Framer, UnusualRequest
from pannier_sidecar.rpc.transport.scheduler import Scheduler

# One read can hold thousands of commands. They are served this much at a time.
_SLICE_BYTES: Final = 16 << 10
# A piece of work also ends with this much in replies.
_REPLY_BYTES: Final = 256 << 10
# A longer command is passed on as it arrives, and its keys count as unknown.
_WHOLE_BYTES: Final = 256 << 10
# Past this much in unread replies, large hits are left to Redis. At twice this, clients go.
SHORT_BYTES = 32 << 20
_SMALL_REPLY_BYTES: Final = 16 << 10
# Redis may close a connection that it hears nothing on, while L1 answers all of its reads.
_PROBE_INTERVAL: Final = 10.0
# A client that has been sent its last reply gets this long to close first.
_PATIENCE_SECONDS: Final = 0.4
_NAME_AND_KEY: Final = re.compile(
    rb"\*\d+\r\n\$\d+\r\n(\w{1,32})\r\n(?:\$\d+\r\n(.{1,1024}?)\r\n)?"
)
_ABSENT_IN_RESP2: Final = b"$-1\r\n"
_WAIT: Final = b""


class Port:
    """What all of the proxy's clients share."""

    def __init__(self, copies: Copies, user: bytes, database: int, max_reply_bytes: int) -> None:
        self.copies = copies
        self.user = user
        self.database = database
        self.max_reply_bytes = max_reply_bytes
        self.scheduler = Scheduler()
        self.on_stranger: Callable[[], object] = lambda: None
        """Called when a read passes through only because of its user or database."""
        self.on_dropped: Callable[[], object] = lambda: None
        self.unread_bytes = 0
        self._unread: dict[Client, int] = {}

    def note_unread(self, client: "Client", size: int) -> None:
        """Counts what a client's socket has not taken. Past the cap, the longest stalled go."""
        self.unread_bytes += size - self._unread.get(client, 0)
        if not size:
            self._unread.pop(client, None)
            return
        self._unread[client] = size
        while self.unread_bytes > 2 * SHORT_BYTES:
            self.on_dropped()
            next(iter(self._unread)).abort()


class Upstream(asyncio.Protocol):
    def __init__(self, client: "Client") -> None:
        self._client = client

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._client.on_upstream(cast(asyncio.Transport, transport))

    def data_received(self, data: bytes) -> None:
        self._client.on_replies(data)

    def pause_writing(self) -> None:
        self._client.set_upstream_full(True)

    def resume_writing(self) -> None:
        self._client.set_upstream_full(False)

    def connection_lost(self, exc: Exception | None) -> None:
        # A write that fails ends the transport, though Redis's last words may still be unread.
        if exc is not None and self._transport.get_extra_info("sslcontext") is None:
            with suppress(OSError):
                if data := os.read(self._transport.get_extra_info("socket").fileno(), 1 << 16):
                    self._client.on_replies(data)
        self._client.finish()


class Client(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, port: Port, on_made: Callable[["Client"], None]) -> None:
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.address: Address | None = None
        """Its server, once that is known."""
        self._port = port
        self._copies = port.copies
        self._scheduler = port.scheduler
        self._on_made = on_made
        self._conversation = Conversation(port.copies)
        self._upstream: asyncio.Transport | None = None
        self._framer = Framer(of_requests=True)
        self._reader = hiredis.Reader()
        self._input = b""
        self._start = 0
        """Where in the input the next command begins."""
        self._scanned = 0
        self._needs_input = True
        self._queue: list[Command] = []
        self._is_inside_command = False
        """The first bytes of a long command have been sent."""
        self._is_raw = False
        """Its bytes pass unparsed."""
        self._is_waiting = False
        self._is_due = False
        self._is_reading = True
        self._is_output_full = False
        self._is_upstream_full = False
        self._has_ended = False
        """The client will send no more."""
        self._is_draining = False
        self._is_finished = False
        self._has_probed = False
        self._probe_at = monotonic() + _PROBE_INTERVAL

    # The client's socket.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._on_made(self)

    def data_received(self, data: bytes) -> None:
        if self._is_finished or (self._is_draining and not self._is_inside_command):
            return
        if self._start < len(self._input):
            data, self._scanned = self._input[self._start :] + data, self._scanned - self._start
        else:
            self._scanned = 0
        self._input, self._start, self._needs_input = data, 0, False
        scheduler, now = self._scheduler, monotonic()
        if not self._is_due and (now <= scheduler.turn_ends_at or scheduler.begin_turn(now)):
            self._work(now)
        else:
            self._serve_soon()
            self._set_reading(len(data) <= _SLICE_BYTES)

    def eof_received(self) -> bool:
        self._has_ended = True
        self._serve_soon()
        return not self._is_finished

    def pause_writing(self) -> None:
        """Leaves further replies in Redis. A client may send a whole pipeline before it reads."""
        self._is_output_full = True
        if self._upstream is not None and not self._upstream.is_closing():
            self._upstream.pause_reading()
        self._port.note_unread(self, self._transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        self._is_output_full = False
        self._port.note_unread(self, 0)
        if self._upstream is not None and not self._upstream.is_closing():
            self._upstream.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_ended = True
        self.resume_writing()
        self._serve_soon()
        self.closed.set_result(None)

    # Its connection to Redis.

    def on_upstream(self, transport: asyncio.Transport) -> None:
        self._upstream = transport
        if self._is_finished:
            transport.abort()
        else:
            self._serve()

    def set_upstream_full(self, is_full: bool) -> None:
        self._is_upstream_full = is_full
        self._serve_soon()

    def on_replies(self, data: bytes) -> None:
        conversation = self._conversation
        was_probing = conversation.probe is not None
        if data := conversation.receive(data):
            self._scheduler.write(self._transport, data)
        if self._has_ended or self._is_draining or (was_probing and self._queue):
            self._serve_soon()

    # How it ends.

    def drain(self) -> None:
        """Takes no more commands, and closes once those that can be answered soon have been."""
        self._is_draining = True
        self._serve_soon()

    def refuse(self, reason: str) -> None:
        self._transport.write(b"-ERR %b\r\n" % reason.encode())
        self.finish()

    def finish(self) -> None:
        """Closes, after the replies so far."""
        if not self._is_finished:
            self._stop()
            # This follows the writes that the scheduler delays.
            asyncio.get_running_loop().call_soon(self._hang_up)

    def abort(self) -> None:
        self._stop()
        self._port.note_unread(self, 0)
        self._transport.abort()

    def _stop(self) -> None:
        self._is_finished, self._input, self._start = True, b"", 0
        self._queue = []
        if self._upstream is not None:
            self._upstream.abort()

    def _hang_up(self) -> None:
        """Lets the client close first: bytes sent to a closed socket would cost it our last."""
        if self._has_ended:
            self._transport.close()
        elif not self._transport.is_closing():
            self._set_reading(True)
            self._transport.write_eof()
            asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, self._transport.close)

    def _end_if_done(self) -> None:
        conversation = self._conversation
        is_stopping = self._is_draining and not self._is_inside_command
        if self._has_ended or (is_stopping and conversation.is_opaque):
            # This follows the writes that the scheduler delays.
            asyncio.get_running_loop().call_soon(self._end_upstream)
        elif is_stopping and (
            not conversation.unanswered_count or conversation.unanswered[0].may_block
        ):
            self.finish()

    def _end_upstream(self) -> None:
        """Tells Redis that no more is coming. It answers what it has been sent, and closes."""
        if (upstream := self._upstream) is not None and not upstream.is_closing():
            is_heard = upstream.can_write_eof() and not self.closed.done()
            (upstream.write_eof if is_heard else upstream.close)()

    # Its commands.

    def _serve_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._scheduler.enqueue(self._serve)

    def _serve(self) -> None:
        self._is_due = False
        self._work(monotonic())

    def _resume(self) -> None:
        self._is_waiting = False
        self._work(monotonic())

    def _work(self, now: float) -> None:
        """Serves a slice of the input, as far as it can without waiting."""
        if self._is_finished:
            return
        upstream = self._upstream
        if upstream is not None and not (self._is_waiting or self._is_upstream_full):
            if not (self._queue or self._needs_input):
                self._parse(upstream)
            if self._take_commands(upstream, now) or not (self._queue or self._needs_input):
                self._serve_soon()
            elif not self._queue:
                self._end_if_done()
        self._set_reading(len(self._input) - self._scanned <= _SLICE_BYTES)

    def _set_reading(self, is_wanted: bool) -> None:
        if is_wanted != self._is_reading and not (self._has_ended or self._transport.is_closing()):
            self._is_reading = is_wanted
            (self._transport.resume_reading if is_wanted else self._transport.pause_reading)()

    def _parse(self, upstream: asyncio.Transport) -> None:
        """Queues a slice of the input's whole commands, or passes on what cannot be queued."""
        data, end, ends = self._input, self._start, list[int]()
        stop = min(end + _SLICE_BYTES, len(data))
        try:
            while not self._is_raw and end < stop:
                if (end := self._framer.end_of(data, self._scanned)) == INCOMPLETE:
                    self._scanned = self._framer.resume_at
                    break
                self._scanned = end
                if self._is_inside_command:
                    self._pass_piece(upstream, end, is_last=True)
                else:
                    ends.append(end)
        except UnusualRequest:
            self._is_raw = True
        self._queue_commands(ends)
        if end == INCOMPLETE and not self._is_raw:
            # What is announced counts too, since Redis may refuse a length at once.
            size = len(data) - self._start + self._framer.awaited_bytes
            is_long = self._is_inside_command or size > _WHOLE_BYTES
            if is_long and not self._queue:
                self._pass_piece(upstream, self._scanned, is_last=False)
            self._needs_input = not (is_long and self._queue)
            return
        if self._is_raw and not self._queue and self._start < len(data):
            self._conversation.note_unparsed(rest := data[self._start :])
            self._scheduler.write(upstream, rest)
            self._start, self._is_inside_command = len(data), False
        if self._start == len(data):
            self._input, self._start, self._scanned, self._needs_input = b"", 0, 0, True

    def _queue_commands(self, ends: list[int]) -> None:
        """Parses the input's next commands, which end at these places."""
        if not ends:
            return
        data, next_arguments = self._input, self._reader.gets
        self._reader.feed(data, self._start, ends[-1] - self._start)
        try:
            for end in ends:
                self._queue.append(Command(next_arguments(), data, self._start, end))
                self._start = end
        except hiredis.ProtocolError:
            self._is_raw = True

    def _pass_piece(self, upstream: asyncio.Transport, end: int, *, is_last: bool) -> None:
        if not self._is_inside_command:
            match = _NAME_AND_KEY.match(self._input, self._start)
            command = Command([word for word in match.groups() if word] if match else [b"?"])
            self._count(command, False, monotonic())
            if not match or command.kind is Kind.STATE or command.kind is Kind.SUBSCRIPTION:
                self._conversation.become_opaque(may_write=True)
            elif command.kind is Kind.WRITE:
                command.kind = Kind.UNKNOWN
            self._conversation.note_sent(command)
        self._scheduler.write(upstream, self._input[self._start : end])
        self._start = self._scanned = end
        self._is_inside_command = not is_last

    def _take_commands(self, upstream: asyncio.Transport, now: float) -> bool:
        """Answers or sends the queued commands. Returns whether it has stopped only to yield."""
        queue, conversation = self._queue, self._conversation
        replies: list[bytes] = []
        passed: list[bytes] = []
        size = taken = 0
        while taken < len(queue) and size < _REPLY_BYTES:
            command = queue[taken]
            reply = self._answer(command, taken, passed, now) if command.is_read else None
            if reply is not None and not reply:
                break
            taken += 1
            if reply is None:
                passed.append(command.take_bytes())
                self._count(command, False, now)
                conversation.note_sent(command)
            else:
                self._count(command, True, now)
                replies.append(reply)
                size += len(reply)
        self._queue = queue[taken:]
        if passed:
            self._probe_at = now + _PROBE_INTERVAL
        elif replies and now > self._probe_at and conversation.probe is None:
            self._probe_at = now + _PROBE_INTERVAL
            passed.append(conversation.send_probe())
        if replies:
            self._scheduler.write(self._transport, b"".join(replies))
        if passed:
            self._scheduler.write(upstream, b"".join(passed))
        return size >= _REPLY_BYTES

    def _answer(
        self, command: Command, place: int, passed: list[bytes], now: float
    ) -> bytes | None:
        """The read's reply from L1, or _WAIT, or None if it is to pass through."""
        conversation, copies, port = self._conversation, self._copies, self._port
        if conversation.unanswered_count or now >= copies.trusted_until or self._is_output_full:
            return None
        if not (
            conversation.is_plain and conversation.is_between_replies and copies.covers(command)
        ):
            return None
        if not self._is_ours():
            if conversation.is_accepted:
                port.on_stranger()
            return None
        if self.closed.done():
            return None
        if not conversation.is_accepted:
            # A connection that has not logged in may need no login. Only Redis can tell.
            if not self._has_probed:
                self._has_probed = True
                passed.append(conversation.send_probe())
            return None if conversation.probe is None else _WAIT
        if command.has_waited:
            return self._from_l1(command, now)
        if copies.is_current and (reply := self._from_l1(command, now)) is not None:
            return reply
        return _WAIT if self._wait_for_fills(self._queue[place:], now) else None

    def _is_ours(self) -> bool:
        conversation, port = self._conversation, self._port
        return conversation.user == port.user and conversation.database == port.database

    def _from_l1(self, command: Command, now: float) -> bytes | None:
        port = self._port
        is_short = port.unread_bytes > 0 and port.unread_bytes > SHORT_BYTES
        room = _SMALL_REPLY_BYTES if is_short else port.max_reply_bytes
        if command.kind is Kind.GET:
            return self._reply_for(command.keys[0], command, room, now)
        parts = [b"*%d\r\n" % len(command.keys)]
        for key in command.keys:
            if (reply := self._reply_for(key, command, room, now)) is None:
                return None
            parts.append(reply)
            room -= len(reply)
        return b"".join(parts)

    def _reply_for(self, key: str, command: Command, room: int, now: float) -> bytes | None:
        if (reply := self._copies.hit(key, now)) is None:
            return None
        if reply == UNCACHEABLE or len(reply) > room:
            command.has_waited = True  # A fill would not help.
            return None
        return _ABSENT_IN_RESP2 if reply == ABSENT and not self._conversation.is_resp3 else reply

    def _wait_for_fills(self, commands: list[Command], now: float) -> bool:
        """Fills the keys of the reads that come first, together. Returns whether it waits."""
        copies = self._copies
        if commands[0].has_waited:
            return False
        for command in commands:
            if not (command.is_read and copies.covers(command)):
                break
            command.has_waited = True
            missing = [key for key in command.keys if not copies.table.holds(key, now)]
            command.misses = [key for key in missing if not copies.fill(key, now)]
        self._is_waiting = copies.when_ready(self._resume)
        return self._is_waiting

    def _count(self, command: Command, is_answered: bool, now: float) -> None:
        forecast = self._copies.forecast
        if command.kind is Kind.WRITE:
            for key in command.keys:
                forecast.count_write(key)
        elif is_answered:
            forecast.count_answered(command.keys, command.misses)
        elif command.is_read:
            # Had the earlier reads been cached too, they would have held none of these back.
            conversation = self._conversation
            is_first = conversation.unanswered_count == conversation.unanswered_reads
            may_hit = is_first and conversation.is_plain and self._is_ours()
            for key in command.keys:
                self._copies.measure(key, now, may_hit)
