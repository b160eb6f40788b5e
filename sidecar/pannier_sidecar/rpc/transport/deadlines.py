"""One timer for the deadlines of many calls, most of which end long before theirs."""

import asyncio
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Final

# Deadlines are checked no more often than this.
_TICK_SECONDS: Final = 0.02


class DeadlineTimer:
    def __init__(self, expire: Callable[[float], float]) -> None:
        """`expire` ends the calls that are due at a time, and returns the next deadline."""
        self._expire: Callable[[float], float] | None = expire
        self._check_before = inf
        """A deadline before this needs an earlier timer."""
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, deadline: float) -> None:
        if deadline >= self._check_before:
            return
        if self._timer:
            self._timer.cancel()
        delay = max(deadline - monotonic(), _TICK_SECONDS)
        self._check_before = -inf if delay == _TICK_SECONDS else deadline - _TICK_SECONDS
        self._timer = asyncio.get_running_loop().call_later(delay, self._check)

    def close(self) -> None:
        """Stops the timer for good, and lets go of the calls' owner."""
        if self._timer:
            self._timer.cancel()
        self._check_before, self._expire = -inf, None

    def _check(self) -> None:
        if self._expire is not None:
            self._check_before = inf
            self.watch(self._expire(monotonic()))
