"""The Redis port's promises, as checks on a history. It knows nothing of Pannier's code.

A write binds the reads that begin after it has returned: at once on its own port, and D later on
the others. Such a read must show what that write left, or what one left that may have come later.
An absent key is what a DEL leaves, and in the end what a value with a TTL leaves.

Only these limits excuse anything:

- Redis itself may go back in a restart, a flush or a failover, so no write binds a read across one.
  What Redis is found to hold right afterwards counts as a write, and binds every port within D.
- What Redis does not announce binds the other ports after a minute.
"""

from bisect import bisect_right
from operator import attrgetter

from tests.chaos.history import during
from tests.chaos.judge import Violation

OWN_WRITE, WITHIN_D, TTL, NO_INVENTION = "own write", "within D", "TTL", "no invention"
UNANNOUNCED_DELAY = 60
# Redis keeps expiries in whole milliseconds, on the wall clock.
CLOCK_ERROR = 0.005


def judge(history, delay):
    """The violations among the reads that were recorded since the last call."""
    reads, history.unjudged = history.unjudged, []
    return [
        Violation(promise, f"{why}\n  {result}\n  {read._replace(results=...)}", result.key)
        for read in reads
        for result in read.results
        for promise, why in _check(history, delay, read, result)
    ]


def _check(history, delay, read, result):
    key, data = result.key, result.value if result.outcome == "found" else None
    if data is not None:
        value = history.values.get(data)
        if value is None or value.key != key or value.as_of > read.ended:
            yield NO_INVENTION, f"nobody had written this value to this key: {value}"
            return
        if (overdue := read.began - value.as_of - value.ttl) > CLOCK_ERROR:
            yield TTL, f"served {overdue:.3f} s past its TTL: {value}"
    binding = next((w for w in _writes_before(history, read, key) if _binds(w, read, delay)), None)
    if binding is None or during(history.losses, binding.began, read.ended):
        return
    if not any(
        write.done >= binding.began and _may_leave(history, write.values[key], data, read.ended)
        for write in _writes_before(history, read, key)
    ):
        promise = OWN_WRITE if binding.pod == read.pod else WITHIN_D
        yield promise, f"an older state, {read.began - binding.returned:.3f} s after\n  {binding}"


def _writes_before(history, read, key):
    """Those that began before the read ended, the latest first."""
    writes = history.writes[key]
    for index in reversed(range(bisect_right(writes, read.ended, key=attrgetter("began")))):
        yield writes[index]


def _binds(write, read, delay):
    if write.pod == read.pod:
        return write.returned < read.began or write is read.after
    return write.returned + (delay if write.is_announced else UNANNOUNCED_DELAY) < read.began


def _may_leave(history, written, seen, at):
    if written is None or seen is not None:
        return written == seen
    value = history.values[written]
    return value.as_of + value.ttl <= at + CLOCK_ERROR
