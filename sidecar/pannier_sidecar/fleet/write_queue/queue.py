"""One namespace's queue: at most one pending write for each key, and the dead letters."""

import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pannier_sidecar.cache.model import CacheError, Code, Record
from pannier_sidecar.cache.ports import Outdated, Unavailable
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.fleet.redis.connection import HUNG_UP, Argument, Refused
from pannier_sidecar.fleet.redis.scripts import Script
from pannier_sidecar.fleet.write_queue.format import decode, encode
from pannier_sidecar.fleet.write_queue.server import QueueServer


def _script(name: str) -> Script:
    return Script("write_queue/layout", f"write_queue/{name}")


ENQUEUE = _script("enqueue")
PEEK = _script("peek")
CLAIM = _script("claim")
RENEW = _script("renew")
REPORT = _script("report")
TAKE_CHANGED = _script("take_changed")
CLEAR_CHANGED = _script("clear_changed")
MEASURE = _script("measure")
END_DEAD_LETTER = _script("end_dead_letter")

# In the order of layout.lua.
PARTS = (
    *("totals", "writes", "states", "due", "ages", "dead", "reasons"),
    *("doubts", "doubted", "lapsed", "kept", "changed"),
)
OUTDATED, TOO_MANY_KEYS, TOO_MANY_BYTES = 1, 2, 3
# Keeps a claim from holding up Redis, or filling a sidecar's memory, when values are large.
BATCH_BYTES = 4 * 1024 * 1024
PAGE_KEYS = 1000
# The longest freeze of a sidecar whose late write is still repaired.
LONGEST_FREEZE = 24 * 3600

Outcome = Literal["delivered", "refused", "failed", "timed out", "unreadable"]


class ClaimedWrite(NamedTuple):
    write_id: bytes
    data: bytes


@dataclass(slots=True)
class Claim:
    """The right to deliver some keys' writes, for as long as it is renewed."""

    id: str
    writes: dict[str, ClaimedWrite]


class Depth(NamedTuple):
    queued: int = 0
    settling: int = 0
    dead_letters: int = 0
    used_bytes: int = 0
    oldest_ms: int = 0


class DeadLetter(NamedTuple):
    key: str
    refused_at: float
    """Seconds since 1970."""
    reason: str


class WriteQueue:
    """Every call may raise Unavailable."""

    def __init__(self, namespace: str, settings: Settings, server: QueueServer) -> None:
        self.namespace = namespace
        self.settings = own = settings.namespaces[namespace].write_behind
        self._server = server
        self._key = {part: self._server.keys.control(f"queue:{namespace}:{part}") for part in PARTS}
        self._keys = list(self._key.values())
        self._claim_ms = _ms(own.claim_ttl)
        self._settle_ms = _ms(own.settle_time)

    async def add(self, key: str, record: Record) -> None:
        bounds = self.settings.max_keys, self.settings.max_bytes
        try:
            result = await self._server.commit(
                ENQUEUE, self._keys, key, encode(record), _new_id(), *bounds
            )
        except Refused as refusal:
            if "maxmemory" in refusal.message:
                raise _full("its Redis has reached maxmemory") from None
            raise
        if result == OUTDATED:
            raise Outdated
        if result == TOO_MANY_KEYS:
            raise _full(f"it holds write_behind.max_keys ({self.settings.max_keys})")
        if result == TOO_MANY_BYTES:
            raise _full(f"the write would pass write_behind.max_bytes ({self.settings.max_bytes})")

    async def pending(self, key: str) -> Record | None:
        try:
            data = await self._run(PEEK, key)
        except Unavailable as failure:
            # A healthy server hangs up too, as each time that a Sentinel sets its role.
            if not failure.message.endswith(HUNG_UP):
                raise
            data = await self._run(PEEK, key)
        return None if data is None else decode(data)

    async def pending_keys(self) -> AsyncIterator[list[str]]:
        async for page in self._scan("states"):
            yield list(page)

    async def claim(self) -> Claim:
        claim_id, bounds = _new_id(), (self.settings.batch_keys, BATCH_BYTES)
        times = self._claim_ms, self._settle_ms, _ms(LONGEST_FREEZE)
        claimed = await self._run(CLAIM, claim_id, *bounds, *times)
        return Claim(claim_id, {key.decode(): ClaimedWrite(*write) for key, *write in claimed})

    async def renew(self, claim: Claim) -> bool:
        return bool(await self._run(RENEW, claim.id, self._claim_ms, *claim.writes))

    async def report(self, claim: Claim, outcomes: Mapping[str, tuple[Outcome, str]]) -> int:
        """Ends the claim, and returns how many dead letters that made. It is safe to repeat."""
        retries = self.settings.max_refusals, _ms(self.settings.max_retry_delay)
        arguments: list[Argument] = [claim.id, *retries, self._claim_ms, self._settle_ms]
        for key, write in claim.writes.items():
            arguments += key, write.write_id, *outcomes[key]
        dead_letters: int = await self._run(REPORT, *arguments)
        return dead_letters

    async def take_changed(self) -> tuple[bytes, list[str]]:
        """A ticket, and keys to invalidate. Unless cleared with the ticket, they are due again."""
        ticket, keys = await self._run(TAKE_CHANGED, PAGE_KEYS, self._claim_ms)
        return ticket, [key.decode() for key in keys]

    async def clear_changed(self, ticket: bytes, keys: Sequence[str]) -> None:
        await self._run(CLEAR_CHANGED, ticket, *keys)

    async def measure(self) -> Depth:
        return Depth(*await self._run(MEASURE))

    async def dead_letters(self) -> list[DeadLetter]:
        """Oldest first."""
        letters = {}
        async for page in self._scan("reasons"):
            for key, text in page.items():
                at_ms, _, reason = text.decode().partition(" ")
                letters[key] = DeadLetter(key, int(at_ms) / 1000, reason)
        return sorted(letters.values(), key=lambda letter: (letter.refused_at, letter.key))

    async def dead_record(self, key: str) -> Record | None:
        data = await self._server.call("HGET", self._key["dead"], key)
        return None if data is None else decode(data)

    async def retry(self, key: str) -> bool:
        """Returns whether the key had a dead letter."""
        return bool(await self._server.commit(END_DEAD_LETTER, self._keys, key, _new_id()))

    async def discard(self, key: str) -> bool:
        """Returns whether the key had a dead letter."""
        return bool(await self._run(END_DEAD_LETTER, key))

    async def _run(self, script: Script, *arguments: Argument) -> Any:
        return await self._server.evaluate(script, self._keys, *arguments)

    async def _scan(self, part: str) -> AsyncIterator[dict[str, bytes]]:
        cursor = b"0"
        while True:
            cursor, flat = await self._server.call(
                "HSCAN", self._key[part], cursor, "COUNT", PAGE_KEYS
            )
            yield dict(zip(map(bytes.decode, flat[::2]), flat[1::2], strict=True))
            if cursor == b"0":
                return


def _full(why: str) -> CacheError:
    return CacheError(Code.RESOURCE_EXHAUSTED, f"the write-behind queue is full: {why}")


def _new_id() -> str:
    """Random, because a counter would go back in a failover."""
    return secrets.token_hex(8)


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
