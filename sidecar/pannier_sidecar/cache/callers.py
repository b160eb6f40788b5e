"""Callers: the limits on their waiting, and what an entry or a flight means to each."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Final

from pannier_sidecar.cache.flight import Call, Flight
from pannier_sidecar.cache.freshness import Action, decide
from pannier_sidecar.cache.model import (
    LOADING,
    NO_ROOM,
    Answer,
    CacheError,
    Code,
    Entry,
    ReadOptions,
    Served,
    failure,
)
from pannier_sidecar.cache.store import Store

# What one key costs while it waits: its flight, and its places in a few tables.
WAITING_KEY_BYTES: Final = 400
MAX_KEYS_OF_A_SMALL_CALL: Final = 16


class BatchCall(Call):
    """A read of many keys. It holds as many answers as its reply and the waiting bytes allow."""

    def __init__(
        self,
        store: Store,
        options: ReadOptions,
        now: float,
        key_count: int,
        *,
        deadline: float = inf,
        room: float = inf,
        held_bytes: int = 0,
    ) -> None:
        """Starts a call for `key_count` keys.

        `room` is the bytes of values that the reply can carry. Its caller holds `held_bytes`.
        """
        super().__init__(
            store, options, now, deadline, key_count, key_count > MAX_KEYS_OF_A_SMALL_CALL
        )
        self.answers: dict[str, Answer] = {}
        self._room = room
        self._has_value = False
        self._bytes = held_bytes + key_count * WAITING_KEY_BYTES
        self._counted_bytes = 0

    def finish(self) -> None:
        raise NotImplementedError

    def begin_waiting(self) -> Answer | None:
        return self._count(self._bytes)

    def take(self, key: str, answer: Answer) -> None:
        if answer.entry is not None and not answer.lease:
            answer = self._make_room(len(answer.entry.reply)) or answer
        self.answers[key] = answer
        if not self.unanswered:
            self._release()
            self.finish()

    def abandon(self) -> list[tuple[str, bytes]]:
        self._release()
        return [(key, answer.lease) for key, answer in self.answers.items() if answer.lease]

    def _make_room(self, size: int) -> Answer | None:
        if size > self._room:
            # The other keys are given up only once the reply holds a value. Otherwise a caller
            # that asks again for the rest would never get any further.
            self.refusal = NO_ROOM if self._has_value else self.refusal
            return NO_ROOM
        if self.is_waiting and (refusal := self._count(size)):
            return refusal
        self._bytes += size
        self._room -= size
        self._has_value = True
        return None

    def _count(self, size: int) -> Answer | None:
        if self.options.background:
            return None  # A prewarm is counted as a whole.
        if not self.store.waiting_bytes.take(size, self._counted_bytes):
            return failure(self.store.refuse("max_waiting_bytes"))
        self._counted_bytes += size
        return None

    def _release(self) -> None:
        if self._counted_bytes:
            self.store.waiting_bytes.give_back(self._counted_bytes)
            self._counted_bytes = 0


def let_wait(call: Call, on_soft_timeout: Callable[[Call], None]) -> Answer | None:
    """Counts the call against the limits on waiting, once. Returns its refusal if it has one."""
    store = call.store
    if call.is_waiting or call.refusal:
        return call.refusal
    if not store.waiting_calls.take(1):
        call.refusal = failure(store.refuse("max_waiting_calls"))
    elif refusal := call.begin_waiting():
        store.waiting_calls.give_back(1)
        call.refusal = refusal
    else:
        call.is_waiting = True
        if seconds := store.settings.soft_timeout:
            call.soft_timer = asyncio.get_running_loop().call_later(seconds, on_soft_timeout, call)
    return call.refusal


def stop_waiting(call: Call) -> None:
    if call.is_waiting:
        call.is_waiting = False
        call.store.waiting_calls.give_back(1)
        if call.soft_timer is not None:
            call.soft_timer.cancel()


def decide_for(call: Call, key: str, entry: Entry, now: float) -> Action:
    """What the call is to do with an entry of L1. An entry that has run out is dropped."""
    store, options, freshness = call.store, call.options, call.store.freshness
    if options.rejects(entry):
        return Action.LOAD
    draws = options.admit and now >= freshness.serve_until(entry)
    lead = freshness.draw_lead(entry) if draws else 0
    action = decide(entry, store.settings, now, store.trust.confirmed_until(entry), lead=lead)
    if action is Action.LOAD or action is Action.SERVE_STALE:
        if now >= max(entry.fresh_until, freshness.keep_in_l1_until(entry)):
            store.stats.expired_on_read += store.table.drop(key)
        return Action.LOAD if options.background else action
    # A caller that cannot load must not use up a refresh that is due.
    if draws and (action is Action.SERVE or call.may_load):
        store.table.confirm(key, freshness.next_draw_at(entry, now))
    return action


def displaced_by(call: Call, key: str, entry: Entry, now: float) -> Answer | None:
    """The value that this entry replaced, if the call can use it.

    Two releases of an application may each fail to decode the other's value. They would otherwise
    replace it in turns, with a load for every read.
    """
    store = call.store
    if decide(entry, store.settings, now, store.trust.confirmed_until(entry)) is Action.LOAD:
        return None
    return fall_back(call, Answer(Served.L1, store.displaced_by(key, entry)), 0, now)


# What a flight means to one of the calls that wait for it. These functions change nothing.


def before_landing(call: Call, flight: Flight, now: float) -> Answer | None:
    """The answer, if there is one, for which the call need not await the flight's result."""
    lease = flight.offer if call.options.want_lease else b""
    is_loader = bool(lease) or flight.caused_by is call
    when_loading = call.when_loading
    answer = None
    if flight.fallback is not None:
        takes_stale = when_loading == "stale" and not is_loader
        takes_stale |= call.is_past_soft_timeout or flight.failures_heard > 0
        grace = call.store.freshness.stale_window if takes_stale else 0
        answer = fall_back(call, flight.fallback, grace, now)
    if lease:
        answer = answer or flight.miss
        return Answer(answer.served, answer.entry, answer.stale, lease, unsure=answer.unsure)
    if answer is not None or is_loader or not flight.is_loading:
        return answer
    # A call with a lease waits for no load, or two such calls could wait for each other.
    if call.holds_lease or when_loading == "return":
        return LOADING
    return None if call.may_load else flight.miss


def after_landing(call: Call, flight: Flight, result: Answer, now: float) -> Answer | None:
    """The call's answer, given the flight's result. With None, the call starts over."""
    store, entry = call.store, result.entry
    if entry is None:
        return _without_value(call, flight, result, now)
    if call.options.rejects(entry):
        return None
    if not call.was_trusted and entry.loaded_at + store.trust.delay <= call.began_at:
        has_caught_up = flight.is_current and call.began_at < store.trust.until
        if not has_caught_up or store.marks.kills(entry):
            return None
    if call.marks_seen > flight.marks_seen and store.marks.kills(entry):
        return None
    if result.not_cached and call.options.background and entry.found:
        message = f"it was loaded, but may not be cached: {result.not_cached}"
        return failure(CacheError(Code.FAILED_PRECONDITION, message))
    return result


def fall_back(call: Call, fallback: Answer | None, grace: float, now: float) -> Answer | None:
    """An older value, if the settings allow it or it is at most `grace` past its TTL."""
    store = call.store
    if fallback is None or (entry := fallback.entry) is None or call.options.background:
        return None
    if call.options.rejects(entry) or store.marks.kills(entry):
        return None
    action = decide(entry, store.settings, now, store.trust.confirmed_until(entry), grace=grace)
    if action is Action.LOAD:
        return None
    return Answer(fallback.served, entry, stale=action is Action.SERVE_STALE)


def provisional(flight: Flight, fallback: Answer, now: float) -> Answer | None:
    """The value that was loaded earlier in this outage, if it will do for every caller."""
    entry = fallback.entry
    if entry is None or not (entry.is_provisional and flight.is_unsure):
        return None
    answer = Answer(Served.L1, replace(entry, recheck_at=entry.fresh_until))
    for call in flight.calls:
        if (its := fall_back(call, answer, 0, now)) is None or its.stale:
            return None
    return answer


def _without_value(call: Call, flight: Flight, result: Answer, now: float) -> Answer | None:
    store, fallback = call.store, flight.fallback
    if result.error is not None:
        if fallback is None:
            fallback = Answer(Served.L1, store.get(flight.key))
        return fall_back(call, fallback, store.settings.stale_if_error, now) or result
    if call.may_load:
        return None  # It joined a flight that was not going to load.
    if flight.rejected_load and not flight.is_current:
        return None  # It passed a value over, and the write that revoked it may have left another.
    is_told = call.when_loading == "return"
    return fall_back(call, fallback, 0, now) or (result if is_told else flight.miss)
