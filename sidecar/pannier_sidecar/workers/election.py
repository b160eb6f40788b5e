"""Elects one sidecar of the fleet for a role, for one term at a time.

A term lapses by itself, so a holder that dies or freezes is replaced. For the same reason two
sidecars may briefly both act as the holder, and a role's work must be safe to repeat.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.redis import scripts


class Outcome(NamedTuple):
    wait: float
    """0 for the holder, and for the others the seconds until standing again may succeed."""
    can_resume: bool = False
    """Whether the holder can carry on from the role's checkpoint."""


class Election:
    """With no Redis, a sidecar is a fleet of one and holds every role."""

    def __init__(self, fleet: RedisFleet | None, name: str, term: float, grace: float = 0) -> None:
        """A role with a `grace` keeps a checkpoint from one holder to the next.

        A sidecar that cannot resume from the checkpoint waits that much longer than one that can.
        """
        self._fleet = fleet
        self._name = name
        self._milliseconds = max(round(term * 1000), 1), round(grace * 1000)

    async def hold(self) -> float:
        """Takes or renews the role and returns 0, or returns the seconds left to its holder."""
        return (await self.stand()).wait

    async def resign(self) -> None:
        """Lets another sidecar take over without waiting for the term to end."""
        with suppress(Unavailable):
            await self.stand(is_resigning=True)

    async def stand(
        self, checkpoint: str = "", resumable: Sequence[str] = (), *, is_resigning: bool = False
    ) -> Outcome:
        """Takes, renews or resigns the role.

        The holder gives its new checkpoint, and a candidate those that it could resume from.
        """
        if self._fleet is None:
            return Outcome(0)
        session = self._fleet.connections.session()
        wait_ms, can_resume = await session.main.run(
            scripts.ELECT,
            (session.keys.control(self._name),),
            self._fleet.member,
            *self._milliseconds,
            int(is_resigning),
            checkpoint,
            *resumable,
        )
        return Outcome(wait_ms / 1000, bool(can_resume))
