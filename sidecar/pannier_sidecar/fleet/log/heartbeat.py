"""One heartbeat's request and reply. heartbeat.lua is the other side."""

from collections.abc import Sequence
from typing import NamedTuple

from pannier_sidecar.fleet.log.entries import ENTRIES_PER_READ, MICROSECONDS, Page, new_nonce
from pannier_sidecar.fleet.log.members import ROLL_CALL_GRACE, Answer
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.session import Session


class HeartbeatReply(NamedTuple):
    page: Page
    epoch_age: float
    member_count: int
    absent_members: int
    oldest_mark: int
    """Redis has forgotten the tag marks before this position."""
    shards_agree: bool
    """For the last D, every member of a Cluster has used the same primaries."""
    follows_failover: bool
    """The log moved to another server so lately that a deposed one may still take writes."""
    wants_sweep: bool
    """Redis holds dead values that are to be removed."""


class Heartbeat(NamedTuple):
    member: str
    answer: Answer
    may_have_moved: bool
    """This session's server may be another than the last one's."""
    epoch: str
    """The one that this sidecar follows. Empty until it has joined."""
    epoch_to_end: str
    past_epochs: Sequence[tuple[str, int]]
    position: int
    lost_until: int
    """The last position that this sidecar knows Redis to have lost; 0 for none."""
    delay: float
    log_retention: float
    longest_life: float

    async def send(self, session: Session) -> HeartbeatReply:
        keys = session.keys
        reply = session.main.run(
            scripts.HEARTBEAT,
            (*keys.log_keys, keys.control("roll"), keys.control("past"), keys.control("facts")),
            new_nonce(),
            self.epoch_to_end,
            self.member,
            int(self.delay * 1000) + 1,
            self.position,
            ENTRIES_PER_READ if self.epoch else 0,
            int(self.log_retention * MICROSECONDS),
            int(self.longest_life * MICROSECONDS),
            session.server_id,
            self.answer,
            int((self.delay + ROLL_CALL_GRACE) * 1000),
            self.epoch,
            session.shards_in_use(),
            int(self.may_have_moved),
            self.lost_until,
            *(field for past in self.past_epochs for field in past),
        )
        # The Sentinels are asked while the heartbeat is under way, which saves a round trip.
        await session.topology.confirm(session.address)
        page, age_us, members, absent, oldest_mark, agree, failover, sweep = await reply
        age = age_us / MICROSECONDS
        return HeartbeatReply(
            Page.parse(page),
            age,
            members,
            absent,
            oldest_mark,
            bool(agree),
            bool(failover),
            bool(sweep),
        )
