"""One account of the bytes that a server holds for its clients: requests, and replies unsent.

It has a cap for each connection and a cap for all, and its thresholds follow from those two.
Back-pressure comes first, so a client that reads and sends is only slowed:

- A connection starts calls only while its unread replies are within the allowance.
- A large request stays in its client, behind a closed window, until it has a turn.

Shedding is for what back-pressure cannot stop. A client that has stalled loses what it holds once
others need the room. Calls that are already under way can still bring more than fits, so at the cap
for all a large reply is refused.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic
from typing import Final, Protocol

import structlog

from pannier_sidecar.cache.model import Code
from pannier_sidecar.episodes import Episodes
from pannier_sidecar.rpc.transport.scheduler import TURN_SECONDS
from pannier_sidecar.rpc.transport.wire import StatusError

log = structlog.get_logger()

CONNECTION_BYTES: Final = 8 << 20
TOTAL_BYTES: Final = 96 << 20

# Past this, memory is short until a third of it is free again. The other half of the cap is for
# the calls that are under way.
SHORT_BYTES = TOTAL_BYTES // 2
# The allowance while memory is short. A connection that holds no more is not the cause.
_SHORT_ALLOWANCE_BYTES: Final = CONNECTION_BYTES // 64
# Requests never take all the room, or they would keep every large reply out.
REQUEST_BYTES: Final = TOTAL_BYTES * 2 // 3
# The room for turns. It is small, since a request is copied several times on its way to Redis.
UPLOAD_BYTES: Final = TOTAL_BYTES // 8
# A short list of many keys costs as much as a large value.
_LEAST_TURN_BYTES: Final = UPLOAD_BYTES // 24
# A reply up to this size is never refused, since the allowance is bound enough for it.
SMALL_REPLY_BYTES: Final = 2048
# What an open stream costs in libnghttp2 and here, roughly.
STREAM_BYTES: Final = 2048

# Stalls are counted in sweeps, not in seconds, so that a pause of our own blames no client.
_SWEEP_SECONDS: Final = 0.1
_STALLED_SWEEPS: Final = 10
# A client that moves less than this in all those sweeps has stalled, unless it has no more to read.
_PROGRESS_BYTES: Final = 32 << 10
# When memory becomes short, no call starts while the clients read their large replies. The pause
# is short, so that clients which do not read cannot stop the others.
_PAUSE_SWEEPS: Final = 3
# So many waiting calls start in one piece of the scheduler's work.
_CALLS_AT_A_TIME: Final = 32

CAUSES: Final = {
    "late_read": "the sidecar is short of CPU: a read used half its deadline in waiting to begin",
    "memory_full": f"requests and unread replies are at their limit of {TOTAL_BYTES} bytes",
    "stalled_client": "a client stalled in reading or sending while others needed the memory",
}


def refusal(cause: str) -> StatusError:
    return StatusError(Code.RESOURCE_EXHAUSTED, CAUSES[cause])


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


class Upload(Protocol):
    progress: Progress

    def take_turn(self) -> None: ...
    def lose_turn(self) -> None:
        """Ends the turn. Nothing has arrived for a second while others were waiting."""


class Budget:
    """What all the connections of a server hold."""

    def __init__(self) -> None:
        self.allowance_bytes = CONNECTION_BYTES
        self.is_short = False
        self.held_bytes = 0
        self.request_bytes = 0
        self.accounts: set[Account] = set()
        self.shed_counts = dict.fromkeys(CAUSES, 0)
        self._episodes = Episodes()
        self._holders: dict[int, int] = {}  # how many calls have a large reply, by its identity
        self._latest_reply = b""
        self._uploads: OrderedDict[Upload, int] = OrderedDict()  # those that wait for a turn
        self._turns: dict[Upload, int] = {}
        self._takes_newest = False
        self._short_sweeps = 0
        self._timer: asyncio.TimerHandle | None = None

    def charge(self, more_bytes: int) -> None:
        """Counts more bytes, or fewer, and sets the allowance."""
        self.held_bytes += more_bytes
        self.is_short = self.held_bytes > (SHORT_BYTES * 2 // 3 if self.is_short else SHORT_BYTES)
        before = self.allowance_bytes
        if self.is_short:
            is_paused = self._holders and self._short_sweeps < _PAUSE_SWEEPS
            self.allowance_bytes = -1 if is_paused else _SHORT_ALLOWANCE_BYTES
        else:
            self.allowance_bytes, self._short_sweeps = CONNECTION_BYTES, 0
        if self.allowance_bytes > before:
            # Those who have gone longest without a large reply start their calls first.
            waiting = [account for account in self.accounts if account.waiting]
            for account in sorted(waiting, key=lambda account: account.large_reply_at):
                account.wake()
        self._sweep_soon()

    def shed(self, cause: str, now: float) -> None:
        """Counts one call or connection that is shed, and logs the first of an episode."""
        self.shed_counts[cause] += 1
        if self._episodes.begins(cause, now):
            log.warning(CAUSES[cause], cause=cause)

    def refuse(self, cause: str) -> StatusError:
        self.shed(cause, monotonic())
        return refusal(cause)

    def sheds_late_read(self, waited: float, timeout: float, now: float) -> bool:
        """Whether a read has used half its timeout in waiting. If so, it is counted as refused.

        Refusing such reads keeps the queue short enough for the others to be answered in time.
        """
        if is_late := waited > timeout / 2:
            self.shed("late_read", now)
        return is_late

    def admit_reply(self, reply: bytes) -> bytes:
        """Returns the copy to hold. The callers of a stampede share one, which counts once.

        Raises StatusError at the cap.
        """
        if len(reply) <= SMALL_REPLY_BYTES:
            return reply
        if reply != self._latest_reply:
            self._latest_reply = reply
        if self.held_bytes > TOTAL_BYTES and id(self._latest_reply) not in self._holders:
            raise self.refuse("memory_full")
        return self._latest_reply

    def count_holder(self, reply: bytes, change: int) -> None:
        """Counts one more call that has this large reply, or one fewer."""
        before = self._holders.pop(id(reply), 0)
        if after := before + change:
            self._holders[id(reply)] = after
        self.charge(change * (STREAM_BYTES if before and after else STREAM_BYTES + len(reply)))

    def ask_for_turn(self, upload: Upload, size: int) -> None:
        self._uploads[upload] = max(size, _LEAST_TURN_BYTES)
        self._give_turns()
        self._sweep_soon()

    def end_turn(self, upload: Upload) -> None:
        self._uploads.pop(upload, None)
        if size := self._turns.pop(upload, 0):
            self.charge(-size)
            self._give_turns()

    def _give_turns(self) -> None:
        """Gives turns while any room is free, so that no request is too large for it."""
        while self._uploads and sum(self._turns.values()) < UPLOAD_BYTES:
            # From both ends in turn: nobody starves, or waits out a whole crowd of stalled clients.
            self._takes_newest = not self._takes_newest
            upload, size = self._uploads.popitem(last=self._takes_newest)
            self._turns[upload] = size
            self.charge(size)
            upload.take_turn()

    def _sweep_soon(self) -> None:
        if (self.is_short or self._uploads) and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        """Sheds the clients that have stalled, if others need what they hold."""
        for upload in list(self._turns) if self._uploads else ():
            if upload.progress.has_stalled():
                upload.lose_turn()
        for account in list(self.accounts) if self.is_short else ():
            is_to_blame = account.unread_bytes > _PROGRESS_BYTES
            if account.drop and is_to_blame and account.progress.has_stalled():
                self.shed("stalled_client", monotonic())
                account.drop()
        self._timer = None
        self._short_sweeps += 1
        self.charge(0)


class Account:
    """One connection's part of the budget."""

    def __init__(
        self, budget: Budget, wake: Callable[[], object], drop: Callable[[], None] | None
    ) -> None:
        """Opens an account. `wake` must lead to `start_waiting`, and `drop` ends the connection."""
        self.budget = budget
        self.wake = wake
        self.drop = drop
        self.unread_bytes = 0
        self.waiting: dict[object, Callable[[], None]] = {}
        """The work that waits for the client to read earlier replies, by its owner."""
        self.large_reply_at = monotonic()
        self.progress = Progress()
        self._request_bytes = 0

    def may_start_calls(self) -> bool:
        return self.unread_bytes <= self.budget.allowance_bytes

    def wait_for_room(self, owner: object, work: Callable[[], None]) -> None:
        """Runs a small piece of work once the connection may start calls, and it is its turn."""
        self.waiting[owner] = work
        self.wake()

    def start_waiting(self) -> None:
        until = monotonic() + TURN_SECONDS
        for _ in range(_CALLS_AT_A_TIME):
            if not (self.waiting and self.may_start_calls()):
                return
            self.waiting.pop(next(iter(self.waiting)))()
            if monotonic() >= until:
                break
        if self.waiting:
            self.wake()

    def hold_request(self, more_bytes: int) -> None:
        """Counts more bytes of requests, or fewer.

        Raises StatusError at the cap, unless this connection holds too little to blame.
        """
        budget = self.budget
        room = min(REQUEST_BYTES - budget.request_bytes, TOTAL_BYTES - budget.held_bytes)
        if more_bytes > max(room, 0) and self._request_bytes > _SHORT_ALLOWANCE_BYTES:
            raise budget.refuse("memory_full")
        self._request_bytes += more_bytes
        budget.request_bytes += more_bytes
        budget.charge(more_bytes)

    def hold_reply(self, reply: bytes) -> None:
        """Counts a large reply, whole, until its release. A small one counts with the buffers."""
        if len(reply) > SMALL_REPLY_BYTES:
            self.large_reply_at = monotonic()
            self._count_unread(len(reply))
            self.budget.count_holder(reply, 1)

    def release_reply(self, reply: bytes) -> None:
        if len(reply) > SMALL_REPLY_BYTES:
            self._count_unread(-len(reply))
            self.budget.count_holder(reply, -1)

    def hold_buffers(self, more_bytes: int) -> None:
        """Counts more bytes that wait to be sent, or fewer."""
        self._count_unread(more_bytes)
        self.budget.charge(more_bytes)

    def _count_unread(self, more_bytes: int) -> None:
        if not self.unread_bytes:
            self.progress.restart()
        self.unread_bytes += more_bytes
        if more_bytes < 0 and self.waiting and self.may_start_calls():
            self.wake()
