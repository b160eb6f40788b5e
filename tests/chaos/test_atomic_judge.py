"""The judge of originals on written-out histories: each rule can be broken, each limit ends."""

from dataclasses import replace
from math import inf

import pytest

from tests.chaos.atomic_judge import violations_of
from tests.chaos.history import ALL_KEYS, Call, History, Span, Wipe

DELAY = 0.5


def call(kind, began, ended, bit=0, value=None, pod="a", **more):
    key = ALL_KEYS if kind == "all" else "k"
    return Call(kind, key, pod, began, ended, ended, bit, value, **more)


def add(began, ended, bit, **more):
    return call("Add", began, ended, bit, bit, existed=False, **more)


def get(at, value, pod="b", **more):
    return call("Get", at, at + 0.1, 0, value, pod, existed=value is not None, **more)


def verdict(events, **trouble):
    """Judges the last event. A Span among them is a loss, and `trouble` is by pod."""
    history = History(pods=["a", "b"], depositions=trouble.pop("depositions", []))
    history.losses = [event for event in events if type(event) is Span]
    history.wipes = [event for event in events if type(event) is Wipe]
    for name, spans in trouble.items():
        getattr(history, name).update(spans)
    for event in events:
        if type(event) is Call:
            history.calls[event.key].append(event)
    return [f"{promise}: {why}" for promise, why in violations_of(events[-1], history, DELAY)]


FIRST, TAGGED = add(1, 2, 1), add(1, 2, 1, is_tagged=True)
COUNTS_ON, STARTS_OVER = call("Increment", 5, 6, 4, 5), call("Increment", 5, 6, 4, 4)
DELETED = call("Delete", 3, 4, existed=True)
CASES = [
    ([FIRST, COUNTS_ON], ""),
    ([FIRST, call("Increment", 5, 6, 4, 9)], "twice"),
    ([COUNTS_ON], "not carried out"),
    ([call("Increment", 1, inf, 1), COUNTS_ON], ""),
    ([call("Increment", 1, inf, 1), STARTS_OVER], ""),
    ([FIRST, STARTS_OVER], "missed"),
    ([FIRST, call("Increment", 4, 7, 16, 17), COUNTS_ON], "missed"),
    ([FIRST, call("Increment", 4, 7, 16, 21), COUNTS_ON], ""),
    ([FIRST, add(1.5, 3, 4)], "missed"),
    ([FIRST, call("Touch", 5, 6, existed=False)], "gone"),
    ([FIRST, call("Increment", 3, 4, 4, 5), call("Get", 5, 6, 0, 1)], "missed"),
    ([call("all", 0, 0.5), call("Set", 1, 2, 1, 1), STARTS_OVER], "missed"),
    ([FIRST, call("Set", 5, 6, 4, 4)], ""),
    ([FIRST, DELETED, STARTS_OVER], ""),
    ([FIRST, Wipe(3, 4), STARTS_OVER], ""),
    ([FIRST, Wipe(7, 8), STARTS_OVER], "missed"),
    ([FIRST, DELETED, COUNTS_ON], "from before"),
    ([FIRST, call("all", 3, 4), COUNTS_ON], "from before"),
    ([FIRST, call("all", 3, 5.5), COUNTS_ON], ""),
    ([TAGGED, call("tag", 3, 4), COUNTS_ON], "from before"),
    ([FIRST, call("tag", 3, 4), COUNTS_ON], ""),
    ([TAGGED, call("tag", 3, 4), call("Add", 5, 6, existed=True)], "there was none"),
    ([FIRST, DELETED, call("Delete", 3, 4.5, existed=True)], "more Deletes"),
    ([FIRST, DELETED, call("Delete", 3, 4.5, existed=False)], ""),
]


@pytest.mark.parametrize(("events", "broken"), CASES)
def test_the_last_call_is_judged(events, broken):
    assert [broken in reason for reason in verdict(events)] == [True] * bool(broken)


GONE, OLD, LOSS = get(9, None), get(9, 1), Span(2.5, 5)
SECOND, REPLACED = call("Increment", 3, 4, 4, 5), call("Set", 3, 4, 4, 4)
FAILED_SET, FAILED_DELETE = call("Set", 3, inf, 4), call("Delete", 3, inf)
FAILED_INCREMENT = call("Increment", 3, inf, 4)
RETRIED_ALL = replace(call("all", 0, inf), recorded=0.5)
PURGED = call("key", 3, 4, confirmed=frozenset("ab"))
DEFAULT = get(9, None, is_default=True)
ORIGINALS = [
    # Only a removal that covers it, or a wipe, ends an original.
    ([FIRST, GONE], {}, "P9"),
    ([FIRST, DELETED, GONE], {}, ""),
    ([FIRST, call("key", 3, 4), GONE], {}, ""),
    ([TAGGED, SECOND, call("tag", 5, 6), GONE], {}, ""),
    ([FIRST, call("tag", 3, 4), GONE], {}, "P9"),
    ([FIRST, call("all", 3, 4), GONE], {}, ""),
    ([FIRST, call("all", 3, 4, space="another"), GONE], {}, "P9"),
    ([FIRST, REPLACED, GONE], {}, "P9"),
    ([FIRST, GONE], {"outages": {"b": [Span(0)]}, "deaths": {"a": [Span(3, 4)]}}, "P9"),
    ([FIRST, Wipe(3, 4), GONE], {}, ""),
    ([FIRST, Wipe(0, 0.5), GONE], {}, "P9"),
    ([FIRST, Wipe(3, 4, frozenset("k")), GONE], {}, ""),
    ([FIRST, Wipe(3, 4, frozenset("j")), GONE], {}, "P9"),
    # A failed write leaves the old value or the new one.
    ([FIRST, FAILED_SET, OLD], {}, ""),
    ([FIRST, FAILED_SET, get(9, 4)], {}, ""),
    ([FIRST, FAILED_SET, GONE], {}, "P9"),
    ([FIRST, FAILED_INCREMENT, GONE], {}, "P9"),
    ([FIRST, FAILED_DELETE, GONE], {}, ""),
    ([RETRIED_ALL, FIRST, GONE], {}, "P9"),
    ([RETRIED_ALL, FIRST, GONE], {"outages": {"a": [Span(0, 3)]}}, ""),
    # Once it shows on one pod, the others follow.
    ([FIRST, FAILED_INCREMENT, get(8, 5), get(9, 1, "a")], {}, "P3"),
    ([FIRST, FAILED_INCREMENT, get(8.6, 5), get(9, 1, "a")], {}, ""),
    ([FIRST, FAILED_SET, get(8, 4), get(9, 1, "a")], {}, "P3 P3"),
    ([FIRST, FAILED_DELETE, get(8, None), get(9, 1, "a")], {}, "P3"),
    ([FIRST, FAILED_DELETE, get(8.6, None), get(9, 1, "a")], {}, ""),
    ([FIRST, FAILED_DELETE, get(8, None), get(9, 1, "a")], {"outages": {"b": [Span(3)]}}, ""),
    # A Get may be D behind, but not on the writer's pod, with its token, or after a purge.
    ([FIRST, SECOND, get(4.1, 1)], {}, ""),
    ([FIRST, SECOND, get(4.1, 1, "a")], {}, "P1"),
    ([FIRST, SECOND, get(4.1, 1, after=SECOND)], {}, "P4"),
    ([FIRST, PURGED, get(4.1, 1)], {}, "P4"),
    # A loss takes a key back to an earlier write, and no further.
    ([FIRST, SECOND, LOSS, OLD], {}, ""),
    ([FIRST, REPLACED, LOSS, OLD], {}, ""),
    ([FIRST, SECOND, LOSS, GONE], {}, "P9"),
    ([FIRST, call("Touch", 3, 4, existed=True), LOSS, GONE], {}, "P9"),
    ([FIRST, Span(0.5, 5), GONE], {}, ""),
    ([FIRST, SECOND, Span(4.5, 5), OLD], {}, "P3"),
    ([FIRST, LOSS, GONE], {"deaths": {"a": [Span(3, 4)]}, "partitions": {"b": [LOSS]}}, "P9"),
    ([FIRST, LOSS, GONE], {"deaths": {"a": [Span(3, 4)], "b": [Span(4, 4.5)]}}, ""),
    # It undoes no removal that a living pod knows of.
    ([FIRST, DELETED, LOSS, OLD], {}, "P9"),
    ([FIRST, call("all", 3, 4), LOSS, OLD], {}, "P9"),
    ([FIRST, DELETED, LOSS, OLD], {"deaths": {"a": [Span(4.2, 4.4)]}}, ""),
    ([FIRST, DELETED, LOSS, OLD], {"deaths": {"a": [Span(6, 7)]}}, "P9"),
    ([FIRST, PURGED, LOSS, OLD], {"deaths": {"a": [Span(4.2, 4.4)]}}, "P9"),
    ([FIRST, DELETED, LOSS, OLD], {"partitions": {"a": [Span(4.2, 8.7)]}}, ""),
    ([FIRST, DELETED, LOSS, OLD], {"partitions": {"a": [Span(4.2, 8.3)]}}, "P9"),
    ([FIRST, DELETED, LOSS, OLD], {"depositions": [Span(2.5, 8.7)]}, ""),
    ([FIRST, DELETED, LOSS, OLD], {"depositions": [Span(2.5, 8.3)]}, "P9"),
    # A loader's default stands in for an original only while Redis is away.
    ([FIRST, DEFAULT], {"outages": {"b": [Span(3, 8.7)]}}, ""),
    ([FIRST, DEFAULT], {"outages": {"b": [Span(3, 8.3)]}}, "P9"),
]


@pytest.mark.parametrize(("events", "trouble", "broken"), ORIGINALS)
def test_an_original_lasts_as_a_plain_key_would(events, trouble, broken):
    assert [reason[:2] for reason in verdict(events, **trouble)] == broken.split()
