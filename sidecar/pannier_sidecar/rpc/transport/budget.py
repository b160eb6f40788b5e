"""Bounds the memory that a server holds for its clients: unread replies and waiting requests.

The bound is kept before a call starts. A connection starts calls only while its unread replies are
within the budget's allowance, which shrinks as memory fills. Calls that are already under way can
still bring more than fits, so past a last limit a large reply is refused.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable
from time import monotonic
from typing import Protocol

import structlog
from grpc import StatusCode

from pannier_sidecar.episodes import Episodes
from pannier_sidecar.rpc.transport.wire import StatusError

log = structlog.get_logger()

CAUSES = {
    "late_read": "the sidecar is short of CPU: a read used half its deadline in waiting to begin",
    "stalled_reader": "a client stopped reading its replies while memory was short",
    "stalled_request": "a large request stalled halfway while others were waiting",
    "unread_replies": "the replies that clients have not read are at their limit",
    "waiting_requests": "the requests that are unfinished or waiting are at their limit",
}
# Stalls are counted in sweeps, not in seconds, so that a pause of our own blames no client.
SWEEP_SECONDS = 0.1
_STALLED_SWEEPS = 10
# A client that moves less than this in all those sweeps has stalled.
_PROGRESS_BYTES = 32 << 10
# Past this much in all, memory is short: the allowance shrinks, and stalled clients are dropped.
BUFFER_BYTES = 32 << 20
_ALLOWANCE_BYTES = 8 << 20
_SHORT_ALLOWANCE_BYTES = 128 << 10
# A connection that holds no more than this is not the cause, and is never dropped.
_NEGLIGIBLE_BYTES = 16 << 10

# A reply up to this size is never refused, since the allowance is bound enough for it.
SMALL_REPLY_BYTES = 2048
# Past this much in large replies, no call starts until the clients have read down to BUFFER_BYTES.
# The pause is short, so that clients which do not read cannot stop the others.
_PAUSE_BYTES = 64 << 20
_PAUSE_SWEEPS = 3
MAX_REPLY_BYTES = 96 << 20
MAX_REQUEST_BYTES = 64 << 20
# The room for large requests. It is small, since each is copied several times on its way to Redis.
UPLOAD_BYTES = 12 << 20
# A short list of many keys costs as much as a large value.
_LEAST_TURN_BYTES = 512 << 10


def refusal(cause: str, limit_bytes: int | None = None) -> StatusError:
    limit = f" of {limit_bytes} bytes" if limit_bytes else ""
    return StatusError(StatusCode.RESOURCE_EXHAUSTED, CAUSES[cause] + limit)


def is_too_late(waited: float, timeout: float) -> bool:
    """Whether a read has used half its timeout in waiting.

    Refusing such reads keeps the queue short enough for the others to be answered in time.
    """
    return waited > timeout / 2


class Shedding:
    """The ways in which the transport sheds load. Each has a count and a log line."""

    def __init__(self, counts: Counter[str]) -> None:
        counts.update(dict.fromkeys(CAUSES, 0))
        self._counts = counts
        self._episodes = Episodes()

    def __call__(self, cause: str, limit_bytes: int | None = None) -> StatusError:
        """Counts one case, and returns the refusal to give the caller."""
        self.count(cause, monotonic())
        return refusal(cause, limit_bytes)

    def count(self, cause: str, now: float) -> None:
        self._counts[cause] += 1
        if self._episodes.begins(cause, now):
            log.warning(CAUSES[cause], cause=cause)


class Progress:
    """Tells a slow client from one that has stopped."""

    moved_bytes = 0
    _idle_sweeps = 0

    def restart(self) -> None:
        self.moved_bytes = self._idle_sweeps = 0

    def has_stalled(self) -> bool:
        """Whether the client has stopped. It is asked once in each sweep."""
        self._idle_sweeps += 1
        if self.moved_bytes >= _PROGRESS_BYTES:
            self.restart()
        return self._idle_sweeps >= _STALLED_SWEEPS


class MemoryBudget:
    def __init__(self, shed_counts: Counter[str]) -> None:
        self.allowance_bytes = _ALLOWANCE_BYTES
        self.has_room = True
        self.accounts: set[Account] = set()
        self.shed = Shedding(shed_counts)
        self.unread_bytes = 0
        self.request_bytes = 0
        self._large_bytes = 0
        self._streams_by_reply: dict[int, int] = {}  # by the identity of a large reply
        self._latest_reply = b""
        self._full_sweeps: int | None = None  # since the pause began, or None if there is room
        self._timer: asyncio.TimerHandle | None = None

    def admit_reply(self, reply: bytes) -> bytes:
        """Returns the copy to send. The callers of a stampede share one, which counts once."""
        if reply != self._latest_reply:
            self._latest_reply = reply
        is_held = id(self._latest_reply) in self._streams_by_reply
        if self._large_bytes > MAX_REPLY_BYTES and not is_held:
            raise self.shed("unread_replies", MAX_REPLY_BYTES)
        return self._latest_reply

    def hold_reply(self, reply: bytes) -> None:
        if not (streams := self._streams_by_reply.get(id(reply), 0)):
            self._large_bytes += len(reply)
        self._streams_by_reply[id(reply)] = streams + 1

    def release_reply(self, reply: bytes) -> None:
        if streams := self._streams_by_reply.pop(id(reply)) - 1:
            self._streams_by_reply[id(reply)] = streams
            return
        self._large_bytes -= len(reply)
        if self._full_sweeps is not None and self._large_bytes < BUFFER_BYTES:
            self._full_sweeps = None
            self._wake_all()

    def is_short(self) -> bool:
        return self.unread_bytes + self.request_bytes > BUFFER_BYTES

    def adjust(self) -> None:
        """Sets the allowance after a change in what is held."""
        if self._full_sweeps is None and self._large_bytes > _PAUSE_BYTES:
            self._full_sweeps = 0
        if self._full_sweeps is not None and self._full_sweeps < _PAUSE_SWEEPS:
            self.allowance_bytes = -1
        else:
            self.allowance_bytes = _SHORT_ALLOWANCE_BYTES if self.is_short() else _ALLOWANCE_BYTES
        self.has_room = self.allowance_bytes == _ALLOWANCE_BYTES and self._full_sweeps is None
        if self.allowance_bytes < _ALLOWANCE_BYTES and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._timer = None
        if self._full_sweeps is not None:
            self._full_sweeps += 1
        for account in list(self.accounts) if self.is_short() else ():
            if account.unread_bytes > _NEGLIGIBLE_BYTES and account.progress.has_stalled():
                self.shed("stalled_reader")
                account.abort()
        self._wake_all()

    def _wake_all(self) -> None:
        """Wakes the connections whose calls wait.

        Those who have gone longest without a large reply start their calls first.
        """
        self.adjust()
        waiting = [account for account in self.accounts if account.request_bytes]
        for account in sorted(waiting, key=lambda account: account.large_reply_at):
            account.wake()


class Account:
    """One connection's part of the budget."""

    def __init__(
        self, budget: MemoryBudget, wake: Callable[[], None], abort: Callable[[], None]
    ) -> None:
        self.budget = budget
        self.wake = wake
        self.abort = abort
        self.is_open = False
        self.unread_bytes = 0
        self.request_bytes = 0
        self.large_replies: dict[int, bytes] = {}  # by stream
        self.large_reply_at = monotonic()
        self.progress = Progress()

    def open(self) -> None:
        self.is_open = True
        self.budget.accounts.add(self)

    def may_start_calls(self) -> bool:
        return self.unread_bytes <= self.budget.allowance_bytes

    def set_unread(self, unread_bytes: int) -> None:
        if not self.unread_bytes:
            self.progress.restart()
        self.budget.unread_bytes += unread_bytes - self.unread_bytes
        self.unread_bytes = unread_bytes
        self.budget.adjust()

    def hold_request(self, more_bytes: int) -> None:
        """Counts more bytes of requests, or fewer.

        Raises StatusError at the limit, unless this connection holds too little to blame.
        """
        budget = self.budget
        is_over = budget.request_bytes + more_bytes > MAX_REQUEST_BYTES
        if more_bytes > 0 and is_over and self.request_bytes > _SHORT_ALLOWANCE_BYTES:
            raise budget.shed("waiting_requests", MAX_REQUEST_BYTES)
        self.request_bytes += more_bytes
        budget.request_bytes += more_bytes
        budget.adjust()

    def hold_reply(self, stream_id: int, reply: bytes) -> None:
        self.large_reply_at = monotonic()
        self.large_replies[stream_id] = reply
        self.budget.hold_reply(reply)

    def release_reply(self, stream_id: int) -> None:
        if reply := self.large_replies.pop(stream_id, None):
            self.budget.release_reply(reply)

    def close(self) -> None:
        self.is_open = False
        self.budget.accounts.discard(self)
        self.set_unread(0)
        for stream_id in list(self.large_replies):
            self.release_reply(stream_id)


class Upload(Protocol):
    progress: Progress

    def take_turn(self) -> None: ...
    def lose_turn(self) -> None:
        """Ends the turn. Nothing has arrived for a second while others were waiting."""


class Uploads:
    """Lets large requests take turns. Flow control keeps the others in their clients meanwhile."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[Upload, int] = OrderedDict()
        self._turns: dict[Upload, int] = {}
        self._free_bytes = UPLOAD_BYTES
        self._takes_newest = False
        self._timer: asyncio.TimerHandle | None = None

    def enter(self, upload: Upload, size: int) -> None:
        self._waiting[upload] = max(size, _LEAST_TURN_BYTES)
        self._admit()

    def leave(self, upload: Upload) -> None:
        self._waiting.pop(upload, None)
        if size := self._turns.pop(upload, 0):
            self._free_bytes += size
            self._admit()

    def _admit(self) -> None:
        """Admits while any room is free, so that no request is too large for it."""
        while self._waiting and self._free_bytes > 0:
            # From both ends in turn: nobody starves, or waits out a whole crowd of stalled clients.
            self._takes_newest = not self._takes_newest
            upload, size = self._waiting.popitem(last=self._takes_newest)
            self._turns[upload] = size
            self._free_bytes -= size
            upload.take_turn()
        if self._waiting and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._timer = None
        for upload in list(self._turns) if self._waiting else ():
            if upload.progress.has_stalled():
                upload.lose_turn()
        self._admit()
