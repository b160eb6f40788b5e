"""The promises of docs/consistency.md, as checks on a history. It knows nothing of Pannier's code.

A value is old for a change that covers it and began after the value was read from its source.
It is also old for a change of its key that has a higher version, whichever came first. A "not
found" is judged as if it were the value of the last load that found nothing.

Only these limits excuse anything:

- A reply marked stale is outside P3 and P4, in a namespace that allows such replies.
- A pod that was cut off, and that a purge's receipt does not name, owes P3 instead of P4.
- P3 counts from when a deposed primary stopped accepting writes.
- A version is forgotten when Redis loses it, so a lower one may be set after that.
"""

from bisect import bisect_right
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from tests.chaos.atomic_judge import violations_of
from tests.chaos.history import during


class Terms(NamedTuple):
    """What one namespace's settings allow."""

    stale_for: float = 0
    may_miss: bool = False
    failing_keys: frozenset[str] = frozenset()
    """The origin fails some loads of these."""
    needs_redis: bool = False
    """Write-behind's loads fail while its queue is unreachable."""


class Violation(NamedTuple):
    promise: str
    description: str
    key: str = ""

    def __str__(self):
        return f"{self.promise}: {self.description}"


class Judge:
    def __init__(self, history, delay, terms):
        self._history, self._delay, self._terms = history, delay, terms

    def judge(self):
        """The violations among the reads and calls that were recorded since the last call."""
        reads, self._history.unjudged = self._history.unjudged, []
        reads.sort(key=attrgetter("ended"))
        violations = []
        for read in reads:
            # One for each promise is enough, however many of the call's keys broke it.
            broken = {p: (why, each) for each in read.results for p, why in self._check(read, each)}
            violations += [
                Violation(promise, f"{why}\n  {result}\n  {read._replace(results=...)}", result.key)
                for promise, (why, result) in broken.items()
            ]
        calls, self._history.unjudged_calls = self._history.unjudged_calls, []
        for call in calls:
            violations += [
                Violation(promise, f"{why}\n  {call}", call.key)
                for promise, why in violations_of(call, self._history, self._delay)
            ]
        return violations

    def _check(self, read, result):
        terms = self._terms[read.space]
        if result.outcome == "found":
            yield from self._check_value(read, result, terms)
        elif result.outcome == "not_found":
            yield from self._check_absence(read, result, terms)
        elif not self._may_go_unanswered(read, result, terms):
            promise = "P5" if result.outcome == "DEADLINE_EXCEEDED" else "P6"
            yield promise, "a read that the origin or the cache could answer got no value"

    def _may_go_unanswered(self, read, result, terms):
        if result.outcome in ("miss", "loading"):
            return terms.may_miss
        if result.outcome == "RESOURCE_EXHAUSTED":
            return False  # No trial comes near the origin's limits.
        history, times = self._history, (read.began, read.ended)
        is_cut_off = terms.needs_redis and during(history.outages[read.pod], *times)
        return during(history.deaths[read.pod], *times) or (
            result.outcome == "UNAVAILABLE" and (result.key in terms.failing_keys or is_cut_off)
        )

    def _check_value(self, read, result, terms):
        value = self._history.values.get(result.value)
        if value is None or (value.space, value.key) != (read.space, result.key):
            yield "P7", f"the value was never this key's: {value}"
            return
        value.first_seen = min(value.first_seen, read.ended)
        if read.began > value.first_seen + value.ttl + (terms.stale_for if result.stale else 0):
            yield "P7", f"served past its TTL: {value}"
        yield from self._check_age(read, result, value, terms)

    def _check_absence(self, read, result, terms):
        absences = self._history.absences.get((read.space, result.key), [])
        if count := bisect_right(absences, read.ended, key=attrgetter("as_of")):
            yield from self._check_age(read, result, absences[count - 1], terms)
        else:
            yield "P7", 'a key that no load had missed was "not found"'

    def _check_age(self, read, result, value, terms):
        if result.stale and not terms.stale_for:
            yield "P7", "a reply was stale, which no setting allows"
        changes = chain(self._changes_since(value, read.began), self._higher_versions(value, read))
        for change in changes:
            if promise := self._broken_by(read, result, change):
                why = f"{read.began - change.returned:.3f} s after\n  {change}\n  came {value}"
                yield promise, why
                if value.loaded_until > change.began:
                    yield "P2", f"a load under way outlived a change, {why}"
                return

    def _changes_since(self, value, until):
        for subject in value.subjects:
            changes = self._history.changes.get((value.space, subject))
            if changes and changes[-1].began > value.as_of:
                first = bisect_right(changes, value.as_of, key=attrgetter("began"))
                for index in range(first, len(changes)):
                    if changes[index].began > until:
                        break
                    if (
                        not changes[index].is_versioned_set
                        or changes[index].version > value.version
                    ):
                        yield changes[index]

    def _higher_versions(self, value, read):
        changes = self._history.versioned.get((value.space, value.key), [])
        for change in changes[bisect_right(changes, value.version, key=attrgetter("version")) :]:
            if not during(self._history.losses, change.began, min(value.as_of, read.ended)):
                yield change

    def _broken_by(self, read, result, change):
        """The promise that forbids the read an old value, if one does."""
        history = self._history
        if read.began <= change.returned:
            return None
        if read.client is not None and read.client == change.kept_by:
            return "P1"
        has_died = during(history.deaths[read.pod], change.began, read.ended)
        if read.pod == change.pod:
            if change.recorded == change.returned:
                return "P1"
            if not has_died:
                return "P6"
        purge = change.purge
        if result.stale:
            return "P7" if purge and read.pod in purge.confirmed and not has_died else None
        if read.after is change:
            return "P4"
        if purge and (
            read.pod in purge.members
            or not during(history.outages[read.pod], change.began, change.returned)
        ):
            return "P4"
        due = change.recorded + self._delay
        for span in history.depositions:
            if span.overlaps(change.began, due):
                due = max(due, span.ended + self._delay)
        return "P3" if read.began > due else None
