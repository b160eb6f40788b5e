"""Makes sure that a Cluster shard has run every delete in the log.

Values and the log are on different servers, so a shard can fail over or restart, undoing deletes,
while the log loses nothing. Each shard therefore keeps a watermark: the log entry up to which it
has run every delete. It goes back in time along with the shard's data. Before the shard serves
values again, the deletes after it are replayed. If neither the log nor any sidecar's memory reaches
back that far, a new epoch begins.

A replay also deletes copies that were stored since, so it runs in full only where something can
have been lost: once for each incarnation of a shard, which is one unbroken time of one process as
primary. Later ones run only the deletes that an entry says could not reach the shard.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, Protocol

from pannier_sidecar.cache.fleet import Token, Unavailable
from pannier_sidecar.fleet.log.entries import ENTRIES_PER_READ, Cursor, LogEntry, Page
from pannier_sidecar.fleet.log.members import ROLL_CALL_GRACE
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.connection import Address, Connection, Redirected
from pannier_sidecar.fleet.redis.fitness import read_info
from pannier_sidecar.fleet.redis.keys import Keys
from pannier_sidecar.fleet.redis.topology import SlotMap

# Enough to find a tag in any one of the 16,384 slots.
MAX_HASH_TAGS = 200_000

OwnsKey = Callable[[str, str], bool]
"""Whether a shard holds a namespace's key."""


class LogFollower(Protocol):
    """What the watermarks need from the log's follower."""

    @property
    def applied(self) -> Token: ...

    def invalidations_after(self, position: int) -> list[LogEntry] | None: ...

    def end_copies(self) -> None: ...

    def end_epoch(self, epoch: str) -> None: ...

    def revisit(self, position: int, concerns: OwnsKey) -> None: ...


class LastWrite(NamedTuple):
    """When and where this sidecar last wrote a watermark."""

    epoch: str
    address: Address


class Watermarks:
    """It outlives the sessions."""

    def __init__(self, keys: Keys, follower: LogFollower) -> None:
        self._keys = keys
        self._follower = follower
        self._written: dict[str, LastWrite] = {}
        """By the watermark's key."""
        self._gap_seen_at: dict[tuple[str, Cursor], float] = {}
        """By the shard's name and its watermark."""
        self._restored: dict[Address, str] = {}
        """The incarnation that this sidecar last found to have run every delete."""

    async def advance(self, shard: Connection, address: Address, key: str) -> None:
        """Call it only on a connection that `restore` was called on."""
        await self._write(shard, address, key, self._follower.applied)

    async def restore(
        self, shard: Connection, address: Address, slots: SlotMap, log: Connection
    ) -> str:
        """Replays the deletes that a shard may have lost, and returns its watermark's key."""

        def owns(namespace: str, key: str) -> bool:
            return slots.owner(self._keys.values(namespace) + key) == address

        key, (stored, inherited, replayed) = await self._read(shard, address, slots)
        incarnation = await _incarnation(shard)
        epoch, before = self._follower.applied.epoch, self._written.get(key)
        # This sidecar may have sent deletes to the deposed server after the others' replay.
        has_moved = before is not None and before.address != address
        known = self._restored.get(address), None if has_moved else replayed
        is_intact = bool(incarnation) and incarnation in known
        cursor, must_continue = Cursor(0, ""), False
        if (mark := Token.match(stored)) and mark.epoch == epoch:
            cursor, must_continue = Cursor(mark.position, mark.nonce), True
        elif before is not None and before.epoch == epoch:
            # The watermark is gone. Any data that is left is older than the first one.
            must_continue = await shard.call("DBSIZE") > 0
        head = await self._replay(shard, log, owns, epoch, cursor, must_continue, is_intact)
        await self._write(shard, address, key, Token(epoch, *head), incarnation)
        self._restored[address] = incarnation
        if has_moved:
            mark = Token.match(inherited)
            self._follower.revisit(mark.position if mark and mark.epoch == epoch else 0, owns)
        return key

    async def _read(
        self, shard: Connection, address: Address, slots: SlotMap
    ) -> tuple[str, list[str]]:
        """The watermark is under the first hash tag that the shard owns."""
        for key in map(self._keys.watermark, range(MAX_HASH_TAGS)):
            if slots.owner(key) == address:
                try:
                    fields = await shard.run(scripts.WATERMARK, (key,), shard.name)
                    return key, [field.decode("latin-1") for field in fields]
                except Redirected as redirect:
                    if redirect.is_permanent:
                        raise
        raise Unavailable(f"Redis at {shard.name} is handing over its last slot")

    async def _write(
        self, shard: Connection, address: Address, key: str, token: Token, *incarnation: str
    ) -> None:
        await shard.run(scripts.WATERMARK, (key,), shard.name, str(token), *incarnation)
        self._written[key] = LastWrite(token.epoch, address)

    async def _replay(
        self,
        shard: Connection,
        log: Connection,
        owns: OwnsKey,
        epoch: str,
        cursor: Cursor,
        must_continue: bool,
        is_intact: bool,
    ) -> Cursor:
        """Deletes the keys that were missed after the cursor, and returns the log's head."""
        while True:
            raw = await log.run(
                scripts.READ_LOG, self._keys.log_keys, cursor.position, ENTRIES_PER_READ
            )
            if raw is None or (page := Page.parse(raw)).epoch != epoch:
                raise Unavailable("the epoch has changed")
            has_gap = cursor.position < page.first_position and not page.continues(cursor)
            entries = page.entries
            if must_continue and has_gap and not is_intact:
                entries = self._bridge_gap(shard, epoch, cursor) + entries
            # By key: the position from which its original is spared, as one that was written since.
            keys: dict[str, int] = {}
            for entry in entries:
                if (change := entry.change()) and (again := change.repetition(entry.position)):
                    for key in change.undeleted if is_intact else change.keys:
                        if owns(change.namespace, key):
                            name = self._keys.values(change.namespace) + key
                            keys[name] = max(keys.get(name, 0), again.spared_from)
            await _delete(shard, keys)
            if not page.entries or (cursor := page.entries[-1].cursor) == page.head:
                return page.head
            must_continue = True

    def _bridge_gap(self, shard: Connection, epoch: str, cursor: Cursor) -> list[LogEntry]:
        """Returns the invalidations that the log no longer has, and ends the copies for its writes.

        A sidecar that does not remember them leaves the others time, and then ends the epoch.
        """
        if (remembered := self._follower.invalidations_after(cursor.position)) is not None:
            self._follower.end_copies()
            return remembered
        now = asyncio.get_running_loop().time()
        if now - self._gap_seen_at.setdefault((shard.name, cursor), now) > ROLL_CALL_GRACE:
            self._follower.end_epoch(epoch)
        raise Unavailable("a shard lost more than the log remembers")


async def _incarnation(shard: Connection) -> str:
    """A restart changes the run ID, and a promotion the replication ID. Empty without INFO."""
    info = await read_info(shard, "default")
    ids = info.get("run_id", ""), info.get("master_replid", "")
    return " ".join(ids) if all(ids) and info.get("role") == "master" else ""


async def _delete(shard: Connection, keys: dict[str, int]) -> None:
    deletes = [
        shard.run(scripts.DELETE, (key,), "", 0, 0, 0, spared) for key, spared in keys.items()
    ]
    for outcome in await asyncio.gather(*deletes, return_exceptions=True):
        # ASK means that this server has no copy of the key.
        is_ask = isinstance(outcome, Redirected) and not outcome.is_permanent
        if isinstance(outcome, BaseException) and not is_ask:
            raise outcome
