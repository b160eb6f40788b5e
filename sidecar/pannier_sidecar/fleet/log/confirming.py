"""Finds out who has applied a change: the whole fleet for a purge, or this sidecar for a read.

For a purge, a member either confirms that it has applied the log up to a new entry, or its trust
runs out within D of that entry. So a purge pauses no reads, and always ends. One such entry covers
every earlier invalidation, so the purges that wait for their turn share one.

A read's token usually names an entry that the sidecar remembers, or finds after a heartbeat.

Any other token may be real or made up, and nothing in it tells which. But a real one was issued
before it arrived. So if the sidecar can show that it has applied everything issued until then, it
has passed the token either way. That takes a heartbeat, and proof that no other server could have
issued it: there was no failover lately, every replica still follows this primary, and every other
region's log has been relayed since.

Without that proof the read must load. Such reads wait for each other, so that one load of a key
serves all of their tokens.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from pannier_sidecar.cache.history import Budget, ExpiringMap
from pannier_sidecar.cache.model import NEVER
from pannier_sidecar.cache.ports import Receipt, Token, Unavailable
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.fleet.log.appender import Appender
from pannier_sidecar.fleet.log.entries import MICROSECONDS, new_nonce
from pannier_sidecar.fleet.log.follower import Follower
from pannier_sidecar.fleet.log.members import Confirmations, Inbox, list_members, region_sender
from pannier_sidecar.fleet.rates import take
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.connection import unheeded
from pannier_sidecar.fleet.redis.manager import ConnectionManager
from pannier_sidecar.fleet.redis.session import Session

# Another region needs up to D for its own purge; this leaves as long again for the way there.
REGION_WAIT_DELAYS = 2
# A round costs Redis one message from each member, so by default a larger fleet gets fewer rounds.
CONFIRMATIONS_PER_SECOND = 2_000
MIN_ROUNDS_PER_SECOND = 10
LOST = "Redis lost the invalidation before it was confirmed; it is retried"
# A token that is not among the recent entries is checked with Redis once, not on every read.
VERDICT_TTL = 60.0
MAX_VERDICT_BYTES = 4 << 20
# However many tokens arrive, the replicas and the regions' places are checked at most this often.
CHECK_INTERVAL = 0.02
# Waiting for a replica that does not answer holds up invalidations, so that is tried less often.
REPLICA_RETRY_INTERVAL = 1.0
# Tokens that cannot be placed cause a load of any one key at most this often.
LOAD_INTERVAL = 0.2


class Relayed(NamedTuple):
    """How far one other region's log has been repeated in this one."""

    place: Token
    complete_until: int
    """All that it had logged by this time, on this region's clock, has been repeated."""


class Round(NamedTuple):
    restarts: int
    """The follower's count when the round began."""
    confirmed: list[str]
    trust_expired: list[str]
    unconfirmed_regions: list[str]


class RedisConfirmer:
    def __init__(
        self,
        settings: Settings,
        member: str,
        connections: ConnectionManager,
        follower: Follower,
        appender: Appender,
        inbox: Inbox,
        clock: Callable[[], float],
    ) -> None:
        self._delay = settings.max_invalidation_delay
        self._rate = settings.limits.max_purges_per_second
        self._regions = list(settings.other_regions)
        self._member = member
        self._connections = connections
        self._follower = follower
        self._appender = appender
        self._inbox = inbox
        self._clock = clock
        self._everywhere = Rounds(self._wait_for_turn, lambda: self._ask(self._regions))
        self._here = Rounds(self._wait_for_turn, lambda: self._ask(()))
        self._verdicts = ExpiringMap[float | None](VERDICT_TTL, Budget(MAX_VERDICT_BYTES))
        self._loads = Pace(LOAD_INTERVAL)
        self._replica_checks = Rounds(Pace(CHECK_INTERVAL).wait, self._check_replicas)
        self._region_checks = Rounds(Pace(CHECK_INTERVAL).wait, self._read_relayed)
        self._replica_retry_at = NEVER

    async def purge(self, token: Token, *, in_every_region: bool = True) -> Receipt:
        restarts = self._follower.restarts
        if token.nonce not in self._follower.recent:
            raise Unavailable(LOST)
        done = await (self._everywhere if in_every_region else self._here).join()
        if done.restarts != restarts:
            raise Unavailable(LOST)
        return Receipt(token, done.confirmed, done.trust_expired, done.unconfirmed_regions)

    async def _wait_for_turn(self) -> None:
        """Waits for D at most, since other sidecars may take every turn."""
        members = max(self._follower.member_count, 1)
        rate = self._rate or max(CONFIRMATIONS_PER_SECOND / members, MIN_ROUNDS_PER_SECOND)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._delay):
                while wait := await take(self._connections.session(), "purges", rate, burst=rate):
                    await asyncio.sleep(wait)

    async def _ask(self, regions: Sequence[str]) -> Round:
        loop, session, nonce = asyncio.get_running_loop(), self._connections.session(), new_nonce()
        restarts = self._follower.restarts
        with self._inbox.expect(nonce) as confirmations:
            confirmations.senders.add(self._member)  # Its writer has applied the invalidations.
            await self._appender.announce(session, nonce, confirm="regions" if regions else "fleet")
            list_age, trust_left = await list_members(session)
            began, members = loop.time(), set(trust_left)
            longest_trust = max([self._delay, *trust_left.values()])
            await _wait_for(confirmations, members, began + longest_trust)
            # A list that is young, or was rewound by a failover, may lack a trusted member.
            complete_for = min(list_age, began - self._connections.rejoined_at)
            if complete_for < self._delay:
                await asyncio.sleep(began + longest_trust - max(complete_for, 0) - loop.time())
            senders = set(map(region_sender, regions))
            await _wait_for(confirmations, senders, began + REGION_WAIT_DELAYS * self._delay)
        heard = confirmations.senders
        silent_regions = [region for region in regions if region_sender(region) not in heard]
        return Round(restarts, sorted(heard - senders), sorted(members - heard), silent_regions)

    def has_passed(self, token: Token) -> bool:
        return self._remembers(token) or (
            self._verdicts.get(self._name_of(token), None, self._clock()) == NEVER
        )

    async def catch_up(self, token: Token) -> float:
        if self._remembers(token):
            return NEVER
        arrived_at, name = self._clock(), self._name_of(token)
        verdict = self._verdicts.get(name, None, arrived_at)
        if verdict is None:
            verdict = arrived_at
            with suppress(Unavailable):
                if await self._can_show_passed(token):
                    verdict = NEVER
            if verdict != NEVER:
                await self._loads.wait()
            self._verdicts.set(name, verdict, self._clock())
        return verdict

    def _remembers(self, token: Token) -> bool:
        recent = self._follower.recent
        known = recent.applied.get(token.nonce) or recent.unread.get(token.nonce)
        return known is not None and known.position <= self._follower.agreed_position

    def _name_of(self, token: Token) -> str:
        """The name under which a token's verdict is kept.

        A verdict does not outlast a break in the log, which may have lost the token's entry.
        """
        return f"{self._follower.restarts} {token}"

    async def _can_show_passed(self, token: Token) -> bool:
        follower, connections = self._follower, self._connections
        if not connections.is_connected:
            return False
        # These come first, so that the heartbeat brings the entries that they speak of.
        is_covered = token.epoch != follower.epoch and (
            await self._is_in_past_epoch(token) or await self._wait_for_regions(token)
        )
        session = await connections.sync()
        if not follower.agreed_position:
            return False  # The members of a Cluster differ on which servers hold the values.
        if is_covered or self._remembers(token) or await self._is_in_log(session, token):
            return True
        if follower.follows_failover or follower.absent_members:
            return False
        return self._clock() >= self._replica_retry_at and await self._replica_checks.join()

    async def _is_in_log(self, session: Session, token: Token) -> bool:
        applied = self._follower.applied
        if token.epoch != applied.epoch or token.position > applied.position:
            return False
        lost = await session.main.run(
            scripts.COUNT_LOST, session.keys.log_keys, token.position, token.nonce
        )
        return not lost

    async def _is_in_past_epoch(self, token: Token) -> bool:
        session = self._connections.session()
        reached = await session.main.call("HGET", session.keys.control("past"), token.epoch)
        return bool(reached and reached.isdigit() and token.position <= int(reached))

    async def _wait_for_regions(self, token: Token) -> bool:
        """Waits for another region's entry to be relayed.

        Returns True once the token's entry is relayed, and False if no region can have it.
        """
        if not self._regions:
            return False
        arrived_at, relayed = await self._region_checks.join()
        now = arrived_at
        while not any(
            place.epoch == token.epoch and place.position >= token.position for place, _ in relayed
        ):
            if len(relayed) < len(self._regions) or now - arrived_at > self._delay * MICROSECONDS:
                raise Unavailable("another region's log is not being relayed")
            if all(complete_until >= arrived_at for _, complete_until in relayed):
                return False
            now, relayed = await self._region_checks.join()
        return True

    async def _read_relayed(self) -> tuple[int, list[Relayed]]:
        """Redis's time, and those regions whose relay is keeping up."""
        session = self._connections.session()
        names = [session.keys.control(f"relayed:{region}") for region in self._regions]
        reading = session.main.call("MGET", *names)
        now, relayed = await read_time(session), []
        for stored in filter(None, await reading):
            text, _, time = stored.decode("latin-1").partition(" ")
            if (place := Token.match(text)) and time.isdecimal():
                relayed.append(Relayed(place, int(time)))
        return now, relayed

    async def _check_replicas(self) -> bool:
        if await self._follower.membership.is_replicated(self._connections.session()):
            return True
        self._replica_retry_at = self._clock() + REPLICA_RETRY_INTERVAL
        return False


async def _wait_for(confirmations: Confirmations, senders: set[str], deadline: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            while not senders <= confirmations.senders:
                confirmations.changed.clear()
                await confirmations.changed.wait()


async def read_time(session: Session) -> int:
    """The clock of the log's own shard. A plain TIME could be answered by another."""
    return int(await session.main.run(scripts.READ_CLOCK, (session.keys.log,)))


def note_relayed(session: Session, region: str, relayed: Relayed, seconds: float) -> None:
    """The note lasts `seconds`. With none, the members cannot place that region's tokens."""
    name, text = session.keys.control(f"relayed:{region}"), "{} {}".format(*relayed)
    session.main.call("SET", name, text, "PX", int(seconds * 1000) + 1)


# Lets many callers share work that must begin after each of them has asked.


Result = TypeVar("Result")


class Pace:
    """Lets callers through in groups, one an interval at most. A lone caller does not wait."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._opens_at = float("-inf")

    async def wait(self) -> None:
        now = asyncio.get_running_loop().time()
        if self._opens_at <= now:
            self._opens_at = max(now, self._opens_at + self._interval)
        await asyncio.sleep(self._opens_at - now)


class Rounds(Generic[Result]):
    """Whoever joins while a round waits for its turn shares that round. Rounds may overlap."""

    def __init__(
        self, wait_for_turn: Callable[[], Awaitable[None]], work: Callable[[], Awaitable[Result]]
    ) -> None:
        self._wait_for_turn = wait_for_turn
        self._work = work
        self._next: asyncio.Future[Result] | None = None

    async def join(self) -> Result:
        if self._next is None:
            self._next = unheeded(asyncio.create_task(self._run()))
        return await asyncio.shield(self._next)

    async def _run(self) -> Result:
        try:
            await self._wait_for_turn()
        finally:
            self._next = None
        return await self._work()
