"""The judge on written-out histories: each promise can be broken, and each limit has an end."""

from math import inf

import pytest

from tests.chaos.history import EVERYTHING, Change, History, Purge, Read, Result, Span, Value
from tests.chaos.judge import Judge, Terms

DELAY = 2
NAMES_B = Purge({"a", "b"}, {"a", "b"})
OMITS_B = Purge({"a"}, {"a"})


def verdict(pod, at, *, subject=("key", "k"), value=(), change=(), result=(), terms=(), **trouble):
    """Pod a changes something from 10 to 11. Then a pod reads a value that was loaded at 5."""
    history = History()
    data = history.new_value(Value("s", "k", **{"as_of": 5, "tags": ("red",), **dict(value)}))
    for as_of in trouble.get("absences", []):
        history.add_absence(Value("s", "k", as_of, ("red",)))
    times = {"began": 10, "returned": 11, "recorded": 11}
    made = Change("s", [subject], **{"pod": "a", **times, **dict(change)})
    history.add_change(made)
    answer = Result("k", **{"outcome": "found", "value": data, **dict(result)})
    after = made if made.token else None
    history.add_read(Read("s", pod, at, at + 0.1, [answer], after, trouble.get("client")))
    history.losses = trouble.get("losses", [])
    history.outages[pod] = trouble.get("outages", [])
    history.deaths[pod] = trouble.get("deaths", [])
    history.depositions = trouble.get("depositions", [])
    return {v.promise for v in Judge(history, DELAY, {"s": Terms(**dict(terms))}).judge()}


STALE = {"result": {"stale": True}, "terms": {"stale_for": 60}}
NOT_FOUND = {"result": {"outcome": "not_found"}}
SET_V2 = {"change": {"version": 2, "is_versioned_set": True}}
AT_LEAST_V2 = {"change": {"version": 2}}
LATE_V1 = {"value": {"version": 1, "as_of": 20}}
KEPT = {"change": {"pod": None, "kept_by": "app", "recorded": 20}}
CASES = [
    ("a", 10.9, {}, ""),
    ("a", 11.1, {}, "P1"),
    ("a", 11.1, {"subject": ("tag", "red")}, "P1"),
    ("a", 11.1, {"subject": EVERYTHING}, "P1"),
    ("a", 11.1, {"subject": ("tag", "blue")}, ""),
    ("a", 11.1, {"value": {"as_of": 10.1}}, ""),
    ("a", 11.1, {"value": {"loaded_until": 12}}, "P1 P2"),
    ("a", 11.1, STALE, "P1"),
    ("b", 12.9, {}, ""),
    ("b", 13.1, {}, "P3"),
    ("b", 13.1, {"outages": [Span(0)]}, "P3"),
    ("b", 13.1, STALE, ""),
    ("b", 13.9, {"depositions": [Span(9, 12)]}, ""),
    ("b", 14.1, {"depositions": [Span(9, 12)]}, "P3"),
    ("b", 11.1, {"change": {"token": "t"}}, "P4"),
    ("b", 11.1, {"change": {"purge": NAMES_B}, "outages": [Span(0)]}, "P4"),
    ("b", 11.1, {"change": {"purge": OMITS_B}}, "P4"),
    ("b", 11.1, {"change": {"purge": OMITS_B}, "outages": [Span(0)]}, ""),
    ("b", 1, {"result": {"outcome": "DEADLINE_EXCEEDED"}}, "P5"),
    ("b", 1, {"result": {"outcome": "UNAVAILABLE"}, "outages": [Span(0)]}, "P6"),
    ("b", 1, {"result": {"outcome": "UNAVAILABLE"}, "deaths": [Span(0)]}, ""),
    ("a", 11.1, {"change": {"recorded": inf}}, "P6"),
    ("a", 13, {"change": {"recorded": inf}, "deaths": [Span(11.5, 12)]}, ""),
    ("b", 9, {"value": {"ttl": 2, "first_seen": 6}}, "P7"),
    ("b", 9, {"value": {"ttl": 2, "first_seen": 6}, **STALE}, ""),
    ("b", 9, {"result": {"stale": True}}, "P7"),
    ("b", 9, {"result": {"outcome": "not_found"}}, "P7"),
    ("b", 9, {"result": {"value": b"garbage"}}, "P7"),
    ("b", 11.1, {"change": {"purge": NAMES_B}, **STALE}, "P7"),
    # A "not found" is as old as the last load that found nothing.
    ("b", 12.9, {**NOT_FOUND, "absences": [5]}, ""),
    ("b", 13.1, {**NOT_FOUND, "absences": [5]}, "P3"),
    ("a", 11.1, {**NOT_FOUND, "absences": [5], "subject": ("tag", "red")}, "P1"),
    ("a", 11.1, {**NOT_FOUND, "absences": [5, 10.5]}, ""),
    ("a", 11.1, {**NOT_FOUND, "absences": [5, 12]}, "P1"),
    ("b", 4, {**NOT_FOUND, "absences": [5]}, "P7"),
    # A version outranks the order of the calls, for as long as Redis has it.
    ("a", 11.1, {**SET_V2, "value": {"version": 1}}, "P1"),
    ("a", 11.1, {**SET_V2, "value": {"version": 2}}, ""),
    ("a", 11.1, {**SET_V2, "value": {"version": 3}}, ""),
    ("a", 11.1, {**AT_LEAST_V2, "value": {"version": 3}}, "P1"),
    ("b", 21, {**SET_V2, **LATE_V1}, "P3"),
    ("b", 21, {**AT_LEAST_V2, **LATE_V1}, "P3"),
    ("b", 21, {**SET_V2, **LATE_V1, "losses": [Span(15, 16)]}, ""),
    ("b", 21, {**SET_V2, **LATE_V1, "losses": [Span(1, 2), Span(20.5)]}, "P3"),
    ("b", 21, {**SET_V2, "value": {"version": 1}, "losses": [Span(0)]}, "P3"),
    # A key that is only overwritten is never a miss.
    ("b", 1, {"result": {"outcome": "miss"}}, "P6"),
    ("b", 1, {"result": {"outcome": "miss"}, "terms": {"may_miss": True}}, ""),
    # What a client kept binds that client at once, and the fleet once the sidecar is back.
    ("a", 11.1, {**KEPT, "client": "app"}, "P1"),
    ("a", 21.9, KEPT, ""),
    ("b", 22.1, KEPT, "P3"),
]


@pytest.mark.parametrize(("pod", "at", "details", "broken"), CASES)
def test_verdict(pod, at, details, broken):
    assert verdict(pod, at, **details) == set(broken.split())
