"""The copies of the application's keys that L1 holds, and what ends them.

A key is filled over the tracking connection, so Redis reports its next change there, whoever makes
it. A write through this proxy cannot wait for that report, which comes on another socket:

1. A client's SET returns.
2. Its GET finds the old copy.
3. The invalidation arrives.

So a write's reply ends the copies of the keys that it names, and revokes their fills. After a write
whose keys are unknown, reads wait for a PING on the tracking connection, which follows the reports.
"""

from collections.abc import Callable
from random import random
from typing import Final

from pannier_sidecar.cache.l1 import L1
from pannier_sidecar.cache.l1.record import KEY_START
from pannier_sidecar.cache.l1.storage import weight_of
from pannier_sidecar.cache.model import NEVER, Entry
from pannier_sidecar.config.settings import LimitSettings
from pannier_sidecar.redis_proxy.commands import Command, Kind
from pannier_sidecar.redis_proxy.forecast import Forecast, Sampled
from pannier_sidecar.redis_proxy.framer import ERROR, STRING
from pannier_sidecar.redis_proxy.link import TOO_LARGE, Link

# This bounds what Redis does not announce. Lifetimes vary, so that few copies end together.
LONGEST_LIFE = 60.0
_JITTER: Final = 0.1
ABSENT: Final = b"_\r\n"
UNCACHEABLE: Final = b"-"
"""In place of a reply: the key is too large, or is no string, until Redis reports a change."""
_NO_EXPIRY: Final = -1
_NO_KEY: Final = -2
# The most keys that are noted for one round of TOUCH.
_MAX_ANSWERED: Final = 15_000
# Past this many reads in a round, a share of them is enough to find the busy keys.
_ALL_NOTED: Final = 50_000
_ONE_NOTED_IN: Final = 7
# A key is noted once, by a mark among so many. That takes a tenth of the time of a set.
_MARKS: Final = 1 << 17
# What a string's reply takes beyond its value, roughly.
_REPLY_BYTES: Final = 8


class Fill:
    """One read of one key and its TTL, which all who miss it meanwhile share."""

    def __init__(self, copies: "Copies", key: str, now: float) -> None:
        self.key = key
        self.sent_at = now
        self.reply = b""
        self._copies = copies

    def on_value(self, reply: bytes) -> None:
        self.reply = reply

    def on_ttl(self, reply: bytes) -> None:
        self._copies.land(self, reply)


class Copies:
    def __init__(self, l1: L1, limits: LimitSettings, prefixes: list[str]) -> None:
        self.forecast = Forecast(prefixes)
        self.table = l1.table()
        self.link: Link | None = None
        self.trusted_until = NEVER
        """Before this time, every change that is older than D has been reported and applied."""
        self.may_answer_mget = False
        """Redis allows the user MGET, which a fill does not show."""
        self.on_refusal: Callable[[bytes], object] = lambda _: None
        self._max_key_bytes = limits.max_key_bytes
        self.max_value_bytes = limits.max_value_bytes
        self._max_fills = limits.max_flights
        self._fills: dict[str, Fill] = {}
        self._is_in_doubt = False
        """A write of unknown keys has returned since the last barrier was sent."""
        self._barriers = 0
        self._answered: list[str] = []
        self._marks = bytearray(_MARKS)
        self._mark_shift = self._reads = 0

    def attach(self, link: Link | None) -> None:
        """Starts over on this link. What an earlier one tracked is no longer reported."""
        self.link, self.trusted_until = link, NEVER
        self._is_in_doubt, self._barriers = False, 0
        self.drop_all()

    def set_prefixes(self, prefixes: list[str]) -> None:
        self.forecast.set_cached(prefixes)
        self.drop_all()

    @property
    def is_current(self) -> bool:
        """Whether no copy can be older than a write that has returned through this proxy."""
        return not (self._is_in_doubt or self._barriers)

    def covers(self, command: Command) -> bool:
        """Whether L1 may hold all of a read's keys."""
        if command.kind is Kind.MGET and not self.may_answer_mget:
            return False
        for key in command.keys:
            if len(key) > self._max_key_bytes or self.forecast.cached_prefix_of(key) is None:
                return False
        return True

    def hit(self, key: str, now: float) -> bytes | None:
        """The key's reply in RESP3, or UNCACHEABLE."""
        reply = self.table.hit(key, now)
        self._reads += 1
        is_noted = self._reads < _ALL_NOTED or not self._reads % _ONE_NOTED_IN
        if is_noted and reply is not None and len(self._answered) < _MAX_ANSWERED:
            mark = hash(key) >> self._mark_shift & _MARKS - 1
            if not self._marks[mark]:
                self._marks[mark] = 1
                self._answered.append(key)
        return reply

    def take_answered(self) -> list[str]:
        """The keys that L1 has answered since the last call, which Redis would take for idle."""
        keys, self._answered, self._marks = self._answered, [], bytearray(_MARKS)
        self._reads = 0
        # Two keys that shared a mark will not share the next.
        self._mark_shift = (self._mark_shift + 17) % 40
        return keys

    def fill(self, key: str, now: float) -> bool:
        """Reads the key into L1, unless that is under way. Returns whether it was."""
        self.table.touch(key)
        if key in self._fills:
            return True
        if (link := self.link) is not None and link.unanswered < 2 * self._max_fills:
            self._fills[key] = fill = Fill(self, key, now)
            name = key.encode("latin-1")
            link.ask(("GET", name), fill.on_value)
            link.ask(("PTTL", name), fill.on_ttl)
        return False

    def when_ready(self, then: Callable[[], object]) -> bool:
        """Calls `then` after the fills and barriers so far. False if there is none to wait for."""
        if self._is_in_doubt:
            self._send_barrier()
        if self.link is None or not self.link.unanswered:
            return False
        self.link.after_replies(then)
        return True

    def land(self, fill: Fill, ttl_reply: bytes) -> None:
        key, reply = fill.key, fill.reply
        if self._fills.get(key) is not fill:
            return
        del self._fills[key]
        is_unfit = reply is TOO_LARGE or reply.startswith(b"-WRONGTYPE")
        if ttl_reply[0] == ERROR or (reply[0] == ERROR and not is_unfit):
            self.on_refusal(ttl_reply if ttl_reply[0] == ERROR else reply)
            return
        ttl_ms = int(ttl_reply[1:])
        if reply != ABSENT and (reply[0] != STRING or _size_of(reply) > self.max_value_bytes):
            reply = UNCACHEABLE
        elif (ttl_ms == _NO_KEY) != (reply == ABSENT):
            return  # It expired between the two commands.
        until = _until(fill.sent_at, ttl_ms)
        entry = Entry(reply, len(reply) > len(ABSENT), (), 0, 0, NEVER, 0, until, until)
        self.table.put(key, entry, serve_until=until, keep_until=until)
        if (sampled := self.forecast.take_in(key)) is not None:
            sampled.until, sampled.weight = until, _weight(key, len(reply))

    def measure(self, key: str, now: float, may_hit: bool) -> None:
        """Counts a read that passes through. A key that is not cached counts as if it were."""
        link, forecast = self.link, self.forecast
        is_cached = forecast.cached_prefix_of(key) is not None and not forecast.is_upper_bound
        may_hit = may_hit and not is_cached and len(key) <= self._max_key_bytes
        if not may_hit or link is None or link.unanswered >= 2 * self._max_fills:
            forecast.count_miss(key)
        elif (sampled := forecast.count_sampled_read(key, now)) is not None:
            # Any read has Redis track its key, and these bring no value.
            name = key.encode("latin-1")
            link.ask(("STRLEN", name), lambda reply: self._note_size(key, sampled, reply))
            link.ask(("PTTL", name), lambda reply: _note_ttl(sampled, now, reply))

    def note_returned(self, command: Command) -> None:
        """Ends the copies of what a command may have written, before its client has its reply."""
        kind = command.kind
        if kind is Kind.WRITE:
            for key in command.keys:
                self._fills.pop(key, None)
                self._drop(key)
        elif kind is Kind.UNKNOWN:
            self.doubt()
            if not self._barriers:
                self._send_barrier()
        elif kind is Kind.UNANNOUNCED:
            self.drop_all()

    def doubt(self) -> None:
        """Makes the next read wait for a barrier."""
        self._is_in_doubt = self.forecast.has_cached and self.link is not None

    def invalidate(self, keys: list[bytes] | None) -> None:
        """Takes Redis's report. A fill whose value has yet to come will read after that change."""
        if keys is None:
            self.drop_all()
            return
        for name in keys:
            key = name.decode("latin-1")
            if (fill := self._fills.get(key)) is not None and fill.reply:
                del self._fills[key]
            self.table.drop(key)
            self.forecast.forget(key, is_reported=True)

    def drop_all(self) -> None:
        self._fills.clear()
        self.table.clear()
        self.forecast.forget_all()

    def _drop(self, key: str) -> None:
        if self.forecast.cached_prefix_of(key) is not None:
            self.table.drop(key)
        self.forecast.forget(key, is_reported=False)

    def _send_barrier(self) -> None:
        if self._is_in_doubt and self.link is not None:
            self._is_in_doubt = False
            self._barriers += 1
            self.link.ask(("PING",), self._on_barrier)

    def _on_barrier(self, _: bytes) -> None:
        self._barriers -= 1

    def _note_size(self, key: str, sampled: Sampled, reply: bytes) -> None:
        size = self.max_value_bytes + 1 if reply[0] == ERROR else int(reply[1:])
        sampled.is_cacheable = size <= self.max_value_bytes
        sampled.weight = _weight(key, size + _REPLY_BYTES if sampled.is_cacheable else 0)


def _size_of(string_reply: bytes) -> int:
    return int(string_reply[1 : string_reply.index(b"\r")])


def _note_ttl(sampled: Sampled, sent_at: float, reply: bytes) -> None:
    sampled.until = _until(sent_at, _NO_EXPIRY if reply[0] == ERROR else int(reply[1:]))


def _until(sent_at: float, ttl_ms: int) -> float:
    """When a copy ends. Its TTL counts from before Redis read it, so it never outlives its key."""
    life = LONGEST_LIFE * (1 - _JITTER * random())
    return sent_at + (life if ttl_ms < 0 else min(life, (ttl_ms - 1) / 1000))


def _weight(key: str, reply_bytes: int) -> int:
    return weight_of(KEY_START + len(key) + reply_bytes)
