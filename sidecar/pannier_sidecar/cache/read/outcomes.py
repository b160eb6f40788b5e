"""What a flight means to one of the calls that wait for it. These functions change nothing."""

from pannier_sidecar.cache.freshness import Action, decide
from pannier_sidecar.cache.model import CacheError, Code
from pannier_sidecar.cache.read.answers import LOADING, Answer, Served, failure
from pannier_sidecar.cache.read.flights import Call, Flight


def before_landing(call: Call, flight: Flight, now: float) -> Answer | None:
    """The answer, if there is one, for which the call need not await the flight's result."""
    lease = flight.offer if call.options.want_lease else b""
    is_loader = bool(lease) or flight.caused_by is call
    when_loading = call.options.when_loading or call.store.settings.when_loading
    answer = None
    if flight.fallback is not None:
        takes_stale = when_loading == "stale" and not is_loader
        takes_stale |= call.is_past_soft_timeout or flight.failures_heard > 0
        grace = call.store.freshness.stale_window if takes_stale else 0
        answer = fall_back(call, flight.fallback, grace, now)
    if lease:
        return (answer or flight.miss)._replace(lease=lease)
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
    is_told = (call.options.when_loading or store.settings.when_loading) == "return"
    return fall_back(call, fallback, 0, now) or (result if is_told else flight.miss)
