"""The Redis port: its judge on written-out histories, short runs, and proof that they can fail."""

from math import inf

import pytest

from tests.chaos import faults
from tests.chaos.history import History, Read, Result, Span, Value, Write
from tests.chaos.port_judge import NO_INVENTION, OWN_WRITE, TTL, WITHIN_D, judge
from tests.chaos.port_trial import WRITES, PortTrial

DELAY = 2
SHORT_RUNS = {
    "standalone": [faults.restart_from_snapshot, faults.flush, faults.swap_databases],
    "sentinel": [faults.fail_over_to_a_lagging_replica],
}
MOST_ROUNDS = 20


def verdict(pod, at, seen, *, first="old", second="new", ttls=(), done=6, write=(), **more):
    """Redis takes `first` from 5 to 6, and pod a writes `second` from 10 to 11. A pod reads."""
    history = History(losses=more.get("losses", []))
    data = {None: None, "junk": b"junk", "another's": history.new_value(Value("", "other", 1))}
    for name, as_of in ("old", 5), ("new", 10):
        data[name] = history.new_value(Value("", "k", as_of, ttl=dict(ttls).get(name, inf)))
    history.add_write(Write({"k": data[first]}, None, 5, 6 if done == 6 else inf, done))
    facts = {"pod": "a", "began": 10, "returned": 11, "done": 11, **dict(write)}
    history.add_write(last := Write({"k": data[second]}, **facts))
    result = Result("k", "found", data[seen]) if seen else Result("k", "not_found")
    history.add_read(Read("", pod, at, at + 0.1, [result], last if more.get("piped") else None))
    return [violation.promise for violation in judge(history, DELAY)]


FAILED = {"write": {"returned": inf, "done": 12}}
UNANNOUNCED = {"write": {"is_announced": False}}
CASES = {
    "the new value": ("a", 20, "new", {}, None),
    "a write under way may not show": ("a", 10.5, "old", {}, None),
    "or it may": ("b", 10.5, "new", {}, None),
    "one that has returned must, on its port": ("a", 11.1, "old", {}, OWN_WRITE),
    "and later in its pipeline": ("a", 10, "old", {"piped": True}, OWN_WRITE),
    "a DEL too": ("a", 11.1, "old", {"second": None}, OWN_WRITE),
    "an absence is old too": ("a", 11.1, None, {"first": None}, OWN_WRITE),
    "another port has D": ("b", 12.9, "old", {}, None),
    "and no more": ("b", 13.1, "old", {}, WITHIN_D),
    "for a write on Redis too": ("a", 13.1, "old", {"write": {"pod": None}}, WITHIN_D),
    "a failed write may be lost": ("a", 20, "old", FAILED, None),
    "or carried out": ("a", 20, "new", FAILED, None),
    "even after a later one": ("a", 20, "old", {"done": 12}, None),
    "but not once its link is clear": ("a", 20, "old", {"done": 9}, OWN_WRITE),
    "Redis may lose a write": ("a", 20, "old", {"losses": [Span(9, 12)]}, None),
    "or every key": ("a", 20, None, {"losses": [Span(15, 16)]}, None),
    "but not by an earlier loss": ("a", 20, "old", {"losses": [Span(7, 9)]}, OWN_WRITE),
    "nor by a later one": ("b", 20, "old", {"losses": [Span(21, 22)]}, WITHIN_D),
    "SWAPDB binds its port": ("a", 11.1, "old", UNANNOUNCED, OWN_WRITE),
    "the others have a minute": ("b", 70, "old", UNANNOUNCED, None),
    "and no longer": ("b", 72, "old", UNANNOUNCED, WITHIN_D),
    "a value lasts for its TTL": ("a", 14.9, "new", {"ttls": {"new": 5}}, None),
    "is not absent before": ("a", 14, None, {"ttls": {"new": 5}}, OWN_WRITE),
    "is absent after": ("a", 15.1, None, {"ttls": {"new": 5}}, None),
    "never outlives it": ("a", 15.1, "new", {"ttls": {"new": 5}}, TTL),
    "even in a loss": ("a", 15.1, "new", {"ttls": {"new": 5}, "losses": [Span(9)]}, TTL),
    "an old value's expiry excuses nothing": ("a", 20, None, {"ttls": {"old": 1}}, OWN_WRITE),
    "bytes that nobody wrote": ("a", 20, "junk", {"losses": [Span(9)]}, NO_INVENTION),
    "another key's value": ("a", 20, "another's", {}, NO_INVENTION),
    "a value before its write": ("a", 8, "new", {}, NO_INVENTION),
}


@pytest.mark.parametrize(("pod", "at", "seen", "facts", "broken"), CASES.values(), ids=CASES)
def test_the_verdict(pod, at, seen, facts, broken):
    assert verdict(pod, at, seen, **facts) == ([broken] if broken else [])


@pytest.mark.parametrize("kind", SHORT_RUNS)
async def test_no_promise_is_broken(kind):
    async with PortTrial.running(kind, seed=1) as trial:
        for fault in SHORT_RUNS[kind]:
            await trial.play_round(fault)
        await trial.finish()

    assert not trial.violations, "\n".join(map(str, trial.violations[:5]))
    for write in WRITES:
        assert trial.history.counts[f"{write} through a port"]
        assert trial.history.counts[f"{write} on Redis"]


@pytest.mark.parametrize(
    ("safeguard", "fault", "promise"),
    [
        ("port's own writes", faults.silence_tracking, OWN_WRITE),
        ("port's trust check", faults.silence, WITHIN_D),
        ("port's expiry", faults.silence_tracking, TTL),
    ],
)
async def test_it_catches_a_sidecar_without_its(safeguard, fault, promise):
    async with PortTrial.running("standalone", 1, without=safeguard, pods=1) as trial:
        for _ in range(MOST_ROUNDS):
            await trial.play_round(None, [fault])
            if promise in (broken := {violation.promise for violation in trial.violations}):
                break

    assert promise in broken
