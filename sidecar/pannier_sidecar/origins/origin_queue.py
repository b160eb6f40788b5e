"""Where loads and writes wait for their turn at the origin, and which of them are shed.

Loads go in order of arrival, so callers who keep the origin just busy are all served. The queue is
kept short from its tail instead: a load that would be answered too late is refused as it arrives,
and so is one that would wait past TARGET_DELAY while the origin is overloaded.

Background loads and writes each have a line of their own, bounded only in length and in time.
"""

import asyncio
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import copy_context
from itertools import chain, islice
from math import exp, inf
from typing import Any, Final, Literal

from pannier_sidecar.cache.model import CacheError, Code, Record
from pannier_sidecar.cache.ports import Load, Written
from pannier_sidecar.config.origin_settings import CommonOriginSettings

# The seconds of work that wait during an overload: enough to keep the origin busy.
TARGET_DELAY: Final = 0.25
# What an expected wait is multiplied by. Admission errs toward refusing, so that those admitted
# are in time. A burst that was admitted is cut only where it is far from fitting.
_CAUTIOUS: Final = 1.25
_HOPEFUL: Final = 0.5
# Replies vary, so a load needs time for a usual one and as much again, up to these seconds.
_MAX_SLACK: Final = 0.25
# The most in one batch of writes. Well within the 4 MiB that a stock gRPC server accepts.
_BATCH_BYTES: Final = 1024 * 1024

Cause = Literal["queue_full", "queue_timeout", "deadline", "overload", "retry_after", "breaker"]
Line = OrderedDict[Load, None]


def first_of(line: Line) -> Load:
    return next(iter(line))


class Put(Load):
    """One write of one key. It is queued, batched, split and shed as a background load is."""

    def __init__(self, key: str, record: Record, call: "WriteCall") -> None:
        super().__init__(key, call.end, is_background=True, trace=call.trace)
        self.record = record
        self.call = call


class WriteCall:
    """One caller's writes. Only a few are submitted at a time, so no read waits behind them all."""

    def __init__(
        self,
        records: Mapping[str, Record],
        submit: Callable[[Sequence[Load]], None],
        max_timeouts: int,
    ) -> None:
        self.unsent = deque(records.items())
        self.submitted: set[Load] = set()
        self.results: dict[str, Written | CacheError] = {}
        self.ended = asyncio.Event()
        self._submit = submit
        self.trace = copy_context()
        self._max_timeouts = max_timeouts
        self._timeouts: set[CacheError] = set()
        """One error for each request that has timed out since the last success."""

    def submit_next(self, count: int) -> None:
        while self.unsent and count:
            key, record = self.unsent.popleft()
            if len(self._timeouts) >= self._max_timeouts:
                message = "not sent: the origin has stopped answering"
                self.results[key] = CacheError(Code.UNAVAILABLE, message)
                continue
            put = Put(key, record, self)
            self.submitted.add(put)
            self._submit([put])
            count -= 1
        if not self.submitted:
            self.ended.set()

    def end(self, put: Load, result: Any) -> None:
        self.submitted.discard(put)
        self.results[put.key] = result
        if not isinstance(result, CacheError):
            self._timeouts.clear()
        elif result.code is Code.DEADLINE_EXCEEDED:
            self._timeouts.add(result)
        self.submit_next(1)


class OriginQueue:
    """Its length, its iteration and `take_all` cover only loads, which the breaker may refuse."""

    def __init__(
        self, settings: CommonOriginSettings, shed: Callable[[Sequence[Load], Cause], None]
    ) -> None:
        self.live = Line()
        self.background = Line()
        self.writes = Line()
        self.is_gathering = False
        """The live loads wait to fill a batch or for a probe, not for a slow origin."""
        self._max_queued = settings.max_queued
        self._timeout = settings.queue_timeout
        self._shed = shed
        self._refused: defaultdict[Cause, list[Load]] = defaultdict(list)
        """What `trim` is yet to hand to `shed`, all at once."""
        self._saturation = Saturation()
        self._arrived = 0
        """How many loads at the live line's tail have arrived since the last `trim`."""
        self._reply_seconds = 0.0
        """The time that a load must have left when it starts, if it has had to wait."""

    def __len__(self) -> int:
        return len(self.live) + len(self.background)

    def __iter__(self) -> Iterator[Load]:
        return chain(self.live, self.background)

    def add(self, loads: Sequence[Load], now: float) -> None:
        live, excess, last_deadline = self.live, [], None
        # A caller in a hurry need not wait behind a burst that has twice as long.
        may_pass = live and not self._saturation.is_outpaced
        hurried_before = (now + next(reversed(live)).deadline) / 2 if may_pass else -inf
        for load in loads:
            line = self._line_of(load)
            if len(line) >= self._max_queued:
                excess.append(load)
                continue
            load.queued_at = now
            line[load] = None
            if line is live:
                # The keys of one call share its deadline.
                if load.deadline != last_deadline:
                    last_deadline = load.deadline
                    self._saturation.callers += 1
                if last_deadline < hurried_before:
                    live.move_to_end(load, last=False)
                else:
                    self._arrived += 1
        if excess:
            self._shed(excess, "queue_full")

    def promote(self, load: Load, now: float) -> None:
        load.is_background = False
        if self.background.pop(load, self) is None:
            load.queued_at = now
            self.live[load] = None

    def put_back(self, load: Load) -> None:
        line = self._line_of(load)
        line[load] = None
        line.move_to_end(load, last=False)

    def discard(self, load: Load) -> bool:
        """Takes a load out of the queue. Returns whether it was waiting here."""
        return self._line_of(load).pop(load, self) is None

    def take(self, line: Line, count: int) -> list[Load]:
        if count >= len(line):
            loads = list(line)
            line.clear()
        else:
            loads = list(islice(line, count))
            for load in loads:
                del line[load]
        if line is self.live:
            self._saturation.started += len(loads)
        return loads

    def take_writes(self, max_keys: int) -> list[Load]:
        """Takes the next batch of writes. They are all one caller's, who may give them up."""
        first, count, batch_bytes = first_of(self.writes), 0, 0
        for put in islice(self.writes, min(max_keys, first.max_batch_keys)):
            assert isinstance(put, Put) and isinstance(first, Put)
            record = put.record
            batch_bytes += len(put.key) + len(record.value or b"") + sum(map(len, record.tags))
            if count and (put.call is not first.call or batch_bytes > _BATCH_BYTES):
                break
            count += 1
        return self.take(self.writes, count)

    def take_all(self) -> list[Load]:
        loads = list(self)
        self.live.clear()
        self.background.clear()
        return loads

    def next_in(self, line: Line, now: float) -> Load | None:
        """Returns the line's next load, after shedding those that could no longer be in time."""
        while line:
            load = first_of(line)
            is_in_time = load.deadline >= now + self._reply_seconds
            if is_in_time or load.is_background or len(line) <= self._arrived:
                return load
            del line[load]
            self._refuse(load, "deadline", now)
        return None

    def trim(self, now: float, measure: Callable[[float], tuple[int, float]]) -> float:
        """Sheds from what the origin has left waiting. Returns when to be called again.

        `measure` gives the keys under way and the seconds that a reply takes.
        """
        saturation, is_held_up = self._saturation, bool(self.live) and not self.is_gathering
        if not is_held_up:
            saturation.has_drained = True
        has_formed = is_held_up and saturation.next_look_at == inf
        if has_formed or now >= saturation.next_look_at:
            keys_under_way, latency = measure(now)
            self._reply_seconds = latency + min(latency, _MAX_SLACK)
            if has_formed:
                saturation.begin(now, keys_under_way)
            else:
                saturation.look(now, latency)
        if is_held_up and saturation.rate < inf:
            self._trim_tail(now)
        self._arrived = 0 if is_held_up else len(self.live)
        self.is_gathering = False
        next_at = min(
            saturation.next_look_at,
            self._expire(self.live, now),
            self._expire(self.background, now),
            self._expire(self.writes, now),
        )
        while self._refused:
            cause, loads = self._refused.popitem()
            self._shed(loads, cause)
        return next_at

    def _line_of(self, load: Load) -> Line:
        if not load.is_background:
            return self.live
        return self.writes if isinstance(load, Put) else self.background

    def _expire(self, line: Line, now: float) -> float:
        """Refuses what has waited for `queue_timeout`. Returns when the next will have."""
        while line:
            if now < (expires_at := first_of(line).queued_at + self._timeout):
                return expires_at
            self._refuse(line.popitem(last=False)[0], "queue_timeout", now)
        return inf

    def _trim_tail(self, now: float) -> None:
        live, saturation = self.live, self._saturation
        while live:
            load, is_new = next(reversed(live)), self._arrived > 0
            wait = (len(live) - 1) / saturation.rate
            starts_at = now + wait * (_CAUTIOUS if is_new or saturation.is_outpaced else _HOPEFUL)
            if is_new and saturation.is_overloaded and wait > TARGET_DELAY:
                self._refuse(load, "overload", now)
            elif starts_at + self._reply_seconds > load.deadline:
                self._refuse(load, "deadline", now)
            elif starts_at > load.queued_at + self._timeout:
                self._refuse(load, "queue_timeout", now)
            else:
                return
            del live[load]
            self._arrived -= 1

    def _refuse(self, load: Load, cause: Cause, now: float) -> None:
        if not isinstance(load, Put):
            self._saturation.shed_at = now
        self._refused[cause].append(load)


# Tells a burst from an overload, and measures how fast the origin works a queue off.
#
# As in CoDel (Nichols and Jacobson, "Controlling Queue Delay", 2012), a queue is harmless while it
# drains, and what counts is how long it has stood. Two things differ. Callers are counted instead
# of keys, so one large GetMany or prewarm is never an overload. And the rate is measured anew
# whenever a queue forms, since an earlier figure tells little about an origin that is in trouble
# now.


# A standing queue is looked at in intervals of between these seconds. A slow origin's are the
# longer, so that it takes enough keys in each to be compared with the arrivals.
_SHORTEST_INTERVAL: Final = 0.25
_LONGEST_INTERVAL: Final = 1
_KEYS_PER_INTERVAL: Final = 8
# Callers outpace the origin when they arrive at this multiple of its rate.
_OUTPACING: Final = 1.2
# Seconds of being outpaced: after the first the rate is trusted, after the second it is overload.
_OUTPACED_UNTIL_MEASURED: Final = 1
_OUTPACED_UNTIL_OVERLOADED: Final = 2
# An interval that is not outpaced takes a second off that count, so two end an overload.
_MOST_OUTPACED: Final = 3
# A burst is left alone for this many seconds, which covers a slow start.
_STANDING_UNTIL_MEASURED: Final = 2


class Saturation:
    def __init__(self) -> None:
        # The queue keeps these four up to date.
        self.callers = 0
        """Callers that have arrived in this interval."""
        self.started = 0
        """Keys that have left for the origin in this interval."""
        self.has_drained = False
        """The origin took all that waited, at some time in this interval."""
        self.shed_at = -inf

        self.next_look_at = inf
        self.rate = inf
        """The keys that the origin takes in a second, or infinity until that is measured."""
        self.is_outpaced = False
        self.is_overloaded = False
        self._began_at = self._looked_at = 0.0
        self._outpaced_for = 0.0
        self._keys = self._seconds = 0.0

    def begin(self, now: float, keys_under_way: int) -> None:
        """Starts measuring a queue that has just formed."""
        self._began_at = now
        self._outpaced_for = 0.0
        self._keys, self._seconds = max(keys_under_way, 1.0), 0.0
        self._begin_interval(now, 0)

    def look(self, now: float, latency: float) -> None:
        """Ends the interval."""
        # Shedding keeps the queue short, so an empty one alone does not show that all is well.
        if self.has_drained and now - self.shed_at > max(1, latency):
            self.next_look_at = self.rate = inf
            self.is_outpaced = self.is_overloaded = False
            return
        seconds = now - self._looked_at
        # A slow origin answers in waves, so the average must span a whole reply.
        kept = exp(-seconds / max(1, 2 * latency))
        self._keys = max(self._keys * kept + self.started, 1)
        self._seconds = self._seconds * kept + seconds
        rate = self._keys / self._seconds
        change = seconds if self.callers > _OUTPACING * rate * seconds else -1
        self._outpaced_for = min(max(self._outpaced_for + change, 0), _MOST_OUTPACED)
        self.is_outpaced = self._outpaced_for >= _OUTPACED_UNTIL_MEASURED
        self.is_overloaded = self._outpaced_for >= _OUTPACED_UNTIL_OVERLOADED
        if self.is_outpaced or now - self._began_at >= _STANDING_UNTIL_MEASURED:
            self.rate = rate
        self._begin_interval(now, min(_KEYS_PER_INTERVAL / rate, _LONGEST_INTERVAL))

    def _begin_interval(self, now: float, seconds: float) -> None:
        self.callers = self.started = 0
        self.has_drained = False
        self._looked_at, self.next_look_at = now, now + max(seconds, _SHORTEST_INTERVAL)
