"""The fleet's members, and the roll call after a failover.

A sidecar cannot see the loss of an entry that it never received. So when the fleet finds itself on
another server process, the roll is called: nobody gains trust until every member has checked the
log there and restored what it lacks. If a member stays away, every copy ends.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import Notification
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.session import Session

# Beyond D, for a reconnect's longest pause and for a failover to be known to every Sentinel.
# A member of release 0.2 ignores the mark that ends every copy. So this is a little longer than its
# 3 s, after which it ends the epoch instead.
ROLL_CALL_GRACE = 3.25
# A healthy replica acknowledges a write within a round trip.
REPLICA_PATIENCE = 0.1

Answer = Literal["arriving", "checking", "present", "leaving"]


class Membership:
    """This sidecar's side of the roll call."""

    def __init__(self) -> None:
        self.is_leaving = False
        self.arrived_in: Session | None = None
        """The session of the latest heartbeat."""
        self.checked_in: Session | None = None
        """The latest session in which the log was read up to its head and found whole."""
        self.left_in: Session | None = None
        self.most_replicas = 0
        """The most replicas that the session's primary has had. A promoted one stays counted."""
        self.may_fail_over = False
        """Some primary has had a replica."""

    def answer(self, session: Session, *, has_restored_all: bool) -> Answer:
        if session is not self.arrived_in:
            return "arriving"
        if session is not self.checked_in or not has_restored_all:
            return "checking"
        return "leaving" if self.is_leaving else "present"

    def arrive(self, session: Session) -> bool:
        """Notes a heartbeat's session. Returns whether it may be with another server process."""
        last, self.arrived_in = self.arrived_in, session
        self.may_fail_over |= session.has_replicas
        if session is last:
            self.most_replicas = max(self.most_replicas, session.replica_count)
            return False
        self.most_replicas = session.replica_count
        # Where INFO is refused, a server is known only by its host:port, which a failover may keep.
        return ":" in session.server_id or bool(last and last.server_id != session.server_id)

    async def is_replicated(self, session: Session) -> bool:
        """Whether every replica has all that the primary has now, and so none has replaced it."""
        if not self.most_replicas:
            return True
        # WAIT covers the stream of changes only up to its own connection's last write.
        probe = session.writer.call("HSET", session.keys.control("facts"), "probe", "")
        count = await session.wait_for_replicas([probe], self.most_replicas, REPLICA_PATIENCE)
        return count >= self.most_replicas


class MemberList(NamedTuple):
    age: float
    trust_left: dict[str, float]
    """Seconds, by member."""


async def list_members(session: Session) -> MemberList:
    age_ms, *flat = await session.main.run(scripts.MEMBERS, (session.keys.members,))
    pairs = zip(flat[::2], flat[1::2], strict=True)
    trust_left = {name.decode(errors="replace"): left_ms / 1000 for name, left_ms in pairs}
    return MemberList(age_ms / 1000, trust_left)


# What sidecars publish to each other's inboxes. A lost notification only costs time.


CONFIRMED = "confirmed"
ABOUT_LOADS: tuple[Notification, ...] = ("ended", "failed", "uncacheable", "wanted")


def confirmation(nonce: str, sender: str) -> str:
    return f"{CONFIRMED}:{nonce}:{sender}"


def region_sender(region: str) -> str:
    return f"region:{region}"


class Confirmations:
    """Who has said that they applied the log up to one entry."""

    def __init__(self) -> None:
        self.senders: set[str] = set()
        self.changed = asyncio.Event()


class Inbox:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._expected: dict[str, Confirmations] = {}

    @contextmanager
    def expect(self, nonce: str) -> Iterator[Confirmations]:
        self._expected[nonce] = confirmations = Confirmations()
        try:
            yield confirmations
        finally:
            del self._expected[nonce]

    def receive(self, message: bytes) -> None:
        kind, _, rest = message.decode(errors="replace").partition(":")
        first, _, second = rest.partition(":")
        if kind in ABOUT_LOADS:
            self._cache.notify(first, second, kind)
        elif kind == CONFIRMED and (confirmations := self._expected.get(first)):
            confirmations.senders.add(second)
            confirmations.changed.set()
