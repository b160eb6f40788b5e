"""Whether a client's sidecar is there, and how long a call should wait for one that is not.

A sidecar that has gone refuses connections. One that is frozen only keeps silent, as one that waits
for a slow origin or loader does. A *probe* tells those two apart: a Describe, which a running
sidecar answers at once. It is sent after a timeout, and while a caller waits for another's load.

Probes run in a thread that lives until one is answered, so no caller waits for them, and they
outlast an event loop.
"""

import os
import time
import weakref
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from pannier.errors import PannierError, Unreachable
from pannier.io import forks
from pannier.io.http2 import Broken
from pannier.io.runtime import NotConnected, Target, finish
from pannier.io.threads import Threads

FROZEN_AFTER_TIMEOUTS = 3
# The shares of `connect_wait` that calls wait for a sidecar which has answered before.
FALL_BACK_SHARE, NO_FALL_BACK_SHARE = 1 / 8, 1 / 2
# How often a probe is tried while connections are refused, and its result is looked for.
POLL_SECONDS = 0.05
# A probe that follows an unanswered one waits this long, since each leaves a connection behind.
LONG_PROBE_SECONDS = 5


class Caller(NamedTuple):
    """What a request is to its caller."""

    can_fall_back: bool = False
    waits_for_load: bool = False
    counts_errors: bool = True

    @property
    def uncounted(self) -> "Caller":
        """For a request whose failure is counted elsewhere."""
        return Caller(self.can_fall_back, self.waits_for_load, counts_errors=False)


NEEDS_ANSWER = Caller()
CAN_FALL_BACK = Caller(can_fall_back=True)
WAITS_FOR_LOAD = Caller(can_fall_back=True, waits_for_load=True)
HOUSEKEEPING = CAN_FALL_BACK.uncounted


@dataclass(slots=True)
class Counts:
    """Those of `Stats` that have no other owner.

    Add only a number that is already in hand: Python then switches no thread inside the `+=`.
    """

    sidecar_hits: int = 0
    loads: int = 0
    fallbacks: int = 0
    errors: int = 0
    too_large: int = 0


class Health:
    def __init__(self, address: str, target: Target, timeout: float, connect_wait: float) -> None:
        self._address = address
        self._target = target
        self._probe_seconds = timeout / 2
        """Both the time between probes and a probe's deadline."""
        self._connect_wait = connect_wait
        self._has_answered = False
        self._probed_at = -self._probe_seconds
        self._probing_pid: int | None = None
        self.is_well = False
        """The last news was an answer. A call that sees this need not look at anything else."""
        self.forget_trouble()

    @property
    def is_connected(self) -> bool:
        return self._has_answered and self.away_since is None and not self._is_frozen

    def forget_trouble(self) -> None:
        """This also ends the probing."""
        self.away_since: float | None = None
        self._timeouts = 0
        self._is_probe_unanswered = False

    def note_answer(self) -> None:
        self.is_well = self._has_answered = True
        self.forget_trouble()

    def note_timeout(self) -> None:
        self._timeouts += 1
        self.is_well = False
        self._start_probe()

    def note_away(self, since: float, caller: Caller) -> float:
        """Notes a failure to connect. Returns the time at which the caller should give up."""
        self.away_since = since = self.away_since or since
        self.is_well = False
        share = FALL_BACK_SHARE if caller.can_fall_back else NO_FALL_BACK_SHARE
        return since + self._connect_wait * (share if self._has_answered else 1)

    def refuse_if_frozen(self) -> None:
        if self._is_frozen:
            raise self.unreachable("it is frozen")

    def watch(self, since: float) -> float:
        """Probes for a waiter. Returns how soon to call again, or raises to end the wait."""
        if self._is_probe_unanswered:
            raise self.unreachable("a probe got no answer")
        if (left := max(since, self._probed_at) + self._probe_seconds - monotonic()) > 0:
            return left
        self._start_probe()
        return POLL_SECONDS

    def unreachable(self, cause: object) -> Unreachable:
        return Unreachable(f"no sidecar answers at {self._address}: {str(cause) or 'timed out'}")

    @property
    def _is_frozen(self) -> bool:
        return self._timeouts >= FROZEN_AFTER_TIMEOUTS and self._is_probe_unanswered

    def _start_probe(self) -> None:
        pid, now = os.getpid(), monotonic()
        if self._probing_pid != pid and now >= self._probed_at + self._probe_seconds:
            self._probed_at, self._probing_pid = now, pid
            if not forks.start_thread(_probe_until_answered, weakref.ref(self), pid):
                self._probing_pid = None

    def _probe(self, pid: int) -> bool:
        """Sends one probe, and returns whether another is needed."""
        is_repeat = self._is_probe_unanswered
        is_answered = _answers(
            self._target, LONG_PROBE_SECONDS if is_repeat else self._probe_seconds
        )
        if os.getpid() != pid:
            return False  # A greenlet lives on in a forked child, which sends its own probes.
        if is_answered:
            self.note_answer()
        else:
            if not is_repeat:
                self._is_probe_unanswered, self.is_well = True, False
            time.sleep(POLL_SECONDS)
        if not (goes_on := self._is_probe_unanswered):
            self._probing_pid = None
        return goes_on


def _probe_until_answered(ref: "weakref.ref[Health]", pid: int) -> None:
    """It also ends once its client has been collected."""
    while (health := ref()) and health._probe(pid):
        del health


def _answers(target: Target, seconds: float) -> bool:
    runtime = Threads(target)
    forks.register(runtime)
    try:
        finish(runtime.connect(seconds))
        finish(runtime.call("Describe", b"", seconds))
    except (OSError, NotConnected, Broken, PannierError) as error:
        return isinstance(error, PannierError) and error.status is not None
    finally:
        finish(runtime.close())
    return True
