"""Decides whether this sidecar has applied the change that a consistency token stands for.

Usually the token names an entry that the sidecar remembers, or finds in the log after a heartbeat.

Any other token may be real or made up, and nothing in it tells which. But a real one was issued
before it arrived. So if the sidecar can show that it has applied everything issued until then, it
has passed the token either way. That takes a heartbeat, and proof that no other server could have
issued it: there was no failover lately, every replica still follows this primary, and every other
region's log has been relayed since.

Without that proof the read must load. Such reads wait for each other, so that one load of a key
serves all of their tokens.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from pannier_sidecar.cache.fleet import Token, Unavailable
from pannier_sidecar.cache.history import Budget, ExpiringMap
from pannier_sidecar.cache.model import NEVER
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.fleet.log.entries import MICROSECONDS
from pannier_sidecar.fleet.log.follower import Follower
from pannier_sidecar.fleet.log.rounds import Pace, Rounds
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.manager import ConnectionManager
from pannier_sidecar.fleet.redis.session import Session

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


class Tokens:
    def __init__(
        self,
        settings: Settings,
        connections: ConnectionManager,
        follower: Follower,
        clock: Callable[[], float],
    ) -> None:
        self._regions = list(settings.other_regions)
        self._delay = settings.max_invalidation_delay
        self._connections = connections
        self._follower = follower
        self._clock = clock
        self._verdicts = ExpiringMap[float | None](VERDICT_TTL, Budget(MAX_VERDICT_BYTES))
        self._loads = Pace(LOAD_INTERVAL)
        self._replica_checks = Rounds(Pace(CHECK_INTERVAL).wait, self._check_replicas)
        self._region_checks = Rounds(Pace(CHECK_INTERVAL).wait, self._read_relayed)
        self._replica_retry_at = NEVER

    def has_passed(self, token: Token) -> bool:
        """False means only that `catch_up` must decide."""
        return self._remembers(token) or (
            self._verdicts.get(self._name_of(token), None, self._clock()) == NEVER
        )

    async def catch_up(self, token: Token) -> float:
        """Returns NEVER if the token is passed, or else the time after which to load."""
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
        return known is not None and known.entry.position <= self._follower.agreed_position

    def _name_of(self, token: Token) -> str:
        """A verdict does not outlast a break in the log, which may have lost the token's entry."""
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
        """Returns True once the token's entry is relayed, and False if no region can have it."""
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


async def read_time(session: Session) -> int:
    """The clock of the log's own shard. A plain TIME could be answered by another."""
    return int(await session.main.run(scripts.READ_CLOCK, (session.keys.log,)))


def note_relayed(session: Session, region: str, relayed: Relayed, seconds: float) -> None:
    """The note lasts `seconds`. With none, the members cannot place that region's tokens."""
    name, text = session.keys.control(f"relayed:{region}"), "{} {}".format(*relayed)
    session.main.call("SET", name, text, "PX", int(seconds * 1000) + 1)
