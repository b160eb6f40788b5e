"""Moments: positions in the fleet's log, which say when a value was read from its source.

A smaller moment is always safe, so the last one that was seen can stand in for the present.
"""

from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakValueDictionary

from pannier.errors import PannierError
from pannier.io.runtime import finish
from pannier.io.threads import Threads
from pannier.stamps import AS_OF_WORD
from pannier.v1 import cache_pb2 as pb

if TYPE_CHECKING:
    from pannier.link import SidecarLink

Moments: TypeAlias = dict[str, int]
"""One for each sidecar's address, since sidecars may belong to different fleets."""
Wait: TypeAlias = Callable[[Awaitable[Any]], Any]
"""Runs an AsyncClient's coroutine to its end from plain code, as SQLAlchemy can."""

BEFORE_EVERYTHING = 1
# A sidecar that is away must not slow the database's work: a transaction waits this long for its
# moment, and after a failure no transaction asks for a while.
ASK_TIMEOUT_SECONDS = 0.25
ASK_AGAIN_SECONDS = 5

_last_seen: Moments = {}
_clocks: "WeakValueDictionary[int, Clock]" = WeakValueDictionary()


class Clock:
    """Tells one client's present moment."""

    def __init__(self, link: "SidecarLink") -> None:
        self._link = link
        self._ask_again_at = 0.0
        self._may_ask = True
        _clocks[id(self)] = self

    async def now(self, timeout: float | None) -> int:
        if not (moment := self._read_stamp_file()):
            if self._link.description is None:
                moment = (await self._link.describe(timeout)).as_of
            else:
                reply = await self._link.call("Describe", b"", timeout)
                moment = pb.DescribeResponse.FromString(reply).as_of
        self.note(moment)
        return moment or BEFORE_EVERYTHING

    def note(self, moment: int) -> None:
        """Takes a moment that the sidecar has just given, which also shows that it is there."""
        if moment:
            _last_seen[self._link.address] = moment
            self._ask_again_at, self._may_ask = 0, True

    def stop_asking(self) -> None:
        """Keeps transactions from connecting a closed client again."""
        self._may_ask = False

    def _read_stamp_file(self) -> int:
        """Returns 0 if the file cannot tell."""
        if self._link.description is None or (words := self._link.stamps) is None:
            return 0
        return words[AS_OF_WORD]

    def _ask_briefly(self, wait: Wait | None) -> int:
        """Returns 0 if the sidecar cannot be asked from here, or does not answer."""
        run = finish if isinstance(self._link.runtime, Threads) else wait
        if run is None or not self._may_ask or monotonic() < self._ask_again_at:
            return 0
        try:
            return run(self.now(ASK_TIMEOUT_SECONDS))
        except PannierError:
            self._ask_again_at = monotonic() + ASK_AGAIN_SECONDS
            return 0


def take_moments(wait: Wait | None) -> Moments:
    """The present moment of every client, since a new transaction may go on to use any."""
    clocks = [clock for ref in _clocks.valuerefs() if (clock := ref())]
    present = {c._link.address: moment for c in clocks if (moment := c._read_stamp_file())}
    for clock in clocks:
        if clock._link.address not in present and (moment := clock._ask_briefly(wait)):
            present[clock._link.address] = moment
    return _last_seen | present
