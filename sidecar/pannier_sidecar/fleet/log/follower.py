"""Follows the invalidation log, and says until when this sidecar can be trusted.

A heartbeat sent at time t returns the log up to its head. Once that is applied, nothing older than
t has been missed, so L1 is trusted until t + D. A blocking read of the log's tail brings entries
within milliseconds, but no promise depends on it.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from sys import maxsize
from typing import Any, Final, NamedTuple

import structlog

from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import Invalidation, Token
from pannier_sidecar.cache.validity import Trust
from pannier_sidecar.config.redis_settings import RedisSettings
from pannier_sidecar.fleet.log.entries import (
    ENTRIES_PER_READ,
    MICROSECONDS,
    Cursor,
    LogEntry,
    Page,
    RecentEntries,
    new_nonce,
)
from pannier_sidecar.fleet.log.members import ROLL_CALL_GRACE, Answer, Membership, confirmation
from pannier_sidecar.fleet.log.repair import TIME_SLICE, Repairer
from pannier_sidecar.fleet.log.trimming import Trimmer
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.connection import Reply
from pannier_sidecar.fleet.redis.session import TAIL_BLOCK, Session
from pannier_sidecar.rate_limiter import RateLimiter

log = structlog.get_logger()

# A busy log is read no more often than this, so that one read brings many entries. A few entries
# in a row, as a purge has, are not delayed.
TAIL_PAUSE: Final = 0.002
TAIL_BURST_SECONDS: Final = 10 * TAIL_PAUSE


class HeartbeatReply(NamedTuple):
    """What heartbeat.lua returns."""

    page: list[Any]
    epoch_us: int
    """The epoch's age."""
    member_count: int
    absent_members: int
    oldest_mark: int
    """Redis has forgotten the tag marks before this position."""
    shards_agree: int | None
    """For the last D, every member of a Cluster has used the same primaries."""
    follows_failover: int | None
    """The log moved to another server so lately that a deposed one may still take writes."""
    wants_sweep: int | None
    """Redis holds dead values that are to be removed."""


class Follower:
    def __init__(self, cache: Cache, settings: RedisSettings, member: str) -> None:
        self.recent = RecentEntries()
        self.membership = Membership()
        self.repairer = Repairer(cache, self.recent, member)
        self.trimmer = Trimmer(
            settings,
            cache.context.trust.delay,
            lambda: self.member_count,
            lambda: self.absent_members > 0,
        )
        self.alarm = TrustAlarm(
            cache.context.trust, cache.context.clock, self.membership, self._hindrance
        )
        self.must_beat = self.repairer.must_beat
        self.member_count = 1
        self.absent_members = 0
        """How many the roll call still waits for."""
        self.follows_failover = False
        self.agreed_position = maxsize
        """Up to here, each entry's deletes ran on the Cluster primaries that this sidecar reads."""
        self.sweep_wanted = asyncio.Event()
        """Each heartbeat sets it while Redis holds dead values that are to be removed."""
        self.lag = 0.0
        """Seconds by which the last heartbeat found this sidecar behind the log."""
        self.begun: set[str] = set()
        """The nonces of the entries on their way to Redis that already hold on this sidecar."""
        self._cache = cache
        self._settings = settings
        self._member = member
        self._is_current_by_writes = False
        """A write's reply has just shown that the log has nothing that this sidecar lacks."""
        self._clock = cache.context.clock
        self._trust = cache.context.trust
        self._caught_up = asyncio.Event()
        self._is_behind = False
        self._past_told_to = ""

    @property
    def epoch(self) -> str:
        return self.repairer.epoch

    @property
    def restarts(self) -> int:
        return self.repairer.restarts

    @property
    def is_sound(self) -> bool:
        return self.repairer.is_sound

    @property
    def applied(self) -> Token:
        return Token(self.epoch, *self.recent.cursor)

    def apply_own(self, session: Session, entry: LogEntry, invalidation: Invalidation) -> None:
        """Applies an entry that this sidecar has just logged, unless the tail has brought it.

        An entry that continues the chain counts as read, so that neither the tail nor the next
        write's script has to read it back.
        """
        if entry.nonce not in self.recent:
            self._apply_invalidation(entry, invalidation)
            self.recent.note_own(entry, self._clock())
            is_following = self.is_sound and self.membership.checked_in is session
            if is_following and session.failure is None:
                self._apply(session, deque((entry,)))
        self._is_current_by_writes = entry.nonce in self.recent.applied

    def invalidations_after(self, position: int) -> list[LogEntry] | None:
        """The entries since then that may have ended an original, or None if some are forgotten."""
        known = self.recent.invalidations
        return known.after(position) if known.complete_after <= position else None

    def end_copies(self) -> None:
        self.repairer.end_copies()

    def end_epoch(self, epoch: str) -> None:
        """Asks for a new epoch, because this one's values may have missed invalidations."""
        self.repairer.end_epoch(epoch)

    def revisit(self, position: int, concerns: Callable[[str, str], bool]) -> None:
        """Repeats the deletes that a shard may have lost.

        A Cluster shard has a new primary, which had run every delete up to `position`.
        """
        self.repairer.repeat_keys(position, concerns)
        self.must_beat.set()  # The heartbeat tells the other members.

    async def beat(self, session: Session) -> None:
        """Catches up with the log's head and extends the trust."""
        while not await self._try_beat(session):
            pass

    async def tail(self, session: Session) -> None:
        """Applies entries as they are logged, and has the log trimmed as it grows."""
        session.spawn(self.trimmer.run(session))
        command = "XREAD", "COUNT", ENTRIES_PER_READ, "BLOCK", int(TAIL_BLOCK * 1000), "STREAMS"
        pace = RateLimiter(1 / TAIL_PAUSE, TAIL_BURST_SECONDS)
        while True:
            after = f"{self.recent.cursor.position}-0"
            if not (streams := await session.tail.call(*command, session.keys.log, after)):
                continue
            entries = deque(map(LogEntry.parse, streams[0][1]))
            is_all = len(entries) < ENTRIES_PER_READ
            while self.is_sound and self._apply(session, entries) and entries:
                await asyncio.sleep(0)
            if entries:
                self._caught_up.clear()
                self.must_beat.set()
                await self._caught_up.wait()
            while is_all and pace.take(self._clock()):
                await asyncio.sleep(TAIL_PAUSE)
            # A read would only wake this sidecar for each of its own writes.
            while self._is_current_by_writes:
                self._is_current_by_writes = False
                await asyncio.sleep(TAIL_PAUSE)

    async def _try_beat(self, session: Session) -> bool:
        """Sends one heartbeat, and acts on its reply.

        Returns False if another heartbeat must follow at once.
        """
        repairer, sent_at, cursor = self.repairer, self._clock(), self.recent.cursor
        answer, self.alarm.sent_at = self._answer(session), sent_at
        past_epochs = self._untold_epochs() if answer == "present" else []
        reply = self._send_heartbeat(session, answer, past_epochs)
        # The Sentinels are asked while the heartbeat is under way, which saves a round trip.
        await session.topology.confirm(session.address)
        beat = HeartbeatReply(*await reply)
        page, self.alarm.sent_at = Page.parse(beat.page), None
        self.member_count, self.absent_members = beat.member_count, beat.absent_members
        self.follows_failover = bool(beat.follows_failover)
        if page.epoch == repairer.epoch_to_end:
            return False
        if page.epoch != self.epoch:
            await repairer.enter_epoch(session, page.epoch, beat.epoch_us / MICROSECONDS, sent_at)
            return False
        repairer.epoch_seen_at = sent_at
        if past_epochs:
            self._past_told_to = self.epoch
        if not await self._catch_up(session, page, cursor, sent_at):
            return False

        repairer.is_sound, self.membership.checked_in = True, session
        self._caught_up.set()
        self.recent.prune(sent_at)
        self._trust.oldest_mark = beat.oldest_mark
        if beat.wants_sweep:
            self.sweep_wanted.set()
        if not beat.shards_agree:
            session.recheck_shards()
        if session.is_cluster:
            self.agreed_position = page.head.position if beat.shards_agree else 0
        if answer == "leaving":
            self.membership.left_in = session
        elif not self.absent_members:
            self.alarm.extend_trust(sent_at + self._trust.delay)
        is_awaited = self.absent_members or self._untold_epochs()
        has_new_answer = answer != "present" and self._answer(session) == "present"
        return not (is_awaited and has_new_answer)

    def _send_heartbeat(
        self, session: Session, answer: Answer, past_epochs: list[tuple[str, int]]
    ) -> Reply:
        keys, delay, namespaces = session.keys, self._trust.delay, self._cache.namespaces.values()
        longest_life = max(namespace.store.freshness.longest_life for namespace in namespaces)
        may_have_moved = self.membership.arrive(session)
        return session.main.run(
            scripts.HEARTBEAT,
            (*keys.log_keys, keys.control("roll"), keys.control("past"), keys.control("facts")),
            new_nonce(),
            self.repairer.epoch_to_end,
            self._member,
            int(delay * 1000) + 1,
            self.recent.cursor.position,
            # There is no epoch until this sidecar has joined.
            ENTRIES_PER_READ if self.epoch else 0,
            int(self._settings.log_retention * MICROSECONDS),
            int(longest_life * MICROSECONDS),
            session.server_id,
            answer,
            int((delay + ROLL_CALL_GRACE) * 1000),
            self.epoch,
            session.shards_in_use(),
            int(may_have_moved),
            self.repairer.lost_until,
            *[field for past in past_epochs for field in past],
        )

    def _answer(self, session: Session) -> Answer:
        return self.membership.answer(session, has_restored_all=self.repairer.has_restored_all())

    def _untold_epochs(self) -> list[tuple[str, int]]:
        return [] if self._past_told_to == self.epoch else [*self.repairer.past_epochs]

    async def _catch_up(self, session: Session, page: Page, cursor: Cursor, sent_at: float) -> bool:
        """Applies the log's entries, a page at a time.

        Returns whether the log is whole, and applied up to the page's head.
        """
        recent, entries = self.recent, deque(page.entries)
        self.lag = max(page.head.position - recent.cursor.position, 0) / MICROSECONDS
        is_whole = page.continues(cursor)
        while is_whole and (is_whole := self._apply(session, entries)) and entries:
            await asyncio.sleep(0)
        self._is_behind = is_whole and recent.cursor.position < page.head.position
        if self._is_behind or page.epoch == self.repairer.epoch_to_end:
            return False
        # An own entry that was logged before the heartbeat, and has not come back, has been lost.
        has_lost_own = any(own.learned_at < sent_at for own in recent.unread.values())
        if is_whole and not has_lost_own and self.repairer.knows_every_namespace:
            return True
        checked_in = self.membership.checked_in or session
        has_moved = checked_in.server_id != session.server_id or self.follows_failover
        await self.repairer.repair(session, has_moved=has_moved and checked_in is not session)
        return False

    def _apply(self, session: Session, entries: deque[LogEntry]) -> bool:
        """Takes entries off the queue and applies them, for one time slice.

        Returns False at an entry that does not continue the chain, or cannot be read.
        """
        recent, now = self.recent, self._clock()
        while entries:
            entry = entries[0]
            if entry.position > recent.cursor.position:
                if entry.previous != recent.cursor.nonce or not self._apply_one(session, entry):
                    return False
                recent.advance(entry, now)
                if entry.position <= self.repairer.lost_until:
                    self.repairer.repeat_reused(entry)
                self.trimmer.note_growth(len(entry.data))
            entries.popleft()
            if self._clock() > now + TIME_SLICE:
                break
        return True

    def _apply_one(self, session: Session, entry: LogEntry) -> bool:
        """Applies an entry that was read from the log. Returns False if it cannot be parsed.

        This sidecar's own entries are applied too: one may land after its write was given up.
        """
        if entry.nonce in self.recent.unread:
            return True
        if (change := entry.change()) is None:
            return False
        is_own = change.member == self._member
        if invalidation := change.invalidation:
            self._apply_invalidation(entry, invalidation)
        if change.source == "roll_call" and not change.relayed:
            log.warning("a member missed the roll call, which ends every copy")
        if change.prewarm and not is_own:
            self._cache.queue_prewarm(change.namespace, change.prewarm)
        if change.confirm:
            message = confirmation(entry.nonce, self._member)
            session.main.call("PUBLISH", session.keys.inbox(change.member), message)
        return True

    def _apply_invalidation(self, entry: LogEntry, invalidation: Invalidation) -> None:
        self._cache.apply(invalidation, entry.position, has_begun=entry.nonce in self.begun)
        if invalidation.holds_off_sets:
            self.recent.invalidations.add(entry)

    def _hindrance(self) -> str | None:
        """What keeps heartbeats from extending the trust, if that is known."""
        if (session := self.membership.arrived_in) and session.failure:
            return session.failure.message
        if self.absent_members:
            return "the roll call after a failover waits for other members"
        if not self.is_sound:
            return "the invalidation log is being repaired"
        return "invalidations arrive faster than they are applied" if self._is_behind else None


# Extends this sidecar's trust, and says once, with the cause, when it has run out.


# A timer that is late by this share of D shows that the process itself has not been running.
STARVED_SHARE: Final = 1 / 8


class TrustAlarm:
    def __init__(
        self,
        trust: Trust,
        clock: Callable[[], float],
        membership: Membership,
        hindrance: Callable[[], str | None],
    ) -> None:
        self.losses = 0
        self.sent_at: float | None = None
        """When the heartbeat that is under way was sent."""
        self._trust = trust
        self._clock = clock
        self._membership = membership
        self._hindrance = hindrance
        self._timer: asyncio.TimerHandle | None = None
        """Set while the sidecar counts as trusted."""

    def extend_trust(self, until: float) -> None:
        now = self._clock()
        if self._timer is not None and now >= self._trust.until:
            self._ring()  # The heartbeat's reply overtook the overdue timer.
        if self._trust.until <= now < until:
            self._trust.regained_at = now
        self._trust.until = max(self._trust.until, until)
        if now < self._trust.until:
            self._disarm()
            self._timer = asyncio.get_running_loop().call_later(self._trust.until - now, self._ring)

    def _disarm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _ring(self) -> None:
        self._disarm()
        if self._membership.is_leaving:
            return
        self.losses += 1
        log.warning(
            "lost trust in L1; reads go to the origin until it is back", cause=self._cause()
        )

    def _cause(self) -> str:
        now, delay = self._clock(), self._trust.delay
        if now - self._trust.until < delay * STARVED_SHARE:
            if hindrance := self._hindrance():
                return hindrance
            if self.sent_at is not None and now - self.sent_at > delay / 2:
                return "Redis is slow to answer heartbeats"
        return "heartbeats are late because this process is short of CPU, or was paused"
