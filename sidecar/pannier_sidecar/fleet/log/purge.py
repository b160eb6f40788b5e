"""Waits until no member of the fleet can still serve what an invalidation removed.

A member either confirms that it has applied the log up to a new entry, or its trust runs out within
D of that entry. So a purge pauses no reads, and always ends. One such entry covers every earlier
invalidation, so the purges that wait for their turn share one.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pannier_sidecar.cache.fleet import Receipt, Token, Unavailable
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.fleet.log.entries import new_nonce
from pannier_sidecar.fleet.log.follower import Follower
from pannier_sidecar.fleet.log.members import list_members
from pannier_sidecar.fleet.log.notifications import Confirmations, Inbox, region_sender
from pannier_sidecar.fleet.log.rounds import Rounds
from pannier_sidecar.fleet.log.writer import Writer
from pannier_sidecar.fleet.rates import take
from pannier_sidecar.fleet.redis.manager import ConnectionManager

# Another region needs up to D for its own purge; this leaves as long again for the way there.
REGION_WAIT_DELAYS = 2
# A round costs Redis one message from each member, so by default a larger fleet gets fewer rounds.
CONFIRMATIONS_PER_SECOND = 2_000
MIN_ROUNDS_PER_SECOND = 10
LOST = "Redis lost the invalidation before it was confirmed; it is retried"


class Round(NamedTuple):
    restarts: int
    """The follower's count when the round began."""
    confirmed: list[str]
    trust_expired: list[str]
    unconfirmed_regions: list[str]


class Purger:
    def __init__(
        self,
        settings: Settings,
        member: str,
        connections: ConnectionManager,
        follower: Follower,
        writer: Writer,
        inbox: Inbox,
    ) -> None:
        self._delay = settings.max_invalidation_delay
        self._rate = settings.limits.max_purges_per_second
        self._member = member
        self._connections = connections
        self._follower = follower
        self._writer = writer
        self._inbox = inbox
        regions = list(settings.other_regions)
        self._everywhere = Rounds(self._wait_for_turn, lambda: self._ask(regions))
        self._here = Rounds(self._wait_for_turn, lambda: self._ask(()))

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
            await self._writer.announce(session, nonce, confirm="regions" if regions else "fleet")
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


async def _wait_for(confirmations: Confirmations, senders: set[str], deadline: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            while not senders <= confirmations.senders:
                confirmations.changed.clear()
                await confirmations.changed.wait()
