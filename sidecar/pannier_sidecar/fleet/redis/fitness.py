"""Whether a Redis is set up to be a cache, and has room."""

from contextlib import suppress
from typing import NamedTuple, Self

import structlog

from pannier_sidecar.fleet.redis.connection import Connection, Refused

log = structlog.get_logger()

# Redis's own buffers come and go, so a server that evicts can be seen well below its limit.
FULL_SHARE = 0.9


async def read_info(connection: Connection, section: str) -> dict[str, str]:
    """INFO, because managed services refuse CONFIG. Empty where that is refused too."""
    with suppress(Refused):
        text: str = (await connection.call("INFO", section)).decode(errors="replace")
        return {name: value for name, _, value in (ln.partition(":") for ln in text.splitlines())}
    return {}


class Memory(NamedTuple):
    """What INFO says of one server's memory. A figure that it keeps back is 0."""

    server: str
    used_bytes: int
    """What counts against maxmemory, which the buffers of replicas and the AOF do not."""
    max_bytes: int
    policy: str
    evicted: int
    refused: int
    """Commands that were answered with OOM."""

    @classmethod
    def of(cls, server: str, info: dict[str, str]) -> Self:
        def number(name: str) -> int:
            text = info.get(name, "").removeprefix("count=")
            return int(text) if text.isdecimal() else 0

        used = number("used_memory") - number("mem_not_counted_for_evict")
        counts = number("evicted_keys"), number("errorstat_OOM")
        return cls(server, used, number("maxmemory"), info.get("maxmemory_policy", ""), *counts)

    @property
    def share(self) -> float:
        return self.used_bytes / self.max_bytes if self.max_bytes else 0

    @property
    def is_full(self) -> bool:
        return self.share > FULL_SHARE

    @property
    def takes_no_writes(self) -> bool:
        return self.share > 1 and self.policy == "noeviction"

    def describe(self) -> str:
        """Goes on from "Redis at SERVER"."""
        use = f"uses {self.used_bytes / 2**20:,.1f} MiB"
        if self.max_bytes:
            use = f"uses {self.share:.0%} of its maxmemory of {self.max_bytes / 2**20:,.1f} MiB"
        facts = [f"{use}, under {self.policy}" if self.policy else use]
        if self.evicted:
            facts.append(f"keys evicted so far: {self.evicted:,}")
        if self.refused:
            facts.append(f"writes refused so far: {self.refused:,}")
        return "; ".join(facts)


def memory_findings(info: dict[str, str]) -> list[str]:
    findings = []
    if info.get("maxmemory") == "0":
        findings.append("Redis has no maxmemory, so it can grow until it is killed: set one")
    policy = info.get("maxmemory_policy")
    if policy == "noeviction":
        findings.append(
            "Redis's maxmemory-policy is noeviction, so once it is full nothing more is cached: "
            "set volatile-lru or volatile-lfu"
        )
    elif policy == "allkeys-random":
        findings.append(
            "Redis's maxmemory-policy is allkeys-random, which can evict the invalidation log and "
            "so empty the cache: set volatile-lru or volatile-lfu"
        )
    return findings


async def report_fitness(connection: Connection) -> None:
    for finding in memory_findings(await read_info(connection, "memory")):
        log.warning(finding)
