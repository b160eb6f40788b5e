"""The promises about originals, P8 and P9, as checks on a history.

Every write of a key brings a bit that no other has: as an Increment's delta, or as the value of an
Add or an authoritative Set. A result therefore shows exactly which writes it is made of. Only every
second bit is used, so a write that counted twice shows as a bit that nobody brought.

A removal is a Delete, or an Invalidate of the key, of one of its tags or of all. A reset is a
removal or a Set. A call that failed may take effect at any time, and is done once a result shows
it. A Get may be D behind, except where P1 or P4 says otherwise.

Only these limits excuse anything:

- A loss in Redis may undo the writes that were made in it, and no earlier one.
- It may undo a removal only if no living pod knows of that. A pod that is cut off, or on a deposed
  primary, cannot restore its removals until it is back.
- A wipe ends values: a flush, or the eviction of the key, the log or the marks. So does a loss that
  no pod's memory reaches back through.
- A miss that is marked `unsure` says nothing, and is not recorded. A pod that has no Redis may
  also serve the default that its own loader filled in.
"""

from functools import cache

from tests.chaos.history import ALL_KEYS, during


def violations_of(call, history, delay):
    """Yields each promise that the call, which has succeeded, breaks, and why."""
    case = _Case(call, history, delay)
    yield from case.check_contents()
    yield from case.check_writes()
    yield from case.check_deletes()


class _Case:
    """One call, among the others that concern its key."""

    def __init__(self, call, history, delay):
        self._call, self._history = call, history
        self._lag = delay if call.kind == "Get" else 0
        self._delay = delay
        self._others = others = [each for each in history.calls[call.key] if each is not call]
        self._writes = [each for each in others if each.bit and each.began < call.ended]
        self._resets = [each for each in others if each.is_reset] + [
            each for each in history.calls[ALL_KEYS] if each.space == call.space
        ]
        self._done = cache(self._first_shown)

    def check_contents(self):
        """Its result is made of writes that were carried out once, and have not been reset."""
        call = self._call
        if call.value is not None:
            parts = [write for write in self._writes if call.value & write.bit]
            if call.value != call.bit + sum(write.bit for write in parts):
                yield "P8", "its result holds a write twice, or one that was not carried out"
            if ending := next(filter(None, map(self._surely_ended_by, parts)), None):
                yield self._promise(ending), f"its result holds a write from before {ending}"
        elif call.existed and all(map(self._surely_ended_by, self._writes)):
            yield "P8", "it found a value where there was none"

    def check_writes(self):
        """Its result lacks no write, unless something may have ended that."""
        call = self._call
        if call.is_default and self._meets(self._history.outages[call.pod]):
            return
        for write in self._writes:
            if not (promise := self._must_see(write)):
                if self._has_raced(write) and not self._may_be_overwritten(write, call):
                    yield "P8", f"it missed a write: {write}"
                    return
            elif call.existed is False:
                if not self._may_be_removed(write):
                    yield "P9", f"the key is gone, though nothing removed {write}"
                    return
            elif call.value and not call.value & write.bit and not self._may_be_overwritten(write):
                yield promise, f"it missed a write: {write}"
                return

    def check_deletes(self):
        call, writes = self._call, self._writes
        if call.kind == "Delete" and call.existed and writes:
            deleted = [each for each in self._others if each.kind == "Delete" and each.existed]
            created = [write for write in writes if write.value in (None, write.bit)]
            is_intact = not during(self._history.losses, writes[0].began, call.ended)
            if is_intact and sum(each.ended <= call.ended for each in deleted) >= len(created) > 0:
                yield "P8", "more Deletes found a value than were created"

    def _first_shown(self, other):
        """When the other call was surely done."""
        if other.ended <= other.recorded < self._call.began or not other.bit:
            return other.ended
        shown = [each.ended for each in self._others if (each.value or 0) & other.bit]
        return min([other.ended, *shown])

    def _must_see(self, other):
        """The promise by which the call comes after the other, if there is one."""
        call = self._call
        if self._done(other) < call.began - self._lag:
            return "P3" if self._lag else "P8"
        if other.ended < call.began and other.kind != "Get":
            if other.pod == call.pod:
                return "P1"
            if other is call.after or call.pod in other.confirmed:
                return "P4"
        return None

    def _promise(self, ending):
        is_restored = during(self._history.losses, ending.began, ending.ended)
        return "P9" if is_restored else self._must_see(ending)

    def _has_raced(self, write):
        """Whether the call and a write that overlapped it each know nothing of the other."""
        call = self._call
        if write.value is None or not call.bit:
            return False
        return not (call.value & write.bit or write.value & call.bit)

    def _may_be_overwritten(self, write, *rivals):
        """Whether the write, or a rival that overlapped it, may be missing from a later value."""
        call = self._call
        if call.kind == "Set" or self._may_be_removed(write, *rivals):
            return True
        # A Set that came first cannot have ended what followed it.
        sets = [each for each in self._resets if each.kind == "Set"]
        return any(
            self._may_fall_between(each, write, *rivals)
            for each in sets
            if rivals or each is not write
        )

    def _may_be_removed(self, write, *rivals):
        writes, history = (write, *rivals), self._history
        if any(during(history.losses, each.began, self._done(each)) for each in writes):
            return True
        if self._is_wiped(min(each.began for each in writes), max(map(self._done, writes))):
            return True
        # An Increment keeps the tags of the value that it adds to.
        is_tagged = any(each.is_tagged for each in (*self._writes, *rivals))
        return any(
            self._may_fall_between(reset, *writes)
            for reset in self._resets
            if reset.is_removal and (is_tagged or reset.kind != "tag")
        )

    def _may_fall_between(self, reset, *writes):
        last_moment = reset.recorded
        if reset.ended > reset.recorded:
            # Its first attempt failed, and may arrive after the one that succeeded.
            outages = self._history.outages[reset.pod]
            late = [span.ended for span in outages if span.overlaps(reset.began, last_moment)]
            last_moment = max([last_moment, *late])
        ended = max(self._call.ended, *map(self._done, writes))
        return reset.began <= ended and min(each.began for each in writes) <= last_moment

    def _is_wiped(self, began, ended):
        history, ended = self._history, max(ended, self._call.ended)
        forgotten = [
            loss
            for loss in history.losses
            if all(during(history.deaths[pod], loss.began, loss.ended) for pod in history.pods)
        ]
        wipes = [wipe for wipe in history.wipes if wipe.covers(self._call.key)]
        return during([*wipes, *forgotten], began, ended)

    def _surely_ended_by(self, write):
        """A reset after the write that the call must see, or a call that saw the key gone."""
        done, history = self._done(write), self._history
        for reset in self._resets:
            is_between = done < reset.began and self._must_see(reset) and reset.covers(write)
            if is_between and not self._may_be_undone(reset):
                return reset
        # Only this shows that a removal which failed was carried out.
        times = write.began, self._call.ended
        if during(history.losses, *times) or self._is_wiped(*times):
            return None
        absences = (each for each in self._others if self._saw_gone(each, done))
        return next(filter(self._must_see, absences), None)

    def _saw_gone(self, other, since):
        if other.existed is not False:
            return False
        if other.kind != "Get":
            return since < other.began
        # A pod that has no Redis answers by its own Invalidate, which may not have arrived yet.
        began = other.began - self._delay
        return since < began and not during(self._history.outages[other.pod], began, other.ended)

    def _may_be_undone(self, reset):
        call, history = self._call, self._history
        times = reset.began, self._done(reset)
        if not (losses := [loss for loss in history.losses if loss.overlaps(*times)]):
            return False
        if reset.kind == "Set":
            return True
        if self._meets([span for span in history.depositions if span.overlaps(*times)]):
            return True
        until = min(call.ended, max(loss.ended for loss in losses))
        return all(
            during(history.deaths[pod], reset.began, until)
            or self._meets([*history.partitions[pod], *history.deaths[pod]])
            for pod in {reset.pod, *reset.confirmed}
        )

    def _meets(self, spans):
        """Whether the call ran in one of the spans, or so soon after that it may be behind."""
        return during(spans, self._call.began - self._lag, self._call.ended)
